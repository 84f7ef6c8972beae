"""Measures of the artefacts that follow a scan's voxel axes: ghosts from motion, and thick slices.

Each function returns its measure and the anatomical direction of the worst axis. `affine` maps the atlas to the scan.
"""

import numpy as np
from scipy import ndimage

from megamorph.anatomy.atlas import compute_brain_distance
from megamorph.geometry import Grid, Volume
from megamorph.geometry.grid import transform_points
from megamorph.geometry.interpolation import resample_scalar_volume

_DIRECTIONS = ("left-right", "anterior-posterior", "superior-inferior")
_AIR_SPACING_MM = 4
_MIN_SCALP_INTENSITY = 0.25  # relative to white matter
_MIN_SCALP_DISTANCE_MM = 14  # from the brain
_AIR_GAP_MM, _AIR_THICKNESS_MM = 8, 20
_MIN_AIR_Z_MM = 0  # below this, eye movements, swallowing and pulsation cause ghosts that spare the brain
_MIN_AIR_SAMPLE_COUNT = 100
_SHARPNESS_LAG_MM = 2
_MAX_SHARPNESS_SAMPLE_COUNT = 15_000


def measure_slice_thickness(grid: Grid, affine: np.ndarray) -> tuple[float, str]:
    """Return the largest voxel dimension in millimetres."""
    axis = int(grid.voxel_mm.argmax())
    return float(grid.voxel_mm[axis]), _name_axis(grid, axis, affine)


def measure_sharpness_ratio(image: Volume, points: np.ndarray, affine: np.ndarray) -> tuple[float, str]:
    """Return the sharpness of the most blurred axis relative to the sharpest, at world `points` in the brain.

    This reveals thick slices that were interpolated to small voxels. Sharpness is the mean squared difference over 2 mm
    relative to that over 6 mm, which is nearly the same along every axis of a brain.
    """
    points = points[:: len(points) // _MAX_SHARPNESS_SAMPLE_COUNT + 1]
    voxels = np.rint(transform_points(image.grid.inverse_affine, points)).astype(int)

    def read_shifted(axis: int, shift: int) -> np.ndarray:
        indices = list(voxels.T)
        indices[axis] = indices[axis] + shift
        return np.asarray(np.take(image.values, np.ravel_multi_index(indices, image.grid.shape, mode="clip")))

    def compute_sharpness(axis: int, lag: int) -> float:
        near, far = (
            np.square(read_shifted(axis, a) - read_shifted(axis, b)).sum() for a, b in ((0, lag), (-lag, 2 * lag))
        )
        return float((near + 1e-6) / (far + 1e-6))

    sharpness = {}
    for axis, lag in enumerate(_SHARPNESS_LAG_MM / image.grid.voxel_mm):
        if lag > 0.9:  # A coarser axis cannot be compared, and its voxel size already tells its thickness.
            whole_lags = sorted({max(int(lag), 1), int(np.ceil(lag))})
            sharpness[axis] = np.interp(lag, whole_lags, [compute_sharpness(axis, each) for each in whole_lags])
    if not sharpness:
        return 1.0, ""
    blurred_axis = min(sharpness, key=sharpness.__getitem__)
    return float(sharpness[blurred_axis] / max(sharpness.values())), _name_axis(image.grid, blurred_axis, affine)


def measure_ghosting(image: Volume, affine: np.ndarray, wm_intensity: float) -> tuple[float, str]:
    """Return how much brighter the air beside the head is along one axis than along another, relative to white matter.

    Motion spreads signal along the phase-encoding axes and not along the readout axis, whereas noise has no direction.
    The result is 0 if the air has been cropped or masked.
    """
    samples = image.subsample_to_spacing(_AIR_SPACING_MM)
    atlas_grid = samples.grid.apply_affine(np.linalg.inv(affine))
    is_head = samples.values > _MIN_SCALP_INTENSITY * wm_intensity
    is_head |= resample_scalar_volume(compute_brain_distance(), atlas_grid).values < _MIN_SCALP_DISTANCE_MM

    def dilate_head(margins_mm: np.ndarray | float) -> np.ndarray:
        sizes = 2 * np.rint(margins_mm / samples.grid.voxel_mm).astype(int) + 1
        return np.asarray(ndimage.maximum_filter(is_head, sizes))

    is_air = ~dilate_head(_AIR_GAP_MM) & (atlas_grid.compute_coordinates()[..., 2] > _MIN_AIR_Z_MM)
    levels = {}
    for axis in range(3):
        values = samples.values[is_air & dilate_head(np.eye(3)[axis] * (_AIR_GAP_MM + _AIR_THICKNESS_MM))]
        if len(values) >= _MIN_AIR_SAMPLE_COUNT:
            # Clipping limits the influence of ears, hair gel and padding.
            levels[axis] = float(np.minimum(values, np.percentile(values, 85)).mean()) / wm_intensity
    if not levels:
        return 0.0, ""
    ghost_axis = max(levels, key=levels.__getitem__)
    return levels[ghost_axis] - min(levels.values()), _name_axis(image.grid, ghost_axis, affine)


def _name_axis(grid: Grid, axis: int, affine: np.ndarray) -> str:
    return _DIRECTIONS[np.abs(np.linalg.solve(affine, grid.affine[:, axis])[:3]).argmax()]
