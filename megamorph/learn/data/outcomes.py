"""Prognostic outcomes, derived from one participant's visits.

In each function, `years` is the time of each visit since the baseline scan, and `horizon` is in years.
"""

import numpy as np

OUTCOMES = ("later", "rate", "conversion")
MIN_FOLLOW_UP_YEARS = 0.25

_HORIZON_TOLERANCE_FRACTION = 0.25
_WEEK_IN_YEARS = 7 / 365.25


class UndeterminedOutcomeError(Exception):
    """A participant's visits do not determine the outcome. The message is the participant's exclusion reason."""


def get_value_at_horizon(years: np.ndarray, values: np.ndarray, horizon: float) -> object:
    """Return the value at the visit nearest to `horizon`."""
    deviations = np.abs(years - horizon)
    if not (deviations <= _HORIZON_TOLERANCE_FRACTION * horizon).any():
        earliest, latest = (1 - _HORIZON_TOLERANCE_FRACTION) * horizon, (1 + _HORIZON_TOLERANCE_FRACTION) * horizon
        raise UndeterminedOutcomeError(f"no visit {earliest:g} to {latest:g} years after the scan")
    return values[deviations.argmin()]


def compute_rate_of_change(years: np.ndarray, values: np.ndarray, horizon: float | None) -> float:
    """Return the least-squares change per year, over the visits from the scan up to `horizon`, if given."""
    in_window = (years >= -MIN_FOLLOW_UP_YEARS) & (years <= (np.inf if horizon is None else horizon + _WEEK_IN_YEARS))
    if not in_window.any() or np.ptp(years[in_window]) < MIN_FOLLOW_UP_YEARS:
        raise UndeterminedOutcomeError(f"follow-up too short: the visits span under {MIN_FOLLOW_UP_YEARS:g} years")
    return float(np.polyfit(years[in_window], values[in_window], 1)[0])


def find_conversion_interval(years: np.ndarray, has_condition: np.ndarray) -> tuple[float, float]:
    """Return the times of the last visit before conversion and of the first with the condition, which may be inf."""
    onset = float(years[has_condition].min(initial=np.inf))
    if onset <= _WEEK_IN_YEARS:
        raise UndeterminedOutcomeError("already had the condition at the scan")
    stable_until = float(years[years < onset].max(initial=0))
    if np.isinf(onset) and stable_until <= _WEEK_IN_YEARS:
        raise UndeterminedOutcomeError("no visit after the scan")
    return stable_until, onset
