import shutil

import pandas as pd
import pytest

from megamorph import MegamorphError, Study
from megamorph.workflows.cohort.selection import select_cohort


@pytest.fixture(scope="module")
def other_study(finished_small_study, cohort_frame, write_tsv, run_stages, tmp_path_factory):
    """Two further scans, processed with the template of `finished_small_study`."""
    study = Study(tmp_path_factory.mktemp("site") / "other.zarr")
    return run_stages(study, write_tsv(cohort_frame[4:6]), template=finished_small_study.store.location)


@pytest.mark.slow
def test_merged_exports_match_single_study(
    small_study,
    other_study,
    cohort_frame,
    write_tsv,
    run_stages,
    cli,
    image_work_counts,
    assert_kernels_close,
    read_file_signatures,
    tmp_path,
):
    exports, merged_study = [tmp_path / "a", tmp_path / "b"], Study(tmp_path / "merged")
    for study, export in zip((other_study, small_study), exports, strict=True):
        assert cli("export", study, "features", export).exit_code == 0
    assert cli("merge", *exports, merged_study).exit_code == 0
    assert not image_work_counts
    expected_paths = read_file_signatures(merged_study).keys()
    merged_study.merge(*exports)
    assert read_file_signatures(merged_study).keys() == expected_paths
    assert merged_study.verify() == []
    run_stages(small_study, write_tsv(cohort_frame[:6]))
    assert_kernels_close(merged_study, small_study)
    pd.testing.assert_frame_equal(merged_study.phenotypes, small_study.phenotypes)
    pd.testing.assert_frame_equal(merged_study.volumes(), small_study.volumes())


def test_feature_export_contains_no_image_or_file_name(finished_small_study, tmp_path):
    finished_small_study.export("features", tmp_path)
    for group in ("images", "segmentations", "registrations"):
        assert not list(tmp_path.glob(f"{group}/[0-9]"))
    assert not any(b".nii" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    with pytest.raises(MegamorphError, match="other scans"):
        finished_small_study.export("features", tmp_path, where=f"age > {finished_small_study.phenotypes['age'].min()}")


def test_merge_into_study_with_scans_freezes_its_settings(small_study, other_study, get_scan_states):
    small_study.merge(other_study.store.location)
    assert [state for state, _ in get_scan_states(small_study).values()] == ["done"] * 6
    with pytest.raises(MegamorphError, match="cannot be rebuilt"):
        small_study.template(rebuild=True)
    with pytest.raises(MegamorphError, match="cannot change"):
        select_cohort(small_study.context, features=["jacobian_8mm"])


def test_merge_rejects_conflicting_ids(small_study, other_study, cohort_frame, write_tsv, run_stages, cli, tmp_path):
    conflicting_id = cohort_frame["participant_id"][4]
    run_stages(small_study, write_tsv(cohort_frame[6:7].assign(participant_id=conflicting_id)))
    merged_study = Study(tmp_path / "merged")
    joint_result = cli("merge", small_study, other_study, merged_study)
    assert not merged_study.store.directory.exists()
    merged_study.merge(other_study.store.location)
    for result in (joint_result, cli("merge", small_study, merged_study), cli("merge", other_study, small_study)):
        assert result.exit_code == 2
        assert f": {conflicting_id}. Give each" in result.stderr
    assert len(merged_study.phenotypes) == 2


def test_merge_rejects_other_template_or_settings(
    finished_small_study, other_study, cohort_frame, write_tsv, run_stages, cli, tmp_path
):
    study = Study(shutil.copytree(other_study.store.directory, tmp_path / "site"))
    study.template(rebuild=True)
    study.register()
    assert "different templates" in cli("merge", finished_small_study, study, tmp_path / "merged").stderr
    run_stages(
        study, write_tsv(cohort_frame[4:6]), template=finished_small_study.store.location, widths=[6], rebuild=True
    )
    assert "different smoothing widths" in cli("merge", finished_small_study, study, tmp_path / "merged").stderr
    result = cli("ingest", write_tsv(cohort_frame), study, "--template", other_study, "--voxel", 4)
    assert "has 8 mm voxels, which conflicts with `--voxel 4`" in result.stderr
