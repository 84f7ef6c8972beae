"""Every pattern analysis on a large simulated cohort, on workers that Dask kills if they exceed their memory limit.

The features are simulated directly: smooth maps with as many values as a scan's grey matter, white matter and CSF at
8 mm, from 20 sites, with two planted subtypes. `change` and `caricature` need deformations, so they run on
low-resolution simulated heads, two for each participant.
"""

import argparse
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import psutil
from distributed import Client
from measurement import MEMORY_SAMPLE_SECONDS, TableRow, print_table
from scipy import ndimage
from study_utils import get_statistic, run_image_stages, start_local_client

from megamorph import Study
from megamorph.geometry import Grid
from megamorph.simulate import simulate_cohort

GRID = Grid.from_center((44, 52, 46), 4)
MAX_SITES = 20
DEFORMATION_METHODS = {"change", "caricature"}


def write_map_cohort(directory: Path, scan_count: int) -> Path:
    """Write a map for each participant and their table, and return the table's path."""
    rng, site_count = np.random.default_rng(0), min(MAX_SITES, scan_count // 40)

    def draw_smooth_map() -> np.ndarray:
        return 7 * ndimage.gaussian_filter(rng.standard_normal(GRID.shape, np.float32), 1)

    participant_ids = [f"p{index:05d}" for index in range(scan_count)]
    sites = np.arange(scan_count) % site_count
    subtypes = rng.choice(3, scan_count, p=[0.5, 0.25, 0.25])
    ages = rng.uniform(20, 80, scan_count)
    severities = rng.uniform(0.7, 1.3, scan_count) * (subtypes > 0)
    file_names = [f"{participant_id}.nii" for participant_id in participant_ids]
    site_offsets, age_slope = [draw_smooth_map() for _ in range(site_count)], draw_smooth_map() / 40
    # The region of subtype 0, the controls, lies outside the grid.
    region_masks = [np.linalg.norm(GRID.compute_coordinates() - (x, 0, 0), axis=-1) < 24 for x in (1000, -40, 40)]
    for index, file_name in enumerate(file_names):
        values = 20 + draw_smooth_map() + site_offsets[sites[index]] + float(ages[index]) * age_slope
        values = values - 2.5 * severities[index] * region_masks[subtypes[index]]
        nib.Nifti1Image(values.astype(np.float32), GRID.affine).to_filename(directory / file_name)
    columns = {
        "participant_id": participant_ids,
        "site": sites,
        "age": ages,
        "diagnosis": np.where(subtypes > 0, "patient", "control"),
        "severity": severities,
        "map": file_names,
    }
    pd.DataFrame(columns).to_csv(directory / "cohort.tsv", sep="\t", index=False)
    return directory / "cohort.tsv"


def process_simulated_heads(study: Study, directory: Path, scan_count: int) -> None:
    table_path = simulate_cohort(scan_count // 2, voxel_mm=6, visits=2).write(directory, workers=2)
    study.ingest(table_path, site="site", voxel=8)
    run_image_stages(study)


def measure_method(client: Client, run_method: Callable[[], object]) -> TableRow:
    """Return the wall time, the sampled peak memory of the client and the largest worker, and the method's result."""
    worker_pids = {*client.run(os.getpid).values()}
    processes = [psutil.Process(), *map(psutil.Process, worker_pids)]
    peaks_mb, stop_event = np.zeros(len(processes)), threading.Event()

    def sample_memory() -> None:
        while not stop_event.wait(MEMORY_SAMPLE_SECONDS):
            np.maximum(peaks_mb, [process.memory_info().rss / 1e6 for process in processes], out=peaks_mb)

    sampler, start_time = threading.Thread(target=sample_memory), time.perf_counter()
    sampler.start()
    try:
        result = run_method()
    finally:
        stop_event.set()
        sampler.join()
    if worker_pids != {*client.run(os.getpid).values()}:
        sys.exit("A worker was killed.")
    wall_seconds = time.perf_counter() - start_time
    return {"wall s": wall_seconds, "worker MB": peaks_mb[1:].max(), "client MB": peaks_mb[0], "result": result}


def make_methods(maps: Study, heads: Study, directory: Path, permutations: int) -> dict[str, Callable[[], object]]:
    """Return, for each method, a function that runs it and returns its main statistic."""
    age = ["age"]
    return {
        "vbm": lambda: get_statistic(
            maps.vbm("diagnosis", permutations=permutations, confounds=age), "significant", "fwe"
        ),
        "network": lambda: get_statistic(
            maps.network("diagnosis", permutations=permutations, confounds=age), "regions"
        ),
        "cluster": lambda: get_statistic(maps.cluster("diagnosis"), "sizes"),
        "hydra": lambda: get_statistic(maps.cluster("diagnosis", method="hydra"), "sizes"),
        "normative": lambda: get_statistic(maps.normative("diagnosis", directory / "normative"), "control_sd"),
        "compare": lambda: maps.fit("diagnosis", model="compare", confounds=age, folds=2).metrics["auc"],
        "pattern": lambda: maps.fit("severity", model="pattern", confounds=age, folds=2).metrics["r"],
        "fit network": lambda: maps.fit("diagnosis", model="network", confounds=age, folds=2).metrics["auc"],
        "weights": lambda: get_statistic(maps.weights("severity", confounds=age, folds=2), "metrics", "r"),
        "change": lambda: get_statistic(heads.change("diagnosis", directory / "change"), "rates", "gm"),
        "caricature": lambda: get_statistic(heads.caricature("age"), "metrics", "r"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=5000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--permutations", type=int, default=1000)
    parser.add_argument("--only", action="append", help="the name of a method; may be repeated")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name, start_local_client(options.workers, "2GB") as client:
        directory = Path(directory_name)
        map_study, head_study = Study(directory / "maps.zarr"), Study(directory / "heads.zarr")
        methods = make_methods(map_study, head_study, directory, options.permutations)
        selected_names, rows = options.only or list(methods), []
        if set(selected_names) - DEFORMATION_METHODS:
            map_study.add(write_map_cohort(directory, options.scans), name="gm", maps="map")
        for name in selected_names:
            if name in DEFORMATION_METHODS and head_study.store.is_empty():
                process_simulated_heads(head_study, directory, options.scans)
            rows.append({"method": name, **measure_method(client, methods[name])})
            print(rows[-1], file=sys.stderr)
    print_table(f"{options.scans:,} scans, workers of 2 GB", rows)


if __name__ == "__main__":
    main()
