"""A frozen template is replaced only on request, and only by a complete one."""

import shutil

import pytest

from megamorph import MegamorphError, Study
from megamorph.pipeline.stages import template as template_stage
from megamorph.storage.results import read_results, save_result
from megamorph.workflows.cohort.selection import select_cohort


def get_template_digest(study):
    return study.context.read_snapshot().template_digest


def damage_template(study):
    next(study.store.directory.glob("template/round-*/maps/c.*")).unlink()
    assert [item["stage"] for item in study.verify()] == ["template"]


@pytest.mark.parametrize("command", ["run", "ingest", "template"])
def test_replacing_template_needs_rebuild(
    small_study, finished_study, cohort_frame, write_tsv, cli, read_file_signatures, command
):
    expected = read_file_signatures(small_study)
    inputs = [] if command == "template" else [write_tsv(cohort_frame[:5])]
    for option in [("--template", finished_study), *([("--voxel", 6)] if inputs else [])]:
        result = cli(command, *inputs, small_study, *option)
        assert result.exit_code == 2
        assert "needs `--rebuild`" in result.stderr
        assert "kernels of 4 scans" in result.stderr
        assert read_file_signatures(small_study) == expected


def test_template_stays_in_use_until_replacement_is_complete(small_study, cohort_frame, write_tsv, monkeypatch):
    digest, run_iteration = get_template_digest(small_study), template_stage.run_template_iteration
    small_study.ingest(write_tsv(cohort_frame[:4]), voxel=7.5, rebuild=True)

    def interrupt_iteration(state, *arguments):
        if state.iteration == template_stage.TEMPLATE_ITERATION_COUNT - 1:
            raise KeyboardInterrupt
        return run_iteration(state, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(template_stage, "run_template_iteration", interrupt_iteration)
        with pytest.raises(KeyboardInterrupt):
            small_study.template()
    assert get_template_digest(small_study) == digest
    assert small_study.verify() == []
    assert len(select_cohort(small_study.context)) == 4
    assert small_study.dataset.attrs["voxel_mm"] == 8

    cancelled = Study(shutil.copytree(small_study.store.directory, small_study.store.directory.with_name("cancelled")))
    cancelled.ingest(write_tsv(cohort_frame[:4]), voxel=8)
    cancelled.template()
    assert get_template_digest(cancelled) == digest

    small_study.template()
    snapshot = small_study.context.read_snapshot()
    assert snapshot.read_template().voxel_mm == snapshot.settings.voxel_mm == 7.5
    assert len([path for path in small_study.store.directory.glob("template/*") if path.is_dir()]) == 1


def test_excluding_sample_scan_keeps_registrations_and_results(
    small_study, cohort_frame, run_stages, image_work_counts, cli
):
    excluded_id, *other_ids = cohort_frame["participant_id"][:4]
    save_result(small_study.context.read_snapshot(), "fit", "others", {"mae": 1.0}, other_ids)
    assert f"its sample includes {excluded_id}" in cli("exclude", small_study, excluded_id).stderr
    run_stages(small_study)
    assert not image_work_counts
    assert select_cohort(small_study.context).scan_ids == other_ids
    assert [result.is_current for result in read_results(small_study.context.read_snapshot())] == [True]


def test_damaged_template_keeps_features_in_use_and_is_reproduced(small_study, cohort_frame):
    digest = get_template_digest(small_study)
    small_study.exclude(cohort_frame["participant_id"][0])
    damage_template(small_study)
    assert len(select_cohort(small_study.context)) == 3
    small_study.template()
    assert (get_template_digest(small_study), small_study.verify()) == (digest, [])


def test_irreproducible_template_is_restored_from_copy(small_study, finished_small_study, cohort_frame, write_tsv):
    digest = get_template_digest(small_study)
    small_study.ingest(write_tsv(cohort_frame[:1].assign(path=cohort_frame["path"][9])))
    small_study.segment()
    damage_template(small_study)
    with pytest.raises(MegamorphError, match="do not reproduce it"):
        small_study.template()
    small_study.template(template=finished_small_study.store.location)
    assert (get_template_digest(small_study), small_study.verify()) == (digest, [])
    small_study.remove(cohort_frame["participant_id"][1])
    assert get_template_digest(small_study) is None
