"""The weights and activation patterns of a fitted linear model."""

from dataclasses import dataclass, replace

import numpy as np

from megamorph._utils.linalg import residualize
from megamorph.learn.data.sources import FeatureSource
from megamorph.learn.experiment import Experiment
from megamorph.learn.inference.predictor import Predictor
from megamorph.learn.models.base import Scorer
from megamorph.learn.models.linear import ProjectionScorer
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.regional.learner import RegionalScorer
from megamorph.workflows.analyses.cohort_maps import CohortMaps, make_masker
from megamorph.workflows.context import StudyContext
from megamorph.workflows.prediction.results import Fit


@dataclass(frozen=True)
class LinearPatterns:
    """A linear model's view of each feature set.

    Attributes
    ----------
    weights
        By feature set, the weights, of shape (columns, outputs).
    patterns
        By feature set, the change in each column for one unit of score (Haufe et al. 2014), of the same shape.
    means
        By feature set, the mean of each column.
    score_stds
        The standard deviation of each output's score, after adjusting for the covariates.
    unexplained_fraction
        The fraction of the scores' variance that `weights` do not reproduce. It is 0 unless the model has RBF terms,
        in which case `weights` is its mean gradient over the training rows.
    """

    weights: dict[str, np.ndarray]
    patterns: dict[str, np.ndarray]
    means: dict[str, np.ndarray]
    score_stds: np.ndarray
    unexplained_fraction: float

    def compute_contributions(self, feature_name: str) -> np.ndarray:
        """Return each column's fraction of the variance of each score. For a linear model, they add up to 1."""
        contributions: np.ndarray = self.weights[feature_name] * self.patterns[feature_name]
        return contributions


def compute_patterns(experiment: Experiment, predictor: Predictor, row_indices: np.ndarray) -> LinearPatterns:
    """Return the weights of `predictor`, and its activation patterns in the given rows."""
    phenotypes, scorer = experiment.task.phenotypes, predictor.scorer
    source = predictor.preprocessor.transform(experiment.source, phenotypes)
    if isinstance(scorer, RegionalScorer):
        weights = {scorer.feature_name: np.zeros((source.count_features(scorer.feature_name), scorer.weights.shape[1]))}
        weights[scorer.feature_name][scorer.column_indices] = predictor.calibrator.slope * scorer.weights
    else:
        weights = predictor.compute_feature_weights(source)
    covariates = predictor.design.transform(phenotypes.iloc[row_indices])
    scores = residualize(
        covariates, predictor.calibrator.slope * scorer.compute_scores(source, row_indices, covariates).values
    )
    score_pseudoinverse = (scores / np.square(scores).sum(axis=0).clip(1e-300)).T.astype(np.float32)

    def regress_on_scores(values: np.ndarray, _columns: slice) -> np.ndarray:
        mean = values.mean(axis=0)
        return np.vstack([mean, score_pseudoinverse @ (values - mean)])

    means, patterns = {}, {}
    for name in source.names:
        coefficients = ChunkedMatrix(source, name, row_indices, np.arange(source.count_features(name))).map_chunks(
            regress_on_scores, ""
        )
        means[name], patterns[name] = coefficients[0], coefficients[1:].T
    weights = {name: weights[name].astype(np.float32) if name in weights else 0 * patterns[name] for name in patterns}
    remainder = predictor.calibrator.slope * _evaluate_rbf_terms(scorer, source, row_indices)
    unexplained_fraction = float(np.square(residualize(covariates, remainder)).sum() / (np.square(scores).sum() or 1))
    return LinearPatterns(weights, patterns, means, scores.std(axis=0), unexplained_fraction)


def _evaluate_rbf_terms(scorer: Scorer, source: FeatureSource, row_indices: np.ndarray) -> np.ndarray:
    """Return the part of the scores that is not linear in the features."""
    terms = scorer.rbf_terms if isinstance(scorer, ProjectionScorer) else {}
    outputs = (term.predict(source.read(name, row_indices)) for name, term in terms.items())
    return sum(outputs, np.zeros((len(row_indices), 1)))


def get_training_maps(context: StudyContext, fit: Fit, feature_name: str) -> CohortMaps:
    """Return one feature set of the rows that the final model was trained on."""
    source, row_indices = fit.experiment.source, fit.evaluation.training_indices
    return CohortMaps(
        context,
        replace(fit.cohort, table=fit.cohort.table.iloc[row_indices]),
        ChunkedMatrix(source, feature_name, row_indices, np.arange(source.count_features(feature_name))),
        make_masker(fit.cohort.snapshot, source, feature_name),
    )
