"""Gauss-Newton optimization of a geodesic's initial velocity."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megamorph._utils.jit import jit
from megamorph.geometry.grid import Volume
from megamorph.geometry.lddmm.data_term import DataTerm, MovingImage
from megamorph.geometry.lddmm.fold_correction import add_local_regularization_gradient, compute_local_weight_increment
from megamorph.geometry.lddmm.regularizer import Regularizer
from megamorph.geometry.lddmm.shooting import shoot_geodesic
from megamorph.geometry.simd import load_float4, make_float4, store_float4

_CONJUGATE_GRADIENT_ITERATIONS = 3
_INITIAL_STEP_SIZE = 1.1
_INERTIA = 0.5  # the fraction of each step that is added to the next
# The gradient is exact only at zero velocity, so the energy may rise slightly on the way to the fixed point.
_MAX_ENERGY_RATIO = 1.05


@dataclass(frozen=True, eq=False)
class _VelocityMomentum:
    """A velocity v and its momentum L v. Updating both together saves an FFT for each linear operation."""

    velocity: np.ndarray
    momentum: np.ndarray

    @classmethod
    def zeros_like(cls, field: np.ndarray) -> _VelocityMomentum:
        return cls(np.zeros_like(field), np.zeros_like(field))

    def scale_by(self, factor: float) -> _VelocityMomentum:
        return _VelocityMomentum(self.velocity * np.float32(factor), self.momentum * np.float32(factor))

    def add_scaled(self, factor: float, other: _VelocityMomentum) -> _VelocityMomentum:
        return _VelocityMomentum(
            _add_scaled(self.velocity, factor, other.velocity), _add_scaled(self.momentum, factor, other.momentum)
        )


def optimize_velocity(
    data_term: DataTerm,
    moving_image: MovingImage,
    regularizer: Regularizer,
    initial_velocity: np.ndarray,
    *,
    time_step_count: int,
    data_weights: Sequence[float],
) -> np.ndarray:
    """Minimize the kinetic energy plus the weighted data term, with one iteration for each of `data_weights`."""
    mesh = data_term.mesh
    preconditioner_shift = float(np.mean(data_weights) * data_term.hessian[0].sum() / (3 * np.prod(mesh.shape)))
    local_weights = np.zeros(mesh.shape, np.float32)
    trial = _VelocityMomentum(initial_velocity, regularizer.apply_power(initial_velocity, mesh))
    # The last accepted point, its kinetic and data energies, and the step from it to the trial point.
    accepted, accepted_energies, step = _VelocityMomentum.zeros_like(initial_velocity), np.full(2, np.inf), trial
    step_size, inertia = _INITIAL_STEP_SIZE, 0.0
    for data_weight in data_weights:
        displacement = shoot_geodesic(trial.velocity, mesh, regularizer, time_step_count, momentum=trial.momentum)
        data_energy, data_gradient = data_term.compute_energy_and_gradient(moving_image, displacement)
        energies = np.array([0.5 * np.vdot(trial.velocity, trial.momentum), data_energy])
        if energies @ [1, data_weight] <= _MAX_ENERGY_RATIO * accepted_energies @ [1, data_weight]:
            local_weights += data_weight * compute_local_weight_increment(displacement)
            gradient = _add_scaled(trial.momentum, data_weight, data_gradient)
            add_local_regularization_gradient(local_weights, trial.velocity, gradient)
            newton_step = _solve_newton_step(
                data_term, regularizer, displacement, gradient, data_weight, local_weights, preconditioner_shift
            )
            accepted, accepted_energies = trial, energies
            step, inertia = newton_step.add_scaled(-inertia / step_size, step).scale_by(-step_size), _INERTIA
        else:
            step, step_size, inertia = step.scale_by(0.5), step_size / 2, 0.0
        trial = accepted.add_scaled(1.0, step)
    return trial.velocity


def _solve_newton_step(
    data_term: DataTerm,
    regularizer: Regularizer,
    displacement: Volume,
    gradient: np.ndarray,
    data_weight: float,
    local_weights: np.ndarray,
    shift: float,
) -> _VelocityMomentum:
    """Approximate the solution of (L + H) step = gradient by conjugate gradients preconditioned by (L + shift)^-1."""
    step = direction = _VelocityMomentum.zeros_like(gradient)
    residual, previous_squared_norm = gradient, np.inf
    for _ in range(_CONJUGATE_GRADIENT_ITERATIONS):
        preconditioned = regularizer.apply_power(residual, data_term.mesh, power=-1, shift=shift)
        squared_norm = float(np.vdot(residual, preconditioned))
        if not squared_norm > 0:
            break
        steepest_direction = _VelocityMomentum(preconditioned, _add_scaled(residual, -shift, preconditioned))
        direction = steepest_direction.add_scaled(squared_norm / previous_squared_norm, direction)
        product = _multiply_hessian(
            data_term.hessian, displacement.values, data_weight, direction.velocity, direction.momentum
        )
        add_local_regularization_gradient(local_weights, direction.velocity, product)
        step_size = squared_norm / float(np.vdot(direction.velocity, product))
        step, residual = step.add_scaled(step_size, direction), _add_scaled(residual, -step_size, product)
        previous_squared_norm = squared_norm
    return step


@jit
def _add_scaled(a: np.ndarray, factor: float, b: np.ndarray) -> np.ndarray:
    """Return a + factor b for four-channel arrays, without a temporary array."""
    out = np.empty_like(a)
    for index in range(out.size // 4):
        store_float4(out, index, load_float4(a, index) + load_float4(b, index) * factor)
    return out


@jit
def _multiply_hessian(
    hessian: np.ndarray, displacement: np.ndarray, data_weight: float, velocity: np.ndarray, momentum: np.ndarray
) -> np.ndarray:
    """Return (L + data_weight j H) v, given the `momentum` L v and the Jacobian determinant j in `displacement`."""
    out = np.empty_like(velocity)
    point_count = out.size // 4
    for index in range(point_count):
        v, xy_yz_zx = load_float4(velocity, index), load_float4(hessian, point_count + index)
        v_yzx, v_zxy = make_float4(v[1], v[2], v[0], v[3]), make_float4(v[2], v[0], v[1], v[3])
        product = load_float4(hessian, index) * v + xy_yz_zx * v_yzx
        product = product + make_float4(xy_yz_zx[2], xy_yz_zx[0], xy_yz_zx[1], xy_yz_zx[3]) * v_zxy
        weight = data_weight * max(load_float4(displacement, index)[3], np.float32(0))
        store_float4(out, index, load_float4(momentum, index) + product * weight)
    return out
