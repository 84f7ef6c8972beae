"""The parts of a normative model that depart from a normal distribution with constant variance.

Each is estimated for every column, and shrunk towards no effect, so that few controls give nearly Gaussian norms.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import Bounds, minimize

from megamorph._utils.serialization import serializable
from megamorph.stats.residualization import compute_column_sums_of_squares, residualize_in_place

# The power transform is linear below this fraction of the mean, so that zero and negative values stay finite.
_MIN_POWER_INPUT = np.float32(0.02)
_MIN_POWER = 0.01  # practically the logarithm
_POWER_PRIOR_STD = 1.0
_MAX_STANDARDIZED_RESIDUAL = 3.5  # Clipping bounds the influence of an outlying control.

_LOG_VARIANCE_PRIOR_STD = 0.2  # for one standard deviation of a covariate
_MAX_LOG_VARIANCE = 3
_VARIANCE_ITERATIONS = 2
_SITE_VARIANCE_PRIOR_DF = 10

# For the location, log scale, skewness and log tail weight of the sinh-arcsinh transform.
_SHAPE_PRIOR_STDS = np.array([[0.3], [0.3], [0.15], [0.15]])
_MAX_SHAPE_PARAMETER = 1.0


@serializable("power-transform", scales="scales", powers="powers")
@dataclass(frozen=True)
class PowerTransform:
    """A Box-Cox transform of each column divided by its scale, with a power between 0 and 1. It maps 1 to 1."""

    scales: np.ndarray
    powers: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, basis: np.ndarray) -> Self:
        """Choose the powers that make the residuals on the orthonormal `basis` symmetric.

        The skewness is interpolated between the identity and the logarithm. A column with a negative value, or one that
        `basis` determines, has the power 1.
        """
        scales = np.abs(values).mean(axis=0)
        scales[scales == 0] = 1
        scaled = values / scales
        log_skewness, _ = _compute_residual_skewness(np.log(np.maximum(scaled, _MIN_POWER_INPUT)), basis)
        skewness, std = _compute_residual_skewness(scaled, basis)
        slope, skewness_variance = np.maximum(skewness - log_skewness, 0), 6 / len(values)
        powers = 1 - slope * skewness / (slope**2 + skewness_variance / _POWER_PRIOR_STD**2)
        is_transformed = (values.min(axis=0) >= 0) & (std > 1e-4)
        return cls(scales, np.where(is_transformed, powers.clip(_MIN_POWER, 1), 1).astype(np.float32))

    def transform(self, values: np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        scaled, powers = values / self.scales[columns], self.powers[columns]
        clipped = np.maximum(scaled, _MIN_POWER_INPUT)
        linear_part = (scaled - clipped) * _MIN_POWER_INPUT ** (powers - 1)
        transformed: np.ndarray = np.expm1(powers * np.log(clipped)) / powers + 1 + linear_part
        return transformed


def _compute_residual_skewness(values: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the clipped skewness and the standard deviation of the residuals. `values` is overwritten."""
    residuals = residualize_in_place(values.astype(np.float32, copy=False), basis)
    std = np.sqrt(compute_column_sums_of_squares(residuals) / len(residuals))
    residuals /= np.where(std > 0, std, 1)
    np.clip(residuals, -_MAX_STANDARDIZED_RESIDUAL, _MAX_STANDARDIZED_RESIDUAL, out=residuals)
    return np.einsum("ij,ij,ij->j", residuals, residuals, residuals) / len(residuals), std


