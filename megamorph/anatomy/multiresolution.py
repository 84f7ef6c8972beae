"""The levels of a coarse-to-fine registration in MNI space."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from megamorph.anatomy.atlas import make_atlas_grid, make_brain_mask, make_mesh
from megamorph.geometry import Grid, Volume
from megamorph.geometry.lddmm.data_term import DataTerm, MovingImage, RunLengthMask
from megamorph.geometry.lddmm.optimizer import optimize_velocity
from megamorph.geometry.lddmm.regularizer import Regularizer
from megamorph.geometry.smoothing import upsample_periodic_field

# Wide enough to contain the boundary of any brain after affine alignment.
REGISTRATION_MARGIN_MM = 8


@dataclass(frozen=True, kw_only=True)
class ResolutionLevel:
    """The resolution and optimizer settings of one level.

    In the methods, `voxel_mm` is the finest voxel size available, which limits `image_mm` and `mesh_mm`.
    """

    image_mm: float  # 0 selects the finest voxel size available
    mesh_mm: float
    regularization: tuple[float, float]  # the regularizer's weight in the first and in the last iteration
    time_step_count: int
    iteration_count: int

    def make_image_grid(self, voxel_mm: float) -> Grid:
        return make_atlas_grid(max(self.image_mm, voxel_mm))

    def make_velocity_mesh(self, voxel_mm: float) -> Grid:
        return make_mesh(make_atlas_grid(voxel_mm), max(self.mesh_mm, 1.5 * voxel_mm))

    def refine_velocity(
        self, data_term: DataTerm, moving_image: MovingImage, regularizer: Regularizer, velocity: Volume | None
    ) -> Volume:
        """Run this level's iterations from `velocity`, which may be on a coarser mesh, or from zero if it is None."""
        mesh = data_term.mesh
        if velocity is None:
            initial_velocity = np.zeros((*mesh.shape, 4), np.float32)
        else:
            initial_velocity = upsample_periodic_field(velocity, mesh).values
        values = optimize_velocity(
            data_term,
            moving_image,
            regularizer,
            initial_velocity,
            time_step_count=self.time_step_count,
            data_weights=(1 / np.geomspace(*self.regularization, self.iteration_count)).tolist(),
        )
        return Volume(values, mesh)


@cache
def get_registration_mask(grid: Grid) -> RunLengthMask:
    """Return the voxels of a `grid` in MNI space that contribute to the data term."""
    return RunLengthMask(make_brain_mask(grid, REGISTRATION_MARGIN_MM))
