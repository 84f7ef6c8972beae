"""Restricted permutations and permutation p-values."""

import numpy as np

_TIE_TOLERANCE = 1e-4  # relative; statistics that differ only by single-precision round-off are ties


def permute_within_strata(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random permutation of the row indices that keeps each row in its stratum. `strata` are integers."""
    permutation = np.empty(len(strata), int)
    permutation[np.argsort(strata, kind="stable")] = np.argsort(strata + rng.random(len(strata)))
    return permutation


def compute_permutation_p_values(null_distribution: np.ndarray, observed: np.ndarray | float) -> np.ndarray:
    """Return (1 + k) / (1 + n) for each observed statistic, where k of the n null statistics are at least as large."""
    thresholds = observed - _TIE_TOLERANCE * np.abs(observed)
    n_smaller = np.searchsorted(np.sort(null_distribution), thresholds)
    p_values: np.ndarray = (1 + len(null_distribution) - n_smaller) / (1 + len(null_distribution))
    return p_values
