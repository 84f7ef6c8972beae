"""Adding and deleting feature sets that do not come from the T1 scans."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.io.datasets.discovery import read_source_rows
from megamorph.io.tables.records import ScanTable
from megamorph.pipeline.feature_sets import parse_table_feature_set
from megamorph.pipeline.feature_sets.request import FeatureSetRequest, drop_feature_columns
from megamorph.pipeline.stages.add_features import delete_feature_set, is_vector_current, store_feature_set
from megamorph.storage.feature_sets import FeatureSetDescription
from megamorph.storage.layout import get_feature_set_stage
from megamorph.storage.metadata import contains_study
from megamorph.storage.parcellations import delete_parcellation, read_parcellation_entries
from megamorph.storage.records import Record
from megamorph.storage.snapshot import Snapshot
from megamorph.workflows.context import StudyContext
from megamorph.workflows.ingest import add_manifest_rows
from megamorph.workflows.options import AddOptions
from megamorph.workflows.preprocess import run_image_stages

logger = logging.getLogger("megamorph")


class AddedScan(TypedDict):
    """The state of one scan's value in a feature set: done, flagged or failed."""

    id: str
    state: str
    message: str


class AddResult(TypedDict):
    """The document that `add --json` prints."""

    name: str
    description: FeatureSetDescription
    scans: list[AddedScan]


@dataclass(frozen=True)
class _PreparedFeatureSet:
    """A validated feature set. `table` and `values` are indexed by scan ID; a value is a vector or a file."""

    table: pd.DataFrame
    description: FeatureSetDescription
    values: dict[Hashable, Any]
    warnings: list[str]


def add_feature_set(context: StudyContext, options: AddOptions) -> AddResult:
    """Store a feature set, or more scans of one, and the table's other columns as phenotypes."""
    name = options.name
    request = FeatureSetRequest(
        name,
        [options.measures] if isinstance(options.measures, str) else list(options.measures),
        options.maps,
        options.images,
        options.id,
        options.width,
        options.quantitative,
        options.orientation,
    )
    study_exists = contains_study(context.store)
    entries = context.read_snapshot().manifest.entries.values() if study_exists else []
    known_ids = [known_id for entry in entries for known_id in (entry.scan_id, entry.participant_id)]
    source = read_source_rows(
        options.table, id_column=options.id, file_columns=request.file_columns, known_ids=known_ids
    )
    # Validate first, so that an error leaves no empty study behind.
    prepared = None if study_exists else _prepare_feature_set(request, source, None)
    with context.acquire_lease("add", create=True):
        snapshot = context.read_snapshot()
        if prepared is None or snapshot.manifest.entries:
            prepared = _prepare_feature_set(request, source, snapshot)
        phenotypes = drop_feature_columns(
            prepared.table, [prepared.description, *snapshot.feature_set_descriptions.values()]
        )
        has_new_data = partial(_has_new_value, snapshot, options, prepared)
        entries_by_table_id = add_manifest_rows(context, phenotypes, prepared.warnings, has_new_data)
        stored_ids = set(snapshot.list_scans_with_feature(name)) if name in snapshot.external_feature_sets else set()
        replaced_ids = [
            entry.scan_id
            for table_id, entry in entries_by_table_id.items()
            if entry.scan_id in stored_ids and has_new_data(table_id, entry.scan_id)
        ]
        if replaced_ids:
            logger.warning(
                "%d scans have other values of %r in the study, which the input replaces: %s",
                len(replaced_ids),
                name,
                format_list(replaced_ids),
            )
        values = {entry.scan_id: prepared.values.get(table_id) for table_id, entry in entries_by_table_id.items()}
        if options.images and any(status.pending_stage for status in context.read_snapshot().scan_statuses.values()):
            run_image_stages(context)
        store_feature_set(
            context.read_snapshot(),
            name,
            prepared.description,
            values,
            orientation=options.orientation,
            open_executor=context.open_executor,
        )
    snapshot = context.read_snapshot()
    records = snapshot.get_records(get_feature_set_stage(name))
    scans = [
        _describe_added_scan(scan_id, records[str(snapshot.manifest.entries[scan_id].row_index)])
        for scan_id, value in values.items()
        if value is not None
    ]
    return {"name": name, "description": prepared.description, "scans": scans}


def drop_feature_set(context: StudyContext, name: str) -> None:
    """Delete an added feature set or a parcellation. The scans and their phenotypes are kept."""
    with context.acquire_lease("drop"):
        snapshot, parcellations = context.read_snapshot(), read_parcellation_entries(context.store)
        if name in snapshot.feature_set_descriptions:
            delete_feature_set(snapshot, name)
        elif name in parcellations:
            delete_parcellation(context.store, name)
        else:
            added_names = format_list([*snapshot.feature_set_descriptions, *parcellations]) or "none"
            raise MegamorphError(f"The study has no added feature set {name!r}; it has {added_names}.")


def _prepare_feature_set(
    request: FeatureSetRequest, source: ScanTable, snapshot: Snapshot | None
) -> _PreparedFeatureSet:
    """Match the rows of `source` to scans and validate the set. `snapshot` is None if there is no study yet."""
    name, descriptions = request.name, snapshot.feature_set_descriptions if snapshot else {}
    if snapshot and name in read_parcellation_entries(snapshot.store):
        raise MegamorphError(f"`name={name!r}` is in use for a result of `Study.parcellate`. Choose another.")
    if conflicts := [other for other in descriptions if other != name and other.lower() == name.lower()]:
        raise MegamorphError(
            f"The study has a feature set {conflicts[0]!r}, from which `name={name!r}` differs only in letter case."
        )
    matched = request.match_rows_to_scans(source, snapshot)
    table = matched.frame
    if request.images and "path" not in table and not (snapshot and snapshot.has_t1):
        raise MegamorphError("`images` needs T1 scans: ingest them first, or list them in a column 'path'.")
    description, description_warnings = request.build_description(table, descriptions.get(name))
    warnings = [*matched.warnings, *description_warnings]
    values = parse_table_feature_set(name, description).extract_values(table)
    if values.empty:
        raise MegamorphError(f"No row of the table has a value for {name!r}.")
    if len(missing_ids := table.index.difference(values.index)):
        warnings.append(f"{len(missing_ids)} rows have no value for {name}: {format_list(missing_ids, 50)}")
    if snapshot and descriptions.get(name, description) != description and snapshot.list_scans_with_feature(name):
        raise MegamorphError(
            f"The study's feature set {name!r} has other columns, another space or other settings. "
            "Choose another `name`, or delete that set with `Study.drop`."
        )
    return _PreparedFeatureSet(table, description, values.to_dict(), warnings)


def _has_new_value(
    snapshot: Snapshot, options: AddOptions, prepared: _PreparedFeatureSet, table_id: str, scan_id: str
) -> bool:
    """Return whether a row gives a known scan a value that it does not have yet."""
    if scan_id not in snapshot.manifest.entries or (value := prepared.values.get(table_id)) is None:
        return False
    feature_set = parse_table_feature_set(options.name, prepared.description)
    if feature_set.is_input_missing(value):
        return False
    return not is_vector_current(snapshot, scan_id, feature_set, value, options.orientation)


def _describe_added_scan(scan_id: str, record: Record) -> AddedScan:
    if record.error:
        return {"id": scan_id, "state": "failed", "message": record.error}
    qc_failures = "; ".join(record.details.get("faults", []))
    return {"id": scan_id, "state": "flagged" if qc_failures else "done", "message": qc_failures}
