"""Feature selection on the training rows of a fold, in front of any learner."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from megamorph._utils.linalg import residualize
from megamorph._utils.serialization import serializable
from megamorph.learn.data.sources import FeatureSource
from megamorph.learn.data.subsets import FeatureSubsets, SubsetSource, select_all_columns
from megamorph.learn.data.training_set import TrainingSet
from megamorph.learn.models.base import FitResult, Learner, Scorer, Scores
from megamorph.learn.models.sklearn_models import fit_svm
from megamorph.learn.preprocessing.decomposition import CenteredData, FoldTransform

_ELIMINATION_STEP_COUNT = 3


@serializable("selected", subsets="subsets", scorer="scorer")
@dataclass(frozen=True)
class SubsetScorer:
    """A scorer that reads only the selected features."""

    subsets: FeatureSubsets
    scorer: Scorer

    def compute_scores(self, source: FeatureSource, row_indices: np.ndarray, covariates: np.ndarray) -> Scores:
        return self.scorer.compute_scores(SubsetSource(source, self.subsets), row_indices, covariates)

    def to_serializable(self, source: FeatureSource) -> Self:
        return replace(self, scorer=self.scorer.to_serializable(SubsetSource(source, self.subsets)))


def fit_with_feature_selection(
    training_set: TrainingSet, *, learner: Learner, method: Literal["univariate", "margin"], keep: float
) -> FitResult:
    """Select `keep` features, or that fraction of them if `keep` is below 1, and fit `learner` on them.

    "margin" is recursive feature elimination. The learner's held-out scores are discarded, because valid ones must
    repeat the selection.
    """
    source = training_set.source
    feature_count = source.count_all_features()
    selected_count = int(np.clip(round(keep * feature_count if keep < 1 else keep), 1, feature_count))
    step_count = _ELIMINATION_STEP_COUNT if method == "margin" else 1
    compute_importances = _compute_margin_importances if method == "margin" else _compute_squared_correlations
    subsets = select_all_columns(source)
    for remaining_count in np.geomspace(feature_count, selected_count, 1 + step_count)[1:]:
        importances = compute_importances(replace(training_set, source=SubsetSource(source, subsets)))
        subsets = _select_top_features(subsets, importances, round(remaining_count))
    result = learner(replace(training_set, source=SubsetSource(source, subsets)))
    return FitResult(SubsetScorer(subsets, result.scorer), details={**result.details, "selected": selected_count})


def _compute_squared_correlations(training_set: TrainingSet) -> dict[str, np.ndarray]:
    """Return each feature's squared partial correlation with the targets given the covariates, up to a constant."""
    source, targets = training_set.source, training_set.compute_adjusted_targets().astype(np.float32)
    covariate_basis = np.linalg.qr(training_set.covariates)[0].astype(np.float32)

    def correlate_block(name: str, block: slice) -> np.ndarray:
        values = source.read(name, training_set.row_indices, block)
        residuals = values - values[0]
        residuals -= covariate_basis @ (covariate_basis.T @ residuals)
        sums_of_squares = np.einsum("ij,ij->j", residuals, residuals) + 1e-30
        squared_correlations: np.ndarray = np.square(targets.T @ residuals).sum(axis=0) / sums_of_squares
        return squared_correlations

    return {
        name: np.concatenate([correlate_block(name, block) for block in source.get_column_blocks(name)])
        for name in source.names
    }


def _compute_margin_importances(training_set: TrainingSet) -> dict[str, np.ndarray]:
    """Return each feature's contribution to the margin of a support vector machine (Guyon et al. 2002)."""
    data = CenteredData(training_set, is_primal=False)
    kernel = FoldTransform(data, np.arange(len(training_set)), as_kernel=True).inputs
    dual_coefficients = residualize(training_set.covariates, fit_svm(kernel, training_set, 1.0))
    projection = data.make_projection(dual_coefficients).to_primal(training_set.source)
    return {
        name: np.square(coefficients).sum(axis=1) / (projection.set_weights[name] or 1)
        for name, coefficients in projection.coefficients.items()
    }


def _select_top_features(subsets: FeatureSubsets, importances: dict[str, np.ndarray], count: int) -> FeatureSubsets:
    """Restrict `subsets` to the `count` most important features of all sets, and drop the sets that become empty."""
    all_importances = np.concatenate(list(importances.values()))
    selected_mask = np.zeros(len(all_importances), bool)
    selected_mask[np.argsort(-all_importances, kind="stable")[:count]] = True
    boundaries = np.cumsum([len(values) for values in importances.values()])[:-1]
    selected: FeatureSubsets = {}
    for name, set_mask in zip(importances, np.split(selected_mask, boundaries), strict=True):
        if set_mask.any():
            _, column_indices = subsets[name]
            selected[name] = name, np.flatnonzero(set_mask) if column_indices is None else column_indices[set_mask]
    return selected
