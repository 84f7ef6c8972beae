"""Deletion of participants' data, and of unused features, from a study."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from megamorph.io.tables.identifiers import normalize_participant_id
from megamorph.storage.arrays.features import get_feature_path
from megamorph.storage.arrays.kernels import delete_kernel_part, remove_rows_from_kernels
from megamorph.storage.layout import (
    REPORT_FILES,
    SCAN_STAGES,
    get_feature_set_stage,
    get_image_path,
    get_measures_path,
    get_registration_path,
    get_segmentation_path,
)
from megamorph.storage.manifest import ManifestEntry, ScanManifest
from megamorph.storage.parcellations import (
    delete_atlases_of_image,
    get_parcellation_path,
    get_parcellation_stage,
    read_parcellation_entries,
)
from megamorph.storage.phenotypes import read_phenotypes, write_phenotypes
from megamorph.storage.records import delete_record, refresh_record_index, write_record
from megamorph.storage.redaction import redact_ids
from megamorph.storage.results import remove_from_results
from megamorph.storage.snapshot import Snapshot
from megamorph.storage.store import StudyStore


def remove_scans(snapshot: Snapshot, ids: Sequence[str]) -> list[str]:
    """Delete all data of these scans or participants, and return the IDs of the deleted scans.

    The manifest is updated last, so an interrupted removal can be repeated.
    """
    store, manifest = snapshot.store, snapshot.manifest
    active_ids = [identifier for identifier in ids if not manifest.is_withdrawn(identifier)]
    entries = manifest.find_entries(active_ids)
    row_indices = [entry.row_index for entry in entries]

    is_removed = _make_id_predicate(manifest, entries)
    remove_from_results(snapshot, row_indices, is_removed)
    if entries:
        for report_file in REPORT_FILES:
            store.delete_object(report_file)
    for row_index in row_indices:  # This precedes the deletion of the records that identify the images.
        if (record := snapshot.get_records("ingest").get(str(row_index))) and "image" in record.details:
            delete_atlases_of_image(store, record.details["image"])
    parcellation_stages = map(get_parcellation_stage, read_parcellation_entries(store))
    feature_set_stages = map(get_feature_set_stage, snapshot.external_feature_sets)
    for stage in (*SCAN_STAGES, "measure", *feature_set_stages, *parcellation_stages):
        for key, record in snapshot.get_records(stage).items():
            qc_failures = record.details.get("faults", [])
            if (redacted_failures := redact_ids(qc_failures, is_removed)) != qc_failures:
                write_record(store, stage, key, replace(record, details=record.details | {"faults": redacted_failures}))
        for row_index in row_indices:
            delete_record(store, stage, row_index)
        refresh_record_index(store, stage)
    _delete_scan_arrays(store, row_indices)
    remove_rows_from_kernels(store, row_indices, snapshot.get_records("kernel"))
    refresh_record_index(store, "kernel")
    write_phenotypes(store, read_phenotypes(store).drop(index=row_indices, errors="ignore"))

    for entry in entries:
        del manifest.entries[entry.scan_id]
    manifest.withdraw_ids(active_ids)
    manifest.write(store)
    return sorted(entry.scan_id for entry in entries)


def _make_id_predicate(manifest: ScanManifest, entries: Sequence[ManifestEntry]) -> Callable[[str], bool]:
    """Return a test for the IDs of `entries`, except those of participants who have other scans."""
    scan_ids = {entry.scan_id for entry in entries}
    remaining_ids = {entry.participant_id for entry in manifest.entries.values() if entry.scan_id not in scan_ids}
    keys = set(map(normalize_participant_id, scan_ids | ({entry.participant_id for entry in entries} - remaining_ids)))
    return lambda identifier: normalize_participant_id(identifier) in keys or manifest.is_withdrawn(identifier)


def list_unused_features(snapshot: Snapshot) -> set[str]:
    """Return the stored features that the settings no longer list, such as those of earlier widths."""
    names = {key.partition("@")[0] for key in snapshot.get_records("kernel")}
    names.update(*(record.details.get("features", {}) for record in snapshot.get_records("register").values()))
    return names - {*snapshot.settings.feature_names, *snapshot.external_feature_sets}


def delete_unused_features(snapshot: Snapshot) -> None:
    """Delete the vectors and kernels of the unused features, each after the records that refer to it."""
    store, unused_names = snapshot.store, list_unused_features(snapshot)
    for key, record in snapshot.get_records("register").items():
        features = record.details.get("features", {})
        if features.keys() & unused_names:
            retained_features = {name: value for name, value in features.items() if name not in unused_names}
            write_record(
                store, "register", key, replace(record, details=record.details | {"features": retained_features})
            )
    for name in unused_names:
        store.delete_prefix(f"features/{name}")
    for key in snapshot.get_records("kernel"):
        if key.partition("@")[0] in unused_names:
            delete_kernel_part(store, key)
    for name in unused_names:
        store.delete_prefix(f"kernels/{name}")
    for stage in ("register", "kernel"):
        refresh_record_index(store, stage)


def delete_other_template_data(store: StudyStore, template_path: str) -> None:
    """Delete earlier templates, the intermediate results of builds, and everything that was derived from a template."""
    for group in _list_subgroups(store, "template"):
        if (path := f"template/{group}") != template_path:
            store.delete_prefix(path)


def _delete_scan_arrays(store: StudyStore, row_indices: Sequence[int]) -> None:
    # List the store, because earlier settings and interrupted runs can leave data that no record refers to.
    feature_names, template_groups = _list_subgroups(store, "features"), _list_subgroups(store, "template")
    parcellation_names = list(read_parcellation_entries(store))
    for row_index in row_indices:
        for name in parcellation_names:
            store.delete_prefix(get_parcellation_path(name, row_index))
        for get_path in (get_image_path, get_segmentation_path, get_registration_path):
            store.delete_prefix(get_path(row_index))
        store.delete_object(get_measures_path(row_index))
        for group in template_groups:
            store.delete_prefix(f"template/{group}/{row_index}")
        for name in feature_names:
            store.delete_object(get_feature_path(name, row_index))


def _list_subgroups(store: StudyStore, group: str) -> set[str]:
    return {path.partition("/")[0] for path in store.list_objects(group) if "/" in path}
