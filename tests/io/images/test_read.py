"""Tests of reading scans in every format and orientation, and of rejecting defective ones."""

import gzip
import itertools
import sys
import tracemalloc
from contextlib import suppress

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage
from scipy.io import netcdf_file, savemat
from scipy.spatial.transform import Rotation

from megamorph.exceptions import MegamorphError, ScanError
from megamorph.geometry import Grid, Volume
from megamorph.io.images.read import read_scan, read_volume
from megamorph.io.images.write import to_nifti_image

GRID = Grid.from_center((24, 28, 26), (8, 7, 6), (3, -20, 10))
MARKER_VALUE = 900


@pytest.fixture(scope="module")
def head():
    """A textured ball in air, with one bright voxel on the left."""
    is_inside = np.linalg.norm(GRID.compute_coordinates() - GRID.center, axis=-1) < 65
    values = is_inside * np.random.default_rng(0).integers(280, 320, GRID.shape).astype(np.float32)
    values[6, 14, 13] = MARKER_VALUE
    return values


@pytest.fixture
def save_image(tmp_path):
    def save_to_file(image, name="scan.nii.gz"):
        nib.save(image if hasattr(image, "header") else nib.Nifti1Image(image, GRID.affine), tmp_path / name)
        return tmp_path / name

    return save_to_file


def find_marker_position(scan):
    return scan.volume.grid.to_world(np.unravel_index(scan.volume.values.argmax(), scan.volume.grid.shape))


def assert_scan_equals(scan, head):
    np.testing.assert_allclose(scan.volume.values, head, atol=0.05)
    np.testing.assert_allclose(scan.volume.grid.affine, GRID.affine, atol=1e-3)


def make_image_with_forms(values, sform, qform):
    image = nib.Nifti1Image(values, None)
    image.set_qform(qform, code=1)
    image.set_sform(sform, code=1)
    return image


def make_rotated_affine(degrees):
    return nib.affines.from_matvec(Rotation.from_euler("xz", [degrees, 5], degrees=True).as_matrix()) @ GRID.affine


def test_all_48_axis_orders_give_same_volume(head, save_image):
    digests = set()
    for axes, signs in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        image = nib.Nifti1Image(head, GRID.affine).as_reoriented(np.c_[axes, signs])
        scan = read_scan(save_image(image))
        assert_scan_equals(scan, head)
        assert scan.original_grid.shape == image.shape
        digests.add(scan.digest)
    assert len(digests) == 1


@pytest.mark.parametrize(
    "affine", [make_rotated_affine(40), make_rotated_affine(60), GRID.affine + 0.05 * np.eye(4, k=1)]
)
def test_oblique_and_sheared_scans_keep_laterality(head, save_image, affine):
    scan = read_scan(save_image(nib.Nifti1Image(head, affine)))
    np.testing.assert_allclose(find_marker_position(scan), (affine @ [6, 14, 13, 1])[:3], atol=1e-3)
    assert find_marker_position(scan)[0] < 0


def test_sform_is_preferred_unless_handedness_differs(head, save_image):
    rounded_qform = GRID.affine + 1e-5 * np.eye(4, k=3)
    assert read_scan(save_image(make_image_with_forms(head, GRID.affine, rounded_qform))).warnings == []
    rotated = read_scan(save_image(make_image_with_forms(head, GRID.affine, make_rotated_affine(10))))
    assert_scan_equals(rotated, head)
    assert "the sform was used" in rotated.warnings[0]
    with pytest.raises(ScanError, match=r"scan\.nii\.gz.*handedness"):
        read_scan(save_image(make_image_with_forms(head, GRID.affine, np.diag([-1, 1, 1, 1]) @ GRID.affine)))


def test_qform_is_used_without_sform(head, save_image):
    assert_scan_equals(read_scan(save_image(make_image_with_forms(head, None, GRID.affine))), head)


@pytest.mark.parametrize(("image_class", "name"), [(nib.Nifti1Image, "a.nii"), (nib.AnalyzeImage, "a.img")])
def test_unknown_orientation_is_rejected_unless_specified(head, save_image, image_class, name):
    image = image_class(head, None)
    image.header.set_zooms(GRID.voxel_mm)
    path = save_image(image, name)
    with pytest.raises(ScanError, match=r"which side is left.*`orientation`"):
        read_scan(path)
    assert find_marker_position(read_scan(path, "RAS"))[0] == -find_marker_position(read_scan(path, "las"))[0] < 0
    with pytest.raises(MegamorphError, match="three letters"):
        read_scan(path, "RLS")


