"""COMPARE (Fan et al. 2007) and pattern regression (Wang et al. 2010) as models of `fit`.

Both are linear in the means of adaptive regions, which are found from the training rows of each fold.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.stats import rankdata
from sklearn.svm import LinearSVC

from megamorph._utils.linalg import solve_least_squares
from megamorph._utils.serialization import serializable
from megamorph.learn.data.sources import FeatureSource
from megamorph.learn.data.training_set import TrainingSet
from megamorph.learn.estimators.rvm import RelevanceVectorRegressor
from megamorph.learn.models.base import FitDetails, FitResult, Scores
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.masker import Masker
from megamorph.stats.regional.regions import AdaptiveRegions, find_adaptive_regions
from megamorph.stats.training_data import build_training_matrix

# Takes the training rows' regional features, and returns a weight for each region.
type _WeightFitter = Callable[[np.ndarray], np.ndarray]

_REGION_COUNTS = (128, 64, 32, 16, 8, 4, 2, 1)  # the steps of backward elimination
_PROTECTED_CORRELATION = 0.6  # relative to the strongest; a region that reaches it is never eliminated
_N_BAGS = 10
_MAX_BAG_SIZE = 150


@serializable(
    "regional sum",
    feature_name="name",
    column_indices="columns",
    weights="weights",
    covariate_weights="covariate_weights",
)
@dataclass(frozen=True)
class RegionalScorer:
    """A scorer that is linear in some columns of one feature set, and in the covariates regressed out of them."""

    feature_name: str
    column_indices: np.ndarray
    weights: np.ndarray
    covariate_weights: np.ndarray

    def compute_scores(self, source: FeatureSource, row_indices: np.ndarray, covariates: np.ndarray) -> Scores:
        values = covariates @ self.covariate_weights
        if len(self.column_indices):
            matrix = ChunkedMatrix(source, self.feature_name, row_indices, self.column_indices)
            values += matrix.multiply_by(self.weights, "score")
        return Scores(values)

    def to_serializable(self, source: FeatureSource) -> Self:
        return self


@dataclass(frozen=True)
class _RegionalFeatures:
    """The regional means of all rows, adjusted for covariates and scaled with the statistics of `train_indices`."""

    regions: AdaptiveRegions
    train_indices: np.ndarray
    values: np.ndarray
    adjusted_target: np.ndarray  # of `train_indices`
    covariate_coefficients: np.ndarray
    scales: np.ndarray

    @classmethod
    def fit(
        cls,
        regions: AdaptiveRegions,
        means: np.ndarray,
        train_indices: np.ndarray,
        target: np.ndarray,
        covariates: np.ndarray,
    ) -> Self:
        means_and_target = np.c_[means, target]
        coefficients = solve_least_squares(covariates[train_indices], means_and_target[train_indices])
        residuals = means_and_target - covariates @ coefficients
        scales = residuals[train_indices, :-1].std(axis=0).clip(1e-30)
        adjusted_target = residuals[train_indices, -1]
        return cls(regions, train_indices, residuals[:, :-1] / scales, adjusted_target, coefficients[:, :-1], scales)

    @property
    def correlations(self) -> np.ndarray:
        """The correlation of each region with the target in the training rows."""
        covariances = self.adjusted_target @ self.values[self.train_indices] / len(self.train_indices)
        correlations: np.ndarray = covariances / max(self.adjusted_target.std(), 1e-30)
        return correlations

    def get_training_values(self, region_indices: np.ndarray) -> np.ndarray:
        return self.values[np.ix_(self.train_indices, region_indices)]

    def compute_elimination_path(self, fit_weights: _WeightFitter, *, rank_by_weight: bool) -> np.ndarray:
        """Return the weights at each step of backward elimination, with shape (n_regions, n_steps).

        Regions are ranked by the magnitude of their weight in the previous step, or else of their correlation.
        """
        strengths = np.abs(self.correlations)
        is_protected = strengths >= _PROTECTED_CORRELATION * strengths.max(initial=0)
        selected, importances, weights = np.arange(len(strengths)), strengths, np.zeros(len(strengths))
        path = []
        for n_regions in _REGION_COUNTS:
            ranking = np.argsort(-np.where(is_protected[selected], np.inf, importances[selected]), kind="stable")
            selected = selected[ranking[: max(n_regions, is_protected.sum())]]
            if len(selected) != np.count_nonzero(weights):
                weights = np.zeros(len(strengths))
                weights[selected] = fit_weights(self.get_training_values(selected))
            importances = np.abs(weights) if rank_by_weight else strengths
            path.append(weights)
        return np.column_stack(path)


def fit_regional_model(training_set: TrainingSet) -> FitResult:
    """Fit COMPARE to each class against the rest, or pattern regression to a continuous target.

    COMPARE's score is the structural phenotypic score, which is positive for a brain like those of the positive class.
    """
    matrix, masker = build_training_matrix(training_set, "compare" if training_set.is_classification else "pattern")
    voxel_weights, covariate_weights, held_out_scores, labels, tables = [], [], [], [], []
    for output_index, target in enumerate(training_set.targets.T):
        features, weights, scores = _fit_output(training_set, matrix, masker, target)
        voxel_weights.append(features.regions.build_averaging_matrix() @ (weights / features.scales))
        covariate_weights.append(-features.covariate_coefficients @ (weights / features.scales))
        held_out_scores.append(scores)
        output_labels, table = _describe_selected_regions(features, weights, matrix, output_index)
        labels.append(output_labels)
        tables.append(table)
    is_used = np.any(labels, axis=0)
    scorer = RegionalScorer(
        matrix.feature_name,
        matrix.column_indices[is_used],
        np.transpose(voxel_weights)[is_used],
        np.transpose(covariate_weights),
    )
    details = FitDetails(regions=pd.concat(tables, ignore_index=True), labels=np.transpose(labels)[is_used])
    return FitResult(scorer, Scores(np.transpose(held_out_scores)), details)


def _describe_selected_regions(
    features: _RegionalFeatures, weights: np.ndarray, matrix: ChunkedMatrix, output_index: int
) -> tuple[np.ndarray, pd.DataFrame]:
    """Relabel the regions with nonzero weight by decreasing correlation. Return the column labels and a table."""
    regions, selected = features.regions, np.flatnonzero(weights)
    selected = selected[np.argsort(-np.abs(features.correlations[selected]))]
    new_labels = np.zeros(len(weights) + 1, int)  # indexed by the old label
    new_labels[selected + 1] = np.arange(len(selected)) + 1
    table = pd.DataFrame(
        {
            "output": output_index,
            "region": new_labels[selected + 1],
            "r": features.correlations[selected],
            "weight": weights[selected],
            "summit": matrix.column_indices[regions.peak_columns[selected]],
            "voxels": np.bincount(regions.labels)[selected + 1],
        }
    )
    return new_labels[regions.labels], table


def _fit_output(
    training_set: TrainingSet, matrix: ChunkedMatrix, masker: Masker, target: np.ndarray
) -> tuple[_RegionalFeatures, np.ndarray, np.ndarray]:
    """Return the features and weights fitted to all rows, and each row's score from regions found without it."""
    is_classification, covariates = training_set.is_classification, training_set.covariates
    folds = training_set.make_inner_splits()
    # Each list below has one element for each inner fold, and a last one for the fit to all rows.
    row_subsets = [*(train_indices for train_indices, _ in folds), np.arange(len(matrix))]
    region_sets = find_adaptive_regions(matrix, masker, target, covariates, row_subsets)
    feature_sets = [
        _RegionalFeatures.fit(regions, means, train_indices, target, covariates)
        for (regions, means), train_indices in zip(region_sets, row_subsets, strict=True)
    ]
    paths = [
        features.compute_elimination_path(_make_svm_fitter(target[features.train_indices] > 0.5), rank_by_weight=True)
        if is_classification
        else features.compute_elimination_path(_make_ridge_fitter(features.adjusted_target), rank_by_weight=False)
        for features in feature_sets
    ]

    path_scores = np.empty((len(matrix), len(_REGION_COUNTS)))
    for (_, test_indices), features, path in zip(folds, feature_sets[:-1], paths[:-1], strict=True):
        path_scores[test_indices] = features.values[test_indices] @ path
    is_positive = target > 0.5 if is_classification else None
    step = _select_sparsest_step(_compute_errors(path_scores, feature_sets[-1].adjusted_target, is_positive))
    weight_sets, held_out_scores = [path[:, step] for path in paths], path_scores[:, step]

    if not is_classification:
        for features, weights in zip(feature_sets, weight_sets, strict=True):
            if len(selected := np.flatnonzero(weights)):
                weights[selected] = _fit_bagged_rvm(features.get_training_values(selected), features.adjusted_target)
        for (_, test_indices), features, weights in zip(folds, feature_sets[:-1], weight_sets[:-1], strict=True):
            held_out_scores[test_indices] = features.values[test_indices] @ weights
    return feature_sets[-1], weight_sets[-1], held_out_scores


