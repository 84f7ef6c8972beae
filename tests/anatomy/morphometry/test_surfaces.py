from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from megamorph.anatomy.morphometry.labels import CORTICAL_REGIONS
from megamorph.anatomy.morphometry.meshes import load_atlas_surfaces
from megamorph.anatomy.morphometry.parcellation import parcellate_scan
from megamorph.anatomy.morphometry.surfaces import compute_displacement, make_template_surfaces, measure_surfaces
from megamorph.geometry import Grid, Volume
from megamorph.geometry.grid import transform_points
from megamorph.geometry.mesh import concatenate_meshes

SUPERIOR_FRONTAL = 1028


@pytest.fixture(scope="module")
def measure(segmentations, registrations, template, mni_registration):
    """A function that measures the first head after replacing the voxels with `removed_labels` by CSF."""
    surfaces = make_template_surfaces(template, mni_registration)
    segmentation, registration = segmentations[0], registrations[0]
    parcellation = parcellate_scan(segmentation, registration, template, mni_registration)

    def measure_head(removed_labels=()):
        is_removed = np.isin(parcellation.labels.values, removed_labels)
        maps = np.where(is_removed[..., None], np.uint8([0, 0, 255, 0]), segmentation.maps.values)
        return measure_surfaces(
            replace(segmentation, maps=replace(segmentation.maps, values=maps)),
            registration,
            template,
            replace(parcellation, labels=replace(parcellation.labels, values=parcellation.labels.values * ~is_removed)),
            surfaces,
        )

    return measure_head


@pytest.fixture(scope="module")
def cortex_labels():
    return concatenate_meshes(load_atlas_surfaces().cortex.values()).labels


def test_bundled_meshes_are_outward_facing_spheres_with_every_region(cortex_labels):
    surfaces = load_atlas_surfaces()
    for mesh in (surfaces.cortex | surfaces.structures).values():
        assert len(mesh.vertices) - len(mesh.compute_edges()) + len(mesh.faces) == 2
        assert np.linalg.det(mesh.vertices[mesh.faces]).sum() > 0
    assert set(cortex_labels) == {0, *CORTICAL_REGIONS}
    assert surfaces.cortex["lh"].vertices[:, 0].mean() < 0 < surfaces.cortex["rh"].vertices[:, 0].mean()


def test_only_the_medial_wall_is_missing_and_vertices_agree_with_regions(measure, cortex_labels):
    measures = measure()
    np.testing.assert_array_equal(np.isnan(measures.thickness), cortex_labels == 0)
    assert np.isfinite(measures.displacement).all()
    vertex_means = [measures.thickness[cortex_labels == label].mean() for label in CORTICAL_REGIONS]
    assert np.corrcoef(vertex_means, measures.regional_thickness)[0, 1] > 0.85


def test_resected_region_is_missing(measure, cortex_labels):
    measures = measure([SUPERIOR_FRONTAL])
    is_resected = np.equal(CORTICAL_REGIONS, SUPERIOR_FRONTAL)
    np.testing.assert_array_equal(np.isnan(measures.regional_thickness), is_resected)
    assert measures.regional_area[is_resected] == 0
    assert np.isnan(measures.thickness[cortex_labels == SUPERIOR_FRONTAL]).mean() > 0.5


def test_scan_without_cortex_has_no_thickness(measure):
    measures = measure(CORTICAL_REGIONS)
    assert np.isnan(measures.thickness).all()
    assert np.isnan(measures.regional_thickness).all()


def make_membership(mesh, offsets_mm):
    """Return the fraction of each 1 mm voxel inside `mesh`, after moving each vertex outward by `offsets_mm`."""
    grid = Grid.from_center(np.ptp(mesh.vertices, axis=0).astype(int) + 10, 1, mesh.vertices.mean(axis=0))
    centers = grid.compute_coordinates()
    _, indices = KDTree(mesh.vertices).query(centers)
    distances = np.vecdot(centers - mesh.vertices[indices], mesh.compute_normals()[indices]) - offsets_mm[indices]
    return Volume(np.clip(0.5 - distances / 2, 0, 1).astype(np.float32), grid)


def test_displacement_recovers_a_dent_whatever_the_head_size_and_the_structure_position():
    mesh = load_atlas_surfaces().structures["Left-Thalamus"]
    expected = -1.5 * np.exp(-np.square(mesh.vertices - mesh.vertices[mesh.vertices[:, 2].argmax()]).sum(axis=1) / 40)
    head_affine, shift = np.diag([0.9, 0.85, 0.95, 1]), np.eye(4)
    shift[:3] = np.c_[Rotation.from_euler("z", 5, degrees=True).as_matrix(), [2, -1, 1]]
    warped_mesh = replace(mesh, vertices=transform_points(head_affine @ shift, mesh.vertices))
    membership = make_membership(mesh, expected).apply_affine(head_affine @ shift)
    actual = compute_displacement(mesh, warped_mesh, membership, head_affine)
    assert actual[expected.argmin()] == pytest.approx(-1.5, abs=0.25)
    assert np.abs(actual - expected).mean() < 0.1


def test_displacement_of_an_absent_structure_is_missing():
    mesh = load_atlas_surfaces().structures["Left-Amygdala"]
    membership = Volume(np.zeros((5, 5, 5), np.float32), Grid.from_center(5, 1))
    assert np.isnan(compute_displacement(mesh, mesh, membership, np.eye(4))).all()
