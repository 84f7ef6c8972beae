"""The executor that runs tasks on a Dask cluster. Scheduling and retries are left to Dask."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property, partial
from itertools import batched, count
from typing import Any, Self

import dask
from dask.delayed import Delayed, delayed
from dask.utils import format_bytes
from distributed import Client, Future, KilledWorker, as_completed, get_client
from distributed.client import ClosedClientError
from distributed.comm.core import CommClosedError

from megamorph._utils.resources import get_memory_limit
from megamorph.exceptions import MegamorphError
from megamorph.parallel.cluster import connect_to_scheduler, get_default_worker_count, start_local_cluster
from megamorph.parallel.progress import ProgressCallback, show_progress
from megamorph.parallel.tls import isolate_tls_errors
from megamorph.parallel.versions import check_build_id, check_cluster_versions, get_build_id
from megamorph.parallel.workers import (
    IDLE_WORKER_BYTES,
    check_worker_memory_limits,
    configure_workers,
    raise_if_worker_lacked_memory,
)

_MAX_RETRIES = 2
_TASKS_PER_SUBMISSION = 1024
_MAX_ITEMS_PER_TASK = 8
# The tasks of a model contain its targets and covariates, which can exceed Dask's default of 10 MB.
_CLIENT_CONFIG = {"distributed.admin.large-graph-warning-threshold": "1GB"}

_logger = logging.getLogger("megamorph")


class WorkerCrashError(MegamorphError):
    """A task repeatedly killed the worker that ran it."""


class DaskExecutor:
    """The Dask workers of one command. Nothing is started or connected until there is work.

    Parameters
    ----------
    workers
        The number of workers of a new cluster on this machine.
    scheduler
        The address or scheduler file of an existing cluster. With neither parameter, the current Dask client is used
        if there is one, and otherwise a new local cluster of the default size.
    """

    def __init__(self, workers: int | None = None, scheduler: str | None = None) -> None:
        if workers is not None:
            if scheduler is not None:
                raise MegamorphError(f"Give either `workers={workers}` or `scheduler={scheduler!r}`, not both.")
            _check_worker_count(workers)
        self._worker_count, self._scheduler_address = workers, scheduler
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    @property
    def is_user_specified(self) -> bool:
        return self._worker_count is not None or self._scheduler_address is not None

    @property
    def has_cluster(self) -> bool:
        """Whether tasks can be submitted without first starting a cluster."""
        if self._scheduler_address is not None or "client" in vars(self):
            return True
        return self._worker_count is None and _get_current_client() is not None

    @property
    def local_worker_count(self) -> int:
        return self._worker_count or get_default_worker_count()

    @cached_property
    def client(self) -> Client:
        client = None
        if self._scheduler_address is not None:
            client = self._exit_stack.enter_context(closing(connect_to_scheduler(self._scheduler_address)))
        elif self._worker_count is None:
            client = _get_current_client()
        with _translate_connection_errors():
            if client is None:
                client = self._exit_stack.enter_context(start_local_cluster(self.local_worker_count))
            else:
                _prepare_existing_cluster(client)
            configure_workers(client)
        return client

    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        label: str,
        *,
        on_crash: Callable[[Item], Result] | None = None,
    ) -> list[Result]:
        """Implement `Executor.map`. A worker with too little memory raises WorkerMemoryError despite `on_crash`."""
        items = list(items)
        if not items:
            return []
        # A task costs the scheduler and the client some milliseconds, so in a large cohort each takes several items.
        batch_size = min(max(len(items) // _TASKS_PER_SUBMISSION, 1), _MAX_ITEMS_PER_TASK)
        # Dask searches arguments for keys and futures, but not the arguments inside a partial.
        tasks = [partial(_map_batch, function, batch) for batch in batched(items, batch_size, strict=False)]
        results: dict[int, Result] = {}
        with _translate_connection_errors(), show_progress(label, len(items)) as advance:
            with closing(self._iter_completed(tasks, label)) as completed_tasks:
                for task_index, future in completed_tasks:
                    with suppress(WorkerCrashError):
                        batch_results = self._get_result(future)
                        results.update(enumerate(batch_results, task_index * batch_size))
                        advance(len(batch_results))
            # Dask fails every task that was assigned to a dead worker, so each of their items is retried alone.
            for index in sorted(set(range(len(items))) - results.keys()):
                (future,) = self._submit([partial(function, items[index])], label)
                try:
                    results[index] = self._get_result(future)
                except WorkerCrashError:
                    if on_crash is None:
                        raise
                    results[index] = on_crash(items[index])
                advance(1)
        return [results[index] for index in range(len(items))]

    def compute_graph(self, root: Delayed, progress_tasks: Sequence[Delayed], advance: ProgressCallback) -> Any:
        """Return the result of `root`. Each of `progress_tasks` returns a number of steps to pass to `advance`."""
        with _translate_connection_errors():
            futures = self.client.compute([root, *progress_tasks], retries=_MAX_RETRIES, optimize_graph=False)
            try:
                for future in as_completed(futures[1:], loop=self.client.loop):
                    advance(self._get_result(future))
                return self._get_result(futures[0])
            finally:
                for future in futures:
                    future.release()

    def _submit(self, tasks: Sequence[Callable[[], Any]], label: str) -> list[Future[Any]]:
        client, key = self.client, label.replace(" ", "_")
        with dask.config.set(_CLIENT_CONFIG):
            return client.map(_run_task, tasks, key=key, pure=False, retries=_MAX_RETRIES, build_id=get_build_id())

    def _get_result(self, future: Future[Any]) -> Any:
        try:
            return future.result()
        except KilledWorker as error:
            raise_if_worker_lacked_memory(self.client, error)
            raise WorkerCrashError(
                f"Workers died repeatedly while running the task {error.task!r}. They may need more memory."
            ) from error

    def _iter_completed(self, tasks: Sequence[Callable[[], Any]], label: str) -> Generator[tuple[int, Future[Any]]]:
        """Yield each task's index and future as it completes. The scheduler holds a bounded number of tasks."""
        task_indices: dict[Future[Any], int] = {}
        completed_futures = as_completed(loop=self.client.loop)
        try:
            for start in range(0, len(tasks), _TASKS_PER_SUBMISSION):
                stop = start + _TASKS_PER_SUBMISSION
                futures = self._submit(tasks[start:stop], label)
                task_indices.update(zip(futures, count(start)))
                completed_futures.update(futures)
                max_pending_count = _TASKS_PER_SUBMISSION if stop < len(tasks) else 0
                while len(task_indices) > max_pending_count:
                    future = next(completed_futures)
                    yield task_indices[future], future
                    del task_indices[future]
                    future.release()
        finally:
            for future in task_indices:
                future.release()


