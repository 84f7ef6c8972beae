"""The protocol through which every layer maps a function over items, and its in-process implementation."""

from collections.abc import Callable, Iterable
from typing import Protocol


class Executor(Protocol):
    """A strategy for calling a function on many items. `megamorph.parallel` has those that use other processes."""

    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        label: str,
        *,
        on_crash: Callable[[Item], Result] | None = None,
    ) -> list[Result]:
        """Return `function(item)` for each item, in the order of `items`.

        `function` and the items must be picklable, and `label` names the progress bar. An exception raised by
        `function` propagates. If an item kills the worker process that runs it, its result is `on_crash(item)`,
        called in this process; without `on_crash`, the crash is an error.
        """


class SerialExecutor:
    """An executor that runs in the calling process, without a progress bar."""

    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        label: str,
        *,
        on_crash: Callable[[Item], Result] | None = None,
    ) -> list[Result]:
        return [function(item) for item in items]


SERIAL_EXECUTOR = SerialExecutor()
