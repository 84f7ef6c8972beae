"""Parsing of text cells as numbers, dates, categories and missing values."""

import datetime
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

# Numbers that commonly encode a missing value. The small ones are more often real values.
_LARGE_MISSING_CODES = (-99999, -9999, -8888, -7777, -999, -888, -777, -99, 999, 9999, 99999)
_SMALL_MISSING_CODES = (-88, -77, -9, -8, -7, -4, -1)

_MISSING_TOKENS = frozenset(
    {"", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "missing", ".", "-", "--", "?", "-999", "-9999", "-99999"}
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
_COMMON_MISSING_TOKENS = frozenset({"", "NA", "n/a", "N/A", "#N/A", "."})
_NUMERIC_MISSING_TOKENS = _MISSING_TOKENS | {"none", "unknown", "nd", "inf", "-inf", "infinity", "-infinity"}
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{grouping} ']\d{{3}})+)(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?"
    )
    for decimal, grouping in ((".", ","), (",", "."))
}
_DATE_PATTERN = re.compile(r"(\w{1,9})[-/. ]+(\w{1,9})[-/., ]+(\d{1,4})(?:[T ]\d\d?:\d\d.*)?")
_UNAMBIGUOUS_DATE_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_NUMERIC_DATE_FORMATS = ("%d %m %Y", "%m %d %Y", "%Y %m %d")
_FORMULA_PREFIX = re.compile(r"'*[=+\-@\t\r]")


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING_TOKENS


def escape_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA_PREFIX.match(value) else value


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `escape_formula` adds."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PREFIX.match(cell) else cell


def parse_number_candidates(cell: str) -> dict[str, float]:
    """Return the value of `cell` under each decimal mark that parses it.

    "1,234" has two different values, and non-numeric text has none.
    """
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").replace("\u2019", "'")
    return {
        decimal_mark: float(re.sub(rf"[^\deE+\-{decimal_mark}]", "", text).replace(decimal_mark, "."))
        for decimal_mark, pattern in _NUMBER_PATTERNS.items()
        if pattern.fullmatch(text)
    }


