"""A real scheduler and workers under TLS, started with the commands and environment of the Compose file."""

import os
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

import megamorph
from megamorph import Study

pytestmark = pytest.mark.servers

CA_FILE_VARIABLE = "DASK_DISTRIBUTED__COMM__TLS__CA_FILE"


@pytest.fixture(scope="module")
def cluster(deploy_directory, start_daemon, find_free_ports, wait_until, get_listening_addresses, tmp_path_factory):
    """The cluster, with the `environment` of its members and an `untrusted_environment` from another authority."""
    services = yaml.safe_load((deploy_directory / "compose/compose.yaml").read_text())["services"]
    address = f"tls://127.0.0.1:{find_free_ports(1)[0]}"

    def make_tls_environment():
        directory = tmp_path_factory.mktemp("tls") / "certificates"
        subprocess.run([deploy_directory / "compose/make-certificates.sh", directory], check=True, capture_output=True)
        variables = services["client"]["environment"].items()
        return os.environ | {name: value.replace("/certificates", str(directory)) for name, value in variables}

    environment = make_tls_environment()

    def start_service(name, *options):
        command = shlex.split(services[name]["command"].replace("tls://scheduler:8786", address))
        return start_daemon(sys.executable, "-m", *command, *options, env=environment)

    processes = [start_service("scheduler"), *(start_service("worker", "--host", "127.0.0.1") for _ in range(2))]
    wait_until(lambda: all(map(get_listening_addresses, processes)))
    return SimpleNamespace(
        address=address, environment=environment, untrusted_environment=make_tls_environment(), processes=processes
    )


def test_run_under_tls_matches_local_run(
    cluster,
    finished_small_study,
    cohort_frame,
    write_tsv,
    run_cli_process,
    read_kernels,
    get_listening_addresses,
    tmp_path,
):
    study, table = Study(tmp_path / "study"), write_tsv(cohort_frame[:4])
    result = run_cli_process("run", table, study, "--voxel", 8, "--scheduler", cluster.address, env=cluster.environment)
    assert result.returncode == 0, result.stderr
    np.testing.assert_array_equal(read_kernels(study), read_kernels(finished_small_study))
    assert get_listening_addresses(*cluster.processes) == {"127.0.0.1"}


@pytest.mark.parametrize("problem", ["no certificate", "untrusted certificate", "no encryption"])
def test_client_without_trusted_certificate_is_rejected(cluster, small_study, run_cli_process, problem):
    environment = (cluster.untrusted_environment if problem == "untrusted certificate" else os.environ) | {
        CA_FILE_VARIABLE: cluster.environment[CA_FILE_VARIABLE],
        "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "3s",
    }
    address = cluster.address.replace("tls", "tcp") if problem == "no encryption" else cluster.address
    result = run_cli_process("verify", small_study, "--scheduler", address, env=environment)
    assert result.returncode == 2
    assert "Cannot connect to the scheduler" in result.stderr
    assert "Traceback" not in result.stderr
    trusted_result = run_cli_process("verify", small_study, "--scheduler", cluster.address, env=cluster.environment)
    assert trusted_result.returncode == 0


def test_scheduler_requires_client_certificate(cluster):
    context = ssl.create_default_context(cafile=cluster.environment[CA_FILE_VARIABLE])
    context.check_hostname = False
    address = ("127.0.0.1", int(cluster.address.rpartition(":")[2]))

    def receive_first_byte():
        with (
            suppress(ssl.SSLError, ConnectionError),
            context.wrap_socket(socket.create_connection(address, 10)) as connection,
        ):
            return connection.recv(1)

    assert not receive_first_byte()
    paths = [cluster.environment[f"DASK_DISTRIBUTED__COMM__TLS__CLIENT__{suffix}"] for suffix in ("CERT", "KEY")]
    context.load_cert_chain(*paths)
    assert receive_first_byte()


def test_client_of_other_version_is_rejected(cluster, small_study, run_cli_process, tmp_path):
    package = shutil.copytree(Path(megamorph.__file__).parent, tmp_path / "other/megamorph")
    init_path = package / "__init__.py"
    init_path.write_text(init_path.read_text().replace(megamorph.__version__, "99.0"))
    arguments = ("verify", small_study, "--scheduler", cluster.address)
    result = run_cli_process(*arguments, env=cluster.environment, cwd=package.parent)
    assert result.returncode == 2
    assert f"has megamorph {megamorph.__version__}+" in result.stderr
    assert "the client has 99.0+" in result.stderr
