"""The variance of a contrast estimate when participants differ in variance or are related.

The sandwich estimate at one voxel has only about as many degrees of freedom as the smaller group has participants,
which costs much power at family-wise thresholds. Its ratio to the least-squares estimate is therefore shrunk towards
the mean ratio of all voxels, by empirical Bayes. The statistic ranges from a rescaled Student's t, if the ratios differ
only by chance, to Welch's t.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from megamorph.stats.residualization import compute_column_sums_of_squares

# No voxel's ratio is less than this fraction of the mean ratio.
_MIN_RELATIVE_RATIO = 0.1


@dataclass(frozen=True)
class SandwichEstimator:
    """The cluster-robust HC2 variance of the projections on orthonormal regressors, averaged over the regressors."""

    regressors: np.ndarray
    score_matrices: list[sparse.csr_array]  # for each regressor, from residuals to the groups' scores
    group_fractions: np.ndarray  # of the regressors' sum of squares
    residual_df: int

    @classmethod
    def from_bases(cls, regressors: np.ndarray, fitted_basis: np.ndarray, groups: np.ndarray) -> Self:
        """Build the estimator for the residuals of a model with the orthonormal `fitted_basis`."""
        (n_rows, n_effects), leverages = regressors.shape, np.square(fitted_basis).sum(axis=1)
        weights = regressors / np.sqrt(np.maximum(1 - leverages, 1e-4) * n_effects)[:, None]
        matrices = [sparse.csr_array((row, (groups, np.arange(n_rows)))) for row in weights.T.astype(np.float32)]
        fractions = np.bincount(groups, np.square(regressors).mean(axis=1)).astype(np.float32)
        return cls(regressors, matrices, fractions, n_rows - fitted_basis.shape[1])

    def compute_ratios(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's ratio of sandwich to least-squares variance, and the sampling variance of that ratio."""
        contributions = np.asarray(sum(np.square(matrix @ residuals) for matrix in self.score_matrices))
        contributions *= self.residual_df / np.maximum(compute_column_sums_of_squares(residuals), 1e-12)
        ratios = contributions.sum(axis=0)
        contributions -= self.group_fractions[:, None] * ratios
        return ratios, compute_column_sums_of_squares(contributions)


@dataclass(frozen=True)
class ModeratedVariance:
    """The robust residual sum of squares at each voxel, as a linear function of the explained fraction.

    `intercepts` depend only on the squared residuals of the nuisance model, which resampling leaves in place. The
    observed and the resampled statistics are therefore the same function of their projections.
    """

    intercepts: np.ndarray
    slope: float
    mean_ratio: float

    @classmethod
    def fit(
        cls,
        null_sandwich: SandwichEstimator,
        null_ratios: np.ndarray,
        *,
        ratios: np.ndarray,
        ratio_variances: np.ndarray,
        is_voxelwise: bool,
    ) -> Self:
        """Estimate the shrinkage from the full model's `ratios`, and apply it to those of the nuisance model."""
        mean_ratio = max(float(ratios.mean()), 1e-3) if len(ratios) else 1.0
        voxel_weight = 0.0
        if is_voxelwise and len(ratios) > 1:
            voxel_weight = max(1 - float(ratio_variances.mean()) / max(float(ratios.var(ddof=1)), 1e-12), 0)
        # An effect raises the nuisance model's ratio, to `effect_ratio` if it explains all of the variance.
        effect_ratio = float(null_sandwich.compute_ratios(null_sandwich.regressors)[0].mean())
        null_df, n_effects = null_sandwich.residual_df, null_sandwich.regressors.shape[1]
        own_weight = voxel_weight * (null_df - n_effects) / max(null_df - n_effects * effect_ratio, 1)
        pooled = (1 - voxel_weight) * mean_ratio
        return cls(pooled + own_weight * null_ratios, pooled + own_weight * effect_ratio, mean_ratio)

    def compute_unexplained(self, explained: np.ndarray, voxels: slice) -> np.ndarray:
        """Return the robust counterpart of `1 - explained`, whose last axis is `voxels`."""
        floor = _MIN_RELATIVE_RATIO * self.mean_ratio
        unexplained, minimum = explained * -self.slope, explained * -floor
        unexplained += self.intercepts[voxels]
        minimum += floor * (1 + 1e-5)
        return np.asarray(np.maximum(unexplained, minimum, out=unexplained))
