"""Models with radial basis function (RBF) kernels. A saved model contains the features of its training rows."""

from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np

from megamorph._utils.serialization import serializable
from megamorph.learn.data.sources import ArraySource, FeatureSource
from megamorph.learn.data.training_set import TrainingSet
from megamorph.learn.models.base import FitResult, Learner, Scores
from megamorph.learn.models.linear import DualProjection, ProjectionScorer, compute_equal_variance_weights
from megamorph.learn.models.multiple_kernel import fit_linear_process
from megamorph.learn.models.sklearn_models import SVM


class _RbfSource(FeatureSource):
    """A source that has only kernels: those of the parent's sets `linear_names`, and an RBF kernel for each bandwidth.

    `set_weights` defines the distance between rows.
    """

    def __init__(
        self, parent: FeatureSource, set_weights: dict[str, float], bandwidths: list[float], linear_names: list[str]
    ) -> None:
        self.parent = parent
        self.set_weights = set_weights
        self.bandwidths = {f"rbf {bandwidth:g}": bandwidth for bandwidth in bandwidths}
        self.names = [*linear_names, *self.bandwidths]

    @override
    def __len__(self) -> int:
        return len(self.parent)

    @override
    def count_features(self, name: str) -> int:
        """Return the kernel's maximum rank, so that learners use the kernel and never call `read`."""
        return len(self)

    @override
    def read(self, name: str, row_indices: np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        raise TypeError(f"The set {name!r} of an RBF source has a kernel, but no features to read.")

    @override
    def compute_set_kernel(self, name: str, row_indices: np.ndarray, other_indices: np.ndarray) -> np.ndarray:
        if name not in self.bandwidths:
            return self.parent.compute_set_kernel(name, row_indices, other_indices)
        all_indices = np.union1d(row_indices, other_indices)
        kernel = self.parent.compute_kernel(self.set_weights, all_indices)
        rows, columns = np.searchsorted(all_indices, row_indices), np.searchsorted(all_indices, other_indices)
        squared_norms = kernel.diagonal()
        squared_distances = squared_norms[rows, None] + squared_norms[columns] - 2 * kernel[np.ix_(rows, columns)]
        rbf_kernel: np.ndarray = np.exp(squared_distances.clip(0) / (-2 * self.bandwidths[name] ** 2))
        return rbf_kernel


@serializable(
    "radial",
    set_weights="metric",
    bandwidths="widths",
    linear_names="linear",
    scorer="scorer",
    training_features="kept",
)
@dataclass(frozen=True)
class RbfScorer:
    """A dual scorer on RBF kernels. Until `training_features` is set, it reads the training rows from the source."""

    set_weights: dict[str, float]
    bandwidths: list[float]
    linear_names: list[str]
    scorer: ProjectionScorer
    training_features: dict[str, np.ndarray] | None = None

    def compute_scores(self, source: FeatureSource, row_indices: np.ndarray, covariates: np.ndarray) -> Scores:
        if self.training_features is None:
            return self.scorer.compute_scores(self._make_rbf_source(source), row_indices, covariates)
        arrays = {
            name: np.vstack([features, source.read(name, row_indices)])
            for name, features in self.training_features.items()
        }
        rbf_source, projection = self._make_rbf_source(ArraySource(arrays)), self._projection
        training_indices, new_indices = np.split(np.arange(len(rbf_source)), [len(projection.training_indices)])
        # The linear kernels of this source have a different origin from those of the training source.
        kernel_means = rbf_source.compute_kernel(projection.set_weights, training_indices).mean(axis=0)
        projection = replace(projection, training_indices=training_indices, kernel_means=kernel_means)
        return replace(self.scorer, projection=projection).compute_scores(rbf_source, new_indices, covariates)

    def to_serializable(self, source: FeatureSource) -> Self:
        training_indices = self._projection.training_indices
        return replace(self, training_features={name: source.read(name, training_indices) for name in self.set_weights})

    @property
    def _projection(self) -> DualProjection:
        assert isinstance(self.scorer.projection, DualProjection)
        return self.scorer.projection

    def _make_rbf_source(self, source: FeatureSource) -> _RbfSource:
        return _RbfSource(source, self.set_weights, self.bandwidths, self.linear_names)


def fit_rbf_process(training_set: TrainingSet) -> FitResult:
    """Fit a Gaussian process whose evidence weights the linear kernels against several RBF kernels."""
    return _fit_on_rbf_kernels(training_set, fit_linear_process, [0.5, 1.0, 2.0, 4.0], training_set.source.names)


def fit_rbf_svm(training_set: TrainingSet) -> FitResult:
    return _fit_on_rbf_kernels(training_set, SVM.fit, [1.0], [])


def _fit_on_rbf_kernels(
    training_set: TrainingSet, learner: Learner, bandwidths: list[float], linear_names: list[str]
) -> FitResult:
    """Fit a kernel learner. `bandwidths` are in units of the root mean square distance from the training mean."""
    set_weights = compute_equal_variance_weights(training_set.source, training_set.row_indices)
    rbf_source = _RbfSource(training_set.source, set_weights, bandwidths, linear_names)
    result = learner(replace(training_set, source=rbf_source))
    assert isinstance(result.scorer, ProjectionScorer)
    return replace(result, scorer=RbfScorer(set_weights, bandwidths, linear_names, result.scorer))
