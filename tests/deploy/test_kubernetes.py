"""The arguments and environment of the Kubernetes job's containers, as Dask interprets them."""

import logging
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from dask.utils import parse_bytes
from distributed.cli.dask_worker import main as worker_command
from distributed.worker_memory import parse_memory_limit

from megamorph.parallel.workers import RECOMMENDED_WORKER_BYTES

LOOPBACK_OPTIONS = ("--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@pytest.fixture(scope="module")
def job_spec(deploy_directory):
    return next(yaml.safe_load_all((deploy_directory / "kubernetes/job.yaml").read_text()))["spec"]


def test_worker_gets_recommended_memory_on_large_node(job_spec, monkeypatch):
    (container,) = job_spec["cluster"]["spec"]["worker"]["spec"]["containers"]
    container_limit = parse_bytes(container["resources"]["limits"]["memory"] + "B")
    monkeypatch.setattr("distributed.system.MEMORY_LIMIT", container_limit)
    options = worker_command.make_context("worker", container["args"][2:]).params
    limit = parse_memory_limit(options["memory_limit"], options["nthreads"], total_cores=16, logger=logging.getLogger())
    assert limit == RECOMMENDED_WORKER_BYTES
    assert container_limit - limit >= 2**27  # The nanny process shares the container.


@pytest.mark.servers
def test_runner_waits_for_late_scheduler(
    job_spec, small_study, run_cli_process, start_daemon, find_free_ports, tmp_path
):
    (container,) = job_spec["job"]["spec"]["containers"]
    port = find_free_ports(1)[0]
    address = f"tcp://127.0.0.1:{port}"
    # A configuration file shortens Dask's default timeout of 30 s, so that the test need not outlast that.
    (tmp_path / "dask.yaml").write_text("distributed: {comm: {timeouts: {connect: 100ms}}}")
    default_environment = os.environ | {"DASK_CONFIG": str(tmp_path / "dask.yaml")}
    runner_environment = default_environment | {variable["name"]: variable["value"] for variable in container["env"]}
    arguments = ("verify", small_study, "--scheduler", address)
    assert "Cannot connect to the scheduler" in run_cli_process(*arguments, env=default_environment).stderr
    with ThreadPoolExecutor(1) as pool:
        with socket.create_server(("127.0.0.1", port)) as server:  # Shows when the runner makes its first attempt.
            server.settimeout(120)
            future = pool.submit(run_cli_process, *arguments, env=runner_environment)
            connection, _ = server.accept()
        with connection:  # Close during the handshake, as a proxy does while its scheduler is starting.
            assert connection.recv(1)
        start_daemon(sys.executable, "-m", "dask", "scheduler", "--host", address, *LOOPBACK_OPTIONS)
        start_daemon(sys.executable, "-m", "dask", "worker", address, "--host", "127.0.0.1", *LOOPBACK_OPTIONS)
    assert future.result().returncode == 0, future.result().stderr
