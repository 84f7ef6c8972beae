"""The bundled ICBM152 atlas, and grids and masks in its (MNI) space."""

from functools import cache
from importlib.resources import files

import nibabel as nib
import numpy as np
from scipy import fft, ndimage

from megamorph.geometry import Grid, Volume
from megamorph.geometry.interpolation import resample_scalar_volume

_GRID_EXTENT_MM = (168, 216, 180)
_GRID_CENTER = (0, -18, 3)
_DISTANCE_BORDER_VOXELS = 12


@cache
def load_atlas_map(name: str) -> Volume:
    """Load "T1w", "gm", "wm", "csf", "brain_mask" or "head_mask", with 2 mm voxels and values from 0 to 1."""
    image = nib.Nifti1Image.from_filename(str(files("megamorph.anatomy") / "icbm152" / f"{name}.nii.gz"))
    values = np.ascontiguousarray(image.get_fdata(dtype=np.float32).clip(0, 1))
    values.setflags(write=False)
    return Volume(values, Grid(values.shape, image.affine))


@cache
def compute_brain_distance() -> Volume:
    """Return the signed distance in millimetres to the boundary of the atlas's brain mask, negative inside."""
    mask = load_atlas_map("brain_mask")
    is_inside = np.pad(mask.values > 0.5, _DISTANCE_BORDER_VOXELS)
    spacing = mask.grid.voxel_mm
    outward = ndimage.distance_transform_edt(~is_inside, spacing) - spacing[0] / 2
    inward = ndimage.distance_transform_edt(is_inside, spacing) - spacing[0] / 2
    distance = ndimage.gaussian_filter(np.where(is_inside, -inward, outward), 0.8, output=np.float32)
    return Volume(distance, mask.grid.add_border(_DISTANCE_BORDER_VOXELS))


@cache
def load_tissue_priors() -> Volume:
    """Return four channels: the probabilities of CSF, grey and white matter, and the signed distance to the brain."""
    distance = compute_brain_distance()
    gm, wm = (resample_scalar_volume(load_atlas_map(name), distance.grid).values for name in ("gm", "wm"))
    return Volume(np.stack([(1 - gm - wm).clip(0), gm, wm, distance.values], -1), distance.grid)


def make_atlas_grid(voxel_mm: float) -> Grid:
    """Create a grid in MNI space that contains the brain, with a margin in which periodic fields decay."""
    return Grid.from_center(np.ceil(np.array(_GRID_EXTENT_MM) / voxel_mm - 1e-6).astype(int), voxel_mm, _GRID_CENTER)


def make_mesh(grid: Grid, spacing_mm: float) -> Grid:
    """Create a grid of about `spacing_mm` over the same field of view, with a shape that is efficient for FFTs."""
    return grid.with_shape([fft.next_fast_len(size) for size in grid.with_spacing(spacing_mm).shape])


def make_brain_mask(grid: Grid, margin_mm: float) -> Volume:
    """Return the atlas's brain mask, dilated by `margin_mm`, on a `grid` in MNI space."""
    return Volume(resample_scalar_volume(compute_brain_distance(), grid).values < margin_mm, grid)
