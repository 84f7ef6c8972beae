"""The result of cohort selection."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from megamorph._utils.formatting import join_with_and
from megamorph._utils.linalg import residualize
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import ID_COLUMNS
from megamorph.learn.data.categorical import format_levels
from megamorph.learn.preprocessing.design_matrix import DesignEncoder
from megamorph.stats.covariates import ICV_COLUMN
from megamorph.storage.snapshot import Snapshot
from megamorph.workflows.cohort.covariates import Covariates
from megamorph.workflows.cohort.visits import get_participant_keys

LATER_VISIT_REASON = "a later scan of a person who is already counted"


@dataclass(frozen=True, kw_only=True)
class Cohort:
    """The scans, features and covariates of one model or analysis.

    Attributes
    ----------
    snapshot
        The study, with all of `features` computed, and with the values of the user's table in its phenotypes.
    features
        The full names of the feature sets.
    table
        The phenotypes of the included scans, indexed by scan ID. It has head size where that is used, and
        estimates of any missing default confounds.
    candidates
        The phenotypes of the scans that match `where` and have the features, before any other exclusion.
    covariates
        The columns of `table` to adjust for.
    excluded
        The reason why each other scan that matches `where` is not in `table`.
    complete_measures
        For each set of measures that was checked for missing values, a mask of the columns to use.
    volume_like_masks
        For a set of which only some measures are adjusted for `covariates.head_size`, a mask of those.
    families
        An integer for each scan ID, which relatives and duplicates share, or None if there are none.
    messages
        Sentences on the selection, for the summary of the analysis.
    new_columns
        The columns of the user's table that the study lacks. They are stored once the analysis has succeeded.
    """

    snapshot: Snapshot
    features: list[str]
    table: pd.DataFrame
    candidates: pd.DataFrame
    covariates: Covariates
    excluded: dict[str, str]
    complete_measures: dict[str, np.ndarray] = field(default_factory=dict)
    volume_like_masks: dict[str, np.ndarray] = field(default_factory=dict)
    families: pd.Series | None = None
    messages: list[str] = field(default_factory=list)
    new_columns: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def scan_ids(self) -> list[str]:
        return self.table.index.tolist()

    @property
    def referenced_scan_ids(self) -> list[str]:
        """The included and the excluded scans. A stored result is erased when one of them is removed."""
        return sorted({*self.table.index, *self.excluded})

    @property
    def excludes_later_visits(self) -> bool:
        return LATER_VISIT_REASON in self.excluded.values()

    @property
    def site_indices(self) -> np.ndarray:
        """Each row's index among the sorted site names, or zeros if there is no site column."""
        if self.covariates.site is None:
            return np.zeros(len(self), int)
        return np.unique(format_levels(self.table[self.covariates.site]), return_inverse=True)[1]

    @property
    def group_indices(self) -> np.ndarray:
        """Each row's independent unit, from 0: the rows of one participant, family or duplicate share an index."""
        keys = get_participant_keys(self.table) if self.families is None else self.families[self.table.index]
        return pd.factorize(keys, sort=True)[0]

    def format_adjustments(self) -> str:
        """Return the confounds and the site as a phrase, such as "age, sex and site"."""
        return format_covariates([*self.covariates.confounds, *self.covariates.site_columns])

    def fit_design(self, *, pool_small_groups: bool = False) -> DesignEncoder:
        return DesignEncoder.fit(
            self.table, self.covariates.site, self.covariates.confounds, pool_small_groups=pool_small_groups
        )

    def build_design_matrix(self) -> np.ndarray:
        return self.fit_design().transform(self.table)

    def check_identifiable(self, name: str, values: np.ndarray, design_matrix: np.ndarray) -> None:
        """Raise if `design_matrix` and the sites explain all variance in `values`, the columns that encode `name`."""
        site_indices = self.site_indices
        nuisance = np.c_[design_matrix, np.eye(site_indices.max() + 1)[site_indices]]
        if (residualize(nuisance, values).var(axis=0) <= 1e-6 * values.var(axis=0)).all():
            raise MegamorphError(f"The design is rank-deficient: {name} is collinear with {self.format_adjustments()}.")

    def prepend_ids(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return `frame`, which has one row for each scan and a default index, with the ID columns in front."""
        return pd.concat([self.table[ID_COLUMNS].reset_index(drop=True), frame], axis=1)


def format_covariates(columns: Sequence[str]) -> str:
    return (
        join_with_and("intracranial volume" if column == ICV_COLUMN else column for column in columns)
        or "no covariates"
    )
