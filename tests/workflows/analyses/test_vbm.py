"""`vbm`, on planted maps and on simulated heads."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from megamorph import MegamorphError, Study
from megamorph.geometry import Grid
from megamorph.learn.preprocessing.design_matrix import make_spline_terms
from megamorph.simulate.cohort import REGIONS
from megamorph.simulate.phantom import make_ventricle_mask


def test_vbm_writes_maps_and_named_peaks_and_is_reported(planted, cli, tmp_path, read_voxels, read_tsv):
    options = ["--confound", "age", "--atlas", planted.atlas_path, "--permutations", 99, "--json"]
    result = cli("vbm", planted.study, "--target", "diagnosis", "--out", tmp_path, *options)
    assert json.loads(result.stdout)["contrast"] == "diagnosis[AD] - diagnosis[control]"
    table = planted.table
    splines = make_spline_terms(stats.zscore(table["age"]), 4 + (len(table) >= 106))
    design = np.c_[np.eye(3)[table["site"] - 1], table["age"], splines, table["sex"] == "M", table["subtype"] > 0]
    expected_effect = np.linalg.lstsq(design, planted.values)[0][-1]
    np.testing.assert_allclose(read_voxels(tmp_path / "gm_effect.nii.gz"), expected_effect, atol=1e-3)
    assert planted.compute_dice(read_voxels(tmp_path / "gm_t_fwe.nii.gz") < 0, "left", "right") > 0.8
    is_significant = read_voxels(tmp_path / "gm_p_tfce.nii.gz") <= 0.0501
    assert np.array_equal(read_voxels(tmp_path / "gm_t_tfce.nii.gz") != 0, is_significant)

    peaks = read_tsv(tmp_path / "peaks.tsv").groupby("cluster").first()[:2].sort_values("x")
    assert peaks["atlas"].tolist() == ["Left side", "Right side"]
    centers = np.array([planted.centers_mm["left"], planted.centers_mm["right"]])
    assert (np.linalg.norm(peaks[["x", "y", "z"]] - centers, axis=1) < 11).all()
    assert cli("report", planted.study).exit_code == 0
    html = (planted.study.store.directory / "report.html").read_text()
    assert "Morphometry of diagnosis, AD less control in gm" in html


def test_equivalent_formulas_contrasts_and_groups_agree(planted):
    def compute_t_map(target=None, **options):
        return planted.study.vbm(target, permutations=19, tfce=False, **options).maps["gm_t"].get_fdata()

    result = planted.study.vbm(
        formula="C(subtype) + age^2", contrast="subtype", default_confounds=False, permutations=19, tfce=False
    )
    assert result.statistics["degrees_of_freedom"] == (2, len(planted.table) - 7)
    expected = compute_t_map("diagnosis")
    np.testing.assert_allclose(compute_t_map("diagnosis", positive="control"), -expected, atol=1e-3)
    np.testing.assert_allclose(compute_t_map("subtype", controls="subtype == 0"), expected, atol=1e-3)
    np.testing.assert_allclose(
        compute_t_map("subtype", controls="subtype == 0", positive="1"),
        compute_t_map(formula="C(subtype)", contrast="subtype[1] - subtype[0]"),
        atol=1e-3,
    )


def test_vbm_uses_each_participants_earliest_scan(planted, tmp_path, read_voxels):
    rows = planted.table[:60]
    table = rows[["participant_id"]].assign(
        participant_id=np.repeat(rows["participant_id"][:30], 2).array,
        session_id=["10", "9"] * 30,
        map=f"{planted.directory}/" + rows["map"],
        score=rows["age"],
        visit=[2, 1] * 30,
    )
    table.to_csv(tmp_path / "table.csv", index=False)
    study = Study(tmp_path / "study.zarr")
    study.add(tmp_path / "table.csv", name="gm", maps="map")
    result = study.vbm("score", permutations=19)
    expected = stats.pearsonr(table["score"].to_numpy()[1::2, None], planted.values[1:60:2]).statistic
    np.testing.assert_allclose(read_voxels(result.maps["gm_r"]), expected, atol=1e-4)
    assert len(result.excluded) == 30
    with pytest.raises(MegamorphError, match=r"Study\.change"):
        study.vbm("visit")


@pytest.fixture(scope="module")
def mixed_study(client, tmp_path_factory):
    """Return volumes that follow head size, and a thickness that falls with age only in the old."""
    directory, rng = tmp_path_factory.mktemp("mixed"), np.random.default_rng(0)
    age, is_male = rng.uniform(20, 90, 90), rng.random(90) < 0.5
    head_size = rng.normal(1400 + 200 * is_male, 80)
    table = pd.DataFrame(
        {
            "participant_id": [f"p{index:02}" for index in range(90)],
            "age": age,
            "sex": np.where(is_male, "M", "F"),
            "eTIV": head_size,
            "label": np.where(rng.random(90) < np.clip((age - 65) / 20, 0.02, 0.98), "patient", "control"),
            "m_volume": head_size * rng.normal(3, 0.1, 90),
            "m_thickness": rng.normal(3 - np.maximum(age - 55, 0) ** 2 / 2000, 0.05),
        }
    )
    table.to_csv(directory / "table.csv", index=False)
    study = Study(directory / "study.zarr")
    study.add(directory / "table.csv", name="m", measures="m_*")
    return study


def test_labels_that_follow_a_curved_age_effect_are_no_finding(mixed_study):
    assert mixed_study.vbm("label", permutations=99).statistics["significant"]["fwe"] == 0
    linear = mixed_study.vbm("label", formula="age", default_confounds=False, permutations=99)
    assert linear.statistics["significant"]["fwe"] == 1


def test_added_volumes_are_adjusted_for_head_size_and_thickness_is_not(mixed_study):
    adjusted, unadjusted = (
        mixed_study.vbm("sex", icv=icv, permutations=99).tables["measures"].set_index("measure")
        for icv in (True, False)
    )
    assert unadjusted.loc["m_volume", "p_fwe"] <= 0.05 < adjusted.loc["m_volume", "p_fwe"]
    assert adjusted.loc["m_thickness", "effect"] == pytest.approx(unadjusted.loc["m_thickness", "effect"], rel=1e-4)


def test_contrast_of_age_is_not_absorbed_by_its_spline(mixed_study):
    by_target, by_contrast = (
        mixed_study.vbm(permutations=19, **options).tables["measures"]
        for options in ({"target": "age"}, {"formula": "age", "contrast": "age"})
    )
    pd.testing.assert_frame_equal(by_target, by_contrast)


def test_vbm_finds_atrophy_in_mni_space_and_ventricle_growth(study, tmp_path):
    peaks = study.vbm("diagnosis", tmp_path, confounds=["age"], tissues=["gm"], permutations=99).tables["peaks"]
    assert peaks["t"].iloc[0] < 0
    assert REGIONS[0].compute_signed_distance(peaks[["x", "y", "z"]].to_numpy(np.float32)[0]) < 4
    assert nib.load(tmp_path / "gm_t.nii.gz").get_fdata().min() == pytest.approx(peaks["t"].min())
    age_effect = study.vbm("age", permutations=19, tfce=False).maps["csf_t"]
    assert age_effect.get_fdata()[make_ventricle_mask(Grid(age_effect.shape, age_effect.affine))].mean() > 3


def test_velocity_is_tested_as_a_vector(study):
    result = study.vbm("age", features="velocity", permutations=19, tfce=False)
    assert result.statistics["degrees_of_freedom"] == (3, 24 - 5 - 2)
    assert result.maps["velocity_F"].ndim == 3


def test_volumes_are_tested_by_name(study):
    table = study.vbm("age", features="volumes", site="none", permutations=19).tables["measures"].set_index("measure")
    expected = np.log(study.volumes()["gm"]).corr(study.phenotypes["age"])
    assert table.loc["log gm", "r"] == pytest.approx(expected, abs=1e-3)


def test_each_tissue_is_tested_only_where_it_dominates(study):
    def compute_masks(**options):
        maps = study.vbm("age", permutations=19, tfce=False, **options).maps
        return {name: maps[f"{name}_t"].get_fdata() != 0 for name in ("gm", "wm", "csf") if f"{name}_t" in maps}

    masks = compute_masks()
    assert sum(masks.values()).max() == 1
    assert all(mask.any() for mask in masks.values())
    np.testing.assert_array_equal(compute_masks(tissues=["gm"])["gm"], masks["gm"])