def test_orientation_argument_does_not_override_header(head, save_image):
    assert_scan_equals(read_scan(save_image(head), "LPI"), head)


def test_analyze_orientation_comes_from_spm_sidecar(head, save_image):
    path = save_image(nib.AnalyzeImage(head, GRID.affine), "a.img")
    one_based_affine = GRID.affine @ nib.affines.from_matvec(np.eye(3), [-1, -1, -1])
    savemat(path.with_suffix(".mat"), {"M": one_based_affine})
    with pytest.raises(ScanError, match="which side is left"):
        read_scan(path)
    savemat(path.with_suffix(".mat"), {"mat": one_based_affine})
    assert_scan_equals(read_scan(path.with_suffix(".hdr")), head)


@pytest.mark.parametrize(
    ("image_class", "name"),
    [
        (nib.Nifti1Image, "a.nii"),
        (nib.Nifti1Image, "A.NII.GZ"),
        (nib.Nifti2Image, "a.nii.gz"),
        (nib.Nifti1Pair, "a.img"),
        (nib.Nifti1Pair, "a.hdr.gz"),
        (nib.MGHImage, "a.mgz"),
        (nib.MGHImage, "a.mgh"),
    ],
)
def test_digest_is_independent_of_format(head, save_image, image_class, name):
    scan = read_scan(save_image(image_class(head, GRID.affine), name))
    assert_scan_equals(scan, head)
    assert scan.digest == read_scan(save_image(head, "plain.nii")).digest


def iterate_minc_axes():
    for axis in (2, 1, 0):
        step, start = GRID.affine[axis, [axis, 3]]
        yield "xyz"[axis] + "space", GRID.shape[axis], {"step": step, "start": start, "spacing": b"regular__"}


def test_minc_1_is_read(head, tmp_path):
    with netcdf_file(tmp_path / "a.mnc", "w") as file:
        for name, length, attributes in iterate_minc_axes():
            file.createDimension(name, length)
            file.createVariable(name, "i", ())._attributes.update(attributes)
        file.createVariable("image", "f", ("zspace", "yspace", "xspace"))[:] = head.T
        for name in ("image-min", "image-max"):
            file.createVariable(name, "d", ("zspace",))[:] = 0
    assert_scan_equals(read_scan(tmp_path / "a.mnc"), head)


def test_minc_2_is_read(head, tmp_path):
    h5py = pytest.importorskip("h5py", reason="h5py has no build for some Python versions")
    with h5py.File(tmp_path / "a.mnc", "w") as file:
        for name, _, attributes in iterate_minc_axes():
            axis = file.create_dataset(f"minc-2.0/dimensions/{name}", data=0)
            axis.attrs.update(attributes | {"spacing": np.bytes_("regular__")})
        image = file.create_dataset("minc-2.0/image/0/image", data=(head.T * 10).astype(np.uint16))
        image.attrs.update(dimorder=np.bytes_("zspace,yspace,xspace"), valid_range=[0, 10_000])
        file["minc-2.0/image/0/image-min"], file["minc-2.0/image/0/image-max"] = 0.0, 1000.0
    assert_scan_equals(read_scan(tmp_path / "a.mnc"), head)


def test_minc_2_without_h5py_names_package_and_remedy(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    (tmp_path / "a.mnc").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(1024))
    with pytest.raises(ScanError, match=r"a\.mnc: reading MINC 2 requires h5py.*pip install h5py.*mnc2nii"):
        read_scan(tmp_path / "a.mnc")


def test_fourth_axis_must_have_length_one(head, save_image):
    assert_scan_equals(read_scan(save_image(head[..., None])), head)
    with pytest.raises(ScanError, match=r"scan\.nii\.gz.*2 volumes"):
        read_scan(save_image(np.stack([head, head], -1)))


def test_nan_background_becomes_zero(head, save_image):
    assert_scan_equals(read_scan(save_image(np.where(head > 0, head, np.nan))), head)


