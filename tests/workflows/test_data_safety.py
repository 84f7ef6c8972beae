"""Ordinary commands lose no stored data, and a withdrawal leaves no ID behind."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from megamorph import MegamorphError, Study
from megamorph.storage.manifest import ScanManifest
from megamorph.storage.records import hash_values
from megamorph.storage.results import read_results
from megamorph.workflows.cohort.selection import select_cohort
from megamorph.workflows.prediction import fit as fit_module


def find_files_with_text(study, text):
    return [path for path in study.store.directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_table_of_analysis_changes_no_stored_value(make_measures, measures_study, write_tsv, cli, read_file_signatures):
    table = make_measures()[["participant_id", "age"]]
    table = table.assign(age=(table["age"] + 5).mask(table.index < 3), score=table["age"] * 2)
    path, stored, signatures = write_tsv(table), measures_study.phenotypes, read_file_signatures(measures_study)
    for arguments in (["--target", "typo"], ["--target", "score", "--folds", 100]):
        assert cli("fit", measures_study, *arguments, "--table", path).exit_code == 2
        assert read_file_signatures(measures_study) == signatures

    fit = measures_study.fit("age", table=path, folds=2)
    np.testing.assert_allclose(fit.predictions["truth"], stored["age"] + 5 * (table.index >= 3))
    pd.testing.assert_frame_equal(measures_study.phenotypes.drop(columns="score"), stored)
    np.testing.assert_allclose(measures_study.phenotypes["score"], table["score"])

    assert "replaces 30 stored values (age: 30), emptying 3" in cli("ingest", path, measures_study).stderr
    np.testing.assert_allclose(measures_study.phenotypes["age"], table["age"])


def test_refused_fit_stores_no_features(small_study, read_file_signatures):
    signatures = read_file_signatures(small_study)
    with pytest.raises(MegamorphError, match="no column 'typo'"):
        small_study.fit("typo", features=["jacobian_5mm"])
    assert read_file_signatures(small_study) == signatures


@pytest.mark.parametrize("name", ["fs", "other"])
def test_add_refuses_other_participants_with_known_ids(
    make_measures, measures_study, write_tsv, read_file_signatures, name
):
    signatures = read_file_signatures(measures_study)
    with pytest.raises(MegamorphError, match=r"other participants .* sex and age"):
        measures_study.add(write_tsv(make_measures(seed=1)), name=name, measures="m?")
    assert read_file_signatures(measures_study) == signatures


def test_add_accepts_corrections_and_recoded_sex(make_measures, measures_study, write_tsv, cli):
    table = make_measures()
    table = table.assign(m0=table["m0"] + 1, sex=table["sex"].map({"F": "female", "M": "male"}))
    table.loc[0, "age"] = 99
    result = cli("add", write_tsv(table), measures_study, "--name", "fs", "--measures", "m?")
    assert (result.exit_code, "30 scans have other values of 'fs'" in result.stderr) == (0, True)
    measures_study.add(write_tsv(table.assign(age=table["age"] + 5)), name="fs", measures="m?")
    assert measures_study.phenotypes["age"].iloc[0] == 104


def test_ingest_refuses_other_participants_with_known_ids(small_study, cohort_frame, write_tsv, read_file_signatures):
    signatures = read_file_signatures(small_study)
    other_site = cohort_frame[4:8].assign(participant_id=cohort_frame["participant_id"][:4].to_numpy(), site="other")
    with pytest.raises(MegamorphError, match="other participants"):
        small_study.ingest(write_tsv(other_site))
    assert read_file_signatures(small_study) == signatures


def test_moved_study_needs_no_source_files(
    small_study, cohort_frame, image_work_counts, get_scan_states, cli, tmp_path
):
    project = tmp_path / "project"
    project.mkdir()
    table = cohort_frame[:4].assign(path=[Path(shutil.copy(path, project)).name for path in cohort_frame["path"][:4]])
    table.to_csv(project / "table.csv", index=False)
    small_study.ingest(project / "table.csv")
    expected_states = get_scan_states(small_study)
    assert {state for state, _ in expected_states.values()} == {"done"}
    shutil.move(small_study.store.location, project / "study")
    for name in table["path"]:
        (project / name).unlink()
    project = project.rename(tmp_path / "renamed")
    (project / table["path"][0]).write_text("not an image")
    for _ in range(2):
        result = cli("run", project / "table.csv", project / "study")
        assert result.exit_code == 0
        assert "The study keeps its" in result.stderr
    assert get_scan_states(Study(project / "study")) == expected_states
    assert image_work_counts.keys() == {"read_scan"}


def test_verify_keeps_intact_features_in_use(small_study, cohort_frame, write_tsv, run_stages, read_kernels):
    expected = read_kernels(small_study)
    small_study.ingest(write_tsv(cohort_frame[:4].assign(path=cohort_frame["path"][:4] + ".missing.nii")))
    for pattern in ("images/1/*/c.*", "segmentations/1/*/c.*", "registrations/2/*/c.*"):
        min(small_study.store.directory.glob(pattern)).unlink()
    assert len(small_study.verify()) == 3
    assert len(select_cohort(small_study.context)) == 4
    np.testing.assert_array_equal(read_kernels(run_stages(small_study)), expected)
    assert [item["what"] for item in small_study.verify()] == ["images/1", "segmentations/1"]


def test_features_of_abandoned_widths_are_deleted(small_study, cohort_frame, write_tsv, run_stages):
    run_stages(small_study, write_tsv(cohort_frame[:4]), widths=[10])
    expected = {*small_study.context.read_snapshot().feature_names, "zarr.json"}
    for group in ("features", "kernels"):
        assert {path.name for path in (small_study.store.directory / group).iterdir()} == expected
    assert small_study.verify() == []


def test_analyses_of_read_only_study_write_outputs(
    make_measures, measures_study, make_read_only, write_tsv, cli, tmp_path
):
    table = write_tsv(make_measures()[["participant_id"]].assign(score=np.arange(30)))
    make_read_only(measures_study)
    outputs = ["--out", tmp_path / "fit.tsv", "--save", tmp_path / "fit.model"]
    result = cli("fit", measures_study, "--target", "score", "--table", table, "--folds", 2, *outputs)
    assert (result.exit_code, "not stored in the study" in result.stderr) == (0, True)
    assert cli("normative", measures_study, "--features", "fs", "--out", tmp_path / "norms").exit_code == 0
    assert all((tmp_path / name).exists() for name in ("fit.tsv", "fit.model", "norms/summary.txt"))


def test_read_only_study_computes_missing_features(small_study, make_read_only, read_file_signatures, tmp_path):
    signatures = read_file_signatures(small_study)
    make_read_only(small_study)
    (path,) = small_study.export("kernel", tmp_path / "out", features=["jacobian_5mm"])
    assert pd.read_csv(path, sep="\t", index_col=0).shape == (4, 4)
    assert read_file_signatures(small_study) == signatures


@pytest.mark.parametrize("step", ["evaluate_model", "summarize_fit"])
def test_fit_restarts_without_participant_removed_meanwhile(measures_study, monkeypatch, tmp_path, step):
    original = getattr(fit_module, step)

    def remove_and_continue(*arguments, **keywords):
        Study(measures_study.store.location).remove("sub-x03")
        return original(*arguments, **keywords)

    monkeypatch.setattr(fit_module, step, remove_and_continue)
    assert measures_study.fit("age", folds=2, save=tmp_path / "model").summary["n"] == 29
    assert not find_files_with_text(measures_study, "x03")


def test_removed_id_is_redacted_from_results_that_name_it(measures_study):
    measures_study.fit("age", where="participant_id != sub-x03", folds=2)
    measures_study.normative(features="fs", where="participant_id not in ['sub-x03', 'sub-x04']")
    measures_study.remove("sub-x03")
    measures_study.report(shareable=True)
    assert not find_files_with_text(measures_study, "sub-x03")
    assert [result.is_current for result in read_results(measures_study.context.read_snapshot())] == [True] * 2


def test_withdrawn_hashes_are_salted():
    unsalted_hash = hash_values("01")
    first, second = ScanManifest(withdrawn_hashes=[unsalted_hash]), ScanManifest()
    assert first.is_withdrawn("sub-01")
    first.withdraw_ids(["sub-02"])
    second.withdraw_ids(["sub-01", "sub-02"])
    assert unsalted_hash not in "".join(first.withdrawn_hashes)
    assert set(first.withdrawn_hashes).isdisjoint(second.withdrawn_hashes)
    assert [first.is_withdrawn(name) for name in ("01", "02", "03")] == [True, True, False]
    first.readmit_ids(["01"])
    assert [first.is_withdrawn(name) for name in ("01", "02")] == [False, True]


@pytest.mark.parametrize(("column", "group_size"), [("scanner", 1), ("scanner", 4), ("site", 4)])
def test_saved_model_has_no_term_for_small_group(make_measures, client, write_tsv, tmp_path, column, group_size):
    table = make_measures()
    table[column] = np.where(table.index < group_size, "rare", np.where(table.index % 2, "a", "b"))
    table.loc[: group_size - 1, "age"] = 120
    study = Study(tmp_path / "study")
    study.add(write_tsv(table), name="fs", measures="m?")
    model = study.fit("age", confounds=[column] if column == "scanner" else [], folds=2).model
    # The three rows have the same measures. A term for the rare level would move its prediction towards 120.
    probes = table.loc[[10] * 3].assign(participant_id=["p", "q", "r"], **{column: ["a", "b", "rare"]})
    predictions = model.predict(write_tsv(probes))["prediction"]
    assert predictions["r"] == pytest.approx((predictions["p"] + predictions["q"]) / 2, abs=1e-3)
