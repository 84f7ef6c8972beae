import numpy as np

from megamorph.geometry.lddmm.optimizer import optimize_velocity
from megamorph.geometry.lddmm.regularizer import Regularizer
from megamorph.geometry.lddmm.shooting import shoot_geodesic


def optimize_from_zero(data_term, moving_image, regularizer, iteration_count):
    """Return the optimized velocity and its displacement."""
    zeros = np.zeros((*data_term.mesh.shape, 4), np.float32)
    velocity = optimize_velocity(
        data_term, moving_image, regularizer, zeros, time_step_count=4, data_weights=[1.0] * iteration_count
    )
    return velocity, shoot_geodesic(velocity, data_term.mesh, regularizer, 4)


def test_optimizer_recovers_known_deformation(data_term, moving_image, true_displacement, mesh):
    _, displacement = optimize_from_zero(data_term, moving_image, Regularizer(1e-4, 0.003, 0.03, 0), 20)
    is_interior = np.linalg.norm(mesh.compute_coordinates(), axis=-1) < 20
    errors = np.linalg.norm((displacement.values - true_displacement.values)[is_interior, :3], axis=-1)
    assert np.linalg.norm(true_displacement.values[is_interior, :3], axis=-1).mean() > 1
    assert errors.mean() < 0.15


def test_momentum_cancels_data_gradient_at_convergence(data_term, moving_image, mesh, regularizer):
    velocity, displacement = optimize_from_zero(data_term, moving_image, regularizer, 40)
    momentum = regularizer.apply_power(velocity, mesh)
    _, gradient = data_term.compute_energy_and_gradient(moving_image, displacement)
    assert np.linalg.norm(momentum + gradient) < 0.01 * np.linalg.norm(momentum)
