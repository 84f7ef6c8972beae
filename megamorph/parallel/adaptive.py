"""An executor for model fitting, which starts a local cluster only when the work outlasts the cluster's start-up."""

import math
import pickle
import time
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import batched
from typing import Any

from distributed.protocol.pickle import dumps

from megamorph.parallel.executor import DaskExecutor
from megamorph.parallel.progress import show_progress

_MIN_SECONDS_FOR_CLUSTER = 15
_MAX_TASK_COUNT = 200


class AdaptiveExecutor:
    """An executor that runs in this process until the remaining items justify a cluster.

    It uses `cluster_executor` from the start if that has a cluster already, or if `force_cluster` is set. Each worker
    unpickles the function once, so data that the function caches, such as kernels, serves all of the worker's tasks.
    """

    def __init__(self, cluster_executor: DaskExecutor, *, force_cluster: bool = False) -> None:
        self._cluster_executor = cluster_executor
        self._force_cluster = force_cluster

    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        label: str,
        *,
        on_crash: Callable[[Item], Result] | None = None,
    ) -> list[Result]:
        items = list(items)
        use_cluster = self._force_cluster or self._cluster_executor.has_cluster
        results = [] if use_cluster else self._map_while_fast(function, items, label)
        if remaining_items := items[len(results) :]:
            # A crash is attributed to a whole task, so `on_crash` needs one item in each.
            batch_size = 1 if on_crash else math.ceil(len(remaining_items) / _MAX_TASK_COUNT)
            batch_results: list[list[Result]] = self._cluster_executor.map(
                partial(_map_pickled_function, dumps(function)),
                batched(remaining_items, batch_size, strict=False),
                label,
                on_crash=None if on_crash is None else lambda batch: [on_crash(batch[0])],
            )
            results += [result for batch in batch_results for result in batch]
        return results

    def _map_while_fast[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], label: str
    ) -> list[Result]:
        """Return the results of the leading items, stopping once a local cluster would finish the rest sooner."""
        results: list[Result] = []
        is_parallel = self._cluster_executor.local_worker_count > 1
        with show_progress(label, len(items)) as advance:
            for item in items:
                start_time = time.monotonic()
                results.append(function(item))
                advance(1)
                remaining_seconds = (time.monotonic() - start_time) * (len(items) - len(results))
                # The first item's time is unrepresentative, since it includes imports and reads.
                if is_parallel and len(results) > 1 and remaining_seconds > _MIN_SECONDS_FOR_CLUSTER:
                    break
        return results


def _map_pickled_function(pickled_function: bytes, items: Sequence[object]) -> list[Any]:
    return [_load_function(pickled_function)(item) for item in items]


@lru_cache(maxsize=1)
def _load_function(pickled_function: bytes) -> Callable[[object], Any]:
    function: Callable[[object], Any] = pickle.loads(pickled_function)
    return function
