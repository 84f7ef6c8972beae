"""Utilities that the benchmarks share: timing a call, measuring a command, and printing a table."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

type TableRow = Mapping[str, object]

MEMORY_SAMPLE_SECONDS = 0.2
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"), "1"
)
# A new process inherits its parent's size as its peak memory, so a small launcher starts and measures the command.
_LAUNCHER_CODE = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
exit_code = subprocess.call(sys.argv[2:])
wall_seconds, usage = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
with open(sys.argv[1], "w") as file:
    print(wall_seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=file)
sys.exit(exit_code)
"""


@dataclass(frozen=True)
class CommandResult:
    """The output and resource usage of a finished command."""

    stdout: str
    wall_seconds: float
    cpu_seconds: float  # Including the child processes that it waited for
    peak_mb: float  # Of its largest process
    total_peak_mb: float  # Of all its processes together, sampled every MEMORY_SAMPLE_SECONDS


def measure_cpu_time[T](function: Callable[[], T]) -> tuple[T, float]:
    """Return the result of `function`, and the CPU seconds that it used in this process."""
    start_time = time.process_time()
    return function(), time.process_time() - start_time


def run_command(*command: object, allowed_exit_codes: Collection[int] = (0,)) -> CommandResult:
    """Run a command with one thread per process. An exit code that is not allowed ends the benchmark."""
    arguments = [str(part) for part in command]
    with tempfile.TemporaryDirectory() as directory:
        stdout_path, stderr_path, usage_path = (Path(directory, name) for name in ("stdout", "stderr", "usage"))
        with stdout_path.open("w") as stdout, stderr_path.open("w") as stderr:
            process = psutil.Popen(
                [sys.executable, "-c", _LAUNCHER_CODE, usage_path, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=os.environ | SINGLE_THREAD_ENVIRONMENT,
            )
        max_process_bytes = max_total_bytes = 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                sizes = [child.memory_info().rss for child in process.children(recursive=True)]
                max_process_bytes, max_total_bytes = max([max_process_bytes, *sizes]), max(max_total_bytes, sum(sizes))
            time.sleep(MEMORY_SAMPLE_SECONDS)
        if not usage_path.exists() or process.returncode not in allowed_exit_codes:
            sys.exit(f"{' '.join(arguments)} failed:\n{stderr_path.read_text()[-3000:]}")
        wall_seconds, cpu_seconds, max_rss = map(float, usage_path.read_text().split())
        peak_bytes = max(max_process_bytes, max_rss * (1 if sys.platform == "darwin" else 1024))
        total_peak_bytes = max(max_total_bytes, peak_bytes)
        return CommandResult(
            stdout_path.read_text(), wall_seconds, cpu_seconds, peak_bytes / 1e6, total_peak_bytes / 1e6
        )


def run_megamorph(*arguments: object) -> CommandResult:
    """Run megamorph's command line. Exit code 1, for failed scans, is allowed so that the benchmark can count them."""
    return run_command(sys.executable, "-m", "megamorph", *arguments, allowed_exit_codes=(0, 1))


def print_table(title: str, rows: Iterable[TableRow]) -> None:
    """Print `rows` as a Markdown table."""
    rows = list(rows)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    body = [[_format_cell(row.get(column, "")) for column in columns] for row in rows]
    lines = [columns, ["---"] * len(columns), *body]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    table = "".join(f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |\n" for line in lines)
    print(f"\n{title}\n\n{table}", end="", flush=True)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.4g}"
    return str(value)
