"""Expectation propagation (EP) for the probit and multinomial probit likelihoods.

A "site" here is EP's Gaussian approximation of one row's likelihood, not a scanning site.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import override

import numpy as np
from scipy.special import log_ndtr, logsumexp, roots_hermitenorm, softmax

from megamorph.learn.estimators.posterior import Posterior

_MAX_ITERATIONS = 200
_MIN_PRECISION = 1e-7
_QUADRATURE_ITERATIONS = 4
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = roots_hermitenorm(48)


class LikelihoodApproximation(ABC):
    """A Gaussian site for each latent function and row. The arrays have the shape (n_functions, n_rows).

    The site parameters persist between calls, so a slightly changed kernel needs few iterations.
    """

    def __init__(self, precision: np.ndarray, precision_mean: np.ndarray, tolerance: float) -> None:
        self.precision = precision
        self.precision_mean = precision_mean
        self.tolerance = tolerance

    def fit(self, compute_posterior: Callable[[np.ndarray, np.ndarray], Posterior]) -> list[Posterior]:
        """Update all sites in parallel until the moments match, and return each latent function's posterior.

        `compute_posterior` conditions the prior on Gaussian targets and their noise variances. The posteriors'
        `log_evidence` values add up to that of the model.
        """
        step_size, previous_mismatch = 0.9, np.inf
        for _ in range(_MAX_ITERATIONS):
            targets, noise_variances = self.precision_mean / self.precision, 1 / self.precision
            posteriors = list(map(compute_posterior, targets, noise_variances, strict=True))
            cavity_mean, cavity_variance = np.stack([each.predict_leave_one_out() for each in posteriors], axis=1)
            log_normalizer, mean, variance = self._compute_tilted_moments(cavity_mean, cavity_variance)
            marginal_precision = 1 / cavity_variance + self.precision
            marginal_mean = (cavity_mean / cavity_variance + self.precision_mean) / marginal_precision
            errors = np.square(mean - marginal_mean) / variance + np.square(variance * marginal_precision - 1) / 2
            mismatch = np.sqrt(errors.mean())
            if mismatch < self.tolerance:
                break
            if mismatch > 0.9 * previous_mismatch:
                step_size = max(step_size * 0.7, 0.1)
            previous_mismatch = mismatch
            precision = np.maximum(1 / variance - 1 / cavity_variance, _MIN_PRECISION)
            precision_mean = mean * precision + (mean - cavity_mean) / cavity_variance
            self.precision += step_size * (precision - self.precision)
            self.precision_mean += step_size * (precision_mean - self.precision_mean)
        site_log_normalizer = _compute_normal_logpdf(targets, cavity_mean, cavity_variance + noise_variances)
        correction = float(log_normalizer.sum() - site_log_normalizer.sum())
        return [replace(posteriors[0], log_evidence=posteriors[0].log_evidence + correction), *posteriors[1:]]

    @abstractmethod
    def _compute_tilted_moments(self, mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the log normalizer, mean and variance of each row's cavity distribution times its likelihood."""


class ProbitApproximation(LikelihoodApproximation):
    """The likelihoods Phi(f)^positive_powers * Phi(-f)^negative_powers of one latent function.

    A hard label has the powers 1 and 0. A label given as a probability, or one of a participant's several scans, has
    fractional powers.
    """

    def __init__(self, positive_powers: np.ndarray, negative_powers: np.ndarray, tolerance: float) -> None:
        self.positive_powers = positive_powers[None]
        self.negative_powers = negative_powers[None]
        total, difference = self.positive_powers + self.negative_powers, self.positive_powers - self.negative_powers
        super().__init__(0.4 * total, 0.6 * difference, tolerance)

    @override
    def _compute_tilted_moments(self, mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, ...]:
        sign, std = np.where(self.positive_powers >= self.negative_powers, 1, -1), np.sqrt(1 + variance)
        z_scores = sign * mean / std
        inverse_mills_ratio = np.exp(_compute_normal_logpdf(z_scores, 0, 1) - log_ndtr(z_scores))
        shrinkage = variance * inverse_mills_ratio * (z_scores + inverse_mills_ratio) / (1 + variance)
        moments = np.array(
            [log_ndtr(z_scores), mean + sign * variance * inverse_mills_ratio / std, variance * (1 - shrinkage)]
        )
        # Fractional powers have no closed form.
        is_fractional = np.maximum(self.positive_powers, self.negative_powers) < 1
        if is_fractional.any():
            moments[:, is_fractional] = _integrate_tilted_moments(
                self.positive_powers[is_fractional],
                self.negative_powers[is_fractional],
                mean[is_fractional],
                variance[is_fractional],
            )
        return tuple(moments)


