"""Tests of DICOM discovery and conversion, on disk and at a URL."""

import sys

import numpy as np
import pytest

from megamorph.exceptions import ScanError
from megamorph.io.datasets.discovery import discover_scans
from megamorph.io.images.read import read_scan, read_volume
from megamorph.io.object_store import AccessDeniedError


@pytest.fixture(params=["disk", "url"])
def root(request, tmp_path):
    """The location of `tmp_path`: the path itself, or the URL of a bucket that serves it."""
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket").url


def assert_volumes_equal(actual, expected):
    np.testing.assert_array_equal(actual.values, expected.values)
    np.testing.assert_allclose(actual.grid.affine, expected.grid.affine, atol=1e-3)


def test_series_keeps_values_and_orientation(tmp_path, root, write_series, noise_volume):
    write_series(tmp_path, 2, "anything")
    assert_volumes_equal(read_volume(root), noise_volume)
    assert_volumes_equal(read_scan(discover_scans(root).frame["path"].item()).volume, noise_volume)


def test_t1_is_selected_from_mixed_series(tmp_path, root, write_series, noise_volume):
    flipped = noise_volume.values[::-1]
    for number, description in ((1, "localizer"), (2, "t1_mprage"), (4, "T2 FLAIR"), (5, "t1_mprage post gad")):
        write_series(tmp_path, number, description, values=flipped)
    write_series(tmp_path, 6, "t1_mprage_MPR", values=flipped, ImageType=["DERIVED", "PRIMARY"])
    write_series(tmp_path, 3, "t1_mprage")
    scans = discover_scans(root).frame
    assert scans.index.tolist() == ["P7_2020-01-31"]
    assert scans["scan_choice"].item().startswith("series 3 t1_mprage over series 2 t1_mprage, series 6")
    assert_volumes_equal(read_scan(scans["path"].item()).volume, noise_volume)
    scan = read_scan(root)
    assert_volumes_equal(scan.volume, noise_volume)
    assert scan.warnings[0].startswith("series 3 t1_mprage was selected")
    with pytest.raises(ScanError, match="several series"):
        read_volume(root)


def test_study_dates_become_sessions(tmp_path, root, write_series):
    write_series(tmp_path / "first", 2, "MPRAGE")
    write_series(tmp_path / "second", 2, "MPRAGE", date="20210301")
    assert discover_scans(root).frame.index.tolist() == ["P7_2020-01-31", "P7_2021-03-01"]


@pytest.mark.parametrize("patient_id", ["Anonymous", "STUDY42"])
def test_shared_patient_id_is_replaced_by_directory_name(tmp_path, root, write_series, noise_volume, patient_id):
    write_series(tmp_path / "ann/t1", 2, "MPRAGE", patient_id)
    write_series(tmp_path / "bob/t1", 2, "MPRAGE", patient_id, values=noise_volume.values // 2)
    assert discover_scans(root).frame["participant_id"].tolist() == ["ann", "bob"]


@pytest.mark.parametrize(
    "damage_file",
    [lambda file: file.unlink(), lambda file: file.write_bytes(file.read_bytes()[:-99])],
    ids=["deleted", "truncated"],
)
def test_missing_slice_fails_scan(tmp_path, root, write_series, damage_file):
    damage_file(write_series(tmp_path, 2, "MPRAGE") / "IM2_4")
    with pytest.raises(ScanError, match=f"{root}: .*series 2 MPRAGE"):
        read_scan(root)


def test_denied_slice_is_not_reported_as_missing(tmp_path, bucket, write_series):
    write_series(tmp_path, 2, "MPRAGE")
    bucket.denied_keys = "IM2_4"
    with pytest.raises(AccessDeniedError, match="IM2_4 was denied"):
        read_scan(bucket.url)


def test_missing_dependency_names_extra(tmp_path, write_series, monkeypatch):
    monkeypatch.setitem(sys.modules, "dcm2niix", None)
    with pytest.raises(ScanError, match="dicom extra"):
        discover_scans(write_series(tmp_path, 2, "MPRAGE"))