def test_infinite_voxel_is_interpolated(head, save_image):
    values = head.copy()
    values[12, 12, 12] = np.inf
    scan = read_scan(save_image(values))
    assert np.abs(scan.volume.values - head).max() < 40
    assert "1 voxels were NaN or infinite" in scan.warnings[0]


@pytest.mark.parametrize("dtype", ["<i2", ">i2", ">f8"])
def test_scaled_and_byte_swapped_values_are_decoded(head, save_image, dtype):
    header = nib.Nifti1Header(endianness=dtype[0])
    image = nib.Nifti1Image(((head - 100) * 4).astype(dtype), GRID.affine, header, dtype=dtype[1:])
    image.header.set_slope_inter(0.25, 100)
    assert_scan_equals(read_scan(save_image(image)), head)


def test_negative_padding_ringing_and_offset_are_removed(head, save_image):
    padded = np.where(head > 0, head, -1024).astype(np.float32)
    ringing = np.where(head > 0, head, -5 * (np.indices(head.shape).sum(axis=0) % 3 == 0)).astype(np.float32)
    for values in (padded, ringing):
        assert_scan_equals(read_scan(save_image(values)), head)
    smoothed = ndimage.gaussian_filter(head, 1)
    for offset in (20, 100, 400):
        assert_scan_equals(read_scan(save_image(smoothed - offset)), smoothed)


@pytest.mark.parametrize(("unit", "mm_per_unit"), [("meter", 1000), ("micron", 0.001)])
def test_units_are_converted_to_millimeters(head, save_image, unit, mm_per_unit):
    image = nib.Nifti1Image(head, np.diag([1 / mm_per_unit] * 3 + [1]) @ GRID.affine)
    with pytest.raises(ScanError, match="not the size of a head"):
        read_scan(save_image(image))
    image.header.set_xyzt_units(unit)
    assert_scan_equals(read_scan(save_image(image)), head)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (np.zeros_like, "every voxel is zero"),
        (lambda head: np.full_like(head, np.nan), "every voxel is zero"),
        (lambda head: head[:, :, 13:14], "single slice"),
        (lambda head: head.astype(np.complex64), "complex"),
    ],
)
def test_invalid_content_is_rejected(head, save_image, transform, message):
    with pytest.raises(ScanError, match=message):
        read_scan(save_image(transform(head)))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.mgz"])
@pytest.mark.parametrize("fraction", [0, 0.002, 0.5, 0.99])
def test_truncated_file_is_rejected(head, save_image, name, fraction):
    path = save_image(head, name)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ScanError, match=f"{name}.*truncated"):
        read_scan(path)


def test_bit_flip_is_detected_or_harmless(head, save_image):
    path, rng = save_image(head), np.random.default_rng(1)
    content = path.read_bytes()
    for offset in rng.integers(30, len(content), 40):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 0x10]) + content[offset + 1 :])
        with suppress(ScanError):  # A few bits of a compressed stream do not affect its content.
            assert_scan_equals(read_scan(path), head)


def test_missing_and_non_image_files_are_rejected(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    for name, message in (("a.nii", "missing"), ("", "directory"), ("notes.txt", "not a NIfTI")):
        with pytest.raises(ScanError, match=message):
            read_scan(tmp_path / name)


@pytest.mark.parametrize(("axis_length", "message"), [(30_000, "exceeds the limit"), (660, "truncated")])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_oversized_header_is_rejected_without_allocation(tmp_path, axis_length, message, name):
    header = nib.Nifti1Header()
    header.set_data_shape((axis_length,) * 3)
    header.set_sform(np.diag([0.3, 0.3, 0.3, 1]), code=1)
    content = header.binaryblock + bytes(1000)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    tracemalloc.start()
    with pytest.raises(ScanError, match=message):
        read_scan(tmp_path / name)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30e6


def test_labels_keep_dtype_in_round_trip(save_image):
    labels = Volume(
        np.arange(np.prod(GRID.shape), dtype=np.int32).reshape(GRID.shape), Grid(GRID.shape, make_rotated_affine(20))
    )
    volume = read_volume(save_image(to_nifti_image(labels)))
    assert volume.values.dtype == np.int32
    np.testing.assert_array_equal(volume.values, labels.values)
    np.testing.assert_allclose(volume.grid.affine, labels.grid.affine, atol=1e-4)
