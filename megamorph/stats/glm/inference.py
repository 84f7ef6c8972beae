"""Resampling inference for a contrast: uncorrected, FDR and family-wise p-values at every voxel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import stats

from megamorph.exceptions import MegamorphError
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.glm.linear_test import ContrastTest, NullModel
from megamorph.stats.glm.tfce import ClusterStatistics, compute_cluster_statistics, compute_max_cluster_statistics
from megamorph.stats.permutation import compute_permutation_p_values

_MIN_PERMUTATIONS = 19
_MAX_PERMUTATIONS = 1_000_000
_MAX_PERMUTATIONS_PER_BATCH = 250
_MAX_VALUES_PER_BATCH = 1 << 25
_POOLED_NULL_SIZE = 2_000_000


@dataclass(frozen=True)
class PermutationTestResult:
    """The results of a contrast, with one value for each voxel. All p-values are two-sided."""

    test: ContrastTest
    statistic: np.ndarray  # t or F
    partial_eta_squared: np.ndarray
    effect: np.ndarray  # the contrast estimate; meaningful only for a t test
    residual_std: np.ndarray  # meaningful only for a t test
    clusters: ClusterStatistics
    p_values: dict[str, np.ndarray]  # "uncorrected", "fdr", and family-wise "voxel", "cluster" and "tfce"


@dataclass(frozen=True)
class _Part:
    """The columns of the data that share a design."""

    column_indices: np.ndarray
    matrix: ChunkedMatrix
    test: ContrastTest
    null_model: NullModel


def run_permutation_test(
    matrix: ChunkedMatrix,
    test: ContrastTest,
    neighbor_indices: np.ndarray | None,
    *,
    permutations: int,
    cluster_p: float = 0.001,
    tfce: bool = True,
    alternative: tuple[np.ndarray, ContrastTest] | None = None,
) -> PermutationTestResult:
    """Test a contrast at every voxel, correcting over all voxels of all channels.

    `cluster_p` is the uncorrected p-value that forms clusters. Without `neighbor_indices` there are no cluster or
    TFCE p-values. `alternative` is a mask of some columns, and the test of another design that applies to those.
    """
    if not _MIN_PERMUTATIONS <= permutations <= _MAX_PERMUTATIONS:
        raise MegamorphError(
            f"`permutations` must be between {_MIN_PERMUTATIONS} and {_MAX_PERMUTATIONS:,}, not {permutations}."
        )
    if not 0 < cluster_p < 1:
        raise MegamorphError(f"`cluster_p` must be between 0 and 1, not {cluster_p}.")
    parts, (statistic, partial_eta_squared, effect, residual_std) = _fit_parts(matrix, test, alternative)
    n_voxels, threshold = len(statistic), test.compute_threshold(cluster_p)
    adjacency = np.full((n_voxels, 6), -1, np.int32) if neighbor_indices is None else neighbor_indices
    clusters = compute_cluster_statistics(statistic, adjacency, threshold)

    varying_voxels = np.flatnonzero(residual_std > 0)
    if not len(varying_voxels):
        raise MegamorphError(
            f"All {n_voxels:,} voxels of the feature set {matrix.feature_name!r} have zero residual variance after "
            f"adjusting for the covariates (n={len(matrix)})."
        )
    # Uncorrected p-values also come from the resamples, because with unequal variances the t distribution is inexact.
    # The statistic has nearly the same null distribution at all voxels, so pooling them resolves small p-values.
    pooling_stride = -(-len(varying_voxels) * permutations // _POOLED_NULL_SIZE)
    task = partial(
        _sample_null_distributions,
        parts=parts,
        neighbor_indices=neighbor_indices,
        threshold=threshold,
        tfce=tfce,
        pooled_voxels=varying_voxels[::pooling_stride],
    )
    values_per_permutation = max(n_voxels, len(matrix) * test.n_effects)
    batch_size = int(np.clip(_MAX_VALUES_PER_BATCH // values_per_permutation, 1, _MAX_PERMUTATIONS_PER_BATCH))
    batches = [range(start, min(start + batch_size, permutations)) for start in range(0, permutations, batch_size)]
    null_maxima, pooled_null = map(np.concatenate, zip(*matrix.executor.map(task, batches, "permute"), strict=True))

    p_values = {"voxel": compute_permutation_p_values(null_maxima[:, 0], np.abs(statistic))}
    if neighbor_indices is not None:
        p_values["cluster"] = compute_permutation_p_values(null_maxima[:, 1], clusters.mass)
        if tfce:
            p_values["tfce"] = compute_permutation_p_values(null_maxima[:, 2], np.abs(clusters.tfce))
    p_values["uncorrected"] = compute_permutation_p_values(pooled_null, np.abs(statistic))
    p_values["fdr"] = np.ones(n_voxels)
    p_values["fdr"][varying_voxels] = stats.false_discovery_control(p_values["uncorrected"][varying_voxels])
    t_or_f = statistic if test.is_t_test else statistic**2
    return PermutationTestResult(test, t_or_f, partial_eta_squared, effect, residual_std, clusters, p_values)


def _fit_parts(
    matrix: ChunkedMatrix, test: ContrastTest, alternative: tuple[np.ndarray, ContrastTest] | None
) -> tuple[list[_Part], np.ndarray]:
    """Return the fitted parts, and the statistic, partial eta squared, effect and residual SD of all columns."""
    masked_tests = (
        [(np.ones(matrix.n_columns, bool), test)] if alternative is None else [(~alternative[0], test), alternative]
    )
    parts, estimates = [], []
    for column_mask, part_test in masked_tests:
        if column_mask.any():
            part_matrix = matrix.select_columns(column_mask)
            fit = part_test.fit(part_matrix)
            parts.append(_Part(np.flatnonzero(column_mask), part_matrix.serial_copy, part_test, fit.null_model))
            estimates.append(np.stack([fit.statistic, fit.partial_eta_squared, fit.effect, fit.residual_std]))
    return parts, _merge_parts(parts, estimates)


def _merge_parts(parts: Sequence[_Part], values: Sequence[np.ndarray]) -> np.ndarray:
    if len(parts) == 1:
        return values[0]
    return np.hstack(values)[:, np.argsort(np.concatenate([part.column_indices for part in parts]))]


def _sample_null_distributions(
    seeds: range,
    *,
    parts: Sequence[_Part],
    neighbor_indices: np.ndarray | None,
    threshold: float,
    tfce: bool,
    pooled_voxels: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each permutation's maximum statistic, cluster mass and TFCE, and the magnitudes at `pooled_voxels`."""
    statistics = _merge_parts(
        parts, [part.test.compute_null_statistics(part.matrix, part.null_model, seeds) for part in parts]
    )
    maxima = np.zeros((len(seeds), 3))
    maxima[:, 0] = np.maximum(statistics.max(axis=1), -statistics.min(axis=1))
    if neighbor_indices is not None:
        maxima[:, 1:] = [
            compute_max_cluster_statistics(statistic, neighbor_indices, threshold, tfce=tfce)
            for statistic in statistics
        ]
    return maxima, np.abs(statistics[:, pooled_voxels]).ravel()
