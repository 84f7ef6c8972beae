"""Conversion of text columns to integers, floats, dates and categories."""

import datetime
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph.io.tables.cells import (
    detect_decimal_marks,
    find_canonical_spellings,
    find_missing_codes,
    find_possible_missing_codes,
    has_ambiguous_points,
    is_missing,
    parse_date_candidates,
    parse_numbers,
    parse_plain_numbers,
    unescape_formula,
)
from megamorph.io.tables.columns import (
    DATE_ALIASES,
    PARTICIPANT_ALIASES,
    SESSION_ALIASES,
    SEX_ALIASES,
    normalize_column_name,
)
from megamorph.io.tables.records import Table
from megamorph.io.tables.sheet import Sheet

_MAX_MAGNITUDE = 1e30  # Some programs write their largest float for a missing value.
_DIGIT_IDENTIFIER = re.compile(r"0\d{2,}|\d{16,}")  # Zero-padded, or too long for a float to represent exactly.
_SEX_BY_LABEL = {"m": "m", "male": "m", "man": "m", "f": "f", "female": "f", "woman": "f"}
_DATE_COLUMN_NAME = re.compile(r"(?<![a-z])(birth|exam|scan|visit)?(date|dob)(?![a-z])|(?-i:[a-z]Date)", re.IGNORECASE)
_SERIAL_DATE = re.compile(r"([1-9]\d{3,4})(?:[.,]\d+(?:e0)?)?")
_SERIAL_DATE_EPOCH = datetime.date(1899, 12, 30)
# 1980 to 2099. Stata, SAS and R count days from 1960 or 1970, so their recent dates are below this range.
_RECENT_SERIAL_DATES = range(29221, 73051)
_SERIAL_DATES = range(2200, 73051)  # Smaller numbers may be years.


def infer_column_types(sheet: Sheet, *, text_columns: Collection[str] = ()) -> Table:
    """Convert each column to int64, float64 or text.

    IDs, paths and `text_columns` are not converted. Dates become ISO text, and missing values become NaN. An
    ambiguous column stays text, and `check_column` reports why if the column is used.
    """
    text_keys = {*PARTICIPANT_ALIASES, *SESSION_ALIASES, "path", *map(normalize_column_name, text_columns)}
    inferred = {name: cells for name, cells in sheet.columns.items() if normalize_column_name(name) not in text_keys}
    serial_dates = _convert_serial_dates(inferred)
    inferred |= serial_dates
    sample = [cell for cells in inferred.values() for cell in cells[:100]]
    decimal_marks = detect_decimal_marks(sample) if any("," in cell for cell in sample) else set()
    columns_by_warning: dict[str, list[str]] = defaultdict(list)
    if serial_dates:
        columns_by_warning["numbers were read as Excel's serial dates in"] = list(serial_dates)
    columns = {
        unescape_formula(name): (
            _convert_column(name, inferred[name], decimal_marks, columns_by_warning)
            if name in inferred
            else _to_text(cells)
        )
        for name, cells in sheet.columns.items()
    }
    warnings = [f"{warning} {format_list(names)}" for warning, names in columns_by_warning.items()]
    return Table(pd.DataFrame(columns), sheet.warnings + warnings)


def unify_sex_labels(values: pd.Series, preferred_labels: Collection[str] = ()) -> pd.Series:
    """In a column of sex, give M, male and man one spelling: one of `preferred_labels`, or the most frequent."""
    if normalize_column_name(str(values.name)) not in SEX_ALIASES or values.dtype != "str":
        return values
    counts = Counter(values.dropna())
    label_by_sex: dict[str, str] = {}
    spellings = {}
    for label in [*preferred_labels, *sorted(counts, key=lambda label: (-counts[label], label))]:
        if sex := _SEX_BY_LABEL.get(str(label).casefold().removesuffix(".")):
            spellings[label] = label_by_sex.setdefault(sex, label)
    return values.replace(spellings)


def _convert_serial_dates(columns: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """Return the columns that are named like dates and contain Excel's day numbers, with those as ISO dates.

    Dates of birth are converted only beside a column of recent dates, which shows that the epoch is Excel's.
    """
    days_by_column = {}
    for name, cells in columns.items():
        if _DATE_COLUMN_NAME.search(name) or normalize_column_name(name) in DATE_ALIASES:
            days = {cell: int(match[1]) for cell in set(cells) if (match := _SERIAL_DATE.fullmatch(cell))}
            other_cells = [cell for cell in set(cells) - days.keys() if not is_missing(cell)]
            if days and all(day in _SERIAL_DATES for day in days.values()) and parse_date_candidates(other_cells):
                days_by_column[name] = days
    if not any(min(days.values()) in _RECENT_SERIAL_DATES for days in days_by_column.values()):
        return {}
    return {
        name: tuple(
            str(_SERIAL_DATE_EPOCH + datetime.timedelta(days[cell])) if cell in days else cell for cell in columns[name]
        )
        for name, days in days_by_column.items()
    }


def _to_text(cells: Sequence[str]) -> pd.Series:
    distinct_cells = set(cells)
    # Beside "+", as in amyloid status, a dash is a level and not a missing value.
    dash_levels = {"-", "--"} if "+" in distinct_cells or "'+" in distinct_cells else set()
    values = {cell: unescape_formula(cell) for cell in distinct_cells if cell in dash_levels or not is_missing(cell)}
    return pd.Series([values.get(cell) for cell in cells], dtype="str")


def _to_dates_or_categories(cells: Sequence[str]) -> pd.Series:
    text = _to_text(cells)
    values = text.dropna().tolist()
    dates = parse_date_candidates(values)
    return text.map(dates[0] if len(dates) == 1 else find_canonical_spellings(values)).astype("str")


def _convert_column(
    name: str, cells: Sequence[str], decimal_marks: set[str], columns_by_warning: dict[str, list[str]]
) -> pd.Series:
    """Convert one column, and add its name to `columns_by_warning` under each warning that applies to it."""
    if all(cell.isdigit() or is_missing(cell) for cell in cells) and any(map(_DIGIT_IDENTIFIER.fullmatch, cells)):
        return _to_text(cells)
    if not decimal_marks and has_ambiguous_points(cells):
        return _to_text(cells)
    numbers = parse_plain_numbers(cells, decimal_marks)
    if numbers is None:
        numbers = parse_numbers(cells, decimal_marks)
    if numbers is None:
        return unify_sex_labels(_to_dates_or_categories(cells).rename(name))
    for code in find_missing_codes(numbers):
        is_code = numbers == code
        columns_by_warning[f"{code} was read as missing in"].append(f"{name} ({np.count_nonzero(is_code)} rows)")
        numbers[is_code] = np.nan
    for code in find_possible_missing_codes(numbers):
        columns_by_warning[f"{code} could be a missing-value code, but was read as a number in"].append(name)
    if (is_too_large := np.abs(numbers) > _MAX_MAGNITUDE).any():
        columns_by_warning[f"infinity and numbers beyond {_MAX_MAGNITUDE:g} were read as missing in"].append(name)
        numbers[is_too_large] = np.nan
    is_integer = (np.abs(numbers) < 2**53).all() and (numbers % 1 == 0).all()
    return pd.Series(numbers.astype(np.int64) if is_integer else numbers)
