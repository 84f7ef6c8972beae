"""`change`, on simulated heads."""

from dataclasses import replace

import numpy as np
import pytest

from megamorph import MegamorphError, Study
from megamorph.anatomy.registration.longitudinal import compute_annual_change
from megamorph.anatomy.registration.nonlinear import register_to_template
from megamorph.anatomy.segmentation.tissue_maps import segment_scan
from megamorph.geometry import Grid
from megamorph.pipeline.feature_sets import get_default_feature_names
from megamorph.simulate import simulate_cohort, simulate_head
from megamorph.simulate.cohort import REGIONS


@pytest.mark.slow
def test_change_is_antisymmetric_and_zero_for_a_rescan(finished_study):
    template = finished_study.context.read_snapshot().read_template()
    cohort = simulate_cohort(1, patients=1, visits=2, yearly_rate=0.1)
    rescan = simulate_head(cohort.anatomies[0], cohort.scanners[0], voxel_mm=3, seed=7)
    # The rescan's scanner has drifted by 3% in volume.
    scans = [cohort.head(0).scan, cohort.head(1).scan, rescan.scan.apply_affine(np.diag([1.005, 1.01, 1.015, 1]))]
    segmentations = [segment_scan(scan) for scan in scans]
    registrations = [register_to_template(segmentation, template) for segmentation in segmentations]

    def compute_rates(*indices):
        visits = ([items[index] for index in indices] for items in (scans, segmentations, registrations))
        return compute_annual_change(*visits, [0, 1], template).rates.values

    rates, region_mask = compute_rates(0, 1), REGIONS[0].contains(template.grid.compute_coordinates())
    brain_mask = template.maps.values[..., :2].sum(axis=-1) > 0.5
    np.testing.assert_allclose(compute_rates(1, 0), -rates, atol=1e-3)
    assert rates[region_mask & brain_mask, 3].mean() == pytest.approx(100 * np.log(0.9), rel=0.15)
    assert abs(compute_rates(0, 2)[brain_mask, 3].mean()) < 0.3


@pytest.mark.slow
def test_change_is_stored_as_features_and_depends_on_the_dates(finished_study, cli, tmp_path):
    cohort = simulate_cohort(6, sites=1, voxel_mm=4, visits=2, interval_years=2, yearly_rate=0.08)
    study, dates_path = Study(tmp_path / "study.zarr"), tmp_path / "dates.csv"
    undated_table = replace(cohort, table=cohort.table.drop(columns=["years", "date"])).write(tmp_path)
    study.ingest(undated_table, template=finished_study.store.directory)
    for run_stage in (study.segment, study.template, study.register):
        run_stage()
    assert "The visits have no dates" in cli("change", study).stderr

    dates = cohort.table[["participant_id", "session_id", "date"]]
    dates.assign(date=dates["date"].mask(dates.index == 1)).to_csv(dates_path, index=False)
    assert "have no date: sub-001_ses-2" in cli("change", study, "--table", dates_path).stderr
    dates.to_csv(dates_path, index=False)
    tables = study.change("diagnosis", tmp_path / "out", table=dates_path, features="regional_volumes").tables
    rates, volume_rates = tables["rates"], tables["regional_volumes_rates"]
    is_patient = (cohort.table["diagnosis"][::2] != "control").to_numpy()
    assert rates["ctx-lh-middletemporal"][is_patient].mean() < -1 < rates["ctx-rh-middletemporal"].min()
    volumes = study.volumes()["ctx-lh-middletemporal"].to_numpy()
    np.testing.assert_allclose(volume_rates["ctx-lh-middletemporal"], (volumes[1::2] - volumes[::2]) / 2, atol=0.1)
    assert rates["years"].tolist() == pytest.approx([2] * 6, abs=0.01)
    assert len(list((tmp_path / "out/people").iterdir())) == 6
    assert "change" not in get_default_feature_names(study.context.read_snapshot())
    effect = study.vbm("diagnosis", features="change", permutations=19).maps["change_effect"]
    assert effect.get_fdata()[REGIONS[0].contains(Grid(effect.shape, effect.affine).compute_coordinates())].mean() < -3

    later_dates = dates["date"].str.replace("2022", "2024").str.replace("2021-12", "2023-12")
    dates.assign(date=later_dates).to_csv(dates_path, index=False)
    with pytest.raises(MegamorphError, match=r"Run `Study\.change` again"):
        study.vbm("diagnosis", features="change", table=dates_path)
    study.ingest(dates_path)
    np.testing.assert_allclose(study.change().tables["rates"]["brain"], rates["brain"] / 2, rtol=0.01)

    groups = dates[["participant_id"]].drop_duplicates().assign(group=["CN", "CN", "CN", "AD", "AD", None])
    groups.to_csv(tmp_path / "groups.csv", index=False)
    result = study.change("group", table=tmp_path / "groups.csv", features="thickness")
    assert "lh_mean_controls" in result.vertex_maps
    assert result.excluded == {"sub-006_ses-1": "no group"}
    assert "Too few people to describe here (others: 2); rates.tsv has each." in result.summary
