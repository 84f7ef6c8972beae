"""Vertex maps, rendered on their meshes as PNG files."""

from collections.abc import Sequence

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize

from megamorph.geometry.mesh import Mesh, concatenate_meshes
from megamorph.report.plotting.style import (
    DIVERGING_COLORMAP,
    LABEL_COLORMAP,
    compute_overlay_opacity,
    create_figure,
    encode_screen_png,
)
from megamorph.stats.masker import VertexMap

# The title, the sign of x in the hemisphere, and the sign of x of the viewer.
_VIEWS = (("left, lateral", -1, -1), ("left, medial", -1, 1), ("right, medial", 1, -1), ("right, lateral", 1, 1))
_BASE_INTENSITY = 0.8
_GAP_MM = 6


def plot_vertex_maps(maps: Sequence[VertexMap], unit: str | None) -> bytes:
    """Plot lateral and medial views of each hemisphere, with 0 uncolored. Without a `unit`, the maps hold labels."""
    limit = max(float(np.abs(vertex_map.values).max()) for vertex_map in maps) or 1
    with create_figure(len(_VIEWS), height=1.9, width=7.2) as (figure, all_axes):
        for axes, (title, side, viewer_side) in zip(all_axes, _VIEWS, strict=True):
            axes.set_axis_off()
            if visible := [each for each in maps if each.mesh.vertices[:, 0].mean() * side > 0]:
                colors = _compute_colors(np.concatenate([each.values for each in visible]), limit, unit)
                axes.add_collection(
                    _project_faces(_arrange_meshes([each.mesh for each in visible]), colors, viewer_side)
                )
                axes.set(aspect="equal", title=title)
                axes.autoscale_view()
        if unit is not None:
            mappable = ScalarMappable(Normalize(-limit, limit), DIVERGING_COLORMAP)
            figure.colorbar(mappable, ax=all_axes, label=unit, fraction=0.02, pad=0.01, shrink=0.8)
        return encode_screen_png(figure)


def _arrange_meshes(meshes: Sequence[Mesh]) -> Mesh:
    """Join the meshes in two columns of the sagittal plane, so that none hides another."""
    cell_mm = np.max([np.ptp(mesh.vertices, axis=0) for mesh in meshes], axis=0) + _GAP_MM
    return concatenate_meshes(
        Mesh(mesh.vertices - mesh.vertices.mean(axis=0) - cell_mm * (0, index % 2, index // 2), mesh.faces, mesh.labels)
        for index, mesh in enumerate(meshes)
    )


def _compute_colors(values: np.ndarray, limit: float, unit: str | None) -> np.ndarray:
    if unit is None:
        colors, opacity = LABEL_COLORMAP((values - 1) % LABEL_COLORMAP.N), values != 0
    else:
        colors, opacity = DIVERGING_COLORMAP((values / limit + 1) / 2), compute_overlay_opacity(values / limit)
    return np.asarray(_BASE_INTENSITY + opacity[:, None] * (colors[:, :3] - _BASE_INTENSITY))


def _project_faces(mesh: Mesh, colors: np.ndarray, viewer_side: int) -> PolyCollection:
    """Return the shaded faces that point towards the viewer, the most distant first."""
    incidence = (mesh.compute_normals()[:, 0] * viewer_side)[mesh.faces].mean(axis=1)
    face_indices = np.argsort(mesh.vertices[mesh.faces, 0].mean(axis=1) * viewer_side)
    face_indices = face_indices[incidence[face_indices] > -0.3]
    faces, shading = mesh.faces[face_indices], 0.45 + 0.55 * incidence[face_indices, None].clip(0, 1)
    polygons = mesh.vertices[faces][..., 1:] * (viewer_side, 1)
    return PolyCollection(polygons, facecolors=colors[faces].mean(axis=1) * shading, linewidths=0, antialiased=False)
