"""`fit` and `compare`, through the command line and Python."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from megamorph import MegamorphError, Study
from megamorph.learn.data import sources
from megamorph.learn.models import multiple_kernel
from megamorph.pipeline.feature_source import StudyFeatureSource
from megamorph.storage.arrays import kernels
from megamorph.storage.results import read_results
from megamorph.workflows.prediction.fit import get_or_fit_summary


@pytest.fixture(scope="module")
def irregular_study(client, feature_table, tmp_path_factory):
    """Return a study of the measures, with extra columns that are unsuitable as targets or confounds."""
    table, directory = pd.read_csv(feature_table), tmp_path_factory.mktemp("irregular")
    table = table.assign(
        constant=1,
        three_x=np.where(table.index < 3, "x", "y"),
        six_x=np.where(table.index < 6, "x", "y"),
        is_north=table["site"] == "north",
        months=table["age"] * 12,
        incomplete=table["age"].where(table.index > 3),
        risk=np.where(table["diagnosis"] == "ad", 0.8, 0.1),
    )
    table.to_csv(directory / "table.csv", index=False)
    study = Study(directory / "study.zarr")
    study.add(directory / "table.csv", name="fs", measures="m[0-9]*")
    return study


def read_stored_models(study):
    results = read_results(study.context.read_snapshot())
    return {result.name: result.content for result in results if result.kind == "model"}


def test_fit_json_has_metrics_baseline_and_subgroups(cli, feature_study, tmp_path):
    options = "--target diagnosis --features fs --confound age --folds 3 --permutations 19 --learning-curve --json"
    summary = json.loads(cli("fit", feature_study, *options.split(), "--out", tmp_path / "out.tsv").stdout)
    assert (summary["n"], summary["site"], summary["classes"]) == (90, "site", ["control", "ad"])
    low, high = summary["intervals"]["auc"]
    assert 0.85 < low < summary["metrics"]["auc"] <= high <= 1
    assert summary["baseline"]["auc"] < 0.7
    assert (list(summary["by_site"]), list(summary["by_sex"])) == (["north", "south", "west"], ["F", "M"])
    assert (summary["permutation"]["p"], summary["signal"]) == (0.05, True)
    assert [round(point["people"]) for point in summary["learning_curve"]] == [8, 15, 30, 60]
    assert np.sum(summary["confusion"], axis=1).tolist() == [30, 60]
    assert sorted(pd.read_csv(tmp_path / "out.tsv", sep="\t")["fold"].value_counts()) == [30, 30, 30]
    assert read_stored_models(feature_study)["diagnosis (from fs, given age)"]["metrics"] == summary["metrics"]


def test_compare_uses_the_same_folds_as_fit(cli, feature_study):
    options = "--target age --features fs --folds 2 --model gp --model tree --json"
    models = json.loads(cli("compare", feature_study, *options.split()).stdout)["models"]
    assert models["gp"]["mae"] == pytest.approx(feature_study.fit("age", features="fs", folds=2).metrics["mae"])
    assert models["tree"]["difference_low"] > 0
    assert models["tree"]["log_evidence"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--target constant", "'constant' is 1 in every row"),
        ("--target three_x", "class 'x' of 'three_x' has only 3"),
        ("--target six_x --folds 10", "class 'x' of 'six_x' has only 6"),
        ("--target is_north", "Site and target cannot be told apart"),
        ("--target age --confound months", "cannot be told apart from site and months"),
        ("--target age --confound weight", "weight"),
        ("--target age --confound age", "cannot also be"),
        ("--target age --confound participant_id", "too many to be categories"),
        ("--target diagnosis --positive mci", "no level 'mci'"),
        ("--target age --positive 3", "`--positive` names a class"),
        ("--target age --model lda", "does not support a continuous target"),
        ("--target age --model magic", "adaboost"),
        ("--target age --model svm --model ridge", "megamorph compare"),
        ("--target age --cv site --site none", "needs `--site`"),
        ("--target age --cv loo --test held==1", "not both"),
        ("--target age --test held>=0", "only 0 participants"),
        ("--target age --sensitivity 0.9", "two classes"),
        ("--target age --keep 5", "without `--select`"),
        ("--target age --mask m.nii", "require features that are images"),
        ("--target risk --task probability --model svm", "probabilities"),
    ],
)
def test_fit_rejects_invalid_options(cli, irregular_study, arguments, message):
    result = cli("fit", irregular_study, *arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit --target age --where age>30 --where age<60", "takes one --where"),
        ("vbm --target age --target sex --out maps", "takes one --target"),
        ("fit --target sex --site age", "does not identify sites"),
    ],
)
def test_ambiguous_options_are_rejected(cli, feature_study, arguments, message):
    command, *options = arguments.split()
    result = cli(command, feature_study, *options)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.slow
def test_leave_site_out_result_is_stored_beside_the_default(cli, feature_study, tmp_path):
    options = ["--target", "age", "--features", "fs"]
    cli("fit", feature_study, *options, "--save", tmp_path / "model")
    assert "Left out, north (10 scans): mae" in cli("fit", feature_study, *options, "--cv", "site").stdout
    html = feature_study.report(tmp_path / "report.html").html
    assert "Predicting age (from fs)" in html
    assert "Predicting age (from fs, leaving sites out)" in html
    assert "comes from this study" in cli("predict", tmp_path / "model", feature_study).stderr
    assert "sites: north, south, west" in cli("about", tmp_path / "model").stdout


def test_stored_result_is_reused_only_for_the_same_request(client, feature_table, tmp_path):
    study = Study(tmp_path / "study.zarr")
    study.add(feature_table, name="fs", measures="m[0-9]*")
    study.fit("age", confounds=["sex"], folds=2)
    # Version 0.1.0 stores this hash for the request. Its result, which has other defaults, must not be reused.
    assert read_stored_models(study)["age (given sex)"]["request"] != "e9767eb1333146ab0234276c"
    assert get_or_fit_summary(study.context, "age", confounds=["sex"])["folds"] == 10
    # The learning curve is not part of the request, so it shows that the stored result is returned.
    stored = study.fit("age", confounds=["sex"], learning_curve=True).summary
    assert get_or_fit_summary(study.context, "age", confounds=["sex"]) == stored


def test_outputs_never_overwrite_inputs(cli, irregular_study, tmp_path):
    table_path, model_path = irregular_study.store.directory.parent / "table.csv", tmp_path / "model"
    original_bytes = table_path.read_bytes()
    assert cli("fit", irregular_study, "--target", "age", "--save", table_path).exit_code == 2
    assert cli("fit", irregular_study, "--target", "age", "--folds", 2, "--save", model_path).exit_code == 0
    for output_path in (table_path, model_path):
        assert cli("predict", model_path, table_path, "--out", output_path).exit_code == 2
    assert table_path.read_bytes() == original_bytes


def test_fit_warns_that_site_without_controls_is_not_harmonized(irregular_study):
    fit = irregular_study.fit("age", harmonise=True, controls="site != 'west'", test="held == 1")
    assert "not harmonised: west." in fit.summary["notes"][-1]


def test_rows_with_missing_confound_are_excluded_and_listed(cli, irregular_study):
    result = cli("fit", irregular_study, "--target", "diagnosis", "--confound", "incomplete", "--folds", 2, "--json")
    assert json.loads(result.stdout)["left_out"] == {f"person00{index}": "no incomplete" for index in range(4)}
    assert "4 excluded (no incomplete): person000" in result.stderr


@pytest.mark.parametrize("model", ["gp", "gp-ep"])
def test_probability_labels_are_recovered(irregular_study, model):
    predictions = irregular_study.fit("risk", model=model, task="probability", folds=3).predictions
    assert predictions.groupby("truth")["probability_1"].mean().tolist() == pytest.approx([0.15, 0.75], abs=0.12)


def test_atlas_finds_the_relevant_region_and_mask_removes_it(feature_study, feature_table):
    labels = np.full((12, 12, 8), 3, np.int16)
    labels[:4, :4, :4], labels[4:8, :4, :4] = 1, 2
    atlas, mask = nib.Nifti1Image(labels, np.eye(4)), nib.Nifti1Image((labels > 1).astype(np.uint8), np.eye(4))
    fit = feature_study.fit("age", features="gm", atlas=atlas, test="held == 1")
    assert fit.summary["relevance"]["gm region 1"] > 0.8
    predictions = fit.model.predict(feature_table, where="held == 1")
    np.testing.assert_allclose(predictions["prediction"], fit.predictions["prediction"], atol=1e-3)
    for restriction in ({"mask": mask}, {"atlas": atlas, "regions": [2]}):
        assert not feature_study.fit("age", features="gm", folds=3, **restriction).summary["signal"]


def test_mni_atlas_restricts_t1_features(study):
    left_hemisphere = np.zeros((20, 24, 20), np.uint8)
    left_hemisphere[:10] = 1
    affine = np.array([[10, 0, 0, -95], [0, 10, 0, -130], [0, 0, 10, -80], [0, 0, 0, 1.0]])
    fit = study.fit("age", features="modulated_8mm", atlas=nib.Nifti1Image(left_hemisphere, affine), folds=2)
    layout = fit.experiment.source.get_layout("modulated_8mm region 1")
    x_coordinates = layout.grid.compute_coordinates()[(layout.values >= 0).any(axis=3)][:, 0]
    assert x_coordinates.min() < -50 < x_coordinates.max() < 12


def test_large_cohort_code_path_matches_small_cohort_path(client, feature_table, tmp_path, monkeypatch):
    """The large path has several kernel tiles, no cache, and kernel weights from a sample of the rows."""
    monkeypatch.setattr(kernels, "TILE_SIZE", 32)
    study = Study(tmp_path / "study.zarr")
    for name, fwhm_mm in (("sharp", None), ("smooth", 3)):
        study.add(feature_table, name=name, maps="map", width=fwhm_mm)
    study.kernel()
    small_fit = study.fit("age", test="held == 1", controls="age > 0")
    monkeypatch.setattr(sources, "MAX_CACHED_VALUES", 0)
    monkeypatch.setitem(multiple_kernel._MAX_SEARCH_ROWS, False, 55)

    snapshot, scan_ids, weights = study.context.read_snapshot(), small_fit.predictions.index, {"sharp": 1, "smooth": 2}
    source, row_indices = StudyFeatureSource(snapshot, list(weights), scan_ids), np.arange(27)
    expected = sum(weight * snapshot.read_kernel(name, scan_ids) for name, weight in weights.items())
    np.testing.assert_allclose(
        source.compute_kernel(weights, row_indices[::-2], row_indices), expected[::-2], atol=1e-3
    )
    large_fit = study.fit("age", test="held == 1", controls="age > 0", seed=1)
    assert large_fit.summary["relevance"] != small_fit.summary["relevance"]
    np.testing.assert_allclose(large_fit.predictions["prediction"], small_fit.predictions["prediction"], atol=1)


def test_fit_rejects_target_that_is_a_measure(client, feature_table, tmp_path):
    study = Study(tmp_path / "study.zarr")
    study.add(feature_table, name="fs", measures=["m[0-9]", "age"])
    with pytest.raises(MegamorphError, match="'age' is one of the measures"):
        study.fit("age", table=feature_table)
