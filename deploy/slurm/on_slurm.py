"""Run a megamorph command on Slurm jobs that are submitted when there is work and cancelled when there is none.

python on_slurm.py --interface ib0 --jobs 50 -- run participants.tsv study.zarr --target age
"""

import argparse
import asyncio
import math
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dask_jobqueue import SLURMCluster
from distributed import Adaptive, Client, Security
from distributed.scheduler import WorkerState

from megamorph import cli
from megamorph.parallel.tls import isolate_tls_errors

LOOPBACK = "127.0.0.1"
ADAPT_INTERVAL_SECONDS = 2
# A job must be idle this long before it is cancelled, so that the gap between two stages costs no time in the queue.
IDLE_TIMEOUT_SECONDS = 60
SQUEUE_INTERVAL_SECONDS = 10
MAX_CONSECUTIVE_FAILED_STARTS = 3


class UniquelyNamedCluster(SLURMCluster):
    """A cluster that never reuses a job's name, so that a replacement is not mistaken for the job that ended."""

    def _new_worker_name(self, worker_number: int) -> str:
        return f"job{uuid.uuid4().hex[:12]}"


class JobAdaptive(Adaptive):
    """Adaptive scaling whose unit is a Slurm job, including in `minimum` and `maximum`.

    Dask's own unit is a worker. With several workers in a job, it cancels the whole job to retire one idle worker, and
    it never notices that a job has ended, because it looks the job up by a worker's name.
    """

    def __init__(self, cluster: SLURMCluster, *, workers_per_job: int, **options: object) -> None:
        self._workers_per_job = workers_per_job
        self._started_jobs: set[str] = set()
        self._failed_start_count = 0
        self._next_squeue_time = 0.0
        super().__init__(cluster, **options)

    @property
    def plan(self) -> set[str]:
        return set(self.cluster.worker_spec)

    @property
    def requested(self) -> set[str]:
        return set(self.cluster.workers)

    @property
    def observed(self) -> set[str]:
        return set(self._get_workers_by_job())

    async def target(self) -> int:
        return math.ceil(await super().target() / self._workers_per_job)

    async def recommendations(self, target: int) -> dict[str, object]:
        await self._remove_ended_jobs()
        return await super().recommendations(target)

    async def workers_to_close(self, target: int) -> list[str]:
        """Return the surplus jobs, among those whose workers are all idle."""
        workers_by_job = self._get_workers_by_job()
        idle_jobs = [job for job, workers in workers_by_job.items() if not any(worker.processing for worker in workers)]
        return sorted(idle_jobs)[: max(len(workers_by_job) - target, 0)]

    async def scale_up(self, n: int) -> None:
        self.cluster.scale(jobs=n)

    async def scale_down(self, workers: list[str]) -> None:
        """Cancel the jobs that `workers` names, after moving their results to other jobs."""
        workers_by_job = self._get_workers_by_job()
        addresses = [worker.address for job in workers for worker in workers_by_job.get(job, [])]
        if addresses:
            await self.scheduler.retire_workers(workers=addresses, remove=True, close_workers=True)
        await self.cluster.scale_down(workers)

    def _get_workers_by_job(self) -> dict[str, list[WorkerState]]:
        workers_by_job = defaultdict(list)
        for worker in self.cluster.scheduler.workers.values():
            # Dask appends "-<index>" to the job's name if the job has several workers.
            if (job := str(worker.name).partition("-")[0]) in self.cluster.worker_spec:
                workers_by_job[job].append(worker)
        return dict(workers_by_job)

    async def _remove_ended_jobs(self) -> None:
        """Remove the jobs that have left Slurm's queue from the plan, so that they are replaced if there is work."""
        self._started_jobs |= self.observed
        if self.observed:
            self._failed_start_count = 0
        job_ids = {job: self.cluster.workers[job].job_id for job in self.requested - self.observed}
        if not job_ids or time.monotonic() < self._next_squeue_time:
            return
        self._next_squeue_time = time.monotonic() + SQUEUE_INTERVAL_SECONDS
        active_job_ids = await asyncio.to_thread(list_active_job_ids)
        if active_job_ids is None:
            return
        if ended_jobs := {job for job, job_id in job_ids.items() if job_id not in active_job_ids}:
            await self.cluster.scale_down(ended_jobs)
        if ended_jobs - self._started_jobs:
            self._failed_start_count += 1
        if self._failed_start_count >= MAX_CONSECUTIVE_FAILED_STARTS:  # Instead of submitting jobs forever.
            print("Slurm jobs keep ending before any worker connects. See their logs in --logs.", file=sys.stderr)
            self.stop()
            self._cancel_all_tasks()

    def _cancel_all_tasks(self) -> None:
        """Make the command that waits for the tasks fail."""
        scheduler = self.cluster.scheduler
        for client_id, client in list(scheduler.clients.items()):
            keys = [task.key for task in client.wants_what]
            scheduler.stimulus_cancel(keys, client_id, force=True, reason="no-workers", msg="No job started a worker.")


