"""The speed-up from additional workers on real scans, and the time, memory and storage per scan."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from measurement import print_table, run_megamorph
from study_utils import read_default_kernels

from megamorph import Study
from megamorph.anatomy import warm_up
from megamorph.io.datasets.discovery import discover_scans

PER_SCAN_GROUPS = ("images", "segmentations", "registrations", "features")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--scans", type=int, help="the maximum number of scans to use")
    parser.add_argument("--voxel", type=float, default=2)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()

    warm_up()  # Exclude compilation from the first run's time.
    paths = discover_scans(options.table).frame["path"][: options.scans].tolist()
    with tempfile.TemporaryDirectory() as directory:
        study_paths = {worker_count: Path(directory, f"{worker_count}.zarr") for worker_count in options.workers}
        results = {
            worker_count: run_megamorph(
                "run", *paths, path, "--voxel", options.voxel, "--workers", worker_count, "--json"
            )
            for worker_count, path in study_paths.items()
        }
        baseline_path, baseline = study_paths[options.workers[0]], results[options.workers[0]]
        expected_kernels = read_default_kernels(baseline_path)
        rows = [
            {
                "workers": worker_count,
                "seconds": result.wall_seconds,
                "speed-up": baseline.wall_seconds / result.wall_seconds,
                "largest process, MB": result.peak_mb,
                "same kernels": np.array_equal(read_default_kernels(study_paths[worker_count]), expected_kernels),
            }
            for worker_count, result in results.items()
        ]
        store = Study(baseline_path).store
        megabytes = {
            group: sum(metadata["size"] for metadata in store.list_objects(group).values()) / 1e6 / len(paths)
            for group in PER_SCAN_GROUPS
        }
    seconds = {stage: total / len(paths) for stage, total in json.loads(baseline.stdout)["cpu_seconds"].items()}
    print_table(f"`megamorph run` on {len(paths)} scans at {options.voxel:g} mm", rows)
    print_table("CPU seconds per scan", [seconds])
    print_table("MB per scan", [megabytes])


if __name__ == "__main__":
    main()
