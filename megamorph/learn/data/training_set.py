"""The training data of one fold, as every learner receives it."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from megamorph._utils.linalg import residualize
from megamorph.learn.data.sources import FeatureSource
from megamorph.learn.data.targets import to_class_memberships
from megamorph.learn.model_selection.splitters import (
    Split,
    compute_participant_weights,
    make_strata,
    make_stratified_group_folds,
)

_INNER_SPLIT_COUNT = 5


class UnlabeledRows(NamedTuple):
    """Rows of the source that have no label, for semi-supervised learning."""

    row_indices: np.ndarray
    covariates: np.ndarray


@dataclass(frozen=True)
class TrainingSet:
    """Some rows of a feature source, with their targets and covariates.

    Attributes
    ----------
    source : FeatureSource
        The preprocessed features, which may also have rows that are not for training.
    row_indices : ndarray
        The training rows of `source`. The other arrays have one entry for each.
    targets : ndarray
        The target, encoded as `megamorph.learn.data.targets` describes.
    is_classification : bool
        Whether `targets` holds class memberships.
    covariates : ndarray
        The design matrix of site and confounds, whose first column is the intercept.
    participant_ids, site_codes : ndarray
        Each row's participant and site.
    unlabeled : UnlabeledRows or None
        Further rows that the learner may use.
    must_extrapolate : bool
        Whether the model is for rows unlike these: those of unseen sites, or patients where these are controls.
    """

    source: FeatureSource
    row_indices: np.ndarray
    targets: np.ndarray
    is_classification: bool
    covariates: np.ndarray
    participant_ids: np.ndarray
    site_codes: np.ndarray
    unlabeled: UnlabeledRows | None = None
    must_extrapolate: bool = False

    def __len__(self) -> int:
        return len(self.row_indices)

    @property
    def labels(self) -> np.ndarray:
        """The class index of each row, or its value for a continuous target."""
        return to_class_memberships(self.targets).argmax(axis=1) if self.is_classification else self.targets[:, 0]

    @property
    def sample_weights(self) -> np.ndarray:
        """Weights that sum to one over each participant's rows."""
        return compute_participant_weights(self.participant_ids)

    @property
    def strata(self) -> list[np.ndarray]:
        return make_strata(self.targets, self.site_codes, is_classification=self.is_classification)

    def compute_adjusted_targets(self) -> np.ndarray:
        """Return the residuals of the targets on the covariates, scaled to unit variance."""
        residuals = residualize(self.covariates, self.targets)
        adjusted: np.ndarray = residuals / (residuals.std() or 1.0)
        return adjusted

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return the subset at `indices`, which index this training set and not `source`."""
        return replace(
            self,
            row_indices=self.row_indices[indices],
            targets=self.targets[indices],
            covariates=self.covariates[indices],
            participant_ids=self.participant_ids[indices],
            site_codes=self.site_codes[indices],
        )

    def make_inner_splits(self) -> list[Split]:
        """Return the folds of the nested cross-validation, as indices into this training set."""
        return make_stratified_group_folds(self.participant_ids, self.strata, n_splits=_INNER_SPLIT_COUNT, seed=1)
