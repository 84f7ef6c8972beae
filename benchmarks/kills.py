"""Kill a worker, the client or the scheduler at random times during a run, and compare the resulting kernels.

Every process is started by this script and listens on the loopback interface. The exit code is 1 if any trial's kernels
differ from those of an uninterrupted run.
"""

import argparse
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from measurement import print_table
from study_utils import read_default_kernels

from megamorph.simulate import simulate_cohort
from megamorph.storage.layout import STAGES

KILL_TARGETS = ("worker", "client", "scheduler")
LOOPBACK_FLAGS = ("--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--host", "127.0.0.1")
ENVIRONMENT = os.environ | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "30s"}
TIMEOUT_SECONDS = 600


class ProcessGroup:
    """A Python module that runs in a process group of its own, with its standard error in a temporary file."""

    def __init__(self, module: str, *arguments: object) -> None:
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (it lives as long as this object)
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            env=ENVIRONMENT,
            start_new_session=True,
            stdout=subprocess.DEVNULL,
            stderr=self.log,
        )

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait_for_exit(self) -> int:
        """Return the exit code. A traceback or a timeout fails the benchmark, whichever process was killed."""
        try:
            exit_code = self.process.wait(TIMEOUT_SECONDS)
        finally:
            self.kill()
        self.log.seek(0)
        if "Traceback" in (log_text := self.log.read()):
            sys.exit(log_text)
        return exit_code


class Cluster:
    """A Dask scheduler and two workers."""

    def __init__(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as server:
            free_port = server.getsockname()[1]
        self.address = f"tcp://127.0.0.1:{free_port}"
        self.scheduler = ProcessGroup("dask", "scheduler", "--port", free_port, *LOOPBACK_FLAGS)
        self.workers = [self._start_worker(), self._start_worker()]

    def _start_worker(self) -> ProcessGroup:
        return ProcessGroup("dask", "worker", self.address, "--nthreads", 1, *LOOPBACK_FLAGS)

    def replace_worker(self) -> None:
        self.workers.pop(0).kill()
        self.workers.append(self._start_worker())

    def kill_processes(self) -> None:
        for process_group in (self.scheduler, *self.workers):
            process_group.kill()

    def start_client(self, table_path: Path, study_path: Path) -> ProcessGroup:
        return ProcessGroup("megamorph", "run", table_path, study_path, "--voxel", 8, "--scheduler", self.address)


def wait_for_first_record(client: ProcessGroup, study_path: Path, stage: str) -> None:
    while client.process.poll() is None and not any((study_path / "records" / stage).glob("*")):
        time.sleep(0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--scans", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    rng, rows, cluster = random.Random(options.seed), [], Cluster()
    try:
        with tempfile.TemporaryDirectory() as directory:
            table_path = simulate_cohort(options.scans, voxel_mm=4).write(directory)
            if cluster.start_client(table_path, Path(directory, "baseline")).wait_for_exit():
                sys.exit("The uninterrupted run failed.")
            expected = read_default_kernels(Path(directory, "baseline"))
            for trial in range(options.kills):
                study_path, target = Path(directory, str(trial)), KILL_TARGETS[trial % len(KILL_TARGETS)]
                # The delay starts at a stage's first record, so that the kill interrupts work and not start-up.
                stage, delay_seconds = rng.choice(STAGES), rng.uniform(0, 0.5)
                client = cluster.start_client(table_path, study_path)
                wait_for_first_record(client, study_path, stage)
                time.sleep(delay_seconds)
                if target == "worker":
                    cluster.replace_worker()
                else:
                    (client if target == "client" else cluster.scheduler).kill()
                exit_codes = [client.wait_for_exit()]
                if target == "scheduler":
                    cluster.kill_processes()
                    cluster = Cluster()
                if exit_codes[0] and target != "worker":
                    exit_codes.append(cluster.start_client(table_path, study_path).wait_for_exit())
                rows.append(
                    {
                        "killed": target,
                        "when": f"{delay_seconds:.2f} s into {stage}",
                        "exit codes": exit_codes,
                        "same kernels": not exit_codes[-1]
                        and np.array_equal(read_default_kernels(study_path), expected),
                    }
                )
    finally:
        cluster.kill_processes()
    print_table("Interrupted runs, each repeated if it stopped", rows)
    sys.exit(not all(row["same kernels"] for row in rows))


if __name__ == "__main__":
    main()
