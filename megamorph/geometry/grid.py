"""Voxel grids in world space, and images on them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class Grid:
    """A regular grid of voxel centres.

    Attributes
    ----------
    shape : tuple of int
        The number of voxels along each of the three axes.
    affine : numpy.ndarray
        The 4 x 4 matrix from voxel indices to world coordinates (RAS, in millimetres).
    """

    shape: tuple[int, int, int]
    affine: np.ndarray

    def __post_init__(self) -> None:
        affine = np.array(self.affine, dtype=np.float64)
        affine.setflags(write=False)
        object.__setattr__(self, "affine", affine)
        object.__setattr__(self, "shape", tuple(int(size) for size in self.shape))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self.shape == other.shape and np.array_equal(self.affine, other.affine)

    def __hash__(self) -> int:
        return hash((self.shape, tuple(self.affine.flat)))

    @classmethod
    def from_center(cls, shape: ArrayLike, voxel_mm: ArrayLike, center: ArrayLike = (0, 0, 0)) -> Grid:
        """Create an axis-aligned grid whose midpoint is at the world coordinates `center`."""
        sizes, spacing = np.broadcast_to(shape, 3), np.broadcast_to(voxel_mm, 3)
        affine = np.diag([*spacing, 1.0])
        affine[:3, 3] = np.asarray(center) - spacing * (sizes - 1) / 2
        return cls(tuple(sizes), affine)

    @property
    def voxel_mm(self) -> np.ndarray:
        """The voxel size along each axis."""
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    @property
    def voxel_mm3(self) -> float:
        """The volume of one voxel."""
        return abs(float(np.linalg.det(self.affine[:3, :3])))

    @property
    def extent_mm(self) -> np.ndarray:
        """The size of the field of view along each axis."""
        return np.asarray(self.voxel_mm * self.shape)

    @property
    def center(self) -> np.ndarray:
        """The world coordinates of the grid's midpoint."""
        return self.to_world((np.array(self.shape) - 1) / 2)

    @property
    def inverse_affine(self) -> np.ndarray:
        """The matrix from world coordinates to voxel indices."""
        return np.linalg.inv(self.affine)

    def to_world(self, indices: ArrayLike) -> np.ndarray:
        """Convert voxel indices of shape (..., 3) to world coordinates."""
        return transform_points(self.affine, indices)

    def compute_coordinates(self) -> np.ndarray:
        """Return the world coordinates of every voxel, with shape (X, Y, Z, 3)."""
        return self.to_world(np.moveaxis(np.indices(self.shape, dtype=np.float32), 0, -1))

    def compute_axis_coordinates(self, other: Grid) -> list[np.ndarray]:
        """Return, for each axis, the voxel centres of `other` in this grid's voxel coordinates.

        The axes of the two grids must be parallel.
        """
        to_voxels = self.inverse_affine @ other.affine
        return [np.arange(size) * to_voxels[axis, axis] + to_voxels[axis, 3] for axis, size in enumerate(other.shape)]

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        """Return a mask of the world `points` that lie in the field of view."""
        voxels = transform_points(self.inverse_affine, points[..., :3])
        is_inside = (voxels >= -0.5) & (voxels <= np.array(self.shape, np.float32) - 0.5)
        return is_inside[..., 0] & is_inside[..., 1] & is_inside[..., 2]

    def apply_affine(self, matrix: np.ndarray) -> Grid:
        """Return the grid transformed by the world-to-world affine `matrix`."""
        return Grid(self.shape, matrix @ self.affine)

    def select_box(self, start: ArrayLike, stop: ArrayLike) -> Grid:
        """Return the grid of the voxel indices from `start` up to `stop`, which may extend beyond this grid."""
        affine = self.affine.copy()
        affine[:3, 3] = self.to_world(start)
        return Grid(tuple(np.subtract(stop, start)), affine)

    def add_border(self, voxel_count: int) -> Grid:
        """Return the grid extended by `voxel_count` voxels on every side, to match `numpy.pad`."""
        return self.select_box([-voxel_count] * 3, np.add(self.shape, voxel_count))

    def with_shape(self, shape: ArrayLike) -> Grid:
        """Return a grid of `shape` over the same field of view."""
        sizes = np.broadcast_to(shape, 3)
        ratio = np.array(self.shape) / sizes
        scaling = np.diag([*ratio, 1.0])
        scaling[:3, 3] = (ratio - 1) / 2
        return Grid(tuple(sizes), self.affine @ scaling)

    def with_spacing(self, voxel_mm: ArrayLike) -> Grid:
        """Return a grid over the same field of view, with the voxel size nearest to `voxel_mm` that divides it."""
        return self.with_shape(np.maximum(np.rint(self.extent_mm / np.asarray(voxel_mm)), 1).astype(int))

    def merge_blocks(self, block_shape: np.ndarray) -> Grid:
        """Return a grid with one voxel for each block of `block_shape` voxels. The last blocks may be incomplete."""
        sizes = -(-np.array(self.shape) // block_shape)
        return self.select_box((0, 0, 0), sizes * block_shape).with_shape(sizes)


@dataclass(frozen=True, eq=False)
class Volume:
    """An image on a grid.

    Attributes
    ----------
    values : numpy.ndarray
        The voxel values, with shape (X, Y, Z) or (X, Y, Z, channels).
    grid : Grid
        The world coordinates of the voxels.
    """

    values: np.ndarray
    grid: Grid

    def __post_init__(self) -> None:
        if self.values.shape[:3] != self.grid.shape:
            raise ValueError(f"`values` has shape {self.values.shape}, but `grid` has shape {self.grid.shape}.")

    def apply_affine(self, matrix: np.ndarray) -> Volume:
        """Return the same values on the grid transformed by the world-to-world affine `matrix`."""
        return Volume(self.values, self.grid.apply_affine(matrix))

    def get_channel(self, index: int) -> Volume:
        return Volume(self.values[..., index], self.grid)

    def subsample_to_spacing(self, spacing_mm: float) -> Volume:
        """Keep voxels that are about `spacing_mm` apart, without averaging."""
        strides = np.maximum(np.rint(spacing_mm / self.grid.voxel_mm), 1).astype(int)
        values = np.ascontiguousarray(self.values[:: strides[0], :: strides[1], :: strides[2]])
        return Volume(values, Grid(values.shape[:3], self.grid.affine @ np.diag([*strides, 1])))

    def crop_to_box(self, start: np.ndarray, stop: np.ndarray) -> Volume:
        """Keep the voxel indices from `start` up to `stop`, both clipped to the image."""
        start, stop = np.clip(start, 0, self.grid.shape), np.clip(stop, 0, self.grid.shape)
        values = self.values[tuple(map(slice, start, stop, strict=True))]
        return Volume(np.ascontiguousarray(values), self.grid.select_box(start, stop))


def transform_points(matrix: np.ndarray, points: ArrayLike) -> np.ndarray:
    """Apply the 4 x 4 affine `matrix` to `points` of shape (..., 3). The result for float32 points is float32."""
    array = np.asarray(points)
    matrix = matrix.astype(np.float32) if array.dtype == np.float32 else matrix
    transformed: np.ndarray = array.reshape(-1, 3) @ matrix[:3, :3].T + matrix[:3, 3]
    return transformed.reshape(array.shape)
