"""Participant, session and scan IDs: finding them in a table, normalizing them and checking them."""

import re
from collections.abc import Collection

import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph._utils.types import Location
from megamorph.exceptions import MegamorphError
from megamorph.io.images.formats import get_image_stem
from megamorph.io.paths import get_parent, is_url, to_absolute_location
from megamorph.io.tables.cells import parse_number_candidates
from megamorph.io.tables.cohorts import clear_adni_missing_codes, convert_adni_baseline_age, is_adni_table
from megamorph.io.tables.columns import (
    ID_COLUMNS,
    PARTICIPANT_ALIASES,
    SESSION_ALIASES,
    find_column,
    find_column_by_alias,
    normalize_column_name,
)
from megamorph.io.tables.read import read_sheet
from megamorph.io.tables.records import Table
from megamorph.io.tables.sheet import Sheet
from megamorph.io.tables.type_inference import infer_column_types
from megamorph.io.tables.visit_ids import split_visit_ids

MAX_ID_BYTES = 200

_UNSAFE_FILE_NAME_CHARACTER = re.compile(r'^[.\-]|[\x00-\x1f\x7f/\\:*?"<>|%]')
# The header of the ID column in the output of asegstats2table and aparcstats2table.
_FREESURFER_ID_HEADER = re.compile(r"Measure:\w+|[lr]h\.[\w.]+\.(thickness|area|volume|meancurv)", re.IGNORECASE)
_CAT12_ID_HEADER = "names"


def to_file_stem(scan_id: str) -> str:
    """Percent-encode the characters that are unsafe in a file name, so that distinct IDs give distinct names."""
    return _UNSAFE_FILE_NAME_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", scan_id)


def normalize_participant_id(participant_id: str) -> str:
    """Fold case and remove a "sub-" prefix, for comparison. Leading zeros are significant and are kept."""
    return participant_id.casefold().removeprefix("sub-")


def read_participant_table(
    location: Location,
    *,
    id_column: str | None = None,
    file_columns: Collection[str] = (),
    known_ids: Collection[str] = (),
) -> Table:
    """Read a table into the form of `build_participant_table`. Duplicate rows are kept.

    If `id_column` is None and several columns could contain the IDs, the one that matches most `known_ids` is used.
    """
    sheet = read_sheet(location)
    if id_column:
        column = find_column(pd.DataFrame(columns=list(sheet.columns)), id_column)
    elif (detected_column := _detect_id_column(sheet, known_ids)) is not None:
        column = detected_column
    else:
        raise MegamorphError(
            f"{location}: there is no column 'participant_id'; the columns are {format_list(sheet.columns)}"
        )
    base_directory = get_parent(to_absolute_location(location))
    return build_participant_table(sheet, id_column=column, base_directory=base_directory, file_columns=file_columns)


def build_participant_table(
    sheet: Sheet, *, id_column: str, base_directory: str, file_columns: Collection[str] = ()
) -> Table:
    """Return typed rows whose first columns are participant_id and session_id. Rows without an ID are dropped.

    Relative paths are resolved against `base_directory` in the column `path`, in `file_columns`, and in any column
    that contains only image file names.
    """
    is_adni = is_adni_table(sheet)
    typed = infer_column_types(
        clear_adni_missing_codes(sheet) if is_adni else sheet, text_columns=[id_column, *file_columns]
    )
    frame, warnings = typed.frame, list(typed.warnings)
    session_column = find_column_by_alias(frame.drop(columns=id_column), SESSION_ALIASES)
    ids = pd.DataFrame(
        {
            "participant_id": _restore_text_ids(frame[id_column]),
            "session_id": _restore_text_ids(frame[session_column]) if session_column else None,
        }
    )
    frame = frame.drop(columns=[id_column, *ID_COLUMNS, session_column], errors="ignore")
    frame = frame.rename(columns={find_column_by_alias(frame, ("path",)): "path"})
    file_keys = {"path", *map(normalize_column_name, file_columns)}
    for column in (name for name, dtype in frame.dtypes.items() if dtype == "str"):
        cells = frame[column].dropna()
        if normalize_column_name(str(column)) in file_keys or all(get_image_stem(cell) for cell in cells):
            frame[column] = cells.map(lambda cell: _resolve_path(cell, base_directory)).astype("str")
    frame = pd.concat([ids.astype("str"), frame], axis=1)
    has_no_id = frame["participant_id"].isna()
    if has_no_id.all():
        raise MegamorphError(f"the column {id_column!r} contains no IDs")
    if has_no_id.any():
        warnings.append(f"{has_no_id.sum()} rows have no {id_column} and were skipped")
    frame = frame[~has_no_id]
    return Table(convert_adni_baseline_age(frame, warnings) if is_adni else frame, warnings)


def index_by_scan_id(frame: pd.DataFrame) -> Table:
    """Index rows by scan ID, and merge the rows that share one.

    The ID is "<participant_id>_<session_id>" or "<participant_id>", unless the index is already named "id". A
    participant_id that names a visit, such as sub-01_ses-02, is then split into its participant and session.
    """
    participant_keys = frame["participant_id"].map(normalize_participant_id)
    participant_ids = frame["participant_id"].groupby(participant_keys).transform("first")
    is_indexed = frame.index.name == "id"
    scan_ids = frame.index if is_indexed else (participant_ids + "_" + frame["session_id"]).fillna(participant_ids)
    scans = frame.assign(participant_id=participant_ids).set_axis(pd.Index(scan_ids, name="id"))
    check_scan_ids(
        scans.drop_duplicates([*ID_COLUMNS, "path"]) if "path" in scans else scans[~scans.index.duplicated()]
    )
    merged = merge_duplicate_rows(scans)
    linked = _link_visits(merged.frame)
    return Table(linked.frame, merged.warnings + linked.warnings)


