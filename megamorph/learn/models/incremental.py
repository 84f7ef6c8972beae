"""A linear model for cohorts whose kernel does not fit in memory, fitted by dask-ml on one batch of rows at a time."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from sklearn.linear_model import SGDRegressor

from megamorph.learn.data.training_set import TrainingSet
from megamorph.learn.models.base import FitResult
from megamorph.learn.models.linear import PrimalProjection, ProjectionScorer

_MAX_BATCH_VALUES = 2**25
_TARGET_UPDATE_COUNT = 20_000
_MIN_EPOCHS, _MAX_EPOCHS = 3, 20


@dataclass(frozen=True)
class _BatchReader:
    """A reader of training rows that regresses out the covariates and gives each feature set the same variance."""

    training_set: TrainingSet
    covariates: np.ndarray
    feature_means: dict[str, np.ndarray]
    covariate_effects: dict[str, np.ndarray]
    set_weights: dict[str, float]

    @classmethod
    def fit(cls, training_set: TrainingSet) -> Self:
        source, covariates = training_set.source, training_set.covariates.astype(np.float32)
        pseudoinverse = np.linalg.pinv(covariates, rcond=1e-6)
        feature_means, covariate_effects, set_weights = {}, {}, {}
        for name in source.names:
            block_means, block_effects, variance = [], [], 0.0
            for block in source.get_column_blocks(name):
                values = source.read(name, training_set.row_indices, block)
                block_means.append(values.mean(axis=0, dtype=float).astype(np.float32))
                centered = values - block_means[-1]
                block_effects.append(pseudoinverse @ centered)
                variance += np.square(centered - covariates @ block_effects[-1]).sum(dtype=float) / len(training_set)
            feature_means[name], covariate_effects[name] = np.concatenate(block_means), np.hstack(block_effects)
            set_weights[name] = float(1 / variance / len(source.names)) if variance > 1e-20 else 0.0
        return cls(training_set, covariates, feature_means, covariate_effects, set_weights)

    def read_batch(self, indices: np.ndarray) -> np.ndarray:
        """Return all features of the rows `indices` of the training set."""
        source, row_indices = self.training_set.source, self.training_set.row_indices[indices]
        blocks = []
        for name in source.names:
            centered = source.read(name, row_indices) - self.feature_means[name]
            residuals = centered - self.covariates[indices] @ self.covariate_effects[name]
            blocks.append(residuals * self.set_weights[name] ** 0.5)
        return np.hstack(blocks, dtype=np.float32)

    def make_scorer(self, coefficients: np.ndarray) -> ProjectionScorer:
        """Return the scorer that applies `coefficients` to the columns that `read_batch` returns."""
        boundaries = np.cumsum([len(means) for means in self.feature_means.values()])[:-1]
        set_coefficients = {
            name: block * self.set_weights[name] ** 0.5
            for name, block in zip(self.feature_means, np.split(coefficients, boundaries), strict=True)
        }
        covariate_terms = [self.covariate_effects[name] @ block for name, block in set_coefficients.items()]
        projection = PrimalProjection(self.feature_means, self.set_weights, set_coefficients)
        return ProjectionScorer(projection, np.sum(covariate_terms, axis=0))


def fit_sgd(training_set: TrainingSet) -> FitResult:
    """Minimize the squared error, also for classes, by averaged stochastic gradient descent.

    The small number of epochs provides the regularization.
    """
    # Importing these takes seconds, and loading any saved model imports this module.
    import dask
    import dask.array as da
    from dask_ml.wrappers import Incremental

    wrap_array = partial(da.from_array, chunks=-1, name=False)  # One chunk, with no hash of the data.
    reader, row_count = _BatchReader.fit(training_set), len(training_set)
    batch_count = min(1 + row_count * training_set.source.count_all_features() // _MAX_BATCH_VALUES, row_count)
    batches = np.array_split(np.random.default_rng(0).permutation(row_count), batch_count)
    targets = training_set.compute_adjusted_targets().astype(np.float32)
    regressor = SGDRegressor(learning_rate="constant", eta0=0.1, average=True, fit_intercept=False, random_state=0)
    estimators = [Incremental(regressor) for _ in targets.T]
    with dask.config.set(scheduler="synchronous"):  # The outer folds are what runs in parallel.
        for _ in range(np.clip(_TARGET_UPDATE_COUNT // row_count, _MIN_EPOCHS, _MAX_EPOCHS)):
            for batch in batches:  # One call for each batch, because Dask could read ahead if it had them all.
                features = reader.read_batch(batch)
                # A row with a very large norm would destabilize the descent, so it is scaled down.
                row_scales = 1 / np.linalg.norm(features, axis=1).clip(1)
                features *= row_scales[:, None]
                for estimator, target in zip(estimators, targets[batch].T * row_scales, strict=True):
                    estimator.partial_fit(wrap_array(features), wrap_array(target))
    return FitResult(reader.make_scorer(np.column_stack([estimator.coef_ for estimator in estimators])))
