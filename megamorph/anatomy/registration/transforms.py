"""Transforms of coordinates and images between scans, the template and MNI space.

A space is identified by its registration to the template, and None identifies the template's own space.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from megamorph.anatomy.atlas import load_atlas_map
from megamorph.anatomy.registration.nonlinear import Registration, register_to_template
from megamorph.anatomy.registration.template import Template
from megamorph.anatomy.segmentation.tissue_maps import Segmentation, segment_scan
from megamorph.geometry import Grid, Volume
from megamorph.geometry.displacement import displace_points, inverse_displace_points
from megamorph.geometry.grid import transform_points
from megamorph.geometry.interpolation import sample_points
from megamorph.geometry.simd import pad_to_float4

_SLAB_VOXEL_COUNT = 1 << 20  # limits the memory of the coordinate arrays


def register_atlas(template: Template) -> Registration:
    """Register the ICBM152 head to `template`. The result identifies MNI space."""
    return register_to_template(_segment_atlas(), template)


@cache
def _segment_atlas() -> Segmentation:
    return segment_scan(load_atlas_map("T1w"))


def compute_coordinate_map(
    template: Template, source: Registration | None, target: Registration | None, grid: Grid
) -> Volume:
    """Return the `source` world coordinates, with shape (X, Y, Z, 3), of each voxel of a `grid` in `target` space."""
    out = np.empty((*grid.shape, 3), np.float32)
    for slab, points, _ in _iterate_slabs(template, source, target, grid):
        out[slab] = points
    return Volume(out, grid)


def compute_deformation(registration: Registration, template: Template) -> Volume:
    """Return the scan world coordinates of each template voxel, including the affine transform."""
    return compute_coordinate_map(template, registration, None, template.grid)


def apply_transform(
    image: Volume,
    template: Template,
    source: Registration | None,
    target: Registration | None,
    grid: Grid,
    *,
    is_label_image: bool = False,
    modulate: bool = False,
) -> Volume:
    """Resample an `image` in `source` space onto a `grid` in `target` space, with zero outside its field of view.

    A label image is resampled by nearest neighbour and keeps its data type. `modulate` multiplies the result by the
    Jacobian determinant, which preserves the image's integral.
    """
    values = image.values.reshape(*image.grid.shape, -1)
    channel_count = values.shape[3]
    group_starts = () if is_label_image else range(0, channel_count, 4)
    channel_groups = [Volume(pad_to_float4(values[..., start : start + 4]), image.grid) for start in group_starts]
    out = np.zeros((*grid.shape, channel_count), values.dtype if is_label_image and not modulate else np.float32)
    for slab, points, jacobians in _iterate_slabs(template, source, target, grid):
        is_inside = image.grid.contains_points(points)
        if is_label_image:
            voxels = np.floor(transform_points(image.grid.inverse_affine, points[is_inside]) + 0.5).astype(int)
            samples = values[tuple(voxels.clip(0, np.array(image.grid.shape) - 1).T)]
        else:
            group_samples = [sample_points(group, pad_to_float4(points[is_inside])) for group in channel_groups]
            samples = np.concatenate(group_samples, axis=1)[:, :channel_count]
        out[slab][is_inside] = samples * jacobians[is_inside, None] if modulate else samples
    return Volume(out.reshape(*grid.shape, *image.values.shape[3:]), grid)


def compute_regional_volumes(
    atlas: Volume,
    segmentation: Segmentation,
    registration: Registration,
    template: Template,
    mni_registration: Registration,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-zero labels of an `atlas` in MNI space, and each one's three tissue volumes in a scan, in ml.

    The labels are resampled onto the scan's own voxels, so the regional volumes sum to the scan's tissue volumes.
    """
    labels, label_indices = np.unique(np.append(atlas.values, 0), return_inverse=True)
    background_index = label_indices[-1]
    # Offset the indices so that the background is 0, the fill value outside the atlas's field of view.
    regions = Volume((label_indices[:-1] - background_index).astype(np.int32).reshape(atlas.grid.shape), atlas.grid)
    maps = segmentation.maps
    warped = apply_transform(regions, template, mni_registration, registration, maps.grid, is_label_image=True)
    warped_indices = warped.values.ravel() + background_index
    totals = [np.bincount(warped_indices, maps.values[..., channel].ravel(), len(labels)) for channel in range(3)]
    return labels[labels != 0], np.stack(totals, axis=1)[labels != 0] * maps.grid.voxel_mm3 / 255_000


def _iterate_slabs(
    template: Template, source: Registration | None, target: Registration | None, grid: Grid
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield each slab of a `grid` in `target` space, with its `source` world coordinates and Jacobian determinants."""
    slab_size = max(_SLAB_VOXEL_COUNT // (grid.shape[1] * grid.shape[2]), 1)
    for start in range(0, grid.shape[0], slab_size):
        stop = min(start + slab_size, grid.shape[0])
        points = grid.select_box((start, 0, 0), (stop, *grid.shape[1:])).compute_coordinates()
        jacobians = np.ones(points.shape[:3], np.float32)
        if target is not None:
            points = transform_points(np.linalg.inv(target.affine), points)
            displaced = inverse_displace_points(target.get_displacement(template), pad_to_float4(points))
            points = displaced[..., :3]
            jacobians /= displaced[..., 3] * abs(np.linalg.det(target.affine))
        if source is not None:
            displaced = displace_points(source.get_displacement(template), pad_to_float4(points))
            points = transform_points(source.affine, displaced[..., :3])
            jacobians *= displaced[..., 3] * abs(np.linalg.det(source.affine))
        yield slice(start, stop), points, jacobians
