"""Studies and models of method version 1: they stay usable, are upgraded on request, and never mix with version 2."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from megamorph import MegamorphError, Study, load_model
from megamorph.anatomy import METHOD_VERSION
from megamorph.anatomy.features.extraction import compute_feature_vectors
from megamorph.pipeline.stages import change
from megamorph.storage.layout import MNI_PATH
from megamorph.storage.metadata import FORMAT_VERSION
from megamorph.workflows.prediction.saved_model import build_model

OLD_MODEL_PATH = Path(__file__).parent / "model-1.model"
RAW_SCAN_PATH = Path(__file__).parent / "model-1.nii.gz"
SCAN_IDS = ["sub-001", "sub-002"]


@pytest.fixture
def old_study(extract_study, tmp_path):
    return extract_study(1, tmp_path / "old")


@pytest.fixture(scope="module")
def upgraded_study(extract_study, tmp_path_factory):
    study = extract_study(1, tmp_path_factory.mktemp("upgraded"))
    study.run(rebuild=True)
    return study


def list_results(study, *groups):
    """List the objects of some groups, by default the manifest and all that is derived from the images."""
    groups = groups or ("rows", "images", "segmentations", "template", "registrations", "features")
    objects = study.store.list_objects().items()
    # The registration of the atlas is added when it is first needed.
    return {path: item for path, item in objects if path.startswith(groups) and not path.startswith(MNI_PATH)}


def get_states(study):
    return {scan["state"] for scan in study.status()["scans"]}


def test_old_study_runs_and_exports_without_reprocessing(old_study, cli, tmp_path):
    results_before = list_results(old_study)
    assert old_study.run().status["method"] == 1
    assert list_results(old_study) == results_before
    assert "--rebuild" in cli("status", old_study).stdout
    assert "wmh_ml" not in old_study.volumes()
    assert len(old_study.export("tissues", tmp_path / "tissues")) == 4 * len(SCAN_IDS)
    assert np.asarray(old_study.warp(old_study.scan(SCAN_IDS[0]), SCAN_IDS[0], "mni").dataobj).any()


def test_features_of_stored_registration_equal_stored_features(old_study):
    """Otherwise a new width would not be comparable with the stored ones."""
    snapshot = old_study.context.read_snapshot()
    scan, names = snapshot.get_scan_handle(SCAN_IDS[0]), snapshot.settings.feature_names
    vectors = compute_feature_vectors(
        scan.read_segmentation(), scan.read_registration(), snapshot.read_template(), names
    )
    for name in names:
        (expected,) = snapshot.get_feature_rows(name, SCAN_IDS[:1]).read()
        np.testing.assert_allclose(vectors[name], expected, atol=1e-3 * np.abs(expected).max(), err_msg=name)


def test_old_study_gains_widths_from_stored_registrations(old_study):
    results_before = list_results(old_study, "segmentations", "registrations")
    old_study.run(widths=[20, 40])
    assert old_study.context.read_snapshot().list_scans_with_feature("momentum_20mm") == SCAN_IDS
    assert list_results(old_study, "segmentations", "registrations") == results_before


def test_old_study_rebuilds_template_from_stored_segmentations_after_removal(old_study):
    old_study.remove(SCAN_IDS[1])
    segmentations_before = list_results(old_study, "segmentations")
    assert (old_study.run().status["method"], get_states(old_study)) == (1, {"done"})
    assert list_results(old_study, "segmentations") == segmentations_before


@pytest.mark.parametrize("scan_id", ["new", SCAN_IDS[1]])
@pytest.mark.parametrize("command", ["run", "ingest"])
def test_old_study_rejects_new_or_changed_scan_without_writing(old_study, cli, write_tsv, command, scan_id):
    results_before = list_results(old_study)
    result = cli(command, write_tsv(pd.DataFrame({"participant_id": [scan_id], "path": [RAW_SCAN_PATH]})), old_study)
    assert (result.exit_code, "`megamorph run --rebuild`" in result.stderr) == (2, True)
    assert list_results(old_study) == results_before


def test_old_study_accepts_moved_file(old_study, write_tsv, tmp_path):
    old_study.scan(SCAN_IDS[0]).to_filename(tmp_path / "moved.nii")
    old_study.ingest(write_tsv(pd.DataFrame({"participant_id": SCAN_IDS[:1], "path": [tmp_path / "moved.nii"]})))
    assert get_states(old_study) == {"done"}


def test_old_study_does_not_replace_damaged_segmentation(old_study):
    row_index = old_study.context.read_snapshot().manifest.entries[SCAN_IDS[0]].row_index
    old_study.store.delete_prefix(f"segmentations/{row_index}")
    assert len(old_study.verify()) == 1
    with pytest.raises(MegamorphError, match="rebuild=True"):
        old_study.segment()


def test_old_study_without_segmentations_takes_current_method(old_study):
    for stage in ("segment", "template", "register"):
        old_study.store.delete_prefix(f"records/{stage}")
    old_study.segment()
    assert (old_study.status()["method"], len(old_study.volumes())) == (METHOD_VERSION, len(SCAN_IDS))


def test_rebuild_reprocesses_every_scan(upgraded_study, old_study, tmp_path):
    snapshot, old_snapshot = upgraded_study.context.read_snapshot(), old_study.context.read_snapshot()
    assert (snapshot.method_version, snapshot.metadata["format"]) == (METHOD_VERSION, FORMAT_VERSION)
    assert get_states(upgraded_study) == {"done"}
    assert snapshot.template_digest != old_snapshot.template_digest
    pd.testing.assert_frame_equal(snapshot.phenotypes, old_snapshot.phenotypes)
    upgraded_study.export("tissues", tmp_path)
    for scan_id, volume_ml in upgraded_study.volumes()["wmh_ml"].items():
        image = nib.load(tmp_path / f"{scan_id}_wmh.nii.gz")
        exported_ml = image.get_fdata().sum() * np.prod(image.header.get_zooms()) / 1000
        assert exported_ml == pytest.approx(volume_ml, abs=0.01)
        assert upgraded_study.dataset["wmh_ml"].sel(scan=scan_id) == volume_ml


@pytest.mark.parametrize("command", ["segment", "template"])
def test_stage_with_rebuild_upgrades_study(old_study, cli, command):
    assert cli(command, old_study, "--rebuild").exit_code == 0
    assert old_study.status()["method"] == METHOD_VERSION
    assert old_study.volumes()["wmh_ml"].index.tolist() == SCAN_IDS


def test_rebuild_changes_nothing_if_it_cannot_finish(old_study):
    with pytest.raises(MegamorphError, match="no_such_column"):
        old_study.run(rebuild=True, targets=["no_such_column"])
    row_index = old_study.context.read_snapshot().manifest.entries[SCAN_IDS[0]].row_index
    old_study.store.delete_prefix(f"images/{row_index}")
    with pytest.raises(MegamorphError, match="damaged"):
        old_study.run(rebuild=True)
    assert (old_study.status()["method"], get_states(old_study)) == (1, {"done"})


def test_merged_old_study_keeps_its_method(old_study, tmp_path):
    old_study.export("features", tmp_path / "features")
    merged_study = Study(tmp_path / "merged")
    merged_study.merge(tmp_path / "features")
    for rebuild in (merged_study.run, merged_study.segment, merged_study.template):
        with pytest.raises(MegamorphError, match="merge them into a new study"):
            rebuild(rebuild=True)
    assert (merged_study.run().status["method"], get_states(merged_study)) == (1, {"done"})
    actual, expected = (study.context.read_snapshot() for study in (merged_study, old_study))
    np.testing.assert_allclose(*(each.read_kernel("shape", SCAN_IDS) for each in (actual, expected)), rtol=1e-4)


def test_studies_of_two_methods_are_not_merged(old_study, upgraded_study, tmp_path):
    with pytest.raises(MegamorphError, match=r"method version 1 .*rebuild=True"):
        Study(tmp_path / "merged").merge(old_study.store.location, upgraded_study.store.location)
    assert not (tmp_path / "merged").exists()
    with pytest.raises(MegamorphError, match="method version 1"):
        old_study.merge(upgraded_study.store.location)


@pytest.mark.slow
def test_template_of_other_method_is_rejected(old_study, upgraded_study, tmp_path):
    for template in (old_study.store.location, OLD_MODEL_PATH):
        with pytest.raises(MegamorphError, match=r"built by method version 1.*rebuild=True"):
            Study(tmp_path / "new").run(RAW_SCAN_PATH, template=template)
    assert not (tmp_path / "new").exists()
    with pytest.raises(MegamorphError, match="rebuild=True"):
        old_study.template(template=upgraded_study.store.location)
    old_study.run(template=upgraded_study.store.location, rebuild=True)
    actual, expected = (study.context.read_snapshot() for study in (old_study, upgraded_study))
    assert (actual.template_digest, get_states(old_study)) == (expected.template_digest, {"done"})


def test_model_accepts_only_input_of_its_method(old_study, upgraded_study):
    old_model = load_model(OLD_MODEL_PATH)
    assert old_model.predict(old_study)["prediction"][SCAN_IDS].notna().all()
    for source in (RAW_SCAN_PATH, upgraded_study):
        with pytest.raises(MegamorphError, match=r"`Model.calibrate`.*refit"):
            old_model.predict(source)
    assert build_model(old_study.context.read_snapshot(), old_model.content, {}).about["method"] == 1
    new_model = build_model(upgraded_study.context.read_snapshot(), old_model.content, {})
    for apply_model in (new_model.predict, new_model.calibrate):
        with pytest.raises(MegamorphError, match="rebuild=True"):
            apply_model(old_study)


@pytest.mark.slow
def test_calibrated_old_model_accepts_raw_scans_of_its_site(old_study, cohort_frame, write_tsv, tmp_path):
    controls = cohort_frame[:6].assign(site="clinic")
    load_model(OLD_MODEL_PATH).calibrate(write_tsv(controls)).save(tmp_path / "clinic.model")
    model = load_model(tmp_path / "clinic.model")
    other_site = cohort_frame[6:7].assign(site="elsewhere")
    *predictions, other_prediction = model.predict(write_tsv(pd.concat([controls, other_site])))["prediction"]
    assert np.mean(predictions) == pytest.approx(controls["age"].mean(), abs=3)
    assert np.isnan(other_prediction)
    with pytest.raises(MegamorphError, match="rebuild=True"):
        model.predict(old_study)


def test_stored_change_is_kept_until_more_is_needed(old_study, monkeypatch):
    def store_visits(visit_years):
        with old_study.context.open_executor() as executor:
            change.store_change(old_study.context.read_snapshot(), visit_years, [], "years", executor)
        return old_study.context.read_snapshot()

    first, second = ({scan_ids[0]: pd.Series([0.0, 1.0], scan_ids)} for scan_ids in (SCAN_IDS, SCAN_IDS[::-1]))
    monkeypatch.setattr(change, "LONGITUDINAL_METHOD_VERSION", 1)
    assert store_visits(first).feature_set_descriptions["change"] == {"kind": "change", "date": "years"}
    results_before = list_results(old_study, "features/change/")
    monkeypatch.setattr(change, "LONGITUDINAL_METHOD_VERSION", 2)
    assert store_visits(first).list_scans_with_feature("change") == SCAN_IDS[:1]
    assert list_results(old_study, "features/change/") == results_before
    snapshot = store_visits(second)
    assert snapshot.list_scans_with_feature("change") == SCAN_IDS[1:]
    assert snapshot.feature_set_descriptions["change"]["method"] == 2
