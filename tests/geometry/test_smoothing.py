import numpy as np
import pytest

from megamorph.geometry import Grid, Volume
from megamorph.geometry.simd import pad_to_float4
from megamorph.geometry.smoothing import FWHM_PER_SIGMA, smooth_volume, upsample_periodic_field


def test_smooth_volume_has_requested_fwhm_on_anisotropic_grid():
    grid = Grid.from_center((41, 31, 21), (1, 1.5, 2))
    impulse = np.zeros(grid.shape, np.float32)
    impulse[20, 15, 10] = 1
    response = smooth_volume(Volume(impulse, grid), 8).values
    assert response.sum() == pytest.approx(1, abs=1e-3)
    variances = (grid.compute_coordinates() ** 2 * response[..., None]).sum(axis=(0, 1, 2))
    np.testing.assert_allclose(np.sqrt(variances) * FWHM_PER_SIGMA, 8, rtol=0.01)


def test_upsample_periodic_field_reproduces_sinusoid():
    coarse_grid = Grid.from_center((10, 12, 9), 6)
    fine_grid = coarse_grid.with_shape((15, 24, 20))

    def make_sinusoid(grid):
        wave_vector = 2 * np.pi * np.array([2, 1, 3]) / grid.extent_mm
        return pad_to_float4(np.sin(grid.compute_coordinates() @ wave_vector + 0.3)[..., None])

    upsampled = upsample_periodic_field(Volume(make_sinusoid(coarse_grid), coarse_grid), fine_grid)
    np.testing.assert_allclose(upsampled.values, make_sinusoid(fine_grid), atol=1e-4)
