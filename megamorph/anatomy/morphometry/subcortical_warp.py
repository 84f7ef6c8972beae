"""A local registration of the atlas's T1 image to a scan, around the nuclei and the ventricles.

It corrects what the path through the template misses: that path is coarser, and its tissue maps do not show the
boundaries between nuclei. The images are matched by local contrast, because a nucleus's intensity varies with the
scanner and with age.
"""

from functools import cache

import numpy as np
from scipy import ndimage

from megamorph.anatomy.atlas import make_mesh
from megamorph.anatomy.morphometry.label_atlas import load_label_atlas, load_subcortical_image
from megamorph.anatomy.morphometry.labels import RIGHT_LABELS, SUBCORTICAL_STRUCTURES
from megamorph.geometry import Volume
from megamorph.geometry.interpolation import sample_points
from megamorph.geometry.lddmm.data_term import DataTerm, MovingImage, RunLengthMask
from megamorph.geometry.lddmm.optimizer import optimize_velocity
from megamorph.geometry.lddmm.regularizer import Regularizer
from megamorph.geometry.lddmm.shooting import shoot_geodesic
from megamorph.geometry.simd import pad_to_float4
from megamorph.geometry.smoothing import interpolate_along_axes, smooth_volume

_MIN_VOXEL_MM = 1.25
_MARGIN_MM = 6
_CONTRAST_FWHM_VOXELS = 4.5
_MESH_SPACING_VOXELS = 2.4
_MIN_STD = 0.025  # on the scale of the intensity channel; weaker contrast is mostly noise
_REGULARIZER = Regularizer(absolute=1e-3, membrane=0.008, bending=0.02, volume=0.02)
_DATA_WEIGHTS = (0.02, 0.025, 0.03, 0.04, 0.05)
_TIME_STEP_COUNT = 2
_EXPANSION_FWHM_MM = 8


@cache
def compute_subcortical_distance() -> Volume:
    """Return the distance in mm from `SUBCORTICAL_STRUCTURES`, on a 2 mm grid that covers the subcortical image."""
    atlas, grid = load_label_atlas().subsample_to_spacing(2), load_subcortical_image().grid.with_spacing(2)
    labels = [*SUBCORTICAL_STRUCTURES, *(RIGHT_LABELS.get(label, label) for label in SUBCORTICAL_STRUCTURES)]
    distances = ndimage.distance_transform_edt(~np.isin(atlas.values, labels), atlas.grid.voxel_mm)
    return interpolate_along_axes(Volume(distances.astype(np.float32), atlas.grid), grid)


def fit_subcortical_warp(image: Volume, scan_coordinates: Volume) -> Volume:
    """Return the displacement in MNI space that must precede `scan_coordinates` for the atlas to match `image`.

    `image` is the scan's intensity channel, from 0 to 1. `scan_coordinates` maps MNI space to the scan's world space.
    """
    # Quantized, so that scans share the cached data term.
    data_term = _make_data_term(max(round(1.5 * image.grid.voxel_mm3 ** (1 / 3)) / 2, _MIN_VOXEL_MM))
    grid, mesh = data_term.fixed_image.grid, data_term.mesh
    padded = Volume(pad_to_float4(image.values[..., None]), image.grid)
    warped = sample_points(padded, interpolate_along_axes(scan_coordinates, grid).values)[..., 0]
    velocity = optimize_velocity(
        data_term,
        MovingImage(_normalize_contrast(Volume(np.ascontiguousarray(warped), grid)), grid),
        _REGULARIZER,
        np.zeros((*mesh.shape, 4), np.float32),
        time_step_count=_TIME_STEP_COUNT,
        data_weights=_DATA_WEIGHTS,
    )
    return shoot_geodesic(velocity, mesh, _REGULARIZER, _TIME_STEP_COUNT)


def compute_expansion(atlas_coordinates: Volume, affine: np.ndarray) -> np.ndarray:
    """Return the smoothed ratio of a scan's local volume to the atlas's, without the head size in its `affine`."""
    grid = atlas_coordinates.grid
    dx, dy, dz = np.gradient(atlas_coordinates.values[..., :3], axis=(0, 1, 2))
    determinants = np.einsum("...i,...i", dx, np.cross(dy, dz)) * float(
        np.linalg.det(affine) / np.linalg.det(grid.affine)
    )
    return np.asarray(1 / smooth_volume(Volume(determinants, grid), _EXPANSION_FWHM_MM).values.clip(0.1))


@cache
def _make_data_term(voxel_mm: float) -> DataTerm:
    atlas = load_subcortical_image()
    grid = atlas.grid.with_spacing(voxel_mm)
    image = smooth_volume(Volume(atlas.values / np.float32(255), atlas.grid), voxel_mm, grid)
    mask = Volume(interpolate_along_axes(compute_subcortical_distance(), grid).values < _MARGIN_MM, grid)
    mesh = make_mesh(grid, _MESH_SPACING_VOXELS * voxel_mm)
    return DataTerm(_normalize_contrast(image), RunLengthMask(mask), np.array([1.0, 0, 0, 0]), mesh)


def _normalize_contrast(image: Volume) -> Volume:
    """Return the local z-score in the first of four channels. Its squared difference is a local correlation."""
    fwhm_mm = _CONTRAST_FWHM_VOXELS * float(image.grid.voxel_mm[0])
    residuals = image.values - smooth_volume(image, fwhm_mm).values
    variances = smooth_volume(Volume(np.square(residuals), image.grid), fwhm_mm).values
    return Volume(pad_to_float4((residuals / np.sqrt(variances + _MIN_STD**2))[..., None]), image.grid)
