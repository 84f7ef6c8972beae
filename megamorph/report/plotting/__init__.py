"""Matplotlib figures and slice images."""
