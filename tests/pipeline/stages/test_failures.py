"""Stages that meet storage errors, or a scan that fails."""

import errno
import os

import numpy as np
import pytest

from megamorph.anatomy.registration.template import TEMPLATE_ITERATION_COUNT
from megamorph.exceptions import ScanError
from megamorph.io.object_store import StorageError
from megamorph.parallel.executor import DaskExecutor
from megamorph.pipeline.stages import ingest, template_iteration
from megamorph.storage.store import StudyStore


def simulate_full_disk(monkeypatch, should_fail):
    """Make each write fail if `should_fail` returns true for its path."""
    write_object = StudyStore.write_object

    def write_or_fail(store, path, data):
        with store.translate_errors():
            if should_fail(path):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_object(store, path, data)

    monkeypatch.setattr(StudyStore, "write_object", write_or_fail)


def test_full_disk_loses_only_current_template_iteration(
    small_study, run_stages, image_work_counts, read_kernels, get_scan_states, monkeypatch
):
    expected = read_kernels(small_study)
    with monkeypatch.context() as patch:
        simulate_full_disk(patch, lambda path: path.startswith("template/velocities-3/2"))
        with pytest.raises(StorageError, match="No space left"):
            small_study.template(rebuild=True)
    assert small_study.status()["template"] == "frozen"
    assert {state for state, _ in get_scan_states(small_study).values()} == {"done"}
    DaskExecutor().map(abs, [0], "wait")  # The only worker thread has then finished its earlier task.
    image_work_counts.clear()
    run_stages(small_study)
    assert not image_work_counts
    small_study.template(rebuild=True)
    assert image_work_counts == {"contribute": 4 * (TEMPLATE_ITERATION_COUNT - 2)}
    np.testing.assert_array_equal(read_kernels(small_study), expected)


@pytest.mark.slow
def test_transient_storage_error_is_retried(small_study, cohort_frame, run_stages, get_scan_states, monkeypatch):
    failing_paths = {"images/4/zarr.json", "records/segment/4", "registrations/4/zarr.json"}

    def fail_once(path):
        should_fail = path in failing_paths
        failing_paths.discard(path)
        return should_fail

    simulate_full_disk(monkeypatch, fail_once)
    run_stages(small_study, cohort_frame["path"][4])
    assert not failing_paths
    assert {state for state, _ in get_scan_states(small_study).values()} == {"done"}


def test_template_excludes_scan_that_fails_in_iteration(small_study, monkeypatch, caplog):
    snapshot = small_study.context.read_snapshot()
    failing_id = next(iter(snapshot.scan_statuses))
    failing_affine = snapshot.get_scan_handle(failing_id).read_segmentation().affine
    compute_contribution = template_iteration.compute_template_contribution

    def compute_or_fail(segmentation, *arguments):
        if np.array_equal(segmentation.affine, failing_affine):
            raise FloatingPointError("overflow")
        return compute_contribution(segmentation, *arguments)

    monkeypatch.setattr(template_iteration, "compute_template_contribution", compute_or_fail)
    small_study.template(rebuild=True)
    assert len(small_study.context.read_snapshot().template_record.details["sample"]) == 3
    assert f"{failing_id} is excluded from the template: FloatingPointError" in caplog.text


def test_ingest_distinguishes_inaccessible_files_from_missing_ones(
    small_study, cohort_frame, write_tsv, get_scan_states, monkeypatch, caplog
):
    (denied_id, denied_path), (missing_id, missing_path) = cohort_frame[["participant_id", "path"]][:2].to_numpy()
    get_image_signature = ingest.get_image_signature

    def get_signature_or_fail(path):
        if path == denied_path:
            raise ScanError("permission denied")
        return None if path == missing_path else get_image_signature(path)

    monkeypatch.setattr(ingest, "get_image_signature", get_signature_or_fail)
    small_study.ingest(write_tsv(cohort_frame[:4]))
    assert f"files are missing: {missing_id}\n" in caplog.text
    assert f"cannot be accessed: {denied_id}. The first error was: permission denied" in caplog.text
    assert {state for state, _ in get_scan_states(small_study).values()} == {"done"}
