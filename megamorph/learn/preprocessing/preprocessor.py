"""Imputation, scaling and ComBat: fitted on training rows, and applied lazily as features are read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, override

import numpy as np
import pandas as pd

from megamorph._utils.disclosure import MIN_GROUP_SIZE
from megamorph._utils.serialization import serializable
from megamorph.exceptions import MegamorphError
from megamorph.geometry import Volume
from megamorph.learn.data.sources import FeatureSource
from megamorph.learn.model_selection.splitters import subsample_rows
from megamorph.learn.preprocessing.combat import ComBat
from megamorph.learn.preprocessing.design_matrix import MIN_SITE_SIZE, DesignEncoder
from megamorph.learn.preprocessing.imputation import FactorImputer

_MAX_IMPUTER_ROWS = 2000


@serializable("scaling", mean="centre", inverse_std="factor")
@dataclass(frozen=True)
class ZScoreScaler:
    """Standardization with mean imputation. A column that was constant in training is always zero."""

    mean: np.ndarray
    inverse_std: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        observed = np.ma.masked_invalid(values.astype(float))
        mean, std = observed.mean(axis=0).filled(0), observed.std(axis=0).filled(0)
        return cls(mean, np.divide(1, std, out=np.zeros_like(std), where=std > 1e-7 * np.abs(mean)))

    def transform(self, values: np.ndarray, columns: slice) -> np.ndarray:
        z_scores = (values - self.mean[columns]) * self.inverse_std[columns]
        return np.where(np.isfinite(z_scores), z_scores, 0)

    def find_missing(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the missing values in the columns that varied in training."""
        is_missing: np.ndarray = ~np.isfinite(values) & (self.inverse_std > 0)
        return is_missing

    def inverse_transform(self, z_scores: np.ndarray, original: np.ndarray) -> np.ndarray:
        """Convert to the original units, restoring the missing values and the constant columns of `original`."""
        restore_mask = np.isnan(original) | (self.inverse_std == 0)
        return np.where(restore_mask, original, z_scores / np.where(restore_mask, 1, self.inverse_std) + self.mean)


@serializable(
    "preparation",
    scalers="scalings",
    design="design",
    combats="combats",
    target_mean="target_mean",
    imputers="imputers",
)
@dataclass(frozen=True)
class Preprocessor:
    """A scaler for each tabular feature set and, optionally, a ComBat model for every set.

    `design` encodes ComBat's sites and protected covariates, and is None without ComBat. A set without an imputer
    has its missing values replaced by the mean.
    """

    scalers: dict[str, ZScoreScaler]
    design: DesignEncoder | None
    combats: dict[str, ComBat]
    target_mean: np.ndarray | None = None
    imputers: dict[str, FactorImputer] = field(default_factory=dict)

    @classmethod
    def fit(cls, source: FeatureSource, row_indices: np.ndarray) -> Self:
        """Fit the scalers, without ComBat."""
        return cls({name: ZScoreScaler.fit(source.read(name, row_indices)) for name in source.tabular_names}, None, {})

    def fit_imputers(self, source: FeatureSource, row_indices: np.ndarray, *, for_new_rows: bool) -> Self:
        """Return a copy with an imputer for each tabular set that has missing values, or for all if `for_new_rows`."""
        row_indices, imputers = subsample_rows(row_indices, _MAX_IMPUTER_ROWS), {}
        for name, scaler in self.scalers.items():
            if for_new_rows or np.isnan(source.read(name, np.arange(len(source)))).any():
                values = source.read(name, row_indices)
                imputers[name] = FactorImputer.fit(scaler.transform(values, slice(None)), scaler.find_missing(values))
        return replace(self, imputers=imputers)

    def fit_combat(
        self,
        source: FeatureSource,
        row_indices: np.ndarray,
        phenotypes: pd.DataFrame,
        site_column: str,
        protected_columns: Sequence[str],
        targets: np.ndarray | None = None,
        *,
        use_splines: bool = True,
        pool_small_groups: bool = False,
    ) -> Self:
        """Return a copy with ComBat, fitted on `row_indices` of `source` and of `phenotypes`.

        The `targets` of those rows prevent a disease effect from being estimated as a site effect. They are used only
        for that estimation: no row, in training or later, is harmonized with its own target.
        """
        training_phenotypes = phenotypes.iloc[row_indices]
        design = DesignEncoder.fit(
            training_phenotypes,
            site_column,
            protected_columns,
            use_splines=use_splines,
            pool_small_groups=pool_small_groups,
        )
        site_codes = design.encode_sites(training_phenotypes)
        if not design.sites:
            min_size = MIN_GROUP_SIZE if pool_small_groups else MIN_SITE_SIZE
            raise MegamorphError(
                f"Harmonisation needs a site with at least {min_size} training scans, but every level of "
                f"{site_column!r} has fewer."
            )
        covariates = _make_protected_covariates(design, training_phenotypes)
        known_site_mask, target_mean = site_codes >= 0, None
        if targets is not None:
            target_mean = targets[known_site_mask].mean(axis=0)
            covariates = np.hstack([covariates, targets - target_mean])
        scaled_source, combats = self.transform(source, phenotypes), {}
        for name in source.names:
            column_blocks = (
                scaled_source.read(name, row_indices[known_site_mask], block)
                for block in source.get_column_blocks(name)
            )
            combats[name] = ComBat.fit(column_blocks, site_codes[known_site_mask], covariates[known_site_mask])
        return replace(self, design=design, combats=combats, target_mean=target_mean)

    def with_site(self, source: FeatureSource, phenotypes: pd.DataFrame, site: str, targets: np.ndarray) -> Self:
        """Return a copy that also harmonizes `site`, estimated from all rows of `source`."""
        if self.design is None:
            return self
        scaled_source = replace(self, design=None, combats={}).transform(source, phenotypes)
        covariates = np.hstack([_make_protected_covariates(self.design, phenotypes), targets - self.target_mean])
        combats = {
            name: combat.with_site(scaled_source.read(name, np.arange(len(source))), covariates)
            for name, combat in self.combats.items()
        }
        # A known site keeps its spelling, so that the new estimates take precedence over the old ones.
        site = next((known for known in self.design.sites if known.casefold() == site.casefold()), site)
        return replace(self, design=replace(self.design, sites=[*self.design.sites, site]), combats=combats)

    def transform(self, source: FeatureSource, phenotypes: pd.DataFrame) -> FeatureSource:
        """Return a preprocessed view of `source`, which has the same rows as `phenotypes`."""
        return PreprocessedSource(source, self, phenotypes) if self.scalers or self.combats else source


