"""Statistics that are computed for all bootstrap resamples at once.

`weights` has shape (resamples, predictions), and each statistic has one value for each resample.
"""

import numpy as np

from megamorph._utils.linalg import make_block_slices
from megamorph.learn.model_selection.splitters import compute_participant_weights

_CALIBRATION_BIN_COUNT = 10
_EVENT_BLOCK_SIZE = 256


def make_bootstrap_weights(participant_ids: np.ndarray, group_ids: np.ndarray, n_resamples: int) -> np.ndarray:
    """Return weights in which each participant counts once, followed by `n_resamples` resamples of the groups."""
    unique_ids, group_indices = np.unique(group_ids, return_inverse=True)
    group_count = len(unique_ids)
    draw_counts = np.random.default_rng(0).multinomial(group_count, np.full(group_count, 1 / group_count), n_resamples)
    counts = np.vstack([np.ones(group_count), draw_counts])
    weights: np.ndarray = counts[:, group_indices] * compute_participant_weights(participant_ids)
    return weights


def compute_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    mean: np.ndarray = weights @ values / weights.sum(axis=1)
    return mean


def compute_correlation(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return Pearson's correlation, or 0 where either variable is constant."""
    first, second = first - first.mean(), second - second.mean()

    def compute_covariance(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        covariance: np.ndarray = compute_mean(left * right, weights) - compute_mean(left, weights) * compute_mean(
            right, weights
        )
        return covariance

    variance_product = compute_covariance(first, first) * compute_covariance(second, second)
    return np.where(variance_product > 0, compute_covariance(first, second) / np.sqrt(variance_product), 0)


def compute_stratified_auc(
    scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray, strata: np.ndarray
) -> np.ndarray:
    """Return the fraction of within-stratum pairs of a positive and a negative in the right order; ties count half."""
    order = np.lexsort([scores, strata])
    starts_stratum = np.append(True, np.diff(strata[order]) != 0)
    tie_starts = np.flatnonzero(starts_stratum | np.append(True, np.diff(scores[order]) != 0))
    # From here on, there is one column for each run of tied scores.
    positives = np.add.reduceat(weights[:, order] * is_positive[order], tie_starts, axis=1)
    negatives = np.add.reduceat(weights[:, order] * ~is_positive[order], tie_starts, axis=1)
    stratum_starts = np.flatnonzero(starts_stratum[tie_starts])
    stratum_indices = np.cumsum(starts_stratum[tie_starts]) - 1
    preceding_negatives = negatives.cumsum(axis=1) - negatives
    lower_negatives = preceding_negatives - preceding_negatives[:, stratum_starts[stratum_indices]]
    concordant_pairs = positives * (lower_negatives + negatives / 2)
    all_pairs = np.add.reduceat(positives, stratum_starts, axis=1) * np.add.reduceat(negatives, stratum_starts, axis=1)
    auc: np.ndarray = concordant_pairs.sum(axis=1) / all_pairs.sum(axis=1)
    return auc


def compute_concordance(
    scores: np.ndarray, stable_until: np.ndarray, converted_by: np.ndarray, weights: np.ndarray, strata: np.ndarray
) -> np.ndarray:
    """Return Harrell's concordance index: how often the one who converted first has the higher score; ties count half.

    A pair is compared if it is in one stratum, and one had converted by a time when the other had not.
    """
    concordant_pairs, all_pairs = np.zeros((2, len(weights)))
    for stratum in np.unique(strata):
        indices = np.flatnonzero(strata == stratum)
        event_indices, stratum_weights = indices[np.isfinite(converted_by[indices])], weights[:, indices]
        for block in make_block_slices(len(event_indices), _EVENT_BLOCK_SIZE):
            events = event_indices[block]
            is_comparable = stable_until[indices, None] >= converted_by[events]
            concordance = is_comparable * (1 + np.sign(scores[events] - scores[indices, None])) / 2
            concordant_pairs += (stratum_weights @ concordance * weights[:, events]).sum(axis=1)
            all_pairs += (stratum_weights @ is_comparable * weights[:, events]).sum(axis=1)
    return concordant_pairs / all_pairs


def compute_mean_recall(predicted_labels: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    recalls = [compute_mean(predicted_labels == label, weights * (labels == label)) for label in np.unique(labels)]
    mean_recall: np.ndarray = np.mean(recalls, axis=0)
    return mean_recall


def compute_calibration_error(probabilities: np.ndarray, one_hot: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the expected calibration error over bins of equal width, averaged over the classes."""
    errors = []
    for predicted, observed in zip(probabilities.T, one_hot.T, strict=True):
        bin_indices = (predicted * _CALIBRATION_BIN_COUNT).astype(int).clip(0, _CALIBRATION_BIN_COUNT - 1)
        binned_differences = np.eye(_CALIBRATION_BIN_COUNT)[bin_indices] * (predicted - observed)[:, None]
        errors.append(np.abs(weights @ binned_differences).sum(axis=1) / weights.sum(axis=1))
    mean_error: np.ndarray = np.mean(errors, axis=0)
    return mean_error
