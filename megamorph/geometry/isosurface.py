"""Samples of an image's level set, with sub-voxel positions, and distances to them."""

from dataclasses import dataclass

import numpy as np

from megamorph._utils.jit import jit, jit_inline
from megamorph.geometry.grid import Volume
from megamorph.geometry.interpolation import find_cell
from megamorph.geometry.simd import (
    Float4,
    apply_affine,
    apply_linear,
    dot_product,
    interpolate_linear,
    load_float4,
    make_float4,
    pack_affine,
    store_float4,
)

_MIN_IMPROVEMENT_MM2 = np.float32(1e-3)


@dataclass(frozen=True, eq=False)
class Isosurface:
    """The points at which a level set crosses the segments between adjacent voxel centres."""

    points: np.ndarray  # (N, 4) world coordinates, padded with zero
    normals: np.ndarray  # (N, 4) unit vectors towards lower values
    areas: np.ndarray  # in mm², which sum to the area of the surface
    mean_curvatures: np.ndarray  # in 1/mm, positive where the region of higher values is convex
    voxel_indices: np.ndarray  # (N, 2) flat indices of the segment's ends: the higher value, then the lower


def sample_isosurface(image: Volume, level: float, smoothed: np.ndarray) -> Isosurface:
    """Sample the surface on which `image` equals `level`, with the normals and curvatures of the array `smoothed`.

    Segments that end in the outermost voxels are omitted.
    """
    is_inside = image.values > level
    max_count = sum(np.count_nonzero(np.diff(is_inside, axis=axis)) for axis in range(3))
    points, normals = np.empty((2, max_count, 4), np.float32)
    areas, curvatures = np.empty((2, max_count), np.float32)
    voxel_indices = np.empty((max_count, 2), np.int64)
    grid = image.grid
    count = _fill_samples(
        image.values,
        smoothed.ravel(),
        np.float32(level),
        pack_affine(grid.affine),
        pack_affine(grid.inverse_affine),
        points,
        normals,
        areas,
        curvatures,
        voxel_indices,
    )
    areas[:count] *= np.float32(grid.voxel_mm3)
    return Isosurface(points[:count], normals[:count], areas[:count], curvatures[:count], voxel_indices[:count])


def find_nearest_samples(surface: Isosurface, mask: Volume, max_distance_mm: float) -> np.ndarray:
    """Return the index of the sample nearest to each voxel of `mask`, or -1 if none is within `max_distance_mm`.

    Samples propagate only through `mask`. The result is approximate: the distance is too long by a few hundredths of a
    voxel on average, and by about half a voxel at worst.
    """
    nearest_indices = np.full(mask.grid.shape, -1, np.int32)
    _propagate_nearest_samples(
        surface.points,
        np.ascontiguousarray(surface.voxel_indices[:, 1]),
        np.where(mask.values, np.float32(max_distance_mm**2), np.float32(-1)),
        pack_affine(mask.grid.affine),
        nearest_indices.ravel(),
    )
    return nearest_indices


@jit_inline
def compute_sample_distance(
    points: np.ndarray, nearest_indices: np.ndarray, position: Float4, point: Float4, upper_bound: float
) -> np.float32:
    """Return the distance from the world `point`, at the voxel coordinates `position`, to the nearest of `points`."""
    corner, dx, dy, dz, _ = find_cell(nearest_indices, position)
    squared_distance = np.float32(upper_bound * upper_bound)
    for offset in (0, dz, dy, dy + dz, dx, dx + dz, dx + dy, dx + dy + dz):
        index = nearest_indices.flat[corner + offset]
        if index >= 0:
            difference = point - load_float4(points, index)
            squared_distance = min(squared_distance, dot_product(difference, difference))
    return np.float32(np.sqrt(squared_distance))


@jit_inline
def _compute_derivatives(values: np.ndarray, index: int, dx: int, dy: int) -> tuple[Float4, Float4, Float4]:
    """Return the gradient, the Hessian's diagonal and its elements (yz, xz, xy), by central differences."""
    forward = make_float4(values[index + dx], values[index + dy], values[index + 1], 0)
    backward = make_float4(values[index - dx], values[index - dy], values[index - 1], 0)
    mixed = make_float4(
        values[index + dy + 1] + values[index - dy - 1] - values[index + dy - 1] - values[index - dy + 1],
        values[index + dx + 1] + values[index - dx - 1] - values[index + dx - 1] - values[index - dx + 1],
        values[index + dx + dy] + values[index - dx - dy] - values[index + dx - dy] - values[index - dx + dy],
        0,
    )
    return (forward - backward) * 0.5, forward + backward - make_float4(2, 2, 2, 0) * values[index], mixed * 0.25


@jit_inline
def _apply_transposed(packed_affine: np.ndarray, vector: Float4) -> Float4:
    return make_float4(
        dot_product(load_float4(packed_affine, 0), vector),
        dot_product(load_float4(packed_affine, 1), vector),
        dot_product(load_float4(packed_affine, 2), vector),
        0,
    )


