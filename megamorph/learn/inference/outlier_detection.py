"""Detection of scans that differ from a model's training scans, without storing any training row."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.stats import median_abs_deviation
from sklearn.kernel_approximation import RBFSampler
from sklearn.svm import OneClassSVM

from megamorph._utils.serialization import serializable
from megamorph.learn.data.sources import FeatureSource
from megamorph.learn.model_selection.splitters import subsample_rows

# Distances in robust standard deviations. Beyond the first, a scan is an outlier if the one-class SVM also rejects it.
# Beyond the second, it always is.
_SUSPECT_DISTANCE = 4.0
_OUTLIER_DISTANCE = 7.0
_MIN_PROFILE = -3  # Being unusually close to the training mean is no evidence of an outlier.
_FOURIER_FEATURE_COUNT = 256
_MAX_TRAINING_ROWS = 2000


@serializable(
    "novelty",
    feature_means="centres",
    log_distance_medians="usual",
    log_distance_scales="variation",
    frequencies="frequencies",
    phases="phases",
    coefficients="weights",
)
@dataclass(frozen=True)
class OutlierDetector:
    """A one-class SVM on each scan's profile: its standardized log distance from the training mean in each feature set.

    The SVM works on random Fourier features, so it needs only coefficients and no support vectors.
    """

    feature_means: dict[str, np.ndarray]
    log_distance_medians: np.ndarray
    log_distance_scales: np.ndarray
    frequencies: np.ndarray
    phases: np.ndarray
    coefficients: np.ndarray

    @classmethod
    def fit(cls, source: FeatureSource, row_indices: np.ndarray) -> Self:
        row_indices = subsample_rows(row_indices, _MAX_TRAINING_ROWS)
        row_count = len(row_indices)
        feature_means = {name: _compute_feature_means(source, name, row_indices) for name in source.names}
        # The added constant converts each distance to that from the mean of the other rows.
        log_distances = _compute_log_distances(source, row_indices, feature_means) + np.log(row_count / (row_count - 1))
        medians = np.median(log_distances, axis=0)
        # A few rows can agree by chance, and the distances of a set with few features have a long lower tail.
        robust_stds = median_abs_deviation(log_distances, scale="normal") * np.sqrt(1 + 20 / row_count)
        upper_tail_stds = (np.quantile(log_distances, 0.98, axis=0) - medians) / 2.5
        scales = np.maximum(robust_stds, upper_tail_stds).clip(0.02)
        sampler = RBFSampler(gamma=0.1 / len(feature_means), n_components=_FOURIER_FEATURE_COUNT, random_state=0)
        fourier_features = sampler.fit_transform(((log_distances - medians) / scales).clip(_MIN_PROFILE))
        svm = OneClassSVM(kernel="linear", nu=0.02).fit(fourier_features)
        coefficients = svm.coef_[0] * np.sqrt(2 / _FOURIER_FEATURE_COUNT) / svm.offset_[0]
        return cls(feature_means, medians, scales, sampler.random_weights_, sampler.random_offset_, coefficients)

    def compute_profiles(self, source: FeatureSource) -> np.ndarray:
        """Return the profile of every row of `source`, with one column for each feature set."""
        log_distances = _compute_log_distances(source, np.arange(len(source)), self.feature_means)
        profiles: np.ndarray = (log_distances - self.log_distance_medians) / self.log_distance_scales
        return profiles

    def score_outliers(self, profiles: np.ndarray) -> dict[str, np.ndarray]:
        """Return the columns "outlier" (0 or 1), "outlier_score" and "distance".

        "outlier_score" is positive outside the SVM's boundary. "distance" is the maximum of the profile.
        """
        scores = 1 - np.cos(profiles.clip(_MIN_PROFILE) @ self.frequencies + self.phases) @ self.coefficients
        distances = profiles.max(axis=1)
        is_outlier = (distances > _OUTLIER_DISTANCE) | ((distances > _SUSPECT_DISTANCE) & (scores > 0))
        return {"outlier": is_outlier.astype(int), "outlier_score": scores, "distance": distances}


def _compute_feature_means(source: FeatureSource, name: str, row_indices: np.ndarray) -> np.ndarray:
    blocks = source.get_column_blocks(name)
    block_means = [source.read(name, row_indices, block).mean(axis=0, dtype=float) for block in blocks]
    return np.concatenate(block_means).astype(np.float32)


def _compute_log_distances(
    source: FeatureSource, row_indices: np.ndarray, feature_means: dict[str, np.ndarray]
) -> np.ndarray:
    squared_distances = np.full((len(row_indices), len(feature_means)), 1e-30)
    for set_index, (name, means) in enumerate(feature_means.items()):
        for block in source.get_column_blocks(name):
            squared_distances[:, set_index] += np.square(source.read(name, row_indices, block) - means[block]).sum(1)
    return np.log(squared_distances) / 2
