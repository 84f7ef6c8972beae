"""Starting a Dask cluster on this machine, or connecting to one that runs elsewhere."""

import logging
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import dask
import psutil
from dask.utils import parse_timedelta
from distributed import Client, LocalCluster, Security, Worker, WorkerPlugin
from distributed.comm.core import CommClosedError

from megamorph._utils.resources import get_cpu_count, get_memory_limit
from megamorph.exceptions import MegamorphError
from megamorph.parallel.workers import (
    MONITOR_INTERVAL_MS,
    RECOMMENDED_WORKER_BYTES,
    TICK_INTERVAL_MS,
    WORKER_ENVIRONMENT,
    prepare_worker_spawning,
)

# `configure_workers` covers the workers. These also apply to the scheduler and the nannies, which share their cores.
_LOCAL_CONFIG = {
    "distributed.nanny.pre-spawn-environ": WORKER_ENVIRONMENT,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": f"{TICK_INTERVAL_MS}ms",
    "distributed.admin.system-monitor.interval": f"{MONITOR_INTERVAL_MS}ms",
}


def get_default_worker_count() -> int:
    """Return the number of local workers that this process's CPU and memory limits allow."""
    return max(1, min(get_cpu_count(), get_memory_limit() // RECOMMENDED_WORKER_BYTES))


@contextmanager
def start_local_cluster(worker_count: int) -> Iterator[Client]:
    """Yield the client of a new cluster that listens only on loopback.

    Each worker has one thread, because a task that crashes terminates its whole process.
    """
    with (
        dask.config.set(_LOCAL_CONFIG),
        prepare_worker_spawning(),
        tempfile.TemporaryDirectory(prefix="megamorph-", ignore_cleanup_errors=True) as scratch_directory,
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            memory_limit=max(get_memory_limit() // worker_count, RECOMMENDED_WORKER_BYTES),
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address=None,
            scheduler_kwargs={"dashboard": False},
            local_directory=scratch_directory,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.register_plugin(_IgnoreInterrupts())
        try:
            yield client
        except BaseException:
            # Every write is atomic, so running tasks can be killed instead of awaited.
            for nanny in cluster.workers.values():
                nanny.close_gracefully()
                with suppress(psutil.NoSuchProcess):
                    if nanny.pid:
                        psutil.Process(nanny.pid).kill()
            raise


def connect_to_scheduler(address: str) -> Client:
    """Return a client of the scheduler at an address or in a scheduler file.

    The certificates and the connection timeout come from Dask's configuration.
    """
    try:
        if address.startswith("tls://") and Security().get_connection_args("client")["ssl_context"] is None:
            raise ValueError(
                "Dask's configuration (distributed.comm.tls) lacks the ca-file or the client's cert and key"
            )
        return _connect_with_retries(address)
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        raise MegamorphError(f"Cannot connect to the scheduler at {address!r}: {error.__cause__ or error}") from error


def _connect_with_retries(address: str) -> Client:
    """Connect within Dask's timeout. Dask retries a refused connection, but not one that is accepted and then closed.

    A proxy closes connections until its scheduler has started. Under TLS, that means a rejected certificate instead.
    """
    client_class: type[Client] = _RemoteClient
    deadline = time.monotonic() + parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    while True:
        try:
            if Path(address).is_file():
                return client_class(scheduler_file=address, set_as_default=False)
            return client_class(address, set_as_default=False)
        except CommClosedError:
            if address.startswith("tls://") or time.monotonic() > deadline:
                raise
        time.sleep(1)


class _IgnoreInterrupts(WorkerPlugin):
    """A plugin that leaves Ctrl-C to the client. It reaches every local process, and each would print a traceback."""

    def setup(self, worker: Worker) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


class _RemoteClient(Client):
    def __del__(self) -> None:
        """Do nothing. After a failed connection, Dask's finalizer blocks for a minute and prints a traceback."""
