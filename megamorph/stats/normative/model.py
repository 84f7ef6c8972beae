"""The model that `normative` saves, which gives z-scores and centiles. It holds no data of any participant."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtr

from megamorph._utils.linalg import make_block_slices
from megamorph._utils.serialization import serializable
from megamorph.exceptions import MegamorphError
from megamorph.learn.data.categorical import encode_levels, format_levels
from megamorph.learn.data.sources import FeatureSource
from megamorph.learn.preprocessing.design_matrix import ContinuousCovariate, DesignEncoder
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.covariates import ICV_COLUMN, build_covariate_matrix, get_required_features
from megamorph.stats.normative.regression import MIN_CONTROLS_PER_SITE, NormativeRegression

type CovariateRanges = dict[str, tuple[float, float]]

EXTREME_Z = 1.96
BATCH_SIZE = 32  # rows that are scored at once
_MAX_HEAD_SIZE_RATIO = 3
_MIN_SITES_TO_BORROW = 5  # Fewer sites say too little about one that has no controls.


def compute_covariate_ranges(controls: pd.DataFrame, design: DesignEncoder, head_size: str | None) -> CovariateRanges:
    """Return the range of each numeric covariate that may be scored: 0.5 to 1 SD beyond that of the controls.

    The limits are rounded to half an SD, so that they reveal no participant's value. The effect of head size is
    a simple scaling, so a measured one has no limits, and those of the column `head_size` exclude only other units.
    """
    ranges = {}
    for confound in design.confounds:
        if isinstance(confound, ContinuousCovariate) and confound.column != ICV_COLUMN:
            values, mean, std = controls[confound.column], confound.mean, confound.std
            low = mean + std / 2 * (np.floor(2 * (values.min() - mean) / std) - 1)
            high = mean + std / 2 * (np.ceil(2 * (values.max() - mean) / std) + 1)
            if confound.column == head_size:
                low, high = min(low, mean / _MAX_HEAD_SIZE_RATIO), max(high, mean * _MAX_HEAD_SIZE_RATIO)
            ranges[confound.column] = (low, high)
    return ranges


def get_range_violations(ranges: CovariateRanges, phenotypes: pd.DataFrame) -> pd.Series[str]:
    """Return a message for each row with a covariate outside `ranges`, and "" for the other rows."""
    messages = pd.Series("", phenotypes.index)
    for column, (low, high) in ranges.items():
        is_outside = ~phenotypes[column].between(low, high)
        messages[is_outside] = f"{column} is outside the normative range ({low:.3g} to {high:.3g})"
    return messages


def build_region_matrix(region_membership: np.ndarray, n_columns: int) -> sparse.csr_array:
    """Return the matrix that sums columns by region, from pairs of a column index and a region index."""
    column_indices, region_indices = region_membership.T
    ones = np.ones(len(column_indices), np.float32)
    return sparse.csr_array((ones, (column_indices, region_indices)), shape=(n_columns, region_indices.max() + 1))


@serializable(
    "normative",
    feature_name="name",
    design="design",
    site_column="site",
    sites="sites",
    column_indices="voxels",
    voxel_regression="norms",
    region_names="region_names",
    region_membership="membership",
    region_regression="regional",
    covariate_ranges="reach",
    calibrated_site="home",
)
@dataclass(frozen=True)
class NormativeModel:
    """Normative regressions of some columns of one feature set, and of their regional sums."""

    feature_name: str
    design: DesignEncoder  # has no site terms, because the regressions model each site separately
    site_column: str | None
    sites: list[str]
    column_indices: np.ndarray
    voxel_regression: NormativeRegression
    region_names: list[str]
    region_membership: np.ndarray  # pairs of an index into `column_indices` and a region index
    region_regression: NormativeRegression
    covariate_ranges: CovariateRanges
    calibrated_site: str | None = None  # the most recent one, which is the default for scans without a site

    @property
    def feature_set_names(self) -> list[str]:
        return get_required_features(self.feature_name, self.design)

    @property
    def phenotype_columns(self) -> list[str]:
        return [column for column in (*self.design.columns, self.site_column) if column and column != ICV_COLUMN]

    def compute_z_scores(
        self, values: np.ndarray, covariates: np.ndarray, sites: np.ndarray, reference_rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the z-scores of the columns and of the regions; see `NormativeRegression.compute_z_scores`."""
        region_sums = values @ self._build_region_matrix()
        return (
            self.voxel_regression.compute_z_scores(values, covariates, sites, reference_rows),
            self.region_regression.compute_z_scores(region_sums, covariates, sites, reference_rows),
        )

    def find_sites_without_norms(self) -> np.ndarray:
        """Return a mask of the `sites` that have no controls, unless there are enough other sites to borrow from."""
        prior = self.voxel_regression.site_distribution
        cannot_borrow = prior is None or prior.site_count < _MIN_SITES_TO_BORROW
        site_mask: np.ndarray = (self.voxel_regression.site_sizes == 0) & cannot_borrow
        return site_mask

    def drop_small_site_statistics(self) -> Self:
        """Return the model to save, which does not describe the controls of a site that has only a few."""
        return replace(
            self,
            voxel_regression=self.voxel_regression.drop_small_site_statistics(),
            region_regression=self.region_regression.drop_small_site_statistics(),
        )

    def summarize_z_scores(self, voxel_z: np.ndarray, region_z: np.ndarray) -> pd.DataFrame:
        """Return each row's root mean square z-score, percentages of extreme voxels, extrema and regional centiles."""
        summary = pd.DataFrame(
            {
                "deviation": np.sqrt(np.square(voxel_z).mean(axis=1)),
                "percent_low": 100 * (voxel_z < -EXTREME_Z).mean(axis=1),
                "percent_high": 100 * (voxel_z > EXTREME_Z).mean(axis=1),
                "lowest_z": voxel_z.min(axis=1),
                "highest_z": voxel_z.max(axis=1),
            }
        )
        centile_columns = [f"centile {name}" for name in self.region_names]
        centiles = pd.DataFrame(100 * ndtr(region_z.astype(float)), columns=centile_columns)
        has_missing = pd.Series(np.isnan(voxel_z).any(axis=1))
        return pd.concat([summary.mask(has_missing, axis=0), centiles], axis=1)

    def iter_z_scores(self, source: FeatureSource, phenotypes: pd.DataFrame) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the voxel and region z-scores of new scans in batches. They are NaN outside the covariate ranges."""
        covariates, sites = self._build_covariates(source, phenotypes), self._get_site_codes(phenotypes)
        covariates[~self._compute_in_range_mask(phenotypes)] = np.nan
        is_unscored = self.find_sites_without_norms()[sites]
        matrix = self._select_features(source)
        for batch in make_block_slices(len(matrix), BATCH_SIZE):
            values = matrix.select_rows(batch).read_columns()
            values[is_unscored[batch]] = np.nan
            yield self.compute_z_scores(values, covariates[batch], sites[batch])

    def predict(self, source: FeatureSource, phenotypes: pd.DataFrame) -> pd.DataFrame:
        """Summarize the z-scores of each scan. A scan that cannot be scored is an outlier."""
        batches = [self.summarize_z_scores(*z_scores) for z_scores in self.iter_z_scores(source, phenotypes)]
        table = pd.concat(batches).set_axis(phenotypes.index).rename(columns={"deviation": "prediction"})
        messages, is_unscored = get_range_violations(self.covariate_ranges, phenotypes), table["prediction"].isna()
        sites = self._get_site_codes(phenotypes)
        messages[(messages == "") & self.find_sites_without_norms()[sites]] = "no norms for its site: calibrate first"
        messages[is_unscored & (messages == "")] = f"missing values in {self.feature_name}"
        messages[(messages == "") & (self.voxel_regression.site_sizes[sites] == 0)] = "norms from other sites: wider"
        return table.assign(outlier=is_unscored.astype(int), note=messages)

    def calibrate(self, source: FeatureSource, phenotypes: pd.DataFrame, site: str) -> Self:
        """Return a copy with the new `site`, estimated from the first scan of each of its controls."""
        (site_code,) = encode_levels(pd.Series([site]), self.sites)
        if site_code >= 0 and self.voxel_regression.site_sizes[site_code] > 0:
            raise MegamorphError(f"The model already has the site {site!r}. Give the new site another name.")
        is_first_scan = ~phenotypes.get("participant_id", phenotypes.index.to_series()).duplicated().to_numpy()
        controls = self._select_features(source)
        region_sums = controls.multiply_by(self._build_region_matrix(), "sum regions")
        covariates = self._build_covariates(source, phenotypes)
        is_usable = is_first_scan & ~np.isnan(region_sums).any(axis=1) & self._compute_in_range_mask(phenotypes)
        if is_usable.sum() < MIN_CONTROLS_PER_SITE:
            raise MegamorphError(
                f"There are too few controls: calibration needs {MIN_CONTROLS_PER_SITE} participants, "
                f"not {is_usable.sum()}."
            )
        region_controls = ChunkedMatrix.from_array(region_sums[is_usable])
        site = self.sites[site_code] if site_code >= 0 else site  # The last of equal names takes precedence.
        return replace(
            self,
            sites=[*self.sites, site],
            voxel_regression=self.voxel_regression.add_site(controls.select_rows(is_usable), covariates[is_usable]),
            region_regression=self.region_regression.add_site(region_controls, covariates[is_usable]),
            calibrated_site=site,
        )

    def _select_features(self, source: FeatureSource) -> ChunkedMatrix:
        return ChunkedMatrix(source, self.feature_name, np.arange(len(source)), self.column_indices)

    def _build_region_matrix(self) -> sparse.csr_array:
        return build_region_matrix(self.region_membership, len(self.column_indices))

    def _build_covariates(self, source: FeatureSource, phenotypes: pd.DataFrame) -> np.ndarray:
        """Return the design matrix without its intercept."""
        return build_covariate_matrix(self.design, source, phenotypes)[:, 1:]

    def _compute_in_range_mask(self, phenotypes: pd.DataFrame) -> np.ndarray:
        return (get_range_violations(self.covariate_ranges, phenotypes) == "").to_numpy()

    def _get_site_codes(self, phenotypes: pd.DataFrame) -> np.ndarray:
        """Return each scan's index into `sites`. An unknown site is an error, because it would bias every z-score."""
        default_site = self.calibrated_site or (self.sites[0] if len(self.sites) == 1 else None)
        if self.site_column in phenotypes:
            user_sites = phenotypes[self.site_column]
        else:
            user_sites = pd.Series(None, phenotypes.index, object)
        if default_site is None and user_sites.isna().any():
            raise MegamorphError(
                f"The model needs each scan's site in the column {self.site_column!r}: {', '.join(self.sites)}."
            )
        site_names = pd.Series(np.where(user_sites.isna(), default_site or "", format_levels(user_sites)))
        codes = encode_levels(site_names, self.sites)
        if (codes < 0).any():
            raise MegamorphError(
                f"The model has no normative values for the site {site_names[codes < 0].iloc[0]!r}. "
                "Run `Model.calibrate` on that site's controls first."
            )
        return codes
