"""Fitted nonlinear estimators as plain arrays, so that a model file does not depend on scikit-learn's internals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_softmax
from sklearn.tree import BaseDecisionTree

from megamorph._utils.serialization import serializable

# Without this floor, one extreme input would give odds that calibration cannot correct.
_MIN_LOG_PROBABILITY = -30


def collapse_binary_scores(class_scores: np.ndarray) -> np.ndarray:
    """Replace the scores of two classes by one column, their difference. Return any other scores unchanged."""
    return class_scores[:, 1:] - class_scores[:, :1] if class_scores.shape[1] == 2 else class_scores


@serializable(
    "trees",
    root_indices="roots",
    child_indices="children",
    feature_indices="features",
    thresholds="thresholds",
    node_values="values",
)
@dataclass(frozen=True)
class TreeEnsemble:
    """A sum of decision trees, whose nodes are concatenated. Both children of a leaf are the leaf itself."""

    root_indices: np.ndarray
    child_indices: np.ndarray
    feature_indices: np.ndarray
    thresholds: np.ndarray
    node_values: np.ndarray

    @classmethod
    def from_estimators(cls, estimators: Sequence[BaseDecisionTree], node_values: Sequence[np.ndarray]) -> Self:
        """Convert fitted trees. `node_values` gives, for each tree, what each node adds to the scores."""
        trees = [estimator.tree_ for estimator in estimators]
        root_indices = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        child_indices = []
        for root_index, tree in zip(root_indices, trees, strict=True):
            children = np.column_stack([tree.children_left, tree.children_right])
            child_indices.append(root_index + np.where(children < 0, np.arange(len(children))[:, None], children))
        feature_indices = np.concatenate([tree.feature for tree in trees]).clip(0)
        thresholds = np.concatenate([tree.threshold for tree in trees])
        return cls(root_indices, np.vstack(child_indices), feature_indices, thresholds, np.vstack(node_values))

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        inputs = inputs.astype(np.float32)  # scikit-learn compares thresholds with float32 inputs.
        row_indices = np.arange(len(inputs))[:, None]
        nodes = np.tile(self.root_indices, (len(inputs), 1))
        while True:
            is_right = inputs[row_indices, self.feature_indices[nodes]] > self.thresholds[nodes]
            next_nodes = self.child_indices[nodes, is_right.astype(np.intp)]
            if np.array_equal(next_nodes, nodes):
                scores: np.ndarray = self.node_values[nodes].sum(axis=1)
                return scores
            nodes = next_nodes


@serializable("naive-bayes", means="means", variances="variances")
@dataclass(frozen=True)
class NaiveBayes:
    """Gaussian naive Bayes with equal class priors. Both arrays have shape (classes, inputs)."""

    means: np.ndarray
    variances: np.ndarray

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        deviances = np.square(inputs[:, None] - self.means) / self.variances + np.log(self.variances)
        return collapse_binary_scores(log_softmax(-0.5 * deviances.sum(axis=2), axis=1).clip(_MIN_LOG_PROBABILITY))


@serializable("neighbours", squared_norms="squared_lengths", targets="targets", n_neighbors="count")
@dataclass(frozen=True)
class NearestNeighbors:
    """The mean target of the nearest training rows. The inputs are dot products with all training rows."""

    squared_norms: np.ndarray
    targets: np.ndarray
    n_neighbors: int

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        distances = self.squared_norms - 2 * inputs  # Squared, and up to a constant in each row.
        neighbor_indices = np.argpartition(distances, self.n_neighbors - 1, axis=1)[:, : self.n_neighbors]
        scores: np.ndarray = self.targets[neighbor_indices].mean(axis=1)
        return scores
