import numpy as np
import pytest
from scipy.spatial import KDTree

from megamorph.geometry import Grid, Volume
from megamorph.geometry.isosurface import find_nearest_samples, sample_isosurface

RADIUS_MM = 9
SHEARED = np.array([[1, 0.2, 0, 0], [-0.1, 0.9, 0.3, 0], [0, 0, -1.3, 0], [0, 0, 0, 1]])


@pytest.fixture(params=[np.eye(4), SHEARED], ids=["isotropic", "sheared"])
def ball(request):
    grid = Grid.from_center(34, 1, (0.2, 0.1, 0.4)).apply_affine(request.param)
    return Volume(RADIUS_MM - np.linalg.norm(grid.compute_coordinates(), axis=-1), grid)


def test_samples_of_a_sphere_have_its_radius_normals_area_and_curvature(ball):
    surface = sample_isosurface(ball, 0, ball.values)
    np.testing.assert_allclose(np.linalg.norm(surface.points, axis=1), RADIUS_MM, atol=0.03)
    np.testing.assert_allclose(surface.normals, surface.points / RADIUS_MM, atol=0.01)
    np.testing.assert_allclose(surface.mean_curvatures, 1 / RADIUS_MM, rtol=0.03)
    assert surface.areas.sum() == pytest.approx(4 * np.pi * RADIUS_MM**2, rel=0.01)


def test_nearest_samples_approximate_those_of_a_kd_tree_within_the_maximum_distance(ball):
    surface = sample_isosurface(ball, 0, ball.values)
    indices = find_nearest_samples(surface, Volume(ball.values <= 0, ball.grid), 4)
    is_near = (ball.values < -1) & (ball.values > -3.5)
    centers = ball.grid.compute_coordinates()[is_near]
    actual = np.linalg.norm(surface.points[indices[is_near], :3] - centers, axis=1)
    excess = actual - KDTree(surface.points[:, :3]).query(centers)[0]
    assert excess.mean() < 0.05
    assert excess.max() < 0.6
    assert (indices[(ball.values > 0) | (ball.values < -4.05)] == -1).all()
