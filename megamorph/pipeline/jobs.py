"""Jobs: the work of one stage on one scan, which ends with a stored record whether it succeeds or fails."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megamorph._utils.executor import Executor
from megamorph._utils.formatting import format_list
from megamorph.exceptions import ScanError
from megamorph.io.object_store import StorageError
from megamorph.parallel.compilation import load_compiled_kernels, precompile_kernels
from megamorph.parallel.timing import start_cpu_timer
from megamorph.storage.records import Record, RecordDetails, delete_record, write_record
from megamorph.storage.scan_status import ScanStatus
from megamorph.storage.snapshot import Snapshot
from megamorph.storage.store import CorruptDataError, StudyStore

CRASH_MESSAGE = "the process crashed on this scan, or ran out of memory"

_logger = logging.getLogger("megamorph")


@dataclass(frozen=True)
class Job:
    """A task and the record that it writes.

    `task` stores its results and returns the details for the record, which replaces `previous_record`. A failure does
    not replace a success with the same `input_hash`. `fallback_record` replaces a failure of a task that imports a
    user's file, of which the study has an earlier copy; such a task must write nothing until it has read the file.
    """

    store: StudyStore
    stage: str
    row_index: int
    input_hash: str
    task: Callable[[], RecordDetails]
    previous_record: Record | None = None
    needs_compiled_kernels: bool = False
    fallback_record: Record | None = None

    @property
    def record_on_failure(self) -> Record | None:
        """The successful record that remains valid if the task fails, if there is one."""
        previous = self.previous_record
        is_previous_valid = previous and not previous.error and previous.input_hash == self.input_hash
        return self.fallback_record or (previous if is_previous_valid else None)


def make_scan_job(
    snapshot: Snapshot,
    stage: str,
    status: ScanStatus,
    task: Callable[[], RecordDetails],
    *,
    needs_compiled_kernels: bool,
) -> Job:
    """Return the job of the ingest, segment, register or measure stage for one scan."""
    row_index, input_hash = status.entry.row_index, status.input_hashes[stage]
    previous_record = snapshot.get_records(stage).get(str(row_index))
    return Job(snapshot.store, stage, row_index, input_hash, task, previous_record, needs_compiled_kernels)


def run_jobs(executor: Executor, jobs: Sequence[Job], label: str) -> None:
    """Run the jobs. A failed scan gets a record of its error, whereas a StorageError stops the command."""
    if any(job.needs_compiled_kernels for job in jobs):
        precompile_kernels(executor)
    errors = executor.map(_run_job, jobs, label, on_crash=_record_crash)
    if retained_errors := [error for job, error in zip(jobs, errors, strict=True) if error and job.record_on_failure]:
        _logger.warning(
            "The study keeps its earlier data of %d scans, for which %s failed: %s",
            len(retained_errors),
            label,
            format_list(dict.fromkeys(retained_errors), 3),
        )


def describe_failure(error: Exception) -> str:
    """Return the message of a ScanError, or the type and message of an unexpected error."""
    return str(error) if isinstance(error, ScanError) else f"{type(error).__name__}: {error}"


def _run_job(job: Job) -> str | None:
    """Run a job, store its record, and return any error."""
    if job.needs_compiled_kernels:
        load_compiled_kernels()
    get_cpu_seconds = start_cpu_timer()
    previous_cpu_seconds = 0.0
    if job.previous_record and job.previous_record.input_hash == job.input_hash:
        previous_cpu_seconds = job.previous_record.cpu_seconds
    elif job.previous_record and not job.fallback_record:
        delete_record(job.store, job.stage, job.row_index)  # The data that it describes is about to be overwritten.
    try:
        details = job.task()
    except Exception as error:
        is_repair_failure = (
            isinstance(error, CorruptDataError) and job.previous_record is not None and job.previous_record.is_damaged
        )
        if isinstance(error, StorageError) and not (is_repair_failure and job.record_on_failure):
            raise
        is_unexpected = not isinstance(error, ScanError)
        if is_unexpected:
            _logger.debug("%s failed on row %d", job.stage, job.row_index, exc_info=True)
        record = Record(job.input_hash, get_cpu_seconds(), error=describe_failure(error), is_retryable=is_unexpected)
    else:
        record = Record(job.input_hash, previous_cpu_seconds + get_cpu_seconds(), details)
    _write_job_record(job, record)
    return record.error


def _record_crash(job: Job) -> str:
    _write_job_record(job, Record(job.input_hash, error=CRASH_MESSAGE, is_retryable=True))
    return CRASH_MESSAGE


def _write_job_record(job: Job, record: Record) -> None:
    """Write `record` unless it repeats the previous failure, so that an unchanged rerun modifies no file."""
    previous = job.previous_record
    if record.error and (retained_record := job.record_on_failure):
        if retained_record != previous:
            write_record(job.store, job.stage, job.row_index, retained_record)
    elif not (record.error and previous and (previous.input_hash, previous.error) == (record.input_hash, record.error)):
        write_record(job.store, job.stage, job.row_index, record)