def _make_svm_fitter(labels: np.ndarray) -> _WeightFitter:
    if len(np.unique(labels)) < 2:
        return lambda values: np.zeros(values.shape[1])
    return lambda values: LinearSVC(C=0.03, dual=False, class_weight="balanced").fit(values, labels).coef_[0]


def _make_ridge_fitter(target: np.ndarray) -> _WeightFitter:
    def fit_ridge(values: np.ndarray) -> np.ndarray:
        n_regions = values.shape[1]
        return np.asarray(np.linalg.solve(values.T @ values + n_regions * np.eye(n_regions), target @ values))

    return fit_ridge


def _fit_bagged_rvm(values: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the mean weights of linear relevance vector machines, each fitted to a random subsample of the rows."""
    bag_size = min(_MAX_BAG_SIZE, max(len(values) * 2 // 3, 2))
    weights = np.zeros(values.shape[1])
    for seed in range(_N_BAGS):
        bag = np.random.default_rng(seed).permutation(len(values))[:bag_size]
        rvm = RelevanceVectorRegressor(max_iter=100, tol=0.01).fit(values[bag] @ values[bag].T, target[bag])
        weights += rvm.dual_coef_[:, 0] @ values[bag] / _N_BAGS
    return weights


def _compute_errors(scores: np.ndarray, target: np.ndarray, is_positive: np.ndarray | None) -> np.ndarray:
    """Return the error of each row at each elimination step.

    With two classes it is the fraction of the other class that the row is misranked against. Otherwise it is the
    squared error after rescaling the scores.
    """
    if is_positive is None or is_positive.all() or not is_positive.any():
        slopes = (target @ scores / np.square(scores).sum(axis=0).clip(1e-30)).clip(0)
        squared_errors: np.ndarray = np.square(target[:, None] - scores * slopes)
        return squared_errors
    fractions_below = rankdata(scores, axis=0)
    for class_mask in (is_positive, ~is_positive):
        n_below = fractions_below[class_mask] - rankdata(scores[class_mask], axis=0)
        fractions_below[class_mask] = n_below / np.sum(~class_mask)
    return np.asarray(np.where(is_positive[:, None], 1 - fractions_below, fractions_below))


def _select_sparsest_step(errors: np.ndarray) -> int:
    """Return the last elimination step whose mean error is within one standard error of the minimum."""
    excess_errors = errors - errors[:, [errors.mean(axis=0).argmin()]]
    standard_errors = excess_errors.std(axis=0) / np.sqrt(len(errors))
    return int(np.flatnonzero(excess_errors.mean(axis=0) <= standard_errors)[-1])
