"""Matching of table rows to scans: by participant ID, then by image ID, by session, by date or by age."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from pathlib import Path

import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph._utils.types import Location
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.cohorts import (
    add_uk_biobank_demographics,
    get_adni_image_ids,
    get_oasis_session_days,
    get_oasis_visit_days,
    parse_adni_image_id,
)
from megamorph.io.tables.columns import (
    DATE_ALIASES,
    ID_COLUMNS,
    VISIT_DATE_ALIASES,
    find_column_by_alias,
    normalize_column_name,
    parse_date_column,
)
from megamorph.io.tables.identifiers import merge_duplicate_rows, normalize_participant_id, read_participant_table
from megamorph.io.tables.records import JoinResult, Table
from megamorph.io.tables.type_inference import unify_sex_labels
from megamorph.io.tables.undated_visits import match_undated_visits
from megamorph.io.tables.visit_ids import get_time_point, parse_visit_id

MAX_DAYS_TO_VISIT = 183

type _RowIndicesByScan = dict[str, list[int]]


def join_phenotypes(scans: pd.DataFrame, location: Location) -> JoinResult:
    """Read the table at `location` and join it to `scans`, as `join_rows` does."""
    table = read_participant_table(location, known_ids=[*scans.index, *scans["participant_id"]])
    return join_rows(scans, table, table_name=Path(location).name)


def join_rows(scans: pd.DataFrame, table: Table, *, table_name: str) -> JoinResult:
    """Add the columns of `table` to `scans`, which is indexed by scan ID and has participant_id and session_id.

    In a column that both have, the table's values take precedence. The result includes the table's warnings.
    """
    warnings = list(table.warnings)
    matched_rows, unmatched_rows = match_rows(scans, table.frame.drop(columns="path", errors="ignore"), warnings)
    report_unmatched(scans.drop(matched_rows.index), unmatched_rows, table_name, warnings, fatal=len(matched_rows) == 0)
    phenotypes = matched_rows.reindex(scans.index)
    scan_column_by_key = {normalize_column_name(column): column for column in scans.columns}
    shared_columns = {
        column: scan_column_by_key[key]
        for column in phenotypes.columns
        if (key := normalize_column_name(column)) in scan_column_by_key
    }
    joined = pd.concat([scans, phenotypes.drop(columns=list(shared_columns))], axis=1)
    for table_column, column in shared_columns.items():
        joined[column] = phenotypes[table_column].astype(object).fillna(scans[column]).infer_objects()
        joined[column] = unify_sex_labels(joined[column])
        if joined[column].dtype == object and joined[column].notna().any():
            raise MegamorphError(
                f"the column {column!r} has numbers for some scans and text for others in {table_name}"
            )
    return JoinResult(joined, warnings, scans.index.difference(matched_rows.index).tolist())


def match_rows(scans: pd.DataFrame, rows: pd.DataFrame, warnings: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the matched rows, indexed by scan ID and without their ID columns, and the unmatched rows.

    Messages for the user are appended to `warnings`.
    """
    numbered_rows = rows.reset_index(drop=True)
    translated_rows = _translate_row_ids(scans, numbered_rows)
    row_indices_by_scan, date_match_count = _match_visits(scans, translated_rows)
    row_indices_by_scan |= match_undated_visits(scans, translated_rows, row_indices_by_scan, warnings)
    scan_ids = [scan_id for scan_id, indices in row_indices_by_scan.items() for _ in indices]
    row_indices = [index for indices in row_indices_by_scan.values() for index in indices]
    values = numbered_rows.drop(columns=ID_COLUMNS).loc[row_indices]
    merged = merge_duplicate_rows(values.set_axis(pd.Index(scan_ids, name="id")))
    session_ids = scans["session_id"].reindex(merged.frame.index).map(_normalize_session_id)
    matched_rows = add_uk_biobank_demographics(merged.frame, session_ids)
    warnings += merged.warnings
    if date_match_count:
        warnings.append(f"{date_match_count} scans were matched to the nearest visit within {MAX_DAYS_TO_VISIT} days")
        scan_column, visit_column = (find_column_by_alias(frame, DATE_ALIASES) for frame in (scans, rows))
        if scan_column and visit_column and normalize_column_name(scan_column) == normalize_column_name(visit_column):
            # Otherwise the visit date would replace the scan date.
            matched_rows = matched_rows.rename(columns={visit_column: "date_of_visit"})
    return matched_rows, rows[~numbered_rows.index.isin(row_indices)]


