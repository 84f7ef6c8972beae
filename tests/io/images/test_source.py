"""Tests of reading images from URLs and from memory, and of denied access."""

import base64
import re

import nibabel as nib
import numpy as np
import pytest
from scipy.io import savemat

from megamorph.exceptions import ScanError
from megamorph.io.images.maps import SurfaceSpace, find_common_space, read_map_vector
from megamorph.io.images.read import read_scan
from megamorph.io.images.validation import inspect_scan
from megamorph.io.images.write import to_nifti_image
from megamorph.io.object_store import AccessDeniedError


@pytest.fixture
def save_volume(noise_volume):
    """A function that saves `noise_volume` in the format that the suffix of a path implies."""
    return lambda path: nib.save(to_nifti_image(noise_volume), path)


@pytest.fixture
def expected_digest(noise_volume):
    return read_scan(to_nifti_image(noise_volume)).digest


@pytest.mark.parametrize("name", ["a.nii.gz", "a.mgz", "a.hdr", "a.img", "A.HDR", "a.hdr.gz", "a.img.gz"])
def test_url_is_read_without_permission_to_list(bucket, tmp_path, save_volume, expected_digest, name):
    save_volume(tmp_path / name)
    bucket.allows_listing = False
    assert read_scan(f"{bucket.url}/{name}").digest == expected_digest
    assert inspect_scan(f"{bucket.url}/{name}", None).error is None


def test_analyze_url_uses_spm_sidecar(bucket, tmp_path, noise_volume, expected_digest):
    affine = noise_volume.grid.affine
    nib.save(nib.AnalyzeImage(noise_volume.values.astype(np.int16), affine), tmp_path / "a.img")
    with pytest.raises(ScanError, match="which side is left"):
        read_scan(f"{bucket.url}/a.img")
    savemat(tmp_path / "a.mat", {"mat": affine @ nib.affines.from_matvec(np.eye(3), [-1, -1, -1])})
    assert read_scan(f"{bucket.url}/a.img").digest == expected_digest


def test_gifti_url_includes_external_data(bucket, tmp_path):
    values = np.arange(12, dtype=np.float32)
    document = nib.GiftiImage(darrays=[nib.gifti.GiftiDataArray(values, encoding="B64BIN")]).to_xml().decode()
    document = document.replace(base64.b64encode(values.tobytes()).decode(), "")
    document = document.replace("Base64Binary", "ExternalFileBinary").replace('FileName=""', 'FileName="data/a.dat"')
    (tmp_path / "a.gii").write_text(document)
    (tmp_path / "data").mkdir()
    values.tofile(tmp_path / "data/a.dat")
    url = f"{bucket.url}/a.gii"
    assert find_common_space([url], None) == SurfaceSpace(12)
    np.testing.assert_array_equal(read_map_vector(url, SurfaceSpace(12)), values)


@pytest.mark.parametrize(("name", "missing_name"), [("a.hdr", "a.img"), ("a.img", "a.hdr")])
def test_missing_file_of_pair_is_named(bucket, tmp_path, save_volume, name, missing_name):
    save_volume(tmp_path / name)
    (tmp_path / missing_name).unlink()
    for location in (f"{tmp_path}/{name}", f"{bucket.url}/{name}"):
        with pytest.raises(ScanError, match=f"^{re.escape(location)}: its paired file {missing_name} is missing"):
            read_scan(location)
        assert re.search(f"{missing_name}.* is missing", inspect_scan(location, None).error)


def test_errors_name_url_and_not_temporary_copy(bucket, tmp_path):
    (tmp_path / "damaged.nii").write_text("not an image")
    with pytest.raises(ScanError, match=r"^s3://bucket/damaged\.nii: .*damaged.*s3://bucket/damaged\.nii"):
        read_scan(f"{bucket.url}/damaged.nii")
    with pytest.raises(ScanError, match=r"^s3://bucket/absent\.nii: the file is missing$"):
        read_scan(f"{bucket.url}/absent.nii")


@pytest.mark.parametrize("denied_name", ["a.hdr", "a.img"])
def test_denied_url_is_not_reported_as_missing(bucket, tmp_path, save_volume, denied_name):
    save_volume(tmp_path / "a.hdr")
    bucket.denied_keys = denied_name
    url, expected = f"{bucket.url}/a.hdr", f"Access to {bucket.url}/{denied_name} was denied: 403 Forbidden"
    assert inspect_scan(url, None).error == expected
    with pytest.raises(AccessDeniedError, match=expected):
        read_scan(url)
    with pytest.raises(AccessDeniedError, match=expected):
        find_common_space([url], None)


@pytest.mark.parametrize("denied_name", ["", "a.hdr", "a.img"])
def test_denied_local_file_is_not_reported_as_missing(public_directory, deny_access, save_volume, denied_name):
    path = public_directory / "a.hdr"
    save_volume(path)
    for file in public_directory.iterdir():
        file.chmod(0o644)
    with deny_access(public_directory / denied_name):
        assert "Permission denied" in inspect_scan(str(path), None).error
        with pytest.raises(ScanError, match="cannot be accessed: Permission denied"):
            read_scan(path)
