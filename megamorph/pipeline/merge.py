"""Merging the features of studies that share one template. No image, tissue map or file name is copied."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import pandas as pd

from megamorph._utils.executor import Executor
from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.io.images.formats import get_image_stem
from megamorph.io.tables.identifiers import normalize_participant_id
from megamorph.pipeline.manifest_update import ManifestUpdate
from megamorph.storage.arrays.features import FeatureRows, write_feature_vector
from megamorph.storage.arrays.measures import read_measures, write_measures
from megamorph.storage.feature_sets import write_feature_set_entry
from megamorph.storage.layout import SCAN_STAGES, get_feature_set_stage
from megamorph.storage.manifest import ManifestEntry
from megamorph.storage.metadata import StudySettings
from megamorph.storage.records import Record, delete_record, refresh_record_index, write_record
from megamorph.storage.scan_status import ScanStatus, hash_ingest_inputs
from megamorph.storage.snapshot import Snapshot
from megamorph.storage.store import StudyStore

_logger = logging.getLogger("megamorph")


@dataclass(frozen=True)
class MergeSource:
    """A study, and those of its scans that are to be merged into another."""

    snapshot: Snapshot
    statuses: list[ScanStatus]

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot, selected_ids: pd.Index | None = None) -> Self:
        """Select the scans that have features, among `selected_ids` if given, and warn about the others."""
        if snapshot.has_t1:
            snapshot.get_template_handle()  # Raises, with the reason, if there is no current template.
        statuses, skipped_ids = [], []
        for scan_id, status in snapshot.scan_statuses.items():
            if selected_ids is not None and scan_id not in selected_ids:
                continue
            if status.entry.has_t1 and (status.pending_stage or not status.has_completed("register")):
                skipped_ids.append(scan_id)
            else:
                statuses.append(status)
        if not statuses:
            raise MegamorphError(f"{snapshot.store} has no scan with features. Run `Study.register` on it.")
        if skipped_ids:
            _logger.warning(
                "These scans of %s have no features and are not merged: %s", snapshot.store, format_list(skipped_ids)
            )
        return cls(snapshot, statuses)


def get_common_settings(sources: Sequence[MergeSource], target: Snapshot | None) -> StudySettings:
    """Return the settings of the merged study. Raise MegamorphError if two of the studies are incompatible."""
    _check_same_method([*([target] if target else []), *(source.snapshot for source in sources)])
    snapshots = [target] if target and target.template_record else []
    snapshots += [source.snapshot for source in sources if source.snapshot.has_t1]
    first, *others = snapshots or [target or sources[0].snapshot]
    for other in others:
        _check_comparable(first, other)
    extra_features = set(first.settings.extra_features).intersection(
        *(other.settings.extra_features for other in others)
    )
    site_column = (target.settings.site_column if target else None) or first.settings.site_column
    return replace(first.settings, extra_features=tuple(extra_features), site_column=site_column)


def check_mergeable(sources: Sequence[MergeSource], target: Snapshot | None) -> None:
    """Raise MegamorphError if two studies describe one feature set differently, or use the same ID.

    A study that was merged into `target` before does not conflict with its own earlier copy.
    """
    feature_set_entries = dict(target.external_feature_sets) if target else {}
    source_stores_by_id: dict[str, StudyStore] = {}
    for source in sources:
        store = source.snapshot.store
        if target and store == target.store:
            raise MegamorphError(f"{store} cannot be merged into itself.")
        for name, entry in source.snapshot.external_feature_sets.items():
            if feature_set_entries.setdefault(name, entry) != entry:
                raise MegamorphError(
                    f"The feature set {name!r} of {store} has other columns, another space or other settings than "
                    "in the other studies."
                )
        source_ids = _get_normalized_ids([status.entry for status in source.statuses])
        stores_by_id = dict(source_stores_by_id)
        if target:
            stores_by_id |= dict.fromkeys(_get_unrelated_ids(target, source), target.store)
        if conflicts := sorted(source_ids.keys() & stores_by_id.keys()):
            raise MegamorphError(
                f"These IDs are in both {stores_by_id[conflicts[0]]} and {store}: "
                f"{format_list(source_ids[key] for key in conflicts)}. "
                "Give each site's participants unique IDs, for example with the site as a prefix."
            )
        source_stores_by_id |= dict.fromkeys(source_ids, store)


def merge_sources(sources: Sequence[MergeSource], target: Snapshot, executor: Executor) -> None:
    """Copy the phenotypes, records and feature vectors of `sources` into `target`.

    The caller must hold the lease, and must have stored the target's settings and template.
    """
    update, copy_jobs = ManifestUpdate(target.store), []
    for source in sources:
        for name, set_entry in source.snapshot.external_feature_sets.items():
            write_feature_set_entry(target.store, name, set_entry["description"], has_kernel=set_entry["kernel"])
        table = source.snapshot.phenotypes.loc[[status.entry.scan_id for status in source.statuses]]
        entries = update.add_scans(table.drop(columns=[name for name in table if _contains_file_names(table[name])]))
        for status in source.statuses:
            if (entry := entries.get(status.entry.scan_id)) is None:  # The participant was removed from the target.
                continue
            qc_override = status.entry.qc_override or entry.qc_override
            entry = replace(entry, is_merged=status.entry.has_t1, qc_override=qc_override)
            update.manifest.entries[entry.scan_id] = entry
            if records := _get_records_to_copy(source.snapshot, status, target, entry):
                copy_jobs.append(
                    _CopyJob(source.snapshot.store, status.entry.row_index, target.store, entry.row_index, records)
                )
    update.commit()
    executor.map(_copy_scan, copy_jobs, "merge")
    for stage in {stage for job in copy_jobs for stage in job.records}:
        refresh_record_index(target.store, stage)


@dataclass(frozen=True)
class _CopyJob:
    """The records, by stage, that one scan is to have in the target. They name the feature vectors to copy."""

    source_store: StudyStore
    source_row_index: int
    target_store: StudyStore
    target_row_index: int
    records: dict[str, Record]


def _copy_scan(job: _CopyJob) -> None:
    for stage, record in job.records.items():
        delete_record(job.target_store, stage, job.target_row_index)
        for name, checksum_record in record.details.get("features", {}).items():
            rows = FeatureRows.from_checksum_records(job.source_store, name, [job.source_row_index], [checksum_record])
            write_feature_vector(job.target_store, name, job.target_row_index, rows.read())
        if checksum_records := record.details.get("measures"):
            vectors = read_measures(job.source_store, job.source_row_index, checksum_records)
            write_measures(job.target_store, job.target_row_index, vectors)
        write_record(job.target_store, stage, job.target_row_index, record)


def _check_same_method(snapshots: Sequence[Snapshot]) -> None:
    stores_by_method = {
        snapshot.method_version: snapshot.store for snapshot in snapshots if snapshot.has_t1 or snapshot.template_record
    }
    if len(stores_by_method) > 1:
        earlier, later = min(stores_by_method), max(stores_by_method)
        raise MegamorphError(
            f"{stores_by_method[earlier]} has method version {earlier} and {stores_by_method[later]} has version "
            f"{later}, so their features cannot be mixed. Upgrade each site's study with `Study.run(rebuild=True)` and "
            "one `template`, and merge them into a new study."
        )


def _check_comparable(first: Snapshot, second: Snapshot) -> None:
    setting_pairs = {
        "voxel sizes": (first.settings.voxel_mm, second.settings.voxel_mm),
        "smoothing widths": (first.settings.fwhms_mm, second.settings.fwhms_mm),
        "templates": tuple(snapshot.template_digest or "none that is current" for snapshot in (first, second)),
    }
    for setting, (first_value, second_value) in setting_pairs.items():
        if first_value != second_value:
            raise MegamorphError(
                f"{first.store} and {second.store} have different {setting} ({first_value} and {second_value}), so "
                "their features cannot be compared. Process every site with the same `template` and `widths`."
            )


def _get_normalized_ids(entries: Sequence[ManifestEntry]) -> dict[str, str]:
    """Return the scan and participant IDs of `entries`, keyed by their normalized form."""
    identifiers = (identifier for entry in entries for identifier in (entry.scan_id, entry.participant_id))
    return {normalize_participant_id(identifier): identifier for identifier in identifiers}


def _get_unrelated_ids(target: Snapshot, source: MergeSource) -> set[str]:
    """Return the target's normalized IDs, except those of participants that were merged from `source` before.

    Such a participant has a scan without files in the target, whose ID and content match a scan of `source`.
    """
    source_contents = {
        normalize_participant_id(status.entry.scan_id): _get_content_key(source.snapshot, status)
        for status in source.statuses
    }
    merged_participant_ids = {
        status.entry.participant_id
        for scan_id, status in target.scan_statuses.items()
        if not status.entry.files
        and (normalized_id := normalize_participant_id(scan_id)) in source_contents
        and _get_content_key(target, status) in (None, source_contents[normalized_id])
    }
    entries = target.manifest.entries.values()
    unrelated_entries = [
        entry for entry in entries if entry.files or entry.participant_id not in merged_participant_ids
    ]
    return set(_get_normalized_ids(unrelated_entries))


def _get_content_key(snapshot: Snapshot, status: ScanStatus) -> object:
    """Return a value that identifies a scan's data: its image digest, or else its external vectors' checksums."""
    if status.has_completed("ingest"):
        return status.records["ingest"].details["image"]
    records = _get_external_records(snapshot, status)
    return {stage: record.details["features"] for stage, record in records.items()} or None


def _get_external_records(snapshot: Snapshot, status: ScanStatus) -> dict[str, Record]:
    """Return the records, by stage, of the external sets in which the scan has a vector."""
    return {
        get_feature_set_stage(name): record
        for name in snapshot.external_feature_sets
        if (record := snapshot.get_feature_set_record(name, status)) and "features" in record.details
    }


def _contains_file_names(column: pd.Series) -> bool:
    return any(isinstance(cell, str) and get_image_stem(cell) for cell in column)


def _get_records_to_copy(
    source: Snapshot, status: ScanStatus, target: Snapshot, target_entry: ManifestEntry
) -> dict[str, Record]:
    """Return the records, by stage, that the target lacks, without the details of the scan's original files."""
    source_records = {stage: status.records[stage] for stage in SCAN_STAGES if stage in status.records}
    if status.measure_record and status.measure_checksums:
        source_records["measure"] = status.measure_record
    records_to_copy = {}
    for stage, record in (source_records | _get_external_records(source, status)).items():
        details = record.details.copy()
        details.pop("stamps", None)
        details.pop("original", None)
        if stage == "register":
            details["features"] = {name: details["features"][name] for name in target.settings.feature_names}
        input_hash = hash_ingest_inputs(target_entry) if stage == "ingest" else record.input_hash
        target_record = Record(input_hash, details=details)
        if target_record != target.get_records(stage).get(str(target_entry.row_index)):
            records_to_copy[stage] = target_record
    return records_to_copy
