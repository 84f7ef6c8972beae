"""Random sequences of commands, with refusals, moves and read-only periods, lose no data."""

import shutil
from itertools import count

import pandas as pd
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from megamorph import MegamorphError, Study
from megamorph.io.object_store import AccessDeniedError, ObjectStore
from megamorph.storage.results import read_results, save_result

IDS = st.sampled_from(["sub-x00", "sub-x01", "sub-x02", "unknown"])
SET_NAMES = st.sampled_from(["fs", "other"])


class CommandSequence(RuleBasedStateMachine):
    """Each rule runs one command on `study`, which may be refused."""

    def __init__(self, study):
        super().__init__()
        self.study = study
        self.monkeypatch, self.is_read_only = pytest.MonkeyPatch(), False
        original = ObjectStore._call_write_guard

        def check_write(store):
            if self.is_read_only and store == self.study.store:
                raise AccessDeniedError(f"Access to {store} was denied")
            original(store)

        self.monkeypatch.setattr(ObjectStore, "_call_write_guard", check_write)
        self.finished_work = set()

    def teardown(self):
        self.monkeypatch.undo()

    def read_files(self):
        return {path: path.read_bytes() for path in self.study.store.directory.rglob("*") if path.is_file()}

    def list_finished_work(self):
        snapshot = self.study.context.read_snapshot()
        vectors = {(name, scan) for name in snapshot.feature_names for scan in snapshot.list_scans_with_feature(name)}
        return vectors | {(result.kind, result.name) for result in read_results(snapshot) if result.content}

    def run_command(self, command, *arguments, **options):
        """Return whether the command succeeded. If it did not, or the study is read-only, no byte may change."""
        files = self.read_files()
        try:
            command(*arguments, **options)
        except MegamorphError:
            assert self.read_files() == files
            return False
        assert not self.is_read_only or self.read_files() == files
        return True

    @rule()
    def move_study(self):
        directory = self.study.store.directory
        self.study = Study(directory.rename(directory.with_name(f"{directory.name}x")))

    @rule()
    def toggle_read_only(self):
        self.is_read_only = not self.is_read_only

    @invariant()
    def check_no_work_is_lost(self):
        finished_work = self.list_finished_work()
        assert finished_work >= self.finished_work
        self.finished_work = finished_work


class MeasureSequence(CommandSequence):
    """A study of measures."""

    def __init__(self, directory, table_paths):
        super().__init__(Study(directory / "study"))
        self.table_paths = table_paths
        self.study.add(table_paths["original"], name="fs", measures="m?")

    @rule(target_column=st.sampled_from(["age", "score", "typo"]), table=st.sampled_from([None, "corrected"]))
    def fit_model(self, target_column, table):
        phenotypes, has_features = self.study.phenotypes, self.study.context.read_snapshot().feature_names
        path = self.table_paths.get(table)
        has_succeeded = self.run_command(self.study.fit, target_column, table=path, model="ridge", folds=2)
        assert has_succeeded or target_column != "age" or not has_features
        pd.testing.assert_frame_equal(self.study.phenotypes[phenotypes.columns], phenotypes)

    @rule(table=st.sampled_from(["original", "other_site"]), name=SET_NAMES)
    def add_measures(self, table, name):
        has_succeeded = self.run_command(self.study.add, self.table_paths[table], name=name, measures="m?")
        assert not (has_succeeded and table == "other_site")

    @rule()
    def ingest_corrections(self):
        self.run_command(self.study.ingest, self.table_paths["corrected"])

    @rule(identifier=IDS, undo=st.booleans())
    def exclude_scan(self, identifier, undo):
        self.run_command(self.study.exclude, identifier, undo=undo)

    @rule(identifier=IDS)
    def remove_participant(self, identifier):
        if self.run_command(self.study.remove, identifier):
            assert not any(identifier.encode() in content for content in self.read_files().values())
            self.finished_work = {item for item in self.finished_work if item[0] != "model" and item[1] != identifier}

    @rule(name=SET_NAMES)
    def drop_feature_set(self, name):
        if self.run_command(self.study.drop, name):
            self.finished_work = {item for item in self.finished_work if item[0] != name}


class ScanSequence(CommandSequence):
    """A finished study of four T1 scans, all of which are in its template's sample. No rule passes `rebuild`."""

    def __init__(self, study, table_path, other_study):
        super().__init__(study)
        self.table_path, self.other_study = table_path, other_study
        self.scan_ids = list(study.phenotypes.index)
        save_result(study.context.read_snapshot(), "model", "stored", {"mae": 1.0}, self.scan_ids[1:])

    @rule(voxel=st.sampled_from([None, 6, 8]))
    def ingest_scans(self, voxel):
        assert not (self.run_command(self.study.ingest, self.table_path, voxel=voxel) and voxel == 6)

    @rule()
    def import_other_template(self):
        assert not self.run_command(self.study.template, template=self.other_study.store.location)

    @rule(stage=st.sampled_from(["segment", "template", "register", "kernel", "verify"]))
    def run_stage(self, stage):
        assert self.run_command(getattr(self.study, stage)) or self.is_read_only

    @rule(undo=st.booleans())
    def exclude_scan(self, undo):
        self.run_command(self.study.exclude, self.scan_ids[0], undo=undo)

    @rule(target_column=st.sampled_from(["typo", "participant_id"]))
    def fit_invalid_target(self, target_column):
        assert not self.run_command(self.study.fit, target_column)

    @invariant()
    def check_result_is_current(self):
        assert [result.is_current for result in read_results(self.study.context.read_snapshot())] == [True]


def run_sequences(make_machine, sequence_count):
    run_state_machine_as_test(
        make_machine,
        settings=settings(
            max_examples=sequence_count,
            stateful_step_count=15,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate],
        ),
    )


@pytest.mark.slow
def test_command_sequences_lose_no_data(client, make_measures, write_tsv, tmp_path):
    original = make_measures(row_count=16)
    corrected = original[["participant_id"]].assign(age=original["age"].round(), score=original["m0"])
    tables = {"original": original, "corrected": corrected, "other_site": make_measures(seed=1, row_count=16)}
    table_paths, indices = {name: write_tsv(table) for name, table in tables.items()}, count()
    run_sequences(lambda: MeasureSequence(tmp_path / str(next(indices)), table_paths), 8)


@pytest.mark.slow
def test_command_sequences_lose_no_image_work(finished_small_study, finished_study, cohort_frame, write_tsv, tmp_path):
    table_path, indices = write_tsv(cohort_frame[:4]), count()

    def make_machine():
        directory = shutil.copytree(finished_small_study.store.directory, tmp_path / str(next(indices)))
        return ScanSequence(Study(directory), table_path, finished_study)

    run_sequences(make_machine, 5)
