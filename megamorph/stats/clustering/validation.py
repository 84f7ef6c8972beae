"""Tests of whether a partition reflects real subgroups.

Any method partitions any point cloud, and always splits an elongated cloud at the same position, so stability alone is
no evidence. A partition must also have a density gap between its clusters, separate them better than the method
separates a single Gaussian, and not be explained by a covariate.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

from megamorph._utils.executor import Executor
from megamorph.stats.clustering.methods import AssignmentRule, ClusteringMethod

MIN_STABILITY = 0.6
MIN_CLUSTER_SIZE = 5
_MAX_SADDLE_RATIO = 0.6
# The tail of a skewed cohort has a few points, and so has chance gaps that Gaussian references seldom match.
_MIN_GAP_Z_SCORE = 2.5
_MAX_EXPLAINED_FRACTION = 0.5  # of the variance in cluster membership, by any one covariate
_ALPHA = 0.05
_N_REFERENCE_BATCHES = 4


class _ClusterPair(NamedTuple):
    """Two clusters, projected on the direction that separates them."""

    separation: float  # the distance between their means, in pooled standard deviations
    saddle_ratio: float  # the minimum density between them, relative to the lower of their peak densities
    gap_z_score: float  # the difference of those two densities, over its standard error
    points: np.ndarray


class _PartitionScore(NamedTuple):
    stability: float
    closest_pair: _ClusterPair
    rejection_reason: str  # empty if the partition passes


@dataclass(frozen=True)
class ClusterValidator:
    """The validation of one method on one set of points.

    `covariate_groups` has an integer code for each point, by covariate name. `n_spaces` is the number of sets of points
    among which this one was selected.
    """

    method: ClusteringMethod
    points: np.ndarray
    controls: np.ndarray
    covariate_groups: Mapping[str, np.ndarray]
    n_resamples: int
    n_spaces: int = 1

    def compute_best_separation(self, cluster_counts: list[int]) -> float:
        """Return the largest separation among the partitions that pass the tests which need no resampling, or 0."""
        scores = [self._score_partition(n_clusters, resample=False) for n_clusters in cluster_counts]
        return max((score.closest_pair.separation for score in scores if not score.rejection_reason), default=0.0)

    def validate_cluster_counts(self, cluster_counts: list[int], executor: Executor) -> pd.DataFrame:
        """Return a row for each number of clusters. The column "objection" is empty for those that pass."""
        scores = executor.map(self._score_partition, cluster_counts, "resample")
        # Exceeding this many references by chance has a probability of alpha, summed over all counts and spaces.
        n_references = round(len(cluster_counts) * self.n_spaces / _ALPHA)
        seed_batches = [range(start, n_references, _N_REFERENCE_BATCHES) for start in range(_N_REFERENCE_BATCHES)]
        rows = []
        for n_clusters, (stability, closest_pair, rejection_reason) in zip(cluster_counts, scores, strict=True):
            if not rejection_reason:
                task = partial(self._compute_max_null_separation, closest_pair.points)
                if closest_pair.separation <= max(executor.map(task, seed_batches, "compare with null")):
                    rejection_reason = "no cleaner than chance"
            rows.append((n_clusters, stability, closest_pair.separation, rejection_reason))
        return pd.DataFrame(rows, columns=["clusters", "stability", "separation", "objection"])

    def _score_partition(self, n_clusters: int, *, resample: bool = True) -> _PartitionScore:
        """Apply every test but the comparison with Gaussian references, which is the slowest."""
        rule = self.method(self.points, self.controls, n_clusters, 0)
        labels = rule.predict(self.points)
        pairs = list(_iter_cluster_pairs(rule, self.points))
        stability = 1.0
        if resample:
            stability = float(np.mean([self._compute_agreement(n_clusters, seed) for seed in range(self.n_resamples)]))
        confounders = [
            name
            for name, groups in self.covariate_groups.items()
            if _compute_explained_fraction(labels, groups) > _MAX_EXPLAINED_FRACTION
        ]
        rejection_reason = ""
        if np.bincount(labels, minlength=n_clusters).min() < MIN_CLUSTER_SIZE:
            rejection_reason = "a cluster is too small"
        elif confounders:
            rejection_reason = f"follows {' and '.join(confounders)}"
        elif stability < MIN_STABILITY:
            rejection_reason = "unstable"
        elif any(pair.saddle_ratio > _MAX_SADDLE_RATIO or pair.gap_z_score < _MIN_GAP_Z_SCORE for pair in pairs):
            rejection_reason = "no gap between clusters"
        return _PartitionScore(stability, min(pairs, key=lambda pair: pair.separation), rejection_reason)

    def _compute_agreement(self, n_clusters: int, seed: int) -> float:
        """Return the adjusted Rand index, on all points, between the rules fitted to two disjoint halves."""
        rng = np.random.default_rng(seed)
        point_halves = np.array_split(rng.permutation(self.points), 2)
        control_halves = np.array_split(rng.permutation(self.controls), 2)
        labelings = [
            self.method(points, controls, n_clusters, seed).predict(self.points)
            for points, controls in zip(point_halves, control_halves, strict=True)
        ]
        return float(adjusted_rand_score(*labelings))

    def _compute_max_null_separation(self, points: np.ndarray, seeds: range) -> float:
        """Return the best separation from bisecting Gaussian samples with the mean and covariance of `points`."""
        mean = points.mean(axis=0)
        _, singular_values, right_vectors = np.linalg.svd(points - mean, full_matrices=False)
        max_separation = 0.0
        for seed in seeds:
            noise = np.random.default_rng(seed).standard_normal((len(points), len(singular_values)))
            reference = mean + np.linalg.qr(noise - noise.mean(axis=0))[0] * singular_values @ right_vectors
            (pair,) = _iter_cluster_pairs(self.method(reference, self.controls, 2, seed), reference)
            max_separation = max(max_separation, pair.separation)
        return max_separation


def _iter_cluster_pairs(rule: AssignmentRule, points: np.ndarray) -> Iterator[_ClusterPair]:
    labels = rule.predict(points)
    for pair in combinations(range(len(rule.offsets)), 2):
        direction = rule.weights[:, pair[1]] - rule.weights[:, pair[0]]
        first, second = (points[labels == label] @ direction for label in pair)
        if min(len(first), len(second)) < 2:
            yield _ClusterPair(0.0, np.inf, 0.0, points)
            continue
        distance, projections = second.mean() - first.mean(), np.append(first, second)
        pooled_std = np.sqrt((len(first) * first.var() + len(second) * second.var()) / len(projections) + 1e-300)
        # A Gaussian kernel density estimate at 11 positions from the first mean (0) to the second (1).
        positions = (projections[:, None] - first.mean()) / distance
        kernel = np.exp(-0.5 * ((positions - np.linspace(0, 1, 11)) / 0.1) ** 2)
        density = kernel.sum(axis=0)
        saddle, peak = density.argmin(), min(density[:3].argmax(), 8 + density[8:].argmax(), key=density.__getitem__)
        differences = kernel[:, peak] - kernel[:, saddle]
        gap_z_score = differences.sum() / (np.linalg.norm(differences) + 1e-300)
        saddle_ratio = density[saddle] / density[peak]
        yield _ClusterPair(distance / pooled_std, saddle_ratio, gap_z_score, points[np.isin(labels, pair)])


def _compute_explained_fraction(labels: np.ndarray, groups: np.ndarray) -> float:
    """Return the adjusted R squared of cluster membership on `groups`, for the cluster where it is largest."""
    n_points = len(labels)
    counts = np.zeros((groups.max() + 1, labels.max() + 1))
    np.add.at(counts, (groups, labels), 1)
    counts = counts[counts.any(axis=1)]
    within_squares = (counts * (1 - counts / counts.sum(axis=1, keepdims=True))).sum(axis=0)
    within_variance = within_squares / max(n_points - len(counts), 1)
    total_variance = counts.sum(axis=0) * (1 - counts.sum(axis=0) / n_points) / (n_points - 1)
    return float(np.max(1 - within_variance / np.maximum(total_variance, 1e-12)))