def list_active_job_ids() -> set[str] | None:
    """Return the IDs of this user's jobs that have not ended, or None if Slurm's controller does not answer."""
    process = subprocess.run(["squeue", "--me", "--all", "--noheader", "--format=%i"], capture_output=True, text=True)
    return set(process.stdout.split()) if process.returncode == 0 else None


def create_tls_keys(directory: Path) -> Security:
    """Return new TLS credentials. The workers' part is written to `directory`, from which the jobs read it."""
    security = Security.temporary()
    for attribute in ("tls_ca_file", "tls_worker_cert", "tls_worker_key"):
        path = directory / f"{attribute}.pem"
        path.touch(0o600)
        path.write_text(getattr(security, attribute))
        setattr(security, attribute, str(path))
    return security


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--interface", help="the network that the nodes share; without it, only this node is used")
    parser.add_argument("--jobs", type=int, default=10, help="maximum number of concurrent Slurm jobs")
    parser.add_argument("--cores", type=int, default=8, help="number of workers in each job")
    parser.add_argument("--gigabytes", type=float, default=2.5, help="memory for each worker")
    parser.add_argument("--walltime", default="04:00:00", help="time limit of each job")
    parser.add_argument("--partition")
    parser.add_argument("--account")
    parser.add_argument("--logs", type=Path, default=Path("slurm-logs"), help="a directory that all nodes can write to")
    parser.add_argument("command", nargs="+", help="megamorph's own arguments, after --")
    return parser.parse_args(argv)


@contextmanager
def start_cluster(arguments: argparse.Namespace) -> Iterator[SLURMCluster]:
    """Yield a cluster without jobs, whose TLS keys exist only for the duration of the block."""
    # TLS does not cover Dask's HTTP servers, so they listen on loopback only.
    scheduler_options = {"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}
    worker_arguments = ["--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
    if arguments.interface is None:
        scheduler_options["host"] = LOOPBACK
        worker_arguments += ["--host", LOOPBACK]
    isolate_tls_errors()  # Before the scheduler accepts connections.
    arguments.logs.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=arguments.logs.resolve()) as key_directory,
        UniquelyNamedCluster(
            cores=arguments.cores,
            processes=arguments.cores,
            memory=f"{arguments.gigabytes * arguments.cores}GB",
            walltime=arguments.walltime,
            queue=arguments.partition,
            account=arguments.account,
            interface=arguments.interface,
            security=create_tls_keys(Path(key_directory)),
            log_directory=str(arguments.logs),
            scheduler_options=scheduler_options,
            worker_extra_args=worker_arguments,
            python=sys.executable,
        ) as cluster,
    ):
        yield cluster


def main() -> None:
    arguments = parse_arguments()
    with start_cluster(arguments) as cluster, Client(cluster):
        cluster.adapt(
            JobAdaptive,
            workers_per_job=arguments.cores,
            maximum=arguments.jobs,
            interval=ADAPT_INTERVAL_SECONDS,
            wait_count=IDLE_TIMEOUT_SECONDS // ADAPT_INTERVAL_SECONDS,
        )
        cli.main(arguments.command)


if __name__ == "__main__":
    main()
