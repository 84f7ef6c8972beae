"""Tests of operations on single files."""

import pytest

from megamorph.exceptions import MegamorphError, ScanError
from megamorph.io.files import get_file_signature, open_local_copy
from megamorph.io.object_store import AccessDeniedError, StorageError


@pytest.mark.parametrize("name", ["series", "series/slice"])
def test_url_signature_changes_with_content(bucket, tmp_path, name):
    url = f"{bucket.url}/{name}"
    assert get_file_signature(url) is None
    (tmp_path / "series").mkdir()
    (tmp_path / "series/slice").write_text("old")
    signature = get_file_signature(url)
    assert get_file_signature(url) == signature
    (tmp_path / "series/slice").write_text("new")
    assert get_file_signature(url) not in (None, signature)


@pytest.mark.parametrize(("status", "error_type"), [(403, AccessDeniedError), (400, StorageError)])
def test_url_signature_raises_if_request_is_rejected(bucket, status, error_type):
    bucket.denied_keys, bucket.denial_status = "*", status
    with pytest.raises(error_type, match=rf"s3://bucket/a\.nii.*{status}"):
        get_file_signature(f"{bucket.url}/a.nii")


def test_local_signature_raises_if_access_is_denied(public_directory, deny_access):
    assert get_file_signature(f"{public_directory}/a.nii") is None
    with deny_access(public_directory), pytest.raises(ScanError, match="Permission denied"):
        get_file_signature(f"{public_directory}/a.nii")


def test_files_in_different_directories_share_connections(bucket, tmp_path):
    files = [f"sub-{index}/anat/sub-{index}_T1w.nii" for index in range(100)]
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text(file)
    for file in files:
        with open_local_copy(f"{bucket.url}/{file}") as path:
            assert path.read_text() == file
    # A client for each directory would open 100. One client may open a spare while its first is being released.
    assert len(bucket.client_ports) < 20


def test_bucket_url_is_not_a_file(bucket):
    with pytest.raises(MegamorphError, match="is a bucket"), open_local_copy(bucket.url):
        pass
