"""A command replaces its own unmodified outputs, and other files only with `overwrite`."""

import shutil

import pytest

from megamorph import MegamorphError, Study
from megamorph.workflows.files import OutputGuard

FIT = ["fit", "STUDY", "--target", "age", "--folds", "2"]


@pytest.mark.parametrize(
    ("arguments", "file_name"),
    [
        ([*FIT, "--out", "out/a.csv"], "a.csv"),
        ([*FIT, "--save", "out/a.model"], "a.model"),
        (["compare", *FIT[1:], "--model", "gp", "--out", "out/a.tsv"], "a.tsv"),
        (["export", "STUDY", "quality", "out"], "quality.tsv"),
        (["harmonise", "STUDY", "--site", "sex", "--out", "out"], "fs.tsv"),
        (["report", "STUDY", "--out", "out/a.html"], "a.html"),
        (["normative", "STUDY", "--out", "out"], "summary.txt"),
    ],
)
def test_user_file_needs_overwrite(
    measures_study, cli, read_file_signatures, monkeypatch, tmp_path, arguments, file_name
):
    monkeypatch.chdir(tmp_path)
    arguments = [measures_study if argument == "STUDY" else argument for argument in arguments]
    (tmp_path / "out").mkdir()
    (path := tmp_path / "out" / file_name).write_text("original")
    signatures = read_file_signatures(measures_study)
    result = cli(*arguments)
    assert (result.exit_code, "--overwrite" in result.stderr) == (2, True)
    assert (list(path.parent.iterdir()), path.read_text()) == ([path], "original")
    assert read_file_signatures(measures_study) == signatures
    assert cli(*arguments, "--overwrite").exit_code == 0
    assert cli(*arguments).exit_code == 0
    path.write_text("edited")
    assert cli(*arguments).exit_code == 2


@pytest.mark.parametrize(
    ("command", "option", "file_name"),
    [("predict", "--out", "a.tsv"), ("predict", "--report", "sub-x00.html"), ("calibrate", "--save", "a.model")],
)
def test_model_command_keeps_user_file(measures_study, cli, tmp_path, command, option, file_name):
    measures_study.fit("age", folds=2, save=tmp_path / "age.model")
    (path := tmp_path / file_name).write_text("original")
    arguments = [command, tmp_path / "age.model", measures_study, option, path]
    if option == "--report":
        arguments[-1:] = [tmp_path, "--where", "participant_id == 'sub-x00'"]
    result = cli(*arguments)
    assert (result.exit_code, "--overwrite" in result.stderr, path.read_text()) == (2, True, "original")
    assert cli(*arguments, "--overwrite").exit_code == 0
    assert path.read_bytes() != b"original"


def test_warp_keeps_user_file(finished_small_study, cohort_frame, cohort_table, cli, tmp_path):
    (path := tmp_path / "warped.nii").write_text("original")
    scan_id, scan_path = cohort_frame["participant_id"][0], cohort_table.parent / cohort_frame["path"][0]
    arguments = ["warp", finished_small_study, scan_path, "--from", scan_id, "--to", "template", "--out", path]
    result = cli(*arguments)
    assert (result.exit_code, "--overwrite" in result.stderr, path.read_text()) == (2, True, "original")
    assert cli(*arguments, "--overwrite").exit_code == 0
    assert path.read_bytes() != b"original"


@pytest.mark.parametrize("output", [("--save", "a.model"), ("--out", "a.tsv")])
def test_output_of_another_target_needs_overwrite(measures_study, cli, monkeypatch, tmp_path, output):
    monkeypatch.chdir(tmp_path)
    assert cli("fit", measures_study, "--target", "age", "--folds", 2, *output).exit_code == 0
    content = (tmp_path / output[1]).read_bytes()
    assert cli("fit", measures_study, "--target", "sex", "--folds", 2, *output).exit_code == 2
    assert (tmp_path / output[1]).read_bytes() == content


def test_export_keeps_user_image(finished_small_study, cohort_frame, tmp_path):
    (tmp_path / f"{cohort_frame['participant_id'][3]}_mask.nii.gz").write_text("original")
    with pytest.raises(MegamorphError, match="overwrite=True"):
        finished_small_study.export("tissues", tmp_path)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("name", ["report.html", "demo-scans/participants.tsv"])
def test_demo_keeps_user_files(cli, tmp_path, name):
    (tmp_path / "demo-scans").mkdir()
    (tmp_path / name).write_text("original")
    assert cli("demo", tmp_path).exit_code == 2
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["original"]


def test_killed_command_can_be_repeated(tmp_path):
    with OutputGuard(tmp_path / "out", ["command"], patterns=["*.txt"]).protect():
        (tmp_path / "out/a.txt").write_text("partial")
        shutil.copytree(tmp_path / "out", tmp_path / "killed")
    OutputGuard(tmp_path / "killed", ["command"], patterns=["*.txt"]).check()
    with pytest.raises(MegamorphError, match=r"a\.txt"):
        OutputGuard(tmp_path / "killed", ["other"], patterns=["*.txt"]).check()


def test_analysis_replaces_only_outputs_of_same_question(measures_study, tmp_path):
    options = {"out": tmp_path / "out", "permutations": 20}
    measures_study.vbm("age", **options)
    result = measures_study.vbm("age", **options | {"permutations": 30})
    result.write(tmp_path / "out")
    summary = (tmp_path / "out/summary.txt").read_text()
    other_study = Study(shutil.copytree(measures_study.store.directory, tmp_path / "other.zarr"))
    for study, target, where in [
        (measures_study, "sex", None),
        (measures_study, "age", "age > 25"),
        (other_study, "age", None),
    ]:
        with pytest.raises(MegamorphError, match="overwrite=True"):
            study.vbm(target, where=where, **options)
    with pytest.raises(MegamorphError, match="overwrite=True"):
        measures_study.cluster(out=tmp_path / "out")
    assert (tmp_path / "out/summary.txt").read_text() == summary
    measures_study.vbm("sex", overwrite=True, **options)
    assert (tmp_path / "out/summary.txt").read_text() != summary
