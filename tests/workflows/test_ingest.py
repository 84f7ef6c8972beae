import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from megamorph import Study
from megamorph.geometry import Volume
from megamorph.io.images.write import to_nifti_image
from megamorph.pipeline.feature_sets import get_default_feature_names
from megamorph.simulate import Anatomy, Scanner, simulate_head
from megamorph.workflows.cohort.selection import select_cohort


def test_invalid_and_duplicate_scans_are_excluded(small_study, cohort_frame, cli, get_scan_states, tmp_path):
    valid_path = Path(cohort_frame["path"][0])
    (tmp_path / "cut.nii.gz").write_bytes(valid_path.read_bytes()[:9000])
    nib.save(nib.Nifti1Image(np.zeros((40, 40, 40), np.int16), np.diag([4, 4, 4, 1])), tmp_path / "blank.nii")
    nib.save(nib.load(valid_path), tmp_path / "copy.mgz")
    paths = [tmp_path / name for name in ("cut.nii.gz", "blank.nii", "copy.mgz", "absent.nii")]
    result = cli("ingest", *paths, cohort_frame["path"][4], small_study, "--json")
    assert result.exit_code == 1
    assert len(json.loads(result.stdout)["scans"]) == 9
    assert [cli(stage, small_study).exit_code for stage in ("segment", "register", "kernel")] == [1, 1, 1]
    states = get_scan_states(small_study)
    expected_errors = {"cut": "truncated", "blank": "empty", "absent": "missing"}
    for scan_id, error in expected_errors.items():
        assert states[scan_id][0] == "failed"
        assert error in states[scan_id][1]
    assert states["copy"] == ("flagged", f"a duplicate: the same image as {cohort_frame['participant_id'][0]}")
    small_study.include("copy")
    cohort = select_cohort(small_study.context)
    assert cohort.excluded.keys() == {*expected_errors, "copy"}
    assert len(cohort) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target height", "no column 'height'"),
        ("--site scanner", "no column 'scanner'"),
        ("--target age --confound weight", "no column 'weight'"),
        ("--voxel 0", "voxel size must be"),
        ("--voxel nan", "voxel size must be"),
        ("--width 400", "smoothing widths must be"),
        ("--orientation XYZ", "three letters"),
        ("--template nowhere", "`--template` must be a study or a model"),
        ("--workers 100000", "at most"),
        ("--workers 1 --scheduler tcp://127.0.0.1:1", "not both"),
    ],
)
def test_invalid_options_create_no_study(cohort_table, cli, tmp_path, options, message):
    result = cli("run", cohort_table, tmp_path / "study", *options.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not (tmp_path / "study").exists()


def test_duplicate_id_is_rejected(cohort_frame, write_tsv, cli, tmp_path):
    result = cli("ingest", write_tsv(cohort_frame[:2].assign(participant_id="twin")), tmp_path / "study")
    assert result.exit_code == 2
    assert "twin" in result.stderr


def test_nonempty_directory_is_not_overwritten(cohort_table, cli, tmp_path):
    (tmp_path / "thesis.tex").write_text("content")
    assert "neither empty nor a study" in cli("ingest", cohort_table, tmp_path).stderr
    assert "no study at" in cli("segment", tmp_path).stderr
    assert cli("ingest", cohort_table, tmp_path / "thesis.tex").exit_code == 2
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("thesis.tex", "content")]


@pytest.mark.slow
def test_template_is_taken_from_saved_model(study, cohort_frame, cli, tmp_path):
    study.fit("age", features=["volumes"], save=tmp_path / "age.model")
    new_study = Study(tmp_path / "new")
    assert cli("run", cohort_frame["path"][0], new_study, "--template", tmp_path / "age.model").exit_code == 0
    variable = f"features_{get_default_feature_names(study.context.read_snapshot())[0]}"
    np.testing.assert_array_equal(new_study.dataset[variable][0], study.dataset[variable][0])


