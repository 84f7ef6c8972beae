"""Utilities that know nothing of brains, studies or models."""
