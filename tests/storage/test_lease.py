"""Mutual exclusion, takeover under clock skew, and the check of the lease before every write."""

import json
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pandas as pd
import pytest

from megamorph.storage import lease
from megamorph.storage.lease import MANIFEST_SCOPE, STUDY_SCOPE, Lease, LeaseLostError, StudyBusyError, get_shard_scope
from megamorph.storage.records import delete_record
from megamorph.storage.store import StudyStore

SKEWS_SECONDS = [-86400, -125, 0, 125, 86400]


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(lease, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(lease, "OBSERVATION_SECONDS", 0.01)


def make_remote_lease(store, command, monkeypatch):
    """Return a lease whose holder appears to run on another host."""
    with monkeypatch.context() as patch:
        patch.setattr(lease.socket, "gethostname", lambda: "other-host")
        return Lease(store, command)


def write_dead_remote_lease(store, modification_time):
    """Write the lease file that a killed process on another host leaves, with the key names of format 1."""
    holder = {"command": "register", "host": "other-host", "process_space": "", "pid": 1, "since": "2020-01-01T00:00"}
    store.write_object("records/leases/study.1", json.dumps(holder).encode())
    os.utime(store.directory / "records/leases/study.1", (modification_time, modification_time))


def skew_timestamps(monkeypatch, get_skew_seconds):
    """Offset the modification time of each written object by `get_skew_seconds(content)`."""

    def add_skew(method):
        def write_with_skew(store, path, data):
            result = method(store, path, data)
            timestamp = time.time() + get_skew_seconds(data)
            with suppress(FileNotFoundError):
                os.utime(store.directory / path, (timestamp, timestamp))
            return result

        return write_with_skew

    monkeypatch.setattr(StudyStore, "write_object", add_skew(StudyStore.write_object))
    monkeypatch.setattr(StudyStore, "create_object", add_skew(StudyStore.create_object))


def test_exactly_one_concurrent_claimant_acquires_lease(store):
    def try_acquire(_):
        with suppress(StudyBusyError):
            return Lease(store, "claimant").__enter__()

    with ThreadPoolExecutor(8) as pool:
        (holder,) = filter(None, pool.map(try_acquire, range(8)))
    holder.__exit__()
    assert store.list_objects() == {}


def test_only_distinct_shards_of_one_partition_run_concurrently(store):
    with Lease(store, "", get_shard_scope("segment", 0, 2)), Lease(store, "", get_shard_scope("segment", 1, 2)):
        for scope in (get_shard_scope("segment", 1, 2), get_shard_scope("segment", 2, 3), MANIFEST_SCOPE, STUDY_SCOPE):
            with pytest.raises(StudyBusyError), Lease(store, "", scope):
                pass


def test_lease_of_dead_local_process_is_taken_over(store):
    code = (
        "import pickle, sys; from megamorph.storage.lease import Lease; "
        "lease = Lease(pickle.load(sys.stdin.buffer), 'dead').__enter__()"
    )
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(store), check=True)
    assert store.list_objects("records/leases")
    with Lease(store, "next"):
        assert len(store.list_objects("records/leases")) == 1


@pytest.mark.parametrize("content", [b"", b'{"comm'])
def test_truncated_lease_file_is_taken_over(store, content):
    store.write_object("records/leases/study.1", content)
    with Lease(store, "next"):
        assert list(store.list_objects("records/leases")) == ["study.2"]


@pytest.mark.parametrize("skew_seconds", SKEWS_SECONDS)
def test_live_holder_keeps_lease_under_store_clock_skew(store, monkeypatch, skew_seconds):
    skew_timestamps(monkeypatch, lambda _: skew_seconds)
    with make_remote_lease(store, "register", monkeypatch):
        with (
            pytest.raises(StudyBusyError, match=r"'register' .* on other-host"),
            Lease(StudyStore(store.location), "second"),
        ):
            pass
        store.write_object("result", b"")


@pytest.mark.parametrize("skew_seconds", SKEWS_SECONDS)
def test_dead_holder_expires_on_time_under_store_clock_skew(store, monkeypatch, skew_seconds):
    skew_timestamps(monkeypatch, lambda _: skew_seconds)
    write_dead_remote_lease(store, time.time() + skew_seconds - 5)
    with pytest.raises(StudyBusyError, match="try again in"), Lease(store, "early"):
        pass
    write_dead_remote_lease(store, time.time() + skew_seconds - lease.LEASE_TIMEOUT_SECONDS - 1)
    with Lease(store, "late"):
        assert list(store.list_objects()) == ["records/leases/study.2"]


