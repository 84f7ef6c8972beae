import numpy as np
import pytest
from scipy import ndimage

from megamorph.geometry import Grid, Volume
from megamorph.geometry.grid import transform_points
from megamorph.geometry.lddmm.data_term import MovingImage
from megamorph.geometry.lddmm.shooting import make_identity_displacement
from megamorph.geometry.simd import pad_to_float4


def sample_with_scipy(volume, points):
    voxels = transform_points(volume.grid.inverse_affine, points).T
    return np.stack([ndimage.map_coordinates(volume.values[..., channel], voxels, order=1) for channel in range(4)], -1)


def test_compiled_data_term_matches_scipy(data_term, moving_image, true_displacement, image_grid, mesh):
    mask = data_term.mask
    points = mask.pack_volume(Volume(image_grid.compute_coordinates(), image_grid))
    offsets = sample_with_scipy(true_displacement, points)
    warped = sample_with_scipy(moving_image.volume, points + offsets[:, :3])
    values, jacobians = moving_image.warp_to_mask(mask, true_displacement)
    np.testing.assert_allclose(np.c_[values, jacobians], np.c_[warped, offsets[:, 3]], atol=1e-4)

    residuals = warped - mask.pack_volume(data_term.fixed_image)
    weighted = residuals * data_term.channel_weights * offsets[:, 3:] * image_grid.voxel_mm3 / mesh.voxel_mm3
    image_gradients = np.stack(np.gradient(data_term.fixed_image.values, *image_grid.voxel_mm, axis=(0, 1, 2)), -1)
    forces = np.einsum("nk,nka->na", weighted, mask.pack_volume(Volume(image_gradients, image_grid)))
    energy, gradient = data_term.compute_energy_and_gradient(moving_image, true_displacement)
    assert energy == pytest.approx(0.5 * (weighted * residuals).sum(), rel=1e-3)
    # Splatting is the adjoint of interpolation, so the inner products with any field are equal.
    field = Volume(pad_to_float4(np.random.default_rng(0).standard_normal((*mesh.shape, 3))), mesh)
    expected = np.vdot(forces, sample_with_scipy(field, points)[:, :3])
    assert np.vdot(gradient, field.values) == pytest.approx(expected, abs=1e-4)


def test_voxels_outside_field_of_view_have_zero_weight(data_term, image_grid, mesh):
    values = np.where(image_grid.compute_coordinates()[..., 2:] < -2, np.float32(9), data_term.fixed_image.values)

    def compute_energy(field_of_view):
        corrupted = MovingImage(Volume(values, image_grid), field_of_view)
        return data_term.compute_energy_and_gradient(corrupted, make_identity_displacement(mesh))[0]

    upper_half = Grid.from_center(image_grid.shape, image_grid.voxel_mm, (0, 0, image_grid.extent_mm[2] / 2))
    assert compute_energy(upper_half) == pytest.approx(0, abs=1e-6)
    assert compute_energy(image_grid) > 1000
