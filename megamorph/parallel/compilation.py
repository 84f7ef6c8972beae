"""Preparing a process for image work: compiling or loading the Numba kernels, and tuning the allocator."""

import ctypes
import platform
from functools import cache
from pathlib import Path

from megamorph import anatomy
from megamorph._utils.executor import Executor
from megamorph._utils.locking import lock_file

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # Parameters of glibc's mallopt.


def precompile_kernels(executor: Executor) -> None:
    """Run the first compilation under its own progress bar, so that it does not distort a stage's time estimate."""
    marker_path = _get_marker_path()
    if marker_path and not marker_path.exists():
        executor.map(_load_kernels_task, [None], "compile")


@cache
def load_compiled_kernels() -> None:
    """Compile or load the kernels once in each process. Tasks call this before they start timing themselves."""
    if platform.libc_ver()[0] == "glibc":
        # Dask makes glibc return large temporary arrays to the system, and image work then page-faults them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**28)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
    marker_path = _get_marker_path()
    if marker_path is None or marker_path.exists():
        anatomy.warm_up()
        return
    with lock_file(marker_path.with_name("compiling.lock")):  # One process compiles, and the others load its result.
        anatomy.warm_up()
        marker_path.touch()


def _load_kernels_task(_: None) -> None:
    load_compiled_kernels()


@cache
def _get_marker_path() -> Path | None:
    """Return the file that marks the cache as complete for this CPU type, or None if there is no writable cache."""
    # These load LLVM and Numba, which commands without image work do not need.
    from llvmlite.binding import get_host_cpu_name

    from megamorph._utils.jit import get_cache_directory

    directory = get_cache_directory()
    return directory / f"compiled-{get_host_cpu_name()}" if directory else None
