"""The test statistic of one contrast at every voxel, for the observed data and for random sign flips.

Unlike a permutation, a sign flip leaves each participant's variance in place, so groups and sites may differ in it. The
data are never resampled. The tested regressors are flipped and made orthogonal to the nuisance terms again, which is
the standardized sign-flip score test, so a whole batch of resamples is one matrix product with each chunk. As in a
wild bootstrap, the two multipliers differ in size, so that the resamples keep some of the data's skewness.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, stats

from megamorph.exceptions import MegamorphError
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.glm.variance import ModeratedVariance, SandwichEstimator
from megamorph.stats.residualization import (
    compute_column_sums_of_squares,
    compute_orthonormal_basis,
    residualize_in_place,
)

_MAX_PROJECTION_SIZE = 1 << 17  # values in one matrix product
_LEVERAGE_ITERATIONS = 10
_CLEAR_EFFECT_P = 0.01
# Symmetric flips (0.5) give too many false positives if the values are skewed and the groups differ in size, as in
# unsmoothed tissue maps. Mammen's multipliers (0.72) give too few, and lose power.
_FLIP_PROBABILITY = 0.645


class NullModel(NamedTuple):
    """The data that are resampled: the nuisance model's residuals, or the full model's in `effect_mask`."""

    variance: ModeratedVariance
    effect_mask: np.ndarray


class ContrastFit(NamedTuple):
    """The results of least squares, with one value for each voxel."""

    statistic: np.ndarray  # t, or else the square root of F, so that both are on the same scale
    partial_eta_squared: np.ndarray
    effect: np.ndarray  # the contrast estimate; meaningful only for a t test
    residual_std: np.ndarray  # meaningful only for a t test
    null_model: NullModel


@dataclass(frozen=True)
class ContrastTest:
    """One contrast of one design.

    Each `vector_size` consecutive columns of the data form a vector, which is tested by Pillai's trace.
    """

    effect_basis: np.ndarray  # orthonormal, and orthogonal to `nuisance_basis`
    nuisance_basis: np.ndarray  # orthonormal
    groups: np.ndarray  # each row's index among the independent units, such as families, which share a multiplier
    effect_scale: float  # converts a projection on `effect_basis` into the contrast estimate
    vector_size: int

    @classmethod
    def from_design(
        cls, design_matrix: np.ndarray, weights: np.ndarray, groups: np.ndarray | None = None, vector_size: int = 1
    ) -> Self:
        """Build the test of the contrast `weights`. `design_matrix` must have full rank.

        Rows with the same value of `groups` may be correlated. By default, all rows are independent.
        """
        n_rows, n_coefficients = design_matrix.shape
        if n_rows - n_coefficients <= vector_size:
            raise MegamorphError(f"{n_rows} participants are too few for a design of {n_coefficients} columns.")
        norms = np.linalg.norm(design_matrix, axis=0)
        normalized, weights = design_matrix / norms, weights / norms
        nuisance_basis = compute_orthonormal_basis(normalized @ linalg.null_space(weights))
        estimator = np.linalg.pinv(normalized).T @ weights.T
        effect_scale = float(np.linalg.norm(estimator))
        if len(weights) == 1:
            effect_basis = estimator / effect_scale
        else:
            effect_basis = compute_orthonormal_basis(estimator / np.linalg.norm(estimator, axis=0))
        group_indices = np.arange(n_rows) if groups is None else np.unique(groups, return_inverse=True)[1]
        return cls(effect_basis, nuisance_basis, group_indices, effect_scale, vector_size)

    @property
    def n_effects(self) -> int:
        return int(self.effect_basis.shape[1])

    @property
    def is_t_test(self) -> bool:
        return self.n_effects * self.vector_size == 1

    @property
    def degrees_of_freedom(self) -> tuple[int, int]:
        """The numerator and denominator degrees of freedom of F."""
        residual_df = len(self.effect_basis) - self.n_effects - self.nuisance_basis.shape[1]
        return self.n_effects * self.vector_size, self._rank * (residual_df - self.vector_size + self._rank)

    @property
    def _rank(self) -> int:
        return min(self.n_effects, self.vector_size)

    def compute_threshold(self, p_value: float) -> float:
        """Return the statistic whose parametric, uncorrected, two-sided p-value is `p_value`."""
        return float(np.sqrt(stats.f.isf(p_value, *self.degrees_of_freedom)))

    def fit(self, matrix: ChunkedMatrix) -> ContrastFit:
        """Estimate the contrast and its variance at every voxel."""
        projections, explained, norms, null_ratios, ratios, ratio_variances = matrix.map_chunks(
            self._fit_chunk, "fit voxels"
        )
        estimate_variance = partial(
            ModeratedVariance.fit,
            self._make_sandwich(self.nuisance_basis),
            ratios=ratios[norms > 0],
            ratio_variances=ratio_variances[norms > 0],
            is_voxelwise=self.vector_size == 1,
        )
        statistic = self._compute_statistics(explained, projections, estimate_variance(null_ratios), slice(None))
        # A true effect left in the residuals would widen the null distribution and hide weaker ones. It is removed only
        # if a Bonferroni test rejects the global null hypothesis, so that the test of that hypothesis is unchanged.
        effect_mask = np.abs(statistic) > self.compute_threshold(_CLEAR_EFFECT_P)
        effect_mask &= np.abs(statistic).max() > self.compute_threshold(_CLEAR_EFFECT_P / len(statistic))
        null_ratios[effect_mask] = ratios[effect_mask]
        null_model = NullModel(estimate_variance(null_ratios), effect_mask)
        residual_std = norms * np.sqrt(np.maximum(1 - explained, 1e-7) / self.degrees_of_freedom[1])
        return ContrastFit(statistic, explained, projections * norms * self.effect_scale, residual_std, null_model)

    def compute_null_statistics(self, matrix: ChunkedMatrix, null_model: NullModel, seeds: range) -> np.ndarray:
        """Return the statistics, with shape (n_seeds, n_voxels). A seed gives the same flips on any worker."""
        bases = self.draw_null_bases(seeds).reshape(-1, len(matrix)).astype(np.float32)
        statistics = np.empty((len(seeds), matrix.n_columns // self.vector_size), np.float32)
        step = max(_MAX_PROJECTION_SIZE // len(bases), 256) * self.vector_size
        variance, is_effect_column = null_model.variance, null_model.effect_mask.repeat(self.vector_size)
        for values, column_slice in matrix.iter_chunks():
            residuals, _ = self._normalize_residuals(values)
            if len(columns := np.flatnonzero(is_effect_column[column_slice])):
                full_residuals = residualize_in_place(residuals[:, columns], self.effect_basis, has_intercept=False)
                residuals[:, columns] = self._normalize_residuals(full_residuals)[0]
            for start in range(0, residuals.shape[1], step):
                projections = (bases @ residuals[:, start : start + step]).reshape(len(seeds), self.n_effects, -1)
                explained = self._compute_explained_fractions(projections)
                first_voxel = (column_slice.start + start) // self.vector_size
                voxels = slice(first_voxel, first_voxel + explained.shape[1])
                statistics[:, voxels] = self._compute_statistics(explained, projections[:, 0], variance, voxels)
        return statistics

    def draw_null_bases(self, seeds: range) -> np.ndarray:
        """Return an orthonormal basis of the flipped regressors for each seed: (n_seeds, n_effects, n_rows)."""
        group_count = self.groups.max() + 1
        is_flipped = np.array([np.random.default_rng(seed).random(group_count) < _FLIP_PROBABILITY for seed in seeds])
        multipliers = _FLIP_PROBABILITY - is_flipped  # Their mean is zero, and their scale cancels below.
        flipped = (multipliers[:, None, self.groups] * self._correct_for_leverage().T).reshape(-1, len(self.groups))
        flipped -= (flipped @ self.nuisance_basis) @ self.nuisance_basis.T
        bases = flipped.reshape(len(seeds), self.n_effects, -1)
        # In a small design, a flipped regressor can lie in the nuisance space, and then explains nothing.
        eigenvalues, eigenvectors = np.linalg.eigh(bases @ bases.mT)
        scales = (eigenvalues > 1e-10) / np.sqrt(np.maximum(eigenvalues, 1e-10))
        return np.asarray((eigenvectors * scales[:, None]).mT @ bases)

    def _correct_for_leverage(self) -> np.ndarray:
        """Rescale the regressors' rows so that each keeps its weight, on average, once flipped and residualized.

        Otherwise the nuisance terms move weight from a small group to the others, whose variance may be lower.
        """
        nuisance, expected = self.nuisance_basis, np.square(self.effect_basis).sum(axis=1)
        leverages, factors = np.square(nuisance).sum(axis=1), np.ones(len(expected))
        for _ in range(_LEVERAGE_ITERATIONS):
            weights = factors * expected
            received = (nuisance @ ((nuisance.T * weights) @ nuisance) * nuisance).sum(axis=1)
            factors *= expected / np.maximum(weights * (1 - 2 * leverages) + received, 1e-20)
        return np.asarray(self.effect_basis * np.sqrt(factors)[:, None])

    def _make_sandwich(self, *fitted_bases: np.ndarray) -> SandwichEstimator:
        return SandwichEstimator.from_bases(self.effect_basis, np.hstack(fitted_bases), self.groups)

    def _fit_chunk(self, values: np.ndarray, _: slice) -> np.ndarray:
        residuals, norms = self._normalize_residuals(values)
        effect_basis = self.effect_basis.astype(np.float32)
        projections = effect_basis.T @ residuals
        null_ratios = self._make_sandwich(self.nuisance_basis).compute_ratios(residuals)[0]
        residuals -= effect_basis @ projections
        ratios, ratio_variances = self._make_sandwich(self.nuisance_basis, effect_basis).compute_ratios(residuals)
        step = self.vector_size
        return np.stack(
            [
                projections[0, ::step],
                self._compute_explained_fractions(projections),
                norms[::step],
                *(array.reshape(-1, step).mean(axis=1) for array in (null_ratios, ratios, ratio_variances)),
            ]
        )

    def _compute_explained_fractions(self, projections: np.ndarray) -> np.ndarray:
        """Return partial eta squared from projections of shape (..., n_effects, n_columns)."""
        squares = np.square(projections)
        explained = squares[..., 0, :] if self.n_effects == 1 else squares.sum(axis=-2)
        if self.vector_size == 1:
            return explained
        return np.asarray(
            sum(explained[..., axis :: self.vector_size] for axis in range(self.vector_size)) / self._rank
        )

    def _compute_statistics(
        self, explained: np.ndarray, projections: np.ndarray, variance: ModeratedVariance, voxels: slice
    ) -> np.ndarray:
        numerator_df, denominator_df = self.degrees_of_freedom
        scales = variance.compute_unexplained(explained, voxels)
        scales *= numerator_df / denominator_df
        return np.asarray(projections / np.sqrt(scales, out=scales) if self.is_t_test else np.sqrt(explained / scales))

    def _normalize_residuals(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the nuisance model's residuals at unit norm, with vectors whitened, and their original norms."""
        has_intercept = bool(np.allclose(self.nuisance_basis @ self.nuisance_basis.sum(axis=0), 1, atol=1e-6))
        residuals = residualize_in_place(values, self.nuisance_basis, has_intercept=has_intercept)
        norms = np.sqrt(compute_column_sums_of_squares(residuals))
        if self.vector_size == 1:
            residuals /= np.where(norms > 0, norms, 1)
            return residuals, norms
        vectors = residuals.reshape(len(residuals), -1, self.vector_size).transpose(1, 0, 2).astype(float)
        eigenvalues, eigenvectors = np.linalg.eigh(vectors.transpose(0, 2, 1) @ vectors)
        is_nonzero = eigenvalues > 1e-10 * eigenvalues[:, -1:]
        whitened = vectors @ (eigenvectors * (is_nonzero / np.sqrt(np.where(is_nonzero, eigenvalues, 1)))[:, None])
        return whitened.transpose(1, 0, 2).reshape(residuals.shape).astype(np.float32), norms
