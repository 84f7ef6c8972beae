"""The results of analyses, stored for the report with hashes of the data that they depend on."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd

from megamorph.exceptions import MegamorphError
from megamorph.storage.arrays.values import read_value, write_value
from megamorph.storage.manifest import ScanManifest
from megamorph.storage.records import Record, RecordDetails, delete_record, hash_values, write_record
from megamorph.storage.redaction import redact_ids
from megamorph.storage.snapshot import Snapshot

RESULT_STAGE = "result"


@dataclass(frozen=True)
class StoredResult:
    """The result of one analysis.

    `content` is None if it was damaged or included a participant who has since been removed. `is_current` is false if
    the data that it depends on have changed.
    """

    kind: str
    name: str
    content: Any
    is_current: bool


def get_result_path(record: Record) -> str:
    return f"results/{record.input_hash}"


def save_result(snapshot: Snapshot, kind: str, name: str, content: Any, scan_ids: Sequence[str]) -> None:
    """Store the result of an analysis of `scan_ids`, replacing any with the same `kind` and `name`.

    This needs no lease: the content is written to a unique path, and the record that refers to it is replaced
    atomically. Raise MegamorphError if one of the scans has been removed since `snapshot` was read.
    """
    manifest = ScanManifest.read(snapshot.store)
    if manifest.withdrawn_hashes != snapshot.manifest.withdrawn_hashes:
        name, content = redact_ids([name, content], manifest.is_withdrawn)
    key = hash_values(kind, name)
    previous_record = snapshot.get_records(RESULT_STAGE).get(key)
    details = RecordDetails(
        kind=kind,
        name=name,
        rows=[snapshot.manifest.entries[scan_id].row_index for scan_id in scan_ids],
        basis=_hash_dependencies(snapshot, scan_ids),
    )
    record = Record(uuid.uuid4().hex, 0, details)
    if not manifest.row_indices.issuperset(details["rows"]):
        raise MegamorphError(f"A scan of the result {name!r} has been removed from the study.")
    write_value(snapshot.store, get_result_path(record), content, record.input_hash)
    write_record(snapshot.store, RESULT_STAGE, key, record)
    if previous_record:
        snapshot.store.delete_prefix(get_result_path(previous_record))


def read_results(snapshot: Snapshot) -> list[StoredResult]:
    """Return all stored results, sorted by kind and name."""
    scan_ids_by_row = {entry.row_index: entry.scan_id for entry in snapshot.manifest.entries.values()}
    results = []
    for record in snapshot.get_records(RESULT_STAGE).values():
        kind, name, row_indices = record.details["kind"], record.details["name"], record.details["rows"]
        if record.error or not scan_ids_by_row.keys() >= {*row_indices}:
            results.append(StoredResult(kind, name, content=None, is_current=False))
            continue
        current_hashes = _hash_dependencies(snapshot, [scan_ids_by_row[row_index] for row_index in row_indices])
        content = read_value(snapshot.store, get_result_path(record), record.input_hash)
        results.append(StoredResult(kind, name, content, record.details["basis"].items() <= current_hashes.items()))
    if snapshot.manifest.withdrawn_hashes:  # Version 0.1 did not redact results when it removed a participant.
        redact = partial(redact_ids, is_withdrawn=snapshot.manifest.is_withdrawn)
        results = [replace(result, name=redact(result.name), content=redact(result.content)) for result in results]
    return sorted(results, key=lambda result: (result.kind, result.name))


def remove_from_results(snapshot: Snapshot, row_indices: Sequence[int], is_removed: Callable[[str], bool]) -> None:
    """Invalidate the results that include these rows, and redact the IDs that satisfy `is_removed` from all results."""
    store = snapshot.store
    for key, record in snapshot.get_records(RESULT_STAGE).items():
        if {*record.details["rows"]} & {*row_indices}:  # Results contain individual predictions.
            record = invalidate_result(snapshot, key, record)
        elif attributes := store.read_attributes(get_result_path(record)):
            redacted_attributes = attributes | {"value": redact_ids(attributes["value"], is_removed)}
            if redacted_attributes != attributes:
                store.write_attributes(get_result_path(record), redacted_attributes)
        if (name := redact_ids(record.details["name"], is_removed)) != record.details["name"]:
            # The key is an unsalted hash of the name, so it is replaced too.
            write_record(
                store, RESULT_STAGE, record.input_hash, replace(record, details=record.details | {"name": name})
            )
            if key != record.input_hash:
                delete_record(store, RESULT_STAGE, key)


def invalidate_result(snapshot: Snapshot, key: str, record: Record) -> Record:
    """Delete a result's content, and return its new record, whose kind and name let the report list it as missing."""
    erased_record = replace(record, error="erased")
    write_record(snapshot.store, RESULT_STAGE, key, erased_record)
    snapshot.store.delete_prefix(get_result_path(record))
    return erased_record


def _hash_dependencies(snapshot: Snapshot, scan_ids: Sequence[str]) -> dict[str, str]:
    """Hash the data of these scans in separate parts, so that adding a column or a feature set changes no hash."""
    statuses = [snapshot.scan_statuses[scan_id] for scan_id in scan_ids]
    scan_states = [(status.input_hashes.get("register"), status.get_exclusion_reasons()) for status in statuses]
    hashes = {"scans": hash_values(scan_states)}
    for name in snapshot.external_feature_sets:
        records = [snapshot.get_feature_set_record(name, status) for status in statuses]
        hashes[f"set {name}"] = hash_values([record and record.input_hash for record in records])
    for column_name, column in snapshot.phenotypes.loc[list(scan_ids)].items():
        values = column.astype(float) if pd.api.types.is_numeric_dtype(column) else column.astype(str)
        hashes[f"column {column_name}"] = hash_values(values.tolist())
    return hashes
