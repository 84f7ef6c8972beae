import numpy as np
import pytest

from megamorph.geometry import Volume
from megamorph.geometry.displacement import inverse_displace_points
from megamorph.geometry.lddmm.data_term import DataTerm, MovingImage, RunLengthMask
from megamorph.geometry.lddmm.regularizer import Regularizer
from megamorph.geometry.lddmm.shooting import shoot_geodesic
from megamorph.geometry.simd import pad_to_float4


def evaluate_texture(points):
    x, y, z = np.moveaxis(points[..., :3], -1, 0) / 3
    return pad_to_float4(np.stack([np.sin(x + 0.3 * y), np.sin(y + 0.3 * z), np.sin(z + 0.3 * x)], -1) / 2)


@pytest.fixture
def image_grid(mesh):
    return mesh.with_shape((45, 48, 42))


@pytest.fixture
def data_term(image_grid, mesh):
    points = image_grid.compute_coordinates()
    mask = RunLengthMask(Volume(np.linalg.norm(points, axis=-1) < 24, image_grid))
    return DataTerm(Volume(evaluate_texture(points), image_grid), mask, np.array([1, 2, 0.5, 0]), mesh)


@pytest.fixture
def true_displacement(mesh, make_random_field):
    return shoot_geodesic(make_random_field(3), mesh, Regularizer(1e-2, 0.1, 1, 0), 8)


@pytest.fixture
def moving_image(image_grid, true_displacement):
    """The image that `true_displacement` warps onto the fixed image of `data_term`."""
    points = inverse_displace_points(true_displacement, pad_to_float4(image_grid.compute_coordinates()))
    return MovingImage(Volume(evaluate_texture(points), image_grid), image_grid)
