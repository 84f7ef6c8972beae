"""Stacking: a non-negative combination of several models, with weights fitted on their held-out scores."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import nnls

from megamorph._utils.linalg import residualize
from megamorph._utils.serialization import serializable
from megamorph.learn.data.sources import FeatureSource
from megamorph.learn.data.training_set import TrainingSet
from megamorph.learn.models.base import FitDetails, FitResult, Scorer, Scores, compute_held_out_scores
from megamorph.learn.models.registry import load_learner

_BASE_MODELS = ("gp", "svm", "bagging")


@serializable("stack", scorers="scorers", weights="weights")
@dataclass(frozen=True)
class StackedScorer:
    """A weighted sum of scorers."""

    scorers: list[Scorer]
    weights: np.ndarray

    def compute_scores(self, source: FeatureSource, row_indices: np.ndarray, covariates: np.ndarray) -> Scores:
        base_scores = [scorer.compute_scores(source, row_indices, covariates).values for scorer in self.scorers]
        return Scores(np.dstack(base_scores) @ self.weights)

    def to_serializable(self, source: FeatureSource) -> Self:
        return replace(self, scorers=[scorer.to_serializable(source) for scorer in self.scorers])


def fit_stacked_models(training_set: TrainingSet) -> FitResult:
    """Fit each base model, then regress the targets on their held-out scores by non-negative least squares."""
    scorers, held_out_scores = [], []
    for learner in map(load_learner, _BASE_MODELS):
        result = learner(training_set)
        scorers.append(result.scorer)
        held_out_scores.append(compute_held_out_scores(learner, training_set, result).values)
    covariates = training_set.covariates
    regressors = np.column_stack([residualize(covariates, scores).ravel() for scores in held_out_scores])
    stds = regressors.std(axis=0) + 1e-100
    fractions = nnls(regressors / stds, residualize(covariates, training_set.targets).ravel())[0]
    fractions = fractions / fractions.sum() if fractions.any() else np.full(len(scorers), 1 / len(scorers))
    weights = np.where(stds > 1e-12, fractions / stds, 0)
    details = FitDetails(relevance=dict(zip(_BASE_MODELS, fractions.tolist(), strict=True)))
    return FitResult(StackedScorer(scorers, weights), Scores(np.dstack(held_out_scores) @ weights), details)
