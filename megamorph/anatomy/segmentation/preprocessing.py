"""Intensity normalization and removal of acquisition artefacts, before any model is fitted."""

import numpy as np

from megamorph.exceptions import ScanError
from megamorph.geometry import Grid, Volume
from megamorph.geometry.smoothing import smooth_volume

# Finer voxels add memory use and noise, but no detail that morphometry at 1 mm or coarser can use.
_MIN_VOXEL_MM = 0.75
_MIN_AXIS_SIZE = 8
_MIN_EXTENT_MM = 40
_MAX_EXTENT_MM = 1000
# An outermost slice with more tissue than this cuts through the head. The brainstem is several times smaller.
_MIN_TRUNCATED_AREA_MM2 = 1500


def preprocess_scan(scan: Volume) -> Volume:
    """Rescale air to 0 and bright tissue to about 1, remove padding and background noise, and limit the resolution."""
    _check_extent(scan.grid)
    subsample = scan.values[tuple(slice(None, None, max(size // 48, 1)) for size in scan.grid.shape)]
    background_level = np.percentile(subsample, 2)
    foreground = subsample[subsample > background_level + (np.percentile(subsample, 99.5) - background_level) / 10]
    if len(foreground) < 100:
        raise ScanError("the image is blank")
    values = scan.values - np.float32(background_level)
    values *= np.float32(1 / (np.percentile(foreground, 90) - background_level))
    image = _remove_padding(Volume(values.clip(0, 3, out=values), scan.grid))
    _check_extent(image.grid)
    image = _suppress_background_noise(image)
    spacing = scan.grid.voxel_mm
    if spacing.min() < _MIN_VOXEL_MM:
        return smooth_volume(image, 1.0, image.grid.with_spacing(np.where(spacing < _MIN_VOXEL_MM, 1, spacing)))
    return image


def _check_extent(grid: Grid) -> None:
    extent_mm = grid.extent_mm
    if min(grid.shape) < _MIN_AXIS_SIZE or extent_mm.min() < _MIN_EXTENT_MM or extent_mm.max() > _MAX_EXTENT_MM:
        raise ScanError(
            f"the field of view is {' x '.join(f'{mm:.0f}' for mm in extent_mm)} mm in {grid.shape} voxels, but each "
            f"axis of a head scan needs {_MIN_EXTENT_MM} to {_MAX_EXTENT_MM} mm and at least {_MIN_AXIS_SIZE} voxels"
        )


def _remove_padding(image: Volume) -> Volume:
    """Crop zero slices next to a slice that cuts through the head: they are outside the field of view, not air."""
    start, stop = np.zeros(3, int), np.array(image.grid.shape)
    for axis in range(3):
        slices = np.moveaxis(image.values, axis, 0)
        min_voxel_count = _MIN_TRUNCATED_AREA_MM2 * image.grid.voxel_mm[axis] / image.grid.voxel_mm3
        for bounds, indices, offset in ((start, range(len(slices)), 0), (stop, range(len(slices))[::-1], 1)):
            outermost_index = next(index for index in indices if slices[index].any())
            if np.count_nonzero(slices[outermost_index] > 0.3) > min_voxel_count:
                bounds[axis] = outermost_index + offset
    return image.crop_to_box(start, stop)


def _suppress_background_noise(image: Volume) -> Volume:
    """Zero the air and bone of ratio images such as MP2RAGE, where they are noise with the intensity of tissue."""
    values = image.values
    corner_size = max(min(values.shape) // 12, 3)
    ends = (slice(corner_size), slice(-corner_size, None))
    upper_corners = np.stack([values[x, y, -corner_size:] for x in ends for y in ends])
    background_roughness = np.median(np.abs(np.diff(upper_corners, axis=1)).mean(axis=(1, 2, 3)))
    if background_roughness < 0.12 or np.median(upper_corners) < 0.3:
        return image
    # The minimum over the axes of the local difference is small along an edge, and large only in noise.
    fwhm_mm = 2.5 * float(image.grid.voxel_mm.mean())
    differences = [np.abs(np.diff(values, axis=axis, append=values.take([-2], axis))) for axis in range(3)]
    roughness = np.minimum.reduce([smooth_volume(Volume(each, image.grid), fwhm_mm).values for each in differences])
    return Volume(values * np.clip((0.7 - roughness / background_roughness) / 0.2, 0, 1), image.grid)
