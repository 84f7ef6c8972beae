import gzip
import json
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import megamorph


@pytest.fixture
def table(tmp_path):
    """Two sites, with nearly all patients at one. Scans 0 to 6 each have a defect or an unusual property."""
    rng = np.random.default_rng(0)
    paths = [tmp_path / f"{index}.nii.gz" for index in range(30)]
    for path in paths:
        nib.save(nib.Nifti1Image(rng.integers(0, 99, (8, 8, 8), np.uint8), np.diag([25, 25, 25, 1])), path)
    paths[0].unlink()
    paths[1].write_bytes(paths[1].read_bytes()[:-40])
    nib.save(nib.Nifti1Image(np.ones((8, 8, 8, 2)), np.eye(4)), paths[2])
    nib.save(nib.Nifti1Image(np.ones((8, 8, 8)), None), paths[3])
    shutil.copy(paths[4], paths[5])
    content = gzip.decompress(paths[6].read_bytes())
    paths[6].write_bytes(gzip.compress(content[:500]) + gzip.compress(content[500:]))  # Valid, with two gzip members.
    columns = {
        "participant_id": [f"p{index:02d}" for index in range(30)],
        "path": paths,
        "site": ["A"] * 18 + ["B"] * 12,
        "diagnosis": ["control"] * 19 + ["patient"] * 11,
        "age": [*range(40, 58), *range(45, 56), -9999],
    }
    pd.DataFrame(columns).to_csv(tmp_path / "scans.csv", index=False)
    return tmp_path / "scans.csv"


def test_check_rejects_same_scans_as_ingest(table, cli, tmp_path):
    result = cli("check", table, "--json")
    rejected = {scan["id"]: scan["state"] for scan in json.loads(result.stdout)["scans"] if scan["state"] != "ok"}
    assert result.exit_code == 1
    assert rejected == dict.fromkeys(["p00", "p01", "p02", "p03"], "refused") | {"p05": "duplicate"}
    ingested_scans = json.loads(cli("ingest", table, tmp_path / "study", "--json").stdout)["scans"]
    assert {scan["id"] for scan in ingested_scans if scan["state"] != "pending"} == rejected.keys()


def test_check_reports_site_balance_and_warnings(table):
    result = megamorph.check(table, targets=["Diagnosis"], site="site")
    counts = result.balance[["scans", "diagnosis=control", "diagnosis=patient"]]
    assert counts.T.to_dict("list") == {"A": [13, 13, 0], "B": [12, 1, 11], "all": [25, 14, 11]}
    assert result.balance.loc["B", "age mean"] == 50
    text = str(result)
    assert "site explains 84% of diagnosis" in text
    assert "of age" not in text
    assert "1 scans have no age: p29" in text
    assert "p02: " in text


def test_warning_names_parameter_in_python_and_flag_in_cli(table, cli):
    assert "pass `site='site'` to `Study.run`" in megamorph.check(table).notes[-1]
    expected = "pass `--site site` to `megamorph run`"
    assert expected in cli("check", table).stdout
    assert expected in json.loads(cli("check", table, "--json").stdout)["notes"][-1]


def test_resource_estimate_depends_on_voxel_size_and_workers(table):
    coarse, fine, parallel = (
        megamorph.check(table, voxel=voxel_mm, workers=workers).needs for voxel_mm, workers in ((3, 1), (1, 1), (1, 4))
    )
    assert coarse["wall_seconds"] < fine["wall_seconds"] > parallel["wall_seconds"]
    assert coarse["memory_bytes"] < fine["memory_bytes"] < parallel["memory_bytes"]


@pytest.mark.parametrize("option", [("--target", "agee"), ("--site", "x"), ("--voxel", "0"), ("--orientation", "RRR")])
def test_invalid_option_prints_error(table, cli, option):
    result = cli("check", table, *option)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("Error: ")
