"""Growth of a network region from its seed voxel."""

from functools import partial

import numpy as np
from scipy.special import expit, logit

from megamorph.stats.bayesian_network.discretization import discretize_columns
from megamorph.stats.bayesian_network.k2_score import compute_k2_gains
from megamorph.stats.bayesian_network.network import NetworkRegion
from megamorph.stats.chunked_matrix import ChunkedMatrix

_N_GROWTH_ITERATIONS = 3
_N_EM_ITERATIONS = 30


def grow_region(
    states: ChunkedMatrix,
    *,
    n_states: int,
    seed_column: int,
    seed_states: np.ndarray,
    candidate_columns: np.ndarray,
    labels: np.ndarray,
    parent_states: np.ndarray,
    similarity_threshold: float | None,
) -> NetworkRegion:
    """Select the candidates that predict `labels`, covary with the region, and add little once its state is known.

    A single voxel is noisy, so the region's state starts as `seed_states` and is then voted on by its voxels.
    `parent_states` is the joint state of the variable's other parents. Without a `similarity_threshold`, the similar
    voxels are found by a latent class model.
    """

    def compute_gains(conditioning_states: np.ndarray, columns: np.ndarray) -> np.ndarray:
        gains = states.select_columns(columns).map_chunks(
            lambda values, _: compute_k2_gains(values, n_states, labels[None], conditioning_states), "score voxels"
        )
        return gains.ravel()

    def vote_on_states(columns: np.ndarray) -> np.ndarray:
        votes = states.select_columns(columns).sum_chunks(lambda values, _: values.sum(axis=1), "vote")
        return discretize_columns((votes - votes.mean()).astype(np.float32)[:, None], n_states)[:, 0]

    marginal_gains = compute_gains(parent_states, candidate_columns)
    candidates, region_states = states.select_columns(candidate_columns), seed_states
    for _ in range(_N_GROWTH_ITERATIONS):
        similarity = candidates.map_chunks(partial(_compute_similarity, region_states, n_states), "grow region")
        if similarity_threshold is None:
            is_similar = _classify_by_latent_class(similarity)
        else:
            is_similar = similarity >= similarity_threshold
        is_selected = (is_similar & (marginal_gains > 0)) | (candidate_columns == seed_column)
        columns = candidate_columns[is_selected]
        region_states = vote_on_states(columns)
    conditional_gains = compute_gains(parent_states * n_states + region_states, columns)
    columns = columns[(conditional_gains < marginal_gains[is_selected] / 2) | (columns == seed_column)]
    return NetworkRegion(seed_column, columns, vote_on_states(columns))


def _compute_similarity(region_states: np.ndarray, n_states: int, states: np.ndarray, _: slice) -> np.ndarray:
    """Return the shift in each voxel's mean state between the region's extreme states: 0 for none, and at most 1."""
    high_mean = states[region_states == region_states.max()].mean(axis=0)
    low_mean = states[region_states == region_states.min()].mean(axis=0)
    similarity: np.ndarray = (high_mean - low_mean) / (n_states - 1)
    return similarity


def _classify_by_latent_class(similarity: np.ndarray) -> np.ndarray:
    """Return a mask of the voxels that more probably belong to the region's latent class than to the background.

    The background variance is estimated robustly, not binomial, because all voxels of a brain are correlated.
    """
    background_mean = np.median(similarity)
    if background_mean > similarity.max() / 2:  # the mask is so tight that there is no background
        return np.asarray(similarity > similarity.max() / 2)
    variance = max(1.4826 * np.median(np.abs(similarity - background_mean)), 0.01) ** 2
    # The seed is perfectly similar to itself, so the class mean starts from several voxels.
    class_mean, class_prior = np.sort(similarity)[-10:].mean(), 1 / len(similarity)
    for _ in range(_N_EM_ITERATIONS):
        log_ratio = (class_mean - background_mean) * (similarity - (class_mean + background_mean) / 2) / variance
        posterior = expit(logit(class_prior) + log_ratio) + 1e-12
        class_mean, class_prior = posterior @ similarity / posterior.sum(), min(posterior.mean(), 0.5)
    return np.asarray(posterior > 0.5)
