"""Trilinear interpolation and block averaging. Beyond a grid's boundary, the nearest edge value is repeated."""

import numpy as np

from megamorph._utils.jit import jit, jit_inline
from megamorph.geometry.grid import Grid, Volume
from megamorph.geometry.simd import (
    Float4,
    accumulate_float4,
    apply_affine,
    interpolate_linear,
    load_float4,
    make_float4,
    max_lanes,
    min_lanes,
    pack_affine,
    pad_to_float4,
    store_float4,
    to_indices,
    truncate_lanes,
)


def sample_points(volume: Volume, points: np.ndarray) -> np.ndarray:
    """Interpolate a four-channel `volume` at world `points`, a float32 array of shape (..., 4)."""
    out = np.empty(points.shape, np.float32)
    to_voxels = pack_affine(volume.grid.inverse_affine)
    _interpolate_points(volume.values, to_voxels, points.reshape(-1, 4), out.reshape(-1, 4))
    return out


def resample_volume(volume: Volume, grid: Grid) -> Volume:
    """Interpolate a four-channel `volume` onto another `grid` in the same world space."""
    out = np.empty((*grid.shape, 4), np.float32)
    _interpolate_grid(volume.values, pack_affine(volume.grid.inverse_affine @ grid.affine), out)
    return Volume(out, grid)


def resample_scalar_volume(volume: Volume, grid: Grid) -> Volume:
    """Interpolate a `volume` of shape (X, Y, Z) onto another `grid` in the same world space."""
    values = resample_volume(Volume(pad_to_float4(volume.values[..., None]), volume.grid), grid).values
    return Volume(np.ascontiguousarray(values[..., 0]), grid)


def get_value_scale(volume: Volume) -> np.float32:
    """Return the factor that decodes the stored values: uint8 encodes fractions from 0 to 1 as 0 to 255."""
    return np.float32(1 / 255 if volume.values.dtype == np.uint8 else 1)


def compute_block_shape(grid: Grid, voxel_mm: float) -> np.ndarray:
    """Return the number of voxels along each axis that span about `voxel_mm`, rounding mostly down."""
    block_shape: np.ndarray = np.maximum(voxel_mm / grid.voxel_mm + 0.3, 1).astype(int)
    return block_shape


def average_blocks(volume: Volume, voxel_mm: float) -> Volume:
    """Downsample a four-channel `volume` so that it can be sampled every `voxel_mm` without aliasing."""
    block_shape = compute_block_shape(volume.grid, voxel_mm)
    if (block_shape == 1).all():
        return volume
    grid = volume.grid.merge_blocks(block_shape)
    out = np.zeros((*grid.shape, 4), np.float32)
    block_x, block_y, block_z = block_shape
    _sum_blocks(volume.values, block_x, block_y, block_z, out)
    out *= get_value_scale(volume) / np.float32(block_shape.prod())
    return Volume(out, grid)


@jit_inline
def find_cell(values: np.ndarray, position: Float4) -> tuple[int, int, int, int, Float4]:
    """Return the flat index of the lowest corner of the cell at `position`, its three strides, and the offset in it."""
    nx, ny, nz = values.shape[:3]
    max_indices = make_float4(nx - 1, ny - 1, nz - 1, 0)
    clamped = min_lanes(max_lanes(position, 0), max_indices)
    corner = truncate_lanes(min_lanes(clamped, max_lanes(max_indices - 1, 0)))
    x, y, z = to_indices(corner)
    return (x * ny + y) * nz + z, ny * nz * (nx > 1), nz * (ny > 1), 1 * (nz > 1), clamped - corner


