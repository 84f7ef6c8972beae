import numpy as np

from megamorph.geometry import Volume
from megamorph.geometry.displacement import compute_min_determinants
from megamorph.geometry.lddmm.fold_correction import correct_folds
from megamorph.geometry.lddmm.shooting import shoot_geodesic


def test_correct_folds_changes_only_folded_region(mesh, regularizer, make_localized_velocity):
    velocity = make_localized_velocity(2)
    perturbed = velocity.copy()
    perturbed[7:10, 7:10, 7:10, :3] += np.random.default_rng(0).normal(0, 2.5, (3, 3, 3, 3))
    assert compute_min_determinants(shoot_geodesic(perturbed, mesh, regularizer, 4)).min() < 0
    corrected, displacement = correct_folds(Volume(perturbed, mesh), regularizer, 4)
    assert compute_min_determinants(displacement).min() > 0
    np.testing.assert_array_equal(displacement.values, shoot_geodesic(corrected.values, mesh, regularizer, 4).values)
    np.testing.assert_allclose(corrected.values[18:, 18:], velocity[18:, 18:], atol=1e-4)
    assert correct_folds(Volume(velocity, mesh), regularizer, 4)[0].values is velocity


def test_correct_folds_across_periodic_boundary(mesh, regularizer):
    velocity = np.zeros((*mesh.shape, 4), np.float32)
    velocity[10:16, 10:16, 0, 2], velocity[10:16, 10:16, -1, 2] = -2, 2
    determinants = compute_min_determinants(shoot_geodesic(velocity, mesh, regularizer, 1))
    assert determinants[..., [0, -1]].min() < 0 < determinants[..., 1:-1].min()
    corrected, displacement = correct_folds(Volume(velocity, mesh), regularizer, 1)
    assert compute_min_determinants(displacement).min() > 0
    # No point of a periodic mesh is special, so the correction commutes with a cyclic shift.
    shifted, _ = correct_folds(Volume(np.roll(velocity, 9, axis=2), mesh), regularizer, 1)
    np.testing.assert_allclose(np.roll(corrected.values, 9, axis=2), shifted.values, atol=1e-5)
