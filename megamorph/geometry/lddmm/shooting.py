"""Geodesic shooting: integrating an initial velocity to a displacement field, with one particle at each mesh point."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from megamorph._utils.jit import jit, jit_inline
from megamorph.geometry.displacement import get_neighbor_offsets
from megamorph.geometry.grid import Grid, Volume
from megamorph.geometry.interpolation import interpolate_voxel, splat_voxel
from megamorph.geometry.lddmm.regularizer import Regularizer
from megamorph.geometry.simd import (
    Float4,
    cross_product,
    dot_product,
    load_float4,
    make_float4,
    pad_to_float4,
    store_float4,
)

# Keeps the result finite when a trial step folds, so that the optimizer can evaluate and reject the step.
_MIN_DETERMINANT = np.float32(0.02)


class GeodesicStep(NamedTuple):
    """The velocity and momentum during one time step, and the displacement after it."""

    velocity: np.ndarray
    momentum: np.ndarray
    displacement: np.ndarray


def make_identity_displacement(mesh: Grid) -> Volume:
    return Volume(np.tile(np.array([0, 0, 0, 1], np.float32), (*mesh.shape, 1)), mesh)


def iterate_geodesic(
    velocity: np.ndarray, momentum: np.ndarray, mesh: Grid, regularizer: Regularizer, time_step_count: int
) -> Iterator[GeodesicStep]:
    """Yield each time step of the geodesic. All steps share one displacement array, which is updated in place."""
    inverse_spacing = pad_to_float4(1 / mesh.voxel_mm)
    displacement = velocity * np.float32(1 / time_step_count)
    yield GeodesicStep(velocity, momentum, displacement)
    for _ in range(time_step_count - 1):
        transported_momentum = np.zeros_like(momentum)
        _transport_momentum(momentum, displacement, inverse_spacing, transported_momentum)
        velocity = regularizer.apply_power(transported_momentum, mesh, power=-1)
        _advect_particles(displacement, velocity, inverse_spacing, 1 / time_step_count)
        yield GeodesicStep(velocity, transported_momentum, displacement)


def shoot_geodesic(
    velocity: np.ndarray,
    mesh: Grid,
    regularizer: Regularizer,
    time_step_count: int,
    *,
    momentum: np.ndarray | None = None,
) -> Volume:
    """Return the displacement at the end of the geodesic, with its Jacobian determinant in the fourth channel.

    Pass `momentum`, which is L times `velocity`, to avoid recomputing it.
    """
    if momentum is None:
        momentum = regularizer.apply_power(velocity, mesh)
    steps = iterate_geodesic(velocity, momentum, mesh, regularizer, time_step_count)
    displacement = deque(steps, maxlen=1).pop().displacement
    out = np.empty_like(displacement)
    _append_determinants(displacement, pad_to_float4(1 / mesh.voxel_mm), out)
    return Volume(out, mesh)


@jit_inline
def _compute_jacobian(field: np.ndarray, x: int, y: int, z: int, per_mm: Float4) -> tuple[Float4, Float4, Float4]:
    """Return the columns of a displacement field's Jacobian matrix, by central differences."""
    nx, ny, nz = field.shape[:3]
    index = (x * ny + y) * nz + z
    x0, x1 = get_neighbor_offsets(x, nx, ny * nz)
    y0, y1 = get_neighbor_offsets(y, ny, nz)
    z0, z1 = get_neighbor_offsets(z, nz, 1)
    scale = per_mm * 0.5
    return (
        (load_float4(field, index + x1) - load_float4(field, index + x0)) * scale[0] + make_float4(1, 0, 0, 0),
        (load_float4(field, index + y1) - load_float4(field, index + y0)) * scale[1] + make_float4(0, 1, 0, 0),
        (load_float4(field, index + z1) - load_float4(field, index + z0)) * scale[2] + make_float4(0, 0, 1, 0),
    )


@jit
def _transport_momentum(
    momentum: np.ndarray, displacement: np.ndarray, inverse_spacing: np.ndarray, out: np.ndarray
) -> None:
    """Add (D phi)^-T m to `out` at each particle's position, for the initial momentum m and D phi = (a, b, c)."""
    per_mm = load_float4(inverse_spacing, 0)
    index = 0
    for x in range(out.shape[0]):
        for y in range(out.shape[1]):
            for z in range(out.shape[2]):
                a, b, c = _compute_jacobian(displacement, x, y, z, per_mm)
                m, normal = load_float4(momentum, index), cross_product(b, c)
                cofactor_product = normal * m[0] + cross_product(a, b * m[2] - c * m[1])
                inverse_determinant = np.float32(1) / max(dot_product(a, normal), _MIN_DETERMINANT)
                position = make_float4(x, y, z, 0) + load_float4(displacement, index) * per_mm
                splat_voxel(out, position, cofactor_product * inverse_determinant)
                index += 1


@jit
def _advect_particles(
    displacement: np.ndarray, velocity: np.ndarray, inverse_spacing: np.ndarray, duration: float
) -> None:
    per_mm = load_float4(inverse_spacing, 0)
    index = 0
    for x in range(velocity.shape[0]):
        for y in range(velocity.shape[1]):
            for z in range(velocity.shape[2]):
                offset = load_float4(displacement, index)
                particle_velocity = interpolate_voxel(velocity, make_float4(x, y, z, 0) + offset * per_mm)
                store_float4(displacement, index, offset + particle_velocity * duration)
                index += 1


@jit
def _append_determinants(displacement: np.ndarray, inverse_spacing: np.ndarray, out: np.ndarray) -> None:
    per_mm = load_float4(inverse_spacing, 0)
    index = 0
    for x in range(out.shape[0]):
        for y in range(out.shape[1]):
            for z in range(out.shape[2]):
                a, b, c = _compute_jacobian(displacement, x, y, z, per_mm)
                offset = load_float4(displacement, index)
                determinant = dot_product(a, cross_product(b, c))
                store_float4(out, index, make_float4(offset[0], offset[1], offset[2], determinant))
                index += 1