def make_delayed_task(name: str, task: Callable[..., Any], *dependencies: Delayed) -> Delayed:
    """Return a node of a graph for `DaskExecutor.compute_graph`, which calls `task` with its dependencies' results."""
    node: Delayed = delayed(partial(_run_task, task, build_id=get_build_id()), name=name, pure=False)(*dependencies)
    return node


def _run_task[Result](task: Callable[..., Result], *arguments: object, build_id: str) -> Result:
    check_build_id("A worker", get_build_id(), build_id)  # In every task, because workers may join at any time.
    return task(*arguments)


def _map_batch[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return [function(item) for item in items]


def _check_worker_count(worker_count: int) -> None:
    if worker_count < 1:
        raise MegamorphError(f"`workers` must be at least 1, not {worker_count}.")
    memory_limit = get_memory_limit()
    if worker_count > (max_worker_count := memory_limit // IDLE_WORKER_BYTES):
        raise MegamorphError(
            f"`workers={worker_count}` is too many: the memory limit of {format_bytes(memory_limit)} allows at most "
            f"{max_worker_count} workers."
        )


def _prepare_existing_cluster(client: Client) -> None:
    check_worker_memory_limits(client)  # First, because the version check would kill such a worker.
    check_cluster_versions(client)
    if client.scheduler is not None and str(client.scheduler.address).startswith("tls://"):
        isolate_tls_errors()
        client.run_on_scheduler(isolate_tls_errors)
    if not client.nthreads():
        _logger.info("Waiting for workers to join the scheduler.")


def _get_current_client() -> Client | None:
    with suppress(ValueError):
        return get_client()
    return None


@contextmanager
def _translate_connection_errors() -> Iterator[None]:
    try:
        yield
    except (CancelledError, ClosedClientError, CommClosedError) as error:
        raise MegamorphError(
            "The connection to the scheduler was lost, or the scheduler cancelled the tasks. "
            "Finished work is stored: run the command again to resume."
        ) from error
