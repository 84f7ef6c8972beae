"""The data term of registration: a Jacobian-weighted sum of squares between a fixed and a warped moving image."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from megamorph._utils.jit import jit, jit_inline
from megamorph.geometry.grid import Grid, Volume, transform_points
from megamorph.geometry.interpolation import (
    average_blocks,
    compute_block_shape,
    get_value_scale,
    interpolate_voxel,
    splat_voxel,
)
from megamorph.geometry.simd import (
    Float4,
    accumulate_float4,
    apply_affine,
    apply_linear,
    dot_product,
    interpolate_linear,
    load_float4,
    make_float4,
    max_lanes,
    pack_affine,
    pad_to_float4,
    store_float4,
)

# The weight of an excluded voxel. It is not 0, so that a weighted mean is defined where every image is excluded.
_MIN_WEIGHT = np.float32(1e-4)


class RunLengthMask:
    """A mask with one run of voxels in each row along the last axis, from its first to its last set voxel.

    The faces of the grid are excluded, so every voxel has six neighbours. A packed array has one row for each voxel.
    """

    def __init__(self, mask: Volume) -> None:
        interior = np.pad(mask.values[1:-1, 1:-1, 1:-1], 1)
        _, ny, nz = interior.shape
        x, y = np.nonzero(interior.any(axis=2))
        z_start, z_stop = interior[x, y].argmax(axis=1), nz - interior[x, y, ::-1].argmax(axis=1)
        z = np.arange(nz)
        row_offsets = (x * ny + y) * nz
        self.grid = mask.grid
        self.runs = np.stack([x, y, z_start, z_stop], axis=1)
        self.flat_indices = (row_offsets[:, None] + z)[(z >= z_start[:, None]) & (z < z_stop[:, None])]

    @property
    def voxel_count(self) -> int:
        return len(self.flat_indices)

    def pack_volume(self, volume: Volume) -> np.ndarray:
        packed: np.ndarray = volume.values.reshape(-1, *volume.values.shape[3:]).take(self.flat_indices, axis=0)
        return packed

    def unpack_values(self, packed: np.ndarray) -> Volume:
        """Convert a packed four-channel array to a volume that is zero outside the mask."""
        values = np.zeros((*self.grid.shape, 4), np.float32)
        _scatter_voxels(packed, self.flat_indices, values)
        return Volume(values, self.grid)


class _Warp(NamedTuple):
    """The arrays that compiled code needs to sample a moving image at the displaced voxels of a fixed grid."""

    values: np.ndarray
    value_scale: np.float32
    excluded: np.ndarray  # like `values`, with the fraction that has no weight in the first channel; may be empty
    fixed_to_moving: np.ndarray  # between voxel coordinates
    world_to_moving: np.ndarray
    bounds: np.ndarray  # two opposite corners of the field of view, in the moving image's voxel coordinates
    displacement: np.ndarray
    mesh_indices: np.ndarray  # for each axis and fixed voxel, the preceding mesh point
    mesh_fractions: np.ndarray  # and the fraction of the distance to the next one


@dataclass(frozen=True, eq=False)
class MovingImage:
    """A four-channel image and its field of view, with parallel axes, both in the fixed image's world space.

    `excluded` has the grid and data type of `volume`. Its first channel is the fraction of each voxel that is ignored.
    """

    volume: Volume
    field_of_view: Grid
    excluded: Volume | None = None
    _downsampled: dict[tuple[int, ...], tuple[Volume, np.ndarray]] = field(default_factory=dict, init=False, repr=False)

    def warp_to_mask(self, mask: RunLengthMask, displacement: Volume) -> tuple[np.ndarray, np.ndarray]:
        """Return the packed warped values, and the Jacobian determinants times the weight of each voxel's data.

        The weight is 0 outside the field of view, negligible in `excluded`, and 1 elsewhere.
        """
        values, jacobians = np.empty((mask.voxel_count, 4), np.float32), np.empty(mask.voxel_count, np.float32)
        _warp_runs(mask.runs, _prepare_warp(self, mask.grid, displacement), values, jacobians)
        return values, jacobians

    def get_downsampled(self, grid: Grid) -> tuple[Volume, np.ndarray]:
        """Return the image and the values of `excluded`, averaged over blocks to avoid aliasing on `grid`."""
        voxel_mm = float(grid.voxel_mm.min())
        block_shape = tuple(compute_block_shape(self.volume.grid, voxel_mm))
        if block_shape not in self._downsampled:
            volume = average_blocks(self.volume, voxel_mm)
            excluded = volume.values[:0] if self.excluded is None else average_blocks(self.excluded, voxel_mm).values
            self._downsampled[block_shape] = volume, excluded
        return self._downsampled[block_shape]


@dataclass(frozen=True, eq=False)
class DataTerm:
    """A four-channel fixed image, the mask within which it is matched, and the mesh of the velocity field."""

    fixed_image: Volume
    mask: RunLengthMask
    channel_weights: np.ndarray
    mesh: Grid

    @cached_property
    def _scaled_weights(self) -> np.ndarray:
        """The channel weights times the volume of a voxel, in units of mesh cells."""
        return pad_to_float4(self.channel_weights * self.fixed_image.grid.voxel_mm3 / self.mesh.voxel_mm3)

    @cached_property
    def _difference_scales(self) -> np.ndarray:
        """The factors that turn central differences into derivatives."""
        return pad_to_float4(0.5 / self.fixed_image.grid.voxel_mm)

    @cached_property
    def hessian(self) -> np.ndarray:
        """The Gauss-Newton Hessian on the mesh before Jacobian weighting: (xx, yy, zz), then (xy, yz, zx)."""
        out = np.zeros((2, *self.mesh.shape, 4), np.float32)
        to_mesh = pack_affine(self.mesh.inverse_affine @ self.fixed_image.grid.affine)
        weights, scales = self._scaled_weights, self._difference_scales
        _accumulate_hessian(self.fixed_image.values, self.mask.runs, to_mesh, weights, scales, out[0], out[1])
        return out

    def compute_energy_and_gradient(self, moving_image: MovingImage, displacement: Volume) -> tuple[float, np.ndarray]:
        """Return the energy of `moving_image` warped by `displacement`, and its gradient on the mesh."""
        gradient = np.zeros_like(displacement.values)
        warp = _prepare_warp(moving_image, self.fixed_image.grid, displacement)
        weights, scales = self._scaled_weights, self._difference_scales
        energy = _accumulate_gradient(self.fixed_image.values, self.mask.runs, weights, scales, warp, gradient)
        return energy, gradient


def _prepare_warp(moving_image: MovingImage, fixed_grid: Grid, displacement: Volume) -> _Warp:
    (volume, excluded), field_of_view = moving_image.get_downsampled(fixed_grid), moving_image.field_of_view
    corners = field_of_view.to_world([[-0.5] * 3, np.array(field_of_view.shape) - 0.5])
    mesh_indices = np.zeros((3, max(fixed_grid.shape)), np.intp)
    mesh_fractions = np.zeros(mesh_indices.shape, np.float32)
    for axis, coordinates in enumerate(displacement.grid.compute_axis_coordinates(fixed_grid)):
        indices = coordinates.clip(0, displacement.grid.shape[axis] - 2).astype(int)
        mesh_indices[axis, : len(indices)] = indices
        mesh_fractions[axis, : len(indices)] = (coordinates - indices).clip(0, 1)
    to_voxels = volume.grid.inverse_affine
    return _Warp(
        values=volume.values,
        value_scale=get_value_scale(volume),
        excluded=excluded,
        fixed_to_moving=pack_affine(to_voxels @ fixed_grid.affine),
        world_to_moving=pack_affine(to_voxels),
        bounds=pad_to_float4(transform_points(to_voxels, corners)),
        displacement=displacement.values,
        mesh_indices=mesh_indices,
        mesh_fractions=mesh_fractions,
    )


@jit
def _scatter_voxels(packed: np.ndarray, flat_indices: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(flat_indices)):
        store_float4(out, flat_indices[index], load_float4(packed, index))


@jit_inline
def _compute_central_differences(image: np.ndarray, index: int) -> tuple[Float4, Float4, Float4]:
    x_stride, y_stride = image.shape[1] * image.shape[2], image.shape[2]
    return (
        load_float4(image, index + x_stride) - load_float4(image, index - x_stride),
        load_float4(image, index + y_stride) - load_float4(image, index - y_stride),
        load_float4(image, index + 1) - load_float4(image, index - 1),
    )


@jit
def _accumulate_hessian(
    image: np.ndarray,
    runs: np.ndarray,
    to_mesh: np.ndarray,
    channel_weights: np.ndarray,
    difference_scales: np.ndarray,
    diagonal: np.ndarray,
    off_diagonal: np.ndarray,
) -> None:
    weights, scale = load_float4(channel_weights, 0), load_float4(difference_scales, 0)
    for run in range(len(runs)):
        x, y = runs[run, 0], runs[run, 1]
        for z in range(runs[run, 2], runs[run, 3]):
            dx, dy, dz = _compute_central_differences(image, (x * image.shape[1] + y) * image.shape[2] + z)
            dx, dy, dz = dx * scale[0], dy * scale[1], dz * scale[2]
            weighted_dx, weighted_dy, weighted_dz = dx * weights, dy * weights, dz * weights
            position = apply_affine(to_mesh, make_float4(x, y, z, 0))
            xx, yy, zz = dot_product(weighted_dx, dx), dot_product(weighted_dy, dy), dot_product(weighted_dz, dz)
            splat_voxel(diagonal, position, make_float4(xx, yy, zz, 0))
            xy, yz, zx = dot_product(weighted_dx, dy), dot_product(weighted_dy, dz), dot_product(weighted_dz, dx)
            splat_voxel(off_diagonal, position, make_float4(xy, yz, zx, 0))


@jit_inline
def _allocate_buffer(warp: _Warp) -> np.ndarray:
    return np.empty((3, max(warp.mesh_indices.shape[1], warp.displacement.shape[2]), 4), np.float32)


@jit_inline
def _warp_run(runs: np.ndarray, run: int, warp: _Warp, buffer: np.ndarray) -> None:
    """Write one run's warped values to `buffer[0]`, and their Jacobian weights to the last channel of `buffer[1]`."""
    x, y, z_start, z_stop = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
    warped, positions, offsets = buffer[0], buffer[1], buffer[2]
    values, displacement, indices, fractions = warp.values, warp.displacement, warp.mesh_indices, warp.mesh_fractions
    _, mesh_ny, mesh_nz = displacement.shape[:3]
    # Interpolate the displacement in x and y once for each mesh point along the run, not once for each voxel.
    x0 = (indices[0, x] * mesh_ny + indices[1, y]) * mesh_nz
    x1 = x0 + mesh_ny * mesh_nz
    for k in range(indices[2, z_start], indices[2, z_stop - 1] + 2):
        offset = interpolate_linear(
            interpolate_linear(
                load_float4(displacement, x0 + k), load_float4(displacement, x0 + mesh_nz + k), fractions[1, y]
            ),
            interpolate_linear(
                load_float4(displacement, x1 + k), load_float4(displacement, x1 + mesh_nz + k), fractions[1, y]
            ),
            fractions[0, x],
        )
        store_float4(offsets, k, apply_linear(warp.world_to_moving, offset) + make_float4(0, 0, 0, offset[3]))
    # Two short loops let the processor overlap the cache misses of many voxels.
    origin, z_step = apply_affine(warp.fixed_to_moving, make_float4(x, y, 0, 0)), load_float4(warp.fixed_to_moving, 2)
    lower_bound, upper_bound = load_float4(warp.bounds, 0), load_float4(warp.bounds, 1)
    for z in range(z_start, z_stop):
        k = indices[2, z]
        position = origin + z_step * z
        position = position + interpolate_linear(load_float4(offsets, k), load_float4(offsets, k + 1), fractions[2, z])
        overshoot = max_lanes(lower_bound - position, position - upper_bound)
        is_valid = max(overshoot[0], overshoot[1], overshoot[2]) < 0 and position[3] > 0
        store_float4(positions, z, position * make_float4(1, 1, 1, is_valid))
    for z in range(z_start, z_stop):
        store_float4(warped, z, interpolate_voxel(values, load_float4(positions, z)) * warp.value_scale)
    if len(warp.excluded):
        for z in range(z_start, z_stop):
            fraction = interpolate_voxel(warp.excluded, load_float4(positions, z))[0] * warp.value_scale
            positions[z, 3] *= max(np.float32(1) - fraction, _MIN_WEIGHT)


