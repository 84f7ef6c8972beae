"""A normative regression of every column on the covariates and the site, and z-scores relative to it.

Each site has its own mean and variance. The z-scores come from the predictive distribution, which includes the error
of the fitted mean and variance, so a new control's z-score is standard normal however few controls there were.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from megamorph._utils.disclosure import MIN_GROUP_SIZE
from megamorph._utils.linalg import make_block_slices
from megamorph._utils.serialization import serializable
from megamorph.exceptions import MegamorphError
from megamorph.learn.model_selection.splitters import subsample_rows
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.covariates import TermExclusion
from megamorph.stats.normative.distribution import PowerTransform, SinhArcsinhTransform, VarianceTrend
from megamorph.stats.residualization import compute_orthonormal_basis

MIN_NORMATIVE_CONTROLS = 20
MIN_CONTROLS_PER_SITE = MIN_GROUP_SIZE  # A site with fewer borrows from the others.
_PRIOR_DF = 30  # the weight of the pooled variance in a site's variance, in degrees of freedom
# Before any site is seen, the variance between sites is taken to equal that within them, with this weight.
_SITE_PRIOR_DF = 2
# With fewer controls, a single one would determine the variance trend and the tails of their own norms.
_MIN_CONTROLS_FOR_SHAPE = 50
_MAX_SHAPE_ROWS = 4000
_SHAPE_BATCH_SIZE = 128


@serializable(
    "site-distribution", site_count="sites", covariate_mean="covariate_mean", mean="mean", variance="variance"
)
@dataclass(frozen=True)
class SiteDistribution:
    """The predictive distribution of a further site's mean at `covariate_mean`, from `site_count` sites."""

    site_count: int
    covariate_mean: np.ndarray
    mean: np.ndarray
    variance: np.ndarray


class _Residual(NamedTuple):
    """A row's residuals, and the variance of its fitted values relative to the error variance."""

    values: np.ndarray
    leverage: np.ndarray | float


