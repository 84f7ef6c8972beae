import hashlib
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil
import pytest
from hypothesis import HealthCheck, settings

from megamorph import Study
from megamorph.cli import main
from megamorph.pipeline.feature_sets import get_default_feature_names

# No test may fail because the machine is slow.
settings.register_profile("untimed", suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("untimed")


class CliResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker("real_data")


@pytest.fixture(scope="session")
def real_data():
    """The directory of real scans. Tests that use it are skipped if there is none."""
    if "MEGAMORPH_DATA" not in os.environ:
        pytest.skip("MEGAMORPH_DATA is not set")
    return Path(os.environ["MEGAMORPH_DATA"]).resolve()


@pytest.fixture(scope="session")
def client():
    """The current Dask client. Its worker is a thread of this process, so it starts at once and sees monkeypatches."""
    from distributed import Client  # Slow to import, and most test modules do not need it.

    loopback = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    size = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": None}
    with Client(processes=False, scheduler_kwargs={"dashboard": False}, **loopback, **size) as client:
        yield client


@pytest.fixture
def cli(client, capsys):
    """A function that runs a command in this process. A Study among the arguments stands for its location."""

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(getattr(argument, "store", argument)) for argument in arguments])
        return CliResult(exit_info.value.code or 0, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def cohort_table(tmp_path_factory):
    """The path of a table of 24 simulated heads at 4 mm, with site, age, sex and diagnosis."""
    from megamorph.simulate import simulate_cohort  # Loads Numba.

    return Path(simulate_cohort(24, voxel_mm=4, atrophy=0.45).write(tmp_path_factory.mktemp("cohort")))


@pytest.fixture(scope="session")
def cohort_frame(cohort_table):
    """The contents of `cohort_table`, with absolute paths."""
    table = pd.read_csv(cohort_table, sep="\t")
    return table.assign(path=[str(cohort_table.parent / path) for path in table["path"]])


@pytest.fixture(scope="session")
def write_tsv(tmp_path_factory):
    """A function that writes a DataFrame to a new file, and returns the path."""

    def write_table(table):
        path = tmp_path_factory.mktemp("table") / "table.tsv"
        table.to_csv(path, sep="\t", index=False)
        return path

    return write_table


@pytest.fixture(scope="session")
def run_stages():
    """A function that takes a study through every stage, after ingesting `source` if it is given."""

    def run_all_stages(study, source=None, **ingest_options):
        with study.computing():
            if source is not None:
                study.ingest(source, **ingest_options)
            for stage in (study.segment, study.template, study.register, study.kernel):
                stage()
        return study

    return run_all_stages


@pytest.fixture(scope="session")
def finished_study(client, cohort_table, run_stages, tmp_path_factory):
    """The cohort after every stage at 4 mm, with no model or report. Tests that change it use `study`."""
    return run_stages(Study(tmp_path_factory.mktemp("finished") / "study.zarr"), cohort_table, site="site", voxel=4)


@pytest.fixture
def study(finished_study, tmp_path):
    """A copy of `finished_study`."""
    return Study(shutil.copytree(finished_study.store.location, tmp_path / "study.zarr"))


@pytest.fixture(scope="session")
def finished_small_study(client, cohort_frame, write_tsv, run_stages, tmp_path_factory):
    """The first four scans after every stage at 8 mm. Tests that change it use `small_study`."""
    return run_stages(Study(tmp_path_factory.mktemp("small") / "small.zarr"), write_tsv(cohort_frame[:4]), voxel=8)


@pytest.fixture
def small_study(finished_small_study, tmp_path):
    """A copy of `finished_small_study`."""
    return Study(shutil.copytree(finished_small_study.store.location, tmp_path / "small.zarr"))


@pytest.fixture(scope="session")
def read_kernels():
    """A function that stacks the default kernels of a study, for `scan_ids` or for all usable scans."""

    def read_default_kernels(study, scan_ids=None):
        snapshot = study.context.read_snapshot()
        names = get_default_feature_names(snapshot)
        return np.stack([snapshot.read_kernel(name, scan_ids or snapshot.list_usable_scans(names)) for name in names])

    return read_default_kernels


@pytest.fixture(scope="session")
def read_file_signatures():
    """A function that returns the hash and modification time of every file in a study."""

    def read_signatures(study):
        paths = (path for path in Path(study.store.location).rglob("*") if path.is_file())
        return {path: (hashlib.md5(path.read_bytes()).digest(), path.stat().st_mtime_ns) for path in paths}

    return read_signatures


@pytest.fixture(scope="session")
def get_scan_states():
    """A function that returns the state and message of each scan in a study, by scan ID."""
    return lambda study: {scan["id"]: (scan["state"], scan["message"]) for scan in study.status()["scans"]}


@pytest.fixture(scope="session")
def wait_until():
    """A function that polls `condition` until it is true, and fails after `timeout_seconds`."""

    def poll_condition(condition, timeout_seconds=120):
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} s"
            time.sleep(0.1)

    return poll_condition


