"""Removal of covariates from chunks of feature values, by orthogonal projection in single precision."""

import numpy as np


def compute_orthonormal_basis(matrix: np.ndarray, tolerance: float = 1e-8) -> np.ndarray:
    """Return an orthonormal basis of the column space of `matrix`.

    `tolerance` is relative to the largest singular value, or to 1 if that is smaller. The columns of `matrix` should
    therefore have a norm of about 1 or more.
    """
    vectors, singular_values, _ = np.linalg.svd(matrix, full_matrices=False)
    return vectors[:, singular_values > tolerance * max(singular_values.max(initial=0), 1)]


def compute_column_sums_of_squares(values: np.ndarray) -> np.ndarray:
    sums_of_squares: np.ndarray = np.einsum("ij,ij->j", values, values)
    return sums_of_squares


def residualize_in_place(values: np.ndarray, basis: np.ndarray, *, has_intercept: bool = True) -> np.ndarray:
    """Subtract from the float32 `values` their projection on the orthonormal `basis`, and return them.

    A column whose residuals are only round-off becomes exactly 0. `has_intercept` states that `basis` spans the
    constant; the mean is then subtracted first, which keeps single precision accurate.
    """
    total_sums_of_squares = compute_column_sums_of_squares(values)
    if has_intercept:
        values -= values.mean(axis=0, dtype=np.float64).astype(np.float32)
    basis = basis.astype(np.float32)
    values -= basis @ (basis.T @ values)
    values[:, compute_column_sums_of_squares(values) <= 1e-11 * total_sums_of_squares] = 0
    return values
