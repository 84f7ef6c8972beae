"""Saving, loading, applying and calibrating models."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from megamorph import MegamorphError, Study, load_model
from megamorph.learn.models.registry import MODELS
from megamorph.pipeline.prediction_inputs import InputSpec, iter_study_batches

ROUND_TRIP_CASES = [
    *((name, "diagnosis", "gm") for name, spec in MODELS.items() if spec.supports_classification),
    *((name, "age", "gm") for name, spec in MODELS.items() if spec.supports_regression),
    *((name, "stage", "fs") for name, spec in MODELS.items() if not spec.is_external),
]
TEST_SET = "held == 1"
LEADING_COLUMNS = ["participant_id", "session_id", "prediction", "sd", "outlier"]


@pytest.fixture(scope="module")
def age_model_path(feature_study, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "age.model"
    where = "participant_id != 'person001'"
    feature_study.fit("age", confounds=["sex"], controls="age > 0", folds=3, where=where, save=path)
    return path


@pytest.fixture
def write_modified_table(feature_table, tmp_path):
    """Return a function that applies a transform to the feature table, writes the result and returns its path."""

    def write_table(transform):
        table = pd.read_csv(feature_table)
        table["map"] = [feature_table.parent / name for name in table["map"]]
        transform(table).to_csv(tmp_path / "new.csv", index=False)
        return tmp_path / "new.csv"

    return write_table


@pytest.mark.parametrize(("model", "target", "features"), ROUND_TRIP_CASES)
def test_loaded_model_reproduces_test_set_predictions(feature_study, feature_table, tmp_path, model, target, features):
    path = tmp_path / "model"
    fit = feature_study.fit(target, model=model, features=features, test=TEST_SET, save=path, keep_rows=True)
    assert fit.metrics["r" if target == "age" else "auc"] > 0.75
    predictions = load_model(path).predict(feature_table, where=TEST_SET)
    columns = ["prediction", "sd"] if target == "age" else ["score", *predictions.filter(like="probability_")]
    np.testing.assert_allclose(predictions[columns], fit.predictions[columns], atol=2e-3)
    assert predictions["outlier"].sum() <= 1


@pytest.mark.parametrize(
    "options",
    [
        {"harmonise": True, "protect": "age", "controls": "diagnosis == 'control'"},
        {"select": "univariate", "keep": 100},
        {"select": "margin", "model": "ridge"},
        {"reduce": "pca", "components": 5},
        {"reduce": "ica", "components": 5, "model": "lda"},
        {"confounds": ["age", "sex"], "sensitivity": 0.9},
    ],
    ids=str,
)
def test_preprocessing_steps_are_saved_with_the_model(feature_study, feature_table, tmp_path, options):
    fit = feature_study.fit("diagnosis", test=TEST_SET, save=tmp_path / "model", **options)
    assert fit.metrics["auc"] > 0.9
    for source in (feature_table, feature_study):
        predictions = load_model(tmp_path / "model").predict(source, where=TEST_SET)
        np.testing.assert_allclose(predictions["score"], fit.predictions["score"], atol=2e-3)
        assert list(predictions["prediction"]) == list(fit.predictions["prediction"])


@pytest.mark.parametrize("model", ["gp", "compare", "network"])
@pytest.mark.slow
def test_new_process_predicts_without_matplotlib(feature_study, feature_table, tmp_path, model):
    """In this process, fitting has already imported and registered the model's classes."""
    feature_study.fit("diagnosis", model=model, features="gm", test=TEST_SET, save=tmp_path / "model")
    script = (
        "import sys, megamorph; megamorph.load_model(sys.argv[1]).predict(sys.argv[2]);"
        "print('matplotlib' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model", feature_table], text=True)
    assert output.strip() == "False"


