"""Reading back all the data that the records describe, and invalidating the records of missing or corrupt data."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain
from typing import TypedDict

from megamorph._utils.executor import Executor
from megamorph.storage.arrays.features import FeatureRows
from megamorph.storage.arrays.kernels import delete_kernel_part, get_kernel_path
from megamorph.storage.arrays.measures import read_measures
from megamorph.storage.arrays.values import read_value
from megamorph.storage.layout import (
    SCAN_STAGES,
    get_feature_set_stage,
    get_image_path,
    get_measures_path,
    get_registration_path,
    get_segmentation_path,
    get_velocities_path,
)
from megamorph.storage.parcellations import open_parcellation, read_parcellation_entries
from megamorph.storage.records import delete_record, refresh_record_index, write_record
from megamorph.storage.results import RESULT_STAGE, get_result_path, invalidate_result
from megamorph.storage.scan_status import ScanStatus
from megamorph.storage.snapshot import Snapshot, get_recorded_template_path
from megamorph.storage.store import CorruptDataError, StudyStore

_CHECKS_PER_TASK = 64
_PATH_FUNCTIONS_BY_STAGE = {
    "ingest": get_image_path,
    "segment": get_segmentation_path,
    "register": get_registration_path,
}


class DamagedItem(TypedDict):
    """Missing or corrupt data. `id` is its scan, if it belongs to one, and `what` is its path in the study."""

    stage: str
    id: str | None
    what: str


@dataclass(frozen=True)
class _IntegrityCheck:
    """The data at `path`, which the record `key` of `stage` describes. `read` raises CorruptDataError if it is bad."""

    stage: str
    key: str
    path: str
    read: Callable[[], object]
    scan_id: str | None = None


def verify_study(snapshot: Snapshot, executor: Executor) -> list[DamagedItem]:
    """Return the damaged data, after invalidating its records so that the next run recomputes it."""
    checks = [check for status in snapshot.scan_statuses.values() for check in _iter_scan_checks(snapshot, status)]
    checks += _iter_study_checks(snapshot)
    checks += _iter_parcellation_checks(snapshot)
    batches = batched([check.read for check in checks], _CHECKS_PER_TASK, strict=False)
    results = chain.from_iterable(executor.map(_run_checks, batches, "verify"))
    failed_checks = [check for check, is_intact in zip(checks, results, strict=True) if not is_intact]
    checks_by_record = defaultdict(list)
    for check in failed_checks:
        checks_by_record[check.stage, check.key].append(check)
    for (stage, key), record_checks in checks_by_record.items():
        scan_id = record_checks[0].scan_id
        if scan_id and stage in SCAN_STAGES and _has_own_features(snapshot.scan_statuses[scan_id]):
            _mark_as_damaged(snapshot, stage, key, {check.path for check in record_checks})
        else:
            _invalidate_record(snapshot, stage, key)
    for stage in {check.stage for check in failed_checks}:
        refresh_record_index(snapshot.store, stage)
    return [{"stage": check.stage, "id": check.scan_id, "what": check.path} for check in failed_checks]


def _run_checks(read_functions: Sequence[Callable[[], object]]) -> list[bool]:
    return [_is_intact(read) for read in read_functions]


def _is_intact(read: Callable[[], object]) -> bool:
    try:
        read()
    except CorruptDataError:
        return False
    return True


def _make_value_check(
    store: StudyStore, stage: str, key: str, path: str, input_hash: str, scan_id: str | None = None
) -> _IntegrityCheck:
    return _IntegrityCheck(stage, key, path, partial(read_value, store, path, input_hash), scan_id)


def _iter_scan_checks(snapshot: Snapshot, status: ScanStatus) -> Iterator[_IntegrityCheck]:
    """Yield the checks of one scan's images, segmentation, registration, measures and feature vectors."""
    store, entry, key = snapshot.store, status.entry, str(status.entry.row_index)
    for stage, get_path in _PATH_FUNCTIONS_BY_STAGE.items():
        if status.has_completed(stage) and not entry.is_merged:
            input_hash = status.images_digest if stage == "ingest" else status.input_hashes[stage]
            yield _make_value_check(store, stage, key, get_path(entry.row_index), input_hash, entry.scan_id)
    if status.measure_checksums:
        read = partial(read_measures, store, entry.row_index, status.measure_checksums)
        yield _IntegrityCheck("measure", key, get_measures_path(entry.row_index), read, entry.scan_id)
    records = {"register": status.records.get("register")}
    for name in snapshot.external_feature_sets:
        records[get_feature_set_stage(name)] = snapshot.get_feature_set_record(name, status)
    for stage, record in records.items():
        checksum_records = record.details.get("features", {}) if record else {}
        for name, checksum_record in checksum_records.items():
            rows = FeatureRows.from_checksum_records(store, name, [entry.row_index], [checksum_record])
            yield _IntegrityCheck(stage, key, f"features/{name}", rows.read, entry.scan_id)


