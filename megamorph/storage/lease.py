"""The lease that lets one command at a time change a study, and that is taken over when its holder dies."""

import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

import psutil

from megamorph._utils.serialization import from_document, serializable, to_document
from megamorph.exceptions import MegamorphError
from megamorph.io.object_store import StorageError
from megamorph.storage.store import StudyStore

RENEWAL_SECONDS = 10.0
LEASE_TIMEOUT_SECONDS = 120.0
# How long a lease that appears to have expired is watched for a renewal before it is taken over.
OBSERVATION_SECONDS = 2.5 * RENEWAL_SECONDS

STUDY_SCOPE = "study"
MANIFEST_SCOPE = "rows"

_LEASE_PREFIX = "records/leases"
_CLOCK_PREFIX = "records/clock"
_POLL_SECONDS = 0.5

_logger = logging.getLogger("megamorph")


class StudyBusyError(MegamorphError):
    """Another command holds a conflicting lease on the study."""


class LeaseLostError(StorageError):
    """A write was refused because its command no longer holds the lease. It is not the failure of any scan."""


def get_shard_scope(stage: str, index: int, count: int) -> str:
    """Return the lease scope of shard `index` out of `count` shards of `stage`."""
    return f"{stage}-{count}-{index}"


def _scopes_conflict(first: str, second: str) -> bool:
    """Return whether two scopes exclude each other.

    Different shards of one partition of a stage may run concurrently, and so may ingest shards and a manifest update.
    """
    if first == second or STUDY_SCOPE in (first, second):
        return True
    if MANIFEST_SCOPE in (first, second):
        return not (first.startswith("ingest-") or second.startswith("ingest-"))
    return first.rpartition("-")[0] != second.rpartition("-")[0]