def report_unmatched(
    scans: pd.DataFrame, rows: pd.DataFrame, table_name: str, warnings: list[str], *, fatal: bool
) -> None:
    """Append the unmatched `scans` and `rows` to `warnings`, or raise an error about them if `fatal`."""
    row_ids = rows["participant_id"].unique().tolist()
    hint = _explain_mismatch(scans["participant_id"].tolist(), row_ids)
    if fatal:
        raise MegamorphError(
            f"no row of {table_name} matches a scan: its IDs are {format_list(row_ids, 3)}, "
            f"and the scans are {format_list(scans.index, 3)}{hint}"
        )
    if len(scans):
        warnings.append(f"{len(scans)} scans have no row in {table_name}: {format_list(scans.index, 50)}{hint}")
    if row_ids:
        warnings.append(f"{len(row_ids)} IDs in {table_name} have rows with no scan: {format_list(row_ids, 50)}")


def _normalize_session_id(session_id: object) -> str | None:
    # Leading zeros are dropped: spreadsheets turn session 01 into 1, and no participant has both.
    if isinstance(session_id, str) and session_id:
        return re.sub(r"^(ses-)?(mr(?=\d))?0*", "", session_id.casefold())  # OASIS-2's session MR1 is its visit 1.
    return None


def _translate_row_ids(scans: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """Rewrite each ID that no scan has, such as sub-01_ses-02_T1w, as the time point or the visit that it names."""
    scan_keys = set(map(normalize_participant_id, [*scans.index, *scans["participant_id"]]))
    ids = []
    for row_id, session_id in zip(rows["participant_id"], rows["session_id"], strict=True):
        key = next(
            (key for key in (row_id, get_time_point(row_id)) if normalize_participant_id(key) in scan_keys), None
        )
        visit = None if key else parse_visit_id(row_id)
        if visit and normalize_participant_id(visit.participant_id) in scan_keys:
            ids.append((visit.participant_id, visit.session_id or session_id))
        else:
            ids.append((key or row_id, session_id))
    return pd.concat([pd.DataFrame(ids, rows.index, ID_COLUMNS, "str"), rows.drop(columns=ID_COLUMNS)], axis=1)


def _match_image_ids(scans: pd.DataFrame, rows: pd.DataFrame) -> _RowIndicesByScan:
    """Return the row indices of the scans whose file name has an ADNI image ID that the table lists."""
    image_ids, indices_by_image = get_adni_image_ids(rows), defaultdict(list)
    for index, image_id in zip(image_ids.index.tolist(), image_ids, strict=True):
        indices_by_image[image_id].append(index)
    return {
        scan_id: indices for scan_id in scans.index if (indices := indices_by_image.get(parse_adni_image_id(scan_id)))
    }


def _match_visits(scans: pd.DataFrame, rows: pd.DataFrame) -> tuple[_RowIndicesByScan, int]:
    """Return the row indices of each scan, and the number of scans that were matched by date."""
    image_matches = _match_image_ids(scans, rows)
    image_row_indices = {index for indices in image_matches.values() for index in indices}
    indices_by_participant = defaultdict(list)
    for index, participant_id in enumerate(rows["participant_id"]):
        indices_by_participant[normalize_participant_id(participant_id)].append(index)
    row_sessions = [_normalize_session_id(session_id) for session_id in rows["session_id"]]
    scanned_sessions = {
        (normalize_participant_id(participant_id), _normalize_session_id(session_id))
        for _, participant_id, session_id in scans[ID_COLUMNS].itertuples()
    }
    has_repeats = any(len(indices) > 1 for indices in indices_by_participant.values())
    visit_days = get_oasis_visit_days(rows)
    has_visit_times = not visit_days.empty or bool(find_column_by_alias(rows, VISIT_DATE_ALIASES))
    has_visits = has_repeats or has_visit_times or any(session is not None for session in row_sessions)
    matches: _RowIndicesByScan = {}
    date_candidates: _RowIndicesByScan = {}
    for scan_id, participant_id, session_id in scans[ID_COLUMNS].itertuples():
        ids = [scan_id, get_time_point(scan_id), participant_id, *re.findall(r"^sub-[^_]+", participant_id)]
        keys = map(normalize_participant_id, ids)
        key = next((key for key in keys if key in indices_by_participant), None)
        indices = indices_by_participant[key] if key else []
        session = _normalize_session_id(session_id)
        scan_keys = set(map(normalize_participant_id, ids[:2])) - {normalize_participant_id(participant_id)}
        if scan_id in image_matches:
            matches[scan_id] = image_matches[scan_id]
        elif session is not None and key in scan_keys:
            matches[scan_id] = indices
        elif session is not None and (session_indices := [i for i in indices if row_sessions[i] == session]):
            matches[scan_id] = session_indices
        else:
            matches[scan_id] = [
                i for i in indices if (session is None or row_sessions[i] is None) and i not in image_row_indices
            ]
            # A row whose session has a scan of its own is not available to other scans.
            available = [
                i for i in indices if row_sessions[i] is None or (key, row_sessions[i]) not in scanned_sessions
            ]
            if available and has_visits:
                date_candidates[scan_id] = available
    date_matches = _match_nearest_days(date_candidates, get_oasis_session_days(scans).to_dict(), visit_days.to_dict())
    undated_candidates = {
        scan_id: indices for scan_id, indices in date_candidates.items() if scan_id not in date_matches
    }
    scan_column, visit_column = find_column_by_alias(scans, DATE_ALIASES), find_column_by_alias(rows, DATE_ALIASES)
    if undated_candidates and scan_column and visit_column:
        date_matches |= _match_nearest_days(
            undated_candidates, _parse_days(scans, scan_column), _parse_days(rows, visit_column)
        )
    return matches | date_matches, sum(map(bool, date_matches.values()))


def _parse_days(frame: pd.DataFrame, date_column: str) -> Mapping[Hashable, float]:
    return (parse_date_column(frame, date_column) - pd.Timestamp(0)).dt.days.dropna().to_dict()


def _match_nearest_days(
    candidates: _RowIndicesByScan, scan_days: Mapping[Hashable, float], visit_days: Mapping[Hashable, float]
) -> _RowIndicesByScan:
    """Select each dated scan's candidate rows that are nearest in time. A tie goes to the earlier visit."""
    matches = {}
    for scan_id, indices in candidates.items():
        offsets = {i: visit_days[i] - scan_days[scan_id] for i in indices if i in visit_days and scan_id in scan_days}
        if offsets:
            nearest = min(offsets.values(), key=lambda offset: (abs(offset), offset))
            is_in_range = abs(nearest) <= MAX_DAYS_TO_VISIT
            matches[scan_id] = [index for index, offset in offsets.items() if offset == nearest and is_in_range]
    return matches


def _explain_mismatch(scan_participant_ids: list[str], row_ids: list[str]) -> str:
    """Return a parenthetical hint about the first ID that nearly matches a row, or an empty string."""
    row_id_by_unpadded_key = {normalize_participant_id(row_id).lstrip("0"): row_id for row_id in row_ids}
    for participant_id in scan_participant_ids:
        key = normalize_participant_id(participant_id)
        if row_id := row_id_by_unpadded_key.get(key.lstrip("0")):
            if normalize_participant_id(row_id) == key:
                return f" ({participant_id} is in both, but no session matches and no dates are close enough)"
            return f" ({participant_id} and {row_id} differ in leading zeros, which a spreadsheet may have dropped)"
    return ""
