"""`harmonise`, against neuroCombat."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from neuroCombat import neuroCombat

from megamorph import Study


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # From neuroCombat.
def test_harmonized_features_match_neurocombat(cli, feature_table, tmp_path):
    table, study = pd.read_csv(feature_table), Study(tmp_path / "study.zarr")
    study.add(feature_table, name="gm", maps="map")
    study.add(feature_table, name="fs", measures="m[0-9]")
    assert cli("harmonise", study, "--out", tmp_path, "--protect", "diagnosis").exit_code == 0

    def run_neurocombat(values):
        covariates = table[["site", "age", "sex", "diagnosis"]]
        return neuroCombat(
            values.T, covariates, "site", categorical_cols=["sex", "diagnosis"], continuous_cols=["age"]
        )["data"].T

    maps = np.array([nib.load(feature_table.parent / name).get_fdata().ravel() for name in table["map"]])
    actual_map = nib.load(tmp_path / "person004_gm.nii.gz").get_fdata().ravel()
    np.testing.assert_allclose(actual_map, run_neurocombat(maps)[4], atol=1e-5)
    actual_measures = pd.read_csv(tmp_path / "fs.tsv", sep="\t").iloc[:, 2:]
    expected_measures = run_neurocombat(table.filter(regex=r"^m\d$").to_numpy())
    np.testing.assert_allclose(actual_measures, expected_measures, rtol=1e-4, atol=1e-6)


def test_harmonize_protects_age_and_keeps_features_non_negative(tmp_path):
    rng = np.random.default_rng(0)
    site = np.arange(60) % 2
    table = pd.DataFrame(
        {"participant_id": [f"p{index:02}" for index in range(60)], "site": np.array(["a", "b"])[site]}
    )
    table["age"] = 30 + 30 * site + rng.normal(0, 5, 60)
    table["m_cortex"] = 3 - 0.01 * table["age"] + rng.normal(0, 0.01, 60)
    table["m_lesions"] = rng.lognormal(2 * site, 1.2) * (np.arange(60) > 1)
    table["m_asymmetry"] = rng.normal(site)
    table["map"] = table["participant_id"] + ".nii"
    for file_name, scale in zip(table["map"], 1 + 9 * site, strict=True):
        nib.save(nib.Nifti1Image(rng.gamma(0.5, scale, (3, 3, 3)).astype("f4"), np.eye(4)), tmp_path / file_name)
    table.to_csv(tmp_path / "table.csv", index=False)
    study = Study(tmp_path / "study.zarr", workers=1)
    study.add(tmp_path / "table.csv", name="fs", measures="m_*")
    study.add(tmp_path / "table.csv", name="gm", maps="map")

    paths = study.harmonise(tmp_path / "default")
    assert min(nib.load(path).get_fdata().min() for path in paths if path.endswith(".nii.gz")) == 0
    actual = pd.read_csv(tmp_path / "default/fs.tsv", sep="\t")
    assert np.polyfit(table["age"], actual["m_cortex"], 1)[0] == pytest.approx(-0.01, rel=0.1)
    assert (np.sign(actual["m_lesions"]) == np.sign(table["m_lesions"])).all()
    assert actual["m_asymmetry"].min() < 0

    study.harmonise(tmp_path / "unprotected", features=["fs"], default_confounds=False)
    actual = pd.read_csv(tmp_path / "unprotected/fs.tsv", sep="\t")
    assert np.polyfit(table["age"], actual["m_cortex"], 1)[0] > -0.005
    assert np.divide(*actual["m_lesions"].groupby(site).median()) == pytest.approx(1, abs=0.5)
