"""Progress bars. They use standard error, so that standard output holds only results."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# Advances a bar by a number of steps.
type ProgressCallback = Callable[[int], None]

_SPEED_WINDOW_SECONDS = 600
_MIN_SECONDS_TO_KEEP_BAR = 3
_MIN_REMAINING_SECONDS_TO_LOG = 30

_logger = logging.getLogger("megamorph")


@contextmanager
def show_progress(label: str, total: int) -> Iterator[ProgressCallback]:
    """Show a bar of `total` steps, which is erased if the work is short.

    If standard error is not a terminal, long work logs a line at every 10% instead.
    """
    columns = (
        TextColumn("{task.description:<10}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    console = Console(stderr=True)
    with Progress(*columns, console=console, redirect_stdout=False, speed_estimate_period=_SPEED_WINDOW_SECONDS) as bar:
        bar.add_task(label, total=total)
        yield partial(_advance_bar, bar)
        if (bar.tasks[0].elapsed or 0) < _MIN_SECONDS_TO_KEEP_BAR:
            bar.live.transient = True
            bar.live.stop()
            bar.disable = True  # Otherwise it writes an empty line to a log file.


class SerialProgressExecutor:
    """An executor that runs in the calling process with a progress bar, for work too short to justify a cluster."""

    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        label: str,
        *,
        on_crash: Callable[[Item], Result] | None = None,
    ) -> list[Result]:
        items, results = list(items), []
        with show_progress(label, len(items)) as advance:
            for item in items:
                results.append(function(item))
                advance(1)
        return results


def _advance_bar(bar: Progress, step_count: int) -> None:
    (task,) = bar.tasks
    total = int(task.total or 1)
    previous_decile = 10 * task.completed // total
    bar.advance(task.id, step_count)
    if bar.console.is_interactive or 10 * task.completed // total <= previous_decile:
        return
    if (remaining_seconds := task.time_remaining or 0) > _MIN_REMAINING_SECONDS_TO_LOG:
        _logger.info("%s: %.0f of %d, %.1f min left", task.description, task.completed, total, remaining_seconds / 60)
