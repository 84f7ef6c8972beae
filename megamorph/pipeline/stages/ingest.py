"""The ingest stage, which copies the images from the user's files into the study."""

import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from megamorph._utils.formatting import format_list
from megamorph.anatomy import TISSUES
from megamorph.exceptions import MegamorphError, ScanError
from megamorph.geometry import Volume
from megamorph.io.images.read import read_scan, read_volume
from megamorph.io.images.source import get_image_signature
from megamorph.pipeline.jobs import Job, make_scan_job
from megamorph.storage.arrays.images import ScanHandle, ScanImages
from megamorph.storage.arrays.values import hash_content
from megamorph.storage.manifest import ManifestEntry
from megamorph.storage.records import RecordDetails, hash_values
from megamorph.storage.scan_status import ScanStatus
from megamorph.storage.snapshot import Snapshot
from megamorph.storage.store import StudyStore

_MAX_CONCURRENT_REQUESTS = 16

_logger = logging.getLogger("megamorph")


def make_ingest_jobs(snapshot: Snapshot, statuses: Iterable[ScanStatus], *, check_for_changes: bool) -> list[Job]:
    """Return jobs for the unread scans and, with `check_for_changes`, for those that failed or whose files changed."""
    statuses = [status for status in statuses if status.entry.files]
    damaged_keys = {key for key, record in snapshot.get_records("ingest").items() if record.is_damaged}
    pending = [
        status for status in statuses if status.pending_stage == "ingest" or str(status.entry.row_index) in damaged_keys
    ]
    if check_for_changes:
        pending += [status for status in statuses if "ingest" in status.records and not status.has_completed("ingest")]
        completed = [status for status in statuses if status.has_completed("ingest")]
        pending += _find_changed_scans([status for status in completed if not status.records["ingest"].is_damaged])
    jobs = []
    for status in pending:
        previous_record = snapshot.get_records("ingest").get(str(status.entry.row_index))
        stored_digest = (
            previous_record.details.get("digest") if previous_record and not previous_record.is_damaged else None
        )
        task = partial(_ingest_scan, snapshot.store, status.entry, stored_digest)
        job = make_scan_job(snapshot, "ingest", status, task, needs_compiled_kernels=False)
        if previous_record and not previous_record.error and previous_record.input_hash != job.input_hash:
            # The stored copy stands in for files that cannot be read. Without signatures, each run tries them again.
            details = previous_record.details | {"stamps": {}}
            job = replace(job, fallback_record=replace(previous_record, input_hash=job.input_hash, details=details))
        jobs.append(job)
    return jobs


def read_scan_images(files: Mapping[str, str], orientation: str | None) -> tuple[ScanImages, RecordDetails]:
    """Return a scan's images, and the digests, original grid and warnings for its record.

    `files` has the T1 scan under "path", and any of the user's own maps under "mask", "lesion", "gm", "wm" and "csf".
    """
    scan = read_scan(files["path"], orientation)
    user_tissues = [tissue for tissue in TISSUES if tissue in files]
    if user_tissues and user_tissues[:2] != ["gm", "wm"]:
        raise ScanError(f"tissue maps must be given for both gm and wm, not only for {format_list(user_tissues)}")
    user_maps = {role: _read_user_map(role, file, orientation) for role, file in files.items() if role != "path"}
    tissues = [user_maps[tissue] for tissue in user_tissues] or None
    images = ScanImages(scan.volume, user_maps.get("mask"), tissues, user_maps.get("lesion"))
    return images, {
        "image": scan.digest,
        "digest": hash_values(scan.digest, {role: hash_content(volume) for role, volume in user_maps.items()}),
        "original": {"shape": scan.original_grid.shape, "affine": scan.original_grid.affine.tolist()},
        "itk_correction": None if scan.itk_correction is None else scan.itk_correction.tolist(),
        "notes": scan.warnings,
    }


def _read_user_map(role: str, file: str, orientation: str | None) -> Volume:
    try:
        return read_volume(file, orientation)
    except ScanError as error:
        raise ScanError(f"its {role}: {error}") from error


def _get_file_signatures(entry: ManifestEntry) -> dict[str, str | None]:
    return {role: get_image_signature(file) for role, file in entry.files.items()}


def _find_changed_scans(statuses: list[ScanStatus]) -> list[ScanStatus]:
    """Return the scans whose files have changed. A scan whose files are missing or inaccessible stays as it is."""
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
        futures = [pool.submit(_get_file_signatures, status.entry) for status in statuses]
    changed_statuses, missing_ids, access_errors = [], [], {}
    for status, future in zip(statuses, futures, strict=True):
        try:
            signatures = future.result()
        except MegamorphError as error:
            access_errors[status.entry.scan_id] = error
            continue
        if None in signatures.values():
            missing_ids.append(status.entry.scan_id)
        elif signatures != status.get_details("ingest").get("stamps", {}):
            changed_statuses.append(status)
    if missing_ids:
        _logger.warning(
            "The study keeps its copy of these scans, whose files are missing: %s", format_list(missing_ids)
        )
    if access_errors:
        _logger.warning(
            "The study keeps its copy of these scans, whose files cannot be accessed: %s. The first error was: %s",
            format_list(access_errors),
            next(iter(access_errors.values())),
        )
    return changed_statuses


def _ingest_scan(store: StudyStore, entry: ManifestEntry, stored_digest: str | None) -> RecordDetails:
    # The signatures come first, so that a file that changes while it is read is read again by the next run.
    signatures = _get_file_signatures(entry)
    images, details = read_scan_images(entry.files, entry.orientation)
    if (digest := details["digest"]) and digest != stored_digest:
        ScanHandle(store, entry.row_index, digest).write_images(images)
    return details | {"stamps": signatures}
