"""Tests of URL handling, connection reuse and error reporting in ObjectStore."""

import pickle

import pytest

from megamorph.exceptions import MegamorphError
from megamorph.io.object_store import AccessDeniedError, ObjectStore


def test_url_with_credentials_is_rejected_without_quoting_them():
    with pytest.raises(MegamorphError, match="environment") as raised:
        ObjectStore("s3://key:hunter2@bucket/study")
    assert "hunter2" not in str(raised.value)


def test_pickle_round_trip_keeps_location():
    assert pickle.loads(pickle.dumps(ObjectStore("s3://bucket/study/"))).location == "s3://bucket/study"


@pytest.mark.parametrize("prefix", ["my data", "my%20data", "tables/../my data", "./my data/"])
def test_paths_are_relative_to_resolved_url_prefix(bucket, tmp_path, prefix):
    for file in ("my data/a", "my data/sub/b", "my data 2/c"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(file)
    store = ObjectStore(f"{bucket.url}/{prefix}")
    assert list(store.list_objects()) == ["a", "sub/b"]
    assert list(store.list_objects("sub")) == ["b"]
    assert store.read_objects(["sub/b", "c"]) == [b"my data/sub/b", None]
    assert not store.is_empty()
    assert ObjectStore(f"{bucket.url}/my").is_empty()


def test_read_prefix_accepts_short_and_empty_objects(bucket, tmp_path):
    for name, content in {"long": b"abcdef", "short": b"ab", "empty": b""}.items():
        (tmp_path / name).write_bytes(content)
    store = ObjectStore(bucket.url)
    assert [store.read_prefix(name, 4) for name in ("long", "short", "empty", "absent")] == [b"abcd", b"ab", b"", None]


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize(
    "send_request",
    [
        pytest.param(lambda store: store.read_object("a"), id="read_object"),
        pytest.param(lambda store: store.read_prefix("a", 1), id="read_prefix"),
        pytest.param(lambda store: list(store.read_into([memoryview(bytearray(1))], ["a"], 0)), id="read_into"),
        pytest.param(lambda store: store.get_metadata("a"), id="get_metadata"),
        pytest.param(ObjectStore.list_objects, id="list_objects"),
        pytest.param(ObjectStore.is_empty, id="is_empty"),
    ],
)
def test_denied_request_raises_without_quoting_access_key(bucket, send_request, status):
    bucket.denied_keys, bucket.allows_listing, bucket.denial_status = "*", False, status
    with pytest.raises(AccessDeniedError, match=f"s3://bucket/data.* was denied: {status}") as raised:
        send_request(ObjectStore(f"{bucket.url}/data"))
    assert bucket.access_key not in str(raised.value)


def test_denied_local_directory_is_not_reported_as_empty(public_directory, deny_access):
    (public_directory / "private/study").mkdir(parents=True)
    with deny_access(public_directory / "private"), pytest.raises(AccessDeniedError):
        ObjectStore(public_directory / "private/study").read_object("zarr.json")