@jit
def _warp_runs(runs: np.ndarray, warp: _Warp, values: np.ndarray, jacobians: np.ndarray) -> None:
    buffer = _allocate_buffer(warp)
    index = 0
    for run in range(len(runs)):
        _warp_run(runs, run, warp, buffer)
        for z in range(runs[run, 2], runs[run, 3]):
            store_float4(values, index, load_float4(buffer, z))
            jacobians[index] = buffer[1, z, 3]
            index += 1


@jit
def _accumulate_gradient(
    image: np.ndarray,
    runs: np.ndarray,
    channel_weights: np.ndarray,
    difference_scales: np.ndarray,
    warp: _Warp,
    gradient: np.ndarray,
) -> float:
    """Warp, subtract the fixed `image` and splat the forces onto `gradient` in one pass, and return the energy."""
    _, mesh_ny, mesh_nz = gradient.shape[:3]
    indices, fractions = warp.mesh_indices, warp.mesh_fractions
    weights, scale = load_float4(channel_weights, 0), load_float4(difference_scales, 0)
    buffer, run_forces = _allocate_buffer(warp), np.zeros((mesh_nz, 4), np.float32)
    energy = 0.0
    for run in range(len(runs)):
        _warp_run(runs, run, warp, buffer)
        x, y, z_start, z_stop = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        row_offset, squares = (x * image.shape[1] + y) * image.shape[2], make_float4(0, 0, 0, 0)
        for z in range(z_start, z_stop):
            residual = load_float4(buffer, z) - load_float4(image, row_offset + z)
            weighted = residual * weights * buffer[1, z, 3]
            squares = squares + weighted * residual
            dx, dy, dz = _compute_central_differences(image, row_offset + z)
            force = make_float4(dot_product(weighted, dx), dot_product(weighted, dy), dot_product(weighted, dz), 0)
            z1_force = force * fractions[2, z]
            accumulate_float4(run_forces, indices[2, z], force - z1_force)
            accumulate_float4(run_forces, indices[2, z] + 1, z1_force)
        energy += 0.5 * dot_product(squares, make_float4(1, 1, 1, 1))
        x0 = (indices[0, x] * mesh_ny + indices[1, y]) * mesh_nz
        x1, fx, fy = x0 + mesh_ny * mesh_nz, fractions[0, x], fractions[1, y]
        for k in range(indices[2, z_start], indices[2, z_stop - 1] + 2):
            force = load_float4(run_forces, k) * scale
            store_float4(run_forces, k, make_float4(0, 0, 0, 0))
            x1_force = force * fx
            x0_force = force - x1_force
            accumulate_float4(gradient, x0 + k, x0_force - x0_force * fy)
            accumulate_float4(gradient, x0 + mesh_nz + k, x0_force * fy)
            accumulate_float4(gradient, x1 + k, x1_force - x1_force * fy)
            accumulate_float4(gradient, x1 + mesh_nz + k, x1_force * fy)
    return energy
