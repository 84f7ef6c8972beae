"""The feature set that `Study.add` is asked to create, which is validated before anything is stored."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph.anatomy.features.registry import FEATURE_SPECS, FWHM_RANGE_MM
from megamorph.exceptions import MegamorphError
from megamorph.io.files import get_file_signature
from megamorph.io.images.formats import get_image_stem
from megamorph.io.tables.columns import ID_COLUMNS, find_column, normalize_column_name
from megamorph.io.tables.identifiers import index_by_scan_id
from megamorph.io.tables.join import match_rows, report_unmatched
from megamorph.io.tables.records import ScanTable, Table
from megamorph.pipeline.feature_sets.coregistered import CoregisteredFeatureSet
from megamorph.pipeline.feature_sets.registry import parse_feature_set
from megamorph.pipeline.feature_sets.spatial_maps import describe_spatial_maps
from megamorph.pipeline.feature_sets.tabular import TabularFeatureSet
from megamorph.storage.feature_sets import FeatureSetDescription
from megamorph.storage.snapshot import Snapshot


@dataclass(frozen=True)
class FeatureSetRequest:
    """The options of `Study.add`. Exactly one of `measures`, `maps` and `images` must be given."""

    name: str
    measures: Sequence[str]
    maps: str | None
    images: str | None
    id_column: str | None
    fwhm_mm: float | None
    quantitative: bool
    orientation: str | None

    def __post_init__(self) -> None:
        if [bool(self.measures), bool(self.maps), bool(self.images)].count(True) != 1:
            raise MegamorphError("Give exactly one of `measures`, `maps` and `images`.")
        check_set_name(self.name)
        min_fwhm_mm, max_fwhm_mm = FWHM_RANGE_MM
        if self.fwhm_mm is not None and self.measures:
            raise MegamorphError(f"`width={self.fwhm_mm:g}` smooths maps and images, and cannot apply to `measures`.")
        if self.fwhm_mm is not None and not min_fwhm_mm <= self.fwhm_mm <= max_fwhm_mm:
            raise MegamorphError(f"`width` must be from {min_fwhm_mm} to {max_fwhm_mm} mm, not {self.fwhm_mm:g}.")
        if self.quantitative and not self.images:
            raise MegamorphError("`quantitative=True` applies only to `images`. Measures and maps keep their values.")

    @property
    def file_columns(self) -> list[str]:
        return [column for column in (self.maps, self.images) if column]

    def match_rows_to_scans(self, source: ScanTable, snapshot: Snapshot | None) -> Table:
        """Return the rows of `source` indexed by scan ID, with its warnings and any new ones.

        A row is assigned to the study's scans that it matches, as phenotypes are. Unmatched rows become new scans,
        unless the study has T1 scans. `snapshot` is None if there is no study yet.
        """
        rows = source.frame
        if self.maps and source.layout == "images" and self.maps not in rows:
            rows = rows.rename(columns={"path": self.maps})
        if not self.images and normalize_column_name(self.maps or "") != "path":
            rows = rows.drop(columns="path", errors="ignore")
        lists_t1_scans = self.images and normalize_column_name(self.images) != "path" and "path" in rows
        is_existing_set = snapshot is not None and self.name in snapshot.feature_set_descriptions
        # Rows that bring their own T1 scans, or that extend a study without any, identify their scans completely.
        if not (snapshot and snapshot.manifest.entries) or lists_t1_scans or (is_existing_set and not snapshot.has_t1):
            table = index_by_scan_id(rows)
        else:
            rows = rows if source.layout == "table" else _assign_ids_by_file_name(rows, snapshot)
            table = _join_to_study(rows, snapshot, is_existing_set=is_existing_set)
        return Table(table.frame, [*source.warnings, *table.warnings])

    def build_description(
        self, table: pd.DataFrame, stored_description: FeatureSetDescription | None
    ) -> tuple[FeatureSetDescription, list[str]]:
        """Return the set's description, which is `stored_description` if `table` is compatible, and any warnings."""
        id_entry = {"id": self.id_column} if self.id_column else {}  # For `predict`, to read a table of the same form.
        if self.measures:
            feature_set, text_columns = TabularFeatureSet.from_table(self.name, table, self.measures)
            warnings = []
            if text_columns:
                warnings.append(f"these columns hold text, and are not used as measures: {format_list(text_columns)}")
            if stored_description and feature_set.is_compatible(stored_description, table):
                return stored_description, warnings
            return {**feature_set.description, **id_entry}, warnings
        column = find_column(table, self.file_columns[0])
        files = _list_files(table, column)
        if self.images:
            description = CoregisteredFeatureSet.describe_settings(fwhm_mm=self.fwhm_mm, quantitative=self.quantitative)
        else:
            description = describe_spatial_maps(
                files, orientation=self.orientation, fwhm_mm=self.fwhm_mm, stored_description=stored_description
            )
        if stored_description and description.items() <= stored_description.items():
            return stored_description, []
        return {**description, **id_entry, "column": column}, []


