"""The calibrator that turns a regression model's scores into predictions with conformal intervals."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri

from megamorph._utils.linalg import residualize, solve_least_squares
from megamorph._utils.serialization import serializable
from megamorph.learn.data.training_set import TrainingSet
from megamorph.learn.inference.calibration import (
    MIN_SLOPE,
    DecisionOptions,
    Predictions,
    RowUncertainty,
    estimate_site_variance,
)
from megamorph.learn.inference.intervals import ErrorModel
from megamorph.learn.models.base import Scores
from megamorph.learn.preprocessing.design_matrix import make_spline_terms

_MAX_CURVATURE = 1.8
_MIN_GAP_SLOPE = 0.1
_MIN_CONTROLS_FOR_OWN_TREND = 20
_MIN_SITE_SIZE_FOR_BIAS = 10


@serializable("bend", center="centre", scale="scale", curvature="amount")
@dataclass(frozen=True)
class MonotoneSpline:
    """A smooth, increasing function whose slope changes from 1 - curvature / 2 to 1 + curvature / 2."""

    center: float = 0.0
    scale: float = 1.0
    curvature: float = 0.0

    @classmethod
    def fit(cls, scores: np.ndarray, training_set: TrainingSet) -> Self:
        """Return the identity, unless a curve lowers the Bayesian information criterion by at least 2."""
        covariates, weights = training_set.covariates, training_set.sample_weights
        unit_spline = cls(float(scores.mean()), float(scores.std()) or 1.0, 1.0)
        terms = residualize(covariates, np.column_stack([scores, unit_spline.transform(scores) - scores]), weights)
        targets = residualize(covariates, training_set.labels, weights)
        slope, spline_coefficient = solve_least_squares(terms, targets, weights)
        linear_error = weights @ residualize(terms[:, :1], targets, weights) ** 2
        spline_error = weights @ residualize(terms, targets, weights) ** 2
        participant_count = weights.sum()
        deviance_gain = participant_count * np.log((linear_error + 1e-100) / (spline_error + 1e-100))
        if slope <= 0 or deviance_gain < np.log(participant_count) + 2:
            return cls()
        curvature = float(np.clip(spline_coefficient / slope, -_MAX_CURVATURE, _MAX_CURVATURE))
        return replace(unit_spline, curvature=curvature)

    def transform(self, scores: np.ndarray) -> np.ndarray:
        if not self.curvature:
            return scores
        z_scores = (scores - self.center) / self.scale
        transformed: np.ndarray = scores + self.curvature * self.scale * (
            make_spline_terms(z_scores, 3)[:, 0] - z_scores / 2
        )
        return transformed


@serializable(
    "value-link",
    spline="bend",
    slope="slope",
    covariate_effects="effects",
    score_effects="score_effects",
    inverse_gram="uncertainty",
    error_variance="variance",
    site_variance="site_variance",
    conformal_quantile="bound",
    gap_coefficients="ageing",
    gap_slope="gap_slope",
    control_error="control_error",
    error_model="error_model",
)
@dataclass(frozen=True)
class RegressionCalibrator:
    """The model `prediction = slope * spline(score) + covariates @ covariate_effects`, with prediction intervals.

    Attributes
    ----------
    score_effects : ndarray
        The coefficients of the covariates for the transformed score.
    inverse_gram : ndarray
        The inverse of the covariates' weighted Gram matrix, which gives a row's leverage.
    error_variance, site_variance : float
        The variance of a typical error, and that of an unseen site's offset.
    conformal_quantile : float
        Half the width of a prediction interval, in standard deviations.
    gap_coefficients : ndarray
        The controls' trend of prediction minus target (the brain-age gap), on the covariates and the target.
    gap_slope : float
        The divisor of the gap.
    control_error : float
        The controls' mean of target minus prediction.
    error_model : ErrorModel or None
        The dependence of the intervals on prediction and site. Models of format 1 have none.
    """

    spline: MonotoneSpline
    slope: float
    covariate_effects: np.ndarray
    score_effects: np.ndarray
    inverse_gram: np.ndarray
    error_variance: float
    site_variance: float
    conformal_quantile: float
    gap_coefficients: np.ndarray
    gap_slope: float = 1.0
    control_error: float = 0.0
    error_model: ErrorModel | None = None

    @classmethod
    def fit(
        cls,
        scores: Scores,
        training_set: TrainingSet,
        *,
        site_slice: slice,
        options: DecisionOptions,
        control_mask: np.ndarray,
    ) -> Self:
        covariates, weights, targets = training_set.covariates, training_set.sample_weights, training_set.labels
        spline = MonotoneSpline.fit(scores.values[:, 0], training_set)
        values = spline.transform(scores.values[:, 0])
        score_residuals = residualize(covariates, values, weights)
        target_residuals = residualize(covariates, targets, weights)
        score_sum_of_squares = weights @ score_residuals**2
        slope = 0.0
        if score_residuals.std() > 1e-9 * np.abs(values).max():
            least_squares_slope = (weights * score_residuals) @ target_residuals / score_sum_of_squares
            slope = max(least_squares_slope, MIN_SLOPE * target_residuals.std() / score_residuals.std())
        inverse_gram = np.linalg.pinv((covariates.T * weights) @ covariates, rcond=1e-10, hermitian=True)
        errors = target_residuals - slope * score_residuals
        leverage = _compute_leverage(covariates, inverse_gram) + score_residuals**2 / (score_sum_of_squares + 1e-100)
        studentized_errors = errors / scores.relative_std / np.sqrt(np.maximum(1 - leverage, 0.05))
        error_variance = max(np.average(studentized_errors**2, weights=weights), 1e-12 * targets.var())
        covariate_effects = solve_least_squares(covariates, targets - slope * values, weights)
        error_model = ErrorModel.fit(
            studentized_errors / np.sqrt(error_variance),
            targets - errors,
            covariates[:, site_slice],
            weights,
            coverage=options.coverage,
        )
        return cls(
            spline=spline,
            slope=float(slope),
            covariate_effects=covariate_effects,
            score_effects=solve_least_squares(covariates, values, weights),
            inverse_gram=inverse_gram,
            error_variance=float(error_variance),
            site_variance=estimate_site_variance(covariate_effects[site_slice], error_variance),
            conformal_quantile=float(np.ptp(error_model.quantiles) / 2),
            gap_coefficients=_fit_gap_trend(np.column_stack([covariates, targets]), -errors, weights, control_mask),
            control_error=float(np.average(errors[control_mask], weights=weights[control_mask])),
            error_model=error_model,
        )

    def compute_outputs(self, scores: Scores, covariates: np.ndarray) -> np.ndarray:
        """Return the predictions as one column."""
        outputs: np.ndarray = (
            self.slope * self.spline.transform(scores.values[:, 0]) + covariates @ self.covariate_effects
        )
        return outputs[:, None]

    def predict(self, scores: Scores, covariates: np.ndarray, uncertainty: RowUncertainty) -> Predictions:
        """Return "prediction", its "sd", "lower" and "upper", and "score", the part not explained by the covariates."""
        raw_scores, prediction = scores.values[:, 0], self.compute_outputs(scores, covariates)[:, 0]
        variance = self.error_variance * (
            np.square(scores.relative_std) + _compute_leverage(covariates, self.inverse_gram)
        )
        quantiles, site_margin = self.conformal_quantile * np.array([-1, 1]), 0.0
        if self.error_model:
            variance *= self.error_model.compute_relative_variance(prediction, covariates, uncertainty.site_fraction)
            quantiles, site_margin = self.error_model.quantiles, self.error_model.site_margin
        score_std = np.sqrt(uncertainty.score_variance)
        score_span = self.spline.transform(raw_scores + score_std) - self.spline.transform(raw_scores - score_std)
        variance += np.square(self.slope * score_span / 2) + uncertainty.output_variance
        std = np.sqrt(variance + uncertainty.site_fraction * self.site_variance)
        interval_std, margin = np.sqrt(variance) if site_margin else std, site_margin * uncertainty.site_fraction
        return {
            "prediction": prediction,
            "sd": std,
            "lower": prediction + quantiles[0] * interval_std - margin,
            "upper": prediction + quantiles[1] * interval_std + margin,
            "score": self.slope * (self.spline.transform(raw_scores) - covariates @ self.score_effects),
        }

    def compute_gap(self, prediction: np.ndarray, targets: np.ndarray, covariates: np.ndarray) -> np.ndarray:
        """Return prediction minus target, corrected for the regression of predictions towards the mean."""
        trend = np.column_stack([covariates, targets]) @ self.gap_coefficients
        gap: np.ndarray = (prediction - targets - trend) / self.gap_slope
        return gap

    def find_score_offset(self, scores: Scores, covariates: np.ndarray, change: float) -> float:
        """Return the value to subtract from `scores` so that the mean prediction rises by `change`."""
        if not self.slope or not change:
            return 0.0
        expected_mean = self.compute_outputs(scores, covariates).mean() + change

        def compute_error(offset: float) -> float:
            return float(self.compute_outputs(Scores(scores.values - offset), covariates).mean() - expected_mean)

        max_offset = 2 * abs(change) / self.slope / (1 - _MAX_CURVATURE / 2)
        return float(brentq(compute_error, -max_offset, max_offset))

    def with_gap_in_target_units(self) -> Self:
        """Return a copy for which a participant whose features are those of a higher target has that much gap."""
        return replace(self, gap_slope=max(1 + float(self.gap_coefficients[-1]), _MIN_GAP_SLOPE))

    def with_site_margin(self, scores: Scores, training_set: TrainingSet, min_site_variance: float) -> Self:
        """Return a copy of a calibrator without site terms, whose intervals allow for an unseen site's mean error."""
        assert self.error_model is not None
        errors = training_set.labels - self.compute_outputs(scores, training_set.covariates)[:, 0]
        site_indices, weights = np.unique(training_set.site_codes, return_inverse=True)[1], training_set.sample_weights
        site_sizes = np.bincount(site_indices, weights)
        mean_errors = (np.bincount(site_indices, weights * errors) / site_sizes)[site_sizes >= _MIN_SITE_SIZE_FOR_BIAS]
        between_variance = mean_errors.var(ddof=1) * (1 + 1 / len(mean_errors)) if len(mean_errors) > 1 else 0.0
        site_variance = float(max(between_variance, min_site_variance, self.site_variance))
        margin = float(ndtri((1 + self.error_model.coverage) / 2) * np.sqrt(site_variance))
        return replace(self, site_variance=site_variance, error_model=replace(self.error_model, site_margin=margin))

    def estimate_scanner_variance(self, site_slice: slice) -> float:
        """Return the between-site variance of the features' contribution to a prediction, at equal targets."""
        return estimate_site_variance((self.gap_coefficients[:-1] - self.covariate_effects)[site_slice], 0.0)


def _fit_gap_trend(terms: np.ndarray, gaps: np.ndarray, weights: np.ndarray, control_mask: np.ndarray) -> np.ndarray:
    """Return the coefficients of the controls' raw gaps. If they are few, all rows share the slopes."""
    if weights[control_mask].sum() >= _MIN_CONTROLS_FOR_OWN_TREND:
        return solve_least_squares(terms[control_mask], gaps[control_mask], weights[control_mask])
    return solve_least_squares(np.column_stack([terms, ~control_mask]), gaps, weights)[:-1]


def _compute_leverage(covariates: np.ndarray, inverse_gram: np.ndarray) -> np.ndarray:
    leverage: np.ndarray = np.einsum("ij,ij->i", covariates @ inverse_gram, covariates)
    return leverage