def _link_visits(scans: pd.DataFrame) -> Table:
    visits = pd.DataFrame(split_visit_ids(scans["participant_id"].tolist()), scans.index, ID_COLUMNS, "str")
    is_split = visits["participant_id"] != scans["participant_id"]
    if not is_split.any():
        return Table(scans, [])
    participant_ids = visits["participant_id"]
    warning = (
        f"{is_split.sum()} IDs name visits of {participant_ids[is_split].nunique()} participants: "
        f"{scans['participant_id'][is_split].iloc[0]} belongs to {participant_ids[is_split].iloc[0]}"
    )
    session_ids = scans["session_id"].fillna(visits["session_id"])
    return Table(scans.assign(participant_id=participant_ids, session_id=session_ids), [warning])


def check_scan_ids(scans: pd.DataFrame) -> None:
    """Raise unless each ID in the index of `scans` can name its own file, even on a case-insensitive file system."""
    duplicates = scans[scans.index.str.casefold().duplicated(keep=False)].sort_index()
    if not duplicates.empty:
        details = duplicates["path"] if "path" in duplicates else duplicates["session_id"]
        descriptions = [f"{scan_id} ({detail})" for scan_id, detail in details.items()]
        raise MegamorphError(
            f"different scans have the same ID: {format_list(descriptions)}. "
            "Provide a table in which each has its own participant_id or session_id"
        )
    for scan_id in scans.index:
        if len(to_file_stem(scan_id).encode(errors="replace")) > MAX_ID_BYTES:
            raise MegamorphError(f"the ID {scan_id[:40]!r}... exceeds the limit of {MAX_ID_BYTES} bytes")


def merge_duplicate_rows(frame: pd.DataFrame) -> Table:
    """Merge the rows that share an index value. Conflicting values become missing, as neither can be trusted."""
    if frame.index.is_unique:
        return Table(frame, [])
    groups = frame.groupby(level=0, sort=False)
    conflicts = groups.nunique() > 1
    if conflicts.filter(ID_COLUMNS).any(axis=None):
        colliding_ids = conflicts.index[conflicts[ID_COLUMNS].any(axis=1)]
        raise MegamorphError(f"different participants and sessions give the same ID: {format_list(colliding_ids)}")
    duplicate_ids = frame.index[frame.index.duplicated()].unique()
    warnings = [f"these IDs have several rows, which were merged: {format_list(duplicate_ids, 50)}"]
    if conflicts.any(axis=None):
        scan_ids, columns = conflicts.index[conflicts.any(axis=1)], conflicts.columns[conflicts.any()]
        warnings.append(
            f"the rows of {format_list(scan_ids, 50)} disagree in {format_list(columns)}; "
            "those values were set to missing"
        )
    return Table(groups.first().mask(conflicts), warnings)


def _detect_id_column(sheet: Sheet, known_ids: Collection[str]) -> str | None:
    """Return participant_id if it exists, or else the ID-like column that matches most `known_ids`."""
    keys = {name: normalize_column_name(name) for name in sheet.columns}
    candidates = [name for alias in PARTICIPANT_ALIASES for name, key in keys.items() if key == alias]
    if candidates and keys[candidates[0]] == "participantid":
        return candidates[0]
    first_name = next(iter(sheet.columns))
    if keys[first_name].endswith("id") or keys[first_name] == _CAT12_ID_HEADER:
        candidates.append(first_name)
    # In another position, such a header may name a measure, so the column must contain text.
    candidates += [
        name
        for name, cells in sheet.columns.items()
        if _FREESURFER_ID_HEADER.fullmatch(name) and (name == first_name or not parse_number_candidates(cells[0]))
    ]
    known_keys = set(map(normalize_participant_id, known_ids))
    matches = {
        name: known_keys.intersection(map(normalize_participant_id, cells))
        for name, cells in sheet.columns.items()
        if known_keys
    }
    # Any numeric column can match numeric IDs by chance, so a match must include a non-numeric ID.
    candidates += [
        name for name, ids in matches.items() if keys[name].endswith("id") and not all(map(str.isdecimal, ids))
    ]

    def rank_column(name: str) -> tuple[int, int]:
        # Of a participant column and a scan column that match equally many IDs, only the latter tells visits apart.
        return (len(matches[name]), len(set(sheet.columns[name]) - {""})) if matches.get(name) else (0, 0)

    return max(candidates, key=rank_column, default=None)


def _restore_text_ids(ids: pd.Series) -> pd.Series:
    """Remove the ".0" from IDs that were saved as floats, or raise if scientific notation has lost digits."""
    cells = ids.dropna()
    if len(rounded_ids := cells[cells.str.fullmatch(r"\d[.,]\d+[eE]\+\d+")]):
        raise MegamorphError(
            f"the ID {rounded_ids.iloc[0]!r} in the column {ids.name!r} was rounded by a spreadsheet; store IDs as text"
        )
    return ids.str.replace(r"\.0+$", "", regex=True) if cells.str.fullmatch(r"\d+\.0+").all() else ids


def _resolve_path(cell: str, base_directory: str) -> str:
    if is_url(cell):
        return cell
    path = cell.replace("\\", "/").removeprefix("./")
    if path.startswith("~/"):
        return to_absolute_location(path)
    return path if path.startswith("/") else f"{base_directory}/{path}"
