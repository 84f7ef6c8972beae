"""Least squares, kernel centering and blockwise iteration, for any layer."""

import numpy as np

_PINV_RCOND = 1e-8
# Rows of a square matrix that an in-place update handles at a time, to avoid a second matrix of the same size.
_UPDATE_BLOCK_ROWS = 512


def make_block_slices(length: int, block_size: int) -> list[slice]:
    """Partition `range(length)` into consecutive slices of `block_size` elements; the last may be shorter."""
    return [slice(start, min(start + block_size, length)) for start in range(0, length, block_size)]


def compute_pseudoinverse(covariates: np.ndarray) -> np.ndarray:
    """Return the pseudoinverse of a design matrix, treating nearly collinear columns as collinear."""
    return np.linalg.pinv(covariates, rcond=_PINV_RCOND)


def solve_least_squares(covariates: np.ndarray, values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the weighted least-squares coefficients of `values`; those of minimum norm if the rank is deficient."""
    sqrt_weights = np.ones(len(covariates)) if weights is None else np.sqrt(weights)
    solver = compute_pseudoinverse(covariates * sqrt_weights[:, None]) * sqrt_weights
    coefficients: np.ndarray = solver.astype(np.result_type(values, np.float32)) @ values
    return coefficients


def residualize(covariates: np.ndarray, values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return `values` minus their weighted least-squares fit on `covariates`."""
    residuals: np.ndarray = values - covariates @ solve_least_squares(covariates, values, weights)
    return residuals


def standardize_with_missing(values: np.ndarray) -> np.ndarray:
    """Return the z-scores of each column, with 0 for NaN and for a constant column."""
    is_known = np.isfinite(values)
    counts = np.maximum(is_known.sum(axis=0), 1)
    centered = np.where(is_known, values - np.sum(values, axis=0, dtype=float, where=is_known) / counts, 0)
    z_scores: np.ndarray = centered / (np.sqrt(np.square(centered).sum(axis=0) / counts) + 1e-30)
    return z_scores


def add_product_in_place(matrix: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """Add `left @ right` to `matrix` without allocating a second array of its size."""
    for block in make_block_slices(len(matrix), _UPDATE_BLOCK_ROWS):
        matrix[block] += left[block] @ right


def center_kernel(kernel: np.ndarray) -> np.ndarray:
    """Center a kernel matrix in place on the mean of its rows, and return its previous column means."""
    column_means: np.ndarray = kernel.mean(axis=0)
    kernel -= column_means
    kernel -= (column_means - column_means.mean())[:, None]
    return column_means


def residualize_kernel(kernel: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    """Turn a kernel matrix, in place, into the kernel of the features' residuals on `covariates`.

    Return the least-squares coefficients of the kernel's previous columns.
    """
    pseudoinverse = compute_pseudoinverse(covariates)
    coefficients: np.ndarray = pseudoinverse @ kernel
    # With H the hat matrix, (I - H) K (I - H) = K - Z half - half' Z', a symmetric update of low rank.
    half = coefficients - 0.5 * (coefficients @ pseudoinverse.T) @ covariates.T
    add_product_in_place(kernel, -np.hstack([covariates, half.T]), np.vstack([half, covariates.T]))
    return coefficients
