"""Cortical thickness, area and curvature at closely spaced samples of a scan's white surface.

A ray leaves each sample along the normal, through the image of `tissue_levels`. It ends in CSF, before dura or a
vessel, or where it becomes nearer to the opposite bank of a sulcus. The thickness is the integral of the tissue
fraction over the distance from the white surface, so CSF is subtracted even where it is much thinner than a voxel.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from megamorph._utils.jit import jit, jit_inline
from megamorph.anatomy.morphometry.labels import CORTICAL_REGIONS
from megamorph.anatomy.morphometry.tissue_levels import GM_LEVEL, WM_LEVEL, compute_tissue_levels, get_fixed_levels
from megamorph.anatomy.segmentation.atlas_regions import apply_ramp
from megamorph.geometry import Volume
from megamorph.geometry.interpolation import interpolate_scalar
from megamorph.geometry.isosurface import Isosurface, compute_sample_distance, find_nearest_samples, sample_isosurface
from megamorph.geometry.simd import (
    Float4,
    apply_affine,
    apply_linear,
    load_float4,
    max_lanes,
    pack_affine,
    to_indices,
)
from megamorph.geometry.smoothing import smooth_volume

_FIRST_CORTICAL_LABEL = min(CORTICAL_REGIONS)
_WHITE_SURFACE_LEVEL = (GM_LEVEL + WM_LEVEL) / 2
_NORMAL_FWHM_MM = 2.5
_MAX_THICKNESS_MM, _MAX_RAY_MM = 5.0, 7.0
_MAX_CSF_LEVEL = 0.03
_MIN_PROPAGATION_LEVEL = 0.1  # A bank that is beyond darker CSF than this does not limit a ray.
# The level rises by this much from a minimum below `_MAX_DIP_LEVEL` only in another tissue: dura, a vessel or a bank.
_MIN_RISE, _MAX_DIP_LEVEL = 0.04, 0.97
_MIN_DISTANCE_SLOPE = 0.2  # of the distance from the white surface along a ray, before the middle of the sulcus
# Banks may differ in thickness, so a darker point may end the ray instead of the middle, at this cost in level per mm.
_OFFSET_COST_PER_MM, _MAX_OFFSET_MM = 0.1, 1.5

# A sample has half its weight at this curvature in 1/mm, because blur displaces a surface in proportion to it.
_HALF_WEIGHT_CURVATURE = 0.15
# Its weight rises from 0 to 1 as its ray reaches pure grey matter, which one in a perivascular space does not.
_WEIGHT_RAMP_LEVELS = (1.3, 1.1)
_WEIGHT_RAMP_THICKNESS_MM = (0.5, 1.0)  # Partial volume of white matter with CSF resembles so thin a cortex.
_MIN_COMPONENT_AREA_MM2 = 1000  # A smaller piece of white matter that touches no other may be a bright vessel.
_INTERIOR_WEIGHT = 0.02  # on a nucleus, where the surface follows a label and not the image


@dataclass(frozen=True, eq=False)
class CorticalSamples:
    """Points on the white surface beneath the cortex, about 1.5 for each mm² of a 1 mm scan."""

    points: np.ndarray  # (N, 3) world coordinates
    normals: np.ndarray  # (N, 3), outward
    labels: np.ndarray
    areas: np.ndarray  # in mm²
    mean_curvatures: np.ndarray  # in 1/mm, positive on a gyrus
    thickness: np.ndarray  # in mm
    weights: np.ndarray  # in a mean of `thickness`: the area times the reliability, which is from 0 to 1


def measure_cortex(maps: Volume, labels: np.ndarray) -> CorticalSamples:
    """Measure the cortex in the uint8 tissue `maps` of a segmentation, given the built-in `labels` of their voxels."""
    levels = compute_tissue_levels(maps, labels)
    surface = sample_isosurface(levels, _WHITE_SURFACE_LEVEL, smooth_volume(levels, _NORMAL_FWHM_MM).values)
    inner_labels, outer_labels = _find_adjacent_labels(
        surface.points, surface.normals, labels, pack_affine(maps.grid.inverse_affine), maps.grid.voxel_mm.max()
    )
    indices = np.flatnonzero(outer_labels >= _FIRST_CORTICAL_LABEL)
    is_gm = Volume((levels.values > _MIN_PROPAGATION_LEVEL) & (levels.values <= _WHITE_SURFACE_LEVEL), levels.grid)
    thickness, min_levels = _trace_rays(
        levels.values,
        pack_affine(levels.grid.inverse_affine),
        surface.points,
        surface.normals,
        find_nearest_samples(surface, is_gm, _MAX_THICKNESS_MM),
        indices,
        np.float32(levels.grid.voxel_mm.mean() / 2),
    )
    points, normals = surface.points.take(indices, axis=0)[:, :3], surface.normals.take(indices, axis=0)[:, :3]
    areas, curvatures = surface.areas[indices], surface.mean_curvatures[indices]
    weights = areas / (1 + (curvatures / _HALF_WEIGHT_CURVATURE) ** 2)
    weights *= apply_ramp(min_levels, *_WEIGHT_RAMP_LEVELS) * apply_ramp(thickness, *_WEIGHT_RAMP_THICKNESS_MM)
    weights *= _compute_component_areas(levels, surface)[indices] >= _MIN_COMPONENT_AREA_MM2
    weights *= maps.grid.contains_points(points + normals * thickness[:, None])  # Beyond it, edge values repeat.
    weights[get_fixed_levels()[inner_labels[indices]] == WM_LEVEL] *= _INTERIOR_WEIGHT
    return CorticalSamples(
        points=points,
        normals=normals,
        labels=outer_labels[indices],
        areas=areas,
        mean_curvatures=curvatures,
        thickness=np.minimum(thickness, _MAX_THICKNESS_MM),
        weights=weights,
    )


def _compute_component_areas(levels: Volume, surface: Isosurface) -> np.ndarray:
    """Return, for each sample, the area of the connected component of white matter that it bounds."""
    components, _ = ndimage.label(levels.values > _WHITE_SURFACE_LEVEL, np.ones((3, 3, 3)))
    sample_components = components.take(surface.voxel_indices[:, 0])
    return np.asarray(np.bincount(sample_components, surface.areas)[sample_components])


@jit_inline
def _get_label(labels: np.ndarray, position: Float4) -> np.int64:
    x, y, z = to_indices(max_lanes(position + 0.5, 0))
    nx, ny, nz = labels.shape
    return np.int64(labels[min(x, nx - 1), min(y, ny - 1), min(z, nz - 1)])


@jit
def _find_adjacent_labels(
    points: np.ndarray, normals: np.ndarray, labels: np.ndarray, to_voxels: np.ndarray, voxel_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the label behind each point, and the first cortical one within two voxels along its normal, if any."""
    inner_labels, outer_labels = np.empty(len(points), labels.dtype), np.empty(len(points), labels.dtype)
    for index in range(len(points)):
        origin = apply_affine(to_voxels, load_float4(points, index))
        step = apply_linear(to_voxels, load_float4(normals, index)) * voxel_mm
        inner_labels[index] = _get_label(labels, origin - step * 0.8)
        for distance in (0.5, 1.0, 1.5, 2.0):
            outer_labels[index] = _get_label(labels, origin + step * distance)
            if outer_labels[index] >= _FIRST_CORTICAL_LABEL:
                break
    return inner_labels, outer_labels


