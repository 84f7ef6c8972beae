"""After a change to a finished study, the stages redo only the work that depends on it."""

import shutil

import numpy as np
import pandas as pd
import pytest

from megamorph import MegamorphError, Study
from megamorph.anatomy.registration.template import TEMPLATE_ITERATION_COUNT
from megamorph.storage.results import read_results, save_result
from megamorph.workflows.cohort.selection import select_cohort


def test_new_scan_is_processed_alone(
    small_study, cohort_frame, write_tsv, run_stages, image_work_counts, read_kernels, assert_kernels_close, tmp_path
):
    original_kernels = read_kernels(small_study)
    run_stages(small_study, write_tsv(cohort_frame[:5]))
    assert image_work_counts == {"read_scan": 1, "segment": 1, "register": 1, "feature_vectors": 1}
    np.testing.assert_array_equal(read_kernels(small_study)[:, :4, :4], original_kernels)
    image_work_counts.clear()
    other_study = Study(tmp_path / "other")
    run_stages(other_study, write_tsv(cohort_frame[3:5]), template=small_study.store.location)
    assert not image_work_counts["contribute"]
    assert_kernels_close(other_study, small_study, cohort_frame["participant_id"][3:5].tolist())


def test_changed_phenotypes_cause_no_image_work(
    small_study, cohort_frame, write_tsv, run_stages, image_work_counts, cli
):
    run_stages(small_study, write_tsv(cohort_frame[:4].assign(age=[20, 30, 40, 50])))
    first_id, second_id = cohort_frame["participant_id"][:2]
    corrections = pd.DataFrame({"Subject": [second_id, first_id], "AGE": [31, None], "score": [2, None]})
    assert cli("ingest", write_tsv(corrections), small_study).exit_code == 0
    np.testing.assert_array_equal(small_study.phenotypes["age"], [np.nan, 31, 40, 50])
    np.testing.assert_array_equal(small_study.phenotypes["score"], [np.nan, 2, np.nan, np.nan])
    assert not image_work_counts


@pytest.mark.slow
def test_modified_file_is_reprocessed_and_touched_file_is_only_read(
    small_study, cohort_frame, run_stages, image_work_counts, read_kernels, tmp_path
):
    path = shutil.copy(cohort_frame["path"][4], tmp_path / "new.nii.gz")
    original_kernels = read_kernels(run_stages(small_study, path))
    image_work_counts.clear()
    path.touch()
    run_stages(small_study, path)
    assert image_work_counts == {"read_scan": 1}
    shutil.copy(cohort_frame["path"][5], path)
    new_kernels = read_kernels(run_stages(small_study, path))
    assert image_work_counts == {"read_scan": 2, "segment": 1, "register": 1, "feature_vectors": 1}
    np.testing.assert_array_equal(new_kernels[:, 1:, 1:], original_kernels[:, 1:, 1:])
    assert (new_kernels[:, 0, 0] != original_kernels[:, 0, 0]).all()


def test_known_id_with_other_file_is_reported(small_study, cohort_frame, write_tsv, cli):
    result = cli("ingest", write_tsv(cohort_frame[:1].assign(path=cohort_frame["path"][9])), small_study)
    assert f"replace: {cohort_frame['participant_id'][0]}" in result.stderr
    assert small_study.status()["template"] == "frozen"


@pytest.mark.slow
def test_changed_settings_redo_only_dependent_work(small_study, cohort_frame, write_tsv, run_stages, image_work_counts):
    run_stages(small_study, write_tsv(cohort_frame[:4]), widths=[10])
    assert image_work_counts == {"feature_vectors": 4}
    assert select_cohort(small_study.context, features=["jacobian"]).features == ["jacobian_10mm"]
    assert image_work_counts == {"feature_vectors": 8}
    image_work_counts.clear()
    run_stages(small_study, write_tsv(cohort_frame[:4]), voxel=7.5, rebuild=True)
    assert image_work_counts == {"contribute": 4 * TEMPLATE_ITERATION_COUNT, "register": 4, "feature_vectors": 4}
    assert small_study.context.read_snapshot().read_template().voxel_mm == 7.5


@pytest.mark.slow
def test_remove_deletes_all_data_of_participant(
    small_study, cohort_frame, write_tsv, run_stages, cli, get_scan_states, assert_kernels_close, tmp_path
):
    scan_ids, removed_row = cohort_frame["participant_id"][:4].tolist(), cohort_frame.iloc[3]
    removed_id, store, read_snapshot = scan_ids[3], small_study.store, small_study.context.read_snapshot
    save_result(read_snapshot(), "fit", "all", {"predictions": pd.DataFrame({"value": 1.0}, scan_ids)}, scan_ids)
    save_result(read_snapshot(), "fit", "others", {"mae": 1.0}, scan_ids[:3])
    store.write_object("report.html", removed_id.encode())

    result = cli("remove", small_study, removed_id)
    assert result.exit_code == 0
    assert "template is out of date" in result.stderr
    assert "new registrations, features and kernels of 3 scans, which took about" in result.stderr
    for path in (path for path in store.directory.rglob("*") if path.is_file()):
        assert "3" not in path.relative_to(store.directory).parts
        assert path.name != "c.3.0"
        assert removed_id.encode() not in path.read_bytes()
    assert removed_row["age"] not in store.read_attributes("phenotypes")["value"]["frame"]["columns"][1]["values"]
    stored_results = [(stored.content, stored.is_current) for stored in read_results(read_snapshot())]
    assert stored_results == [(None, False), ({"mae": 1.0}, False)]
    with pytest.raises(MegamorphError, match="waiting for template"):
        select_cohort(small_study.context)

    run_stages(small_study, write_tsv(cohort_frame[:4]))
    assert list(get_scan_states(small_study)) == scan_ids[:3]
    assert_kernels_close(small_study, run_stages(Study(tmp_path / "three"), write_tsv(cohort_frame[:3]), voxel=8))
    small_study.include(removed_id)
    small_study.ingest(write_tsv(cohort_frame[:4]))
    assert list(get_scan_states(small_study)) == scan_ids


def test_remove_with_unknown_id_changes_nothing(small_study, cohort_frame, cli, read_file_signatures):
    expected = read_file_signatures(small_study)
    result = cli("remove", small_study, cohort_frame["participant_id"][0], "nobody")
    assert result.exit_code == 2
    assert "nobody" in result.stderr
    assert read_file_signatures(small_study) == expected
