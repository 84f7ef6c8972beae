"""Tests of headers whose coordinate systems disagree, and of the files that an image consists of."""

import gzip
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from megamorph import Study
from megamorph.exceptions import ScanError
from megamorph.geometry import Volume
from megamorph.io.images.read import read_scan, read_volume
from megamorph.io.images.source import get_image_signature
from megamorph.io.images.write import to_itk_displacement_field, to_nifti_image
from megamorph.pipeline.scan_maps import find_itk_correction

RIGID_AFFINE = nib.affines.from_matvec(Rotation.from_euler("xz", [12, 5], degrees=True).as_matrix(), [4, -9, 20])
SCALING_AFFINE = np.diag([1.1, 1.05, 1.2, 1])


def make_image(volume, sform_change, sform_code, qform_code=1):
    image = nib.Nifti1Image(volume.values, None)
    image.header.set_qform(volume.grid.affine, code=qform_code)
    image.header.set_sform(sform_change @ volume.grid.affine, code=sform_code)
    return image


@pytest.mark.parametrize("flag", [0, -1])
def test_mgh_without_orientation_is_rejected(tmp_path, noise_volume, flag):
    content = nib.MGHImage(noise_volume.values.astype(np.float32), noise_volume.grid.affine).to_bytes()
    (tmp_path / "a.mgh").write_bytes(content[:28] + flag.to_bytes(2, signed=True) + content[30:])
    with pytest.raises(ScanError, match="which side is left"):
        read_scan(tmp_path / "a.mgh")


@pytest.mark.parametrize(("sform_code", "qform_code"), [(4, 1), (2, 1), (1, 1), (4, 0)])
def test_sform_scaled_to_template_keeps_native_volume(noise_volume, sform_code, qform_code):
    image = make_image(noise_volume, SCALING_AFFINE, sform_code, qform_code)
    scan = read_scan(image)
    np.testing.assert_allclose(scan.volume.grid.voxel_mm, [12, 13, 14], rtol=1e-5)
    np.testing.assert_array_equal(read_volume(image).grid.affine, scan.volume.grid.affine)
    np.testing.assert_allclose(read_volume(image, is_native=False).grid.voxel_mm, [13.2, 13.65, 16.8], rtol=1e-5)


@pytest.mark.parametrize(("sform_code", "itk_change"), [(2, np.eye(4)), (1, RIGID_AFFINE)])
def test_itk_fields_use_the_form_that_itk_reads(noise_volume, sform_code, itk_change):
    scan = read_scan(make_image(noise_volume, RIGID_AFFINE, sform_code))
    grid, correction = scan.original_grid, scan.itk_correction
    itk_affine = itk_change @ noise_volume.grid.affine
    itk_positions = nib.affines.apply_affine(itk_affine, np.moveaxis(np.indices(grid.shape), 0, -1))
    identity = Volume(grid.compute_coordinates(), grid)
    for keyword, expected in (("input_correction", itk_positions), ("output_correction", identity.values)):
        field = to_itk_displacement_field(identity, **{keyword: correction})
        origins = nib.affines.apply_affine(field.get_qform(), np.moveaxis(np.indices(grid.shape), 0, -1))
        np.testing.assert_allclose(origins + field.get_fdata()[:, :, :, 0] * [-1, -1, 1], expected, atol=1e-3)
    np.testing.assert_allclose(field.get_qform(), itk_affine, atol=1e-3)
    exported = to_nifti_image(scan.volume, correction)
    np.testing.assert_allclose(exported.get_qform(), itk_affine, atol=1e-3)
    np.testing.assert_allclose(read_volume(exported).grid.affine, grid.affine, atol=1e-3)


def test_itk_takes_directions_from_scaled_scanner_sform(noise_volume):
    scan = read_scan(make_image(noise_volume, RIGID_AFFINE @ SCALING_AFFINE, 1))
    np.testing.assert_allclose(scan.itk_correction[:3, :3], RIGID_AFFINE[:3, :3], atol=1e-5)


def test_header_extension_is_not_loaded(tmp_path, noise_volume):
    image = to_nifti_image(noise_volume)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"x" * 50_000_000))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(image.to_bytes(), 1))
    tracemalloc.start()
    scan = read_scan(tmp_path / "a.nii.gz")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(scan.volume.values, noise_volume.values)
    assert peak_bytes < 30e6


@pytest.mark.parametrize(("named", "changed"), [("hdr", "img"), ("img", "hdr"), ("img", "mat")])
def test_signature_covers_every_file_of_pair(make_files, named, changed):
    root = make_files("a.hdr", "a.img", "a.mat")
    signature = get_image_signature(f"{root}/a.{named}")
    (root / f"a.{changed}").write_text("other")
    assert get_image_signature(f"{root}/a.{named}") not in (signature, None)


def test_study_keeps_itk_correction_without_source_file(tmp_path, noise_volume):
    make_image(noise_volume, RIGID_AFFINE, 2).to_filename(tmp_path / "a.nii")
    study = Study(tmp_path / "study.zarr", workers=1)
    study.ingest(tmp_path / "a.nii")
    snapshot = study.context.read_snapshot()
    del snapshot.scan_statuses["a"].get_details("ingest")["itk_correction"]  # As in a record of format 1.
    np.testing.assert_allclose(find_itk_correction(snapshot, "a") @ RIGID_AFFINE, np.eye(4), atol=1e-4)
    (tmp_path / "a.nii").unlink()
    correction = find_itk_correction(study.context.read_snapshot(), "a")
    np.testing.assert_allclose(correction @ RIGID_AFFINE, np.eye(4), atol=1e-4)
