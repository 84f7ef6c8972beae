"""The state that workflows share: a study's store, its write lease and its workers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from megamorph._utils.types import Location
from megamorph.storage.lease import STUDY_SCOPE, Lease
from megamorph.storage.metadata import ensure_study, read_metadata, read_settings, update_metadata
from megamorph.storage.snapshot import Snapshot
from megamorph.storage.store import StudyStore

if TYPE_CHECKING:
    from megamorph.parallel.executor import DaskExecutor


class StudyContext:
    """A study's store, with a reentrant write lease and a reentrant executor. Creating one does no I/O."""

    def __init__(self, location: Location, *, workers: int | None = None, scheduler: str | None = None) -> None:
        self.store = StudyStore(location)
        self.workers = workers
        self.scheduler = scheduler
        self._executor: DaskExecutor | None = None
        self._lease: Lease | None = None

    def read_snapshot(self) -> Snapshot:
        """Return the study's current contents. The snapshot does not reflect later changes."""
        return Snapshot(self.store)

    @contextmanager
    def open_executor(self) -> Iterator[DaskExecutor]:
        """Yield the executor, whose workers start at first use. Nested calls share the outermost one."""
        from megamorph.parallel.executor import DaskExecutor  # `status` needs no executor, and must start quickly.

        if self._executor:
            yield self._executor
            return
        with DaskExecutor(self.workers, self.scheduler) as self._executor:
            try:
                yield self._executor
            finally:
                self._executor = None

    @contextmanager
    def acquire_lease(self, command: str, *, create: bool = False, scope: str = STUDY_SCOPE) -> Iterator[Lease]:
        """Hold the write lease on `scope`, creating the study if `create` is set. Nested calls share the outermost one.

        Other processes that are refused the lease report `command` as its holder.
        """
        if self._lease:
            yield self._lease
            return
        if create:
            ensure_study(self.store)
        else:
            read_metadata(self.store)  # Raises if there is no study.
        with Lease(self.store, command, scope) as self._lease:
            try:
                yield self._lease
                if scope == STUDY_SCOPE:  # The software is recorded last, so that a refused command changes nothing.
                    update_metadata(self.store, read_settings(self.store))
            finally:
                self._lease = None
