"""The sections of the study report, one module for each topic."""
