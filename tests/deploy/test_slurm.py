"""The launcher in deploy/slurm, on a real single-node Slurm that listens on loopback."""

import getpass
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from distributed import Client, Event

from megamorph import Study

pytestmark = pytest.mark.servers

SLURM_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
KillWait=5
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def run_slurm_command(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def list_job_ids(*options):
    return run_slurm_command("squeue", "--noheader", "--format=%i", *options).split()


@pytest.fixture(scope="module", autouse=True)
def slurm(start_daemon, find_free_ports, wait_until):
    """Start the Slurm daemons, and point Slurm's commands at them."""
    # Not under pytest's directory, because a socket's path must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name, pytest.MonkeyPatch.context() as patch:
        directory, host = Path(name), socket.gethostname().partition(".")[0]
        config = SLURM_CONFIG.format(directory=directory, host=host, ports=find_free_ports(2), user=getpass.getuser())
        (directory / "slurm.conf").write_text(config)
        patch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        (directory / "munge.key-file").write_bytes(os.urandom(128))
        (directory / "munge.key-file").chmod(0o600)
        directory.chmod(0o755)
        options = [f"--{kind}={directory}/munge.{kind}" for kind in ("socket", "key-file", "pid-file", "seed-file")]
        start_daemon("munged", "--foreground", *options)
        wait_until((directory / "munge.socket").exists, 20)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D")
        wait_until(lambda: run_slurm_command("sinfo", "--noheader", "--format=%t") == "idle", 60)
        yield
        run_slurm_command("scancel", "--me")
        wait_until(lambda: not list_job_ids(), 60)


@pytest.fixture
def start_launcher(deploy_directory, cohort_frame, write_tsv, tmp_path):
    """A context manager that runs the first four scans into tmp_path/study, with the launcher's `options`."""

    @contextmanager
    def run_launcher(*options, **keywords):
        launcher = [sys.executable, deploy_directory / "slurm/on_slurm.py", *options, "--logs", tmp_path / "logs"]
        command = ["run", write_tsv(cohort_frame[:4]), tmp_path / "study", "--voxel", "8"]
        with psutil.Popen([*launcher, "--", *command], **keywords) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    process.terminate()

    return run_launcher


def test_run_on_slurm_matches_local_run(
    start_launcher, finished_small_study, read_kernels, get_listening_addresses, wait_until, tmp_path
):
    with start_launcher("--jobs", "2", "--cores", "1") as process:
        wait_until(lambda: list(tmp_path.glob("study/records/segment/*")) or process.poll() is not None, 300)
        assert list_job_ids("--states=RUNNING", "--name=dask-worker")
        assert get_listening_addresses(process) == {"127.0.0.1"}
        assert process.wait(300) == 0
    np.testing.assert_array_equal(read_kernels(Study(tmp_path / "study")), read_kernels(finished_small_study))
    wait_until(lambda: not list_job_ids(), 60)
    assert not list(tmp_path.glob("logs/*/*"))  # The TLS keys are deleted.


def test_run_survives_jobs_that_expire_during_stages(
    start_launcher, finished_small_study, read_kernels, get_scan_states, wait_until, tmp_path
):
    study = Study(tmp_path / "study")

    def freeze_and_expire_job():
        """Stop the job's processes, so that the stage cannot finish before Slurm next enforces the time limits."""
        (job_id,) = list_job_ids("--states=RUNNING")
        subprocess.run(["scancel", "--full", "--signal=STOP", job_id], check=True)
        subprocess.run(["scontrol", "update", f"JobId={job_id}", "EndTime=now+2seconds"], check=True)
        wait_until(lambda: job_id in list_job_ids("--states=TIMEOUT"), 180)

    def wait_for_file(pattern):
        wait_until(lambda: list(tmp_path.glob(pattern)) or process.poll() is not None, 300)
        assert process.poll() is None

    with start_launcher("--jobs", "1", "--cores", "2") as process:
        wait_for_file("study/records/ingest.index")
        freeze_and_expire_job()
        assert ("pending", "waiting for segment") in get_scan_states(study).values()
        wait_for_file("study/template/velocities-*/[0-9]")
        freeze_and_expire_job()
        assert study.status()["template"].startswith("stopped after round")
        assert process.wait(400) == 0
    assert {state for state, _ in get_scan_states(study).values()} == {"done"}
    np.testing.assert_array_equal(read_kernels(study), read_kernels(finished_small_study))


def test_launcher_stops_if_jobs_cannot_start_workers(start_launcher):
    environment = os.environ | {"DASK_JOBQUEUE__SLURM__JOB_SCRIPT_PROLOGUE": "['exit 1']"}
    with start_launcher("--cores", "2", env=environment, stderr=subprocess.PIPE, text=True) as process:
        stderr = process.communicate(timeout=300)[1]
    assert process.returncode == 2
    assert "Slurm jobs keep ending before any worker connects" in stderr


def test_job_is_retired_only_when_all_its_workers_are_idle(deploy_directory, wait_until, tmp_path):
    launcher = runpy.run_path(str(deploy_directory / "slurm/on_slurm.py"))
    arguments = launcher["parse_arguments"](["--cores", "2", "--logs", str(tmp_path), "status"])
    with launcher["start_cluster"](arguments) as cluster, Client(cluster, set_as_default=False) as client:
        cluster.scale(jobs=1)
        client.wait_for_workers(2, timeout=180)
        job_ids, addresses = list_job_ids("--states=RUNNING"), set(client.nthreads())
        future = client.submit(lambda: Event("release").wait())
        wait_until(lambda: any(client.processing().values()))
        # With no interval, it adapts only when it is called.
        adaptive = cluster.adapt(launcher["JobAdaptive"], workers_per_job=2, maximum=1, interval=0, wait_count=1)
        assert cluster.scheduler.adaptive_target() == 1  # Dask would retire the idle worker, and so cancel the job.
        cluster.sync(adaptive.adapt)
        assert (list_job_ids("--states=RUNNING"), set(client.nthreads())) == (job_ids, addresses)
        Event("release", client).set()
        assert future.result()
        future.release()
        wait_until(lambda: not cluster.scheduler.tasks)
        cluster.sync(adaptive.adapt)
        wait_until(lambda: not list_job_ids(), 60)
