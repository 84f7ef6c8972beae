"""The segment stage, which stores each scan's tissue maps, volumes and quality metrics."""

from collections.abc import Iterable
from functools import partial

from megamorph.anatomy.quality_control import find_qc_failures, find_qc_warnings
from megamorph.pipeline.jobs import Job, make_scan_job
from megamorph.pipeline.scan_processing import segment_images
from megamorph.storage.arrays.images import ScanHandle
from megamorph.storage.arrays.values import write_value
from megamorph.storage.layout import get_segmentation_path
from megamorph.storage.records import RecordDetails
from megamorph.storage.scan_status import ScanStatus
from megamorph.storage.snapshot import Snapshot


def make_segment_jobs(snapshot: Snapshot, statuses: Iterable[ScanStatus]) -> list[Job]:
    jobs = []
    for status in statuses:
        if status.needs_stage("segment"):
            task = partial(_segment_stored_scan, snapshot.get_scan_handle(status.entry.scan_id))
            jobs.append(make_scan_job(snapshot, "segment", status, task, needs_compiled_kernels=True))
    return jobs


def _segment_stored_scan(scan: ScanHandle) -> RecordDetails:
    segmentation = segment_images(scan.read_images())
    write_value(scan.store, get_segmentation_path(scan.row_index), segmentation, scan.segmentation_hash)
    volumes = segmentation.compute_volumes()
    if (hypointensities := segmentation.hypointensities) is not None:
        volumes["wmh_ml"] = int(hypointensities.values.sum()) * hypointensities.grid.voxel_mm3 / 255_000
    quality, locations = segmentation.quality, segmentation.artifact_locations
    return {
        "quality": quality,
        "faults": find_qc_failures(quality, locations),
        "notes": find_qc_warnings(quality, locations),
        "volumes": volumes,
    }
