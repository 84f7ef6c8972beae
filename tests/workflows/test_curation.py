import json

import nibabel as nib
import numpy as np
import pytest

from megamorph import Study
from megamorph.simulate import Anatomy, Scanner, simulate_head
from megamorph.workflows.cohort.selection import select_cohort


def get_template_sample(study):
    return study.context.read_snapshot().template_record.details["sample"]


def test_status_lists_scans_and_stage_times(finished_study, cli):
    result = cli("status", finished_study, "--json")
    status = json.loads(result.stdout)
    assert result.exit_code == 0
    assert [scan["state"] for scan in status["scans"]] == ["done"] * 24
    assert list(status["cpu_seconds"]) == ["ingest", "segment", "template", "register", "measure", "kernel"]
    assert all(seconds > 0 for seconds in status["cpu_seconds"].values())


@pytest.mark.slow
def test_flagged_scan_is_excluded_until_included(cohort_frame, run_stages, get_scan_states, cli, tmp_path):
    image = nib.load(cohort_frame["path"][0])
    nib.save(image.slicer[:, :, : 2 * image.shape[2] // 3], tmp_path / "cropped.nii")
    study = run_stages(Study(tmp_path / "study"), [tmp_path / "cropped.nii", *cohort_frame["path"][1:3]], voxel=8)
    state, reason = get_scan_states(study)["cropped"]
    assert state == "flagged"
    assert "missing" in reason
    assert select_cohort(study.context).excluded == {"cropped": reason}
    assert len(get_template_sample(study)) == 2

    assert cli("include", study, "cropped").exit_code == 0
    assert get_scan_states(study)["cropped"][1].startswith("included by the user, despite")
    assert len(select_cohort(study.context)) == 3
    study.template(rebuild=True)
    assert len(get_template_sample(study)) == 3

    cli("include", study, "cropped", "--undo")
    assert get_scan_states(study)["cropped"][0] == "flagged"
    assert study.status()["template"] == "frozen"


def test_undoing_exclusion_recomputes_nothing(
    small_study, cohort_frame, run_stages, get_scan_states, cli, image_work_counts
):
    scan_id = cohort_frame["participant_id"][0]
    cli("exclude", small_study, scan_id)
    assert get_scan_states(small_study)[scan_id] == ("flagged", "excluded by the user")
    cli("exclude", small_study, scan_id, "--undo")
    run_stages(small_study)
    assert len(select_cohort(small_study.context)) == 4
    assert not image_work_counts


def test_anatomical_outlier_is_reported_and_kept(study, run_stages, tmp_path):
    nib.save(simulate_head(Anatomy(5, ventricles=6), Scanner(), voxel_mm=4).to_nifti(), tmp_path / "outlier.nii")
    quality = run_stages(study, tmp_path / "outlier.nii").quality()
    metrics = ["noise", "contrast", "coverage", "fit", "residual", "jacobian_min", "jacobian_max", "distance_z"]
    assert np.isfinite(quality[metrics]).all(axis=None)
    assert quality["distance_z"].idxmax() == "outlier"
    assert quality.loc["outlier", "state"] == "done"
    assert "far from the cohort" in quality.loc["outlier", "message"]
    assert "outlier" in select_cohort(study.context).scan_ids
