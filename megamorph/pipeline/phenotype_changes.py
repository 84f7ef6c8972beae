"""Comparison of a study's stored phenotypes with an updated copy. Both tables are indexed by scan ID."""

from collections.abc import Collection

import pandas as pd

from megamorph._utils.formatting import format_list, join_with_and
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import AGE_ALIASES, SEX_ALIASES, SITE_ALIASES, find_column_by_alias

# Unrelated participants differ in sex in half of the rows, whereas a correction affects few rows.
_MIN_CONFLICT_FRACTION = 0.25
_MAX_AGE_DIFFERENCE_YEARS = 1.0  # Ages may be rounded down to whole years.


def describe_changed_values(stored: pd.DataFrame, updated: pd.DataFrame) -> str | None:
    """Return how many values of `stored` differ in `updated`, by column, or None if none does."""
    counts, emptied_count = {}, 0
    for column in stored.columns.intersection(updated.columns):
        old_values = stored[column].dropna()
        new_values = updated[column].reindex(old_values.index)
        if count := int(_find_differences(old_values, new_values).sum()):
            counts[column] = count
            emptied_count += int(new_values.isna().sum())
    if not counts:
        return None
    total, details = sum(counts.values()), format_list(f"{column}: {count}" for column, count in counts.items())
    emptied = f", emptying {emptied_count}" if emptied_count else ""
    return f"{total} stored value{'s' if total > 1 else ''} ({details}){emptied}"


def check_same_participants(
    stored: pd.DataFrame, updated: pd.DataFrame, scan_ids: Collection[str], site_column: str | None
) -> None:
    """Raise if the site, sex or age of `scan_ids`, which receive new data, show that they are other participants."""
    conflicts: dict[str, pd.Index] = {}
    comparisons = (
        (site_column or find_column_by_alias(stored, SITE_ALIASES), _find_differences),
        (find_column_by_alias(stored, SEX_ALIASES), _find_sex_conflicts),
        (find_column_by_alias(stored, AGE_ALIASES), _find_age_conflicts),
    )
    for column, find_conflicts in comparisons:
        if column is None or column not in stored:
            continue
        values = pd.DataFrame({"old": stored[column], "new": updated[column]}).dropna()
        values = values[values.index.isin(list(scan_ids))]
        is_conflict = find_conflicts(values["old"], values["new"])
        if is_conflict.any() and is_conflict.mean() >= _MIN_CONFLICT_FRACTION:
            conflicts[column] = values.index[is_conflict]
    if conflicts:
        conflicting_ids = sorted(set().union(*conflicts.values()))
        raise MegamorphError(
            f"The study has other participants with the IDs {format_list(conflicting_ids)}: the input differs from the "
            f"stored {join_with_and(conflicts)}. Give each site's IDs a prefix. If they are the same participants, "
            "correct the phenotypes first, with `Study.ingest` of a table that has no column 'path'."
        )


def _find_differences(old_values: pd.Series, new_values: pd.Series) -> pd.Series:
    """Compare as numbers where possible, because one text cell turns a numeric column into text."""
    old_numbers, new_numbers = _to_numbers(old_values), _to_numbers(new_values)
    return (old_numbers != new_numbers) & (old_values.astype(str) != new_values.astype(str))


def _find_sex_conflicts(old_values: pd.Series, new_values: pd.Series) -> pd.Series:
    """Compare initials, so that "M" equals "male". A numeric code cannot be compared with a name."""
    old_initials, new_initials = (values.astype(str).str[0].str.lower() for values in (old_values, new_values))
    return (old_initials != new_initials) & (old_initials.str.isdigit() == new_initials.str.isdigit())


def _find_age_conflicts(old_values: pd.Series, new_values: pd.Series) -> pd.Series:
    return (_to_numbers(old_values) - _to_numbers(new_values)).abs() > _MAX_AGE_DIFFERENCE_YEARS


def _to_numbers(values: pd.Series) -> pd.Series:
    return pd.to_numeric(values, errors="coerce").astype(float)
