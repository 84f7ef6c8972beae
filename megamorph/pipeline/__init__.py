"""The stages of a study as parallel work, and the access to their results that models need."""