def drop_feature_columns(table: pd.DataFrame, descriptions: Iterable[FeatureSetDescription]) -> pd.DataFrame:
    """Return `table` without the columns from which the described sets take their values."""
    feature_sets = (parse_feature_set("", description) for description in descriptions)
    input_columns = {normalize_column_name(name) for feature_set in feature_sets for name in feature_set.input_columns}
    return table.drop(columns=[name for name in table if normalize_column_name(str(name)) in input_columns])


def check_set_name(name: str) -> None:
    """Raise MegamorphError unless `name` is a valid path component that no built-in feature or metadata file has."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII) or name.endswith(".index"):
        raise MegamorphError(f"`name` must be up to 64 letters, digits, dots, hyphens or underscores, not {name!r}.")
    if re.fullmatch(rf"({'|'.join(FEATURE_SPECS)})(_[\d.]+mm)?|zarr\.json", name, re.IGNORECASE):
        raise MegamorphError(f"`name={name!r}` is reserved for a feature of T1 scans. Try 'my_{name}'.")


def _list_files(table: pd.DataFrame, column: str) -> list[str]:
    files: list[str] = table[column].dropna().tolist()
    if not files:
        raise MegamorphError(f"The column {column!r} names no files.")
    if not any(map(get_file_signature, files)):
        raise MegamorphError(f"None of the files in the column {column!r} exists, such as {files[0]!r}.")
    return files


def _assign_ids_by_file_name(rows: pd.DataFrame, snapshot: Snapshot) -> pd.DataFrame:
    """Give each map the IDs of the scan whose file has the same stem, if exactly one does.

    SPM and CAT12 name their maps after the scan's file, whose name need not be the scan's ID.
    """
    entries = [entry for entry in snapshot.manifest.entries.values() if "path" in entry.files]
    stems = [get_image_stem(entry.files["path"].rpartition("/")[2]) for entry in entries]
    identifiers = [(entry.participant_id, entry.session_id or None) for entry in entries]
    ids_by_stem = pd.DataFrame(identifiers, stems, ID_COLUMNS, "str")
    rows = rows.copy()
    rows.update(ids_by_stem[~ids_by_stem.index.duplicated(keep=False)])
    return rows


def _join_to_study(rows: pd.DataFrame, snapshot: Snapshot, *, is_existing_set: bool) -> Table:
    scans = snapshot.phenotypes
    warnings: list[str] = []
    matched_rows, unmatched_rows = match_rows(scans, rows, warnings)
    has_matches = len(matched_rows) > 0
    # A table that extends an existing set is not expected to cover the other scans.
    unmatched_scans = scans[:0] if is_existing_set and has_matches else scans.drop(matched_rows.index)
    report_unmatched(unmatched_scans, unmatched_rows, "the table", warnings, fatal=not has_matches)
    frame = pd.concat([scans.loc[matched_rows.index, ID_COLUMNS], matched_rows], axis=1)
    if len(unmatched_rows) and not snapshot.has_t1:
        new_scans = index_by_scan_id(unmatched_rows)
        warnings += new_scans.warnings
        frame = pd.concat([frame, new_scans.frame[~new_scans.frame.index.isin(scans.index)]])
    return Table(frame, warnings)