@jit
def _trace_rays(
    levels: np.ndarray,
    to_voxels: np.ndarray,
    points: np.ndarray,
    normals: np.ndarray,
    nearest_indices: np.ndarray,
    sample_indices: np.ndarray,
    step_mm: np.float32,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the thickness and the ray's lowest level at `sample_indices`. Positions along a ray are in steps."""
    thickness, min_levels = np.empty(len(sample_indices), np.float32), np.empty(len(sample_indices), np.float32)
    max_step_count = int(_MAX_RAY_MM / step_mm) + 1
    profile, depths = np.empty(max_step_count + 1, np.float32), np.empty(max_step_count + 1, np.float32)
    profile[0], depths[0] = _WHITE_SURFACE_LEVEL, 0
    for out_index, sample_index in enumerate(sample_indices):
        origin, step = load_float4(points, sample_index), load_float4(normals, sample_index) * step_mm
        voxel_origin, voxel_step = apply_affine(to_voxels, origin), apply_linear(to_voxels, step)
        middle, min_level = np.inf, profile[0]
        for last in range(1, max_step_count + 1):
            position = voxel_origin + voxel_step * last
            level = profile[last] = interpolate_scalar(levels, position)
            depths[last] = depths[last - 1] + step_mm
            if middle == np.inf:
                depth = compute_sample_distance(points, nearest_indices, position, origin + step * last, depths[last])
                slope = (depth - depths[last - 1]) / step_mm
                if slope >= _MIN_DISTANCE_SLOPE:
                    depths[last] = depth
                elif last > 1 and slope < -0.5:  # The distance has a peak with unit slopes in the last two steps.
                    middle = min(max(last - 1 + (depth - depths[last - 2]) / (2 * step_mm), last - 1.5), last)
                    if middle < last - 1:
                        depths[last - 1] = depths[last - 2] + step_mm
                        depths[last] = depths[last - 1] + step_mm
                else:
                    middle = last - 1 + (slope + 1) / 2
            min_level = min(min_level, level)
            is_past_dip = level > min_level + _MIN_RISE and min_level < _MAX_DIP_LEVEL
            if level < _MAX_CSF_LEVEL or is_past_dip or (last - middle) * step_mm > _MAX_OFFSET_MM:
                break
        thickness[out_index] = _integrate_tissue(profile, depths, _find_ray_end(profile, last, middle, step_mm))
        min_levels[out_index] = min_level
    return thickness, min_levels


@jit_inline
def _find_ray_end(profile: np.ndarray, last: int, middle: float, step_mm: np.float32) -> float:
    """Return the position of least cost: the level, plus a penalty for the offset from the `middle` of the sulcus."""
    end = min(middle, last)
    lower = min(int(end), last - 1)
    min_cost, best = min(profile[lower] + (profile[lower + 1] - profile[lower]) * (end - lower), 1), 0
    for index in range(1, last + 1):
        offset_mm = 0 if middle == np.inf else abs(index - middle) * step_mm
        cost = min(profile[index], 1) + _OFFSET_COST_PER_MM * offset_mm
        if cost < min_cost:
            min_cost, best = cost, index
    if best in (0, last):
        return last if best else end
    before, after = profile[best - 1] - profile[best], profile[best + 1] - profile[best]
    return float(best + min(max((before - after) / (2 * max(before + after, 1e-4)), -0.5), 0.5))


@jit_inline
def _integrate_tissue(profile: np.ndarray, depths: np.ndarray, end: float) -> float:
    total = 0.0
    for index in range(int(np.ceil(end))):
        weight = min(end - index, 1)
        level = profile[index] + (profile[index + 1] - profile[index]) * weight / 2
        total += weight * (depths[index + 1] - depths[index]) * min(max(level, 0), 1)
    return total
