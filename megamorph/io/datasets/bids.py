"""The BIDS layout: sub-*/[ses-*/]anat/*_T1w, with its scans.tsv and sessions.tsv files."""

import csv
import re
from collections.abc import Iterator

import pandas as pd

from megamorph.exceptions import MegamorphError
from megamorph.io.datasets.candidate import LayoutItem, ScanCandidate, SkippedData
from megamorph.io.datasets.directory import DatasetDirectory
from megamorph.io.files import open_local_copy
from megamorph.io.paths import get_file_name, get_parent, get_top_directory
from megamorph.io.tables.identifiers import build_participant_table
from megamorph.io.tables.records import Table
from megamorph.io.tables.sheet import Sheet

_T1_PATH = re.compile(r"(sub-[^/]+)/(?:(ses-[^/]+)/)?anat/sub-[^/]+_(?:T1w|UNIT1)\.[^/]+")
_NOT_NATIVE_MAGNITUDE = re.compile(r"_part-(phase|real|imag)|_space-(?!T1w|orig|native)")


def find_bids_scans(directory: DatasetDirectory) -> Iterator[LayoutItem]:
    """Yield each T1w or UNIT1 magnitude image in native space."""
    for file in directory.find_images("sub-*/anat/*", "sub-*/ses-*/anat/*"):
        if (match := _T1_PATH.fullmatch(file)) and not _NOT_NATIVE_MAGNITUDE.search(file):
            name = get_file_name(file)
            yield ScanCandidate(file, name, match[1], match[2], rank_bids_name(name))
    for participant_id in sorted({get_top_directory(file) for file in directory.find_files("sub-*/*")}):
        yield SkippedData(participant_id, "anat has no T1w or UNIT1 magnitude image in native space")


def rank_bids_name(name: str) -> tuple[int, ...]:
    """Prefer no contrast agent, T1w, the fewest entities, the first echo, and the last run, in that order.

    The last run is preferred because a run is repeated when it fails.
    """
    entities = dict(re.findall(r"_([a-z]+)-([^_]+)", name))
    run, echo = (int(value) if (value := entities.pop(key, "")).isdecimal() else 0 for key in ("run", "echo"))
    return "ce" in entities, "_UNIT1." in name, len(entities), echo, -run


def add_scan_dates(scans: pd.DataFrame, directory: DatasetDirectory) -> pd.DataFrame:
    """Add the column scan_date from the acq_time of the scans.tsv files, if any has a date."""
    date_by_path = {
        directory / f"{get_parent(file)}/{row.get('filename')}": row["acq_time"][:10]
        for file, row in _read_tsv_rows(directory, "sub-*/sub-*_scans.tsv", "sub-*/ses-*/sub-*_scans.tsv")
        if re.match(r"\d{4}-\d\d-\d\d", row.get("acq_time", ""))
    }
    return scans.assign(scan_date=scans["path"].map(date_by_path).astype("str")) if date_by_path else scans


def read_sessions_tables(directory: DatasetDirectory) -> Table | None:
    """Concatenate the sessions.tsv files of all participants, or return None if there are none."""
    rows = [
        row | {"participant_id": get_top_directory(file)}
        for file, row in _read_tsv_rows(directory, "sub-*/sub-*_sessions.tsv")
    ]
    if not rows:
        return None
    frame = pd.DataFrame(rows).fillna("")
    sheet = Sheet({name: tuple(frame[name]) for name in frame.columns}, [])
    return build_participant_table(sheet, id_column="participant_id", base_directory=directory.location)


def _read_tsv_rows(directory: DatasetDirectory, *patterns: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row of the matching files with its file. BIDS fixes their format, so no detection is needed."""
    for file in directory.find_files(*patterns):
        try:
            with open_local_copy(directory / file) as path:
                lines = path.read_text("utf-8-sig", errors="replace").splitlines()
            rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter="\t") if row]
        except (OSError, csv.Error) as error:
            raise MegamorphError(f"{directory / file}: cannot be read as a table: {error}") from error
        for row in rows[1:]:
            yield file, dict(zip(rows[0], row, strict=False))
