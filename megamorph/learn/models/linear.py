"""Linear projections from feature sets to a few outputs, and the scorer that is built on them.

Inside a fold, a projection is usually dual: it weights the kernel with the training rows. Before a model is saved, one
pass over the features converts it to primal weights, which contain no training row.
"""

from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import numpy as np

from megamorph._utils.linalg import make_block_slices
from megamorph._utils.serialization import serializable
from megamorph.learn.data.sources import ORIGIN_ROW_COUNT, FeatureSource
from megamorph.learn.model_selection.splitters import subsample_rows
from megamorph.learn.models.base import Scores
from megamorph.learn.models.nystroem import RbfTerm

_MAX_ROWS_FOR_VARIANCE = 500
_ROW_BLOCK_SIZE = 256


@serializable("primal", feature_means="centres", set_weights="weights", coefficients="matrices")
@dataclass(frozen=True)
class PrimalProjection:
    """For each feature set: its training mean, its weight in the kernel, and coefficients (features, outputs)."""

    feature_means: dict[str, np.ndarray]
    set_weights: dict[str, float]
    coefficients: dict[str, np.ndarray]

    def transform(self, source: FeatureSource, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs, and each row's weighted squared distance from the training mean."""
        output_count = next(iter(self.coefficients.values())).shape[1]
        outputs, squared_distances = np.zeros((len(row_indices), output_count)), np.zeros(len(row_indices))
        for name, coefficients in self.coefficients.items():
            for block in source.get_column_blocks(name):
                centered = source.read(name, row_indices, block) - self.feature_means[name][block].astype(float)
                outputs += centered @ coefficients[block]
                squared_distances += self.set_weights[name] * np.einsum("ij,ij->i", centered, centered)
        return outputs, squared_distances

    def to_primal(self, source: FeatureSource) -> Self:
        return self


@serializable("dual", training_indices="rows", set_weights="weights", kernel_means="means", coefficients="coefficients")
@dataclass(frozen=True)
class DualProjection:
    """Coefficients of shape (training rows, outputs) for the weighted kernel. Each column sums to zero.

    `kernel_means` are the column means of the uncentered training kernel.
    """

    training_indices: np.ndarray
    set_weights: dict[str, float]
    kernel_means: np.ndarray
    coefficients: np.ndarray

    def transform(self, source: FeatureSource, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs, and each row's weighted squared distance from the training mean."""
        training_count = len(self.training_indices)
        other_indices = np.concatenate([self.training_indices, row_indices])
        kernel = source.compute_kernel(self.set_weights, row_indices, other_indices)
        cross_kernel, squared_norms = kernel[:, :training_count], kernel[:, training_count:].diagonal()
        outputs = cross_kernel @ self.coefficients - self.kernel_means @ self.coefficients
        return outputs, squared_norms - 2 * cross_kernel.mean(axis=1) + self.kernel_means.mean()

    def to_primal(self, source: FeatureSource) -> PrimalProjection:
        """Convert to weights on the features, in one pass over the training rows of `source`."""
        feature_means, coefficients = {}, {}
        for name, set_weight in self.set_weights.items():
            feature_count = source.count_features(name)
            feature_means[name] = np.empty(feature_count, np.float32)
            coefficients[name] = np.empty((feature_count, self.coefficients.shape[1]), np.float32)
            for block in source.get_column_blocks(name):
                feature_means[name][block], weighted_sums = self._sum_training_rows(source, name, block)
                coefficients[name][block] = set_weight * weighted_sums
        return PrimalProjection(feature_means, self.set_weights, coefficients)

    def _sum_training_rows(self, source: FeatureSource, name: str, columns: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the training mean, and the sums of the centered rows weighted by `coefficients`."""
        training_count = len(self.training_indices)
        origin = source.read(name, self.training_indices[:ORIGIN_ROW_COUNT], columns).mean(axis=0)
        row_weights = np.c_[np.full(training_count, 1 / training_count), self.coefficients]
        sums = np.zeros((len(origin), row_weights.shape[1]))
        for row_block in make_block_slices(training_count, _ROW_BLOCK_SIZE):
            shifted = source.read(name, self.training_indices[row_block], columns) - origin
            sums += shifted.T @ row_weights[row_block].astype(shifted.dtype)
        return origin + sums[:, 0], sums[:, 1:] - np.outer(sums[:, 0], self.coefficients.sum(axis=0))


class NonlinearModel(Protocol):
    """A fitted nonlinear function from the outputs of a projection to scores."""

    def predict(self, inputs: np.ndarray) -> np.ndarray: ...


@serializable(
    "projected",
    projection="projection",
    covariate_coefficients="covariate_effects",
    nonlinear_model="head",
    variance_coefficients="spread",
    rbf_terms="rbf_terms",
)
@dataclass(frozen=True)
class ProjectionScorer:
    """A projection minus the covariates' contribution to it, optionally followed by a nonlinear model.

    `variance_coefficients` are the intercept and slope of the relative error variance, as a function of the squared
    distance from the training mean. `rbf_terms` adds a function of some feature sets to the projection.
    """

    projection: PrimalProjection | DualProjection
    covariate_coefficients: np.ndarray
    nonlinear_model: NonlinearModel | None = None
    variance_coefficients: tuple[float, float] = (1.0, 0.0)
    rbf_terms: dict[str, RbfTerm] = field(default_factory=dict)

    def compute_scores(self, source: FeatureSource, row_indices: np.ndarray, covariates: np.ndarray) -> Scores:
        outputs, squared_distances = self.projection.transform(source, row_indices)
        for name, term in self.rbf_terms.items():
            outputs += term.predict(source.read(name, row_indices))
        outputs -= covariates @ self.covariate_coefficients
        if self.nonlinear_model:
            outputs = self.nonlinear_model.predict(outputs)
        intercept, slope = self.variance_coefficients
        return Scores(outputs, np.sqrt(intercept + slope * squared_distances))

    def to_serializable(self, source: FeatureSource) -> Self:
        return replace(self, projection=self.projection.to_primal(source))


def compute_unit_variance_weight(kernel: np.ndarray) -> float:
    """Return the weight that makes the rows' mean squared distance from their mean one; 0 if they are identical."""
    variance = kernel.diagonal().mean() - kernel.mean()
    return float(1 / variance) if variance > 1e-9 * kernel.diagonal().mean() else 0.0


def compute_equal_variance_weights(source: FeatureSource, row_indices: np.ndarray) -> dict[str, float]:
    """Return kernel weights that give every feature set an equal fraction of a total variance of one."""
    sample_indices = subsample_rows(row_indices, _MAX_ROWS_FOR_VARIANCE)
    return {
        name: compute_unit_variance_weight(source.compute_kernel({name: 1.0}, sample_indices)) / len(source.names)
        for name in source.names
    }
