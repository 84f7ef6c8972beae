"""Resampling of label images through a coordinate map."""

import numpy as np
from scipy import ndimage

from megamorph._utils.jit import jit
from megamorph.anatomy.registration.nonlinear import Registration
from megamorph.anatomy.registration.template import Template
from megamorph.anatomy.registration.transforms import compute_coordinate_map
from megamorph.geometry import Grid, Volume
from megamorph.geometry.interpolation import interpolate_voxel
from megamorph.geometry.simd import (
    apply_affine,
    make_float4,
    max_lanes,
    min_lanes,
    pack_affine,
    pad_to_float4,
    to_indices,
)

_MIN_COORDINATE_SPACING_MM = 2.5


def compute_smooth_coordinate_map(
    template: Template, source: Registration | None, target: Registration | None, grid: Grid
) -> Volume:
    """Return `compute_coordinate_map` with four channels, on a grid over `grid` that is no finer than the warps."""
    coarse_grid = grid.with_spacing(np.maximum(grid.voxel_mm, _MIN_COORDINATE_SPACING_MM)).add_border(1)
    return Volume(pad_to_float4(compute_coordinate_map(template, source, target, coarse_grid).values), coarse_grid)


def resample_labels(labels: Volume, grid: Grid) -> Volume:
    """Resample `labels` by nearest neighbour, to a `grid` in the same world space."""
    transform = labels.grid.inverse_affine @ grid.affine
    values = ndimage.affine_transform(labels.values, transform, 0, grid.shape, order=0, mode="grid-constant")
    return Volume(values, grid)


def warp_labels(labels: Volume, coordinates: Volume, grid: Grid) -> Volume:
    """Resample uint16 `labels` onto `grid` by nearest neighbour, repeating the edge beyond their field of view.

    `coordinates` has four channels, and maps the world space of `grid` to that of `labels`. It may be coarser.
    """
    out = np.empty(grid.shape, np.uint16)
    values = labels.values.view()
    values.setflags(write=False)  # so that one compiled signature serves all callers
    to_coordinate_voxels = pack_affine(coordinates.grid.inverse_affine @ grid.affine)
    _fill_nearest_labels(values, pack_affine(labels.grid.inverse_affine), coordinates.values, to_coordinate_voxels, out)
    return Volume(out, grid)


@jit
def _fill_nearest_labels(
    labels: np.ndarray,
    to_label_voxels: np.ndarray,
    coordinates: np.ndarray,
    to_coordinate_voxels: np.ndarray,
    out: np.ndarray,
) -> None:
    max_indices = make_float4(labels.shape[0] - 1, labels.shape[1] - 1, labels.shape[2] - 1, 0)
    for x in range(out.shape[0]):
        for y in range(out.shape[1]):
            for z in range(out.shape[2]):
                point = interpolate_voxel(coordinates, apply_affine(to_coordinate_voxels, make_float4(x, y, z, 0)))
                position = apply_affine(to_label_voxels, point) + 0.5
                i, j, k = to_indices(min_lanes(max_lanes(position, 0), max_indices))
                out[x, y, z] = labels[i, j, k]