@pytest.fixture(scope="session")
def assert_kernels_close(read_kernels):
    """A function that asserts that two studies' default kernels agree to single precision."""

    def compare_kernels(actual_study, expected_study, scan_ids=None):
        actual, expected = read_kernels(actual_study, scan_ids), read_kernels(expected_study, scan_ids)
        assert actual.shape == expected.shape
        assert (abs(actual - expected).max(axis=(1, 2)) <= 1e-5 * abs(expected).max(axis=(1, 2))).all()

    return compare_kernels


@pytest.fixture
def image_work_counts(client, monkeypatch):
    """The number of calls of each step of the image processing, from the start of the test."""
    counts = Counter()

    def count_calls(step, module_name, function_name):
        module = importlib.import_module(f"megamorph.pipeline.{module_name}")
        function = getattr(module, function_name)

        def call_and_count(*arguments, **keywords):
            counts[step] += 1
            return function(*arguments, **keywords)

        monkeypatch.setattr(module, function_name, call_and_count)

    count_calls("read_scan", "stages.ingest", "read_scan")
    count_calls("segment", "scan_processing", "segment_scan")
    count_calls("contribute", "stages.template_iteration", "compute_template_contribution")
    count_calls("register", "stages.register", "register_to_template")
    count_calls("feature_vectors", "stages.register", "compute_feature_vectors")
    return counts


@pytest.fixture(scope="session")
def run_cli_process():
    """A function that runs a command in a new process. A Study among the arguments stands for its location."""

    def run_command(*arguments, **keywords):
        command = [sys.executable, "-m", "megamorph", *(str(getattr(part, "store", part)) for part in arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=400, **keywords)

    return run_command


@pytest.fixture(scope="module")
def start_daemon(tmp_path_factory):
    """A function that starts a process with its output in a log. Its process group is killed after the module."""
    log_directory, processes = tmp_path_factory.mktemp("logs"), []

    def start_process(*command, **keywords):
        with (log_directory / f"{len(processes)}-{Path(command[0]).name}.log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            processes.append(psutil.Popen([*map(str, command)], start_new_session=True, **streams, **keywords))
        return processes[-1]

    yield start_process
    for process in reversed(processes):
        with process, suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    for path in sorted(log_directory.iterdir()):
        print(f"{path.name}:\n{path.read_text()[-3000:]}")


@pytest.fixture(scope="session")
def find_free_ports():
    """A function that returns `count` distinct ports that are unused on loopback."""

    def find_ports(count):
        with ExitStack() as stack:
            return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]

    return find_ports


@pytest.fixture(scope="session")
def get_listening_addresses():
    """A function that returns the IP addresses on which some processes and their descendants listen."""

    def get_addresses(*parents):
        addresses = set()
        for process in (member for parent in parents for member in (parent, *parent.children(recursive=True))):
            with suppress(psutil.NoSuchProcess):
                connections = process.net_connections()
                addresses |= {item.laddr.ip for item in connections if item.status == psutil.CONN_LISTEN}
        return addresses

    return get_addresses
