"""The calibrator that turns a classifier's scores into probabilities and prediction sets, and shared definitions.

A calibrator is fitted on scores that were held out within the training rows, and adjusts them for site and confounds.
"""

import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import helmert
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from megamorph._utils.linalg import residualize, solve_least_squares
from megamorph._utils.serialization import serializable
from megamorph.learn.data.targets import to_class_memberships
from megamorph.learn.data.training_set import TrainingSet
from megamorph.learn.inference.intervals import compute_conformal_quantile
from megamorph.learn.models.base import Scores

# Named arrays with one entry for each row. The calibrators' `predict` methods list the keys.
type Predictions = dict[str, np.ndarray]

# Uninformative scores keep this slope, in standardized units, so that they still rank participants.
MIN_SLOPE = 0.1
_SLOPE_PRIOR_STD = 6.0
# A few sites say little about a new one, so its variance is at least this fraction of the error variance.
_MIN_SITE_VARIANCE_FRACTION = 0.25


@dataclass(frozen=True)
class DecisionOptions:
    """The coverage of prediction intervals and sets, and a sensitivity or specificity that sets the threshold."""

    coverage: float = 0.95
    sensitivity: float | None = None
    specificity: float | None = None


class RowUncertainty(NamedTuple):
    """What is unknown about each row, beyond what was unknown about the training rows.

    Attributes
    ----------
    site_fraction : ndarray or float
        The fraction of the between-site variance that applies: 0 at a training site, and 1 at an unseen one.
    score_variance : ndarray or float
        The variance that imputed measures add to the scores.
    output_variance : ndarray or float
        The variance that unknown confounds add to the calibrator's `compute_outputs`.
    """

    site_fraction: np.ndarray | float = 0.0
    score_variance: np.ndarray | float = 0.0
    output_variance: np.ndarray | float = 0.0


@serializable(
    "class-link",
    slope="slope",
    score_effects="score_effects",
    intercepts="offsets",
    prevalence="prevalence",
    site_variance="site_variance",
    control_score="control_score",
    control_targets="control_targets",
    threshold="threshold",
    set_thresholds="bounds",
    within_class_variance="within_class_variance",
)
@dataclass(frozen=True)
class ProbabilityCalibrator:
    """A logistic model of each class's log likelihood ratio: the features' evidence beyond site and confounds.

    Attributes
    ----------
    slope, intercepts : float, ndarray
        The linear map from the adjusted scores to log likelihood ratios.
    score_effects : ndarray
        The coefficients of the covariates for the scores.
    prevalence : ndarray
        The cohort's class frequencies, which are the prior of the probabilities. A site's own frequencies are never
        used, because they reflect only how it recruited.
    site_variance : float
        The variance of an unseen site's offset in the adjusted scores.
    control_score, control_targets : ndarray
        The training controls' mean adjusted score and mean encoded target, for calibration to a new site.
    threshold : float
        With two classes, the log likelihood ratio above which the positive class is predicted.
    set_thresholds : ndarray or None
        For each class, the probability from which it is in the conformal prediction set.
    within_class_variance : float
        The variance of `compute_outputs` within a class.
    """

    slope: float
    score_effects: np.ndarray
    intercepts: np.ndarray
    prevalence: np.ndarray
    site_variance: float
    control_score: np.ndarray
    control_targets: np.ndarray
    threshold: float = 0.0
    set_thresholds: np.ndarray | None = None
    within_class_variance: float = 1.0

    @classmethod
    def fit(
        cls,
        scores: Scores,
        training_set: TrainingSet,
        labels: np.ndarray,
        *,
        site_slice: slice,
        options: DecisionOptions,
        control_mask: np.ndarray,
    ) -> Self:
        """Fit to the class memberships of `training_set`. The thresholds are set on `labels`, where -1 is unknown."""
        covariates, weights, targets = training_set.covariates, training_set.sample_weights, training_set.targets
        memberships = to_class_memberships(targets)
        # The classes are in this regression, so that a site with more patients keeps its higher scores.
        class_effects = solve_least_squares(residualize(covariates, targets, weights), scores.values, weights)
        score_effects = solve_least_squares(covariates, scores.values - targets @ class_effects, weights)
        score_effects[0] += np.average(scores.values - covariates @ score_effects, axis=0, weights=weights)
        residuals = scores.values - covariates @ score_effects
        adjusted = residuals / np.reshape(scores.relative_std, (-1, 1))
        score_std = adjusted.std() if adjusted.std() > 1e-9 * np.abs(scores.values).max() else np.inf
        log_priors = np.log(estimate_class_priors(covariates, memberships, weights))
        slope, intercepts = _fit_logistic_map(_to_logits(adjusted / score_std), log_priors, memberships, weights)
        calibrator = cls(
            slope=float(slope / score_std),
            score_effects=score_effects,
            intercepts=intercepts,
            prevalence=np.average(memberships, axis=0, weights=weights),
            site_variance=estimate_site_variance(score_effects[site_slice], residualize(memberships, adjusted).var()),
            control_score=np.average(residuals[control_mask], axis=0, weights=weights[control_mask]),
            control_targets=targets[control_mask].mean(axis=0),
        )
        predictions = calibrator.predict(scores, covariates, RowUncertainty())
        set_thresholds = [
            -compute_conformal_quantile(-predictions["probabilities"][labels == label, label], options.coverage)
            for label in range(memberships.shape[1])
        ]
        threshold = _choose_threshold(predictions["log_ratios"][:, 1], labels, options)
        return replace(
            calibrator,
            threshold=threshold,
            set_thresholds=np.array(set_thresholds),
            within_class_variance=max(
                residualize(memberships, calibrator.compute_outputs(scores, covariates)).var(), 1e-12
            ),
        )

    def compute_outputs(self, scores: Scores, covariates: np.ndarray) -> np.ndarray:
        """Return the log likelihood ratios without any added uncertainty, centered over the classes."""
        log_ratios = self.predict(scores, covariates, RowUncertainty())["log_ratios"]
        centered: np.ndarray = log_ratios - log_ratios.mean(axis=1, keepdims=True)
        return centered

    def predict(self, scores: Scores, covariates: np.ndarray, uncertainty: RowUncertainty) -> Predictions:
        """Return "prediction", a class index, and for each class "log_ratios", "probabilities" and the mask "sets"."""
        adjusted = (scores.values - covariates @ self.score_effects) / np.reshape(scores.relative_std, (-1, 1))
        # A logistic curve averaged over a normal offset is approximately a logistic curve at this temperature.
        offset_variance = self.site_variance * uncertainty.site_fraction + uncertainty.score_variance
        temperature = np.sqrt(1 + np.pi / 8 * self.slope**2 * offset_variance)
        # An unknown confound adds noise to the score itself, and a likelihood ratio is linear in the precision.
        temperature = temperature * (1 + uncertainty.output_variance / self.within_class_variance)
        log_ratios = (self.slope * _to_logits(adjusted) + self.intercepts) / np.reshape(temperature, (-1, 1))
        probabilities = softmax(log_ratios + np.log(self.prevalence), axis=1)
        is_binary = len(self.prevalence) == 2
        return {
            "prediction": (log_ratios[:, 1] > self.threshold).astype(int) if is_binary else log_ratios.argmax(axis=1),
            "log_ratios": log_ratios,
            "probabilities": probabilities,
            "sets": probabilities >= (0 if self.set_thresholds is None else self.set_thresholds),
        }

    def estimate_score_offset(self, scores: Scores, covariates: np.ndarray) -> np.ndarray:
        """Return the offset to subtract from the scores of a new site's controls to match the training controls."""
        offset: np.ndarray = (scores.values - covariates @ self.score_effects).mean(axis=0) - self.control_score
        return offset