@pytest.mark.slow
def test_raw_scan_prediction_matches_that_in_the_deleted_study(cli, study, cohort_table, tmp_path):
    model_path, table_path, output_path = tmp_path / "age.model", tmp_path / "new.csv", tmp_path / "age.tsv"
    summary = json.loads(cli("fit", study, "--target", "age", "--save", model_path, "--json").stdout)
    assert summary["metrics"]["r"] > 0.6
    study_predictions = load_model(model_path).predict(study)
    shutil.rmtree(study.store.directory)
    (tmp_path / "broken.nii").write_text("no image")
    table = pd.read_csv(cohort_table, sep="\t").head(3)
    table["path"] = [cohort_table.parent / table["path"][0], cohort_table.parent / table["path"][1], "broken.nii"]
    table.to_csv(table_path, index=False)
    expected = study_predictions.loc[table["participant_id"][:2], ["prediction", "sd"]]

    assert cli("predict", model_path, table_path, "--out", output_path).exit_code == 1
    predictions = pd.read_csv(output_path, sep="\t")
    assert list(predictions)[:5] == LEADING_COLUMNS
    np.testing.assert_allclose(predictions[["prediction", "sd"]][:2], expected, atol=1e-3)
    assert np.isnan(predictions["prediction"][2])
    assert "broken.nii" in predictions["note"][2]

    other_study = Study(tmp_path / "other.zarr")  # It has no template, so its scans are registered to the model's.
    other_study.ingest(table_path, voxel=4)
    other_study.segment()
    predictions = load_model(model_path).predict(other_study).loc[table["participant_id"]]
    np.testing.assert_allclose(predictions[["prediction", "sd"]][:2], expected, atol=1e-3)
    assert "broken.nii" in predictions["note"].iloc[2]


def test_excluded_scan_is_predicted_as_an_outlier_not_a_failure(study):
    model = study.fit("age", features="modulated_8mm", folds=2).model
    expected = model.predict(study).iloc[0]
    study.exclude(expected.name)  # This makes the template stale, so the scan is registered to the model's.
    actual = model.predict(study, where=f"participant_id == {expected.name}")
    assert actual["prediction"].item() == pytest.approx(expected["prediction"], abs=1e-2)
    assert (actual["outlier"].item(), actual.attrs["failed"]) == (1, [])
    assert actual["note"].item().startswith("excluded by the user")


