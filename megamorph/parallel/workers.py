"""The settings that every worker process gets, and the checks of a worker's memory limit."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec

from dask.utils import format_bytes
from distributed import Client, KilledWorker, Status, Worker, WorkerPlugin

from megamorph.exceptions import MegamorphError

RECOMMENDED_WORKER_BYTES = 2 * 2**30
IDLE_WORKER_BYTES = 2**28
TICK_INTERVAL_MS = 500
MONITOR_INTERVAL_MS = 2000

_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
WORKER_ENVIRONMENT = _THREAD_ENVIRONMENT | {
    "PYTHONHASHSEED": "6640",
    # Python releases the locks of a killed worker, and would warn about each.
    "PYTHONWARNINGS": "ignore:resource_tracker",
}

# Below the first limit, an ordinary scan can exhaust a worker. The second is the recommendation, less rounding.
_MIN_IMAGE_WORKER_BYTES = 10**9
_SUFFICIENT_WORKER_BYTES = 0.9 * RECOMMENDED_WORKER_BYTES


class WorkerMemoryError(MegamorphError):
    """A worker's memory limit is too low for the work, so no scan is at fault."""

    @classmethod
    def for_worker(cls, address: str, memory_limit: int) -> WorkerMemoryError:
        return cls(
            f"The worker {address} has a memory limit of {format_bytes(memory_limit)}, which is too little. Give each "
            f"worker {format_bytes(RECOMMENDED_WORKER_BYTES)}, with the --memory-limit option of dask worker; by "
            "default Dask divides the memory by the number of the machine's cores."
        )


def configure_workers(client: Client) -> None:
    """Apply megamorph's settings to the cluster's workers, including those that join or restart later."""
    client_process = socket.gethostname(), os.getpid()

    # Nested, so that it is pickled by value. The scheduler keeps the plugin after this command, and a worker that
    # could not import it would fail to start.
    class WorkerSettings(WorkerPlugin):
        def setup(self, worker: Worker) -> None:
            # A paused worker waits for spilling, which cannot free the memory that a task or a library holds.
            worker.memory_manager.memory_pause_fraction = False
            if worker.status == Status.paused:
                worker.status = Status.running
            # The profiler and the frequent health checks compete with the task for the worker's one core.
            for name in ("profile", "profile-cycle"):
                if callback := worker.periodic_callbacks.pop(name, None):
                    callback.stop()
            worker.periodic_callbacks["tick"].callback_time = TICK_INTERVAL_MS
            worker.periodic_callbacks["monitor"].callback_time = MONITOR_INTERVAL_MS
            if worker.address.startswith("tls://"):
                with suppress(ImportError):  # The version check reports a worker that lacks this module.
                    from megamorph.parallel.tls import isolate_tls_errors

                    isolate_tls_errors()
            if (socket.gethostname(), os.getpid()) != client_process:  # The user's own process keeps its threads.
                os.environ.update(_THREAD_ENVIRONMENT)
                with suppress(ImportError):  # The version check reports a worker that lacks megamorph's libraries.
                    from threadpoolctl import threadpool_limits

                    threadpool_limits(1)

    client.register_plugin(WorkerSettings(), name="megamorph-worker-settings")


def check_worker_memory_limits(client: Client) -> None:
    """Raise WorkerMemoryError if a connected worker could not even import megamorph's libraries."""
    for address, worker_info in client.scheduler_info(n_workers=-1)["workers"].items():
        if 0 < (worker_info["memory_limit"] or 0) < IDLE_WORKER_BYTES:
            raise WorkerMemoryError.for_worker(address, worker_info["memory_limit"])


def raise_if_worker_lacked_memory(client: Client, error: KilledWorker) -> None:
    """Raise WorkerMemoryError if the last worker that died had less memory than ordinary work needs.

    Just below the recommended limit, a crash is attributed to memory only if Dask stopped the worker for that reason.
    """
    address, memory_limit = error.last_worker.address, error.last_worker.memory_limit
    if not memory_limit or memory_limit >= _SUFFICIENT_WORKER_BYTES:
        return
    stopped_addresses = {event["worker"] for _, event in client.get_events("worker-restart-memory")}
    if memory_limit < _MIN_IMAGE_WORKER_BYTES or address in stopped_addresses:
        raise WorkerMemoryError.for_worker(address, memory_limit) from error


@contextmanager
def prepare_worker_spawning() -> Iterator[None]:
    """Make the processes that are spawned inside the block suitable as workers."""
    with _skip_main_module_import(), _set_worker_environment():
        yield


@contextmanager
def _skip_main_module_import() -> Iterator[None]:
    """Stop new processes from running the user's script again, so that it needs no `if __name__` guard."""
    main_module = sys.modules["__main__"]
    original_spec = main_module.__spec__
    main_module.__spec__ = ModuleSpec("__main__", None)  # multiprocessing skips a main module of this name.
    try:
        yield
    finally:
        main_module.__spec__ = original_spec


@contextmanager
def _set_worker_environment() -> Iterator[None]:
    """Set the variables for new processes to inherit, and restore them, which Dask's nanny does not do."""
    original_values = {name: os.environ.get(name) for name in WORKER_ENVIRONMENT}
    os.environ.update(WORKER_ENVIRONMENT)
    try:
        yield
    finally:
        for name, value in original_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
