"""The CPU time of a task."""

import time
from collections.abc import Callable
from contextlib import suppress

from distributed import get_worker


def start_cpu_timer() -> Callable[[], float]:
    """Return a function that gives the CPU seconds since this call.

    It counts every thread of the process, unless other Dask tasks share the process.
    """
    clock = time.process_time
    with suppress(ValueError):  # Not on a Dask worker.
        if get_worker().state.nthreads > 1:
            clock = time.thread_time
    start_time = clock()
    return lambda: clock() - start_time
