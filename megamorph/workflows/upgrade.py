"""Studies that an earlier version of the image processing segmented.

Such a study serves everything that follows from its stored segmentations. It cannot segment another scan, because the
earlier method no longer exists, until `rebuild` makes all of its image results stale.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from megamorph._utils.formatting import format_list
from megamorph.anatomy import METHOD_VERSION
from megamorph.exceptions import MegamorphError, ScanError
from megamorph.io.files import get_file_signature
from megamorph.pipeline.feature_sets import requires_template
from megamorph.pipeline.stages.ingest import read_scan_images
from megamorph.storage.arrays.images import ScanHandle
from megamorph.storage.manifest import ManifestEntry
from megamorph.storage.metadata import write_method_version
from megamorph.storage.scan_status import ScanStatus, hash_ingest_inputs
from megamorph.storage.snapshot import Snapshot
from megamorph.workflows.context import StudyContext

logger = logging.getLogger("megamorph")

_MAX_CONCURRENT_READS = 4
_REMERGE_STEP = "Upgrade each site's study with `Study.run(rebuild=True)`, and merge them into a new study."


def upgrade_method(context: StudyContext) -> None:
    """Switch the study to the current method, so that the stages redo all image work. The caller holds the lease.

    Raise MegamorphError, and change nothing, unless the study has an intact image of every scan.
    """
    snapshot = context.read_snapshot()
    if snapshot.method_version == METHOD_VERSION:
        return
    if _has_merged_scans(snapshot):
        raise MegamorphError(
            "The study has features that were merged from other studies without their images, so it cannot be "
            f"reprocessed, and stays usable with method version {snapshot.method_version}. {_REMERGE_STEP}"
        )
    scans = [snapshot.get_scan_handle(scan_id) for scan_id in snapshot.list_completed_scans("ingest")]
    with context.open_executor() as executor:
        executor.map(_verify_images, scans, "verify")
    write_method_version(context.store, METHOD_VERSION)
    descriptions = snapshot.feature_set_descriptions
    if stale_names := [name for name in descriptions if requires_template([name], descriptions)]:
        logger.warning(
            "These feature sets depend on the registrations, and need `Study.add` or `Study.change` again: %s",
            format_list(stale_names),
        )


def check_can_segment(snapshot: Snapshot, scan_ids: Sequence[str]) -> None:
    """Raise MegamorphError if there are `scan_ids`, and the study's other scans were segmented by another method."""
    if scan_ids and snapshot.method_version != METHOD_VERSION:
        step = _REMERGE_STEP if _has_merged_scans(snapshot) else "`Study.run(rebuild=True)` reprocesses all scans."
        raise MegamorphError(
            f"The study was processed by method version {snapshot.method_version}, whose features cannot be mixed "
            f"with those of version {METHOD_VERSION}, so it cannot process these scans: {format_list(scan_ids)}. {step}"
        )


def check_can_ingest(snapshot: Snapshot, entries: Iterable[ManifestEntry]) -> None:
    """Raise MegamorphError if one of `entries` is a new or changed scan, which the study could not segment."""
    if snapshot.method_version == METHOD_VERSION:
        return
    entries = [entry for entry in entries if entry.files]
    with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as pool:
        is_new = list(pool.map(partial(_has_new_images, snapshot.scan_statuses), entries))
    check_can_segment(snapshot, [entry.scan_id for entry, new in zip(entries, is_new, strict=True) if new])


def check_template_method(template_method: int, study_method: int, location: object) -> None:
    """Raise MegamorphError unless the template at `location` was built by the method of the study's scans."""
    if template_method == study_method:
        return
    step = (
        "Upgrade its study with `Study.run(rebuild=True)`, and use that study or a model that is refitted on it."
        if template_method < study_method
        else "Use `Study.run(rebuild=True)` with this `template` to reprocess the study."
    )
    raise MegamorphError(
        f"The template of {str(location)!r} was built by method version {template_method}, and the study's scans are "
        f"processed by version {study_method}. {step}"
    )


def _has_merged_scans(snapshot: Snapshot) -> bool:
    return any(entry.is_merged for entry in snapshot.manifest.entries.values())


def _verify_images(scan: ScanHandle) -> None:
    scan.read_images()


def _has_new_images(statuses: Mapping[str, ScanStatus], entry: ManifestEntry) -> bool:
    """Return whether ingesting `entry` would add or replace images. A file that was only moved or touched would not."""
    if (status := statuses.get(entry.scan_id)) is None:
        return True
    has_same_paths = hash_ingest_inputs(entry) == hash_ingest_inputs(status.entry)
    if not status.has_completed("ingest"):
        return not has_same_paths
    try:
        signatures = {role: get_file_signature(file) for role, file in entry.files.items()}
    except MegamorphError:
        return not has_same_paths
    if has_same_paths and (None in signatures.values() or signatures == status.get_details("ingest").get("stamps")):
        return False
    try:
        return read_scan_images(entry.files, entry.orientation)[1]["digest"] != status.images_digest
    except ScanError:
        return True
