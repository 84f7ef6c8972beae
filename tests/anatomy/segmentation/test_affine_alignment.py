import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from megamorph.anatomy.atlas import make_atlas_grid, make_brain_mask
from megamorph.anatomy.segmentation.affine_alignment import align_to_atlas
from megamorph.anatomy.segmentation.preprocessing import preprocess_scan
from megamorph.geometry import Volume
from megamorph.geometry.grid import transform_points

CSF_INTENSITY = 0.22 * 600


def compute_mean_error_mm(affine, expected_affine):
    grid = make_atlas_grid(10)
    points = grid.compute_coordinates()[make_brain_mask(grid, 0).values]
    return np.linalg.norm(transform_points(affine, points) - transform_points(expected_affine, points), axis=1).mean()


def compute_normalized_radius(points, center, radii):
    return np.linalg.norm((points - center) / radii, axis=-1)


def enlarge_ventricles(values, points):
    return np.where(compute_normalized_radius(points, (0, -20, 18), (42, 58, 27)) < 1, CSF_INTENSITY, values)


def add_infarct(values, points):
    return np.where(compute_normalized_radius(points, (40, -15, 20), (26, 48, 32)) < 1, CSF_INTENSITY, values)


def add_central_brightening(values, points):
    return values * (0.3 + 1.4 * np.exp(-(compute_normalized_radius(points, (10, -20, 15), 50) ** 2) / 2))


def remove_face_and_poles(values, points):
    return values * (points[..., 1] - points[..., 2] < 55)


@pytest.mark.parametrize("modify", [enlarge_ventricles, add_infarct, add_central_brightening, remove_face_and_poles])
def test_alignment_does_not_depend_on_brain(heads, modify):
    head = heads[0]
    points = transform_points(head.pose, head.scan.grid.compute_coordinates())
    scan = Volume(modify(head.scan.values, points).astype(np.float32), head.scan.grid)
    alignment = align_to_atlas(preprocess_scan(scan))
    assert alignment.is_confirmed
    assert not alignment.is_skull_stripped
    assert compute_mean_error_mm(alignment.affine, np.linalg.inv(head.pose)) < 2


def test_unconfirmed_alignment_is_retried_from_other_poses(heads):
    head = heads[0]
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_euler("xz", (100, 90), degrees=True).as_matrix()
    values = enlarge_ventricles(head.scan.values, transform_points(head.pose, head.scan.grid.compute_coordinates()))
    alignment = align_to_atlas(preprocess_scan(Volume(values.astype(np.float32), head.scan.grid).apply_affine(pose)))
    assert alignment.is_confirmed
    assert compute_mean_error_mm(alignment.affine, pose @ np.linalg.inv(head.pose)) < 2


def test_alignment_of_uniform_ellipsoid_is_not_confirmed(heads):
    grid = heads[0].scan.grid
    is_inside = compute_normalized_radius(grid.compute_coordinates(), 0, (70, 88, 65)) < 1
    values = is_inside * np.random.default_rng(0).normal(100, 3, grid.shape).astype(np.float32)
    assert not align_to_atlas(preprocess_scan(Volume(values, grid))).is_confirmed
