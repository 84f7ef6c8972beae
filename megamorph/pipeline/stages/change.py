"""Computing and storing each participant's annual change, as feature sets in the row of their first visit."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial

import pandas as pd

from megamorph._utils.executor import Executor
from megamorph._utils.formatting import format_list
from megamorph.anatomy.registration.longitudinal import (
    LONGITUDINAL_METHOD_VERSION,
    compute_annual_change,
    compute_change_vectors,
)
from megamorph.exceptions import MegamorphError
from megamorph.pipeline.feature_sets import get_external_feature_sets
from megamorph.pipeline.feature_sets.longitudinal import LongitudinalFeatureSet, hash_visits
from megamorph.pipeline.jobs import Job, run_jobs
from megamorph.pipeline.stages.add_features import delete_vector, finalize_feature_set
from megamorph.storage.arrays.features import write_feature_vector
from megamorph.storage.arrays.images import ScanHandle, TemplateHandle
from megamorph.storage.feature_sets import write_feature_set_entry
from megamorph.storage.layout import get_feature_set_stage
from megamorph.storage.records import Record, RecordDetails, delete_record, read_records, write_record
from megamorph.storage.snapshot import Snapshot

# One job stores all of these. The record of the first is written last, and so marks the others as complete.
CHANGE_SET_NAMES = ("change", "change_fine", "change_gm", "change_wm", "change_csf")

_logger = logging.getLogger("megamorph")


def check_change_set_names(snapshot: Snapshot) -> None:
    """Raise MegamorphError if a set that the user added has one of the names under which change is stored."""
    feature_sets = get_external_feature_sets(snapshot.feature_set_descriptions)
    user_names = {
        feature_set.name for feature_set in feature_sets if not isinstance(feature_set, LongitudinalFeatureSet)
    }
    if conflicts := [name for name in CHANGE_SET_NAMES if name in user_names]:
        raise MegamorphError(
            f"The study has an added feature set named {format_list(conflicts)}, a name that `Study.change` needs."
        )


def store_change(
    snapshot: Snapshot,
    visit_years: Mapping[str, pd.Series],
    dropped_scan_ids: Sequence[str],
    date_column: str,
    executor: Executor,
) -> None:
    """Store the change that is missing or stale, and delete that of the scans in `dropped_scan_ids`.

    `visit_years` maps the ID of a participant's first scan to the time in years of each visit, by scan ID.
    """
    store, method_version = snapshot.store, _get_stored_method_version(snapshot)
    if method_version != LONGITUDINAL_METHOD_VERSION and _find_pending_hashes(snapshot, visit_years, method_version):
        _check_can_recompute(snapshot, method_version)
        _logger.warning("All change is measured again, because method version %d measured it.", method_version)
        method_version = LONGITUDINAL_METHOD_VERSION
        dropped_scan_ids = list(snapshot.manifest.entries)
    for name in CHANGE_SET_NAMES:
        feature_set = LongitudinalFeatureSet.from_date_column(name, date_column, method_version)
        write_feature_set_entry(store, name, feature_set.description)
        for scan_id in dropped_scan_ids:
            row_index = snapshot.manifest.entries[scan_id].row_index
            if str(row_index) in snapshot.get_records(get_feature_set_stage(name)):
                delete_vector(store, name, row_index)
    primary_stage, jobs = get_feature_set_stage(CHANGE_SET_NAMES[0]), []
    for scan_id, input_hash in _find_pending_hashes(snapshot, visit_years, method_version).items():
        row_index, years = snapshot.manifest.entries[scan_id].row_index, visit_years[scan_id]
        scans = {visit_id: snapshot.get_scan_handle(visit_id) for visit_id in years.index}
        task = partial(_store_participant_change, scans, years.tolist(), snapshot.get_template_handle(), input_hash)
        previous_record = snapshot.get_records(primary_stage).get(str(row_index))
        jobs.append(
            Job(store, primary_stage, row_index, input_hash, task, previous_record, needs_compiled_kernels=True)
        )
    run_jobs(executor, jobs, "change")
    for name in CHANGE_SET_NAMES:
        finalize_feature_set(snapshot, name, read_records(store, get_feature_set_stage(name)))


def _get_stored_method_version(snapshot: Snapshot) -> int:
    name = CHANGE_SET_NAMES[0]
    if (description := snapshot.feature_set_descriptions.get(name)) is None:
        return LONGITUDINAL_METHOD_VERSION
    return LongitudinalFeatureSet(name, description).method_version


def _find_pending_hashes(
    snapshot: Snapshot, visit_years: Mapping[str, pd.Series], method_version: int
) -> dict[str, str]:
    """Return the input hash of each participant, by first scan ID, whose change is missing, failed or stale."""
    pending_hashes = {}
    for scan_id, years in visit_years.items():
        input_hash, status = hash_visits(snapshot, years, method_version), snapshot.scan_statuses[scan_id]
        records = [snapshot.get_feature_set_record(name, status) for name in CHANGE_SET_NAMES]
        if not all(record and record.input_hash == input_hash and not record.error for record in records):
            pending_hashes[scan_id] = input_hash
    return pending_hashes


def _check_can_recompute(snapshot: Snapshot, stored_version: int) -> None:
    scan_ids = snapshot.list_scans_with_feature(CHANGE_SET_NAMES[0])
    if any(snapshot.manifest.entries[scan_id].is_merged for scan_id in scan_ids):
        raise MegamorphError(
            f"The study has change of method version {stored_version} that was merged without its images, and cannot "
            f"be mixed with that of version {LONGITUDINAL_METHOD_VERSION}. Upgrade each site's study with "
            "`Study.run(rebuild=True)` and `Study.change`, and merge them into a new study."
        )


def _store_participant_change(
    scans: dict[str, ScanHandle], years: list[float], template: TemplateHandle, input_hash: str
) -> RecordDetails:
    """Store every set's vector and all records but the first set's, whose details are returned."""
    first_scan = next(iter(scans.values()))
    store, row_index = first_scan.store, first_scan.row_index
    primary_name, *other_names = CHANGE_SET_NAMES
    for name in other_names:
        delete_record(store, get_feature_set_stage(name), row_index)
    segmentations = [scan.read_segmentation() for scan in scans.values()]
    registrations = [scan.read_registration() for scan in scans.values()]
    images = [scan.read_images().t1 for scan in scans.values()]
    change = compute_annual_change(images, segmentations, registrations, years, template.read())
    vectors = compute_change_vectors(change.rates)
    details: dict[str, RecordDetails] = {
        name: {
            "registration": first_scan.registration_hash,
            "visits": list(scans),
            "features": {name: write_feature_vector(store, name, row_index, vectors[name])},
        }
        for name in CHANGE_SET_NAMES
    }
    if change.drift_rate is not None:
        details[primary_name]["drift"] = change.drift_rate
    for name in other_names:
        write_record(store, get_feature_set_stage(name), row_index, Record(input_hash, details=details[name]))
    return details[primary_name]
