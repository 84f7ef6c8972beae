"""The base class and the multiclass helpers of the estimators that take a precomputed kernel."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data


class KernelEstimator(BaseEstimator):  # type: ignore[misc]
    """An estimator whose `X` is a kernel between some rows and the training rows, or several along a third axis."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = True
        return tags

    def _validate_training_data(self, X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the kernels, with shape (n_samples, n_samples, n_kernels), and the targets."""
        kernels, targets = validate_data(self, X, y, allow_nd=True, dtype=np.float64, ensure_min_samples=2)
        if kernels.shape[0] != kernels.shape[1]:
            raise ValueError(f"X must be a square kernel matrix, but has shape {kernels.shape}.")
        return np.atleast_3d(kernels), targets

    def _validate_test_kernels(self, X: ArrayLike) -> np.ndarray:
        """Return the kernels with shape (n_test_samples, n_samples, n_kernels)."""
        check_is_fitted(self)
        kernels: np.ndarray = validate_data(self, X, allow_nd=True, dtype=np.float64, reset=False)
        return np.atleast_3d(kernels)


def binarize_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the classes, and a 0/1 column for each one-vs-rest problem; two classes make a single problem."""
    check_classification_targets(labels)
    classes = np.unique(labels)
    if len(classes) < 2:
        raise ValueError(f"y must have at least two classes, but has only one class: {classes.tolist()}.")
    return classes, (labels[:, None] == (classes[1:] if len(classes) == 2 else classes)).astype(float)


def combine_binary_probabilities(binary_probabilities: np.ndarray) -> np.ndarray:
    """Return one probability for each class, from the probabilities of the problems that `binarize_labels` defines."""
    if binary_probabilities.shape[1] == 1:
        return np.hstack([1 - binary_probabilities, binary_probabilities])
    probabilities: np.ndarray = np.maximum(binary_probabilities, np.finfo(float).tiny)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    return probabilities
