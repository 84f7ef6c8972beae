import cloudpickle
import numpy as np
import pytest
from distributed import SchedulerPlugin

from megamorph import MegamorphError, Study
from megamorph.parallel.executor import DaskExecutor
from megamorph.pipeline.stages.template_sample import select_template_sample


def test_rerun_changes_no_file(
    small_study, cohort_frame, write_tsv, run_stages, read_file_signatures, image_work_counts
):
    run_stages(small_study, write_tsv(cohort_frame[:4]))  # Copying the study made its record indexes stale.
    signatures = read_file_signatures(small_study)
    run_stages(small_study, write_tsv(cohort_frame[:4]))
    assert read_file_signatures(small_study) == signatures
    assert not image_work_counts


@pytest.mark.slow
def test_kernels_are_independent_of_row_order_and_workers(
    finished_small_study, cohort_frame, write_tsv, run_stages, read_kernels, tmp_path
):
    study = run_stages(Study(tmp_path / "study", workers=4), write_tsv(cohort_frame.iloc[[2, 0, 3, 1]]), voxel=8)
    np.testing.assert_array_equal(read_kernels(study), read_kernels(finished_small_study))


@pytest.mark.slow
def test_kernels_are_independent_of_sharding(
    finished_small_study, cohort_frame, write_tsv, cli, read_kernels, get_scan_states, tmp_path, monkeypatch
):
    # SubprocessExecutor has its own test, and ten subprocesses would only add their start-up time to this one.
    monkeypatch.setattr("megamorph.workflows.preprocess.SubprocessExecutor", DaskExecutor)
    study, table = Study(tmp_path / "study"), write_tsv(cohort_frame[:4])
    for shard in ("2/3", "0/3", "1/3"):
        assert cli("ingest", table, study, "--voxel", 8, "--shard", shard).exit_code == 0
    assert cli("segment", study, "--shard", "1/2").exit_code == 0
    messages = [message for _, message in get_scan_states(study).values()]
    assert messages == ["waiting for segment", "waiting for template"] * 2
    assert "not segmented yet" in cli("template", study).stderr
    for command, *options in (["segment", "--shard", "2/2"], ["template"], ["register", "--shard", "0/2"]):
        assert cli(command, study, *options).exit_code == 0
    study.register(shard="1/2")
    study.kernel()
    np.testing.assert_array_equal(read_kernels(study), read_kernels(finished_small_study))


def test_error_names_missing_stage(cli, cohort_frame, write_tsv, tmp_path):
    study = Study(tmp_path / "study")
    study.ingest(write_tsv(cohort_frame[:1]))
    for stage, missing_stage in (("register", "template"), ("kernel", "register")):
        with pytest.raises(MegamorphError, match=f"`Study.{missing_stage}`"):
            getattr(study, stage)()
        assert f"`megamorph {missing_stage}`" in cli(stage, study).stderr


def test_template_sample_is_balanced_over_sites(finished_study):
    statuses = list(finished_study.context.read_snapshot().scan_statuses.values())
    sites = {status.entry.scan_id: "small" if index < 4 else "large" for index, status in enumerate(statuses)}
    sample = select_template_sample(statuses, sites, 10)
    assert sorted(sites[scan_id] for scan_id in sample) == ["large"] * 6 + ["small"] * 4
    assert select_template_sample(statuses[::-1], sites, 10) == sample


def test_tasks_are_small_and_released(small_study, cohort_frame, run_stages, client, wait_until):
    scheduler, task_sizes = client.cluster.scheduler, {}

    class TaskSizeRecorder(SchedulerPlugin):
        def transition(self, key, start, finish, *_, **__):
            if finish == "processing":
                task_sizes[key] = len(cloudpickle.dumps(scheduler.tasks[key].run_spec))

    scheduler.add_plugin(TaskSizeRecorder(), name="task-sizes")
    try:
        small_study.template(rebuild=True)
        run_stages(small_study, cohort_frame["path"][4])
    finally:
        scheduler.remove_plugin("task-sizes")
    assert len(task_sizes) > 40
    assert max(task_sizes.values()) < 10_000  # Too small to hold voxels.
    # An adaptive cluster can retire all workers only if no task remains.
    wait_until(lambda: not any(key in scheduler.tasks for key in task_sizes), 10)