@serializable(
    "norms",
    slopes="slopes",
    inverse_scatter="leverage",
    site_sizes="counts",
    site_df="freedom",
    site_covariate_means="covariate_means",
    site_means="means",
    site_rss="squares",
    power_transform="power_transform",
    variance_trend="variance_trend",
    site_distribution="site_distribution",
    tail_transform="tail_transform",
)
@dataclass(frozen=True)
class NormativeRegression:
    """The sufficient statistics of the controls. Each `site_*` array has one row for each site.

    The statistics are those of the values after `power_transform`. `tail_transform` is applied to the z-scores.
    """

    slopes: np.ndarray  # (n_covariates, n_columns), estimated within sites
    inverse_scatter: np.ndarray  # of the covariates within sites
    site_sizes: np.ndarray
    site_df: np.ndarray  # residual degrees of freedom
    site_covariate_means: np.ndarray
    site_means: np.ndarray
    site_rss: np.ndarray  # sums of the squared residuals, each divided by its value of `variance_trend`
    power_transform: PowerTransform | None = None
    variance_trend: VarianceTrend | None = None
    site_distribution: SiteDistribution | None = None  # only if a site has too few controls
    tail_transform: SinhArcsinhTransform | None = None

    @classmethod
    def fit(
        cls,
        controls: ChunkedMatrix,
        covariates: np.ndarray,
        sites: np.ndarray,
        *,
        n_sites: int = 1,
        exclusion: TermExclusion | None = None,
    ) -> Self:
        """Fit all but `tail_transform`. `covariates` has no intercept, and `sites` index at least `n_sites` sites."""
        n_controls, n_covariates = covariates.shape
        one_hot = (np.arange(max(sites.max() + 1, n_sites))[:, None] == sites).astype(float)
        site_sizes, n_sites = one_hot.sum(axis=1), len(one_hot)
        averaging_matrix = one_hot / site_sizes.clip(1)[:, None]
        site_covariate_means = averaging_matrix @ covariates
        centered = covariates - site_covariate_means[sites]
        if centered.size and np.linalg.matrix_rank(centered, 1e-6 * np.sqrt(n_controls)) < n_covariates:
            raise MegamorphError(
                "The design is rank-deficient: among the controls, the site determines one of the covariates."
            )
        inverse_scatter = np.linalg.inv(centered.T @ centered)
        leverages = 1 / site_sizes[sites] + np.einsum("ij,jk,ik->i", centered, inverse_scatter, centered)
        site_df = (one_hot @ (1 - leverages)).clip(0)
        if site_df.sum() < MIN_NORMATIVE_CONTROLS / 2 or leverages[site_sizes[sites] > 1].max() > 1 - 1e-6:
            raise MegamorphError(
                f"There are too few controls: {n_controls} cannot estimate {n_sites + n_covariates} coefficients with "
                "one left out. Each level of a covariate needs at least two controls."
            )
        basis = compute_orthonormal_basis(np.c_[one_hot.T, centered])
        has_trend = n_covariates > 0 and n_controls >= _MIN_CONTROLS_FOR_SHAPE

        def fit_chunk(values: np.ndarray, column_slice: slice) -> np.ndarray:
            transform = PowerTransform.fit(values, basis)
            values = transform.transform(values)
            means = averaging_matrix @ values
            residuals = values - means[sites]
            slopes = inverse_scatter @ (centered.T @ residuals)
            if exclusion:
                exclusion.restrict_coefficients(slopes, inverse_scatter, column_slice)
            residuals -= centered @ slopes
            squares, trend_slopes = np.square(residuals, dtype=np.float32), 0 * slopes
            if has_trend:
                trend = VarianceTrend.fit(squares, covariates, sites)
                squares, trend_slopes = squares / trend.compute_variances(covariates), trend.slopes
            rss = one_hot.astype(np.float32) @ squares
            return np.vstack([transform.scales, transform.powers, means, rss, slopes, trend_slopes], dtype=np.float32)

        statistics = controls.map_chunks(fit_chunk, "fit controls")
        site_means, site_rss, slopes, trend_slopes = np.split(
            statistics[2:], np.cumsum([n_sites, n_sites, n_covariates])
        )
        regression = cls(
            slopes,
            inverse_scatter,
            site_sizes,
            site_df,
            site_covariate_means,
            site_means,
            site_rss,
            PowerTransform(*statistics[:2]),
            VarianceTrend(covariates.mean(axis=0), trend_slopes) if has_trend else None,
        )
        if site_sizes.min() >= MIN_CONTROLS_PER_SITE:
            return regression
        return replace(regression, site_distribution=regression._estimate_site_distribution(covariates.mean(axis=0)))

    def fit_tails(self, controls: ChunkedMatrix, covariates: np.ndarray, sites: np.ndarray) -> Self:
        """Return a copy with `tail_transform`, from the leave-one-out z-scores of the rows that `fit` received.

        It iterates over all columns in memory, so it is for measures and regions, and too slow for voxels.
        """
        if len(controls) < _MIN_CONTROLS_FOR_SHAPE:
            return self
        row_indices = subsample_rows(np.arange(len(controls)), _MAX_SHAPE_ROWS)
        values, covariates = controls.select_rows(row_indices).read_columns(), covariates[row_indices]
        z_scores = [
            self.compute_z_scores(
                values[batch], covariates[batch], sites[row_indices[batch]], np.arange(batch.stop - batch.start)
            )
            for batch in make_block_slices(len(values), _SHAPE_BATCH_SIZE)
        ]
        return replace(self, tail_transform=SinhArcsinhTransform.fit(np.vstack(z_scores)))

    def drop_small_site_statistics(self) -> Self:
        """Return a copy in which each small site has no controls, because its statistics would disclose theirs."""
        is_small = (self.site_sizes < MIN_CONTROLS_PER_SITE)[:, None]
        if not is_small.any():
            return self
        # One or two small sites could be recovered from their total, so it is kept only if nothing else remains.
        is_pooled = (
            ~is_small[:, 0] if self.site_df[~is_small[:, 0]].sum() >= MIN_NORMATIVE_CONTROLS / 2 else slice(None)
        )
        variance = self.site_rss[is_pooled].sum(axis=0) / self.site_df[is_pooled].sum()
        return replace(
            self,
            site_sizes=np.where(is_small[:, 0], 0, self.site_sizes),
            site_covariate_means=np.where(is_small, 0, self.site_covariate_means),
            site_means=np.where(is_small, 0, self.site_means),
            site_rss=np.where(is_small, np.outer(self.site_df, variance).astype(np.float32), self.site_rss),
        )

    def add_site(self, controls: ChunkedMatrix, covariates: np.ndarray) -> Self:
        """Return a copy with one more site, whose mean and variance are estimated from `controls`."""
        covariate_mean = covariates.mean(axis=0)
        centered, df = covariates - covariate_mean, len(controls) - 1

        def fit_chunk(values: np.ndarray, column_slice: slice) -> np.ndarray:
            if self.power_transform:
                values = self.power_transform.transform(values, column_slice)
            adjusted = values - centered @ self.slopes[:, column_slice]
            squares = np.square(adjusted - adjusted.mean(axis=0))
            if self.variance_trend:
                squares /= self.variance_trend.compute_variances(covariates, column_slice)
            return np.stack([adjusted.mean(axis=0), squares.sum(axis=0)]).astype(np.float32)

        mean, rss = controls.map_chunks(fit_chunk, "calibrate")
        # The slopes were not fitted to these controls, so their estimation error inflates the residuals.
        total_leverage = np.einsum("ij,jk,ik->", centered, self.inverse_scatter, centered)
        rss *= df / (df + total_leverage)
        return replace(
            self,
            site_sizes=np.append(self.site_sizes, len(controls)),
            site_df=np.append(self.site_df, df),
            site_covariate_means=np.vstack([self.site_covariate_means, covariate_mean]),
            site_means=np.vstack([self.site_means, mean]),
            site_rss=np.vstack([self.site_rss, rss]),
        )

    def compute_z_scores(
        self, values: np.ndarray, covariates: np.ndarray, sites: np.ndarray, reference_rows: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the z-score of each value, which is 0 in a column that is constant among the controls.

        `reference_rows` has, for each row, the index of the row of `values` with which the same participant was among
        the fitted controls, or -1. That control is first removed from the means and variances, in closed form.
        """
        if self.power_transform:
            values = self.power_transform.transform(values)
        trend = self.variance_trend.compute_variances(covariates) if self.variance_trend else np.ones(len(values), "f4")
        centered = covariates - self.site_covariate_means[sites]
        residuals = values - self.site_means[sites] - centered.astype(np.float32) @ self.slopes
        hat_matrix = (sites[:, None] == sites) / self.site_sizes[sites].clip(1)
        hat_matrix += centered @ self.inverse_scatter @ centered.T
        total_rss = self.site_rss.sum(axis=0)
        is_varying = total_rss > 1e-11 * self.site_sizes.sum() * np.square(self.site_means).max(axis=0) + 1e-30
        z_scores: np.ndarray = np.empty_like(residuals)
        for row, site in enumerate(sites):
            residual, leverage = residuals[row], hat_matrix[row, row]
            pooled_rss, pooled_df = total_rss, self.site_df.sum()
            site_rss, site_df, site_size = self.site_rss[site], self.site_df[site], self.site_sizes[site]
            reference = -1 if reference_rows is None else reference_rows[row]
            if reference >= 0 and sites[reference] == site:
                site_size -= 1
            if reference >= 0 and self.site_sizes[sites[reference]] > 1:  # A site's only control affects only its mean.
                complement = 1 - hat_matrix[reference, reference]
                residual = residual + residuals[reference] * np.float32(hat_matrix[row, reference] / complement)
                leverage += hat_matrix[row, reference] ** 2 / complement
                reference_rss = np.square(residuals[reference]) / (np.float32(complement) * trend[reference])
                pooled_rss, pooled_df = np.maximum(pooled_rss - reference_rss, 1e-6 * pooled_rss), pooled_df - 1
                if sites[reference] == site:
                    site_rss, site_df = np.maximum(site_rss - reference_rss, 0), max(site_df - 1, 1)
            variance = np.where(is_varying, pooled_rss / np.float32(pooled_df), np.float32(1))
            error, df = _Residual(residual, float(leverage)), _PRIOR_DF
            if self.site_sizes[site] < MIN_CONTROLS_PER_SITE:
                error = self._borrow_site_mean(values[row], covariates[row], variance, error if site_size else None)
            else:
                # A noisy site is noisy in every column, so its mean variance ratio scales the pooled prior.
                variance_ratios = (site_rss / variance)[is_varying] / site_df
                prior_weight = _PRIOR_DF * (variance_ratios.sum(dtype=float) + 10) / (len(variance_ratios) + 10)
                df += site_df
                variance = (site_rss + float(prior_weight) * variance) / float(df)
            t_scores = error.values / np.sqrt(variance * (trend[row] + error.leverage))
            z_scores[row] = is_varying * convert_t_to_z(t_scores, min(pooled_df, df))
        return self.tail_transform.transform(z_scores) if self.tail_transform else z_scores

    def _borrow_site_mean(
        self, values: np.ndarray, covariates: np.ndarray, variance: np.ndarray, own_site: _Residual | None
    ) -> _Residual:
        """Return a row's residual from the other sites, averaged by precision with any from its own site's controls."""
        prior = self.site_distribution
        assert prior is not None
        centered = covariates - prior.covariate_mean
        residual = values - prior.mean - centered @ self.slopes
        leverage = prior.variance / variance + centered @ self.inverse_scatter @ centered
        if own_site is None:
            return _Residual(residual, leverage)
        weight = leverage / (leverage + own_site.leverage)
        return _Residual(residual + weight * (own_site.values - residual), weight * own_site.leverage)

    def _estimate_site_distribution(self, covariate_mean: np.ndarray) -> SiteDistribution:
        """Estimate a random effect of site by moments. Small sites count only if they are too many to single out."""
        site_mask = self.site_sizes >= MIN_CONTROLS_PER_SITE
        if np.count_nonzero(self.site_sizes[~site_mask]) >= MIN_GROUP_SIZE:
            site_mask = self.site_sizes > 0
        means = self.site_means[site_mask] - (self.site_covariate_means[site_mask] - covariate_mean) @ self.slopes
        site_count, within_variance = len(means), self.site_rss.sum(axis=0) / self.site_df.sum()
        sampling_variance = within_variance * np.mean(1 / self.site_sizes[site_mask])
        sum_of_squares = (site_count * means.var(axis=0) - (site_count - 1) * sampling_variance).clip(0)
        between_variance = (sum_of_squares + _SITE_PRIOR_DF * within_variance) / (site_count - 1 + _SITE_PRIOR_DF)
        variance = between_variance + (between_variance + sampling_variance) / site_count
        return SiteDistribution(
            site_count, covariate_mean, means.mean(axis=0).astype(np.float32), variance.astype(np.float32)
        )


def convert_t_to_z(t: np.ndarray, df: float) -> np.ndarray:
    """Return the z-scores with the same tail areas as `t`, by the approximation of Wallace (1959).

    It is fast, and accurate to 0.03 up to z = 4 at 10 degrees of freedom.
    """
    df = float(df)  # a NumPy scalar would promote float32 to float64
    z: np.ndarray = np.sign(t) * ((8 * df + 1) / (8 * df + 3)) * np.sqrt(df * np.log1p(t * t / df))
    return z
