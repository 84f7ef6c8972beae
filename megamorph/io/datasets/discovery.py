"""Conversion of an input source (a table, a dataset directory, or image files) to a table of scans."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph._utils.types import InputSource, Location
from megamorph.exceptions import MegamorphError
from megamorph.io.datasets.adni import find_adni_scans
from megamorph.io.datasets.bids import (
    add_scan_dates,
    find_bids_scans,
    read_sessions_tables,
)
from megamorph.io.datasets.candidate import LayoutItem, ScanCandidate, SkippedData
from megamorph.io.datasets.dicom import find_dicom_scans
from megamorph.io.datasets.directory import DatasetDirectory
from megamorph.io.datasets.freesurfer import find_freesurfer_scans
from megamorph.io.datasets.oasis import find_oasis_scans
from megamorph.io.datasets.per_participant import find_per_participant_scans
from megamorph.io.datasets.spm import find_flat_scans, find_nested_spm_scans
from megamorph.io.datasets.uk_biobank import find_uk_biobank_scans
from megamorph.io.files import is_directory
from megamorph.io.images.dicom import is_dicom
from megamorph.io.images.formats import deduplicate_pairs, get_image_stem
from megamorph.io.paths import get_top_directory, to_absolute_location
from megamorph.io.tables.columns import ID_COLUMNS, normalize_column_name
from megamorph.io.tables.identifiers import check_scan_ids, index_by_scan_id, read_participant_table
from megamorph.io.tables.join import join_phenotypes, join_rows
from megamorph.io.tables.read import TABLE_SUFFIXES, read_sheet
from megamorph.io.tables.records import ScanTable, Table
from megamorph.io.tables.visit_ids import VisitId, split_visit_ids

# The first layout that yields a scan is used, so those that search the whole tree come last.
# The names are part of the output of `check`.
_LAYOUTS: dict[str, Callable[[DatasetDirectory], Iterator[LayoutItem]]] = {
    "BIDS": find_bids_scans,
    "FreeSurfer": find_freesurfer_scans,
    "images": find_flat_scans,
    "OASIS": find_oasis_scans,
    "ADNI": find_adni_scans,
    "UK Biobank": find_uk_biobank_scans,
    "SPM or CAT12": find_nested_spm_scans,
    "a folder for each person": find_per_participant_scans,
    "DICOM": find_dicom_scans,
}


def discover_scans(source: InputSource, table: Location | None = None) -> ScanTable:
    """List the scans of `source` by scan ID, with participant_id, session_id, an absolute path and any phenotypes.

    `table` only adds phenotypes. No image is opened, so a missing file fails later, and fails only its own scan.
    """
    rows = read_source_rows(source)
    if "path" not in rows.frame:
        raise MegamorphError(f"there is no column 'path'; the columns are {format_list(rows.frame.columns)}")
    indexed = index_by_scan_id(rows.frame)
    scans, warnings = indexed.frame, rows.warnings + indexed.warnings
    ids_without_path = scans.index[scans["path"].isna()]
    if len(ids_without_path) == len(scans):
        hint = "; `Study.add` with `maps` accepts maps without their scans" if rows.layout != "table" else ""
        raise MegamorphError(f"the path of every scan is missing{hint}")
    if len(ids_without_path):
        warnings.append(f"these rows have no path and were skipped: {format_list(ids_without_path, 50)}")
    scans = scans.drop(ids_without_path)
    if table is None:
        return ScanTable(scans, warnings, rows.layout)
    joined = join_phenotypes(scans, table)
    return ScanTable(joined.frame, warnings + joined.warnings, rows.layout)


def read_source_rows(
    source: InputSource,
    *,
    id_column: str | None = None,
    file_columns: Collection[str] = (),
    known_ids: Collection[str] = (),
) -> ScanTable:
    """Return the unmerged rows of a table, or one row for each scan of a directory or file list, indexed by scan ID.

    The keyword arguments apply to a table, as in `read_participant_table`.
    """
    sources = [source] if isinstance(source, str | os.PathLike) else source
    locations = [to_absolute_location(location) for location in sources]
    if not locations:
        raise MegamorphError("no scans were given")
    location = locations[0]
    if len(locations) > 1 or _is_image_file(location):
        return ScanTable(_tabulate_files(locations), [], "images")
    if not location.lower().endswith(TABLE_SUFFIXES) and is_directory(location):
        directory = DatasetDirectory(location)
        if not _has_file_table(directory, file_columns):
            return _tabulate_directory(directory)
        location = directory / "participants.tsv"
    table = read_participant_table(location, id_column=id_column, file_columns=file_columns, known_ids=known_ids)
    return ScanTable(table.frame, table.warnings, "table")


def _is_image_file(location: str) -> bool:
    if get_image_stem(location) or location.lower().endswith(".gii"):
        return not Path(location).is_dir()
    return not location.lower().endswith(TABLE_SUFFIXES) and not is_directory(location) and is_dicom(location)


def _has_file_table(directory: DatasetDirectory, file_columns: Collection[str]) -> bool:
    """Return whether `directory` has a participants.tsv with the column `path` or one of `file_columns`."""
    if not directory.find_files("participants.tsv"):
        return False
    column_keys = set(map(normalize_column_name, read_sheet(directory / "participants.tsv").columns))
    return not column_keys.isdisjoint(map(normalize_column_name, ["path", *file_columns]))


def _tabulate_files(files: list[str]) -> pd.DataFrame:
    if non_images := [file for file in files if not _is_image_file(file)]:
        raise MegamorphError(
            "the input must be one table, one directory, or image files; "
            f"these are not images: {format_list(non_images)}"
        )
    if sum(not get_image_stem(file) and is_dicom(file) for file in files) > 1:
        raise MegamorphError("specify the directory that contains the DICOM files, not the files")
    files = deduplicate_pairs(files)
    scans = _parse_ids([get_image_stem(Path(file).name) or Path(file).stem for file in files]).assign(path=files)
    check_scan_ids(scans)
    return scans


def _parse_ids(scan_ids: list[str], known_visits: Sequence[VisitId | None] = ()) -> pd.DataFrame:
    """Derive participant_id and session_id from scan IDs that are file names, except where a visit is known."""
    visits = split_visit_ids(scan_ids, are_file_names=True)
    ids = [known_visit or visit for visit, known_visit in zip_longest(visits, known_visits)]
    return pd.DataFrame(ids, index=pd.Index(scan_ids, name="id"), columns=ID_COLUMNS, dtype="str")


def _tabulate_directory(directory: DatasetDirectory) -> ScanTable:
    """List the scans of a dataset directory, with the phenotypes in its participants.tsv and sessions.tsv files."""
    if directory.find_files("zarr.json"):
        raise MegamorphError(f"{directory} is a study, not a directory of scans. INPUT comes before STUDY")
    layout, candidates, skipped = _detect_layout(directory)
    selected = _select_candidates(directory, candidates)
    scans, warnings = selected.frame, list(selected.warnings)
    if description := _describe_skipped(directory, skipped, {*scans.index, *scans["participant_id"]}):
        warnings.append(description)
    if layout == "BIDS":
        scans = add_scan_dates(scans, directory)
    if directory.find_files("participants.tsv"):
        joined = join_phenotypes(scans, directory / "participants.tsv")
        scans, warnings = joined.frame, warnings + joined.warnings
    if sessions := read_sessions_tables(directory):
        joined = join_rows(scans, sessions, table_name="the sessions tables")
        scans, warnings = joined.frame, warnings + joined.warnings
    if directory.denied_directories:
        warnings.append(_describe_denials(directory))
    return ScanTable(scans, warnings, layout)


def _detect_layout(directory: DatasetDirectory) -> tuple[str, list[ScanCandidate], list[SkippedData]]:
    last_skipped: list[SkippedData] = []
    for layout, find_scans in _LAYOUTS.items():
        items = list(find_scans(directory))
        skipped = [item for item in items if isinstance(item, SkippedData)]
        if candidates := [item for item in items if isinstance(item, ScanCandidate)]:
            return layout, candidates, skipped
        last_skipped = skipped or last_skipped
    if directory.denied_directories:
        raise MegamorphError(f"{directory}: no T1 scan could be read, and {_describe_denials(directory)}")
    description = _describe_skipped(directory, last_skipped, ())
    raise MegamorphError(
        f"{directory}: no T1 scan was found. A directory may contain images, DICOM series, BIDS, ADNI, OASIS or "
        "UK Biobank data, or the output of FreeSurfer, SPM or CAT12. For anything else, provide a table with "
        f"participant_id and path{description and f'; {description}'}"
    )


def _describe_skipped(directory: DatasetDirectory, skipped: list[SkippedData], selected_ids: Collection[str]) -> str:
    """List every participant without a scan, grouped by reason. A denied directory has its own warning."""
    denied_ids = {get_top_directory(path.removeprefix(directory / "")) for path in directory.denied_directories}
    reasons_by_participant = defaultdict(set)
    for item in skipped:
        if item.participant_id not in selected_ids and item.participant_id not in denied_ids:
            reasons_by_participant[item.participant_id].add(item.reason)
    ids_by_reason = defaultdict(list)
    for participant_id, reasons in sorted(reasons_by_participant.items()):
        ids_by_reason[format_list(sorted(reasons))].append(participant_id)
    groups = "; ".join(f"{', '.join(participant_ids)} ({reason})" for reason, participant_ids in ids_by_reason.items())
    return groups and f"these participants have no T1 scan: {groups}"


def _describe_denials(directory: DatasetDirectory) -> str:
    return f"permission to search these directories was denied: {format_list(sorted(directory.denied_directories), 50)}"


def _select_candidates(directory: DatasetDirectory, candidates: list[ScanCandidate]) -> Table:
    """Select the best candidate of each session. The column scan_choice records the alternatives."""
    candidates_by_session = defaultdict(list)
    for candidate in candidates:
        key = (candidate.participant_id, candidate.session_id) if candidate.participant_id else candidate.label
        candidates_by_session[key].append(candidate)
    rows = []
    for session_candidates in candidates_by_session.values():
        best, *others = sorted(session_candidates, key=lambda candidate: (candidate.rank, candidate.label))
        row = {name: directory / cell if get_image_stem(cell) else cell for name, cell in best.columns.items()}
        if others:
            row["scan_choice"] = f"{best.label} over {format_list(other.label for other in others)}"
        rows.append({"path": best.file and directory / best.file} | row)
    values = pd.DataFrame(rows, dtype="str")
    if candidates[0].participant_id:
        ids = pd.DataFrame(list(candidates_by_session), columns=ID_COLUMNS, dtype="str")
        scans = index_by_scan_id(pd.concat([ids, values], axis=1)).frame
    else:
        ids = _parse_ids(
            list(map(str, candidates_by_session)), [first.visit for first, *_ in candidates_by_session.values()]
        )
        scans = pd.concat([ids, values.set_axis(ids.index)], axis=1)
    warnings = []
    if "scan_choice" in scans:
        session_count = scans["scan_choice"].count()
        warnings.append(f"{session_count} sessions have several T1 scans; the column scan_choice records the selection")
    if map_columns := [name for name in values.columns if name not in ("path", "scan_choice", "scan_date")]:
        warnings.append(
            f"the outputs of SPM or CAT12 are not scans; `Study.add` accepts as `maps`: {format_list(map_columns)}"
        )
    return Table(scans, warnings)
