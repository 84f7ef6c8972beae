"""Storing and deleting an external feature set, which has one vector and one record for each scan."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from megamorph._utils.executor import Executor
from megamorph.io.images.maps import EmptyMapError
from megamorph.parallel.progress import SerialProgressExecutor
from megamorph.pipeline.feature_sets import TableFeatureSet, parse_table_feature_set
from megamorph.pipeline.jobs import Job, run_jobs
from megamorph.storage.arrays.features import (
    get_feature_path,
    parse_vector_length,
    write_feature_metadata,
    write_feature_vector,
)
from megamorph.storage.arrays.images import ScanHandle, TemplateHandle
from megamorph.storage.arrays.kernels import delete_kernel_part, get_kernel_key
from megamorph.storage.feature_sets import FeatureSetDescription, delete_feature_set_entry, write_feature_set_entry
from megamorph.storage.layout import get_feature_set_stage
from megamorph.storage.records import (
    Record,
    RecordDetails,
    delete_record,
    hash_values,
    read_records,
    refresh_record_index,
    write_record,
)
from megamorph.storage.snapshot import Snapshot
from megamorph.storage.store import StudyStore

_MIN_VALUES_FOR_CLUSTER = 200_000_000


def store_feature_set(
    snapshot: Snapshot,
    name: str,
    description: FeatureSetDescription,
    values: Mapping[str, np.ndarray | str | None],
    *,
    orientation: str | None,
    open_executor: Callable[[], AbstractContextManager[Executor]],
) -> None:
    """Store the vectors that are missing or stale.

    `values` maps a scan ID to its measures, to its file, or to None, which removes the scan from the set.
    """
    feature_set = parse_table_feature_set(name, description)
    store, stage = snapshot.store, get_feature_set_stage(name)
    records = snapshot.get_records(stage)
    if snapshot.feature_set_descriptions.get(name) != description:
        delete_feature_set(snapshot, name)
        write_feature_set_entry(store, name, description, has_kernel=not feature_set.is_tabular)
        records = {}
    jobs = []
    for scan_id, value in values.items():
        row_index = snapshot.manifest.entries[scan_id].row_index
        previous_record = records.get(str(row_index))
        if value is not None:
            job = _make_job(snapshot, scan_id, feature_set, value, orientation, previous_record)
            if (
                previous_record is None
                or "features" not in previous_record.details
                or (previous_record.input_hash != job.input_hash and not feature_set.is_input_missing(value))
            ):
                jobs.append(job)
        elif previous_record:
            delete_vector(store, name, row_index)
    if feature_set.requires_registration or len(jobs) * feature_set.input_value_count > _MIN_VALUES_FOR_CLUSTER:
        with open_executor() as executor:
            run_jobs(executor, jobs, "add")
    elif jobs:
        run_jobs(SerialProgressExecutor(), jobs, "add")
    records = read_records(store, stage)
    if not feature_set.is_tabular:  # Equal measures, unlike equal maps, can occur by chance.
        _flag_duplicate_maps(snapshot, name, records)
    finalize_feature_set(snapshot, name, records)


def is_vector_current(
    snapshot: Snapshot, scan_id: str, feature_set: TableFeatureSet, value: np.ndarray | str, orientation: str | None
) -> bool:
    """Return whether the scan's record in `feature_set` was computed from `value`."""
    record = snapshot.get_feature_set_record(feature_set.name, snapshot.scan_statuses[scan_id])
    if record is None:
        return False
    return record.input_hash == _make_job(snapshot, scan_id, feature_set, value, orientation, record).input_hash


def delete_feature_set(snapshot: Snapshot, name: str) -> None:
    """Delete a set. Its records go first and its entry last, so that an interrupted deletion can be repeated."""
    store, stage = snapshot.store, get_feature_set_stage(name)
    store.delete_prefix(f"records/{stage}")
    refresh_record_index(store, stage)
    for key in snapshot.get_records("kernel"):
        if key.startswith(get_kernel_key(name, "")):
            delete_kernel_part(store, key)
    for prefix in (f"kernels/{name}", f"features/{name}"):
        store.delete_prefix(prefix)
    delete_feature_set_entry(store, name)


