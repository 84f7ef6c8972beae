"""The width and the limits of prediction intervals."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import helmert
from scipy.optimize import minimize

from megamorph._utils.disclosure import MIN_GROUP_SIZE, is_small_group
from megamorph._utils.serialization import serializable

_MAX_KNOTS = 5
_MIN_PARTICIPANTS_PER_KNOT = 25
# The prior standard deviations of the log variance: its change between neighboring knots, and its offset at a site.
_KNOT_PRIOR_STD = 0.5
_SITE_PRIOR_STD = 1.0
_MIN_ERRORS_PER_TAIL = 5  # With fewer errors beyond each bound, the interval is symmetric.
_RANGE_MARGIN_FRACTION = 0.1
_MIN_PILE_UP_FRACTION = 0.1


@serializable(
    "error-model",
    knots="knots",
    knot_log_variances="knot_log_variances",
    site_log_variances="site_log_variances",
    quantiles="quantiles",
    coverage="coverage",
    site_margin="site_margin",
)
@dataclass(frozen=True)
class ErrorModel:
    """The variance of an error as a function of the prediction and the site, and the conformal quantiles.

    Attributes
    ----------
    knots, knot_log_variances : ndarray
        Mean predictions of equally large groups, and the log variance at each. It is linear between the knots, and
        constant outside them.
    site_log_variances : ndarray
        Each site's offset in the log variance.
    quantiles : ndarray
        The lower and the upper bound of an error, in standard deviations, at `coverage`.
    site_margin : float
        The bound of an unseen site's mean error. It is added to the half-width, because all errors at a site share it.
    """

    knots: np.ndarray
    knot_log_variances: np.ndarray
    site_log_variances: np.ndarray
    quantiles: np.ndarray
    coverage: float
    site_margin: float = 0.0

    @classmethod
    def fit(
        cls,
        errors: np.ndarray,
        predictions: np.ndarray,
        site_contrasts: np.ndarray,
        weights: np.ndarray,
        *,
        coverage: float,
    ) -> Self:
        """Fit a penalized log-linear model to held-out `errors`, which have been scaled to a mean square of 1."""
        knot_count = int(np.clip(weights.sum() // _MIN_PARTICIPANTS_PER_KNOT, 1, _MAX_KNOTS))
        knots = np.unique([group.mean() for group in np.array_split(np.sort(predictions), knot_count)])
        steps = np.tri(len(knots))  # The parameters are the first knot's value and the increments.
        memberships = _decode_sites(site_contrasts)
        terms = np.column_stack([*(np.interp(predictions, knots, step) for step in steps.T), memberships])
        precisions = np.repeat(
            [0.01, _KNOT_PRIOR_STD**-2, _SITE_PRIOR_STD**-2], [1, len(knots) - 1, memberships.shape[1]]
        )

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            log_variances = terms @ parameters
            ratios = errors**2 * np.exp(-log_variances.clip(-50))
            loss = weights @ (log_variances + ratios) + precisions @ parameters**2
            return loss / 2, (weights * (1 - ratios)) @ terms / 2 + precisions * parameters

        parameters = minimize(compute_loss_and_gradient, np.zeros(len(precisions)), jac=True, method="L-BFGS-B").x
        model = cls(knots, steps @ parameters[: len(knots)], parameters[len(knots) :], np.zeros(2), coverage)
        standardized = errors / np.sqrt(model.compute_relative_variance(predictions, site_contrasts))
        # A site's variance was fitted to these same errors, so it is raised by the posterior variance of its log.
        inflation = (site_contrasts.shape[1] > 0) / (weights @ memberships / 2 + _SITE_PRIOR_STD**-2)
        return replace(
            model,
            site_log_variances=model.site_log_variances + inflation,
            quantiles=_compute_conformal_bounds(standardized, coverage),
        )

    def compute_relative_variance(
        self, predictions: np.ndarray, covariates: np.ndarray, site_fraction: np.ndarray | float = 0.0
    ) -> np.ndarray:
        """Return the factor by which each row's error variance differs from the mean.

        The last columns of `covariates` are the site contrasts. An unseen site, whose `site_fraction` is 1, is taken
        to be as variable as any training site.
        """
        site_contrasts = covariates[:, covariates.shape[1] + 1 - len(self.site_log_variances) :]
        site_terms = _decode_sites(site_contrasts) @ self.site_log_variances
        site_terms += site_fraction * (self.site_log_variances.max() - site_terms)
        factors: np.ndarray = np.exp(np.interp(predictions, self.knots, self.knot_log_variances) + site_terms)
        return factors


@serializable("target-range", minimum="minimum", maximum="maximum", low="low", high="high")
@dataclass(frozen=True)
class TargetRange:
    """The values that a continuous target can take, and those that a model was trained on.

    Attributes
    ----------
    minimum, maximum : float or None
        The limits of the scale: zero if no value is negative, or a floor or ceiling that many participants share.
    low, high : float
        A prediction outside these is far from the training values. They come from the means of the most extreme
        groups, because the extreme values themselves would disclose two participants.
    """

    minimum: float | None
    maximum: float | None
    low: float
    high: float

    @classmethod
    def fit(cls, targets: np.ndarray, participant_ids: np.ndarray) -> Self:
        participant_indices = np.unique(participant_ids, return_inverse=True)[1]
        means = np.sort(np.bincount(participant_indices, targets) / np.bincount(participant_indices))
        low, high = means[:MIN_GROUP_SIZE].mean(), means[-MIN_GROUP_SIZE:].mean()
        # The second term is the expected distance from each mean to the end of a uniform distribution.
        margin_fraction = _RANGE_MARGIN_FRACTION + (MIN_GROUP_SIZE + 1) / 2 / max(len(means) - MIN_GROUP_SIZE, 1)
        margin = margin_fraction * max(high - low, means.std())

        def find_pile_up(extreme: float) -> float | None:
            count = len(set(participant_indices[targets == extreme]))
            return None if is_small_group(count) or count < _MIN_PILE_UP_FRACTION * len(means) else float(extreme)

        floor = find_pile_up(targets.min())
        # Many participants can share the lowest age that a study admits, so a floor above zero is no limit.
        minimum = 0.0 if targets.min() >= 0 else floor
        return cls(minimum, find_pile_up(targets.max()), float(low - margin), float(high + margin))

    def include(self, targets: np.ndarray) -> Self:
        """Return a copy that is wide enough for the `targets` of further participants."""
        other = self.fit(targets, np.arange(len(targets)))
        return type(self)(
            None if (self.clip(targets) > targets).any() else self.minimum,
            None if (self.clip(targets) < targets).any() else self.maximum,
            min(self.low, other.low),
            max(self.high, other.high),
        )

    def clip(self, values: np.ndarray) -> np.ndarray:
        minimum = -np.inf if self.minimum is None else self.minimum
        return values.clip(minimum, np.inf if self.maximum is None else self.maximum)

    def find_outside(self, predictions: np.ndarray) -> np.ndarray:
        return (predictions < self.low) | (predictions > self.high)


def compute_conformal_quantile(errors: np.ndarray, coverage: float) -> float:
    """Return a bound that a new, exchangeable error satisfies with probability `coverage`; the maximum if too few."""
    rank = min(int(np.ceil((len(errors) + 1) * coverage)), len(errors))
    return float(np.sort(errors)[rank - 1])


def _compute_conformal_bounds(errors: np.ndarray, coverage: float) -> np.ndarray:
    tail_probability = (1 - coverage) / 2
    if len(errors) * tail_probability < _MIN_ERRORS_PER_TAIL:
        bound = compute_conformal_quantile(np.abs(errors), coverage)
        return np.array([-bound, bound])
    lower, upper = (compute_conformal_quantile(sign * errors, 1 - tail_probability) for sign in (-1, 1))
    return np.array([-max(lower, 0), max(upper, 0)])


def _decode_sites(site_contrasts: np.ndarray) -> np.ndarray:
    """Return one indicator for each site. A row of an unseen site has equal fractions of all."""
    site_count = site_contrasts.shape[1] + 1
    memberships: np.ndarray = site_contrasts @ helmert(site_count) + 1 / site_count
    return memberships
