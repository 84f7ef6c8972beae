"""Gaussian process regression and classification with multiple kernels, whose weights maximize the evidence."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr
from sklearn.base import ClassifierMixin, RegressorMixin

from megamorph.learn.estimators.base import KernelEstimator, binarize_labels, combine_binary_probabilities
from megamorph.learn.estimators.expectation_propagation import (
    LikelihoodApproximation,
    MultinomialProbitApproximation,
    ProbitApproximation,
    compute_multinomial_probabilities,
)
from megamorph.learn.estimators.marginal_likelihood import DirichletPrior, maximize_evidence
from megamorph.learn.estimators.posterior import KernelStack, Posterior
from megamorph.learn.model_selection.splitters import compute_participant_weights

# Bounds on each term's prior variance, relative to the target's variance. The lower bound of a kernel prevents tied
# scores, and the upper bound stops the weights from diverging when classes are separable.
_MIN_KERNEL_VARIANCE = 1e-6
_MIN_NOISE_VARIANCE = 1e-4
_MAX_VARIANCE = 1e3


class BaseGaussianProcess(KernelEstimator):
    """A Gaussian process with prior covariance sum_k t_k K_k + t_c (1 + Z Z'), for kernels K and covariates Z.

    `fit` also accepts a `KernelStack` as `X`. Its `groups` gives each row's participant, whose rows then count as one
    observation. The weight t_c stays large, so that no kernel gains evidence by imitating a covariate.

    Parameters
    ----------
    weights : array-like, optional
        Fixed values of (t_1, ..., t_k, t_c), followed in regression by the noise variance. By default they maximize
        the evidence.
    tol : float
        The tolerance of the log evidence, in nats.
    prior_strength : float
        Shrinks the kernels' fractions of the variance towards equality, by a Dirichlet prior with concentration
        `1 + prior_strength`.

    Attributes
    ----------
    weights_ : ndarray
        The fitted or fixed weights.
    log_evidence_ : float
        The log marginal likelihood at `weights_`.
    dual_coef_, covariate_coef_, intercept_ : ndarray
        The coefficients of the latent mean, with one column for each latent function.
    held_out_scores_, held_out_variance_ : ndarray
        The kernels' contribution to the latent mean, and the latent variance, at each training row when its participant
        is left out and `weights_` is unchanged.
    """

    def __init__(self, weights: ArrayLike | None = None, *, tol: float = 1e-3, prior_strength: float = 0.0) -> None:
        self.weights = weights
        self.tol = tol
        self.prior_strength = prior_strength

    def compute_score_statistic(self, features: np.ndarray) -> float:
        """Return the evidence's gradient for a further linear kernel of `features`, over its SD under the null."""
        gradient = variance = 0.0
        for posterior in self._posteriors:
            dual, information = posterior.dual_coefficients, features.T @ posterior.apply_precision(features)
            dispersion = posterior.targets @ dual / len(dual)  # about 1 if the weights maximize the evidence
            gradient += np.square(dual @ features).sum() - dispersion * np.trace(information)
            variance += 2 * dispersion**2 * np.square(information).sum()
        return float(gradient / np.sqrt(variance + 1e-300))

    def _prepare_training_data(
        self, X: ArrayLike | KernelStack, y: ArrayLike, covariates: ArrayLike | None
    ) -> tuple[KernelStack, np.ndarray]:
        """Return the kernels, with that of the covariates appended, and the targets."""
        if not isinstance(X, KernelStack):
            kernels, y = self._validate_training_data(X, y)
            X = KernelStack(np.ascontiguousarray(np.moveaxis(kernels, 2, 0)))
        targets = np.asarray(y)
        self._design_matrix = _add_intercept(covariates, len(targets))
        return KernelStack(X.kernels, [*X.factors, self._design_matrix]), targets

    def _fit_posteriors(
        self,
        stack: KernelStack,
        compute_posteriors: Callable[[np.ndarray], Sequence[Posterior]],
        groups: np.ndarray,
        *,
        target_variance: float = 1.0,
        relative_noise: np.ndarray | None = None,
    ) -> None:
        """Set the fitted attributes. `relative_noise` is None if the model has no noise parameter."""
        if self.weights is None:
            self.weights_, self._posteriors = self._optimize_weights(
                stack, compute_posteriors, target_variance, relative_noise
            )
        else:
            self.weights_ = np.array(self.weights, dtype=float)
            self._posteriors = compute_posteriors(self.weights_)
        covariate_weight = self.weights_[len(stack) - 1]
        self.log_evidence_ = sum(posterior.log_evidence for posterior in self._posteriors)
        self.dual_coef_ = np.column_stack([posterior.dual_coefficients for posterior in self._posteriors])
        coefficients = covariate_weight * self._design_matrix.T @ self.dual_coef_
        self.intercept_, self.covariate_coef_ = coefficients[0], coefficients[1:]
        held_out_moments = [
            posterior.predict_leave_group_out(groups, self._design_matrix, covariate_weight)
            for posterior in self._posteriors
        ]
        self.held_out_scores_, self.held_out_variance_ = np.transpose(held_out_moments, (1, 2, 0))

    def _optimize_weights(
        self,
        stack: KernelStack,
        compute_posteriors: Callable[[np.ndarray], Sequence[Posterior]],
        target_variance: float,
        relative_noise: np.ndarray | None,
    ) -> tuple[np.ndarray, Sequence[Posterior]]:
        # Each list below has entries for the kernels, the covariates and the noise. A classifier drops the last.
        kernel_count, weight_count = len(stack) - 1, len(stack) + (relative_noise is not None)
        kernel_variances = stack.diagonals[:kernel_count].mean(axis=1)
        units = target_variance / np.append(np.where(kernel_variances > 0, kernel_variances, 1), [1, 1])[:weight_count]
        initial_weights = units * ([0.5 / kernel_count] * kernel_count + [1, 0.5])[:weight_count]
        lower_bounds = units * ([_MIN_KERNEL_VARIANCE] * kernel_count + [1, _MIN_NOISE_VARIANCE])[:weight_count]
        return maximize_evidence(
            compute_posteriors,
            partial(stack.compute_evidence_derivatives, relative_noise=relative_noise),
            initial_weights,
            bounds=(lower_bounds, units * _MAX_VARIANCE),
            tolerance=self.tol,
            prior=DirichletPrior(np.append(kernel_variances, [0, 0])[:weight_count], self.prior_strength),
            search_scale=relative_noise is None,
        )

    def _predict_latent(
        self, X: ArrayLike, covariates: ArrayLike | None, diagonal: ArrayLike | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the latent mean and variance. Without `diagonal`, the variance is the mean held-out variance."""
        kernels = self._validate_test_kernels(X)
        row_count, _, kernel_count = kernels.shape
        kernel_weights, covariate_weight = self.weights_[:kernel_count], self.weights_[kernel_count]
        design_matrix, cross_covariance = _add_intercept(covariates, row_count), kernels @ kernel_weights
        mean = cross_covariance @ self.dual_coef_ + design_matrix[:, 1:] @ self.covariate_coef_ + self.intercept_
        if diagonal is None:
            return mean, np.broadcast_to(self.held_out_variance_.mean(axis=0), mean.shape)
        prior_variance = np.reshape(diagonal, (row_count, -1)) @ kernel_weights
        prior_variance += covariate_weight * np.square(design_matrix).sum(axis=1)
        cross_covariance += covariate_weight * design_matrix @ self._design_matrix.T
        variances = [
            prior_variance - (cross_covariance.T * posterior.apply_precision(cross_covariance.T)).sum(axis=0)
            for posterior in self._posteriors
        ]
        return mean, np.column_stack(variances)


class GaussianProcessRegressor(RegressorMixin, BaseGaussianProcess):  # type: ignore[misc]
    """Exact inference with Gaussian noise. See `BaseGaussianProcess` for the prior, parameters and attributes."""

    def fit(
        self,
        X: ArrayLike | KernelStack,
        y: ArrayLike,
        covariates: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit the model. If `X` is a `KernelStack`, `y` may have several columns, which share the weights."""
        stack, targets = self._prepare_training_data(X, y, covariates)
        targets = targets.astype(float)
        centered_targets, groups = targets - targets.mean(axis=0), _resolve_groups(groups, len(targets))
        relative_noise = 1 / compute_participant_weights(groups)
        compute_posterior = stack.bind_noise(relative_noise)

        def compute_posteriors(weights: np.ndarray) -> list[Posterior]:
            first_column, *other_columns = np.atleast_2d(centered_targets.T)
            posterior = compute_posterior(weights[:-1], first_column, weights[-1])
            return [posterior, *map(posterior.with_targets, other_columns)]

        target_variance = centered_targets.var() or 1.0
        self._fit_posteriors(
            stack, compute_posteriors, groups, target_variance=target_variance, relative_noise=relative_noise
        )
        self.intercept_ = self.intercept_ + targets.mean(axis=0)
        return self

    def predict(
        self,
        X: ArrayLike,
        return_std: bool = False,
        covariates: ArrayLike | None = None,
        diagonal: ArrayLike | None = None,
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Return the predictive mean and, if `return_std`, the standard deviation including noise.

        The standard deviation is exact if `diagonal` gives each new row's kernel values with itself.
        """
        mean, variance = self._predict_latent(X, covariates, diagonal)
        return (mean[:, 0], np.sqrt(variance[:, 0] + self.weights_[-1])) if return_std else mean[:, 0]


class GaussianProcessClassifier(ClassifierMixin, BaseGaussianProcess):  # type: ignore[misc]
    """Probit classification by expectation propagation; multinomial probit for more than two classes.

    See `BaseGaussianProcess` for the prior, parameters and attributes.
    """

    def fit(
        self,
        X: ArrayLike | KernelStack,
        y: ArrayLike,
        covariates: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        probabilities: ArrayLike | None = None,
    ) -> Self:
        """Fit the model. With two classes, `probabilities` of the second class may replace the hard labels."""
        stack, labels = self._prepare_training_data(X, y, covariates)
        self.classes_, memberships = binarize_labels(labels)
        groups = _resolve_groups(groups, len(labels))
        sample_weights = compute_participant_weights(groups)
        # The weight search stalls unless the approximations follow each change of the kernel closely.
        tolerance = self.tol / 2 if self.weights is None else 5 * self.tol
        approximation: LikelihoodApproximation
        if len(self.classes_) > 2:
            approximation = MultinomialProbitApproximation(memberships.argmax(axis=1), sample_weights, tolerance)
        else:
            positive = np.reshape(memberships if probabilities is None else probabilities, len(labels))
            approximation = ProbitApproximation(sample_weights * positive, sample_weights * (1 - positive), tolerance)

        def compute_posteriors(weights: np.ndarray) -> list[Posterior]:
            return approximation.fit(partial(stack.compute_posterior, weights))

        self._fit_posteriors(stack, compute_posteriors, groups)
        return self

    def predict_proba(
        self, X: ArrayLike, covariates: ArrayLike | None = None, diagonal: ArrayLike | None = None
    ) -> np.ndarray:
        """Return class probabilities, averaged over the latent uncertainty.

        The average is exact if `diagonal` gives each new row's kernel values with itself.
        """
        mean, variance = self._predict_latent(X, covariates, diagonal)
        if len(self.classes_) > 2:
            return compute_multinomial_probabilities(mean, variance)
        return combine_binary_probabilities(ndtr(mean / np.sqrt(1 + variance)))

    def predict(self, X: ArrayLike, covariates: ArrayLike | None = None) -> np.ndarray:
        class_indices = self.predict_proba(X, covariates).argmax(axis=1)
        labels: np.ndarray = self.classes_[class_indices]
        return labels


def _add_intercept(covariates: ArrayLike | None, row_count: int) -> np.ndarray:
    return np.ones((row_count, 1)) if covariates is None else np.column_stack([np.ones(row_count), covariates])


def _resolve_groups(groups: ArrayLike | None, row_count: int) -> np.ndarray:
    return np.arange(row_count) if groups is None else np.asarray(groups)