@pytest.mark.parametrize("skew_seconds", SKEWS_SECONDS)
def test_live_holder_keeps_lease_when_timestamps_come_from_its_own_clock(store, monkeypatch, skew_seconds):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.02)
    monkeypatch.setattr(lease, "OBSERVATION_SECONDS", 600)  # The first renewal ends the observation.
    skew_timestamps(monkeypatch, lambda content: skew_seconds if b"other-host" in content else 0)
    with make_remote_lease(store, "register", monkeypatch):
        with pytest.raises(StudyBusyError, match="other-host"), Lease(StudyStore(store.location), "second"):
            pass
        store.write_object("result", b"")


def test_dead_holder_with_future_timestamp_is_taken_over(store):
    write_dead_remote_lease(store, time.time() + 86400)
    with Lease(store, "next"):
        assert list(store.list_objects("records/leases")) == ["study.2"]


def test_suspended_holder_cannot_write_after_takeover(store, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 3600)
    store.write_object("data/object", b"original")
    with make_remote_lease(store, "register", monkeypatch):
        worker_store = pickle.loads(pickle.dumps(store))
        os.utime(store.directory / "records/leases/study.1", (0, 0))
        with Lease(StudyStore(store.location), "second"):
            for stale_store in (store, worker_store):
                for method, arguments in [
                    (stale_store.write_object, ("data/object", b"stale")),
                    (stale_store.create_object, ("data/new", b"stale")),
                    (stale_store.delete_object, ("data/object",)),
                    (stale_store.delete_prefix, ("data",)),
                ]:
                    with pytest.raises(LeaseLostError, match="taken over"):
                        method(*arguments)
    assert (list(store.list_objects()), store.read_object("data/object")) == (["data/object"], b"original")


def test_task_that_outlives_its_command_cannot_write(store):
    with Lease(store, "register"):
        worker_store = pickle.loads(pickle.dumps(store))
        worker_store.write_object("result", b"")
    with pytest.raises(LeaseLostError):
        worker_store.write_object("result", b"")
    store.write_object("result", b"")


def test_stalled_renewal_does_not_restore_lost_lease(store, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 3600)
    stalled_lease, new_lease = (
        make_remote_lease(store, "register", monkeypatch),
        Lease(StudyStore(store.location), "second"),
    )
    token = stalled_lease._acquire()

    def write_after_takeover(path, data):
        os.utime(store.directory / path, (0, 0))
        new_lease.__enter__()
        store.write_object(path, data)

    monkeypatch.setattr(token.store, "write_object", write_after_takeover)
    stalled_lease._renew(token)
    assert list(store.list_objects("records/leases")) == ["study.2"]
    new_lease.__exit__()


COMMANDS = {
    "ingest": lambda study, table: study.ingest(table),
    "segment": lambda study, _: study.segment(),
    "template": lambda study, _: study.template(rebuild=True),
    "kernel": lambda study, _: study.kernel(),
    "run": lambda study, _: study.run(voxel=6, rebuild=True),
    "add": lambda study, table: study.add(table, name="scores", measures=["score"]),
    "drop": lambda study, _: study.drop("markers"),
    "exclude": lambda study, _: study.exclude("sub-001"),
    "remove": lambda study, _: study.remove("sub-001"),
    "verify": lambda study, _: study.verify(),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_command_that_lost_its_lease_changes_nothing(client, small_study, tmp_path, monkeypatch, command):
    store = StudyStore(small_study.store.location)
    table = tmp_path / "scores.tsv"
    pd.DataFrame({"participant_id": ["sub-001", "sub-002"], "score": [1, 2]}).to_csv(table, sep="\t", index=False)
    small_study.include("sub-001", undo=True)  # Record the software versions, so that this is not the first write.
    store.delete_prefix("kernels/shape/0-0")  # Work for verify.
    delete_record(store, "kernel", "volumes@0-0")  # Work for kernel.
    if command == "segment":
        delete_record(store, "ingest", 0)  # The first write is then a worker's.
    acquire_lease = Lease.__enter__

    def acquire_and_lose_lease(self):
        acquire_lease(self)
        store.delete_prefix("records/leases")
        return self

    monkeypatch.setattr(Lease, "__enter__", acquire_and_lose_lease)
    listing_before = store.list_objects()
    with pytest.raises(LeaseLostError):
        COMMANDS[command](small_study, table)
    assert store.list_objects() == listing_before
