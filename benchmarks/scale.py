"""Scaling from ingest to a fitted model on large cohorts of small simulated scans.

It measures the time per scan, the peak memory, the time of `status`, and the cost of adding ten more scans.
"""

import argparse
import json
from pathlib import Path

import pandas as pd
from measurement import TableRow, print_table, run_megamorph

from megamorph import Study
from megamorph._utils.resources import get_cpu_count
from megamorph.simulate import simulate_cohort

STAGES_AFTER_INGEST = ("segment", "template", "register", "kernel")
ADDED_SCAN_COUNT = 10


def measure_cohort(
    table_path: Path, added_table_path: Path, study_path: Path, scan_count: int, voxel_mm: float
) -> tuple[TableRow, TableRow, TableRow]:
    """Process a cohort and then the added scans, and return rows of times, memory and other metrics."""
    results = {"ingest": run_megamorph("ingest", table_path, study_path, "--voxel", voxel_mm, "--site", "site")}
    results |= {stage: run_megamorph(stage, study_path) for stage in STAGES_AFTER_INGEST}
    results["fit"] = run_megamorph("fit", study_path, "--target", "age", "--site", "site", "--json")
    status_result = run_megamorph("status", study_path, "--json")
    e_tags_before = read_chunk_e_tags(study_path)
    added_results = [run_megamorph("ingest", added_table_path, study_path)]
    added_results += [run_megamorph(stage, study_path) for stage in STAGES_AFTER_INGEST]

    milliseconds = {command: 1000 * result.wall_seconds / scan_count for command, result in results.items()}
    time_row = {"scans": scan_count, **milliseconds, "all": sum(milliseconds.values())}
    memory_row = {"scans": scan_count, **{command: result.peak_mb for command, result in results.items()}}
    metrics_row = {
        "scans": scan_count,
        "done": sum(scan["state"] == "done" for scan in json.loads(status_result.stdout)["scans"]),
        "age error": json.loads(results["fit"].stdout)["metrics"]["mae"],
        "status, s": status_result.wall_seconds,
        "ten more scans, s": sum(result.wall_seconds for result in added_results),
        "existing chunks rewritten": len(e_tags_before.items() - read_chunk_e_tags(study_path).items()),
        "files per scan": len(Study(study_path).store.list_objects()) / scan_count,
    }
    return time_row, memory_row, metrics_row


def read_chunk_e_tags(study_path: Path) -> dict[str, str | None]:
    """Return the e-tag of each chunk of the image stages, which changes when the chunk is rewritten."""
    prefixes = ("images/", "segmentations/", "template/", "registrations/", "features/")
    objects = Study(study_path).store.list_objects()
    return {
        path: metadata["e_tag"] for path, metadata in objects.items() if path.startswith(prefixes) and "/c." in path
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a new directory for about 5 GB of scans and studies")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--voxel", type=float, default=8, help="the template's voxel size; the scans have 6 mm voxels")
    options = parser.parse_args()

    directory = options.directory
    directory.mkdir()
    cohort = simulate_cohort(max(options.sizes) + ADDED_SCAN_COUNT, voxel_mm=6)
    table = pd.read_csv(cohort.write(directory, workers=get_cpu_count()), sep="\t")
    table_path, added_table_path = directory / "initial.tsv", directory / "added.tsv"
    table[-ADDED_SCAN_COUNT:].to_csv(added_table_path, sep="\t", index=False)
    results = []
    for scan_count in options.sizes:
        table[:scan_count].to_csv(table_path, sep="\t", index=False)
        study_path = directory / f"{scan_count}.zarr"
        results.append(measure_cohort(table_path, added_table_path, study_path, scan_count, options.voxel))
    titles = ("Milliseconds of wall time per scan", "Peak memory of the largest process, MB", "Other metrics")
    for title, rows in zip(titles, zip(*results, strict=True), strict=True):
        print_table(title, rows)


if __name__ == "__main__":
    main()
