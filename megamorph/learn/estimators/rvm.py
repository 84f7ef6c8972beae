"""Relevance vector machines: sparse Bayesian weights on the columns of a kernel (Tipping 2001)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, log_expit
from sklearn.base import ClassifierMixin, RegressorMixin

from megamorph.learn.estimators.base import KernelEstimator, binarize_labels, combine_binary_probabilities

# From the basis, the weights' prior precisions and their previous mean, to their posterior mean and variance.
type _PosteriorSolver = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

_PRUNING_PRECISION = 1e6  # Above this prior precision, the weight of a standardized column is negligible.
_INTERCEPT_PRECISION = 1e-6
_MAX_NEWTON_STEPS = 25


class BaseRelevanceVectorMachine(KernelEstimator):
    """Automatic relevance determination on the standardized columns of a kernel. Several kernels are summed.

    Parameters
    ----------
    max_iter : int
        The maximum number of updates of the prior precisions.
    tol : float
        The change in every log precision below which the updates stop.

    Attributes
    ----------
    dual_coef_ : ndarray of shape (n_samples, n_outputs)
        Nonzero only for the relevance vectors.
    intercept_ : ndarray of shape (n_outputs,)
    n_iter_ : int
    """

    def __init__(self, *, max_iter: int = 500, tol: float = 1e-3) -> None:
        self.max_iter = max_iter
        self.tol = tol

    def _fit_outputs(self, kernel: np.ndarray, solvers: Sequence[_PosteriorSolver]) -> None:
        column_means, column_stds = kernel.mean(axis=0), kernel.std(axis=0)
        column_stds[column_stds == 0] = 1
        basis = np.column_stack([np.ones(len(kernel)), (kernel - column_means) / column_stds])
        weights = np.column_stack([self._fit_sparse_weights(basis, solver) for solver in solvers])
        self.dual_coef_ = weights[1:] / column_stds[:, None]
        self.intercept_ = weights[0] - column_means @ self.dual_coef_

    def _fit_sparse_weights(self, basis: np.ndarray, solve_posterior: _PosteriorSolver) -> np.ndarray:
        """Apply MacKay's updates to each column's prior precision, and prune the columns whose precision diverges."""
        active_indices = np.arange(basis.shape[1])
        precisions = np.append(_INTERCEPT_PRECISION, np.full(len(active_indices) - 1, float(len(active_indices))))
        mean = np.zeros(len(active_indices))
        for iteration in range(self.max_iter):
            self.n_iter_ = iteration + 1
            mean, variance = solve_posterior(basis[:, active_indices], precisions, mean)
            new_precisions = np.maximum(1 - precisions * variance, 1e-12) / np.maximum(mean**2, 1e-30)
            new_precisions[0] = _INTERCEPT_PRECISION
            has_converged = np.abs(np.log(new_precisions / precisions)).max() < self.tol
            is_active = new_precisions < _PRUNING_PRECISION
            active_indices, precisions, mean = active_indices[is_active], new_precisions[is_active], mean[is_active]
            if has_converged:
                break
        weights = np.zeros(basis.shape[1])
        weights[active_indices] = mean
        return weights

    def _compute_outputs(self, X: ArrayLike) -> np.ndarray:
        outputs: np.ndarray = self._validate_test_kernels(X).sum(axis=2) @ self.dual_coef_ + self.intercept_
        return outputs


class RelevanceVectorRegressor(RegressorMixin, BaseRelevanceVectorMachine):  # type: ignore[misc]
    """A relevance vector machine with Gaussian noise, whose variance is estimated with the precisions."""

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        kernels, targets = self._validate_training_data(X, y)
        targets = targets.astype(float)
        target_mean, target_std = targets.mean(), targets.std() or 1.0
        z_scores, noise_variance = (targets - target_mean) / target_std, 0.5

        def solve_posterior(basis: np.ndarray, precisions: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            nonlocal noise_variance
            covariance = np.linalg.inv(basis.T @ basis / noise_variance + np.diag(precisions))
            mean = covariance @ (z_scores @ basis) / noise_variance
            degrees_of_freedom = len(z_scores) - (1 - precisions * np.diag(covariance)).sum()
            noise_variance = max(np.square(z_scores - basis @ mean).sum() / max(degrees_of_freedom, 1e-6), 1e-4)
            return mean, np.diag(covariance)

        self._fit_outputs(kernels.sum(axis=2), [solve_posterior])
        self.dual_coef_, self.intercept_ = self.dual_coef_ * target_std, self.intercept_ * target_std + target_mean
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        return self._compute_outputs(X)[:, 0]


class RelevanceVectorClassifier(ClassifierMixin, BaseRelevanceVectorMachine):  # type: ignore[misc]
    """A logistic relevance vector machine under the Laplace approximation; one-vs-rest for more than two classes."""

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        kernels, labels = self._validate_training_data(X, y)
        self.classes_, memberships = binarize_labels(labels)
        solvers = [partial(_solve_logistic_posterior, membership) for membership in memberships.T]
        self._fit_outputs(kernels.sum(axis=2), solvers)
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        return combine_binary_probabilities(expit(self._compute_outputs(X)))

    def predict(self, X: ArrayLike) -> np.ndarray:
        class_indices = self.predict_proba(X).argmax(axis=1)
        labels: np.ndarray = self.classes_[class_indices]
        return labels


def _solve_logistic_posterior(
    labels: np.ndarray, basis: np.ndarray, precisions: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior mode and its Laplace variances for 0/1 `labels`, by damped Newton steps from `weights`."""

    def compute_log_posterior(trial: np.ndarray) -> float:
        return float(log_expit((2 * labels - 1) * (basis @ trial)).sum() - precisions @ trial**2 / 2)

    for _ in range(_MAX_NEWTON_STEPS):
        probabilities = expit(basis @ weights)
        covariance = np.linalg.inv((basis.T * (probabilities * (1 - probabilities))) @ basis + np.diag(precisions))
        gradient = (labels - probabilities) @ basis - precisions * weights
        step, log_posterior = covariance @ gradient, compute_log_posterior(weights)
        while gradient @ step > 1e-6 and compute_log_posterior(weights + step) < log_posterior:
            step /= 2
        weights = weights + step
        if gradient @ step < 1e-2:
            break
    return weights, np.diag(covariance)
