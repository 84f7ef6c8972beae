"""Lookup of columns by name, and validation of their content."""

import difflib
import re
import unicodedata
from collections.abc import Sequence

import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.cells import parse_date_candidates, parse_number_candidates

ID_COLUMNS = ["participant_id", "session_id"]

# Conventional names of standard columns, as `normalize_column_name` returns them, in decreasing priority.
PARTICIPANT_ALIASES = ("participantid", "participant", "subjectid", "subjid", "subid", "subject", "ptid", "eid", "id")
SESSION_ALIASES = ("sessionid", "session", "ses", "visitid", "visit", "viscode")
SITE_ALIASES = tuple(
    prefix + noun + suffix
    for noun in ("site", "centre", "center", "scanner", "institution", "hospital")
    for prefix in ("", "scan", "scanning", "mri", "imaging", "acquisition", "study", "assessment")
    for suffix in ("", "id", "name", "code", "number", "no", "label")
)
AGE_ALIASES = (
    *("age", "ageatscan", "ageatvisit", "ageatmri", "scanage", "mriage", "interviewage"),
    *("ageyears", "ageinyears", "ageyrs", "ageinyrs", "agemonths", "ageinmonths"),
)
SEX_ALIASES = ("sex", "gender", "ptgender", "sexid", "sexatbirth", "biologicalsex", "m/f")
FAMILY_ALIASES = (
    *("familyid", "family", "famid", "fid", "relfamilyid", "familynumber", "familycode", "pedigreeid", "pedigree"),
    *("twinpairid", "twinpair", "pairid", "twinid", "sibshipid", "sibship", "householdid", "household", "motherid"),
)
DIAGNOSIS_ALIASES = ("diagnosis", "dx", "dxgroup", "group")
VISIT_DATE_ALIASES = ("visitdate", "visdate", "examdate", "assessmentdate")
DATE_ALIASES = (
    *("scandate", "mridate", "acqtime", "acqdate", "acquisitiondate", "studydate"),
    *VISIT_DATE_ALIASES,
    *("sessiondate", "date"),
)

_UNIT_PATTERN = re.compile(r"\(.*\)$|\[.*\]$")


def normalize_column_name(name: str) -> str:
    """Fold case and remove separators, so that "Participant ID" and "participant_id" compare equal."""
    return re.sub(r"[\s_.\-]+", "", unicodedata.normalize("NFC", name)).casefold()


def split_column_name(name: str) -> list[str]:
    """Return the lower-case words of a name, which separators or changes to upper case delimit."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def find_column(frame: pd.DataFrame, name: str) -> str:
    """Return the column of `frame` that matches `name`, ignoring case, spaces, dots, dashes and underscores."""
    if name in frame.columns:
        return name
    columns = [str(column) for column in frame.columns]
    key = normalize_column_name(name)
    matches = [column for column in columns if normalize_column_name(column) == key]
    if len(matches) > 1:
        raise MegamorphError(f"the column name {name!r} is ambiguous: it matches {format_list(matches)}")
    if not matches:
        column_by_key = {normalize_column_name(column): column for column in columns}
        suggestions = [column_by_key[close_key] for close_key in difflib.get_close_matches(key, column_by_key)]
        hint = f"did you mean {format_list(suggestions)}?" if suggestions else f"the columns are {format_list(columns)}"
        raise MegamorphError(f"there is no column {name!r}; {hint}")
    return matches[0]


def find_columns_by_alias(frame: pd.DataFrame, aliases: Sequence[str]) -> list[str]:
    """Return the columns of `frame` that match `aliases`, in their order. A unit, as in "Age (years)", is ignored."""
    column_by_key = {normalize_column_name(_UNIT_PATTERN.sub("", column)): column for column in frame.columns}
    column_by_key |= {normalize_column_name(column): column for column in frame.columns}
    return [column_by_key[alias] for alias in aliases if alias in column_by_key]


def find_column_by_alias(frame: pd.DataFrame, aliases: Sequence[str]) -> str | None:
    """Return the column of `frame` that matches the earliest of `aliases`, or None."""
    return next(iter(find_columns_by_alias(frame, aliases)), None)


def find_demographic_columns(frame: pd.DataFrame) -> list[str]:
    """Return whichever of the age, sex and diagnosis columns `frame` has."""
    columns = (find_column_by_alias(frame, aliases) for aliases in (AGE_ALIASES, SEX_ALIASES, DIAGNOSIS_ALIASES))
    return [column for column in columns if column]


def check_column(frame: pd.DataFrame, name: str) -> str:
    """Find a target or covariate column, and raise if it contains numbers that could not be parsed.

    Such a column has a text type, and would otherwise be modeled as categorical.
    """
    column = find_column(frame, name)
    if pd.api.types.is_numeric_dtype(frame[column]):
        return column
    cells = frame[column].dropna().astype(str)
    numbers = [parse_number_candidates(cell) for cell in cells]
    non_numeric = [
        (row, cell) for (row, cell), candidates in zip(cells.items(), numbers, strict=True) if not candidates
    ]
    if 0 < len(non_numeric) <= len(cells) / 2:
        row, cell = non_numeric[0]
        raise MegamorphError(
            f"the column {column!r} contains numbers, but also {cell!r} (row {row}); "
            "correct that cell or leave it empty"
        )
    ambiguous = [cell for cell, candidates in zip(cells, numbers, strict=True) if len(set(candidates.values())) > 1]
    if ambiguous and not non_numeric:
        raise MegamorphError(
            f"in the column {column!r}, the separator in {ambiguous[0]!r} could be a decimal mark or a thousands "
            "separator; save the table with decimal points and no thousands separators"
        )
    return column


def parse_date_column(frame: pd.DataFrame, name: str) -> pd.Series:
    """Return a column as datetimes, or raise if a cell is not a date or the order of day and month is ambiguous."""
    values = frame[find_column(frame, name)]
    text = values.astype(str).str.replace(r"^((?:19|20)\d\d)(\d\d)(\d\d)(?:\.0)?$", r"\1-\2-\3", regex=True)
    cells = text.dropna()
    candidates = parse_date_candidates(cells, allow_two_digit_years=True)
    if len(candidates) != 1:
        invalid = next((cell for cell in cells if not parse_date_candidates([cell], allow_two_digit_years=True)), None)
        cause = f"{invalid!r} is not a full date" if invalid else f"day and month could be swapped in {cells.iloc[0]!r}"
        raise MegamorphError(f"in the column {name!r}, {cause}; write dates as 2024-01-31")
    return pd.to_datetime(text.map(candidates[0]))
