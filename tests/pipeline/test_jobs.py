import signal
from functools import partial

import dask
import pytest

from megamorph.parallel.executor import DaskExecutor
from megamorph.parallel.subprocess_executor import SubprocessExecutor
from megamorph.pipeline.jobs import CRASH_MESSAGE, Job, run_jobs
from megamorph.storage.records import read_records
from megamorph.storage.store import StudyStore


@pytest.mark.parametrize("use_subprocess", [False, True])
def test_crash_fails_only_its_own_job(tmp_path, use_subprocess):
    store = StudyStore(tmp_path)
    tasks = [dict, partial(signal.raise_signal, signal.SIGKILL), dict]
    jobs = [Job(store, "segment", row_index, "hash", task) for row_index, task in enumerate(tasks)]
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}), DaskExecutor(workers=1) as dask_executor:
        run_jobs(SubprocessExecutor() if use_subprocess else dask_executor, jobs, "test")
    errors = {key: record.error for key, record in read_records(store, "segment").items()}
    assert errors == {"0": None, "1": CRASH_MESSAGE, "2": None}
