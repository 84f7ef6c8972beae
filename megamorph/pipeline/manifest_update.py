"""Addition of scans and phenotypes to a study, validated and joined in memory before anything is written."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph._utils.types import InputSource, Location
from megamorph.anatomy import TISSUES
from megamorph.exceptions import MegamorphError
from megamorph.io.datasets.discovery import discover_scans
from megamorph.io.images.formats import get_image_stem
from megamorph.io.images.header import parse_orientation
from megamorph.io.tables.columns import DATE_ALIASES, ID_COLUMNS, normalize_column_name
from megamorph.io.tables.join import join_phenotypes
from megamorph.io.tables.read import TABLE_SUFFIXES, read_sheet
from megamorph.io.tables.records import ScanTable
from megamorph.storage.manifest import ManifestEntry, ScanManifest
from megamorph.storage.metadata import contains_study
from megamorph.storage.phenotypes import index_by_scan_id, merge_phenotypes, read_phenotypes, write_phenotypes
from megamorph.storage.store import StudyStore

# The key in ManifestEntry.files for each normalized name of a column that may contain the user's own maps.
_FILE_ROLES = {"brainmask": "mask", "lesionmask": "lesion"} | {role: role for role in ("mask", "lesion", *TISSUES)}
_UNASSIGNED_ROW_INDEX = -1

_logger = logging.getLogger("megamorph")


def get_scan_files(row: Mapping[Any, Any]) -> dict[str, str]:
    """Return the files in a table row by role: the T1 scan as "path", and the user's masks and tissue maps.

    A cell that is not an image file name, such as a CSF volume, is a phenotype. So are tissue maps, unless the row has
    columns for both gm and wm.
    """
    if not isinstance(row.get("path"), str):
        return {}
    cells = {role: cell for column, cell in row.items() if (role := _get_file_role(column))}
    if not cells.keys() >= {"gm", "wm"}:
        cells = {role: cell for role, cell in cells.items() if role not in TISSUES}
    user_files = {role: cell for role, cell in cells.items() if isinstance(cell, str) and get_image_stem(cell)}
    return {"path": row["path"], **user_files}


def _get_file_role(column: object) -> str | None:
    return _FILE_ROLES.get(normalize_column_name(str(column)))


class ManifestUpdate:
    """An in-memory copy of a study's manifest and phenotypes. `commit` writes the changes and logs `warnings`."""

    def __init__(self, store: StudyStore) -> None:
        self._store = store
        self.manifest = ScanManifest.read(store) if contains_study(store) else ScanManifest()
        self._phenotypes_by_row = read_phenotypes(store)
        self.warnings: list[str] = []

    @property
    def phenotypes(self) -> pd.DataFrame:
        """The ID columns and phenotypes of every scan, including the uncommitted changes."""
        return index_by_scan_id(self._phenotypes_by_row, self.manifest)

    def add_scans(self, frame: pd.DataFrame, orientation: str | None = None) -> dict[str, ManifestEntry]:
        """Add or update the scans of a frame that is indexed by scan ID, and return their entries by that index.

        Scans and participants that were removed from the study are skipped, with a warning.
        """
        frame = self._drop_withdrawn_scans(frame)
        candidate_columns = [column for column in frame if column == "path" or _get_file_role(column)]
        rows = frame[[*ID_COLUMNS, *candidate_columns]].fillna({"session_id": ""}).to_dict("index")
        previous_paths = {entry.row_index: entry.files.get("path") for entry in self.manifest.entries.values()}
        entries = self.manifest.add_entries(
            ManifestEntry(
                _UNASSIGNED_ROW_INDEX,
                str(scan_id),
                row["participant_id"],
                row["session_id"],
                get_scan_files(row),
                orientation,
            )
            for scan_id, row in rows.items()
        )
        replaced_ids = [
            entry.scan_id
            for entry in entries
            if previous_paths.get(entry.row_index) not in (None, entry.files.get("path"))
        ]
        if replaced_ids:
            self.warnings.append(
                f"the study had these IDs from other files, which the new ones replace: {format_list(replaced_ids, 50)}"
                "; different participants need different IDs"
            )
        used_roles = {"path", *(role for entry in entries for role in entry.files)}
        file_columns = [column for column in candidate_columns if (_get_file_role(column) or "path") in used_roles]
        self._merge_phenotypes(frame.drop(columns=[*ID_COLUMNS, *file_columns]), entries)
        return dict(zip(frame.index, entries, strict=True))

    def add_phenotypes(self, table: Location) -> None:
        """Join a table of phenotypes to the scans. A scan without a matching row keeps its values."""
        if not self.manifest.entries:
            raise MegamorphError(f"The study has no scans to join the phenotypes in {table} to.")
        phenotypes = self.phenotypes
        date_columns = [column for column in phenotypes if normalize_column_name(str(column)) in DATE_ALIASES]
        joined = join_phenotypes(phenotypes[[*ID_COLUMNS, *date_columns]], table)
        self.warnings += joined.warnings
        matched = joined.frame.drop(index=joined.unmatched_ids, columns=ID_COLUMNS)
        self._merge_phenotypes(matched, [self.manifest.entries[scan_id] for scan_id in matched.index])

    @property
    def is_committed(self) -> bool:
        """Whether the store already has this manifest and these phenotypes."""
        is_manifest_stored = self.manifest == ScanManifest.read(self._store)
        return is_manifest_stored and self._phenotypes_by_row.equals(read_phenotypes(self._store))

    def commit(self) -> None:
        """Write the changes. The caller must hold the lease."""
        # The manifest is written first, so that after a crash no phenotypes belong to a row index that is reassigned.
        if self.manifest != ScanManifest.read(self._store):
            self.manifest.write(self._store)
        write_phenotypes(self._store, self._phenotypes_by_row)
        for warning in self.warnings:
            _logger.warning("%s", warning)

    def _drop_withdrawn_scans(self, frame: pd.DataFrame) -> pd.DataFrame:
        withdrawn_ids = [
            scan_id
            for scan_id, participant_id in frame["participant_id"].items()
            if self.manifest.is_withdrawn(str(scan_id), participant_id)
        ]
        if withdrawn_ids:
            self.warnings.append(
                f"these scans were removed from the study and are not added again: {format_list(withdrawn_ids, 50)}"
            )
        return frame.drop(index=withdrawn_ids)

    def _merge_phenotypes(self, frame: pd.DataFrame, entries: list[ManifestEntry]) -> None:
        row_indices = pd.Index([entry.row_index for entry in entries], dtype="int64")
        self._phenotypes_by_row = merge_phenotypes(self._phenotypes_by_row, frame.set_axis(row_indices))


def resolve_scans_and_tables(
    source: InputSource | None, table: Location | None, orientation: str | None, has_study: bool
) -> tuple[ScanTable | None, list[Location]]:
    """Return the scans that `source` lists, and the tables that only add phenotypes.

    For an existing study, `source` itself may be such a table: one without a column "path".
    """
    if orientation is not None:
        parse_orientation(orientation)  # Raises if it is invalid.
    tables = [] if table is None else [table]
    if source is None:
        return None, tables
    locations = [os.fspath(location) for location in ([source] if isinstance(source, str | os.PathLike) else source)]
    is_table = len(locations) == 1 and locations[0].lower().endswith(TABLE_SUFFIXES)
    if has_study and is_table and "path" not in map(normalize_column_name, read_sheet(locations[0]).columns):
        return None, [locations[0], *tables]
    return discover_scans(source), tables
