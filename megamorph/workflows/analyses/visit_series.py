"""The series of dated visits from which `change` measures each participant's yearly change."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import find_column
from megamorph.workflows.cohort.record import Cohort
from megamorph.workflows.cohort.visits import find_date_column, get_participant_keys, parse_visit_years

# One day, less a margin for round-off.
_MIN_SPAN_YEARS = 1 / 365.25 - 1e-9
_MAX_SPAN_YEARS = 60


@dataclass(frozen=True)
class VisitSeries:
    """The participants who have several usable visits.

    Attributes
    ----------
    time_column
        The column from which the times were read.
    years
        By the ID of each participant's first scan, the sorted times of all their scans, indexed by scan ID.
    excluded
        The reason why each other scan is in no series.
    """

    time_column: str
    years: dict[str, pd.Series]
    excluded: dict[str, str]


def find_visit_series(cohort: Cohort, time: str | None) -> VisitSeries:
    """Group the cohort's scans by participant, with times from the column `time` or else from a date column."""
    table = cohort.table
    has_images = table.index.isin(cohort.snapshot.list_completed_scans("register"))
    excluded = dict.fromkeys(table.index[~has_images], "only its features are in this study")
    table = table[has_images]
    has_other_visits = get_participant_keys(table).duplicated(keep=False)
    excluded |= dict.fromkeys(table.index[~has_other_visits], "the person's only usable scan")
    table = table[has_other_visits]
    if table.empty:
        raise MegamorphError(
            "No participant has more than one usable scan. Visits share a participant_id and differ in session_id."
        )
    time_column = find_date_column(table) if time is None else find_column(table, time)
    if time_column is None:
        raise MegamorphError(
            "The visits have no dates. Add a column named 'date', or set `time` to a column of dates, ages or years."
        )
    years = parse_visit_years(table, time_column)
    if years.isna().any():
        raise MegamorphError(
            f"These visits have no {time_column}: {format_list(years.index[years.isna()])}. Add their values, or "
            "exclude them with `where`."
        )

    series = {}
    for _, visit_years in years.groupby(get_participant_keys(table)):
        span = np.ptp(visit_years)
        if span > _MAX_SPAN_YEARS:
            raise MegamorphError(
                f"By the column {time_column!r}, {format_list(visit_years.index)} span {span:.0f} years. Numbers are "
                "read as years, unless the column's name contains days, weeks or months."
            )
        if span < _MIN_SPAN_YEARS:
            excluded |= dict.fromkeys(visit_years.index, f"the person's visits all have the same {time_column}")
        else:
            series[str(visit_years.idxmin())] = visit_years.sort_values(kind="stable")
    if not series:
        raise MegamorphError(f"Each participant's visits all have the same {time_column}, so there is no yearly rate.")
    return VisitSeries(time_column, series, excluded)
