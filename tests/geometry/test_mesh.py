import numpy as np
import pytest
from scipy.spatial import ConvexHull

from megamorph.geometry.mesh import Mesh, concatenate_meshes, smooth_vertex_values
from megamorph.geometry.smoothing import FWHM_PER_SIGMA

RADIUS_MM = 30


@pytest.fixture(scope="module")
def sphere():
    heights = np.linspace(-1, 1, 3002)[1:-1]
    angles = np.arange(len(heights)) * np.pi * (3 - np.sqrt(5))
    vertices = RADIUS_MM * np.c_[np.sqrt(1 - heights**2)[:, None] * np.c_[np.cos(angles), np.sin(angles)], heights]
    faces = ConvexHull(vertices).simplices
    faces = np.where(np.linalg.det(vertices[faces])[:, None] > 0, faces, faces[:, ::-1])
    return Mesh(vertices.astype(np.float32), faces, np.ones(len(vertices), int))


def test_sphere_has_analytic_area_normals_and_euler_characteristic(sphere):
    assert sphere.compute_vertex_areas().sum() == pytest.approx(4 * np.pi * RADIUS_MM**2, rel=0.002)
    np.testing.assert_allclose(sphere.compute_normals(), sphere.vertices / RADIUS_MM, atol=0.03)
    assert len(sphere.vertices) - len(sphere.compute_edges()) + len(sphere.faces) == 2


@pytest.mark.parametrize("fwhm_mm", [0, 10, 25])
def test_smoothing_attenuates_a_spherical_harmonic_as_the_heat_kernel_does(sphere, fwhm_mm):
    x, y, z = sphere.vertices.T / RADIUS_MM
    attenuation = np.exp(-3 * 4 * (fwhm_mm / FWHM_PER_SIGMA / RADIUS_MM) ** 2 / 2)
    np.testing.assert_allclose(smooth_vertex_values(sphere, x * y * z, fwhm_mm), attenuation * x * y * z, atol=0.002)


def test_smoothing_does_not_cross_between_coincident_meshes(sphere):
    values = np.repeat([1.0, 5.0], len(sphere.vertices))
    np.testing.assert_allclose(smooth_vertex_values(concatenate_meshes([sphere] * 2), values, 10), values, rtol=1e-5)


def test_smoothing_keeps_missing_values_and_gives_them_no_weight(sphere):
    values = np.where(sphere.vertices.T > 10, np.nan, 2.5)
    np.testing.assert_allclose(smooth_vertex_values(sphere, values, 10), values, rtol=1e-5)
