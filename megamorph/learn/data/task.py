"""A target to predict in a cohort, and the checks that it can be learned and validated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from megamorph._utils.formatting import join_with_and
from megamorph._utils.linalg import residualize
from megamorph.exceptions import MegamorphError
from megamorph.learn.data.categorical import format_levels
from megamorph.learn.data.survival import FollowUp
from megamorph.learn.data.targets import TargetSpec, to_class_memberships
from megamorph.learn.model_selection.splitters import make_strata
from megamorph.learn.preprocessing.design_matrix import DesignEncoder

MIN_CLASS_SIZE = 5
MIN_PARTICIPANTS = 8
MIN_TRAINING_PARTICIPANTS = 5

# Fractions of the target's variance that site may explain.
_SITE_VARIANCE_WARNING_LEVEL = 0.5
_SITE_VARIANCE_ERROR_LEVEL = 0.999


@dataclass(frozen=True)
class PredictionTask:
    """The target, covariates and grouping of a cohort's rows, without their features.

    Attributes
    ----------
    phenotypes : DataFrame
        One row for each scan. The arrays below have the same rows.
    target : TargetSpec
        The target's name and classes.
    targets : ndarray
        The target, encoded as `megamorph.learn.data.targets` describes, with NaN in unlabeled rows.
    participant_ids : ndarray
        Each row's participant.
    site_column : str or None
        The column of `phenotypes` that names the site.
    confounds : sequence of str
        The columns of `phenotypes` to adjust for.
    control_mask : ndarray or None
        The controls.
    test_mask : ndarray or None
        The rows of a held-out test set, labeled or not, which then replaces cross-validation.
    family_ids : ndarray or None
        Each row's family, which includes a participant's other scans and duplicates. By default, the participant.
    default_confounds : sequence of str
        The `confounds` that the user did not name, and that a new scan may therefore lack.
    follow_up : FollowUp or None
        The visits behind a conversion target. `targets` is then 0 also where they leave the class undetermined.
    is_age : bool
        Whether the target is age, whose gap is expressed in its own unit.
    reference_mask : ndarray or None
        The only rows to train on and to compute metrics from. The other labeled rows are predicted too.
    """

    phenotypes: pd.DataFrame
    target: TargetSpec
    targets: np.ndarray
    participant_ids: np.ndarray
    site_column: str | None = None
    confounds: Sequence[str] = ()
    control_mask: np.ndarray | None = None
    test_mask: np.ndarray | None = None
    family_ids: np.ndarray | None = None
    default_confounds: Sequence[str] = ()
    follow_up: FollowUp | None = None
    is_age: bool = False
    reference_mask: np.ndarray | None = None

    @property
    def group_ids(self) -> np.ndarray:
        """Each row's independent unit, which splits, resamples and permutations keep together."""
        return self.participant_ids if self.family_ids is None else self.family_ids

    @property
    def is_classification(self) -> bool:
        return bool(self.target.classes)

    @property
    def labeled_indices(self) -> np.ndarray:
        return np.flatnonzero(~np.isnan(self.targets[:, 0]))

    @property
    def site_codes(self) -> np.ndarray:
        """Each row's site as an integer. Unlike in the design matrix, small sites have their own codes."""
        if self.site_column is None:
            return np.zeros(len(self.participant_ids), int)
        return pd.factorize(format_levels(self.phenotypes[self.site_column]), sort=True)[0]

    def get_unlabeled_indices(self, train_indices: np.ndarray, test_indices: np.ndarray) -> np.ndarray:
        """Return the unlabeled rows that a fold may use: none from a tested participant or from a held-out site."""
        site_codes = self.site_codes
        excluded_mask = np.isin(site_codes, np.setdiff1d(site_codes[test_indices], site_codes[train_indices]))
        excluded_mask[test_indices] = True
        if self.test_mask is not None:
            excluded_mask |= self.test_mask
        is_excluded_participant = np.isin(self.group_ids, self.group_ids[excluded_mask])
        return np.flatnonzero(np.isnan(self.targets[:, 0]) & ~is_excluded_participant)

    def get_strata(self, row_indices: np.ndarray) -> list[np.ndarray]:
        """Return the variables on which to balance splits of these rows."""
        targets, site_codes = self.targets[row_indices], self.site_codes[row_indices]
        if self.follow_up is not None:
            return [self.follow_up.labels[row_indices], site_codes]
        strata = make_strata(targets, site_codes, is_classification=self.is_classification)
        return strata if self.reference_mask is None else [self.reference_mask[row_indices], *strata]

    def select_reference_rows(self, train_indices: np.ndarray) -> np.ndarray:
        """Return those of a split's training rows that a model learns from."""
        if self.reference_mask is None:
            return train_indices
        row_indices: np.ndarray = train_indices[self.reference_mask[train_indices]]
        if (count := self.count_participants(row_indices)) < MIN_TRAINING_PARTICIPANTS:
            raise MegamorphError(
                f"A fold has only {count} controls to train on, and needs {MIN_TRAINING_PARTICIPANTS}. Choose another "
                "`cv`, or more `controls`."
            )
        return row_indices

    def compute_training_targets(self, row_indices: np.ndarray) -> np.ndarray:
        """Return what a learner fits for these rows: `targets`, or for conversion the ranks of the times."""
        if self.follow_up is not None:
            return self.follow_up.select_rows(row_indices).compute_rank_scores()[:, None]
        targets: np.ndarray = self.targets[row_indices]
        return targets

    def permute_labels(self, permutation: np.ndarray) -> Self:
        """Return the task in which each row has the label of the row that `permutation` gives for it."""
        return replace(
            self,
            targets=self.targets[permutation],
            control_mask=None if self.control_mask is None else self.control_mask[permutation],
            follow_up=self.follow_up and self.follow_up.select_rows(permutation),
        )

    def count_participants(self, row_indices: np.ndarray) -> int:
        return len(set(self.participant_ids[row_indices]))

    def count_class_participants(self, row_indices: np.ndarray) -> dict[str, int]:
        """Return the number of distinct participants in each class; an empty dictionary for a continuous target."""
        labels = to_class_memberships(self.targets[row_indices]).argmax(axis=1)
        if self.follow_up is not None:
            labels = self.follow_up.labels[row_indices]
        return {
            class_name: self.count_participants(row_indices[labels == label])
            for label, class_name in enumerate(self.target.classes)
        }

    def fit_design(self, row_indices: np.ndarray, *, pool_small_groups: bool = False) -> DesignEncoder:
        """Fit the design matrix of site and confounds on these rows."""
        phenotypes, participant_ids = self.phenotypes.iloc[row_indices], self.participant_ids[row_indices]
        return DesignEncoder.fit(
            phenotypes,
            self.site_column,
            self.confounds,
            participant_ids=participant_ids,
            pool_small_groups=pool_small_groups,
        )

    def build_nuisance_matrix(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the intercept, the confound terms and one indicator for each site, for evaluating predictions."""
        phenotypes, participant_ids = self.phenotypes.iloc[row_indices], self.participant_ids[row_indices]
        site_codes = np.unique(self.site_codes[row_indices], return_inverse=True)[1]
        design = DesignEncoder.fit(phenotypes, None, self.confounds, participant_ids=participant_ids)
        confound_terms = design.transform(phenotypes)
        if not site_codes.any():
            return confound_terms
        return np.hstack([confound_terms, np.eye(site_codes.max() + 1)[site_codes]])

    def validate(self) -> list[str]:
        """Raise an error if the target cannot be learned or validated. Otherwise return warnings for the user."""
        self._check_sample_sizes()
        row_indices, name, classes = self.labeled_indices, self.target.name, self.target.classes
        targets = self.targets[row_indices]
        site_means = pd.DataFrame(targets).groupby(self.site_codes[row_indices]).transform("mean")
        explained_by_site = 1 - (targets - site_means).var(ddof=0) / targets.var(axis=0)
        if explained_by_site.max() > _SITE_VARIANCE_ERROR_LEVEL:
            class_prefix = f"the class {classes[explained_by_site.argmax()]!r} of " if len(classes) > 2 else ""
            raise MegamorphError(
                f"Site and target cannot be told apart: {class_prefix}{name!r} is constant within each level of "
                f"{self.site_column!r}, so a model could only learn the scanner. The target must vary within some site."
            )
        residuals = residualize(self.build_nuisance_matrix(row_indices), targets)
        if (residuals.var(axis=0) < 1e-3 * targets.var(axis=0)).any():
            covariates = join_with_and([self.site_column, *self.confounds])
            raise MegamorphError(
                f"The target {name!r} cannot be told apart from {covariates}, which explain all of its variance."
            )
        if explained_by_site.max() < _SITE_VARIANCE_WARNING_LEVEL:
            return []
        return [
            f"Site and target are hard to tell apart: {self.site_column} alone explains {explained_by_site.max():.0%} "
            f"of the variance of {name}. Only differences within a site are credited to the features."
        ]

    def _check_sample_sizes(self) -> None:
        row_indices, name = self.labeled_indices, self.target.name
        if (participant_count := self.count_participants(row_indices)) < MIN_PARTICIPANTS:
            raise MegamorphError(
                f"Only {participant_count} participants have a value of the target {name!r}. "
                f"Validation needs at least {MIN_PARTICIPANTS}."
            )
        for class_name, class_size in self.count_class_participants(row_indices).items():
            if class_size < MIN_CLASS_SIZE:
                raise MegamorphError(
                    f"The class {class_name!r} of {name!r} has only {class_size} participants, and cross-validation "
                    f"needs at least {MIN_CLASS_SIZE}. Exclude it with `where`, or compare one class with the rest "
                    "with `positive`."
                )
