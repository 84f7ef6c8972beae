"""The mapping between the columns of a feature set and the voxels of its images, or the vertices of its meshes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, override

import numpy as np

from megamorph.anatomy import TISSUES
from megamorph.anatomy.features.registry import find_feature_spec, strip_fwhm_suffix
from megamorph.anatomy.morphometry.vertex_values import VertexLayout
from megamorph.exceptions import MegamorphError
from megamorph.geometry import Grid, Volume
from megamorph.geometry.mesh import Mesh
from megamorph.learn.data.sources import FeatureSource
from megamorph.stats.chunked_matrix import ChunkedMatrix

_MIN_MEAN_TISSUE = 0.1
_MIN_RELATIVE_STD = 0.05  # relative to the 95th percentile in the channel


@dataclass(frozen=True, eq=False)
class VertexMap:
    """One value for each vertex of a mesh in MNI space."""

    values: np.ndarray
    mesh_name: str
    mesh: Mesh


type SpatialMap = Volume | VertexMap


@dataclass(frozen=True, eq=False)
class Masker:
    """The voxel and the channel of each column. `grid` is None for a feature set that is not an image."""

    grid: Grid | None
    voxel_indices: np.ndarray  # flat indices into `grid`; without a grid, the column indices in the feature set
    channel_indices: np.ndarray
    channel_names: list[str]

    @classmethod
    def from_source(cls, source: FeatureSource, feature_name: str) -> Self:
        index_image = source.get_layout(feature_name)
        if index_image is None:
            n_columns = source.count_features(feature_name)
            return cls(None, np.arange(n_columns), np.zeros(n_columns, int), [feature_name])
        column_indices, n_channels = index_image.values.ravel(), index_image.values.shape[3]
        flat_indices = np.flatnonzero(column_indices >= 0)
        voxel_indices, channel_indices = np.divmod(flat_indices[np.argsort(column_indices[flat_indices])], n_channels)
        spec = find_feature_spec(feature_name)
        if n_channels == 1:
            channel_names = [strip_fwhm_suffix(feature_name)]
        else:
            channel_names = list((spec.channels if spec else TISSUES)[:n_channels])
        return cls(index_image.grid, voxel_indices, channel_indices, channel_names)

    def __len__(self) -> int:
        return len(self.voxel_indices)

    @property
    def is_spatial(self) -> bool:
        """Whether the columns have coordinates and neighbors, unlike the measures of a table."""
        return self.grid is not None

    @property
    def extent_unit(self) -> str:
        return "ml"

    def compute_extents(self) -> np.ndarray:
        """Return the volume or area that each column represents, in `extent_unit`."""
        assert self.grid is not None
        return np.full(len(self), self.grid.voxel_mm3 / 1000)

    def select_columns(self, selection: np.ndarray) -> Self:
        return replace(
            self, voxel_indices=self.voxel_indices[selection], channel_indices=self.channel_indices[selection]
        )

    def get_channel_masks(self) -> dict[str, np.ndarray]:
        """Return a boolean mask of the columns for each channel that has any."""
        return {self.channel_names[index]: self.channel_indices == index for index in np.unique(self.channel_indices)}

    def to_images(self, values: np.ndarray, fill_value: float = 0) -> Mapping[str, SpatialMap]:
        """Scatter one value for each column into a map for each channel; none if the columns are not spatial."""
        return self.to_volumes(values, fill_value)

    def to_volumes(self, values: np.ndarray, fill_value: float = 0) -> dict[str, Volume]:
        """Scatter `values`, whose first axis is the columns, into one image for each channel; none without a grid."""
        if self.grid is None:
            return {}
        dtype = np.float32 if values.dtype.kind == "f" else np.int32
        images = {}
        for name, channel_mask in self.get_channel_masks().items():
            flat_image = np.full((np.prod(self.grid.shape), *values.shape[1:]), fill_value, dtype)
            flat_image[self.voxel_indices[channel_mask]] = values[channel_mask]
            images[name] = Volume(flat_image.reshape(*self.grid.shape, *values.shape[1:]), self.grid)
        return images

    def extract_values(self, image: np.ndarray) -> np.ndarray:
        """Return the value of the array `image` at the voxel or vertex of each column."""
        values: np.ndarray = image.ravel()[self.voxel_indices]
        return values

    def apply_relative_threshold(self, values: np.ndarray, fraction: float) -> np.ndarray:
        """Zero the values whose magnitude is at most `fraction` of the maximum in their channel.

        The threshold is set for each channel, so that large effects in CSF do not hide those in grey matter.
        """
        channel_maxima = np.zeros(len(self.channel_names))
        np.maximum.at(channel_maxima, self.channel_indices, np.abs(values))
        thresholded: np.ndarray = values * (np.abs(values) > fraction * channel_maxima[self.channel_indices])
        return thresholded

    def get_world_coordinates(self) -> np.ndarray:
        """Return the world coordinates of each column's voxel, with shape (n_columns, 3)."""
        assert self.grid is not None
        return self.grid.to_world(np.stack(np.unravel_index(self.voxel_indices, self.grid.shape), axis=1))

    @cached_property
    def neighbor_indices(self) -> np.ndarray:
        """The six face-adjacent columns of each column in the same channel, with -1 where there is none."""
        if self.grid is None:
            return np.full((len(self), 6), -1, np.int32)
        x, y, z = np.add(np.unravel_index(self.voxel_indices, self.grid.shape), 1)
        padded_indices = np.full((*np.add(self.grid.shape, 2), len(self.channel_names)), -1, np.int32)
        padded_indices[x, y, z, self.channel_indices] = np.arange(len(self))
        offsets = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
        neighbors = [padded_indices[x + dx, y + dy, z + dz, self.channel_indices] for dx, dy, dz in offsets]
        return np.stack(neighbors, axis=1)

    def compute_neighbor_mean(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of `values` over each column's neighbors, or the column's own value if it has none."""
        neighbor_counts = (self.neighbor_indices >= 0).sum(axis=1)
        neighbor_sums = np.append(values, 0)[self.neighbor_indices].sum(axis=1)
        return np.where(neighbor_counts > 0, neighbor_sums / np.maximum(neighbor_counts, 1), values)

    def find_local_maxima(self, values: np.ndarray) -> np.ndarray:
        """Return the indices of the columns that have no neighbor with a greater value, in decreasing order."""
        indices = np.flatnonzero(values >= np.append(values, -np.inf)[self.neighbor_indices].max(axis=1))
        return indices[np.argsort(-values[indices], kind="stable")]


@dataclass(frozen=True, eq=False)
class VertexMasker(Masker):
    """The vertex of each column. `voxel_indices` index `layout.mesh`, and each of its parts is a channel."""

    layout: VertexLayout

    @classmethod
    def from_layout(cls, layout: VertexLayout) -> Self:
        stops = [vertices.stop for vertices in layout.mesh_slices.values()]
        channel_indices = np.searchsorted(stops, layout.vertex_indices, side="right")
        return cls(None, layout.vertex_indices, channel_indices, list(layout.meshes), layout)

    @property
    @override
    def is_spatial(self) -> bool:
        return True

    @property
    @override
    def extent_unit(self) -> str:
        return "mm2"

    @override
    def compute_extents(self) -> np.ndarray:
        return self.extract_values(self.layout.mesh.compute_vertex_areas())

    @override
    def to_images(self, values: np.ndarray, fill_value: float = 0) -> Mapping[str, SpatialMap]:
        all_values = np.full(
            len(self.layout.mesh.vertices), fill_value, np.float32 if values.dtype.kind == "f" else int
        )
        all_values[self.voxel_indices] = values
        return {
            name: VertexMap(all_values[self.layout.mesh_slices[name]], name, self.layout.meshes[name])
            for name in self.get_channel_masks()
        }

    @override
    def get_world_coordinates(self) -> np.ndarray:
        """Return the MNI coordinates of each column's vertex."""
        coordinates: np.ndarray = self.layout.mesh.vertices[self.voxel_indices]
        return coordinates

    @cached_property
    @override
    def neighbor_indices(self) -> np.ndarray:
        """The columns that share an edge with each column, padded with -1."""
        adjacency = self.layout.mesh.compute_adjacency()[self.voxel_indices][:, self.voxel_indices]
        degrees = np.diff(adjacency.indptr)
        neighbors = np.full((len(self), degrees.max(initial=1)), -1, np.int32)
        neighbors[np.arange(neighbors.shape[1]) < degrees[:, None]] = adjacency.indices
        return neighbors


def compute_dominance_mask(matrix: ChunkedMatrix, masker: Masker) -> np.ndarray:
    """Return a mask of the columns whose tissue is, on average, more than half of all the tissue in their voxel.

    Modulation scales every tissue in a voxel alike, so elsewhere a tissue's map mostly follows the volume of another.
    A fissure or a ventricle grows by multiples, so modulated brain tissue must also exceed twice the voxel's CSF.
    `matrix` must have all channels. For features that are not amounts of tissue, every column is selected.
    """
    spec = find_feature_spec(matrix.feature_name)
    if not (spec and spec.is_tissue_fraction):
        return np.ones(len(masker), bool)
    mean, _ = matrix.compute_moments()
    is_csf = masker.get_channel_masks()["csf"]
    total, csf = (np.bincount(masker.voxel_indices, values)[masker.voxel_indices] for values in (mean, mean * is_csf))
    is_dominant: np.ndarray = mean > total / 2
    if spec.measures_volume:
        is_dominant &= is_csf | (mean > 2 * csf)
    return is_dominant


def compute_informative_mask(matrix: ChunkedMatrix, masker: Masker) -> np.ndarray:
    """Return a mask of the columns to analyze.

    Constant columns are always excluded. So are the voxels of a tissue map that hold little of the tissue, and the
    voxels of any other image that vary little relative to the rest of their channel.
    """
    mean, std = matrix.compute_moments()
    mask: np.ndarray = std > 1e-6 * np.abs(mean)
    spec = find_feature_spec(matrix.feature_name)
    if masker.grid is not None and spec and spec.is_tissue_fraction:
        mask &= mean > _MIN_MEAN_TISSUE
    elif masker.grid is not None:
        for channel_mask in masker.get_channel_masks().values():
            if (mask & channel_mask).any():
                min_std = _MIN_RELATIVE_STD * np.quantile(std[mask & channel_mask], 0.95)
                mask[channel_mask] &= std[channel_mask] > min_std
    if not mask.any():
        raise MegamorphError(
            f"All {matrix.n_columns:,} columns of the feature set {matrix.feature_name!r} are constant across the "
            f"{len(matrix)} scans, or hold too little tissue."
        )
    return mask
