import re
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from megamorph.exceptions import MegamorphError
from megamorph.simulate import REGIONS, simulate_cohort


def test_write_stores_scans_table_and_true_volumes(tmp_path):
    cohort = simulate_cohort(2, voxel_mm=6, visits=2)
    table = pd.read_csv(cohort.write(tmp_path, workers=2), sep="\t")
    pd.testing.assert_frame_equal(table, cohort.table)
    head, image = cohort.head(3), nib.load(tmp_path / table.path[3])
    assert np.abs(image.get_fdata() - head.scan.values).max() <= 0.5
    assert np.allclose(image.affine, head.scan.grid.affine)
    truth = pd.read_csv(tmp_path / "truth.tsv", sep="\t", index_col=["participant_id", "session_id"])
    assert truth.loc["sub-002", "ses-2"].to_dict() == pytest.approx(head.volumes(), abs=0.01)


def test_seed_determines_cohort():
    cohort, same_seed, other_seed = (simulate_cohort(12, seed=seed) for seed in (1, 1, 2))
    assert (cohort.anatomies, cohort.scanners) == (same_seed.anatomies, same_seed.scanners)
    assert not {anatomy.seed for anatomy in cohort.anatomies} & {anatomy.seed for anatomy in other_seed.anatomies}


def test_groups_are_matched_by_default():
    table = simulate_cohort(120).table
    assert (pd.crosstab(table.site, table.diagnosis) == 20).all(axis=None)
    assert (pd.crosstab(table.sex, table.diagnosis) == 30).all(axis=None)
    assert np.ptp(table.groupby("diagnosis").age.mean()) < 1


def test_confounding_varies_patient_count_by_site():
    table = simulate_cohort(120, confounding=0.8).table
    assert pd.crosstab(table.site, table.diagnosis).patient.tolist() == [4, 20, 36]


def test_table_matches_planted_effects():
    cohort = simulate_cohort(40, subtypes=2, lesions=0.5, atrophy=0.2, visits=2, interval_years=2, yearly_rate=0.1)
    for row, anatomy in zip(cohort.table.itertuples(), cohort.anatomies, strict=True):
        regions = [REGIONS[row.subtype - 1]] if row.diagnosis == "patient" else []
        assert anatomy.thinning == pytest.approx(dict.fromkeys(regions, 0.2 * row.severity))
        assert anatomy.shrinkage == pytest.approx(dict.fromkeys(regions if row.years else [], 0.19))
        assert len(anatomy.lesions) == row.lesion
    assert cohort.table.subtype.value_counts().to_dict() == {0: 40, 1: 20, 2: 20}
    assert cohort.table.lesion.sum() == 20


def test_age_sex_and_site_affect_scans():
    cohort = simulate_cohort(12, voxel_mm=7, patients=0)
    volumes = pd.DataFrame(cohort.head(row).volumes() for row in range(12))
    assert (volumes.gm / volumes.icv).corr(cohort.table.age) < -0.9
    assert volumes.icv.corr(cohort.table.sex == "M") > 0.4
    assert len(set(cohort.scanners)) == 3
    assert len(set(simulate_cohort(12, site_effect=0).scanners)) == 1


@pytest.mark.parametrize(("parameter", "value"), [("people", 0), ("sites", 0), ("visits", 0), ("subtypes", 5)])
def test_invalid_count_is_rejected(parameter, value):
    with pytest.raises(MegamorphError, match=f"`{parameter}` must be .*, not {value}"):
        simulate_cohort(**{"people": 4, parameter: value})


def test_documentation_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/simulation.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, {})
    assert len(list(tmp_path.rglob("*.nii.gz"))) == 7
