"""Derive the bundled meshes, megamorph/anatomy/cerebra/meshes.npz, from the label atlas and ICBM152.

    pip install pymeshlab && python scripts/build_atlas_meshes.py

Stored vertex values refer to these meshes, so they must not change within a study format or a model format.
"""

from pathlib import Path

import numpy as np
import pymeshlab
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.measure import marching_cubes

from megamorph.anatomy.atlas import load_atlas_map
from megamorph.anatomy.morphometry.label_atlas import load_label_atlas
from megamorph.anatomy.morphometry.labels import CORTICAL_REGIONS, RIGHT_LABELS, STRUCTURE_NAMES, Structure
from megamorph.anatomy.morphometry.meshes import HEMISPHERE_NAMES, MESHED_STRUCTURES, VERTEX_UNIT_MM
from megamorph.anatomy.morphometry.tissue_levels import INTERIOR_STRUCTURES
from megamorph.geometry import Volume
from megamorph.geometry.interpolation import resample_scalar_volume
from megamorph.geometry.mesh import Mesh, smooth_vertex_values
from megamorph.geometry.smoothing import smooth_volume

OUTPUT_PATH = Path(__file__).parents[1] / "megamorph" / "anatomy" / "cerebra" / "meshes.npz"
CORTEX_EDGE_MM, STRUCTURE_EDGE_MM = 3.0, 2.0
# Averaging over people blurs the thin white matter of a gyrus, so its surface is below a probability of one half.
WHITE_PROBABILITY = 0.4
LABEL_FWHM_MM = 4


def make_spherical_mesh(mask: Volume, level: float, edge_mm: float) -> Mesh:
    """Triangulate `mask` with the least smoothing that gives it the topology of a sphere."""
    for fwhm_mm in np.arange(2.5, 5, 0.25):
        mesh = make_closed_mesh(smooth_volume(mask, fwhm_mm), level, edge_mm)
        if len(mesh.vertices) - len(mesh.compute_edges()) + len(mesh.faces) == 2:
            return mesh
    raise RuntimeError("The mesh has a handle at every smoothing width.")


def make_closed_mesh(field: Volume, level: float, edge_mm: float) -> Mesh:
    """Triangulate the boundary of the largest component above `level`, with uniform edges and no labels."""
    components, _ = ndimage.label(field.values > level)
    is_inside = ndimage.binary_fill_holes(components == np.bincount(components.ravel())[1:].argmax() + 1)
    values = np.where(is_inside, field.values.clip(level + 0.02), field.values.clip(None, level - 0.02))
    voxels, faces, _, _ = marching_cubes(values, level, gradient_direction="ascent")
    mesh_set = pymeshlab.MeshSet()
    mesh_set.add_mesh(pymeshlab.Mesh(field.grid.to_world(voxels).astype(float), faces))
    mesh_set.apply_coord_taubin_smoothing()
    mesh_set.meshing_isotropic_explicit_remeshing(
        targetlen=pymeshlab.PureValue(edge_mm), featuredeg=180, checksurfdist=False, iterations=8
    )
    result = mesh_set.current_mesh()
    vertices, faces = result.vertex_matrix(), result.face_matrix()
    assert np.linalg.det(vertices[faces]).sum() > 0, "the faces are clockwise"
    return Mesh(vertices, faces, np.zeros(len(vertices), np.uint16))


def make_hemisphere_mesh(atlas: Volume, is_right: bool) -> Mesh:
    """Triangulate the white surface, which encloses the ventricles and nuclei, and label it."""

    def make_mask(left_labels: tuple[int, ...]) -> np.ndarray:
        return np.isin(atlas.values, [RIGHT_LABELS.get(left, 0) if is_right else left for left in left_labels])

    cortex = make_mask(CORTICAL_REGIONS[:31])
    interior = make_mask(tuple(label for label in INTERIOR_STRUCTURES if label in RIGHT_LABELS))
    wm_probability = resample_scalar_volume(load_atlas_map("wm"), atlas.grid).values
    wm = make_mask((Structure.CEREBRAL_WHITE_MATTER,))
    mask = Volume(np.maximum(wm_probability * cortex, interior | wm), atlas.grid)
    mesh = make_spherical_mesh(mask, WHITE_PROBABILITY, CORTEX_EDGE_MM)
    outer_points = mesh.vertices + mesh.compute_normals()
    distances, indices = KDTree(atlas.grid.to_world(np.argwhere(cortex))).query(outer_points)
    labels = np.where(distances < 1.5, atlas.values[cortex][indices], 0)
    candidates = np.unique(labels)
    votes = smooth_vertex_values(mesh, (labels == candidates[:, None]).astype(np.float32), LABEL_FWHM_MM)
    return Mesh(mesh.vertices, mesh.faces, candidates[votes.argmax(axis=0)].astype(np.uint16))


def make_structure_mesh(atlas: Volume, label: int) -> Mesh:
    mesh = make_spherical_mesh(Volume((atlas.values == label).astype(np.float32), atlas.grid), 0.5, STRUCTURE_EDGE_MM)
    return Mesh(mesh.vertices, mesh.faces, np.full(len(mesh.vertices), label, np.uint16))


def main() -> None:
    atlas = load_label_atlas()
    meshes = {name: make_hemisphere_mesh(atlas, name == "rh") for name in HEMISPHERE_NAMES}
    meshes |= {STRUCTURE_NAMES[label]: make_structure_mesh(atlas, label) for label in MESHED_STRUCTURES}
    arrays = {}
    for name, mesh in meshes.items():
        print(f"{name}: {len(mesh.vertices)} vertices, {mesh.compute_vertex_areas().sum():.0f} mm²")
        arrays[f"{name}_vertices"] = np.rint(mesh.vertices / VERTEX_UNIT_MM).astype(np.int16)
        arrays[f"{name}_faces"] = mesh.faces.astype(np.uint16)
        arrays[f"{name}_labels"] = mesh.labels
    np.savez_compressed(OUTPUT_PATH, **arrays)


if __name__ == "__main__":
    main()