@serializable("variance-trend", center="center", slopes="slopes")
@dataclass(frozen=True)
class VarianceTrend:
    """A log variance that is linear in the covariates, and 0 at `center`. `slopes` is (n_covariates, n_columns)."""

    center: np.ndarray
    slopes: np.ndarray

    @classmethod
    def fit(cls, squared_residuals: np.ndarray, covariates: np.ndarray, sites: np.ndarray) -> Self:
        """Fit by Fisher scoring within sites, so that a noisy scanner is not taken for an effect of age."""
        one_hot = (np.arange(sites.max() + 1)[:, None] == sites).astype(np.float32)
        site_sizes = one_hot.sum(axis=1, keepdims=True)
        centered = (covariates - (one_hot @ covariates / site_sizes.clip(1))[sites]).astype(np.float32)
        prior_precision = np.diag(covariates.var(axis=0)) / _LOG_VARIANCE_PRIOR_STD**2
        inverse_information = np.linalg.inv(centered.T @ centered / 2 + prior_precision)
        trend = cls(covariates.mean(axis=0), np.zeros((covariates.shape[1], squared_residuals.shape[1]), np.float32))
        for iteration in range(_VARIANCE_ITERATIONS):
            ratios = squared_residuals / (trend.compute_variances(covariates) if iteration else 1)
            prior_sum = _SITE_VARIANCE_PRIOR_DF * ratios.mean(axis=0) + np.float32(1e-30)
            ratios /= ((one_hot @ ratios + prior_sum) / (site_sizes + _SITE_VARIANCE_PRIOR_DF))[sites]
            gradient = centered.T @ np.minimum(ratios, _MAX_STANDARDIZED_RESIDUAL**2, out=ratios) / 2
            step = inverse_information @ (gradient - prior_precision @ trend.slopes)
            trend = cls(trend.center, trend.slopes + step.astype(np.float32))
        return trend

    def compute_variances(self, covariates: np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        """Return the variance at each row and column, relative to that at `center`."""
        log_variances = (covariates - self.center).astype(np.float32) @ self.slopes[:, columns]
        variances: np.ndarray = np.exp(log_variances.clip(-_MAX_LOG_VARIANCE, _MAX_LOG_VARIANCE, out=log_variances))
        return variances


@serializable("sinh-arcsinh", parameters="parameters")
@dataclass(frozen=True)
class SinhArcsinhTransform:
    """The transform of Jones and Pewsey (2009), which removes skewness and heavy tails from nearly normal scores.

    The rows of `parameters` are each column's location, log scale, skewness and log tail weight.
    """

    parameters: np.ndarray

    @classmethod
    def fit(cls, z_scores: np.ndarray) -> Self:
        """Maximize the posterior density of all columns at once. A constant column keeps the identity."""
        is_varying, parameters = z_scores.any(axis=0), np.zeros((4, z_scores.shape[1]))
        scores = z_scores[:, is_varying].astype(float)

        def compute_loss_and_gradient(flat_parameters: np.ndarray) -> tuple[float, np.ndarray]:
            location, log_scale, skewness, log_tail = current = flat_parameters.reshape(4, -1)
            scale, tail = np.exp(log_scale), np.exp(log_tail)
            standardized = (scores - location) / scale
            root = np.sqrt(1 + standardized**2)
            arcsinh = np.log(standardized + root)
            exponential = np.exp(tail * arcsinh - skewness)
            sinh, cosh = (exponential - 1 / exponential) / 2, (exponential + 1 / exponential) / 2
            loss = (sinh**2 / 2 + np.log(root / cosh)).sum() + len(scores) * (log_scale - log_tail).sum()
            angle_gradient = sinh * (cosh - 1 / cosh)
            input_gradient = (tail * angle_gradient + standardized / root) / root
            gradient = [
                -input_gradient.sum(axis=0) / scale,
                len(scores) - (input_gradient * standardized).sum(axis=0),
                -angle_gradient.sum(axis=0),
                tail * (angle_gradient * arcsinh).sum(axis=0) - len(scores),
            ]
            loss += np.square(current / _SHAPE_PRIOR_STDS).sum() / 2
            return loss / len(scores), (gradient + current / _SHAPE_PRIOR_STDS**2).ravel() / len(scores)

        if is_varying.any():
            parameters[:, is_varying] = minimize(
                compute_loss_and_gradient,
                np.zeros(4 * scores.shape[1]),
                jac=True,
                method="L-BFGS-B",
                bounds=Bounds(-_MAX_SHAPE_PARAMETER, _MAX_SHAPE_PARAMETER),
                options={"gtol": 1e-3, "maxiter": 100},
            ).x.reshape(4, -1)
        return cls(parameters.astype(np.float32))

    def transform(self, z_scores: np.ndarray) -> np.ndarray:
        location, log_scale, skewness, log_tail = self.parameters
        arcsinh = np.arcsinh((z_scores - location) / np.exp(log_scale))
        transformed: np.ndarray = np.sinh(np.exp(log_tail) * arcsinh - skewness)
        return transformed
