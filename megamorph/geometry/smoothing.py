"""Separable filters. The linear ones are computed as one matrix product for each axis."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from megamorph.geometry.grid import Grid, Volume

FWHM_PER_SIGMA = float(np.sqrt(8 * np.log(2)))


def multiply_along_axes(values: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Multiply each of the first three axes of `values` by its matrix, separately for each channel."""
    x_matrix, y_matrix, z_matrix = matrices
    channel_shape = values.shape[3:]
    result: np.ndarray = x_matrix @ values.reshape(len(values), -1)
    result = y_matrix @ result.reshape(len(x_matrix), values.shape[1], -1)
    if channel_shape:
        result = z_matrix @ result.reshape(len(x_matrix) * len(y_matrix), values.shape[2], -1)
    else:
        result = result.reshape(-1, values.shape[2]) @ z_matrix.T
    return np.asarray(result.reshape(len(x_matrix), len(y_matrix), len(z_matrix), *channel_shape))


def _make_gaussian_matrix(input_size: int, output_coordinates: np.ndarray, sigma: float) -> np.ndarray:
    exponent = 0.5 * ((output_coordinates[:, None] - np.arange(input_size)) / sigma) ** 2
    exponent -= exponent.min(axis=1, keepdims=True)
    # Truncate the tails, because products with subnormal numbers are many times slower.
    weights = np.where(exponent < 12, np.exp(-exponent), 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def smooth_volume(volume: Volume, fwhm_mm: float, grid: Grid | None = None) -> Volume:
    """Apply a Gaussian filter and evaluate it on `grid`, whose axes must be parallel to the volume's (the default)."""
    grid = grid or volume.grid
    sigmas = fwhm_mm / FWHM_PER_SIGMA / volume.grid.voxel_mm
    output_coordinates = volume.grid.compute_axis_coordinates(grid)
    matrices = list(map(_make_gaussian_matrix, volume.grid.shape, output_coordinates, sigmas, strict=True))
    return Volume(multiply_along_axes(volume.values, matrices), grid)


def interpolate_along_axes(volume: Volume, grid: Grid) -> Volume:
    """Interpolate linearly onto a `grid` with parallel axes, which is much faster than general resampling."""
    matrices = [
        (1 - np.abs(coordinates.clip(0, size - 1)[:, None] - np.arange(size))).clip(0).astype(np.float32)
        for size, coordinates in zip(volume.grid.shape, volume.grid.compute_axis_coordinates(grid), strict=True)
    ]
    return Volume(multiply_along_axes(volume.values, matrices), grid)


def smooth_and_downsample(volume: Volume, fwhm_mm: float, voxel_mm: float) -> Volume:
    """Apply a Gaussian filter, and downsample the axes that are finer than `voxel_mm` to that size."""
    return smooth_volume(volume, fwhm_mm, volume.grid.with_spacing(np.maximum(voxel_mm, volume.grid.voxel_mm)))


def smooth_periodic_field(field: Volume, fwhm_mm: float) -> Volume:
    """Apply a Gaussian filter that wraps around the grid's faces, so that a periodic `field` stays continuous there."""
    matrices = [
        ndimage.gaussian_filter1d(np.eye(size, dtype=np.float32), sigma, axis=0, mode="wrap")
        for size, sigma in zip(field.grid.shape, fwhm_mm / FWHM_PER_SIGMA / field.grid.voxel_mm, strict=True)
    ]
    return Volume(multiply_along_axes(field.values, matrices), field.grid)


def upsample_periodic_field(field: Volume, mesh: Grid) -> Volume:
    """Interpolate a periodic `field` onto a finer `mesh` in the Fourier basis.

    Linear interpolation would have discontinuous derivatives, which give a velocity field a very large momentum.
    """
    if field.grid == mesh:
        return field
    matrices = []
    for size, coordinates in zip(field.grid.shape, field.grid.compute_axis_coordinates(mesh), strict=True):
        phases = (coordinates[:, None] - np.arange(size)) * (2 * np.pi / size)
        cosine_sums = np.cos(phases[..., None] * np.arange(1, (size + 1) // 2)).sum(axis=-1)
        matrices.append(((1 + 2 * cosine_sums) / size).astype(np.float32))
    return Volume(multiply_along_axes(field.values, matrices), mesh)


def reduce_neighborhoods(values: np.ndarray, function: np.ufunc) -> np.ndarray:
    """Return the minimum or maximum over 3 x 3 x 3 voxels, much faster than SciPy's filters."""
    for axis in range(3):
        source, values = np.moveaxis(values, axis, 0), values.copy()
        target = np.moveaxis(values, axis, 0)
        function(target[1:], source[:-1], out=target[1:])
        function(target[:-1], source[1:], out=target[:-1])
    return values
