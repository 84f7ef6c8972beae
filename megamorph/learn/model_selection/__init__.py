"""Cross-validation, hyperparameter search and metrics, with the participant as the sampling unit."""
