"""Compatibility with stored studies and models: every format version opens, and a newer one is rejected."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import megamorph
from megamorph import Study
from megamorph.storage.layout import SCAN_STAGES
from megamorph.storage.metadata import FORMAT_VERSION
from megamorph.storage.model_file import MODEL_FORMAT_VERSION
from megamorph.storage.results import read_results

FIXTURE_DIRECTORY = Path(__file__).parent
STUDY_VERSIONS = range(1, FORMAT_VERSION + 1)


@pytest.mark.parametrize("version", STUDY_VERSIONS)
def test_stored_study_has_expected_contents(extract_study, version, tmp_path):
    study = extract_study(version, tmp_path)
    expected = json.loads((FIXTURE_DIRECTORY / f"study-{version}.json").read_text())
    snapshot, scan_ids = study.context.read_snapshot(), list(expected["scan_sums"])
    assert [scan["state"] for scan in study.status()["scans"]] == ["done"] * len(expected["ages"])
    assert study.verify() == []
    assert snapshot.phenotypes["age"].to_dict() == expected["ages"]
    assert snapshot.volumes["gm"].to_dict() == expected["grey_ml"]
    assert snapshot.get_feature_rows("markers", scan_ids).read().tolist() == expected["markers"]
    kernels = {name: snapshot.read_kernel(name, scan_ids).tolist() for name in snapshot.kernel_names}
    assert kernels == expected["kernels"]
    scan_sums = {scan_id: np.sum(study.scan(scan_id).dataobj, dtype=float) for scan_id in scan_ids}
    assert scan_sums == pytest.approx(expected["scan_sums"])
    np.testing.assert_allclose(study.dataset["jacobian"].mean(["x", "y", "z"]), expected["mean_jacobians"], rtol=0.01)
    report_html = study.report().html
    assert all(finding in report_html for finding in expected["findings"])


@pytest.mark.parametrize("version", STUDY_VERSIONS)
def test_stored_study_is_up_to_date(extract_study, version, tmp_path):
    """Every stored input hash equals the one that is computed now, so no stage repeats any work."""
    study = extract_study(version, tmp_path)
    objects_before = list_data_objects(study)
    for run_stage in (study.segment, study.template, study.register, study.kernel):
        run_stage()
    objects_after = list_data_objects(study)
    assert {path: objects_after.get(path) for path in objects_before} == objects_before
    # Format 1 predates the regional measures, which it gains.
    added_prefixes = ("measures/", "records/measure/", "template/mni/") if version == 1 else ()
    assert all(path.startswith(added_prefixes) for path in objects_after.keys() - objects_before.keys())
    assert study.volumes()["Left-Hippocampus"].count() == len(study.volumes()["gm"])
    assert [result.is_current for result in read_results(study.context.read_snapshot())] == [True, True]


def list_data_objects(study):
    """List the objects of a study, apart from its software history and the record indexes, which are caches."""
    objects = study.store.list_objects()
    return {path: objects[path] for path in objects if path != "zarr.json" and not path.endswith(".index")}


@pytest.fixture(scope="module")
def stored_and_new_study(extract_study, tmp_path_factory):
    """The study fixture of the current format, and a study that is written now from the same inputs."""
    directory = tmp_path_factory.mktemp("formats")
    stored_study = extract_study(FORMAT_VERSION, directory / "stored")
    snapshot = stored_study.context.read_snapshot()
    scan_ids = snapshot.list_completed_scans("ingest")
    for scan_id in scan_ids:
        stored_study.scan(scan_id).to_filename(directory / f"{scan_id}.nii")
    scans = snapshot.phenotypes.loc[scan_ids].drop(columns="session_id")
    scans.assign(path=[f"{scan_id}.nii" for scan_id in scan_ids]).to_csv(directory / "scans.csv", index=False)
    ages = snapshot.phenotypes[["participant_id", "age"]]
    ages.assign(marker=ages["age"] ** 0.5).to_csv(directory / "measures.csv", index=False)

    new_study = Study(directory / "new")
    new_study.add(directory / "measures.csv", name="markers", measures=["marker"])
    # A template that is built again differs in its last bits between processors, and with it every later hash.
    new_study.run(directory / "scans.csv", site="site", widths=[40], template=directory / "stored")
    new_study.fit("age", features="markers", site="none")
    new_study.vbm("age", features="markers", site="none", permutations=99)
    new_study.store.delete_object("report.html")
    return stored_study, new_study


def collect_key_paths(document, prefix=""):
    """Return the path of every key in a JSON document, including the keys of serialized dicts."""
    if isinstance(document, list):
        return {path for item in document for path in collect_key_paths(item, prefix)}
    if not isinstance(document, dict):
        return set()
    items = document["dict"] if document.keys() == {"dict"} else document.items()
    return {path for key, item in items for path in {f"{prefix}/{key}", *collect_key_paths(item, f"{prefix}/{key}")}}


def read_stored_keys(study):
    """Return the JSON keys of each object by path. The key or directory name of a result is replaced by its kind."""
    result_records = study.context.read_snapshot().get_records("result")
    result_kinds = {
        name: record.details["kind"] for key, record in result_records.items() for name in (key, record.input_hash)
    }
    keys_by_path = {}
    for path in study.store.list_objects():
        if path.endswith(".index"):
            continue
        is_json = path.endswith("zarr.json") or path.startswith("records/")
        keys = collect_key_paths(json.loads(study.store.read_object(path))) if is_json else set()
        stable_path = "/".join(result_kinds.get(part, part) for part in path.split("/"))
        keys_by_path[stable_path] = {key for key in keys if "/software/packages/" not in key}
    return keys_by_path


def test_new_study_has_stored_paths_and_keys(stored_and_new_study):
    expected, actual = map(read_stored_keys, stored_and_new_study)
    assert actual.keys() == expected.keys()
    for path in expected:
        assert actual[path] == expected[path], path


def test_new_study_has_stored_input_hashes(stored_and_new_study):
    stored, new = (study.context.read_snapshot() for study in stored_and_new_study)

    def get_input_hashes(snapshot, stage):
        # The hash of a tile depends on the last bits of the features.
        records = snapshot.get_records(stage)
        return {key: records[key].input_hash for key in records if stage != "kernel" or key.endswith("@reference")}

    # The hash of the ingest stage covers the paths of the files, which differ. test_stored_study_is_up_to_date has it.
    for stage in (*SCAN_STAGES[1:], "template", "kernel", "add-markers"):
        assert get_input_hashes(new, stage) == get_input_hashes(stored, stage) != {}, stage
    assert new.get_provenance()["inputs"] == stored.get_provenance()["inputs"]
    assert new.template_digest == stored.template_digest
    pd.testing.assert_frame_equal(new.phenotypes, stored.phenotypes)
    stored_dependencies, new_dependencies = (
        {record.details["kind"]: record.details["basis"] for record in snapshot.get_records("result").values()}
        for snapshot in (stored, new)
    )
    assert new_dependencies == stored_dependencies


def test_stored_model_gives_expected_prediction(client):
    """A model of an earlier method refuses raw scans, which test_method_versions.py covers."""
    version = MODEL_FORMAT_VERSION
    expected = json.loads((FIXTURE_DIRECTORY / f"model-{version}.json").read_text())
    model = megamorph.load_model(FIXTURE_DIRECTORY / f"model-{version}.model")
    predictions = model.predict(FIXTURE_DIRECTORY / f"model-{version}.nii.gz")
    assert predictions[list(expected)].iloc[0].to_dict() == pytest.approx(expected, abs=1)


def test_study_records_provenance(finished_study):
    snapshot = finished_study.context.read_snapshot()
    provenance = snapshot.get_provenance()
    assert (provenance["study_format"], provenance["settings"]["voxel_mm"]) == (FORMAT_VERSION, 4)
    (software,) = provenance["software"]
    assert (software["packages"]["megamorph"], software["packages"]["numpy"]) == (megamorph.__version__, np.__version__)
    assert len({record.details["image"] for record in snapshot.get_records("ingest").values()}) == 24


def test_newer_study_format_is_rejected_without_writing(study, cohort_table, cli):
    metadata = study.store.read_attributes("")["megamorph"] | {"format": FORMAT_VERSION + 1, "settings": None}
    study.store.write_attributes("", {"megamorph": metadata})
    objects_before = study.store.list_objects()
    for arguments in (["status", study], ["segment", study], ["ingest", cohort_table, study]):
        result = cli(*arguments)
        assert (result.exit_code, "Upgrade megamorph" in result.stderr) == (2, True)
    assert study.store.list_objects() == objects_before


def test_newer_model_format_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "new.model", "w") as archive:
        archive.writestr("model.json", json.dumps({"megamorph_model": MODEL_FORMAT_VERSION + 1}))
    with pytest.raises(megamorph.MegamorphError, match="Upgrade megamorph"):
        megamorph.load_model(tmp_path / "new.model")
