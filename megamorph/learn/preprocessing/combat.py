"""ComBat (Johnson et al. 2007): each site's shift and scale in every feature, with empirical Bayes shrinkage.

One pass over blocks of columns collects the sufficient statistics, so the features need not fit in memory.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from megamorph._utils.linalg import solve_least_squares
from megamorph._utils.serialization import serializable

_MAX_ITERATIONS = 200
# A new site's log scales are halved if they come from this many rows. From only a few rows they mostly add error.
_SCALE_SHRINKAGE_ROW_COUNT = 20


@serializable("combat", coefficients="effects", pooled_std="sd", shifts="shifts", scales="scales")
@dataclass(frozen=True)
class ComBat:
    """A fitted harmonization of one feature set.

    `coefficients` has one row for each covariate, the intercept first. `shifts` and `scales` have one row for each
    site. `pooled_std` is the within-site standard deviation of each feature.
    """

    coefficients: np.ndarray
    pooled_std: np.ndarray
    shifts: np.ndarray
    scales: np.ndarray

    @classmethod
    def fit(cls, column_blocks: Iterable[np.ndarray], site_codes: np.ndarray, covariates: np.ndarray) -> Self:
        """Fit on blocks of feature columns. `site_codes` start at 0, and each site needs at least two rows."""
        one_hot = np.eye(site_codes.max() + 1)[site_codes]
        site_sizes = one_hot.sum(axis=0)[:, None]
        # Only within-site variation determines the slopes, so a covariate that is collinear with site has no effect.
        within_site = covariates[:, 1:] - one_hot @ (one_hot.T @ covariates[:, 1:] / site_sizes)
        within_site[:, within_site.std(axis=0) < 1e-9] = 0
        block_statistics = []
        for block in column_blocks:
            values = block - block[0].astype(float)
            slopes = solve_least_squares(within_site, values) if within_site.size else np.zeros((0, values.shape[1]))
            values -= covariates[:, 1:] @ slopes
            site_means, grand_mean = one_hot.T @ values / site_sizes, values.mean(axis=0)
            sums_of_squares = one_hot.T @ np.square(values - site_means[site_codes])
            coefficients = np.vstack([grand_mean + block[0], slopes])
            block_statistics.append([coefficients, site_means - grand_mean, sums_of_squares])
        coefficients, offsets, sums_of_squares = (np.hstack(blocks) for blocks in zip(*block_statistics, strict=True))
        pooled_std = np.sqrt(sums_of_squares.sum(axis=0) / len(site_codes))
        pooled_std[pooled_std <= 1e-7 * np.abs(coefficients).max(axis=0)] = 0
        shifts, scales = _estimate_site_effects(offsets, sums_of_squares, site_sizes[:, 0], pooled_std)
        return cls(coefficients, pooled_std, shifts, scales)

    def transform(
        self, values: np.ndarray, columns: slice, site_codes: np.ndarray, covariates: np.ndarray
    ) -> np.ndarray:
        """Harmonize `values`, which are the features in `columns`.

        Rows with the site code -1 are unchanged. Trailing covariates may be omitted, and then count as zero.
        """
        coefficients = self.coefficients[: covariates.shape[1], columns]
        fitted = covariates.astype(values.dtype) @ coefficients.astype(values.dtype)
        residuals = values - fitted
        for site in np.unique(site_codes[site_codes >= 0]):
            site_mask = site_codes == site
            residuals[site_mask] = (residuals[site_mask] - self.shifts[site, columns]) / self.scales[site, columns]
        harmonized: np.ndarray = residuals + fitted
        return harmonized

    def with_site(self, values: np.ndarray, covariates: np.ndarray) -> Self:
        """Return a copy with one more site, estimated from some of its rows. The existing estimates are unchanged."""
        residuals, row_count = values - covariates @ self.coefficients, len(values)
        offsets = residuals.mean(axis=0)
        sums_of_squares = np.square(residuals - offsets).sum(axis=0)
        shifts, scales = _estimate_site_effects(
            offsets[None], sums_of_squares[None], np.array([row_count]), self.pooled_std
        )
        scales **= row_count / (row_count + _SCALE_SHRINKAGE_ROW_COUNT)
        return replace(self, shifts=np.vstack([self.shifts, shifts]), scales=np.vstack([self.scales, scales]))


def _estimate_site_effects(
    offsets: np.ndarray, sums_of_squares: np.ndarray, site_sizes: np.ndarray, pooled_std: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the shifts and scales of each site.

    A feature that is constant within every site is shifted by its whole offset, and does not inform the priors.
    """
    shifts, scales = offsets.copy(), np.ones_like(offsets)
    varying_mask = pooled_std > 0
    if not varying_mask.any():
        return shifts, scales
    std = pooled_std[varying_mask]
    for site, site_size in enumerate(site_sizes):
        standardized_shifts, variances = _compute_posterior_means(
            offsets[site, varying_mask] / std, sums_of_squares[site, varying_mask] / std**2, site_size
        )
        shifts[site, varying_mask], scales[site, varying_mask] = standardized_shifts * std, np.sqrt(variances)
    return shifts, scales


def _compute_posterior_means(
    offsets: np.ndarray, sums_of_squares: np.ndarray, site_size: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return one site's shifts and variances, under normal and inverse gamma priors fitted by the method of moments."""
    sample_variances = np.where(sums_of_squares > 1e-12, sums_of_squares / (site_size - 1), 1)
    if len(offsets) < 2 or sample_variances.var() < 1e-12:
        return offsets, sample_variances
    prior_shape = 2 + sample_variances.mean() ** 2 / sample_variances.var(ddof=1)
    prior_scale = sample_variances.mean() * (prior_shape - 1)
    data_weight = site_size * offsets.var(ddof=1)
    variances = sample_variances
    for _ in range(_MAX_ITERATIONS):
        shifts = (data_weight * offsets + variances * offsets.mean()) / (data_weight + variances)
        previous_variances = variances
        squared_errors = sums_of_squares + site_size * np.square(offsets - shifts)
        variances = (prior_scale + squared_errors / 2) / (site_size / 2 + prior_shape - 1)
        if np.abs(variances / previous_variances - 1).max() < 1e-10:
            break
    return shifts, variances