def test_unusable_scan_has_no_prediction(finished_study, cohort_frame, cohort_table, tmp_path):
    model = finished_study.fit("age", features="modulated_8mm", folds=2).model
    image = nib.load(cohort_table.parent / cohort_frame["path"][0])
    image.slicer[:, :, : image.shape[2] * 11 // 20].to_filename(tmp_path / "cropped.nii")
    study = Study(tmp_path / "study.zarr")
    study.ingest([tmp_path / "cropped.nii"], voxel=4)
    study.segment()
    for source in (tmp_path / "cropped.nii", study):
        predictions = model.predict(source)
        assert predictions[["prediction", "sd", "lower", "upper"]].isna().all(axis=None)
        assert (predictions["outlier"].item(), "missing from the image" in predictions["note"].item()) == (1, True)


def test_saving_states_an_added_set_and_how_to_leave_it_out(cli, study, cohort_frame, write_tsv, tmp_path):
    study.add(
        write_tsv(cohort_frame[["participant_id"]].assign(marker=np.arange(24) % 5)), name="csf", measures="marker"
    )
    options = ["--target", "age", "--folds", 2, "--save", tmp_path / "age.model"]
    result = cli("fit", study, *options)
    assert "needs a T1 scan and the measures of 'csf'" in result.stdout
    feature_options = re.search(r"`(--features [^`]+)`", result.stderr)[1].split()
    expected = [name for name in load_model(tmp_path / "age.model").about["features"] if name != "csf"]
    summary = json.loads(cli("fit", study, *options, *feature_options, "--json").stdout)
    assert (sorted(summary["features"]), summary["needs"]) == (sorted(expected), ["a T1 scan"])


def test_default_confounds_are_optional_for_new_scans(feature_study, feature_table, write_modified_table):
    model = feature_study.fit("diagnosis", features="fs", harmonise=True, folds=2).model
    known, bare = (
        model.predict(feature_table),
        model.predict(write_modified_table(lambda table: table.drop(columns=["age", "sex"]))),
    )
    assert model.about["confounds"] == ["age", "sex"]
    assert bare["note"].str.contains("age is unknown").all()
    assert 0 < bare["score"].abs().mean() < known["score"].abs().mean()


def test_excluded_row_is_predicted_from_its_stored_features(feature_study, tmp_path):
    study = Study(shutil.copytree(feature_study.store.directory, tmp_path / "study.zarr"))
    model = study.fit("age", features="fs", folds=2).model
    expected = model.predict(study)
    study.exclude("person000")
    actual = model.predict(study)
    np.testing.assert_allclose(actual["prediction"], expected["prediction"])
    assert (actual.loc["person000", "outlier"], actual.attrs["failed"]) == (1, [])


def test_model_file_has_metadata_and_no_participant_data(cli, age_model_path, feature_table):
    with zipfile.ZipFile(age_model_path) as archive:
        document = archive.read("model.json").decode()
        arrays = [
            np.load(archive.open(name), allow_pickle=False) for name in archive.namelist() if name != "model.json"
        ]
    assert "person0" not in document
    assert not any(f"{age}," in document for age in pd.read_csv(feature_table)["age"])
    assert not any(89 in array.shape for array in arrays)
    metadata = json.loads(cli("about", age_model_path, "--json").stdout)
    assert (metadata["target"], metadata["n"], metadata["sites"]) == ("age", 89, ["north", "south", "west"])
    assert metadata["metrics"]["mae"] < metadata["baseline"]["mae"] / 2


@pytest.mark.parametrize("model", ["knn", "gp-rbf", "svm-rbf"])
def test_saving_training_rows_requires_keep_rows(feature_study, tmp_path, model):
    with pytest.raises(MegamorphError, match="keep_rows=True"):
        feature_study.fit("age", model=model, save=tmp_path / "model")
    with pytest.raises(MegamorphError, match="keep_rows=True"):
        feature_study.fit("diagnosis", model="knn", folds=3).model.save(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_load_model_rejects_damaged_newer_and_missing_files(age_model_path, tmp_path):
    (tmp_path / "truncated").write_bytes(age_model_path.read_bytes()[:-200])
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("model.json", '{"megamorph_model": 99}')
    for name, message in (("truncated", "damaged"), ("newer", "format 99"), ("missing", "no model file")):
        with pytest.raises(MegamorphError, match=message):
            load_model(tmp_path / name)


@pytest.mark.parametrize(
    "transform",
    [lambda table: table.assign(sex=(table["sex"] == "M") * 1), lambda table: table.drop(columns="sex")],
    ids=["recoded", "missing"],
)
def test_predict_names_an_unusable_confound(cli, age_model_path, write_modified_table, tmp_path, transform):
    result = cli("predict", age_model_path, write_modified_table(transform), "--out", tmp_path / "out.tsv")
    assert result.exit_code == 2
    assert "column 'sex'" in result.stderr


def test_missing_confound_value_fails_only_its_row(age_model_path, write_modified_table):
    path = write_modified_table(lambda table: table.assign(SEX=table["sex"][1:].str.lower()).drop(columns="sex"))
    predictions = load_model(age_model_path).predict(path)
    assert predictions.attrs["failed"] == ["person000"]
    assert predictions["prediction"][1:].notna().all()


def test_unseen_site_has_wider_intervals(age_model_path, feature_table, write_modified_table):
    model = load_model(age_model_path)
    unseen = model.predict(write_modified_table(lambda table: table.assign(site="east")))
    assert (unseen["sd"] > 1.05 * model.predict(feature_table)["sd"]).all()
    assert unseen["note"].str.contains("unseen site").all()


def test_unseen_site_uses_the_pooled_fit_if_there_are_many_sites(client, write_modified_table, tmp_path):
    """Each site has a narrow range of ages, so the slope within sites is far too flat."""
    table_path = write_modified_table(lambda table: table.assign(site=table["age"].rank() // 13))
    study = Study(tmp_path / "study.zarr")
    study.add(table_path, name="fs", measures="m[0-9]*")
    fit = study.fit("age", test="site == 0", controls="age > 0", save=tmp_path / "model")
    predictions, columns = (
        load_model(tmp_path / "model").predict(table_path, where="site == 0"),
        ["prediction", "upper"],
    )
    np.testing.assert_allclose(predictions[columns], fit.predictions[columns], atol=1e-3)
    assert fit.metrics["mae"] < fit.summary["baseline"]["mae"] / 2


def test_measures_in_another_unit_are_outliers(age_model_path, write_modified_table):
    path = write_modified_table(lambda table: table.assign(m4=table["m4"] * np.where(table.index < 3, 1000, 1)))
    predictions = load_model(age_model_path).predict(path)
    assert list(predictions.index[predictions["outlier"] == 1]) == ["person000", "person001", "person002"]


@pytest.mark.parametrize("harmonise", [False, True])
@pytest.mark.parametrize("target", ["age", "diagnosis"])
def test_calibration_removes_a_new_sites_offset(cli, feature_study, write_modified_table, tmp_path, target, harmonise):
    original_path, calibrated_path = tmp_path / "original", tmp_path / "calibrated"
    feature_study.fit(target, features="fs", where="site != 'west'", harmonise=harmonise, folds=2, save=original_path)
    offsets = pd.Series({f"m{index}": 4 * 10 ** (5 * index / 11 - 2) for index in range(6)})
    site_table = write_modified_table(
        lambda table: table.assign(**table[offsets.index] + offsets).query("site == 'west'")
    )
    options = ["--controls", "diagnosis == 'control'", "--save", calibrated_path]
    assert cli("calibrate", original_path, site_table, *options).exit_code == 0
    expected = pd.read_csv(site_table)[target].to_numpy()
    before, after = (
        load_model(path).predict(site_table)["prediction"].to_numpy() for path in (original_path, calibrated_path)
    )
    if target == "age":
        assert np.abs(after - expected).mean() < 6 < 15 < np.abs(before - expected).mean()
    else:
        assert (after == expected).mean() > 0.9 > 0.8 > (before == expected).mean()


def test_calibration_rejects_controls_of_another_class_or_site(feature_study, write_modified_table, caplog):
    """The model's controls are its negative class, which here is the patients."""
    model = feature_study.fit("diagnosis", positive="control", features="fs", folds=2).model
    with pytest.raises(MegamorphError, match="controls all had diagnosis 'ad'"):
        model.calibrate(feature_study, controls="diagnosis == 'control' and site == 'west'")
    with pytest.raises(MegamorphError, match="site is 'west'"):
        model.calibrate(feature_study, controls="diagnosis == 'ad' and site == 'west'", name="clinic")
    model.calibrate(write_modified_table(lambda table: table.drop(columns=["diagnosis", "site"])), name="clinic")
    assert "assumed to have diagnosis 'ad'" in caplog.text


def test_prediction_table_keeps_its_columns_if_every_scan_fails(age_model_path, write_modified_table):
    path = write_modified_table(lambda table: table.head(2).assign(map=["missing1.nii", "missing2.nii"]))
    predictions = load_model(age_model_path).predict(path)
    assert list(predictions)[:5] == LEADING_COLUMNS
    assert predictions["sd"].isna().all()


def test_change_maps_on_another_template_are_rejected():
    descriptions = {"change": {"kind": "change", "date": "date"}}
    snapshot = SimpleNamespace(feature_set_descriptions=descriptions, template_digest="another")
    with pytest.raises(MegamorphError, match="another template"):
        next(iter_study_batches(snapshot, [], InputSpec(["change"], descriptions, {"maps": np.zeros(1)}), None))