def _make_protected_covariates(design: DesignEncoder, phenotypes: pd.DataFrame) -> np.ndarray:
    """Return the design matrix without its site contrasts."""
    return design.transform(phenotypes, strict=False)[:, : design.site_slice.start]


class PreprocessedSource(FeatureSource):
    """A view of `parent` that applies `preprocessor` to the values that are read."""

    def __init__(self, parent: FeatureSource, preprocessor: Preprocessor, phenotypes: pd.DataFrame) -> None:
        self.parent = parent
        self.preprocessor = preprocessor
        self.names = parent.names
        if preprocessor.design:
            self.site_codes = preprocessor.design.encode_sites(phenotypes)
            self.covariates = _make_protected_covariates(preprocessor.design, phenotypes)

    @override
    def __len__(self) -> int:
        return len(self.parent)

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
        scaler, imputer = self.preprocessor.scalers.get(name), self.preprocessor.imputers.get(name)
        values = self.parent.read(name, row_indices, slice(None) if imputer else columns)
        if scaler and imputer:
            values = imputer.impute(scaler.transform(values, slice(None)), scaler.find_missing(values))[:, columns]
        elif scaler:
            values = scaler.transform(values, columns)
        if combat := self.preprocessor.combats.get(name):
            values = combat.transform(values, columns, self.site_codes[row_indices], self.covariates[row_indices])
        return values

    @override
    def compute_set_kernel(self, name: str, row_indices: np.ndarray, other_indices: np.ndarray) -> np.ndarray:
        if name in self.preprocessor.scalers or name in self.preprocessor.combats:
            return super().compute_set_kernel(name, row_indices, other_indices)
        return self.parent.compute_set_kernel(name, row_indices, other_indices)

    def draw_imputation_errors(self, row_indices: np.ndarray) -> tuple[np.ndarray, Iterator[dict[str, np.ndarray]]]:
        """Return a mask of the rows that have imputed values, and random errors of those rows' values by set."""
        scalers, imputers = self.preprocessor.scalers, self.preprocessor.imputers
        masks = {name: scalers[name].find_missing(self.parent.read(name, row_indices)) for name in imputers}
        is_incomplete = np.any([np.zeros(len(row_indices)), *(mask.any(axis=1) for mask in masks.values())], axis=0)
        set_draws = [imputers[name].draw_errors(masks[name][is_incomplete], seed) for seed, name in enumerate(masks)]
        return is_incomplete, (dict(zip(masks, errors, strict=True)) for errors in zip(*set_draws, strict=True))
