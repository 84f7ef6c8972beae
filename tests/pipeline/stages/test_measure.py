"""The measure stage: its storage, its failures, and studies that predate it."""

import shutil

import numpy as np
import pandas as pd
import pytest

from megamorph import MegamorphError, Study
from megamorph.anatomy.morphometry.measure_specs import MEASURE_NAMES
from megamorph.anatomy.morphometry.vertex_values import load_vertex_layout
from megamorph.exceptions import ScanError
from megamorph.geometry.mesh import smooth_vertex_values
from megamorph.pipeline.stages import measure
from megamorph.workflows.cohort.selection import select_cohort


def read_measure(study, name):
    snapshot = study.context.read_snapshot()
    return snapshot.get_feature_rows(name, snapshot.list_scans_with_feature(name)).read()


def delete_measures(study):
    for prefix in ("measures", "records/measure"):
        study.store.delete_prefix(prefix)


def test_failure_costs_only_the_measures_of_that_scan(small_study, get_scan_states, monkeypatch):
    measure_stored_scan = measure._measure_stored_scan

    def measure_or_fail(scan, template):
        if scan.row_index == 1:
            raise ScanError("it has no cortex")
        return measure_stored_scan(scan, template)

    small_study.store.delete_object("records/measure/1")
    monkeypatch.setattr(measure, "_measure_stored_scan", measure_or_fail)
    small_study.register()
    state, message = get_scan_states(small_study)["sub-002"]
    assert (state, message.endswith("no regional measures: it has no cortex")) == ("done", True)
    assert not select_cohort(small_study.context, features=["momentum_8mm"]).excluded
    assert list(select_cohort(small_study.context, features=["regional_volumes"]).excluded) == ["sub-002"]
    volumes = small_study.volumes()
    assert volumes["gm"].notna().all()
    assert volumes["Left-Hippocampus"].isna().tolist() == [False, True, False, False]


def test_missing_measures_are_computed_only_for_selected_scans(small_study, finished_small_study, tmp_path):
    delete_measures(small_study)
    small_study.export("thickness", tmp_path, where="participant_id == 'sub-003'")
    assert list(small_study.store.list_objects("measures")) == ["2"]
    assert small_study.status()["unmeasured"] == 3
    for name in MEASURE_NAMES:
        np.testing.assert_array_equal(read_measure(small_study, name), read_measure(finished_small_study, name)[2:3])


def test_verify_detects_damage_and_remove_deletes(small_study):
    expected = read_measure(small_study, "regional_volumes")
    small_study.store.write_object("measures/0", small_study.store.read_object("measures/0")[:-4] + b"1234")
    assert small_study.verify() == [{"stage": "measure", "id": "sub-001", "what": "measures/0"}]
    small_study.register()
    np.testing.assert_array_equal(read_measure(small_study, "regional_volumes"), expected)
    small_study.remove("sub-002")
    for prefix in ("measures", "records/measure"):
        assert sorted(small_study.store.list_objects(prefix)) == ["0", "2", "3"]


def test_merged_study_has_the_measures(finished_small_study, tmp_path):
    source = Study(shutil.copytree(finished_small_study.store.location, tmp_path / "site"))
    source.store.delete_object("records/measure/3")
    merged_study = Study(tmp_path / "merged")
    merged_study.merge(source.store.location)
    for name in (*MEASURE_NAMES, "thickness_30mm"):
        np.testing.assert_array_equal(read_measure(merged_study, name), read_measure(finished_small_study, name)[:3])
    assert "merge it again" in select_cohort(merged_study.context, features=["thickness"]).excluded["sub-004"]


def test_other_widths_are_smoothed_from_the_stored_values(finished_small_study):
    layout = load_vertex_layout("structures")
    unsmoothed = layout.expand_values(read_measure(finished_small_study, "structure_shape_0mm"))
    for name, fwhm_mm in (("structure_shape", 4), ("structure_shape_7mm", 7)):
        expected = smooth_vertex_values(layout.mesh, unsmoothed, fwhm_mm)[:, layout.vertex_indices]
        np.testing.assert_allclose(read_measure(finished_small_study, name), expected, atol=1e-5)
    with pytest.raises(MegamorphError, match="no feature 'thickness_41mm'"):
        select_cohort(finished_small_study.context, features=["thickness_41mm"])


def test_added_set_hides_the_measure_of_its_name(small_study, write_tsv):
    expected = read_measure(small_study, "thickness")
    table = pd.DataFrame({"participant_id": small_study.phenotypes["participant_id"], "mean": [1.0, 2, 3, 4]})
    small_study.add(write_tsv(table), name="thickness", measures="mean")
    assert read_measure(small_study, "thickness").ravel().tolist() == [1, 2, 3, 4]
    np.testing.assert_array_equal(read_measure(small_study, "thickness_15mm"), expected)


def test_dataset_names_the_columns(finished_small_study):
    dataset = finished_small_study.dataset
    actual = dataset["features_regional_volumes"].sel(regional_volumes_index="Left-Hippocampus")
    np.testing.assert_array_equal(actual, finished_small_study.volumes()["Left-Hippocampus"])
    is_insula = dataset["thickness_region"] == "ctx-rh-insula"
    assert set(dataset["thickness_mesh"].values[is_insula]) == {"rh"}
