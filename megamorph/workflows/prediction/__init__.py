"""Validating, comparing, saving and applying predictive models."""
