"""Studies and inputs on a real S3 server on loopback, and the AWS Batch jobs run against it."""

import io
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from megamorph import Study, load_model
from megamorph.io.object_store import ObjectStore, StorageError
from megamorph.pipeline.feature_sets import get_default_feature_names
from megamorph.pipeline.stages.register import make_register_jobs
from megamorph.storage.lease import StudyBusyError

pytestmark = pytest.mark.servers

ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-value"


@pytest.fixture(scope="module")
def bucket_url(start_daemon, find_free_ports, wait_until, get_listening_addresses, cohort_frame, tmp_path_factory):
    """The URL of a bucket that contains four scans and their table."""
    directory = tmp_path_factory.mktemp("s3")
    credentials = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
    identity = {"name": "test", "credentials": [credentials], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    port_names = [f"{role}.port{suffix}" for role in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")]
    ports = dict(zip(port_names, find_free_ports(len(port_names)), strict=True))
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        variables = {"ACCESS_KEY_ID": ACCESS_KEY, "SECRET_ACCESS_KEY": SECRET_KEY, "ENDPOINT_URL": endpoint}
        for name, value in (variables | {"EC2_METADATA_DISABLED": "true", "METADATA_ENDPOINT": endpoint}).items():
            patch.setenv(f"AWS_{name}", value)
        options = {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "s3.port.iceberg": 0}
        options |= {"dir": directory, "s3.config": directory / "s3.json"}
        options |= {"master.volumeSizeLimitMB": 1000, "volume.max": 50, **ports}
        server = start_daemon("weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items()))
        bucket = ObjectStore("s3://bucket")

        def is_server_ready():
            with suppress(StorageError):
                bucket.write_object("probe", b"ready")  # SeaweedFS creates the bucket for an administrator.
                return True

        wait_until(is_server_ready)
        assert get_listening_addresses(server) == {"127.0.0.1"}
        paths = [Path(path) for path in cohort_frame["path"][:4]]
        for path in paths:
            bucket.write_object(f"scans/{path.name}", path.read_bytes())
        table = cohort_frame[:4].assign(path=[f"../scans/{path.name}" for path in paths])
        bucket.write_object("tables/participants.tsv", table.to_csv(sep="\t", index=False).encode())
        yield bucket.location


@pytest.fixture(scope="module")
def remote_run(bucket_url, run_cli_process):
    """A finished `study` in the bucket, and the `output` of the command that made it."""
    study = Study(f"{bucket_url}/study.zarr")
    result = run_cli_process("run", f"{bucket_url}/tables/participants.tsv", study, "--voxel", 8, "--workers", 2)
    assert result.returncode == 0, result.stderr
    return SimpleNamespace(study=study, output=result.stdout + result.stderr)


def test_remote_study_matches_local_study(remote_run, bucket_url, finished_small_study, read_kernels, cli):
    np.testing.assert_array_equal(read_kernels(remote_run.study), read_kernels(finished_small_study))
    assert cli("export", remote_run.study, "tissues", f"{bucket_url}/out").exit_code == 0
    image_names = [name for name in ObjectStore(f"{bucket_url}/out").list_objects() if name.endswith(".nii.gz")]
    assert len(image_names) == 4 * 5  # Three tissues, the mask and the hypointensities of each scan


def test_tasks_logs_and_files_contain_no_credentials(remote_run):
    snapshot = remote_run.study.context.read_snapshot()
    statuses = list(snapshot.scan_statuses.values())
    for status in statuses:
        del status.records["register"]
    jobs = make_register_jobs(snapshot, statuses)
    assert len(jobs) == 4
    file_contents = snapshot.store.read_objects(list(snapshot.store.list_objects()))
    for content in (pickle.dumps(jobs), remote_run.output.encode(), *file_contents):
        assert ACCESS_KEY.encode() not in content
        assert SECRET_KEY.encode() not in content


@pytest.mark.parametrize(
    ("has_access_key", "expected_cause"), [(True, "SignatureDoesNotMatch"), (False, "AWS_ACCESS_KEY_ID")]
)
def test_credential_error_names_cause_but_not_keys(remote_run, cli, monkeypatch, has_access_key, expected_cause):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    if not has_access_key:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    result = cli("status", remote_run.study)
    assert result.exit_code == 2
    assert expected_cause in result.stderr
    assert ACCESS_KEY not in result.stderr
    assert "wrong-secret" not in result.stderr


def test_second_writer_is_rejected(remote_run):
    with remote_run.study.context.acquire_lease("first"), pytest.raises(StudyBusyError, match="'first'"):
        Study(remote_run.study.store.location).segment()


def test_remote_study_is_repaired_and_removal_deletes_objects(
    remote_run, bucket_url, client, run_stages, read_kernels, finished_small_study, cohort_frame
):
    study, original_store = Study(f"{bucket_url}/copy.zarr"), remote_run.study.store
    for path in original_store.list_objects():
        study.store.write_object(path, original_store.read_object(path))
    study.store.delete_object(f"features/{get_default_feature_names(study.context.read_snapshot())[0]}/c.1.0")
    assert [item["id"] for item in study.verify()] == [cohort_frame["participant_id"][1]]
    np.testing.assert_array_equal(read_kernels(run_stages(study)), read_kernels(finished_small_study))
    study.remove(cohort_frame["participant_id"][3])
    assert not [path for path in study.store.list_objects() if "3" in path.split("/") or path.endswith("c.3.0")]


def test_batch_jobs_match_local_run(bucket_url, deploy_directory, finished_small_study, read_kernels, tmp_path):
    """A fake `aws` command records the jobs. They then run locally, with the children of an array concurrent."""
    (tmp_path / "aws").write_text(f"""#!/bin/sh\necho "$6" >> {tmp_path}/jobs; echo '{{"jobId": "job"}}'\n""")
    (tmp_path / "megamorph").write_text(f'#!/bin/sh\nexec {sys.executable} -m megamorph "$@"\n')
    for program in tmp_path.iterdir():
        program.chmod(0o755)
    (tmp_path / "megamorph-job").symlink_to(deploy_directory / "aws-batch/job.sh")
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    study = Study(f"{bucket_url}/batch.zarr")
    submit_command = [sys.executable, deploy_directory / "aws-batch/submit.py", "--queue=test", "--shards=2"]
    submit_command += ["--cores=1", "--voxel=8", f"{bucket_url}/tables/participants.tsv", study.store.location]
    subprocess.run(submit_command, env=environment, check=True)
    jobs = [json.loads(line) for line in (tmp_path / "jobs").read_text().splitlines()]
    assert [len(job["dependsOn"]) for job in jobs] == [0, 1, 1, 1, 1]
    for job in jobs:
        array_size = job.get("arrayProperties", {}).get("size", 0)
        child_variables = [{"AWS_BATCH_JOB_ARRAY_INDEX": str(index)} for index in range(array_size)] or [{}]
        command = job["containerOverrides"]["command"]
        with ThreadPoolExecutor() as pool:
            futures = [pool.submit(subprocess.call, command, env=environment | child) for child in child_variables]
        assert [future.result() for future in futures] == [0] * len(futures)
        if job["jobName"] == "megamorph-register":
            assert {scan["state"] for scan in study.status()["scans"]} == {"done"}
    np.testing.assert_array_equal(read_kernels(study), read_kernels(finished_small_study))


def test_remote_model_predicts_remote_scan(bucket_url, study, cohort_frame, cli):
    model_url, scan_url = f"{bucket_url}/age.model", f"{bucket_url}/scans/{Path(cohort_frame['path'][0]).name}"
    assert cli("fit", study, "--target", "age", "--site", "none", "--save", model_url).exit_code == 0
    assert cli("predict", model_url, scan_url, "--out", f"{bucket_url}/age.tsv").exit_code == 0
    actual = pd.read_csv(io.BytesIO(ObjectStore(bucket_url).read_object("age.tsv")), sep="\t")["prediction"][0]
    assert actual == pytest.approx(load_model(model_url).predict(study)["prediction"].iloc[0], abs=1e-3)
