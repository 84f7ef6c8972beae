"""The memory and CPUs that this process may use, within the limits of its cgroup and of its Slurm job.

Dask's equivalents ignore Slurm's allocation, and read a single level of the cgroup hierarchy. Slurm and systemd set
their limits on an ancestor of the process's cgroup, so every level is read here.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_CGROUP_MOUNT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_MEMORY_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes", "memory.soft_limit_in_bytes")
_MEBIBYTE = 2**20


def get_memory_limit() -> int:
    """Return the lowest of the machine's memory and the cgroup, RLIMIT_RSS and Slurm limits, in bytes."""
    limits = [psutil.virtual_memory().total, _get_rss_limit(), _get_slurm_memory_limit()]
    for directory in _iter_cgroup_directories("memory"):
        for name in _CGROUP_MEMORY_FILES:
            limits += _read_integers(directory / name)
    return int(min(limit for limit in limits if limit > 0))


def get_cpu_count() -> int:
    """Return the lowest of the CPU affinity, the cgroup's quota (rounded up) and Slurm's allocation."""
    counts = [os.process_cpu_count() or 1, _get_slurm_integer("CPUS_ON_NODE"), _get_slurm_integer("CPUS_PER_TASK")]
    for directory in _iter_cgroup_directories("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, then v1
            match [value for name in names for value in _read_integers(directory / name)]:
                case [quota, period]:
                    counts.append(math.ceil(quota / period))
    return min(count for count in counts if count > 0)


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup directory for `controller` and its ancestors, under cgroup v1 or v2."""
    try:
        memberships = _CGROUP_MEMBERSHIP_FILE.read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2 lists no controllers.
            cgroup = PurePosixPath(path.lstrip("/"))
            for level in (cgroup, *cgroup.parents):
                yield _CGROUP_MOUNT / controllers / level


def _read_integers(path: Path) -> list[int]:
    """Return the integers in a cgroup file, or none if the file is missing or says "max"."""
    with suppress(OSError, ValueError):
        return [int(field) for field in path.read_text().split()]
    return []


def _get_rss_limit() -> int:
    """Return the hard RLIMIT_RSS, through which some batch systems state a job's memory. It is negative if unset."""
    return int(psutil.Process().rlimit(psutil.RLIMIT_RSS)[1]) if hasattr(psutil, "RLIMIT_RSS") else -1


def _get_slurm_memory_limit() -> int:
    per_node = _get_slurm_integer("MEM_PER_NODE")
    return _MEBIBYTE * (per_node or _get_slurm_integer("MEM_PER_CPU") * _get_slurm_integer("CPUS_ON_NODE"))


def _get_slurm_integer(name: str) -> int:
    """Return the value of SLURM_<name>, or 0 if it is unset or this process does not run on an allocated node."""
    # `salloc` exports the job's request to a shell on the login node too, but not SLURM_CPUS_ON_NODE.
    value = os.environ.get(f"SLURM_{name}", "") if "SLURM_CPUS_ON_NODE" in os.environ else ""
    return int(value) if value.isdecimal() else 0
