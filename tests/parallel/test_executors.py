import math
import os

import pytest

from megamorph import MegamorphError
from megamorph._utils.executor import SerialExecutor
from megamorph.parallel import adaptive, versions
from megamorph.parallel.adaptive import AdaptiveExecutor
from megamorph.parallel.cluster import get_default_worker_count
from megamorph.parallel.executor import DaskExecutor
from megamorph.parallel.progress import SerialProgressExecutor
from megamorph.parallel.subprocess_executor import SubprocessExecutor


@pytest.mark.parametrize(
    "make_executor",
    [
        SerialExecutor,
        SerialProgressExecutor,
        SubprocessExecutor,
        DaskExecutor,
        lambda: AdaptiveExecutor(DaskExecutor()),
    ],
    ids=["serial", "serial with progress", "subprocess", "dask", "adaptive"],
)
def test_map_preserves_order_and_propagates_errors(client, make_executor):
    executor = make_executor()
    assert executor.map(math.isqrt, (value**2 for value in range(300)), "test") == list(range(300))
    assert executor.map(math.isqrt, [], "test") == []
    with pytest.raises(ValueError, match="nonnegative"):
        executor.map(math.isqrt, [4, -1], "test")


def test_dask_map_bounds_scheduler_task_count(client, monkeypatch):
    monkeypatch.setattr("megamorph.parallel.executor._TASKS_PER_SUBMISSION", 8)
    scheduler, task_counts = client.cluster.scheduler, []
    monkeypatch.setattr("megamorph.parallel.progress._advance_bar", lambda *_: task_counts.append(len(scheduler.tasks)))
    assert DaskExecutor().map(abs, range(-803, 0), "test") == list(range(803, 0, -1))
    assert 8 <= max(task_counts) <= 5 * 8


def test_dask_task_rejects_worker_with_other_build(client, monkeypatch):
    executor = DaskExecutor()
    executor.map(abs, [1], "test")  # Passes the check at connection, as if the other worker had not joined yet.
    with monkeypatch.context() as patch:
        submit_tasks = client.map
        patch.setattr(
            client, "map", lambda *tasks, **options: submit_tasks(*tasks, **options | {"build_id": "0.0.1+x"})
        )
        with pytest.raises(MegamorphError, match=rf"A worker has megamorph {versions.get_build_id()[:5]}.*0\.0\.1\+x"):
            executor.map(abs, [1], "test")


@pytest.mark.parametrize(("min_seconds", "expected_local_count"), [(math.inf, 5), (-1, 2)])
def test_adaptive_map_moves_slow_work_to_cluster(monkeypatch, min_seconds, expected_local_count):
    monkeypatch.setattr(adaptive, "_MIN_SECONDS_FOR_CLUSTER", min_seconds)
    with DaskExecutor(workers=2) as executor:
        results = AdaptiveExecutor(executor).map(lambda item: (item, os.getpid()), range(5), "test")
    assert [item for item, _ in results] == list(range(5))
    assert [pid for _, pid in results].count(os.getpid()) == expected_local_count


def test_worker_count_respects_slurm_allocation(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "64")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1024")
    assert get_default_worker_count() == 1
    with pytest.raises(MegamorphError, match=r"1\.00 GiB allows at most 4 workers"):
        DaskExecutor(workers=5)
