"""The time to simulate a head, and the cost of the report of each specified study.

python benchmarks/report.py [STUDY ...]
"""

import sys
import tempfile
from pathlib import Path

from measurement import TableRow, measure_cpu_time, print_table, run_megamorph

from megamorph.simulate import simulate_cohort

HEAD_COUNT = 4


def measure_simulation(voxel_mm: float, directory: Path) -> TableRow:
    """Return the CPU milliseconds per head, in memory and written to disk."""
    cohort = simulate_cohort(HEAD_COUNT, voxel_mm=voxel_mm)
    cohort.head(0)  # Compile the kernels and prepare the phantom.
    _, memory_seconds = measure_cpu_time(lambda: [cohort.head(row).volumes() for row in range(HEAD_COUNT)])
    _, disk_seconds = measure_cpu_time(lambda: cohort.write(directory))
    return {
        "mm": voxel_mm,
        "in memory": 1000 * memory_seconds / HEAD_COUNT,
        "written": 1000 * disk_seconds / HEAD_COUNT,
    }


def measure_report(study: str, output_path: Path, *flags: str) -> TableRow:
    result = run_megamorph("report", study, "--out", output_path, *flags)
    return {
        "study": " ".join([Path(study).name, *flags]),
        "wall s": result.wall_seconds,
        "CPU s": result.cpu_seconds,
        "peak MB": result.peak_mb,
        "file MB": output_path.stat().st_size / 1e6,
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        rows = [measure_simulation(voxel_mm, Path(directory)) for voxel_mm in (6, 4, 2, 1)]
        print_table("CPU ms for a simulated head", rows)
        output_path = Path(directory, "report.html")
        rows = [measure_report(study, output_path, *flags) for study in sys.argv[1:] for flags in ([], ["--shareable"])]
        if rows:
            print_table("`megamorph report`", rows)


if __name__ == "__main__":
    main()
