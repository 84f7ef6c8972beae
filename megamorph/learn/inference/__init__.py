"""Predictors: fitted pipelines from features to calibrated predictions."""
