"""Transformations that are fitted on training rows before a model sees the features."""
