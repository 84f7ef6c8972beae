"""The vertices at which a vertexwise measure has values, and their smoothing. They are the same in every study."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np

from megamorph.anatomy.morphometry.measure_specs import SurfaceName, VertexMeasureSpec
from megamorph.anatomy.morphometry.meshes import load_atlas_surfaces
from megamorph.geometry.mesh import Mesh, MeshSmoother, concatenate_meshes

# A missing vertex is interpolated if the measured vertices hold at least this much of the smoothing kernel's weight.
_MIN_MEASURED_WEIGHT = 0.25


@dataclass(frozen=True, eq=False)
class VertexLayout:
    """Named meshes in MNI space. A feature vector has one column for each of their vertices that has a label."""

    meshes: dict[str, Mesh]

    @cached_property
    def mesh(self) -> Mesh:
        """All meshes, concatenated."""
        return concatenate_meshes(self.meshes.values())

    @cached_property
    def vertex_indices(self) -> np.ndarray:
        """The index in `mesh` of each column."""
        return np.flatnonzero(self.mesh.labels)

    @cached_property
    def mesh_slices(self) -> dict[str, slice]:
        """The range of each mesh's vertices in `mesh`."""
        bounds = np.cumsum([0, *(len(mesh.vertices) for mesh in self.meshes.values())]).tolist()
        return {name: slice(*bounds[index : index + 2]) for index, name in enumerate(self.meshes)}

    def expand_values(self, vectors: np.ndarray) -> np.ndarray:
        """Convert the last axis from columns to all vertices of `mesh`, with NaN for those without a label."""
        values = np.full((*vectors.shape[:-1], len(self.mesh.vertices)), np.nan, np.float32)
        values[..., self.vertex_indices] = vectors
        return values


@cache
def load_vertex_layout(surface: SurfaceName) -> VertexLayout:
    surfaces = load_atlas_surfaces()
    return VertexLayout(surfaces.cortex if surface == "cortex" else surfaces.structures)


def smooth_vertex_measure(spec: VertexMeasureSpec, vectors: np.ndarray, fwhm_mm: float) -> np.ndarray:
    """Smooth `vectors` of shape (..., columns) along the mesh, after interpolating small areas of missing values.

    Whether a value remains NaN does not depend on `fwhm_mm`.
    """
    if (is_missing := np.isnan(vectors)).any():
        operands = np.stack([np.where(is_missing, 0, vectors), ~is_missing])
        sums, weights = _smooth_columns(spec.surface, operands, spec.default_fwhm_mm)
        vectors = np.divide(sums, weights, out=vectors.copy(), where=is_missing & (weights >= _MIN_MEASURED_WEIGHT))
    return _smooth_columns(spec.surface, vectors, fwhm_mm)


def _smooth_columns(surface: SurfaceName, vectors: np.ndarray, fwhm_mm: float) -> np.ndarray:
    layout = load_vertex_layout(surface)
    return _get_smoother(surface, fwhm_mm)(layout.expand_values(vectors))[..., layout.vertex_indices]


@lru_cache(maxsize=4)
def _get_smoother(surface: SurfaceName, fwhm_mm: float) -> MeshSmoother:
    return MeshSmoother(load_vertex_layout(surface).mesh, fwhm_mm)
