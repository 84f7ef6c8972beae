"""Supervised learning on feature arrays and kernels: preprocessing, models, cross-validation and calibration."""
