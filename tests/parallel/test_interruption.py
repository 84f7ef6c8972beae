"""Commands whose processes are interrupted or killed."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

from megamorph import Study


@pytest.mark.slow
def test_ctrl_c_stops_cleanly_and_second_writer_is_rejected(
    cohort_table, cli, tmp_path, get_scan_states, wait_until, get_listening_addresses
):
    directory = tmp_path / "study"
    study = Study(directory)
    command = [sys.executable, "-m", "megamorph", "run", cohort_table, directory, "--workers", "1"]
    # A shell makes its background jobs ignore SIGINT, and their children inherit that.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True, "preexec_fn": restore_sigint}
    with psutil.Popen(command, **options) as process:
        try:
            wait_until(lambda: list(directory.glob("records/segment/[0-9]")), 400)
            workers, addresses = process.children(recursive=True), get_listening_addresses(process)
            second_result = cli("segment", study)
        finally:
            os.killpg(process.pid, signal.SIGINT)
        stderr = process.communicate(timeout=60)[1]
    assert addresses == {"127.0.0.1"}
    assert second_result.exit_code == 2
    assert f"'run' (process {process.pid} on" in second_result.stderr
    assert process.returncode == 130
    assert "Traceback" not in stderr
    assert "Stopped." in stderr
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, 5)[1])
    assert not list(directory.glob("records/leases/*"))
    messages = {message for _, message in get_scan_states(study).values()}
    assert messages == {"waiting for segment", "waiting for template"}


@pytest.mark.servers
def test_killing_worker_client_or_scheduler_preserves_kernels():
    script = Path(__file__).parents[2] / "benchmarks/kills.py"
    subprocess.run([sys.executable, script, "--kills", "3", "--scans", "4"], check=True)
