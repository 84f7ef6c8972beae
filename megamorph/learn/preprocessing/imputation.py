"""Imputation of missing measures from the observed ones, and the error that it leaves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self, override

import numpy as np
from sklearn.utils.extmath import randomized_svd

from megamorph._utils.serialization import serializable
from megamorph.geometry import Volume
from megamorph.learn.data.sources import FeatureSource

_MAX_FACTORS = 20
_MIN_ROWS_PER_FACTOR = 10
_MAX_TRAINING_Z_SCORE = 4  # Larger values are clipped, so that no factor describes one participant.
_MIN_UNIQUE_VARIANCE = 0.02
_EM_ITERATION_COUNT = 4
_DRAW_COUNT = 32


@serializable("factor-imputer", loadings="loadings", unique_variances="unique_variances")
@dataclass(frozen=True)
class FactorImputer:
    """A Gaussian model of z-scores with covariance `loadings @ loadings.T + diag(unique_variances)`.

    Imputing the mean instead would pull every prediction towards the mean in proportion to the missing fraction.
    """

    loadings: np.ndarray
    unique_variances: np.ndarray

    @classmethod
    def fit(cls, z_scores: np.ndarray, is_missing: np.ndarray) -> Self:
        """Fit principal factors to `z_scores`, which are zero where `is_missing`."""
        row_count, column_count = z_scores.shape
        factor_count = max(min(_MAX_FACTORS, row_count // _MIN_ROWS_PER_FACTOR, column_count // 3), 1)
        completed = z_scores.clip(-_MAX_TRAINING_Z_SCORE, _MAX_TRAINING_Z_SCORE)
        degrees_of_freedom = np.maximum((~is_missing).sum(axis=0) - factor_count - 1, 1)
        for _ in range(_EM_ITERATION_COUNT if is_missing.any() else 1):
            left, singular_values, right = randomized_svd(completed, factor_count, n_iter=3, random_state=0)
            residuals = np.where(is_missing, 0, completed - (left * singular_values) @ right)
            # The factors also absorb their fraction of the unique variance.
            unique_variances = np.square(residuals).sum(axis=0) / degrees_of_freedom
            unique_variances /= max(1 - factor_count / column_count, 0.5)
            factor_variances = (singular_values**2 / row_count - unique_variances.mean()).clip(0)
            imputer = cls(right.T * np.sqrt(factor_variances), unique_variances.clip(_MIN_UNIQUE_VARIANCE))
            completed = imputer.impute(completed, is_missing)
        return imputer

    def impute(self, z_scores: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
        """Return `z_scores` with each missing value replaced by its expectation given the rest of its row."""
        incomplete = np.flatnonzero(is_missing.any(axis=1))
        if not len(incomplete):
            return z_scores
        values, mask = z_scores[incomplete], is_missing[incomplete]
        projections = np.where(mask, 0, values / self.unique_variances) @ self.loadings
        factors = np.linalg.solve(self._compute_factor_precisions(mask), projections[..., None])[..., 0]
        imputed = z_scores.copy()
        imputed[incomplete] = np.where(mask, factors @ self.loadings.T, values)
        return imputed

    def draw_errors(self, is_missing: np.ndarray, seed: int) -> Iterator[np.ndarray]:
        """Yield random errors of `impute`. All rows share the random numbers, so no row depends on the others."""
        rng, (column_count, factor_count) = np.random.default_rng(seed), self.loadings.shape
        roots = np.linalg.cholesky(np.linalg.inv(self._compute_factor_precisions(is_missing)))
        for _ in range(_DRAW_COUNT):
            common_errors = (roots @ rng.normal(size=factor_count)) @ self.loadings.T
            yield is_missing * (common_errors + np.sqrt(self.unique_variances) * rng.normal(size=column_count))

    def _compute_factor_precisions(self, is_missing: np.ndarray) -> np.ndarray:
        """Return the posterior precision matrix of each row's factors."""
        column_count, factor_count = self.loadings.shape
        outer_products = np.einsum("ji,jk->jik", self.loadings, self.loadings).reshape(column_count, -1)
        information = (~is_missing / self.unique_variances) @ outer_products
        precisions: np.ndarray = information.reshape(-1, factor_count, factor_count) + np.eye(factor_count)
        return precisions


class PerturbedSource(FeatureSource):
    """The rows of `parent`, followed by copies of its rows `copied_indices` with `errors` added to some sets."""

    def __init__(self, parent: FeatureSource, copied_indices: np.ndarray, errors: Mapping[str, np.ndarray]) -> None:
        self.parent = parent
        self.errors = errors
        self.names, self.tabular_names = parent.names, parent.tabular_names
        self.parent_indices = np.concatenate([np.arange(len(parent)), copied_indices])

    @override
    def __len__(self) -> int:
        return len(self.parent_indices)

    @override
    def count_features(self, name: str) -> int:
        return self.parent.count_features(name)

    @override
    def get_column_blocks(self, name: str) -> list[slice]:
        return self.parent.get_column_blocks(name)

    @override
    def get_layout(self, name: str) -> Volume | None:
        return self.parent.get_layout(name)

    @override
    def read(self, name: str, row_indices: np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        values = self.parent.read(name, self.parent_indices[row_indices], columns)
        if name in self.errors:
            values, is_copy = values.copy(), row_indices >= len(self.parent)
            values[is_copy] += self.errors[name][row_indices[is_copy] - len(self.parent), columns]
        return values

    @override
    def compute_set_kernel(self, name: str, row_indices: np.ndarray, other_indices: np.ndarray) -> np.ndarray:
        if name in self.errors:
            return self._compute_dot_products(name, row_indices, other_indices)
        indices = self.parent_indices
        return self.parent.compute_set_kernel(name, indices[row_indices], indices[other_indices])
