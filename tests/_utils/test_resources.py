import os

import psutil
import pytest

from megamorph._utils import resources
from megamorph._utils.resources import get_cpu_count, get_memory_limit

GIB = 2**30


@pytest.fixture(autouse=True)
def write_cgroup(tmp_path, monkeypatch):
    """Simulate a machine of 64 CPUs and 256 GiB outside Slurm, and return a function that writes its cgroup files."""
    memory = psutil.virtual_memory()._replace(total=256 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(resources, "_get_rss_limit", lambda: -1)
    monkeypatch.setattr(resources, "_CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def write_files(membership, contents):
        for path, text in {"membership": membership, **contents}.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(f"{text}\n")

    return write_files


def test_limits_default_to_machine():
    assert (get_cpu_count(), get_memory_limit()) == (64, 256 * GIB)


@pytest.mark.parametrize(
    ("membership", "contents"),
    [
        pytest.param("0::/", {"memory.max": 4 * GIB, "cpu.max": "250000 100000"}, id="v2 container"),
        pytest.param(
            "0::/slurm/job_7/task_0",
            {
                "slurm/job_7/memory.max": 4 * GIB,
                "slurm/job_7/cpu.max": "300000 100000",
                "slurm/job_7/task_0/memory.max": "max",
                "slurm/job_7/task_0/cpu.max": "max 100000",
                "slurm/job_8/memory.max": GIB,
            },
            id="v2 limit on ancestor",
        ),
        pytest.param(
            "5:memory:/batch/job\n4:cpu,cpuacct:/batch/job\n1:name=systemd:/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/batch/job/memory.limit_in_bytes": 4 * GIB,
                "cpu,cpuacct/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "cpu,cpuacct/batch/cpu.cfs_quota_us": 300000,
                "cpu,cpuacct/batch/cpu.cfs_period_us": 100000,
            },
            id="v1",
        ),
    ],
)
def test_limits_follow_cgroup(write_cgroup, membership, contents):
    write_cgroup(membership, contents)
    assert (get_cpu_count(), get_memory_limit()) == (3, 4 * GIB)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"CPUS_ON_NODE": 4, "MEM_PER_NODE": 8192}, (4, 8 * GIB)),
        ({"CPUS_ON_NODE": 8, "CPUS_PER_TASK": 2, "MEM_PER_CPU": 1024}, (2, 8 * GIB)),
        pytest.param({"CPUS_ON_NODE": 4, "MEM_PER_NODE": 0}, (4, 256 * GIB), id="all of the node's memory"),
        pytest.param({"CPUS_PER_TASK": 2, "MEM_PER_NODE": 1024}, (64, 256 * GIB), id="salloc on a login node"),
    ],
)
def test_limits_follow_slurm_allocation(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert (get_cpu_count(), get_memory_limit()) == expected
