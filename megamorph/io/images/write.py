"""Conversion of volumes and deformations to NIfTI images, and writing them to a path or a URL."""

import os

import nibabel as nib
import numpy as np
from isal import igzip

from megamorph._utils.types import Location
from megamorph.exceptions import MegamorphError
from megamorph.geometry import Grid, Volume
from megamorph.io.files import write_file

_RAS_TO_LPS = np.array([-1, -1, 1], np.float32)


def to_nifti_image(volume: Volume, itk_correction: np.ndarray | None = None) -> nib.Nifti1Image:
    """Convert a volume to a NIfTI image in millimeters. Booleans become uint8.

    With a scan's `itk_correction`, the qform puts the image where ITK puts that scan.
    """
    values = volume.values.astype(np.uint8) if volume.values.dtype == bool else volume.values
    image = nib.Nifti1Image(values, volume.grid.affine, dtype=values.dtype)
    if itk_correction is not None:
        image.set_qform(itk_correction @ volume.grid.affine, code="scanner")
    # A qform cannot represent shear, and one that differed from the sform would mislead tools that prefer it.
    elif np.allclose(image.header.get_qform(), volume.grid.affine, atol=1e-4):
        image.set_qform(volume.grid.affine, code="aligned")
    image.header.set_xyzt_units("mm")
    return image


def to_itk_displacement_field(
    positions: Volume, *, input_correction: np.ndarray | None = None, output_correction: np.ndarray | None = None
) -> nib.Nifti1Image:
    """Convert the input-space position of each output voxel to the LPS displacement field that ITK and ANTs read.

    The corrections are the `itk_correction` of the scans that define the input space and the output space.
    """
    values, grid = positions.values, positions.grid
    if input_correction is not None:
        values = nib.affines.apply_affine(input_correction, values).astype(values.dtype)
    if output_correction is not None:
        grid = Grid(grid.shape, output_correction @ grid.affine)
    displacement = (values - grid.compute_coordinates()) * _RAS_TO_LPS
    image = to_nifti_image(Volume(displacement[:, :, :, None], grid))
    image.header.set_intent("vector")
    return image


def check_nifti_name(location: Location) -> None:
    if not os.fspath(location).endswith((".nii", ".nii.gz")):
        raise MegamorphError(f"The name of an output image must end in .nii or .nii.gz; got {str(location)!r}.")


def save_image(image: nib.Nifti1Image, location: Location) -> None:
    """Write an image atomically, compressed if `location` ends in .gz."""
    check_nifti_name(location)
    content = image.to_bytes()
    write_file(location, igzip.compress(content, 1, mtime=0) if os.fspath(location).endswith(".gz") else content)
