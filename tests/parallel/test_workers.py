"""The settings and memory limits of workers, on a scheduler and workers that the user started."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
from distributed import Client, get_worker

from megamorph import Study
from megamorph.parallel.executor import DaskExecutor
from megamorph.parallel.workers import WorkerMemoryError
from megamorph.pipeline.jobs import CRASH_MESSAGE, Job, run_jobs
from megamorph.storage.records import read_records
from megamorph.storage.store import StudyStore

pytestmark = pytest.mark.servers

LOOPBACK_OPTIONS = ("--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@pytest.fixture
def cluster(start_daemon, find_free_ports, wait_until, get_listening_addresses):
    """A scheduler without workers, a client of it, and a function that starts a worker."""
    address = f"tcp://127.0.0.1:{find_free_ports(1)[0]}"
    environment = os.environ | {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"}
    processes = [
        start_daemon(sys.executable, "-m", "dask", "scheduler", "--host", address, *LOOPBACK_OPTIONS, env=environment)
    ]
    wait_until(lambda: get_listening_addresses(processes[0]))

    def start_worker(*options, **variables):
        command = ("worker", address, "--host", "127.0.0.1", "--nthreads", 1, *LOOPBACK_OPTIONS, *options)
        processes.append(start_daemon(sys.executable, "-m", "dask", *command, env=os.environ | variables))

    with Client(address, set_as_default=False) as client:
        yield SimpleNamespace(address=address, client=client, start_worker=start_worker)
    for process in processes:
        os.killpg(process.pid, signal.SIGKILL)


def test_settings_reach_existing_and_late_workers(cluster):
    def get_settings():
        import numpy  # noqa: F401 - loads BLAS
        from threadpoolctl import threadpool_info

        worker = get_worker()
        thread_counts = {pool["num_threads"] for pool in threadpool_info()}
        return worker.memory_manager.memory_pause_fraction, "profile" in worker.periodic_callbacks, thread_counts

    def get_settings_by_worker():
        addresses = cluster.client.nthreads()
        return [cluster.client.submit(get_settings, workers=[address], pure=False).result() for address in addresses]

    start_worker = partial(cluster.start_worker, "--no-nanny", OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="2")
    start_worker()
    cluster.client.wait_for_workers(1, timeout=120)
    assert get_settings_by_worker()[0][:2] == (0.8, True)
    with DaskExecutor(scheduler=cluster.address) as executor:
        executor.map(abs, [1], "test")
        start_worker()
        cluster.client.wait_for_workers(2, timeout=120)
        assert get_settings_by_worker() == [(False, False, {1})] * 2


def test_paused_worker_resumes(cluster, wait_until):
    def get_statuses():
        return [worker["status"] for worker in cluster.client.scheduler_info()["workers"].values()]

    cluster.start_worker("--memory-limit", "2GiB", DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE="0.001")
    wait_until(lambda: get_statuses() == ["paused"])
    with DaskExecutor(scheduler=cluster.address) as executor:
        assert executor.client is not None
        wait_until(lambda: get_statuses() == ["running"], 30)
        assert executor.map(abs, [-1], "test") == [1]


def test_connected_worker_with_too_little_memory_is_named(cluster):
    cluster.start_worker("--no-nanny", "--memory-limit", "128MiB", DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE="False")
    cluster.client.wait_for_workers(1, timeout=120)
    (address,) = cluster.client.nthreads()
    with (
        DaskExecutor(scheduler=cluster.address) as executor,
        pytest.raises(WorkerMemoryError, match=rf"{address} has a memory limit of 128\.00 MiB"),
    ):
        executor.map(abs, [1], "test")


def test_late_worker_with_too_little_memory_is_blamed_instead_of_scan(
    cluster, cohort_frame, write_tsv, run_cli_process, get_scan_states, wait_until, tmp_path
):
    study = Study(tmp_path / "study")
    arguments = ("run", write_tsv(cohort_frame[:2]), study, "--voxel", 8, "--scheduler", cluster.address)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_cli_process, *arguments)
        wait_until(lambda: cluster.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
        cluster.start_worker("--memory-limit", "128MiB")
    assert future.result().returncode == 2
    assert "has a memory limit of 128.00 MiB" in " ".join(future.result().stderr.split())
    assert {state for state, _ in get_scan_states(study).values()} == {"pending"}


def test_crash_below_recommended_memory_is_attributed_by_cause(cluster, tmp_path):
    def exhaust_memory():
        import time

        buffer = b"x" * 1_050_000_000
        time.sleep(120)  # The nanny stops the worker long before this ends.
        return buffer

    store = StudyStore(tmp_path)
    cluster.start_worker("--memory-limit", "1GiB")
    with DaskExecutor(scheduler=cluster.address) as executor:
        run_jobs(executor, [Job(store, "segment", 0, "hash", partial(signal.raise_signal, signal.SIGKILL))], "test")
        with pytest.raises(WorkerMemoryError, match=r"memory limit of 1\.00 GiB"):
            run_jobs(executor, [Job(store, "segment", 1, "hash", exhaust_memory)], "test")
    assert {key: record.error for key, record in read_records(store, "segment").items()} == {"0": CRASH_MESSAGE}
