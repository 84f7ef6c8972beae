"""A scan's measures on the template's meshes, whose vertices correspond between scans."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from megamorph.anatomy.morphometry.labels import CORTICAL_REGIONS, STRUCTURE_NAMES
from megamorph.anatomy.morphometry.meshes import MESHED_STRUCTURES, TemplateSurfaces, load_atlas_surfaces
from megamorph.anatomy.morphometry.parcellation import Parcellation
from megamorph.anatomy.morphometry.thickness import CorticalSamples, measure_cortex
from megamorph.anatomy.registration.nonlinear import Registration
from megamorph.anatomy.registration.template import Template
from megamorph.anatomy.segmentation.tissue_maps import Segmentation
from megamorph.geometry import Volume
from megamorph.geometry.displacement import displace_points, inverse_displace_points
from megamorph.geometry.grid import transform_points
from megamorph.geometry.isosurface import sample_isosurface
from megamorph.geometry.mesh import Mesh, concatenate_meshes
from megamorph.geometry.simd import pad_to_float4
from megamorph.geometry.smoothing import smooth_volume

_VERTEX_SUPPORT_MM2 = 14  # A vertex averages the nearest samples that cover about this area, twice its own.
_MAX_REGISTRATION_ERROR_MM = 6  # A sample counts only if it is within this distance plus one voxel of the vertex.
_MIN_NEIGHBOR_COUNT = 3
_OPPOSITE_SIDE_WEIGHT = 0.02  # of a sample that faces away from the vertex's normal
_MIN_AREA_FRACTION = 0.2  # of a region's area on the warped mesh, below which its means are not representative


@dataclass(frozen=True, eq=False)
class SurfaceMeasures:
    """The vertex values of the concatenated meshes, and regional values in the order of `CORTICAL_REGIONS`.

    NaN marks the medial wall, and whatever is absent from the scan or cut by its field of view.
    """

    thickness: np.ndarray  # in mm
    displacement: np.ndarray  # in the template's mm, positive outward
    regional_thickness: np.ndarray  # in mm
    regional_area: np.ndarray  # of the white surface, in mm²
    regional_curvature: np.ndarray  # the mean absolute mean curvature of the white surface, in 1/mm


def make_template_surfaces(template: Template, mni_registration: Registration) -> TemplateSurfaces:
    """Warp the bundled meshes to `template`. `mni_registration` is the result of `register_atlas`."""

    def warp_mesh(mesh: Mesh) -> Mesh:
        points = pad_to_float4(transform_points(np.linalg.inv(mni_registration.affine), mesh.vertices))
        vertices = inverse_displace_points(mni_registration.get_displacement(template), points)[:, :3]
        return replace(mesh, vertices=np.ascontiguousarray(vertices))

    atlas = load_atlas_surfaces()
    return TemplateSurfaces(
        {name: warp_mesh(mesh) for name, mesh in atlas.cortex.items()},
        {name: warp_mesh(mesh) for name, mesh in atlas.structures.items()},
    )


def measure_surfaces(
    segmentation: Segmentation,
    registration: Registration,
    template: Template,
    parcellation: Parcellation,
    surfaces: TemplateSurfaces,
) -> SurfaceMeasures:
    """Measure a scan's cortex and the shapes of its subcortical structures."""

    def warp_mesh(mesh: Mesh) -> Mesh:
        points = displace_points(registration.get_displacement(template), pad_to_float4(mesh.vertices))
        return replace(mesh, vertices=transform_points(registration.affine, points[:, :3]))

    samples = measure_cortex(segmentation.maps, parcellation.labels.values)
    hemispheres = [warp_mesh(mesh) for mesh in surfaces.cortex.values()]
    cortex = concatenate_meshes(hemispheres)
    is_truncated = dict(zip(STRUCTURE_NAMES, np.isnan(parcellation.volumes_ml), strict=True))
    displacements = [
        np.full(len(mesh.vertices), np.nan, np.float32)
        if is_truncated[label]
        else compute_displacement(mesh, warp_mesh(mesh), parcellation.get_membership_map(label), registration.affine)
        for label, mesh in zip(MESHED_STRUCTURES, surfaces.structures.values(), strict=True)
    ]

    areas = _sum_by_region(samples.labels, samples.areas)
    areas[[is_truncated[label] for label in CORTICAL_REGIONS]] = np.nan
    is_absent = areas < _MIN_AREA_FRACTION * _sum_by_region(cortex.labels, cortex.compute_vertex_areas())

    def average_by_region(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        totals = _sum_by_region(samples.labels, weights)
        is_measurable = np.isfinite(areas) & ~is_absent & (totals > 0)
        return np.asarray(_sum_by_region(samples.labels, weights * values) / np.where(is_measurable, totals, np.nan))

    max_distance_mm = _MAX_REGISTRATION_ERROR_MM + float(segmentation.maps.grid.voxel_mm.max())
    thickness = np.concatenate([_resample_thickness(samples, mesh, max_distance_mm) for mesh in hemispheres])
    thickness[~segmentation.field_of_view.contains_points(cortex.vertices)] = np.nan
    # Otherwise a region without cortex would take the values of its neighbours.
    thickness[np.isin(cortex.labels, np.compress(is_absent, CORTICAL_REGIONS))] = np.nan
    return SurfaceMeasures(
        thickness=thickness,
        displacement=np.concatenate(displacements),
        regional_thickness=average_by_region(samples.thickness, samples.weights),
        regional_area=areas,
        regional_curvature=average_by_region(np.abs(samples.mean_curvatures), samples.areas),
    )


def compute_displacement(mesh: Mesh, warped_mesh: Mesh, membership: Volume, affine: np.ndarray) -> np.ndarray:
    """Return the offset of a structure's boundary in a scan from the template's `mesh`, along the mesh's normals.

    Each vertex of `warped_mesh`, in the scan, is projected onto the 0.5 level of `membership`. The head's `affine` and
    the structure's own rotation and translation are then removed, so that a mere shift is not a change of shape.
    """
    padded = Volume(np.pad(membership.values, 2), membership.grid.add_border(2))
    boundary = sample_isosurface(padded, 0.5, smooth_volume(padded, 1.5 * float(padded.grid.voxel_mm.min())).values)
    if not len(boundary.points):
        return np.full(len(mesh.vertices), np.nan, np.float32)
    _, indices = KDTree(boundary.points[:, :3]).query(warped_mesh.vertices)
    normals = boundary.normals[indices, :3]
    distances = np.vecdot(boundary.points[indices, :3] - warped_mesh.vertices, normals)
    points = transform_points(np.linalg.inv(affine), warped_mesh.vertices + distances[:, None] * normals)
    points, targets = points - points.mean(axis=0), mesh.vertices - mesh.vertices.mean(axis=0)
    rotation = Rotation.align_vectors(targets, points)[0]
    return np.asarray(np.vecdot(rotation.apply(points) - targets, mesh.compute_normals()), np.float32)


def _resample_thickness(samples: CorticalSamples, hemisphere: Mesh, max_distance_mm: float) -> np.ndarray:
    """Return, at each vertex of a mesh in the scan, the mean thickness of the nearby samples that face the same way."""
    thickness = np.full(len(hemisphere.vertices), np.nan, np.float32)
    sample_indices = np.flatnonzero(np.isin(samples.labels, np.unique(hemisphere.labels)) & (samples.weights > 0))
    if not len(sample_indices):
        return thickness
    vertex_indices = np.flatnonzero(hemisphere.labels)
    neighbor_count = max(round(_VERTEX_SUPPORT_MM2 / samples.areas.mean()), _MIN_NEIGHBOR_COUNT)
    tree = KDTree(samples.points[sample_indices], leafsize=32, balanced_tree=False, compact_nodes=False)
    distances, indices = tree.query(
        hemisphere.vertices[vertex_indices], neighbor_count, distance_upper_bound=max_distance_mm
    )
    indices = sample_indices.take(indices, mode="clip")
    cosines = np.einsum("vki,vi->vk", samples.normals[indices], hemisphere.compute_normals()[vertex_indices])
    weights = np.isfinite(distances) * samples.weights[indices] * np.maximum(cosines, _OPPOSITE_SIDE_WEIGHT)
    totals = weights.sum(axis=1)
    thickness[vertex_indices] = np.vecdot(weights, samples.thickness[indices]) / np.where(totals > 0, totals, np.nan)
    return thickness


def _sum_by_region(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(labels, values, max(CORTICAL_REGIONS) + 1)[list(CORTICAL_REGIONS)].astype(float)
