"""Triangle meshes, and smoothing of values along them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from megamorph._utils.serialization import serializable
from megamorph.geometry.smoothing import FWHM_PER_SIGMA

_MIN_COEFFICIENT = 1e-6


@serializable(vertices="vertices", faces="faces", labels="labels")
@dataclass(frozen=True, eq=False)
class Mesh:
    """A triangulated surface.

    Attributes
    ----------
    vertices : numpy.ndarray
        World coordinates in millimetres, with shape (V, 3).
    faces : numpy.ndarray
        Vertex indices with shape (F, 3), counterclockwise when viewed from outside.
    labels : numpy.ndarray
        The number of each vertex's region, or 0 for none.
    """

    vertices: np.ndarray
    faces: np.ndarray
    labels: np.ndarray

    def compute_vertex_areas(self) -> np.ndarray:
        """Return, for each vertex, a third of the area of its faces."""
        return self._sum_over_faces(np.linalg.norm(self._compute_area_vectors(), axis=1) / 3)

    def compute_normals(self) -> np.ndarray:
        """Return the outward unit normal at each vertex."""
        sums = np.stack([self._sum_over_faces(component) for component in self._compute_area_vectors().T], axis=1)
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True), np.float32)

    def compute_edges(self) -> np.ndarray:
        """Return the vertex indices of each edge once, with shape (E, 2)."""
        return np.stack(sparse.triu(self.compute_adjacency()).nonzero(), axis=1)

    def compute_adjacency(self) -> sparse.csr_array:
        """Return the symmetric Boolean matrix of the vertices that share an edge."""
        return self._sum_over_edges(np.ones(self.faces.shape, bool))

    def compute_cotangent_weights(self) -> sparse.csr_array:
        """Return the edge weights of the Laplace-Beltrami operator. Negative weights, of obtuse pairs, become 0."""
        corners = self.vertices[self.faces].astype(np.float64)
        dot_products = ((np.roll(corners, 1, axis=1) - corners) * (np.roll(corners, -1, axis=1) - corners)).sum(axis=2)
        areas = np.linalg.norm(self._compute_area_vectors(), axis=1, keepdims=True)
        return self._sum_over_edges(dot_products / (4 * areas)).maximum(0)

    def _compute_area_vectors(self) -> np.ndarray:
        first, second, third = self.vertices[self.faces.T]
        return np.asarray(np.cross(second - first, third - first) / 2)

    def _sum_over_faces(self, face_values: np.ndarray) -> np.ndarray:
        return np.bincount(self.faces.ravel(), face_values.repeat(3), len(self.vertices))

    def _sum_over_edges(self, corner_values: np.ndarray) -> sparse.csr_array:
        """Add the value of each corner of each face to the opposite edge, in a symmetric matrix."""
        indices = np.roll(self.faces, 1, axis=1).ravel(), np.roll(self.faces, -1, axis=1).ravel()
        matrix = sparse.csr_array((corner_values.ravel(), indices), shape=(len(self.vertices),) * 2)
        return matrix + matrix.T


def concatenate_meshes(meshes: Iterable[Mesh]) -> Mesh:
    """Join `meshes` into one, whose vertices are theirs in order."""
    parts = list(meshes)
    offsets = np.cumsum([0] + [len(mesh.vertices) for mesh in parts[:-1]]).tolist()
    return Mesh(
        np.concatenate([mesh.vertices for mesh in parts]),
        np.concatenate([mesh.faces + offset for mesh, offset in zip(parts, offsets, strict=True)]),
        np.concatenate([mesh.labels for mesh in parts]),
    )


class MeshSmoother:
    """A Gaussian filter of width `fwhm_mm` in geodesic distance, computed by heat diffusion along `mesh`."""

    def __init__(self, mesh: Mesh, fwhm_mm: float) -> None:
        rates = sparse.diags_array(1 / mesh.compute_vertex_areas()) @ mesh.compute_cotangent_weights()
        total_rates = rates.sum(axis=1)
        duration = (fwhm_mm / FWHM_PER_SIGMA) ** 2 / 2
        # The heat kernel is exp(n (step - I)), where n is the number of stable explicit steps. Its Chebyshev series in
        # `step` needs only about 5 sqrt(n) terms.
        max_rate = total_rates.max()
        step_count = duration * max_rate
        self._step = sparse.csr_array(
            rates / max_rate + sparse.diags_array(1 - total_rates / max_rate), dtype=np.float32
        )
        coefficients = special.ive(np.arange(int(6 * np.sqrt(step_count)) + 10), step_count)
        coefficients[1:] *= 2
        self._coefficients = coefficients[coefficients > _MIN_COEFFICIENT].tolist()

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Smooth `values` of shape (..., V). A NaN remains NaN, and has no weight in the other results."""
        columns = values.reshape(-1, values.shape[-1]).T
        is_missing = np.isnan(columns)
        # Rows usually lack the same vertices, and then share one normalization.
        is_present = ~is_missing[:, :1] if (is_missing == is_missing[:, :1]).all() else ~is_missing
        term = np.ascontiguousarray(np.hstack([np.where(is_missing, 0, columns), is_present]), np.float32)
        sums, next_term = self._coefficients[0] * term, self._step @ term
        for coefficient in self._coefficients[1:]:
            sums += coefficient * next_term
            term, next_term = next_term, 2 * (self._step @ next_term) - term
        value_sums, weight_sums = np.hsplit(sums, [columns.shape[1]])
        smoothed = np.divide(value_sums, weight_sums, out=np.full_like(value_sums, np.nan), where=~is_missing)
        return np.asarray(smoothed.T.reshape(values.shape))


def smooth_vertex_values(mesh: Mesh, values: np.ndarray, fwhm_mm: float) -> np.ndarray:
    """Apply a `MeshSmoother` once."""
    return MeshSmoother(mesh, fwhm_mm)(values)
