"""Interval-censored times to conversion, and a proportional odds model of them.

The model is `logit P(T <= t) = baseline(t) + predictors @ coefficients`, with a baseline that is piecewise linear and
increasing in log time (Royston and Parmar 2002).
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

CLASSES = ("stable", "converted")
CENSORED = "censored"

# A visit this close to the horizon counts as being at it.
_MAX_TOLERANCE_YEARS = 0.125
_MAX_TOLERANCE_FRACTION = 0.125
_LOG_KNOTS = np.log([1e-9, 1 / 3, 2 / 3, 1, 1.5, 1e9])  # In multiples of the horizon.
# Prior standard deviations. Without them, the baseline is undetermined between visits that all participants share.
_LOG_SLOPE_STD = 1.0
_LOG_SLOPE_CHANGE_STD = 0.5
_COEFFICIENT_STD = 3.0
_INTERCEPT_STD = 10.0


@dataclass(frozen=True)
class FollowUp:
    """For each row, the years from the scan to the last visit without the condition and to the first visit with it.

    `converted_by` is infinite if no visit had the condition. Both are NaN in an unlabeled row.
    """

    stable_until: np.ndarray
    converted_by: np.ndarray
    horizon: float

    @property
    def labels(self) -> np.ndarray:
        """The index in `CLASSES` of each row's state at the horizon, or -1 if its visits do not determine it."""
        tolerance = min(_MAX_TOLERANCE_YEARS, _MAX_TOLERANCE_FRACTION * self.horizon)
        is_converted = (self.converted_by <= self.horizon + tolerance) & (self.stable_until < self.horizon)
        return np.select([is_converted, self.stable_until >= self.horizon - tolerance], [1, 0], -1)

    @property
    def state_names(self) -> np.ndarray:
        names: np.ndarray = np.array([*CLASSES, CENSORED])[self.labels]
        return names

    def select_rows(self, row_indices: np.ndarray) -> Self:
        return replace(self, stable_until=self.stable_until[row_indices], converted_by=self.converted_by[row_indices])

    def compute_rank_scores(self) -> np.ndarray:
        """Return the expected fraction of the cohort that converts later than each row.

        These generalized Wilcoxon scores (Peto and Peto 1972) are the efficient target for proportional odds.
        """
        lower, upper, _ = self._fit_cumulative_risks(np.zeros((len(self.stable_until), 0)))
        scores: np.ndarray = 1 - (lower + upper) / 2
        return scores

    def impute_labels(self, scores: np.ndarray, covariates: np.ndarray) -> np.ndarray:
        """Return each row's probability of conversion by the horizon, given its visits, score and covariates.

        The mean estimates the cohort's risk, also if drop-out depends on the score or on the covariates.
        """
        z_scores = (scores - scores.mean()) / (scores.std() or 1.0)
        lower, upper, at_horizon = self._fit_cumulative_risks(np.column_stack([z_scores, covariates]))
        probabilities = ((at_horizon - lower) / (upper - lower).clip(1e-12)).clip(0, 1)
        return np.where(self.labels >= 0, self.labels, probabilities)

    def _fit_cumulative_risks(self, predictors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's fitted probability of conversion by `stable_until`, by `converted_by` and by `horizon`."""
        times, slope_count = np.array([self.stable_until, self.converted_by]), len(_LOG_KNOTS) - 1
        log_times = np.log((times / self.horizon).clip(1e-9, 1e9))[..., None]
        # The signed extent of each segment between the horizon and each time, so that the intercept is at the horizon.
        extents = log_times.clip(_LOG_KNOTS[:-1], _LOG_KNOTS[1:]) - np.clip(0, _LOG_KNOTS[:-1], _LOG_KNOTS[1:])
        terms = np.column_stack([np.ones(len(predictors)), predictors - predictors.mean(axis=0)])
        differences = np.diff(np.eye(slope_count), axis=0)
        precision = np.diag(
            np.repeat([_LOG_SLOPE_STD, _INTERCEPT_STD, _COEFFICIENT_STD], [slope_count, 1, predictors.shape[1]]) ** -2
        )
        precision[:slope_count, :slope_count] += differences.T @ differences / _LOG_SLOPE_CHANGE_STD**2

        def compute_risks(parameters: np.ndarray) -> np.ndarray:
            risks = expit(extents @ np.exp(parameters[:slope_count]) + terms @ parameters[slope_count:])
            return np.where(np.isinf(times), 1, np.where(times > 0, risks, 0))

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            risks = compute_risks(parameters)
            likelihoods = (risks[1] - risks[0]).clip(1e-12)
            derivatives = [[1], [-1]] * risks * (1 - risks) / likelihoods
            slope_gradient = np.tensordot(derivatives, extents) * np.exp(parameters[:slope_count])
            gradient = np.append(slope_gradient, derivatives.sum(axis=0) @ terms) + precision @ parameters
            return parameters @ precision @ parameters / 2 - np.log(likelihoods).sum(), gradient

        bounds = [(-5, 5)] * slope_count + [(None, None)] * terms.shape[1]
        solution = minimize(
            compute_loss_and_gradient, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds
        )
        lower, upper = compute_risks(solution.x)
        return lower, upper, expit(terms @ solution.x[slope_count:])
