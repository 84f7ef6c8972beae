"""Rough estimates of a run's time, memory and disk space. The coefficients were measured on one core."""

import math
from collections.abc import Sequence
from typing import TypedDict

from megamorph.geometry import Grid
from megamorph.pipeline.stages.template_sample import MAX_TEMPLATE_SAMPLE_SIZE
from megamorph.storage.metadata import StudySettings

_DEFAULT_GRID = Grid.from_center((176, 256, 256), 1)
_STARTUP_SECONDS = 15
_KERNEL_PRODUCTS_PER_SECOND = 3e10


class ResourceEstimate(TypedDict):
    """The resources that a run on `workers` workers needs, as `check --json` prints them."""

    workers: int
    cpu_seconds: float
    wall_seconds: float
    memory_bytes: float
    disk_bytes: float


def estimate_resources(
    grids: Sequence[Grid | None], settings: StudySettings, target_count: int, worker_count: int
) -> ResourceEstimate:
    """Estimate a run on scans with these grids. An unknown grid counts as that of a typical 1 mm scan."""
    scan_count, kernel_count = len(grids), len(settings.default_feature_names)
    megavoxel_counts = [math.prod((grid or _DEFAULT_GRID).shape) / 1e6 for grid in grids]
    voxel_density = (2 / settings.voxel_mm) ** 3  # Relative to 2 mm voxels.
    # Below 2 mm, the velocity mesh and the stored features hardly grow.
    register_seconds = 0.2 + 0.8 * min(voxel_density, 1) + 0.1 * voxel_density
    features_per_scan = 1.75e5 * kernel_count * min(2 / settings.voxel_mm, 1)
    image_seconds = (
        sum(2 + 0.1 * megavoxels for megavoxels in megavoxel_counts)  # The ingest, segment and measure stages
        + register_seconds * (scan_count + min(scan_count, MAX_TEMPLATE_SAMPLE_SIZE))
        + scan_count**2 * features_per_scan / _KERNEL_PRODUCTS_PER_SECOND
    )
    cpu_seconds = image_seconds + target_count * (3 + 500 * (scan_count / 10_000) ** 2.5)
    worker_bytes = 5e8 + max(2e7 * max(megavoxel_counts, default=0), 1e8 * voxel_density)
    model_bytes = bool(target_count) * scan_count**2 * (4 * kernel_count + 24)
    scan_bytes = sum(1.3e6 * megavoxels + 4.7e6 + 4 * features_per_scan for megavoxels in megavoxel_counts)
    return {
        "workers": worker_count,
        "cpu_seconds": cpu_seconds,
        "wall_seconds": _STARTUP_SECONDS + cpu_seconds / min(worker_count, max(scan_count, 1)),
        "memory_bytes": 3e8 + worker_count * worker_bytes + model_bytes,
        "disk_bytes": scan_bytes + 2 * kernel_count * scan_count**2,
    }
