"""Adaptation of a fitted model to a new site, from that site's controls."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtri, stdtrit

from megamorph._utils.serialization import serializable
from megamorph.learn.inference.calibration import DecisionOptions, Predictions, RowUncertainty
from megamorph.learn.inference.regression import RegressionCalibrator
from megamorph.learn.models.base import Scores

MIN_CALIBRATION_CONTROLS = 5

# The model's own error variance counts as this many controls.
_PRIOR_DEGREES_OF_FREEDOM = 4
# A mean error within this many standard errors of zero is left alone, because correcting it would mostly add noise.
_OFFSET_Z_THRESHOLD = 2.0
# The site's variance is this quantile of its posterior, so that most sites reach the coverage, not only the average.
_VARIANCE_QUANTILE = 0.75


@serializable(
    "site-errors",
    offset="offset",
    offset_variance="offset_variance",
    variance_factor="variance_factor",
    quantile="quantile",
    gap_offset="gap_offset",
)
@dataclass(frozen=True)
class SiteErrors:
    """The distribution of a regression model's errors at one site.

    Attributes
    ----------
    offset, offset_variance : float
        The value to add to the predictions, and the variance of its estimate.
    variance_factor : float
        The ratio of the site's error variance to the model's.
    quantile : float
        The half-width of a prediction interval, in standard deviations.
    gap_offset : float
        The controls' mean gap.
    """

    offset: float
    offset_variance: float
    variance_factor: float
    quantile: float
    gap_offset: float

    def adjust_predictions(self, predictions: Predictions) -> Predictions:
        prediction = predictions["prediction"] + self.offset
        std = np.sqrt(self.variance_factor * predictions["sd"] ** 2 + self.offset_variance)
        bounds = {"lower": prediction - self.quantile * std, "upper": prediction + self.quantile * std}
        gap = {"gap": predictions["gap"] - self.gap_offset} if "gap" in predictions else {}
        return {"prediction": prediction, "sd": std, **bounds, **gap}


@serializable(
    "site-calibration",
    name="name",
    score_offset="score",
    profile_offset="profile",
    site_uncertainty="unknown",
    errors="errors",
)
@dataclass(frozen=True)
class SiteCalibration:
    """A new site's offsets in the scores and the outlier profile, and the remaining fraction of the site variance.

    `errors` is None for a classifier, and in a model of format 1.
    """

    name: str
    score_offset: np.ndarray
    profile_offset: np.ndarray
    site_uncertainty: float
    errors: SiteErrors | None = None


def estimate_site_errors(
    calibrator: RegressionCalibrator, scores: Scores, covariates: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, SiteErrors]:
    """Return the offset to subtract from the site's scores, and the errors that remain, given its controls.

    A scanner shifts the scores, and a population unlike the training cohort shifts the predictions. The two differ if
    the calibrator is nonlinear, and the shift that better fits the controls is used.
    """
    control_count, expected = len(targets), targets - calibrator.control_error
    degrees_of_freedom = control_count - 1 + _PRIOR_DEGREES_OF_FREEDOM
    initial = calibrator.predict(scores, covariates, RowUncertainty())
    errors = expected - initial["prediction"]
    sum_of_squares = control_count * errors.var() + _PRIOR_DEGREES_OF_FREEDOM * np.mean(initial["sd"] ** 2)
    offset_variance = sum_of_squares / degrees_of_freedom / control_count
    offset = errors.mean() * max(1 - _OFFSET_Z_THRESHOLD**2 * offset_variance / (errors.mean() ** 2 + 1e-100), 0)

    score_offset = calibrator.find_score_offset(scores, covariates, offset)
    shifted = calibrator.predict(replace(scores, values=scores.values - score_offset), covariates, RowUncertainty())
    if np.var(expected - shifted["prediction"]) < errors.var():
        predictions, offset = shifted, 0.0
    else:
        predictions, score_offset = initial, 0.0

    standardized = (expected - predictions["prediction"] - offset) / predictions["sd"]
    sum_of_squares = np.square(standardized).sum() + _PRIOR_DEGREES_OF_FREEDOM
    coverage = (calibrator.error_model or DecisionOptions()).coverage
    return np.array([score_offset]), SiteErrors(
        offset=float(offset),
        offset_variance=float(offset_variance),
        variance_factor=float(sum_of_squares / chdtri(degrees_of_freedom, _VARIANCE_QUANTILE)),
        quantile=float(stdtrit(degrees_of_freedom, (1 + coverage) / 2)),
        gap_offset=float(calibrator.compute_gap(predictions["prediction"], targets, covariates).mean()),
    )
