"""The participants behind a table's rows, and the times of their visits."""

from contextlib import suppress

import numpy as np
import pandas as pd

from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import (
    AGE_ALIASES,
    DATE_ALIASES,
    find_column,
    find_column_by_alias,
    normalize_column_name,
    parse_date_column,
)
from megamorph.io.tables.identifiers import normalize_participant_id

_UNITS_PER_YEAR = {"month": 12, "week": 52.18, "day": 365.25}
_SESSION_ALIASES = ("viscode", "visit", "session")
_BASELINE_CODES = ("bl", "sc", "baseline")
# Numbers in this range are dates in the form YYYYMMDD.
_NUMERIC_DATE_RANGE = (19000101, 21000101)


def get_participant_keys(table: pd.DataFrame) -> pd.Series:
    """Return each row's participant ID, normalized so that different spellings of one ID are equal."""
    return table["participant_id"].map(normalize_participant_id)


def find_date_column(table: pd.DataFrame) -> str | None:
    """Return the first column that is named like a date and is not empty."""
    return find_column_by_alias(table.dropna(axis=1, how="all"), DATE_ALIASES)


def parse_visit_years(table: pd.DataFrame, time_column: str) -> pd.Series:
    """Return each row's time in years.

    The column may hold dates, visit codes such as bl and m12, or numbers. Numbers are years, unless the name of the
    column contains month, week or day.
    """
    values = table[
        "session_id" if normalize_column_name(time_column) in _SESSION_ALIASES else find_column(table, time_column)
    ]
    if pd.api.types.is_numeric_dtype(values) and not values.dropna().between(*_NUMERIC_DATE_RANGE).all():
        return values / next((count for unit, count in _UNITS_PER_YEAR.items() if unit in time_column.lower()), 1)
    codes = values.astype(str).str.lower().replace(dict.fromkeys(_BASELINE_CODES, "m0"))
    months = codes.str.extract(r"^m?(\d{1,3})$")[0].astype(float)
    if months.notna().equals(values.notna()) and codes.str.startswith("m").any():
        return months / _UNITS_PER_YEAR["month"]
    return (parse_date_column(table, str(values.name)) - pd.Timestamp(0)) / pd.Timedelta(days=_UNITS_PER_YEAR["day"])


def find_first_visits(table: pd.DataFrame) -> np.ndarray:
    """Return a mask of each participant's earliest row: by date, then age, then session ID in natural order."""
    participants = get_participant_keys(table)
    if not participants.duplicated().any():
        return np.ones(len(table), bool)
    sort_keys = {"participant": participants}
    for column in filter(None, (find_date_column(table), find_column_by_alias(table, AGE_ALIASES))):
        with suppress(MegamorphError):  # The column cannot be parsed as times.
            years = parse_visit_years(table, column)
            # A participant with an undated visit is ordered by the next key.
            sort_keys[column] = years.where(years.notna().groupby(participants).transform("all"))
    session_ids = table["session_id"].astype(str)
    sort_keys["session"] = session_ids.str.replace(r"\d+", lambda digits: digits[0].zfill(12), regex=True)
    first_scan_ids = pd.DataFrame(sort_keys).sort_values(list(sort_keys)).drop_duplicates("participant").index
    return table.index.isin(first_scan_ids)