def test_lesion_column_is_a_mask_or_a_phenotype(client, write_tsv, tmp_path):
    head = simulate_head(Anatomy(1), Scanner(), voxel_mm=4)
    nib.save(head.to_nifti(), tmp_path / "t1.nii")
    lesion = Volume((np.linalg.norm(head.scan.grid.compute_coordinates(), axis=-1) < 20).astype("u1"), head.scan.grid)
    masks = {
        "valid": lesion,
        "displaced": Volume(lesion.values, lesion.grid.select_box((40, 0, 0), np.add(lesion.grid.shape, (40, 0, 0)))),
        "brain": head.tissue("mask"),
    }
    for name, mask in masks.items():
        nib.save(to_nifti_image(mask), tmp_path / f"{name}.nii")
    rows = pd.DataFrame({"participant_id": list(masks), "path": tmp_path / "t1.nii"})
    study = Study(tmp_path / "study")
    study.ingest(write_tsv(rows.assign(lesion=[tmp_path / f"{name}.nii" for name in masks])))
    study.segment()
    stored = study.context.read_snapshot().get_scan_handle("valid").read_segmentation().user_lesions
    assert stored.values.sum() / 255 * stored.grid.voxel_mm3 == pytest.approx(lesion.values.sum() * 64, rel=0.02)
    assert "are inside the skull" in study.quality().loc["displaced", "message"]
    assert "of the intracranial volume" in study.quality().loc["brain", "message"]
    assert "lesion" not in study.phenotypes

    for index, values in enumerate(([0, 1, 1], ["left", "right", "both"])):
        study = Study(tmp_path / f"phenotypes{index}")
        study.ingest(write_tsv(rows.assign(lesion=values)))
        assert study.phenotypes.loc[list(masks), "lesion"].tolist() == values


def test_user_masks_and_tissue_maps_are_used(client, write_tsv, tmp_path):
    head = simulate_head(Anatomy(1), Scanner(), voxel_mm=3)
    nib.save(head.to_nifti(), tmp_path / "t1.nii")
    maps = {name: head.tissue(name) for name in ("gm", "wm", "csf", "mask")}
    # Both changes distinguish the user's maps from those that segmentation would give.
    maps["mask"].values[:, :, : maps["mask"].grid.shape[2] // 2] = 0
    maps["gm"] = Volume(0.8 * maps["gm"].values, maps["gm"].grid)
    paths = {name: tmp_path / f"{name}.nii" for name in maps}
    for name, volume in maps.items():
        nib.save(to_nifti_image(volume), paths[name])
    rows = [
        {"participant_id": "masked", "mask": paths.pop("mask")},
        {"participant_id": "mapped", **paths},
        {"participant_id": "broken", "mask": tmp_path / "absent.nii"},
    ]
    study = Study(tmp_path / "study")
    study.ingest(write_tsv(pd.DataFrame(rows).assign(path=tmp_path / "t1.nii")))
    study.segment()
    volumes, true_volumes = study.volumes(), head.volumes()
    assert volumes.loc["masked", "icv"] == pytest.approx(maps["mask"].values.sum() * 27 / 1000, rel=0.02)
    expected = [0.8 * true_volumes["gm"], true_volumes["wm"]]
    assert volumes.loc["mapped", ["gm", "wm"]].tolist() == pytest.approx(expected, rel=0.02)
    assert study.quality().loc["broken", "message"].startswith("its mask: ")
    assert list(study.phenotypes) == ["participant_id", "session_id"]


def test_unusable_real_scans_are_flagged(real_data, cli, get_scan_states, tmp_path):
    unusable_paths, study = sorted((real_data / "not-usable").glob("*.nii.gz")), Study(tmp_path / "study")
    assert cli("run", *unusable_paths, real_data / "heads/pumi_2mm.nii.gz", study, "--voxel", 4).exit_code in (0, 1)
    states = get_scan_states(study)
    assert states.pop("pumi_2mm")[0] == "done"
    assert len(states) == 3
    assert all(state in ("flagged", "failed") and message for state, message in states.values())
    assert len(study.context.read_snapshot().template_record.details["sample"]) == 1
