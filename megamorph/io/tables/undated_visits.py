"""Matching of a scan to one of its participant's visits when neither their sessions nor their dates can be compared."""

from collections.abc import Mapping

import pandas as pd

from megamorph.io.tables.columns import AGE_ALIASES, find_column_by_alias

# An age may have been truncated to whole years.
_MAX_AGE_DIFFERENCE_YEARS = 1


def match_undated_visits(
    scans: pd.DataFrame, rows: pd.DataFrame, candidates: Mapping[str, list[int]], warnings: list[str]
) -> dict[str, list[int]]:
    """Select the visit at each scan's age among its candidate `rows`, if only one side has sessions."""
    scan_ages, row_ages = _read_ages(scans), _read_ages(rows)
    scan_has_session, row_has_session = (frame["session_id"].fillna("").ne("") for frame in (scans, rows))
    matches = {}
    for scan_id, indices in candidates.items():
        if len(indices) > 1 and (row_has_session[indices] != scan_has_session[scan_id]).all():
            differences = (row_ages[indices] - scan_ages[scan_id]).abs()
            if differences.nunique() > 1 and differences.min() < _MAX_AGE_DIFFERENCE_YEARS:
                matches[scan_id] = differences.index[differences == differences.min()].tolist()
    if matches:
        warnings.append(f"{len(matches)} scans were matched to the visit at the nearest age")
    return matches


def _read_ages(frame: pd.DataFrame) -> pd.Series:
    column = find_column_by_alias(frame, AGE_ALIASES)
    return pd.to_numeric(frame[column], errors="coerce") if column else pd.Series(float("nan"), frame.index)
