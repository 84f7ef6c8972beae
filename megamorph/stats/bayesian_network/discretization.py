"""Discretization of voxel values into two or three states, by one-dimensional k-means of each column."""

import numpy as np

from megamorph._utils.jit import jit
from megamorph.stats.residualization import compute_column_sums_of_squares

_N_LLOYD_ITERATIONS = 4


def fit_state_thresholds(residuals: np.ndarray, n_states: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the thresholds between the states of each column, and the fraction of its variance that they explain.

    The columns must have mean 0. The fit is unsupervised, so it does not bias tests against a clinical variable.
    """
    sums_of_squares = compute_column_sums_of_squares(residuals)
    initial_z_scores = np.linspace(-0.6, 0.6, n_states - 1) * (n_states > 2)
    thresholds = np.outer(initial_z_scores, np.sqrt(sums_of_squares / len(residuals))).astype(np.float32)
    between_squares = np.empty_like(sums_of_squares)
    _run_lloyd_iterations(residuals, thresholds, between_squares)
    return thresholds, between_squares / np.maximum(sums_of_squares, 1e-30)


def assign_states(residuals: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the number of its column's `thresholds` that each value exceeds, as uint8."""
    return np.asarray(np.sum(residuals > thresholds[:, None], axis=0, dtype=np.uint8))


def discretize_columns(residuals: np.ndarray, n_states: int) -> np.ndarray:
    return assign_states(residuals, fit_state_thresholds(residuals, n_states)[0])


@jit
def _run_lloyd_iterations(values: np.ndarray, thresholds: np.ndarray, between_squares: np.ndarray) -> None:
    """Update `thresholds` in place, and write each column's sum of squares between states to `between_squares`."""
    n_columns = values.shape[1]
    for _ in range(_N_LLOYD_ITERATIONS):
        # The counts and sums of the values above each threshold, padded with thresholds of minus and plus infinity.
        counts = np.zeros((len(thresholds) + 2, n_columns), np.float32)
        sums = np.zeros_like(counts)
        counts[0] = len(values)
        for row in values:
            for index in range(len(thresholds)):
                threshold, count, total = thresholds[index], counts[index + 1], sums[index + 1]
                for column in range(n_columns):
                    is_above = np.float32(row[column] > threshold[column])
                    count[column] += is_above
                    total[column] += is_above * row[column]
        state_means = (sums[:-1] - sums[1:]) / np.maximum(counts[:-1] - counts[1:], np.float32(1))
        thresholds[:] = (state_means[:-1] + state_means[1:]) / 2
        between_squares[:] = (state_means * (sums[:-1] - sums[1:])).sum(axis=0)
