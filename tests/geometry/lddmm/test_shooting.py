import numpy as np

from megamorph.geometry.lddmm.shooting import iterate_geodesic, shoot_geodesic
from megamorph.geometry.simd import pad_to_float4


def test_zero_velocity_gives_identity(mesh, regularizer):
    displacement = shoot_geodesic(np.zeros((*mesh.shape, 4), np.float32), mesh, regularizer, 4).values
    assert (displacement == [0, 0, 0, 1]).all()


def test_constant_velocity_gives_translation(mesh, regularizer):
    velocity = pad_to_float4(np.broadcast_to([0.3, -0.2, 0.1], (*mesh.shape, 3)))
    interior = shoot_geodesic(velocity, mesh, regularizer, 5).values[12:18, 12:18, 12:16].reshape(-1, 4)
    np.testing.assert_allclose(interior, np.tile([0.3, -0.2, 0.1, 1], (len(interior), 1)), atol=0.005)


def test_energy_drift_decreases_with_time_step_count(mesh, regularizer, make_localized_velocity):
    velocity = make_localized_velocity(8)
    drifts = []
    for time_step_count in (3, 6, 24):
        steps = iterate_geodesic(velocity, regularizer.apply_power(velocity, mesh), mesh, regularizer, time_step_count)
        energies = np.array([np.vdot(step.velocity, step.momentum) for step in steps])
        drifts.append(np.abs(energies / energies[0] - 1).max())
    assert drifts[0] > drifts[1] > drifts[2]
    assert drifts[2] < 0.03


def test_velocity_is_advected_by_flow(mesh, regularizer, make_localized_velocity):
    """Distinguish a geodesic from the flow of a stationary field, which also conserves energy."""
    velocity = make_localized_velocity(8)
    *_, last_step = iterate_geodesic(velocity, regularizer.apply_power(velocity, mesh), mesh, regularizer, 12)

    def compute_centroid(field):
        weights = (field**2).sum(axis=-1).ravel() ** 3
        return np.average(mesh.compute_coordinates().reshape(-1, 3), axis=0, weights=weights)

    assert (compute_centroid(last_step.velocity) - compute_centroid(velocity) > 3).all()
