"""scikit-learn estimators for precomputed kernels, and the inference algorithms behind them."""
