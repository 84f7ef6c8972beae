"""The status of a study's scans, quality control overrides and withdrawals. None of these needs workers."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from megamorph._utils.formatting import format_list
from megamorph.parallel.sharding import Shard
from megamorph.storage.manifest import QCOverride
from megamorph.storage.removal import remove_scans
from megamorph.storage.snapshot import Snapshot, StudyStatus
from megamorph.workflows.context import StudyContext

logger = logging.getLogger("megamorph")


def parse_shard(shard: str | None) -> Shard:
    """Parse the `shard` option. None selects all scans."""
    return Shard.parse(shard or "0/1")


def get_status(context: StudyContext, *, shard: str | None = None) -> StudyStatus:
    """Return each scan's state with the cause of any failure or flag, and the CPU seconds of each stage."""
    snapshot, selected_shard = context.read_snapshot(), parse_shard(shard)
    status = snapshot.get_status()
    entries = snapshot.manifest.entries
    status["scans"] = [scan for scan in status["scans"] if selected_shard.contains_row(entries[scan["id"]].row_index)]
    return status


def set_qc_override(context: StudyContext, ids: Sequence[str], override: QCOverride | None) -> None:
    """Set or clear the override of these scans or participants. "include" also revokes a withdrawal."""
    with context.acquire_lease(override or "include --undo"):
        snapshot = context.read_snapshot()
        manifest = snapshot.manifest
        readmitted_ids = [name for name in ids if override == "include" and manifest.is_withdrawn(name)]
        entries = manifest.find_entries(name for name in ids if name not in readmitted_ids)
        for entry in entries:
            manifest.entries[entry.scan_id] = replace(entry, qc_override=override)
        manifest.readmit_ids(readmitted_ids)
        manifest.write(context.store)
    if readmitted_ids:
        logger.warning("These IDs were removed, and may now be ingested again: %s", format_list(readmitted_ids))
    if override == "exclude" and snapshot.template_record and snapshot.template_digest:
        sample_rows = dict(snapshot.template_record.details["sample"])
        if sample_ids := [entry.scan_id for entry in entries if entry.row_index in sample_rows]:
            logger.warning(
                "The frozen template stays in use, although its sample includes %s. "
                "`Study.run(rebuild=True)` builds one without excluded scans.",
                format_list(sample_ids),
            )


def withdraw_scans(context: StudyContext, ids: Sequence[str]) -> list[str]:
    """Delete the data of these scans or participants, block their IDs, and return the deleted scans' IDs."""
    with context.acquire_lease("remove"):
        removed_ids = remove_scans(context.read_snapshot(), ids)
    snapshot = context.read_snapshot()
    if reason := snapshot.template_stale_reason:
        cost = describe_rebuild_cost(snapshot)
        logger.warning("The template is out of date, because %s. The next run rebuilds it. %s", reason, cost)
    return removed_ids


def describe_rebuild_cost(snapshot: Snapshot) -> str:
    """Return what a new template makes necessary, with the CPU time that the study recorded for that work."""
    stage_seconds = snapshot.get_status()["cpu_seconds"]
    cpu_seconds = sum(seconds for stage, seconds in stage_seconds.items() if stage not in ("ingest", "segment"))
    scan_count = len(snapshot.list_completed_scans("segment"))
    return (
        f"A new template needs new registrations, features and kernels of {scan_count} scans, which took about "
        f"{math.ceil(cpu_seconds / 60)} CPU min. The segmentations stay. Models, analyses, and feature sets that use "
        "the registrations must then be computed again."
    )
