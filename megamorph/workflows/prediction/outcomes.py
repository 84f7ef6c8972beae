"""Prognostic targets: one outcome for each participant's baseline scan, derived from a table of visits."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import check_column
from megamorph.learn.data import outcomes
from megamorph.learn.data.categorical import encode_levels, format_levels
from megamorph.learn.data.survival import FollowUp
from megamorph.workflows.cohort.visits import get_participant_keys, parse_visit_years

_MAX_FOLLOW_UP_YEARS = 30


@dataclass(frozen=True)
class Labels:
    """The target value of each scan that has one, and the reason why each other scan has none.

    For conversion, `follow_up` has the same rows as `values`.
    """

    values: pd.Series
    excluded: dict[str, str]
    follow_up: FollowUp | None = None


def derive_outcomes(
    scans: pd.DataFrame,
    visits: pd.DataFrame,
    target: str,
    *,
    outcome: str,
    time: str | None,
    horizon: float | None = None,
    positive: str | None = None,
) -> Labels:
    """Return the outcome of each participant's earliest scan, from the `target` column of `visits`."""
    if time is None:
        raise MegamorphError(
            "`outcome` requires `time`, the column with each visit's date, age or time since baseline."
        )
    _check_outcome_options(outcome, horizon, positive)
    column = check_column(visits, target)
    histories = _group_visits(visits, column, _read_visit_values(visits[column], outcome, positive), time)
    scan_years = pd.Series(np.nan, scans.index)
    with suppress(MegamorphError):  # The scans' times may be known only through their sessions in `visits`.
        scan_years = parse_visit_years(scans, time)

    values: dict[str, object] = {}
    excluded: dict[str, str] = {}
    for participant, participant_scans in scans.groupby(get_participant_keys(scans)):
        try:
            if (history := histories.get(participant)) is None:
                raise outcomes.UndeterminedOutcomeError(f"no visit with {time}")
            baseline_id, baseline_year = _find_baseline(participant_scans, scan_years[participant_scans.index], history)
            excluded |= dict.fromkeys(participant_scans.index.drop(baseline_id), "not the baseline scan")
            observed = history[history["is_observed"]]
            years = observed["years"].to_numpy() - baseline_year
            values[baseline_id] = _compute_outcome(outcome, years, observed["value"].to_numpy(), horizon)
        except outcomes.UndeterminedOutcomeError as error:
            excluded = dict.fromkeys(participant_scans.index, str(error)) | excluded
    if not values:
        raise MegamorphError(f"No participant has an outcome: {format_list(sorted(set(excluded.values())), 4)}.")
    suffix = "rate" if outcome == "rate" else f"{'at' if outcome == 'later' else 'within'}_{horizon:g}y"
    if outcome != "conversion":
        return Labels(pd.Series(values, name=f"{column}_{suffix}"), excluded)
    assert horizon is not None
    stable_until, converted_by = np.array(list(values.values())).T
    follow_up = FollowUp(stable_until, converted_by, horizon)
    return Labels(pd.Series(follow_up.state_names, list(values), name=f"{column}_{suffix}"), excluded, follow_up)


def _check_outcome_options(outcome: str, horizon: float | None, positive: str | None) -> None:
    if outcome not in outcomes.OUTCOMES:
        raise MegamorphError(f"`outcome` must be one of {', '.join(outcomes.OUTCOMES)}, not {outcome!r}.")
    if horizon is None and outcome != "rate":
        raise MegamorphError(f"`outcome={outcome!r}` requires `horizon`, a number of years above 0.")
    if horizon is not None and not horizon > 0:
        raise MegamorphError(f"`horizon` must be a number of years above 0, not {horizon:g}.")
    if outcome == "conversion" and positive is None:
        raise MegamorphError("`outcome='conversion'` requires `positive`, the level that participants convert to.")


def _read_visit_values(values: pd.Series, outcome: str, positive: str | None) -> pd.Series:
    """Validate the target column of the visits. For conversion, return whether each visit has the positive level."""
    is_numeric = pd.api.types.is_numeric_dtype(values)
    if outcome == "rate" and not is_numeric:
        raise MegamorphError(f"`outcome='rate'` requires a numeric target, but the column {values.name!r} holds text.")
    if outcome != "conversion":
        return values
    is_converted = pd.Series(encode_levels(values, [str(positive)]) == 0, values.index)
    if not is_converted.any():
        levels = format_list(sorted(set(format_levels(values.dropna()))))
        raise MegamorphError(f"No visit has the `positive` level {positive!r} in {values.name!r}, which has {levels}.")
    if is_numeric and values.min() < values[is_converted].iloc[0] < values.max():
        raise MegamorphError(
            f"The column {values.name!r} has values on both sides of {positive!r}, so a participant can cross that "
            "level between visits. Use a column that states whether the condition was reached."
        )
    return is_converted


def _group_visits(visits: pd.DataFrame, column: str, values: pd.Series, time: str) -> dict[object, pd.DataFrame]:
    """Return each participant's dated visits, with the columns session_id, years, value and is_observed."""
    dated = (
        visits[["participant_id", "session_id"]]
        .assign(
            years=parse_visit_years(visits, time).to_numpy(),
            value=values.to_numpy(),
            is_observed=visits[column].notna().to_numpy(),
        )
        .dropna(subset="years")
    )
    histories: dict[object, pd.DataFrame] = dict(list(dated.groupby(get_participant_keys(dated).to_numpy())))
    if max((np.ptp(history["years"]) for history in histories.values()), default=0) > _MAX_FOLLOW_UP_YEARS:
        raise MegamorphError(
            f"The `time` column {time!r} spans over {_MAX_FOLLOW_UP_YEARS} years in one participant. If it counts "
            "months, weeks or days, put that word in the column's name."
        )
    return histories


def _find_baseline(scans: pd.DataFrame, scan_years: pd.Series, history: pd.DataFrame) -> tuple[str, float]:
    """Return the ID and the time of a participant's earliest scan.

    A scan without a time has that of its session. A single scan with neither is assigned to the first visit.
    """
    session_years = history.dropna(subset="session_id").groupby("session_id")["years"].min()
    scan_years = scan_years.fillna(scans["session_id"].map(session_years).astype(float))
    if scan_years.notna().any():
        return str(scan_years.idxmin()), float(scan_years.min())
    has_session = scans["session_id"].fillna("").ne("").all()  # A study's scan without a session has the empty one.
    if len(scans) > 1 or (has_session and len(session_years)):
        raise outcomes.UndeterminedOutcomeError("the scan has no time, and its session is not among the visits")
    return str(scans.index[0]), float(history["years"].min())


def _compute_outcome(outcome: str, years: np.ndarray, values: np.ndarray, horizon: float | None) -> object:
    if outcome == "rate":
        return outcomes.compute_rate_of_change(years, values, horizon)
    if outcome == "conversion":
        return outcomes.find_conversion_interval(years, values)
    assert horizon is not None
    return outcomes.get_value_at_horizon(years, values, horizon)
