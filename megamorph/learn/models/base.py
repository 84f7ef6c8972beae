"""The interface of every model: a learner takes a training set and returns a scorer.

Scores have an arbitrary offset and scale. `megamorph.learn.inference.calibration` turns them into predictions.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, TypedDict

import numpy as np
import pandas as pd

from megamorph.learn.data.sources import FeatureSource
from megamorph.learn.data.training_set import TrainingSet


@dataclass(frozen=True)
class Scores:
    """Uncalibrated outputs, with one column for each column of the encoded target.

    `relative_std` is each row's expected error, relative to that of a typical row.
    """

    values: np.ndarray
    relative_std: np.ndarray | float = 1.0


class Scorer(Protocol):
    """A fitted model."""

    def compute_scores(self, source: FeatureSource, row_indices: np.ndarray, covariates: np.ndarray) -> Scores:
        """Score some rows of `source`. `covariates` is the design matrix of those rows."""

    def to_serializable(self, source: FeatureSource) -> Scorer:
        """Return an equivalent scorer that does not refer to rows of `source`, the source that it was trained on."""


class FitDetails(TypedDict, total=False):
    """What a learner reports about its fit. The keys are stored with the result, and are part of the format."""

    log_evidence: float
    relevance: dict[str, float]  # The fraction contributed by each feature set, or by each model of a stack.
    setting: float  # The selected hyperparameter.
    selected: int  # The number of selected features.
    unlabelled: int  # The number of unlabeled rows used.
    regions: pd.DataFrame  # The regions of a regional model.
    labels: np.ndarray  # The region of each feature that a regional model uses.


@dataclass(frozen=True)
class FitResult:
    """The output of a learner.

    `held_out_scores` scores each training row as if its participant had not been in the training set. A learner sets it
    if it can compute it more cheaply than `compute_held_out_scores` does by refitting.
    """

    scorer: Scorer
    held_out_scores: Scores | None = None
    details: FitDetails = field(default_factory=FitDetails)


type Learner = Callable[[TrainingSet], FitResult]


def compute_held_out_scores(learner: Learner, training_set: TrainingSet, result: FitResult) -> Scores:
    """Return the held-out scores of `result`, or compute them by refitting `learner` on inner folds."""
    if result.held_out_scores is not None:
        return result.held_out_scores
    values, relative_std = np.empty(training_set.targets.shape), np.empty(len(training_set))
    for train_indices, test_indices in training_set.make_inner_splits():
        scorer = learner(training_set.select_rows(train_indices)).scorer
        test_set = training_set.select_rows(test_indices)
        scores = scorer.compute_scores(test_set.source, test_set.row_indices, test_set.covariates)
        values[test_indices], relative_std[test_indices] = scores.values, scores.relative_std
    return Scores(values, relative_std)