@jit_inline
def interpolate_voxel(values: np.ndarray, position: Float4) -> Float4:
    """Interpolate a four-channel array at `position`, in voxel coordinates."""
    lower, dx, dy, dz, fraction = find_cell(values, position)
    upper = lower + dx
    fx, fy, fz = fraction[0], fraction[1], fraction[2]
    x0_y0 = interpolate_linear(load_float4(values, lower), load_float4(values, lower + dz), fz)
    x0_y1 = interpolate_linear(load_float4(values, lower + dy), load_float4(values, lower + dy + dz), fz)
    x1_y0 = interpolate_linear(load_float4(values, upper), load_float4(values, upper + dz), fz)
    x1_y1 = interpolate_linear(load_float4(values, upper + dy), load_float4(values, upper + dy + dz), fz)
    return interpolate_linear(interpolate_linear(x0_y0, x0_y1, fy), interpolate_linear(x1_y0, x1_y1, fy), fx)


@jit_inline
def interpolate_scalar(values: np.ndarray, position: Float4) -> np.float32:
    """Interpolate a contiguous array of shape (X, Y, Z) at `position`, in voxel coordinates."""
    lower, dx, dy, dz, fraction = find_cell(values, position)
    flat, upper = values.flat, lower + dx
    face = interpolate_linear(
        make_float4(flat[lower], flat[lower + dz], flat[lower + dy], flat[lower + dy + dz]),
        make_float4(flat[upper], flat[upper + dz], flat[upper + dy], flat[upper + dy + dz]),
        fraction[0],
    )
    y0, y1 = interpolate_linear(face[0], face[1], fraction[2]), interpolate_linear(face[2], face[3], fraction[2])
    return np.float32(interpolate_linear(y0, y1, fraction[1]))


@jit_inline
def _splat_edge(values: np.ndarray, index: int, stride: int, value: Float4, fraction: float) -> None:
    upper_value = value * fraction
    accumulate_float4(values, index, value - upper_value)
    accumulate_float4(values, index + stride, upper_value)


@jit_inline
def splat_voxel(values: np.ndarray, position: Float4, value: Float4) -> None:
    """Distribute `value` over the corners of the cell at `position`. This is the adjoint of `interpolate_voxel`."""
    lower, dx, dy, dz, fraction = find_cell(values, position)
    x1 = value * fraction[0]
    x0 = value - x1
    x0_y1, x1_y1 = x0 * fraction[1], x1 * fraction[1]
    _splat_edge(values, lower, dz, x0 - x0_y1, fraction[2])
    _splat_edge(values, lower + dy, dz, x0_y1, fraction[2])
    _splat_edge(values, lower + dx, dz, x1 - x1_y1, fraction[2])
    _splat_edge(values, lower + dx + dy, dz, x1_y1, fraction[2])


@jit
def _interpolate_points(values: np.ndarray, to_voxels: np.ndarray, points: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(points)):
        store_float4(out, index, interpolate_voxel(values, apply_affine(to_voxels, load_float4(points, index))))


@jit
def _interpolate_grid(values: np.ndarray, to_voxels: np.ndarray, out: np.ndarray) -> None:
    index = 0
    for x in range(out.shape[0]):
        for y in range(out.shape[1]):
            for z in range(out.shape[2]):
                store_float4(out, index, interpolate_voxel(values, apply_affine(to_voxels, make_float4(x, y, z, 0))))
                index += 1


@jit
def _sum_blocks(values: np.ndarray, block_x: int, block_y: int, block_z: int, out: np.ndarray) -> None:
    nx, ny, nz = values.shape[:3]
    out_nx, out_ny, out_nz = out.shape[:3]
    for x in range(out_nx * block_x):
        for y in range(out_ny * block_y):
            row_offset = (min(x, nx - 1) * ny + min(y, ny - 1)) * nz
            out_row_offset = (x // block_x * out_ny + y // block_y) * out_nz
            for out_z in range(out_nz):
                total = make_float4(0, 0, 0, 0)
                for z in range(out_z * block_z, (out_z + 1) * block_z):
                    total = total + load_float4(values, row_offset + min(z, nz - 1))
                accumulate_float4(out, out_row_offset + out_z, total)
