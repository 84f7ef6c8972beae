"""Prevention and removal of folds in a discretized geodesic.

A geodesic is a diffeomorphism, but mesh cells can still invert where the shear is strong. Stronger global
regularization would prevent that at a cost in accuracy everywhere, so the velocity is regularized only at those cells.
"""

import numpy as np

from megamorph._utils.jit import jit
from megamorph.exceptions import ScanError
from megamorph.geometry.displacement import compute_min_determinants, get_neighbor_offsets
from megamorph.geometry.grid import Volume
from megamorph.geometry.lddmm.regularizer import Regularizer
from megamorph.geometry.lddmm.shooting import shoot_geodesic
from megamorph.geometry.simd import accumulate_float4, load_float4
from megamorph.geometry.smoothing import smooth_periodic_field

# Thresholds on the Jacobian determinant at cell corners.
_REGULARIZATION_THRESHOLD = 0.3  # below this, the local regularization grows
_FOLD_THRESHOLD = 0.02  # a final result must be above this everywhere
_WEIGHT_GROWTH_RATE = 0.02
_MAX_ATTEMPTS = 30


def compute_local_weight_increment(displacement: Volume) -> np.ndarray:
    """Return the increase in local regularization at each mesh point: zero unless an adjacent cell is nearly flat."""
    shortfall = _REGULARIZATION_THRESHOLD - compute_min_determinants(displacement)
    return np.asarray(_WEIGHT_GROWTH_RATE * shortfall.clip(0, 2 * _REGULARIZATION_THRESHOLD))


@jit
def add_local_regularization_gradient(local_weights: np.ndarray, field: np.ndarray, out: np.ndarray) -> None:
    """Add to `out` the gradient of the weighted squared differences between adjacent vectors of `field`."""
    nx, ny, nz = local_weights.shape
    flat_weights = local_weights.reshape(-1)
    for x in range(nx):
        x_offset = get_neighbor_offsets(x, nx, ny * nz)[1]
        for y in range(ny):
            y_offset = get_neighbor_offsets(y, ny, nz)[1]
            for z in range(nz):
                index = (x * ny + y) * nz + z
                for offset in (x_offset, y_offset, get_neighbor_offsets(z, nz, 1)[1]):
                    weight = flat_weights[index] + flat_weights[index + offset]
                    if weight > 0:
                        gradient = (load_float4(field, index) - load_float4(field, index + offset)) * weight
                        accumulate_float4(out, index, gradient)
                        accumulate_float4(out, index + offset, gradient * -1)


def correct_folds(velocity: Volume, regularizer: Regularizer, time_step_count: int) -> tuple[Volume, Volume]:
    """Smooth `velocity` around folds until none remain, and return it with its displacement field."""
    mesh = velocity.grid
    cell_mm = float(mesh.voxel_mm.mean())
    for attempt in range(_MAX_ATTEMPTS):
        displacement = shoot_geodesic(velocity.values, mesh, regularizer, time_step_count)
        is_folded = ~(compute_min_determinants(displacement) > _FOLD_THRESHOLD)
        if not is_folded.any() and np.isfinite(displacement.values[..., 3].sum()):
            return velocity, displacement
        fwhm_cells = 2 + attempt / 2
        fold_density = smooth_periodic_field(Volume(is_folded.astype(np.float32), mesh), fwhm_cells * cell_mm)
        blend_fraction = np.minimum(fold_density.values * np.float32(1.2 * fwhm_cells**3), 1)[..., None]
        smoothed = smooth_periodic_field(velocity, fwhm_cells * cell_mm).values
        velocity = Volume(velocity.values + blend_fraction * (smoothed - velocity.values), mesh)
    raise ScanError(f"the deformation still has folds after {_MAX_ATTEMPTS} attempts to smooth them")