def estimate_class_priors(
    covariates: np.ndarray, memberships: np.ndarray, weights: np.ndarray, *, alpha: float = 0.1
) -> np.ndarray:
    """Return each row's class probabilities given the covariates alone, with the L2 penalty `alpha`."""
    if covariates.shape[1] == 1:
        return np.tile(np.average(memberships, axis=0, weights=weights), (len(covariates), 1))
    row_indices, labels = np.nonzero(memberships)
    estimator = LogisticRegression(alpha=alpha, solver="newton-cholesky", tol=1e-7)
    # The solver warns of a failed line search if it starts at the optimum.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        estimator.fit(covariates[row_indices, 1:], labels, memberships[row_indices, labels] * weights[row_indices])
    priors: np.ndarray = estimator.predict_proba(covariates[:, 1:]).clip(1e-12)
    return priors


def estimate_site_variance(contrast_effects: np.ndarray, within_variance: float) -> float:
    """Return the variance of a new site's offset from the training sites' mean, given their contrasts' effects."""
    site_count, between_variance = len(contrast_effects) + 1, 0.0
    if site_count > 1:
        site_offsets = helmert(site_count).T @ contrast_effects
        between_variance = site_offsets.var(axis=0, ddof=1).mean() * (1 + 1 / site_count)
    return float(max(between_variance, _MIN_SITE_VARIANCE_FRACTION * within_variance))


def _to_logits(scores: np.ndarray) -> np.ndarray:
    """Return one column for each class. With two classes, the first is zero."""
    return np.hstack([np.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores


def _fit_logistic_map(
    logits: np.ndarray, log_priors: np.ndarray, memberships: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the slope and intercepts of the multinomial model `log_priors + slope * logits + intercepts`."""

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slope = parameters[0]
        log_probabilities = log_softmax(log_priors + slope * logits + np.append(0, parameters[1:]), axis=1)
        residuals = weights[:, None] * (np.exp(log_probabilities) - memberships)
        gradient = np.append((residuals * logits).sum() + slope / _SLOPE_PRIOR_STD**2, residuals.sum(axis=0)[1:])
        return (slope / _SLOPE_PRIOR_STD) ** 2 / 2 - weights @ (memberships * log_probabilities).sum(axis=1), gradient

    class_count = memberships.shape[1]
    bounds = [(MIN_SLOPE, None), *[(None, None)] * (class_count - 1)]
    initial = np.eye(class_count)[0]
    solution = minimize(
        compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-13}
    ).x
    return solution[0], np.append(0, solution[1:])


def _choose_threshold(log_ratios: np.ndarray, labels: np.ndarray, options: DecisionOptions) -> float:
    if options.sensitivity is not None:
        lowest_positive = -compute_conformal_quantile(-log_ratios[labels == 1], options.sensitivity)
        return float(np.nextafter(lowest_positive, -np.inf))
    if options.specificity is not None:
        return compute_conformal_quantile(log_ratios[labels == 0], options.specificity)
    return 0.0
