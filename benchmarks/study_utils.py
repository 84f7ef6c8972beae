"""Helpers for benchmarks that call megamorph in their own process."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client

from megamorph import AnalysisResult, Study
from megamorph.pipeline.feature_sets import get_default_feature_names
from megamorph.storage.arrays.features import write_feature_vector
from megamorph.storage.feature_sets import write_feature_set_entry
from megamorph.storage.layout import get_feature_set_stage
from megamorph.storage.manifest import ManifestEntry
from megamorph.storage.records import Record, refresh_record_index, write_record


def start_local_client(worker_count: int, memory_limit: str | None) -> Client:
    """Start single-threaded workers on the loopback interface, and make them the current Dask client's."""
    return Client(
        n_workers=worker_count,
        threads_per_worker=1,
        memory_limit=memory_limit,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )


def write_synthetic_features(study: Study, name: str, entries: Iterable[ManifestEntry], values: np.ndarray) -> None:
    """Store each row of `values` as the corresponding scan's vector in a new external feature set."""
    stage = get_feature_set_stage(name)
    write_feature_set_entry(study.store, name, {"kind": "surfaces", "vertices": values.shape[1], "width_mm": None})
    for entry, vector in zip(entries, values, strict=True):
        checksum_record = write_feature_vector(study.store, name, entry.row_index, vector)
        write_record(study.store, stage, entry.row_index, Record("", details={"features": {name: checksum_record}}))
    refresh_record_index(study.store, stage)


def read_default_kernels(study_path: Path) -> np.ndarray:
    """Return the stacked kernels of the default feature sets, for all usable scans."""
    snapshot = Study(study_path).context.read_snapshot()
    names = get_default_feature_names(snapshot)
    scan_ids = snapshot.list_usable_scans(names)
    return np.stack([snapshot.read_kernel(name, scan_ids) for name in names])


def run_image_stages(study: Study) -> None:
    study.segment()
    study.template()
    study.register()


def get_statistic(result: AnalysisResult, *keys: str) -> Any:
    """Return the value at the nested `keys` of an analysis's statistics."""
    value: Any = result.statistics
    for key in keys:
        value = value[key]
    return value