def _iter_study_checks(snapshot: Snapshot) -> Iterator[_IntegrityCheck]:
    """Yield the checks of the template, the kernels and the stored results."""
    store = snapshot.store
    for key, record in snapshot.get_records("template").items():
        if not (latest_digest := record.details["latest"]):
            continue
        yield _make_value_check(store, "template", key, get_recorded_template_path(record), latest_digest)
        if not record.details["digest"]:  # Only an unfinished template has stored velocities.
            for row_index, segmentation_hash in record.details["sample"]:
                path = f"{get_velocities_path(record.details['round'])}/{row_index}"
                yield _make_value_check(store, "template", key, path, segmentation_hash)
    for key, record in snapshot.get_records("kernel").items():
        input_hash = record.details.get("reference", record.input_hash)  # A tile is stored under its reference's hash.
        yield _make_value_check(store, "kernel", key, get_kernel_path(key), input_hash)
    for key, record in snapshot.get_records(RESULT_STAGE).items():
        if not record.error:
            yield _make_value_check(store, RESULT_STAGE, key, get_result_path(record), record.input_hash)


def _iter_parcellation_checks(snapshot: Snapshot) -> Iterator[_IntegrityCheck]:
    """Yield the checks of the fused labels. `parcellate` checks and repairs its atlases itself."""
    for name in read_parcellation_entries(snapshot.store):
        parcellation, _ = open_parcellation(snapshot.store, name)
        for scan_id, record in parcellation.get_current_records(snapshot).items():
            if not record.error:
                row_index = snapshot.manifest.entries[scan_id].row_index
                key, path = str(row_index), parcellation.get_path(row_index)
                yield _make_value_check(snapshot.store, parcellation.stage, key, path, record.input_hash, scan_id)


def _has_own_features(status: ScanStatus) -> bool:
    return status.has_completed("register") and not status.entry.is_merged


def _mark_as_damaged(snapshot: Snapshot, stage: str, key: str, damaged_paths: set[str]) -> None:
    """Schedule the repair of a registered scan's data, and keep its intact features in use."""
    record = snapshot.get_records(stage)[key]
    if stage == "register":
        features = record.details["features"]
        intact_features = {name: value for name, value in features.items() if f"features/{name}" not in damaged_paths}
        record = replace(record, details=record.details | {"features": intact_features})
    has_damaged_arrays = _PATH_FUNCTIONS_BY_STAGE[stage](int(key)) in damaged_paths
    write_record(snapshot.store, stage, key, replace(record, is_retryable=has_damaged_arrays))


def _invalidate_record(snapshot: Snapshot, stage: str, key: str) -> None:
    store, record = snapshot.store, snapshot.get_records(stage)[key]
    if stage == "kernel":
        delete_kernel_part(store, key)
    elif stage == RESULT_STAGE:
        invalidate_result(snapshot, key, record)
    elif stage == "template" and record.details["digest"]:
        write_record(store, stage, key, replace(record, is_retryable=True))  # The features remain valid.
    elif stage == "template":
        details = record.details | {"round": 0, "latest": ""}
        write_record(store, stage, key, replace(record, cpu_seconds=0.0, details=details))
    else:
        delete_record(store, stage, key)