def detect_decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks of the cells that parse under exactly one mark."""
    return {next(iter(candidates)) for candidates in map(parse_number_candidates, set(cells)) if len(candidates) == 1}


def parse_plain_numbers(cells: Sequence[str], table_decimal_marks: set[str]) -> np.ndarray | None:
    """Parse a column that has one decimal mark and no thousands separators, or return None. This is the fast path."""
    text = "".join(cells)
    if "_" in text or (table_decimal_marks == {","} and "." in text):  # float("1_2") would be 12.
        return None
    if table_decimal_marks == {","}:
        cells = [cell.replace(",", ".") for cell in cells]
    try:
        return np.array(["nan" if cell in _COMMON_MISSING_TOKENS else cell for cell in cells], dtype=float)
    except ValueError:
        return None


def parse_numbers(cells: Sequence[str], table_decimal_marks: set[str]) -> np.ndarray | None:
    """Parse a column as floats, or return None if it contains text or is ambiguous.

    `table_decimal_marks` applies only if no cell of the column determines the decimal mark.
    """
    candidates_by_cell = {}
    for cell in set(cells):
        candidates_by_cell[cell] = parse_number_candidates(cell)
        if not candidates_by_cell[cell] and cell.casefold() not in _NUMERIC_MISSING_TOKENS:
            return None
    if not any(candidates_by_cell.values()) and not all(map(is_missing, candidates_by_cell)):
        return None
    column_decimal_marks = {
        next(iter(candidates)) for candidates in candidates_by_cell.values() if len(candidates) == 1
    }
    decimal_marks = column_decimal_marks or table_decimal_marks
    values = {}
    for cell, candidates in candidates_by_cell.items():
        if len(set(candidates.values())) < 2:
            values[cell] = next(iter(candidates.values()), np.nan)
        elif len(decimal_marks) == 1:
            values[cell] = candidates[next(iter(decimal_marks))]
        elif "," in cell:
            return None
        else:
            values[cell] = candidates["."]
    return np.array([values[cell] for cell in cells])


def has_ambiguous_points(cells: Sequence[str]) -> bool:
    """Return whether the points could be thousands separators, as in a column of 950, 1.020 and 1.204."""
    cells_with_point = [cell for cell in cells[:200] if "." in cell]
    if not cells_with_point or not all(re.fullmatch(r"-?[1-9]\d?\.\d{3}", cell) for cell in cells_with_point):
        return False
    return any(re.fullmatch(r"-?[1-9]\d\d", cell) and int(cell) not in _LARGE_MISSING_CODES for cell in cells)


def find_missing_codes(values: np.ndarray) -> list[int]:
    """Return the codes that cannot be real values: -9999 far from all others, or -1 among values well above zero."""
    if not (codes := _find_present_codes(values, _LARGE_MISSING_CODES + _SMALL_MISSING_CODES)):
        return []
    other_values = values[~np.isin(values, _LARGE_MISSING_CODES) & np.isfinite(values)]
    # With no other value to compare it to, a positive code such as 999 may be a measurement.
    large_codes = [
        code
        for code in codes
        if code in _LARGE_MISSING_CODES and (other_values / code < 1 / 3).all() and (code < 0 or other_values.size)
    ]
    distinct_values = np.unique(other_values[~np.isin(other_values, _SMALL_MISSING_CODES)])
    minimum = distinct_values[0] if len(distinct_values) > 2 else 0
    small_codes = [
        code for code in codes if code in _SMALL_MISSING_CODES and (minimum > 1 or (minimum == 1 and code != -1))
    ]
    return large_codes + small_codes


def find_possible_missing_codes(values: np.ndarray) -> list[int]:
    """Return the codes that may also be real values: -1 or -4 as the only negative numbers among many."""
    codes = _find_present_codes(values, _SMALL_MISSING_CODES)
    other_values = np.unique(values[~np.isin(values, codes) & np.isfinite(values)]) if codes else values[:0]
    return codes if len(other_values) > 4 and other_values[0] >= 0 else []


def _find_present_codes(values: np.ndarray, codes: Sequence[int]) -> list[int]:
    return [int(code) for code in np.unique(values[np.isin(values, codes)])]


def parse_date_candidates(cells: Iterable[str], *, allow_two_digit_years: bool = False) -> list[dict[str, str]]:
    """Return each distinct mapping of all `cells` to ISO dates: two if day and month could be swapped.

    Two-digit years span 1969 to 2068, which suits visit dates but not birth dates.
    """
    distinct_cells = set(cells)
    candidates: list[dict[str, str]] = []
    for numeric_format in _NUMERIC_DATE_FORMATS:
        formats = [*_UNAMBIGUOUS_DATE_FORMATS, numeric_format]
        if allow_two_digit_years:
            formats += [date_format.replace("%Y", "%y") for date_format in formats[1:]]
        with suppress(ValueError):
            iso_dates = {cell: _to_iso_date(cell, formats) for cell in distinct_cells}
            if iso_dates not in candidates:
                candidates.append(iso_dates)
    return candidates


def _to_iso_date(cell: str, formats: Sequence[str]) -> str:
    if match := _DATE_PATTERN.fullmatch(cell):
        for date_format in formats:
            with suppress(ValueError):
                return datetime.datetime.strptime(" ".join(match.groups()), date_format).date().isoformat()
    raise ValueError(f"{cell!r} is not a date")


def find_canonical_spellings(cells: Iterable[str]) -> dict[str, str]:
    """Map each category to its most frequent spelling, so that "Control" and "control." are one level."""
    counts = Counter(cells)
    canonical_by_key = {"true": "true", "false": "false"}
    spellings = {}
    for cell in sorted(counts, key=lambda cell: (-counts[cell], cell)):
        is_case_sensitive = re.fullmatch(r"(.)\1|.*[/\\].*", cell.casefold())  # Genotypes such as Aa, and paths.
        key = unicodedata.normalize("NFKC", cell).casefold().replace("\u2019", "'").removesuffix(".")
        spellings[cell] = cell if is_case_sensitive else canonical_by_key.setdefault(key, cell)
    return spellings
