"""The executor for one shard of a stage, which needs no Dask cluster."""

import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from megamorph.parallel.progress import show_progress
from megamorph.parallel.workers import prepare_worker_spawning


class SubprocessExecutor:
    """An executor that runs one item at a time in a child process, and starts a new child after a crash."""

    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        label: str,
        *,
        on_crash: Callable[[Item], Result] | None = None,
    ) -> list[Result]:
        items = list(items)
        if not items:
            return []
        results: list[Result] = []
        with show_progress(label, len(items)) as advance, prepare_worker_spawning():
            while len(results) < len(items):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    try:
                        for item in items[len(results) :]:
                            results.append(pool.submit(function, item).result())
                            advance(1)
                    except BrokenProcessPool:
                        if on_crash is None:
                            raise
                        results.append(on_crash(items[len(results)]))
                        advance(1)
        return results
