import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from megamorph.geometry import Grid, Volume
from megamorph.geometry.grid import transform_points
from megamorph.geometry.interpolation import average_blocks, resample_volume, sample_points
from megamorph.geometry.simd import pad_to_float4


def make_oblique_volume(seed):
    rng = np.random.default_rng(seed)
    affine = np.eye(4)
    affine[:3] = np.c_[Rotation.random(rng=rng).as_matrix() * rng.uniform(0.5, 3, 3), rng.normal(0, 20, 3)]
    shape = rng.integers(1, 12, 3)
    return Volume(rng.random((*shape, 4), np.float32), Grid(shape, affine))


@pytest.mark.parametrize("seed", range(12))
def test_sample_points_matches_scipy_inside_and_outside_grid(seed):
    volume = make_oblique_volume(seed)
    voxels = np.random.default_rng(seed).uniform(-3, 14, (200, 3))
    actual = sample_points(volume, pad_to_float4(volume.grid.to_world(voxels)))
    for channel in range(4):
        expected = ndimage.map_coordinates(volume.values[..., channel], voxels.T, order=1, mode="nearest")
        np.testing.assert_allclose(actual[:, channel], expected, atol=1e-4)


def test_sample_points_clamps_non_finite_coordinates():
    points = pad_to_float4(np.array([[np.nan, 0, 0], [np.inf, -np.inf, 1e30]]))
    values = sample_points(make_oblique_volume(0), points)
    assert ((values >= 0) & (values <= 1)).all()


def test_resample_volume_matches_sample_points():
    volume, grid = make_oblique_volume(1), make_oblique_volume(2).grid
    grid = Grid.from_center(grid.shape, grid.voxel_mm, volume.grid.center)
    expected = sample_points(volume, pad_to_float4(grid.compute_coordinates()))
    np.testing.assert_allclose(resample_volume(volume, grid).values, expected, atol=1e-4)


def test_average_blocks_preserves_ramp_and_rescales_uint8():
    grid = Grid.from_center((12, 8, 6), (1, 1.5, 3))
    ramp = np.indices(grid.shape).sum(axis=0) * 10
    downsampled = average_blocks(Volume(pad_to_float4(ramp[..., None]).astype(np.uint8), grid), 3)
    assert downsampled.grid.shape == (4, 4, 6)
    expected = transform_points(grid.inverse_affine, downsampled.grid.compute_coordinates()).sum(axis=-1) * 10 / 255
    np.testing.assert_allclose(downsampled.values[..., 0], expected, atol=1e-5)
