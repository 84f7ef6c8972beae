import numpy as np
import pytest
from scipy import ndimage

from megamorph.geometry import Grid
from megamorph.geometry.lddmm.regularizer import Regularizer
from megamorph.geometry.simd import pad_to_float4


@pytest.fixture
def mesh():
    return Grid.from_center((30, 32, 28), (2.0, 2.2, 2.4))


@pytest.fixture
def regularizer():
    return Regularizer(absolute=1e-3, membrane=0.02, bending=0.5, volume=0.02)


@pytest.fixture
def make_random_field(mesh):
    """A factory of smooth, periodic vector fields whose largest component is `max_mm`."""

    def make_field(max_mm, *, seed=0, sigma=4):
        noise = np.random.default_rng(seed).standard_normal((*mesh.shape, 3))
        field = ndimage.gaussian_filter(noise, (sigma, sigma, sigma, 0), mode="wrap")
        return pad_to_float4(field * max_mm / np.abs(field).max())

    return make_field


@pytest.fixture
def make_localized_velocity(mesh, regularizer):
    """A factory of velocities whose largest component is `max_mm` and whose momentum is far from the boundary."""

    def make_velocity(max_mm):
        points = mesh.compute_coordinates()
        momentum = np.exp(-(points**2).sum(axis=-1, keepdims=True) / (2 * 7.0**2)) * (1 + points[..., ::-1] / 10)
        velocity = regularizer.apply_power(pad_to_float4(momentum), mesh, power=-1)
        return velocity * np.float32(max_mm / np.abs(velocity).max())

    return make_velocity
