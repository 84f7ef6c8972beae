"""Hyperparameter search on inner folds, each of which refits covariate removal and dimensionality reduction."""

import uuid
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning

from megamorph.learn.data.training_set import TrainingSet
from megamorph.learn.models.base import FitDetails, FitResult, Scores
from megamorph.learn.models.linear import NonlinearModel, ProjectionScorer
from megamorph.learn.preprocessing.decomposition import CenteredData, FoldTransform, Reduction

type Hyperparameter = float | None

_MAX_UNREDUCED_FEATURES = 1000
# With more components for each row, a model file would come close to containing the training rows.
_ROWS_PER_STORED_COMPONENT = 4


@dataclass(frozen=True)
class EstimatorSpec:
    """An estimator with at most one hyperparameter. Its `fit` method is a `Learner`.

    Attributes
    ----------
    fit_function : callable
        Takes the inputs, the training set and a value of `param_grid`. Returns the coefficients of the inputs, or a
        nonlinear model of them.
    param_grid : sequence
        The values to search, from the most regularized, which wins ties.
    max_components : int or None
        None if the inputs are a kernel. Otherwise the inputs are the features or, if there are too many, at most this
        many principal components.
    stores_components : bool
        Whether a saved model contains the components, as a nonlinear one does, and not only a linear combination.
    """

    fit_function: Callable[[np.ndarray, TrainingSet, Any], np.ndarray | NonlinearModel]
    param_grid: Sequence[Hyperparameter] = (None,)
    max_components: int | None = None
    stores_components: bool = False

    def fit(self, training_set: TrainingSet, reduction: Reduction | None = None) -> FitResult:
        """Select the hyperparameter on inner folds, then refit on the whole training set."""
        search = _InnerCrossValidation(self, training_set, reduction or self._choose_reduction(training_set))
        hyperparameter = search.select_hyperparameter()
        held_out_scores = np.empty(training_set.targets.shape)
        for fold_index, (_, test_indices) in enumerate(search.splits):
            held_out_scores[test_indices] = search.get_fold_scores(fold_index, hyperparameter)
        transform = search.make_fold_transform(np.arange(len(training_set)))
        coefficients, nonlinear_model = self.fit_inputs(transform.inputs, training_set, hyperparameter)
        data_coefficients, covariate_coefficients = transform.back_project(coefficients)
        return FitResult(
            ProjectionScorer(search.data.make_projection(data_coefficients), covariate_coefficients, nonlinear_model),
            Scores(held_out_scores),
            FitDetails() if hyperparameter is None else FitDetails(setting=hyperparameter),
        )

    def fit_inputs(
        self, inputs: np.ndarray, training_set: TrainingSet, hyperparameter: Hyperparameter
    ) -> tuple[np.ndarray, None] | tuple[None, NonlinearModel]:
        """Fit with one value of the hyperparameter, and return either coefficients or a nonlinear model."""
        # The least regularized fits may not converge. Their held-out scores evaluate them as they are.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fitted = self.fit_function(inputs, training_set, hyperparameter)
        return (fitted, None) if isinstance(fitted, np.ndarray) else (None, fitted)

    def _choose_reduction(self, training_set: TrainingSet) -> Reduction | None:
        if self.max_components is None or training_set.source.count_all_features() <= _MAX_UNREDUCED_FEATURES:
            return None
        if not self.stores_components:
            return Reduction("pca", self.max_components)
        return Reduction("pca", min(self.max_components, max(len(training_set) // _ROWS_PER_STORED_COMPONENT, 1)))


class _InnerCrossValidation:
    """A cache of the held-out scores of each inner fold and hyperparameter.

    All scores of a fold are computed together, so that only one fold's inputs are in memory at a time.
    """

    def __init__(self, spec: EstimatorSpec, training_set: TrainingSet, reduction: Reduction | None) -> None:
        self.spec = spec
        self.training_set = training_set
        self.reduction = reduction
        self.splits = training_set.make_inner_splits()
        self.data = CenteredData(training_set, is_primal=spec.max_components is not None and reduction is None)
        self.adjusted_targets = training_set.compute_adjusted_targets()
        self._scores_by_fold: dict[int, dict[Hyperparameter, np.ndarray]] = {}

    def make_fold_transform(self, train_indices: np.ndarray) -> FoldTransform:
        as_kernel = self.spec.max_components is None
        return FoldTransform(self.data, train_indices, as_kernel=as_kernel, reduction=self.reduction)

    def get_fold_scores(self, fold_index: int, hyperparameter: Hyperparameter) -> np.ndarray:
        if fold_index not in self._scores_by_fold:
            self._scores_by_fold[fold_index] = self._compute_fold_scores(self.splits[fold_index][0])
        return self._scores_by_fold[fold_index][hyperparameter]

    def select_hyperparameter(self) -> Hyperparameter:
        if len(self.spec.param_grid) == 1:
            return self.spec.param_grid[0]
        from dask_ml.model_selection import GridSearchCV  # Importing this takes about 3 s.

        # The outer folds and the permutations are what runs in parallel.
        search = GridSearchCV(
            _GridSearchAdapter(self),
            {"hyperparameter": self.spec.param_grid},
            cv=self.splits,
            refit=False,
            scheduler="synchronous",
        )
        results = search.fit(np.arange(len(self.training_set))[:, None]).cv_results_
        best: Hyperparameter = results["params"][np.argmax(results["mean_test_score"].round(9))]["hyperparameter"]
        return best

    def _compute_fold_scores(self, train_indices: np.ndarray) -> dict[Hyperparameter, np.ndarray]:
        transform = self.make_fold_transform(train_indices)
        fold_training_set = self.training_set.select_rows(train_indices)
        scores = {}
        for hyperparameter in self.spec.param_grid:
            coefficients, nonlinear_model = self.spec.fit_inputs(transform.inputs, fold_training_set, hyperparameter)
            outputs = transform.project_held_out_rows(coefficients)
            scores[hyperparameter] = nonlinear_model.predict(outputs) if nonlinear_model else outputs
        return scores

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Return this instance, so that the estimators that the grid search clones share one cache."""
        return self

    def __dask_tokenize__(self) -> str:
        """Return a unique token, so that Dask does not hash the data."""
        return uuid.uuid4().hex


class _GridSearchAdapter(BaseEstimator):  # type: ignore[misc]
    """An estimator that looks up its scores in an `_InnerCrossValidation`. `X` is one column of row indices."""

    def __init__(self, cross_validation: _InnerCrossValidation, hyperparameter: Hyperparameter = None) -> None:
        self.cross_validation = cross_validation
        self.hyperparameter = hyperparameter

    def fit(self, X: np.ndarray, y: None = None) -> Self:
        fold_index = next(
            index
            for index, (train_indices, _) in enumerate(self.cross_validation.splits)
            if np.array_equal(train_indices, X[:, 0])
        )
        self.held_out_scores_ = self.cross_validation.get_fold_scores(fold_index, self.hyperparameter)
        return self

    def score(self, X: np.ndarray, y: None = None) -> float:
        """Return the correlation with the adjusted targets, which ignores the scale that calibration fits later."""
        scores = self.held_out_scores_ - self.held_out_scores_.mean(axis=0)
        targets = self.cross_validation.adjusted_targets[X[:, 0]]
        return float((scores * targets).sum() / (np.linalg.norm(scores) * np.linalg.norm(targets) + 1e-30))
