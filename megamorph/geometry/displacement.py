"""Displacement fields: applying them to points in both directions, and detecting folds.

A displacement field has four channels: the offset in millimetres, then the Jacobian determinant.
"""

import numpy as np

from megamorph._utils.jit import jit, jit_inline
from megamorph.geometry.grid import Volume
from megamorph.geometry.interpolation import interpolate_voxel, sample_points
from megamorph.geometry.simd import (
    Float4,
    apply_affine,
    cross_product,
    dot_product,
    load_float4,
    make_float4,
    pack_affine,
    pad_to_float4,
    store_float4,
)

_MAX_NEWTON_ITERATIONS = 40
_MAX_STEP_HALVINGS = 5
_TOLERANCE_MM = 0.005
_DIFFERENCE_STEP_MM = 0.05


def displace_points(displacement: Volume, points: np.ndarray) -> np.ndarray:
    """Displace world `points` of shape (..., 4), whose zero fourth channel receives the Jacobian determinant."""
    displaced: np.ndarray = points + sample_points(displacement, points)
    return displaced


def inverse_displace_points(displacement: Volume, points: np.ndarray) -> np.ndarray:
    """Invert `displace_points`. The fourth channel is the determinant of the forward map at each result."""
    out = np.empty_like(points)
    to_voxels = pack_affine(displacement.grid.inverse_affine)
    _solve_inverse(displacement.values, to_voxels, points.reshape(-1, 4), out.reshape(-1, 4))
    return out


def compute_min_determinants(displacement: Volume) -> np.ndarray:
    """Return, at each point of a periodic grid, the minimum Jacobian determinant of the eight adjacent cells.

    The result is capped at 1. The differences are one-sided, because a determinant from central differences, which is
    the mean of the eight, can stay positive across a fold.
    """
    out = np.ones(displacement.grid.shape, np.float32)
    _fill_min_determinants(displacement.values, pad_to_float4(1 / displacement.grid.voxel_mm), out)
    return out


@jit_inline
def get_neighbor_offsets(index: int, size: int, stride: int) -> tuple[int, int]:
    """Return the flat offsets to the previous and the next point along a periodic axis."""
    return -stride if index else (size - 1) * stride, stride if index < size - 1 else (1 - size) * stride


@jit_inline
def _displace_point(displacement: np.ndarray, to_voxels: np.ndarray, point: Float4) -> Float4:
    return point + interpolate_voxel(displacement, apply_affine(to_voxels, point))


@jit
def _solve_inverse(displacement: np.ndarray, to_voxels: np.ndarray, targets: np.ndarray, out: np.ndarray) -> None:
    """Run damped Newton iterations from the solution for the previous point, which is usually adjacent."""
    spatial_mask, delta = make_float4(1, 1, 1, 0), _DIFFERENCE_STEP_MM
    offset = make_float4(0, 0, 0, 0)
    for index in range(len(targets)):
        target = load_float4(targets, index) * spatial_mask
        point = target + offset
        displaced = _displace_point(displacement, to_voxels, point)
        error = (target - displaced) * spatial_mask
        for _ in range(_MAX_NEWTON_ITERATIONS):
            if dot_product(error, error) < _TOLERANCE_MM**2:
                break
            # Solve for the step by Cramer's rule; a, b and c are `delta` times the columns of the Jacobian matrix.
            a = _displace_point(displacement, to_voxels, point + make_float4(delta, 0, 0, 0)) - displaced
            b = _displace_point(displacement, to_voxels, point + make_float4(0, delta, 0, 0)) - displaced
            c = _displace_point(displacement, to_voxels, point + make_float4(0, 0, delta, 0)) - displaced
            normal = cross_product(b, c)
            scale = delta / max(dot_product(a, normal), 0.02 * delta**3)
            step_x = dot_product(error, normal)
            step_y = dot_product(error, cross_product(c, a))
            step_z = dot_product(error, cross_product(a, b))
            step = make_float4(step_x, step_y, step_z, 0) * scale
            previous_squared_error, previous_point = dot_product(error, error), point
            for _ in range(_MAX_STEP_HALVINGS):
                point = previous_point + step
                displaced = _displace_point(displacement, to_voxels, point)
                error = (target - displaced) * spatial_mask
                if dot_product(error, error) < previous_squared_error:
                    break
                step = step * 0.5
        offset = point - target
        store_float4(out, index, make_float4(point[0], point[1], point[2], displaced[3]))


@jit
def _fill_min_determinants(displacement: np.ndarray, inverse_spacing: np.ndarray, out: np.ndarray) -> None:
    nx, ny, nz = out.shape
    scale = load_float4(inverse_spacing, 0)
    for x in range(nx):
        x0, x1 = get_neighbor_offsets(x, nx, ny * nz)
        for y in range(ny):
            y0, y1 = get_neighbor_offsets(y, ny, nz)
            for z in range(nz):
                z0, z1 = get_neighbor_offsets(z, nz, 1)
                index = (x * ny + y) * nz + z
                center = load_float4(displacement, index)
                # The columns a, b and c of the Jacobian matrix, by backward (0) and forward (1) differences.
                a0 = (center - load_float4(displacement, index + x0)) * scale[0] + make_float4(1, 0, 0, 0)
                a1 = (load_float4(displacement, index + x1) - center) * scale[0] + make_float4(1, 0, 0, 0)
                b0 = (center - load_float4(displacement, index + y0)) * scale[1] + make_float4(0, 1, 0, 0)
                b1 = (load_float4(displacement, index + y1) - center) * scale[1] + make_float4(0, 1, 0, 0)
                c0 = (center - load_float4(displacement, index + z0)) * scale[2] + make_float4(0, 0, 1, 0)
                c1 = (load_float4(displacement, index + z1) - center) * scale[2] + make_float4(0, 0, 1, 0)
                normals = cross_product(b0, c0), cross_product(b0, c1), cross_product(b1, c0), cross_product(b1, c1)
                minimum = np.float32(1)
                for normal in normals:
                    minimum = min(minimum, dot_product(a0, normal), dot_product(a1, normal))
                out[x, y, z] = minimum
