"""`normative`, on planted maps and on simulated heads."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest

from megamorph import MegamorphError, Study, load_model


def test_normative_finds_the_lesion_and_calibrates_to_a_new_site(planted, cli, tmp_path, read_voxels, read_tsv):
    model_path, old_table, new_table = tmp_path / "model", planted.directory / "old.tsv", planted.directory / "new.tsv"
    options = ["--where", "site < 3", "--atlas", planted.atlas_path, "--save", model_path, "--json"]
    summary = json.loads(cli("normative", planted.study, "--target", "diagnosis", "--out", tmp_path, *options).stdout)
    assert (summary["control_mean"], summary["control_sd"]) == pytest.approx((0, 1), abs=0.03)
    z_map = read_voxels(tmp_path / "z/p000_gm_z.nii.gz")
    assert planted.compute_dice(z_map < -5.2, "lesion") > 0.8
    assert read_tsv(tmp_path / "centiles.tsv")["centile gm Left side"][0] < 1
    assert read_tsv(tmp_path / "most_unusual.tsv")["participant_id"][0] == "p000"
    with zipfile.ZipFile(model_path) as archive:
        assert not any(b"p000" in archive.read(name) for name in archive.namelist())

    assert (
        "no normative values for the site '3'"
        in cli("predict", model_path, new_table, "--out", tmp_path / "new.tsv").stderr
    )
    model = load_model(model_path).calibrate(planted.study, controls="site == 3 and subtype == 0")
    model.save(model_path, overwrite=True)
    cli("predict", model_path, old_table, "--out", tmp_path / "old.tsv", "--maps", tmp_path / "predicted")
    np.testing.assert_allclose(read_voxels(tmp_path / "predicted/p000_gm_z.nii.gz"), z_map, rtol=0.25, atol=0.05)
    new_controls = model.predict(new_table, where="site == 3 and subtype == 0")
    assert new_controls["prediction"].mean() == pytest.approx(1, abs=0.1)


def test_norms_are_not_extrapolated_far_beyond_control_ages(planted):
    result = planted.study.normative(controls="age > 60")
    excluded_ids = set(result.excluded)
    assert set(planted.table.query("age < 50")["participant_id"]) <= excluded_ids
    assert excluded_ids == set(planted.table["participant_id"]) - set(result.tables["centiles"]["participant_id"])
    assert result.statistics["control_sd"] == pytest.approx(1, abs=0.03)
    predictions = result.model.predict(planted.study)
    assert set(predictions.index[predictions["prediction"].isna()]) == excluded_ids
    assert set(predictions.index[predictions["outlier"] > 0]) == excluded_ids


def test_control_class_is_identified_by_its_name(grouped_study):
    result = grouped_study.normative("dx", positive="AD")
    assert result.statistics["controls"] == 24
    assert "The controls are those whose dx is CN." in result.summary
    with pytest.raises(MegamorphError, match="Select one of CN, HC, AD"):
        grouped_study.normative("pooled")


@pytest.mark.parametrize("options", [{"target": "dx"}, {"controls": "dx == CN"}], ids=str)
def test_participants_of_unknown_group_are_scored_but_are_not_patients(grouped_study, options):
    tables = grouped_study.normative(**options).tables
    expected = tables["regional_z"].iloc[24:54, 2:].mean()
    assert len(tables["centiles"]) == 60
    np.testing.assert_allclose(tables["regions"].set_index("region")["mean_z"][expected.index], expected, rtol=1e-4)


def test_saved_model_measures_head_size_as_the_study_does(study):
    result = study.normative(controls="age > 0", site="none", where="age > 0")
    assert result.model.content.design.confounds[-1].mean == pytest.approx(study.volumes()["icv"].mean())
    # In-sample deviations are smaller than leave-one-out ones. A wrong head size would make them all large.
    assert (result.model.predict(study)["prediction"].to_numpy() < result.tables["centiles"]["deviation"]).all()


def test_norms_of_a_table_use_its_head_size_and_score_small_sites(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"participant_id": [f"p{index:02}" for index in range(72)], "age": rng.uniform(20, 80, 72)})
    table["site"], table["is_control"] = np.repeat(list("abcd"), [30, 30, 10, 2]), (np.arange(72) < 63).astype(int)
    table["eTIV"], table["cortex_thickness"] = rng.normal(1500, 150, 72), rng.normal(2.5, 0.1, 72)
    table["hippocampus"] = table["eTIV"] * rng.normal(1, 0.02, 72) / 400
    table.to_csv(tmp_path / "table.csv", index=False)
    study = Study(tmp_path / "study.zarr", workers=1)
    study.add(tmp_path / "table.csv", name="fs", measures=["eTIV", "cortex_thickness", "hippocampus"])
    result = study.normative(controls="is_control == 1")
    assert set(result.excluded) == {"p70", "p71"}  # Two sites say too little about one without controls.
    assert any("borrow from the others" in sentence and "c (3)" in sentence for sentence in result.summary)
    assert abs(result.tables["regional_z"]["hippocampus"].corr(table["eTIV"])) < 0.15

    predictions = result.model.predict(tmp_path / "table.csv")
    assert predictions["prediction"].notna().tolist() == [True] * 60 + [False] * 12
    assert "calibrate" in predictions["note"].iloc[60]
    result.model.calibrate(study, controls="site == c").save(tmp_path / "model")
    assert load_model(tmp_path / "model").predict(study)["prediction"].iloc[:70].notna().all()
