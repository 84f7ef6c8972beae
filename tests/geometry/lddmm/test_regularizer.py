import numpy as np
import pytest

from megamorph.geometry.simd import pad_to_float4


def test_regularizer_matches_finite_differences(mesh, regularizer, make_random_field):
    field = make_random_field(1, sigma=1)[..., :3].astype(float)

    def apply_laplacian(values):
        return sum(
            (2 * values - np.roll(values, 1, axis) - np.roll(values, -1, axis)) / spacing**2
            for axis, spacing in enumerate(mesh.voxel_mm)
        )

    def compute_derivative(values, axis):
        return (np.roll(values, -1, axis) - np.roll(values, 1, axis)) / (2 * mesh.voxel_mm[axis])

    divergence = sum(compute_derivative(field[..., axis], axis) for axis in range(3))
    expected = (
        regularizer.absolute * field
        + regularizer.membrane * apply_laplacian(field)
        + regularizer.bending * apply_laplacian(apply_laplacian(field))
        - regularizer.volume * np.stack([compute_derivative(divergence, axis) for axis in range(3)], -1)
    )
    np.testing.assert_allclose(regularizer.apply_power(pad_to_float4(field), mesh)[..., :3], expected, atol=1e-6)


def test_powers_give_inverse_and_square_root(mesh, regularizer, make_random_field):
    first, second = make_random_field(1, seed=0), make_random_field(1, seed=1)
    momentum = regularizer.apply_power(first, mesh)
    np.testing.assert_allclose(regularizer.apply_power(momentum, mesh, power=-1), first, atol=1e-4)
    roots = [regularizer.apply_power(field, mesh, power=0.5) for field in (first, second)]
    assert np.vdot(*roots) == pytest.approx(np.vdot(momentum, second), rel=1e-3)
