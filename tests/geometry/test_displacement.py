import numpy as np

from megamorph.geometry import Volume
from megamorph.geometry.displacement import compute_min_determinants, displace_points, inverse_displace_points
from megamorph.geometry.lddmm.shooting import shoot_geodesic
from megamorph.geometry.simd import pad_to_float4


def test_linear_map_has_analytic_determinant_and_inverse(mesh):
    matrix = 0.7 * np.array([[1.2, 0.1, 0], [0, 0.8, 0.3], [-0.1, 0, 1.1]])
    displacement = Volume(pad_to_float4(mesh.compute_coordinates() @ (matrix - np.eye(3)).T), mesh)
    np.testing.assert_allclose(compute_min_determinants(displacement)[1:-1, 1:-1, 1:-1], np.linalg.det(matrix), 1e-4)
    points = pad_to_float4(np.random.default_rng(0).uniform(-10, 10, (50, 3)))
    expected = points[:, :3] @ np.linalg.inv(matrix).T
    np.testing.assert_allclose(inverse_displace_points(displacement, points)[:, :3], expected, atol=0.02)


def test_large_displacement_is_inverted(mesh, regularizer, make_localized_velocity):
    displacement = shoot_geodesic(make_localized_velocity(12), mesh, regularizer, 6)
    points = pad_to_float4(np.random.default_rng(0).uniform(-25, 25, (2000, 3)))
    displaced = pad_to_float4(displace_points(displacement, points)[:, :3])
    assert np.abs(displaced - points).max() > 8
    np.testing.assert_allclose(inverse_displace_points(displacement, displaced)[:, :3], points[:, :3], atol=0.05)