class MultinomialProbitApproximation(LikelihoodApproximation):
    """The probability that a row's class has the largest latent value, after unit normal noise is added to each.

    The likelihood is joint, and the approximate posterior factorizes over the classes. A row's sites are raised to the
    power of its entry in `sample_weights`.
    """

    def __init__(self, class_indices: np.ndarray, sample_weights: np.ndarray, tolerance: float) -> None:
        self.class_indices = class_indices
        self.sample_weights = sample_weights
        one_hot = np.eye(class_indices.max() + 1)[:, class_indices]
        super().__init__(
            sample_weights * (0.2 + 0.2 * one_hot), sample_weights * (one_hot - 1 / len(one_hot)), tolerance
        )

    @override
    def _compute_tilted_moments(self, mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, ...]:
        std = np.sqrt(1 + variance)
        limits, log_cdfs, log_terms = _evaluate_multinomial_integrand(mean, std, self.class_indices)
        log_normalizer = logsumexp(log_terms, axis=0)
        # The moments of the standardized noisy values: truncated at `limits`, or equal to them for the row's class.
        is_label = np.arange(len(mean))[:, None] == self.class_indices
        inverse_mills_ratios = np.exp(_compute_normal_logpdf(limits, 0, 1) - log_cdfs)
        node_probabilities = np.exp(log_terms - log_normalizer)[:, None]
        first = (node_probabilities * np.where(is_label, limits, -inverse_mills_ratios)).sum(axis=0)
        second = (node_probabilities * np.where(is_label, limits**2, 1 - limits * inverse_mills_ratios)).sum(axis=0)
        # The derivatives of the log normalizer give the site of an unweighted row, about the cavity mean.
        slope, curvature = first / std, (1 - second + first**2).clip(0, 1) / std**2
        precision, shift = curvature / (1 - variance * curvature), slope / (1 - variance * curvature)

        def multiply_by_site(power: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            new_variance = variance / (1 + power * precision * variance)
            log_integral = (np.square(power * shift) * new_variance + np.log(new_variance / variance)).sum(axis=0) / 2
            return log_integral, mean + power * shift * new_variance, new_variance

        log_integral, *moments = multiply_by_site(self.sample_weights)
        return self.sample_weights * (log_normalizer - multiply_by_site(1)[0]) + log_integral, *moments


def compute_multinomial_probabilities(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return the multinomial probit probabilities of independent normal latents, all with shape (n_rows, n_classes)."""
    log_terms = [
        _evaluate_multinomial_integrand(mean.T, np.sqrt(1 + variance.T), np.full(len(mean), index))[2]
        for index in range(mean.shape[1])
    ]
    probabilities: np.ndarray = softmax(logsumexp(log_terms, axis=1).T, axis=1)
    return probabilities


def _evaluate_multinomial_integrand(
    mean: np.ndarray, std: np.ndarray, class_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Evaluate the probability that each row's class is the largest, at quadrature nodes for that class's value.

    Return the nodes in each class's standard deviations and their log CDFs, with shape (n_nodes, n_classes, n_rows),
    and the log terms of the integral, with shape (n_nodes, n_rows).
    """
    row_indices = np.arange(len(class_indices))
    nodes = mean[class_indices, row_indices] + std[class_indices, row_indices] * _QUADRATURE_NODES[:, None]
    limits = (nodes[:, None] - mean) / std
    log_cdfs = log_ndtr(limits)
    log_weights = np.log(_QUADRATURE_WEIGHTS / _QUADRATURE_WEIGHTS.sum())[:, None]
    return limits, log_cdfs, log_weights + log_cdfs.sum(axis=1) - log_cdfs[:, class_indices, row_indices]


def _integrate_tilted_moments(
    positive_powers: np.ndarray, negative_powers: np.ndarray, cavity_mean: np.ndarray, cavity_variance: np.ndarray
) -> np.ndarray:
    """Compute the moments by adaptive Gauss-Hermite quadrature, which recenters the nodes on each estimate."""
    mean, variance = cavity_mean, cavity_variance
    for _ in range(_QUADRATURE_ITERATIONS):
        latent = mean + np.sqrt(variance) * _QUADRATURE_NODES[:, None]
        log_terms = (
            positive_powers * log_ndtr(latent)
            + negative_powers * log_ndtr(-latent)
            + _compute_normal_logpdf(latent, cavity_mean, cavity_variance)
        )
        log_terms += (np.log(_QUADRATURE_WEIGHTS) + _QUADRATURE_NODES**2 / 2)[:, None] + np.log(variance) / 2
        log_normalizer = logsumexp(log_terms, axis=0)
        node_probabilities = np.exp(log_terms - log_normalizer)
        mean = (node_probabilities * latent).sum(axis=0)
        variance = np.maximum((node_probabilities * np.square(latent - mean)).sum(axis=0), variance / 100)
    return np.array([log_normalizer, mean, variance])


def _compute_normal_logpdf(values: np.ndarray, mean: np.ndarray | float, variance: np.ndarray | float) -> np.ndarray:
    log_density: np.ndarray = -0.5 * (np.square(values - mean) / variance + np.log(2 * np.pi * variance))
    return log_density
