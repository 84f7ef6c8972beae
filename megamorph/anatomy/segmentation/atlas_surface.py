"""The atlas's intracranial surface, as vertices with normals, and the smoothing of values along it."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage, sparse
from scipy.spatial import KDTree

from megamorph.anatomy.atlas import compute_brain_distance, make_atlas_grid
from megamorph.geometry import Volume
from megamorph.geometry.interpolation import resample_volume, sample_points
from megamorph.geometry.simd import pad_to_float4
from megamorph.geometry.smoothing import smooth_volume

SKULL_MARGIN_MM = 1.0  # from the atlas's brain mask to the surface
_VERTEX_SPACING_MM = 4
_NEIGHBOR_COUNT = 13


@dataclass(frozen=True, eq=False)
class AtlasSurface:
    """A surface in MNI space with one vertex for each voxel of `mask`. Offsets are along its outward normals."""

    mask: Volume
    points: np.ndarray
    normals: np.ndarray
    skull_offsets: np.ndarray  # typical offsets of the inner surface of the skull
    skull_thicknesses: np.ndarray  # typical of the vault
    neighbor_weights: sparse.csr_array  # a Gaussian average over each vertex and its neighbours
    nearest_vertices: np.ndarray  # the index of the vertex that is nearest to each voxel

    def make_rays(self, offsets_mm: np.ndarray) -> np.ndarray:
        """Return the points at `offsets_mm`, which has one row for each vertex or is the same for all."""
        return np.asarray(self.points[:, None] + offsets_mm[..., None].astype(np.float32) * self.normals[:, None])

    def average_values(
        self, values: np.ndarray, weights: np.ndarray, fwhm_mm: float, *, prior_weight: float
    ) -> np.ndarray:
        """Return local weighted means, which shrink to zero where the `weights` are below `prior_weight`."""
        sums = []
        for terms in (weights * values, weights + prior_weight):
            dense = np.zeros(self.mask.grid.shape, np.float32)
            dense[self.mask.values] = terms
            sums.append(smooth_volume(Volume(dense, self.mask.grid), fwhm_mm).values[self.mask.values])
        return np.asarray(sums[0] / sums[1])

    def extend_values(self, values: np.ndarray) -> Volume:
        """Return a smooth volume with the value of the nearest vertex in each voxel."""
        return smooth_volume(
            Volume(values.astype(np.float32)[self.nearest_vertices], self.mask.grid), _VERTEX_SPACING_MM
        )


@cache
def make_atlas_surface() -> AtlasSurface:
    distance = compute_brain_distance()
    grid = make_atlas_grid(_VERTEX_SPACING_MM).add_border(3)
    gradients = np.gradient(smooth_volume(distance, 8).values)
    field = Volume(np.stack([*gradients, distance.values - SKULL_MARGIN_MM], -1), distance.grid)
    mask = np.abs(resample_volume(field, grid).values[..., 3]) < _VERTEX_SPACING_MM / 2
    points = pad_to_float4(grid.compute_coordinates()[mask])
    for _ in range(3):  # project the voxel centres onto the surface
        values = sample_points(field, points)
        normals = pad_to_float4(values[:, :3] / np.linalg.norm(values[:, :3], axis=1, keepdims=True))
        points = points - values[:, 3:] * normals
    # Towards the top of the head, the atlas's mask leaves out more CSF and the skull is thicker.
    height = ((points[:, 2] - 10) / 70).clip(0, 1) ** 2
    nearest_voxels = ndimage.distance_transform_edt(~mask, return_distances=False, return_indices=True)
    return AtlasSurface(
        mask=Volume(mask, grid),
        points=points,
        normals=normals,
        skull_offsets=5 * height,
        skull_thicknesses=5.5 + 2.5 * height,
        neighbor_weights=_make_neighbor_weights(points[:, :3]),
        nearest_vertices=(np.cumsum(mask).reshape(mask.shape) - 1)[tuple(nearest_voxels)],
    )


def _make_neighbor_weights(points: np.ndarray) -> sparse.csr_array:
    distances, indices = KDTree(points).query(points, _NEIGHBOR_COUNT)
    weights = np.exp(-0.5 * (distances / _VERTEX_SPACING_MM) ** 2).astype(np.float32)
    weights /= weights.sum(axis=1, keepdims=True)
    return sparse.csr_array((weights.ravel(), indices.ravel(), _NEIGHBOR_COUNT * np.arange(len(points) + 1)))