def delete_vector(store: StudyStore, name: str, row_index: int) -> None:
    """Remove one scan from the external set `name`."""
    delete_record(store, get_feature_set_stage(name), row_index)
    store.delete_object(get_feature_path(name, row_index))


def finalize_feature_set(snapshot: Snapshot, name: str, records: Mapping[str, Record]) -> None:
    """Store the shape of the set's array, which its `records` give, and refresh their index."""
    checksums = (record.details["features"][name] for record in records.values() if "features" in record.details)
    if checksum_record := next(checksums, None):
        n_features = parse_vector_length(checksum_record)
        write_feature_metadata(snapshot.store, name, (snapshot.manifest.row_count, n_features))
    refresh_record_index(snapshot.store, get_feature_set_stage(name))


@dataclass(frozen=True)
class _VectorTask:
    """The computation and storage of one vector. `handles` is given if the set needs a registration that exists."""

    store: StudyStore
    feature_set: TableFeatureSet
    row_index: int
    value: np.ndarray | str
    orientation: str | None
    handles: tuple[ScanHandle, TemplateHandle] | None = None

    def __call__(self) -> RecordDetails:
        name = self.feature_set.name
        details: RecordDetails = {}
        registered_scan = None
        if self.handles:
            # This loads Numba, which measures and maps do not need.
            from megamorph.pipeline.scan_processing import RegisteredScan

            scan, template = self.handles
            registered_scan = RegisteredScan(scan.read_segmentation(), scan.read_registration(), template.read())
            details["registration"] = scan.registration_hash
        try:
            vector = self.feature_set.compute_vector(self.value, self.orientation, registered_scan)
        except EmptyMapError as error:
            return {"faults": [str(error)]}
        details["features"] = {name: write_feature_vector(self.store, name, self.row_index, vector)}
        return details


def _make_job(
    snapshot: Snapshot,
    scan_id: str,
    feature_set: TableFeatureSet,
    value: np.ndarray | str,
    orientation: str | None,
    previous_record: Record | None,
) -> Job:
    status = snapshot.scan_statuses[scan_id]
    hash_inputs, handles = feature_set.get_hash_inputs(value, orientation), None
    if feature_set.requires_registration and status.has_completed("register") and not status.entry.is_merged:
        hash_inputs += (status.input_hashes["register"],)
        handles = snapshot.get_scan_handle(scan_id), snapshot.get_template_handle()
    stored_details = previous_record.details if previous_record else {}
    is_usable = "features" in stored_details and stored_details.get("registration") in (
        None,
        status.input_hashes.get("register"),
    )
    return Job(
        snapshot.store,
        get_feature_set_stage(feature_set.name),
        status.entry.row_index,
        hash_values(*hash_inputs),
        _VectorTask(snapshot.store, feature_set, status.entry.row_index, value, orientation, handles),
        previous_record,
        needs_compiled_kernels=feature_set.requires_registration,
        fallback_record=previous_record if is_usable else None,
    )


def _flag_duplicate_maps(snapshot: Snapshot, name: str, records: Mapping[str, Record]) -> None:
    """Flag each row whose map equals that of an earlier row, so that one map never counts as two participants."""
    first_scan_ids: dict[str, str] = {}
    for scan_id, entry in snapshot.manifest.entries.items():
        record = records.get(str(entry.row_index))
        if record and "features" in record.details:
            first_scan_id = first_scan_ids.setdefault(record.details["features"][name], scan_id)
            if first_scan_id != scan_id:
                qc_failure = f"a duplicate: the same map as {first_scan_id}"
                flagged_record = Record(record.input_hash, details={"faults": [qc_failure]})
                write_record(snapshot.store, get_feature_set_stage(name), entry.row_index, flagged_record)
