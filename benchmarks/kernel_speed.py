"""The time to compute one kernel from a study with 1 GB workers, compared with in-memory BLAS and dask.array.

The default size needs 8 GB of disk and 12 GB of memory.
"""

import argparse
import importlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import zarr
from measurement import print_table
from study_utils import start_local_client, write_synthetic_features
from threadpoolctl import threadpool_limits

from megamorph import Study
from megamorph.storage.arrays.features import BLOCK_SIZE
from megamorph.storage.arrays.kernels import TILE_SIZE, delete_kernel_part
from megamorph.workflows.ingest import add_manifest_rows
from megamorph.workflows.preprocess import update_kernels

FEATURE_NAME = "noise"


def measure_wall_times[T](
    function: Callable[[], T], repeats: int, reset: Callable[[], None] = lambda: None
) -> tuple[T, list[float]]:
    """Return the last result of `function`, and the seconds of each repeat. `reset` runs untimed before each."""
    seconds = []
    for _ in range(repeats):
        reset()
        os.sync()  # Otherwise the system would still be writing the features.
        start_time = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start_time)
    return result, seconds


def create_study(values: np.ndarray, directory: Path) -> Study:
    study, scan_ids = Study(directory), [f"scan-{index:06}" for index in range(len(values))]
    entries = add_manifest_rows(study.context, pd.DataFrame({"participant_id": scan_ids, "session_id": ""}, scan_ids))
    write_synthetic_features(study, FEATURE_NAME, entries.values(), values)
    return study


def delete_kernels(study: Study) -> None:
    for key in study.context.read_snapshot().get_records("kernel"):
        delete_kernel_part(study.store, key)


def center_kernel(kernel: np.ndarray) -> np.ndarray:
    means = kernel.mean(axis=0, dtype=np.float64)
    return kernel - means - means[:, None] + means.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=10_000)
    parser.add_argument("--features", type=int, default=100_000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=2, help="the fastest run of each method is compared")
    parser.add_argument("--limit-peer", action="store_true", help="limit the memory of dask.array's workers too")
    options = parser.parse_args()

    values = np.random.default_rng(0).random((options.scans, options.features), np.float32)
    with tempfile.TemporaryDirectory() as directory:
        # Each method runs just after its own copy of the data is written, so that both read from the page cache.
        with start_local_client(options.workers, "1GB") as client:
            client.run(lambda: importlib.import_module("megamorph.pipeline.stages.kernel").__name__)
            study = create_study(values, Path(directory, "study"))
            snapshot, megamorph_seconds = measure_wall_times(
                lambda: update_kernels(study.context, [FEATURE_NAME]), options.repeats, lambda: delete_kernels(study)
            )
        # dask.array gets the chunks that suit it best. Under the memory limit, the larger ones kill its workers.
        chunks = (TILE_SIZE, BLOCK_SIZE // 4 if options.limit_peer else BLOCK_SIZE)
        with start_local_client(options.workers, "1GB" if options.limit_peer else None):
            zarr_array = zarr.create_array(Path(directory, "copy"), data=values, chunks=chunks, compressors=None)
            dask_array = da.from_zarr(zarr_array) - np.float32(0.5)
            _, dask_seconds = measure_wall_times(
                lambda: da.to_zarr(dask_array @ dask_array.T, Path(directory, "product"), overwrite=True),
                options.repeats,
            )
        values -= np.float32(0.5)
        with threadpool_limits(options.workers):
            expected, blas_seconds = measure_wall_times(lambda: values @ values.T, options.repeats)
        actual = snapshot.read_kernel(FEATURE_NAME, list(snapshot.scan_statuses))
        max_error = abs(center_kernel(actual) - center_kernel(expected)).max()
    flop_count = options.scans * (options.scans + 1) * options.features
    seconds_by_method = {"BLAS in memory": blas_seconds, "megamorph": megamorph_seconds, "dask.array": dask_seconds}
    rows = [
        {
            "method": method,
            "seconds": ", ".join(f"{value:.1f}" for value in seconds),
            "GFLOP/s": flop_count / min(seconds) / 1e9,
            "fraction of BLAS speed": min(blas_seconds) / min(seconds),
            "time / megamorph's": min(seconds) / min(megamorph_seconds),
        }
        for method, seconds in seconds_by_method.items()
    ]
    print_table(f"{options.scans:,} scans by {options.features:,} features on {options.workers} cores", rows)
    print(f"\nLargest difference from BLAS, after centring: {max_error / expected.max():.1e} of the largest entry")


if __name__ == "__main__":
    main()
