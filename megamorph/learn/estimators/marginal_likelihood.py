"""Optimization of kernel weights by maximizing the marginal likelihood, or evidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import LinAlgError, cholesky, solve_triangular
from scipy.optimize import lsq_linear

from megamorph.learn.estimators.posterior import Posterior

_MAX_ITERATIONS = 60
_MAX_BACKTRACKING_STEPS = 10
_SCALE_SEARCH_FACTOR = 3


@dataclass(frozen=True)
class DirichletPrior:
    """A symmetric Dirichlet prior, with concentration `1 + strength`, on the kernels' fractions of the variance.

    `kernel_variances` has one entry for each weight: the kernel's mean diagonal, or 0 if the prior does not apply.
    """

    kernel_variances: np.ndarray
    strength: float

    def compute_log_density(self, weights: np.ndarray) -> float:
        variances = (weights * self.kernel_variances)[self.kernel_variances > 0]
        return self.strength * float(np.log(variances / variances.sum()).sum())

    def compute_derivatives(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient of the log density, and a diagonal approximation of its negative Hessian."""
        kernel_mask, total_variance = self.kernel_variances > 0, weights @ self.kernel_variances or 1.0
        gradient = kernel_mask / weights - kernel_mask.sum() * self.kernel_variances / total_variance
        return self.strength * gradient, self.strength * np.diag(kernel_mask / weights**2) * (kernel_mask.sum() > 1)


class _Iterate(NamedTuple):
    weights: np.ndarray
    posteriors: Sequence[Posterior]
    objective: float


def maximize_evidence(
    compute_posteriors: Callable[[np.ndarray], Sequence[Posterior]],
    compute_derivatives: Callable[[Posterior], tuple[np.ndarray, np.ndarray]],
    initial_weights: np.ndarray,
    *,
    bounds: tuple[np.ndarray, np.ndarray],
    tolerance: float,
    prior: DirichletPrior,
    search_scale: bool,
) -> tuple[np.ndarray, Sequence[Posterior]]:
    """Return the weights that maximize the total log evidence plus the log prior, and the posteriors at those weights.

    Take bounded Newton steps with the average information matrix, until a step would gain less than `tolerance` nats.
    If classes are nearly separable, that matrix overestimates the curvature along the kernels' common scale, so
    `search_scale` adds a line search in that direction.
    """
    lower_bounds, upper_bounds = bounds

    def evaluate_weights(weights: np.ndarray) -> _Iterate:
        try:
            posteriors = compute_posteriors(weights)
        except LinAlgError:  # Rounding left a kernel slightly indefinite, and its weight is too large.
            return _Iterate(weights, [], -np.inf)
        log_evidence = sum(posterior.log_evidence for posterior in posteriors)
        return _Iterate(weights, posteriors, log_evidence + prior.compute_log_density(weights))

    def increase_scale(best: _Iterate) -> _Iterate:
        while True:
            weights = np.where(prior.kernel_variances > 0, best.weights * _SCALE_SEARCH_FACTOR, best.weights)
            if not (weights <= upper_bounds).all():
                return best
            trial = evaluate_weights(weights)
            if trial.objective < best.objective + tolerance:
                return best
            best = trial

    current, step_size = evaluate_weights(initial_weights), 1.0
    if not current.posteriors:
        current = evaluate_weights(lower_bounds)
    for _ in range(_MAX_ITERATIONS):
        if search_scale:
            current = increase_scale(current)
        weights = current.weights
        derivatives = [prior.compute_derivatives(weights), *map(compute_derivatives, current.posteriors)]
        gradient, information = (np.sum(terms, axis=0) for terms in zip(*derivatives, strict=True))
        for _ in range(_MAX_BACKTRACKING_STEPS):
            step = _solve_bounded_step(
                gradient, information / step_size, lower_bounds - weights, upper_bounds - weights
            )
            linear_gain = gradient @ step
            if linear_gain < tolerance:
                return weights, current.posteriors
            trial = evaluate_weights(np.clip(weights + step, lower_bounds, upper_bounds))
            if trial.objective > current.objective:
                break
            step_size /= 4
        else:
            break
        # A Newton step on a quadratic achieves half of the linear gain. More means the curvature was overestimated.
        if trial.objective - current.objective > 0.75 * linear_gain:
            step_size *= 2
        current = trial
    return current.weights, current.posteriors


def _solve_bounded_step(
    gradient: np.ndarray, information: np.ndarray, min_step: np.ndarray, max_step: np.ndarray
) -> np.ndarray:
    """Return the step within the bounds that maximizes the quadratic model."""
    scale = np.sqrt(np.maximum(np.diag(information), 1e-12 * np.diag(information).max() + 1e-100))
    # The ridge keeps the system solvable with nearly identical kernels, or with more kernels than rows.
    factor = cholesky(information / np.outer(scale, scale) + 1e-5 * np.eye(len(scale)))
    right_side = solve_triangular(factor, gradient / scale, trans="T")
    solution = lsq_linear(factor, right_side, bounds=(min_step * scale, max_step * scale), method="bvls")
    step: np.ndarray = solution.x / scale
    return step