@serializable(command="command", host="host", pid_namespace="process_space", pid="pid", start_time="since")
@dataclass(frozen=True)
class _Holder:
    """The content of a lease file. `start_time` is only displayed, never compared."""

    command: str
    host: str
    pid_namespace: str
    pid: int
    start_time: str

    def __str__(self) -> str:
        return f"the command {self.command!r} (process {self.pid} on {self.host}, since {self.start_time[:19]} UTC)"

    def is_known_dead(self) -> bool:
        """Return whether the holder ran on this machine and its process has ended."""
        if (self.host, self.pid_namespace) != (socket.gethostname(), _get_pid_namespace()):
            return False
        try:
            return bool(psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return True


@dataclass(frozen=True)
class _LeaseFile:
    """A lease file as listed by the store. Its name is `<scope>.<generation>`, and a renewal changes `modified`."""

    name: str
    holder: _Holder | None
    modified: datetime


@dataclass(frozen=True)
class _LeaseToken:
    """The proof of holding a lease. It is pickled with the store, so that workers check the lease too."""

    store: StudyStore
    path: str
    content: bytes

    def is_valid(self) -> bool:
        return self.store.read_object(self.path) == self.content

    def check(self) -> None:
        """Raise LeaseLostError unless the lease is still held."""
        if self.is_valid():
            return
        time.sleep(_POLL_SECONDS)  # On some network file systems, a file is briefly absent while it is replaced.
        if not self.is_valid():
            raise LeaseLostError(
                f"This command no longer holds the lease on {self.store}: another command has taken over, because "
                "the lease was not renewed in time. Completed work is stored. Run the command again to continue."
            )


class Lease:
    """A context manager that holds the exclusive right to change `scope` of a study.

    The lease is a file that is created conditionally and rewritten every RENEWAL_SECONDS. A claimant creates its own
    file and then lists the others again, so of two conflicting claimants at least one sees the other.

    Inside the block, every write and deletion through `store`, or through a pickled copy of it on a worker, first
    checks the lease and raises LeaseLostError if it has been taken over.
    """

    def __init__(self, store: StudyStore, command: str, scope: str = STUDY_SCOPE) -> None:
        self._guarded_store = store
        self._store = StudyStore(store.location)  # The lease files themselves are written without a guard.
        self._scope = scope
        holder = _Holder(
            command, socket.gethostname(), _get_pid_namespace(), os.getpid(), datetime.now(UTC).isoformat()
        )
        self._content = json.dumps(to_document(holder)).encode()
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        token = self._acquire()
        self._exit_stack.callback(self._release, token, self._guarded_store.write_guard)
        self._guarded_store.write_guard = token.check
        self._exit_stack.enter_context(_run_periodically(lambda: self._renew(token), RENEWAL_SECONDS))
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def _acquire(self) -> _LeaseToken:
        """Create the lease file and delete the abandoned ones that conflict with it, or raise StudyBusyError."""
        while True:
            abandoned = self._list_conflicts()
            self._check_abandoned(abandoned)
            generation = 1 + max((int(lease.name.rpartition(".")[2]) for lease in abandoned), default=0)
            name = f"{self._scope}.{generation}"
            token = _LeaseToken(self._store, f"{_LEASE_PREFIX}/{name}", self._content)
            if self._store.create_object(token.path, token.content):
                break
        try:
            conflicts = self._list_conflicts(own_name=name)
            self._check_abandoned([lease for lease in conflicts if lease not in abandoned])
            for lease in conflicts:
                self._store.delete_object(f"{_LEASE_PREFIX}/{lease.name}")
        except BaseException:
            self._store.delete_object(token.path)
            raise
        return token

    def _release(self, token: _LeaseToken, previous_guard: Callable[[], None] | None) -> None:
        self._guarded_store.write_guard = previous_guard
        with suppress(StorageError):  # A lease file that cannot be deleted expires.
            if token.is_valid():
                self._store.delete_object(token.path)

    def _renew(self, token: _LeaseToken) -> None:
        with suppress(StorageError):  # The next renewal tries again.
            start_time = time.monotonic()
            if not token.is_valid():
                return
            self._store.write_object(token.path, token.content)
            # A process that stalled between the read and the write may have restored a lease that was taken over.
            has_stalled = time.monotonic() - start_time > OBSERVATION_SECONDS
            if has_stalled and self._list_conflicts(own_name=token.path.rpartition("/")[2]):
                self._store.delete_object(token.path)

    def _list_conflicts(self, own_name: str = "") -> list[_LeaseFile]:
        """Return the lease files, other than `own_name`, whose scopes conflict with this one."""
        return [
            _LeaseFile(name, _parse_holder(data), entry["last_modified"])
            for name, entry in self._store.list_objects(_LEASE_PREFIX).items()
            if name != own_name
            and _scopes_conflict(self._scope, name.rpartition(".")[0])
            and (data := self._store.read_object(f"{_LEASE_PREFIX}/{name}")) is not None
        ]

    def _check_abandoned(self, leases: Collection[_LeaseFile]) -> None:
        """Raise StudyBusyError unless the holders of all `leases` are dead or have stopped renewing them.

        A lease's age is the difference of two of the store's own timestamps, so the local clock plays no part. Some
        file systems, such as Lustre, take timestamps from the clock of each writer, however. A lease that appears to
        have expired, or to come from the future, is therefore also watched for a renewal.
        """
        suspects = [lease for lease in leases if lease.holder and not lease.holder.is_known_dead()]
        if not suspects:
            return
        store_time = _read_store_time(self._store)
        for lease in suspects:
            age_seconds = (store_time - lease.modified).total_seconds()
            if -RENEWAL_SECONDS < age_seconds < LEASE_TIMEOUT_SECONDS:
                raise self._make_busy_error(lease, LEASE_TIMEOUT_SECONDS - max(age_seconds, 0))
        _logger.info("Waiting %.0f seconds to confirm that the study's lease is abandoned.", OBSERVATION_SECONDS)
        deadline = time.monotonic() + OBSERVATION_SECONDS
        suspect_names = {lease.name for lease in suspects}
        while True:
            is_last_poll = time.monotonic() > deadline
            remaining = [lease for lease in self._list_conflicts() if lease.name in suspect_names]
            if renewed := [lease for lease in remaining if lease not in suspects]:
                raise self._make_busy_error(renewed[0], LEASE_TIMEOUT_SECONDS)
            if is_last_poll or not remaining:
                return
            time.sleep(_POLL_SECONDS)

    def _make_busy_error(self, lease: _LeaseFile, remaining_seconds: float) -> StudyBusyError:
        return StudyBusyError(
            f"{self._store} is being changed by {lease.holder or 'another command'}. "
            f"If that process has died, try again in {remaining_seconds:.0f} seconds."
        )


def _read_store_time(store: StudyStore) -> datetime:
    """Return the current time on the store's clock, as the modification time of a temporary object."""
    path = f"{_CLOCK_PREFIX}-{uuid.uuid4().hex}"
    store.write_object(path, b"")
    try:
        metadata = store.get_metadata(path)
    finally:
        store.delete_object(path)
    if metadata is None:
        raise StorageError(f"Cannot use {store}: {path} is missing immediately after it was written.")
    return metadata["last_modified"]


@contextmanager
def _run_periodically(function: Callable[[], None], interval_seconds: float) -> Iterator[None]:
    """Call `function` in a background thread every `interval_seconds` for the duration of the block."""
    stop_event = threading.Event()

    def run_until_stopped() -> None:
        while not stop_event.wait(interval_seconds):
            function()

    thread = threading.Thread(target=run_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _parse_holder(data: bytes) -> _Holder | None:
    """Parse a lease file. Files are written atomically, so only a power failure leaves one that gives None."""
    try:
        return from_document(_Holder, json.loads(data))
    except ValueError:
        return None


def _get_pid_namespace() -> str:
    """Return the PID namespace, which distinguishes containers that share a host name."""
    with suppress(OSError):
        return str(Path("/proc/self/ns/pid").readlink())
    return ""