@jit_inline
def _compute_second_derivative(diagonal: Float4, mixed: Float4, step: Float4) -> np.float32:
    products = make_float4(step[1] * step[2], step[0] * step[2], step[0] * step[1], 0)
    return np.float32(dot_product(diagonal, step * step) + 2 * dot_product(mixed, products))


@jit
def _fill_samples(
    values: np.ndarray,
    smoothed: np.ndarray,
    level: np.float32,
    to_world: np.ndarray,
    to_voxels: np.ndarray,
    points: np.ndarray,
    normals: np.ndarray,
    areas: np.ndarray,
    curvatures: np.ndarray,
    voxel_indices: np.ndarray,
) -> int:
    """Fill the last five arrays, with `areas` divided by the voxel's volume, and return the number of samples."""
    nx, ny, nz = values.shape
    flat_values, strides, count = values.ravel(), (ny * nz, nz, 1), 0
    for x in range(1, nx - 1):
        for y in range(1, ny - 1):
            for z in range(1, nz - 1):
                start = (x * ny + y) * nz + z
                is_inside = flat_values[start] > level
                for axis in range(3):
                    end = start + strides[axis]
                    if (flat_values[end] > level) == is_inside or (x, y, z)[axis] == values.shape[axis] - 2:
                        continue
                    weight = (level - flat_values[start]) / (flat_values[end] - flat_values[start])
                    gradient, diagonal, mixed = _compute_derivatives(smoothed, start, ny * nz, nz)
                    end_gradient, end_diagonal, end_mixed = _compute_derivatives(smoothed, end, ny * nz, nz)
                    gradient = _apply_transposed(to_voxels, interpolate_linear(gradient, end_gradient, weight))
                    diagonal, mixed = (
                        diagonal + (end_diagonal - diagonal) * weight,
                        mixed + (end_mixed - mixed) * weight,
                    )
                    slope = np.sqrt(dot_product(gradient, gradient))
                    if slope < 1e-6:
                        continue
                    normal = gradient * (-1 / slope)
                    tangential_laplacian = -_compute_second_derivative(diagonal, mixed, apply_linear(to_voxels, normal))
                    for column in range(3):
                        tangential_laplacian += _compute_second_derivative(
                            diagonal, mixed, load_float4(to_voxels, column)
                        )
                    point = apply_affine(to_world, make_float4(x, y, z, 0)) + load_float4(to_world, axis) * weight
                    store_float4(points, count, point)
                    store_float4(normals, count, normal)
                    # The segments along an axis cross a unit area in proportion to their component along the normal.
                    components = _apply_transposed(to_world, normal)
                    areas[count] = 1 / (abs(components[0]) + abs(components[1]) + abs(components[2]))
                    curvatures[count] = -tangential_laplacian / (2 * slope)
                    voxel_indices[count, 0], voxel_indices[count, 1] = (start, end) if is_inside else (end, start)
                    count += 1
    return count


@jit
def _propagate_nearest_samples(
    points: np.ndarray,
    seed_indices: np.ndarray,
    squared_distances: np.ndarray,
    to_world: np.ndarray,
    nearest_indices: np.ndarray,
) -> None:
    """Offer each voxel's nearest sample to its six neighbours, breadth first, until no distance decreases."""
    nx, ny, nz = squared_distances.shape
    flat_distances, strides = squared_distances.ravel(), (ny * nz, nz, 1)
    # A ring buffer, which holds each voxel at most once.
    queue, is_queued = np.empty(len(flat_distances), np.uint32), np.zeros(len(flat_distances), np.bool_)
    head = tail = queued_count = 0
    for sample_index, index in enumerate(seed_indices):
        center = apply_affine(to_world, make_float4(index // strides[0], index // nz % ny, index % nz, 0))
        offset = center - load_float4(points, sample_index)
        if dot_product(offset, offset) < flat_distances[index]:
            flat_distances[index], nearest_indices[index] = dot_product(offset, offset), sample_index
            if not is_queued[index]:
                is_queued[index], queue[tail], tail, queued_count = True, index, tail + 1, queued_count + 1
    while queued_count:
        index = np.int64(queue[head])
        is_queued[index], head, queued_count = False, (head + 1) * (head + 1 < len(queue)), queued_count - 1
        row_index, z = divmod(index, nz)
        x, y = divmod(row_index, ny)
        if not (0 < x < nx - 1 and 0 < y < ny - 1 and 0 < z < nz - 1):
            continue
        sample_index = nearest_indices[index]
        offset = apply_affine(to_world, make_float4(x, y, z, 0)) - load_float4(points, sample_index)
        for axis in range(3):
            for sign in (-1, 1):
                neighbor, neighbor_offset = index + sign * strides[axis], offset + load_float4(to_world, axis) * sign
                squared_distance = dot_product(neighbor_offset, neighbor_offset)
                if squared_distance < flat_distances[neighbor] - _MIN_IMPROVEMENT_MM2:
                    flat_distances[neighbor], nearest_indices[neighbor] = squared_distance, sample_index
                    if not is_queued[neighbor]:
                        is_queued[neighbor], queue[tail], queued_count = True, neighbor, queued_count + 1
                        tail = (tail + 1) * (tail + 1 < len(queue))
