"""The average-shape template, built by map-reduce: each iteration sums the scans' contributions into the next template.

Iteration 0 averages the affinely aligned scans. Each later one refines every scan's velocity before averaging.
"""

from dataclasses import astuple, dataclass, field, fields, replace
from functools import cached_property

import numpy as np

from megamorph._utils.serialization import serializable
from megamorph.anatomy import TISSUES, check_voxel_size
from megamorph.anatomy.atlas import make_atlas_grid
from megamorph.anatomy.multiresolution import ResolutionLevel, get_registration_mask
from megamorph.anatomy.registration.warped_maps import (
    MapSmoother,
    WarpedMaps,
    compute_lesion_mask,
    compute_volume_scale,
    get_feature_mask,
    make_moving_image,
)
from megamorph.anatomy.segmentation.tissue_maps import Segmentation
from megamorph.geometry import Grid, Volume
from megamorph.geometry.lddmm.data_term import DataTerm
from megamorph.geometry.lddmm.regularizer import Regularizer
from megamorph.geometry.lddmm.shooting import make_identity_displacement, shoot_geodesic
from megamorph.geometry.smoothing import smooth_volume

# The coarse iterations determine which sulci correspond. They are cheap, so the regularization decreases slowly there.
_ITERATION_LEVELS = (
    ResolutionLevel(image_mm=3, mesh_mm=6, regularization=(32, 16), time_step_count=3, iteration_count=4),
    ResolutionLevel(image_mm=3, mesh_mm=6, regularization=(14, 8), time_step_count=3, iteration_count=4),
    ResolutionLevel(image_mm=3, mesh_mm=6, regularization=(8, 5), time_step_count=3, iteration_count=4),
    ResolutionLevel(image_mm=3, mesh_mm=6, regularization=(5, 3), time_step_count=3, iteration_count=4),
    ResolutionLevel(image_mm=3, mesh_mm=6, regularization=(3, 2), time_step_count=3, iteration_count=3),
    ResolutionLevel(image_mm=2, mesh_mm=4, regularization=(5, 3), time_step_count=4, iteration_count=3),
    ResolutionLevel(image_mm=2, mesh_mm=4, regularization=(3, 1.5), time_step_count=4, iteration_count=3),
    ResolutionLevel(image_mm=0, mesh_mm=3, regularization=(1.5, 1.2), time_step_count=4, iteration_count=2),
)
TEMPLATE_ITERATION_COUNT = len(_ITERATION_LEVELS) + 1
# The last level of a registration to the frozen template.
FINEST_LEVEL = ResolutionLevel(image_mm=0, mesh_mm=3, regularization=(1.5, 1), time_step_count=4, iteration_count=5)

_REGULARIZER = Regularizer(absolute=1e-5, membrane=0.008, bending=0.01, volume=0.013)
_CHANNEL_WEIGHTS = np.array([1, 1, 0.3, 2])
_VARIANCE_FWHM_MM = 12.0
_VARIANCE_OFFSET = 0.25  # times the mean variance, so that standardization does not amplify nearly constant voxels
_EMPTY_ARRAY = np.zeros(0, np.float32)


@serializable(
    maps="maps",
    voxel_mm="voxel_mm",
    iteration="round",
    mean_velocity="drift",
    variances="variances",
    regularizer_weights="metric_weights",
    time_step_count="time_steps",
)
@dataclass(frozen=True, eq=False)
class Template:
    """Grey matter, white matter, CSF and intensity, averaged over a sample of scans in their mean shape."""

    maps: Volume  # coarser than `grid` in the early iterations
    voxel_mm: float
    iteration: int  # the number of completed iterations
    mean_velocity: np.ndarray  # which the next iteration subtracts from each scan's velocity; empty once frozen
    variances: np.ndarray  # of the smoothed momentum and tissue maps, in that order; empty until frozen
    regularizer_weights: np.ndarray  # stored, so that a stored velocity always gives the same deformation
    time_step_count: int
    _data_terms: dict[tuple[Grid, Grid], DataTerm] = field(default_factory=dict, init=False, repr=False)

    @property
    def is_frozen(self) -> bool:
        return self.iteration >= TEMPLATE_ITERATION_COUNT

    @property
    def grid(self) -> Grid:
        return make_template_grid(self.voxel_mm)

    @property
    def regularizer(self) -> Regularizer:
        return Regularizer(*self.regularizer_weights.tolist())

    @cached_property
    def smoothed_maps(self) -> Volume:
        """The maps at the smoothing width and on the grid of `variances`."""
        return smooth_volume(self.maps, _VARIANCE_FWHM_MM, get_feature_mask(self.maps.grid, _VARIANCE_FWHM_MM).grid)

    def get_tissue_map(self, name: str) -> Volume:
        """Return the map of "gm", "wm" or "csf", or the "t1" image."""
        return self.maps.get_channel((*TISSUES, "t1").index(name))

    def compute_std_map(self, variance_index: int) -> Volume:
        """Return the regularized standard deviation for `variances[variance_index]`."""
        mask = get_feature_mask(self.grid, _VARIANCE_FWHM_MM)
        variance = self.variances[variance_index]
        offset = _VARIANCE_OFFSET * variance[mask.values][:, :3].mean() + 1e-8
        return Volume(np.sqrt(variance + np.float32(offset)), mask.grid)

    def get_data_term(self, level: ResolutionLevel) -> DataTerm:
        """Return the data term at `level`. It is cached, so all scans share its Hessian."""
        key = grid, mesh = level.make_image_grid(self.voxel_mm), level.make_velocity_mesh(self.voxel_mm)
        if key not in self._data_terms:
            maps = self.maps if grid == self.maps.grid else smooth_volume(self.maps, float(grid.voxel_mm[0]), grid)
            self._data_terms[key] = make_data_term(maps, mesh)
        return self._data_terms[key]


@dataclass(frozen=True, eq=False)
class WeightedMapSum:
    """The Jacobian-weighted sum of warped maps, and the sum of the weights, packed by the registration mask."""

    weighted_maps: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_warped(cls, values: np.ndarray, jacobians: np.ndarray) -> WeightedMapSum:
        """Create the sum for one scan from the result of `MovingImage.warp_to_mask`, without sharing its arrays."""
        return cls(values * jacobians[:, None], jacobians.copy())

    def __add__(self, other: WeightedMapSum) -> WeightedMapSum:
        return WeightedMapSum(self.weighted_maps + other.weighted_maps, self.weights + other.weights)

    def compute_mean(self, grid: Grid) -> Volume:
        """Return the weighted mean on `grid`, which is zero where no scan has data."""
        mean = self.weighted_maps / np.maximum(self.weights, np.float32(1e-6))[:, None]
        return get_registration_mask(grid).unpack_values(mean)


@dataclass(frozen=True, eq=False)
class TemplateSums:
    """The contributions of `scan_count` scans to one iteration."""

    maps: WeightedMapSum
    velocity: np.ndarray
    squared_differences: np.ndarray  # for `Template.variances`; empty before the last iteration
    scan_count: int

    def __add__(self, other: TemplateSums) -> TemplateSums:
        return TemplateSums(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))


def make_template_grid(voxel_mm: float) -> Grid:
    check_voxel_size(voxel_mm)
    return make_atlas_grid(voxel_mm)


def make_data_term(maps: Volume, mesh: Grid) -> DataTerm:
    """Create the data term for registering scans to mean `maps` on a grid in MNI space."""
    return DataTerm(maps, get_registration_mask(maps.grid), _CHANNEL_WEIGHTS, mesh)


def initialize_template(voxel_mm: float) -> Template:
    """Create the all-zero template that is the input of iteration 0."""
    check_voxel_size(voxel_mm)
    grid, mesh = _get_level(0).make_image_grid(voxel_mm), _get_level(0).make_velocity_mesh(voxel_mm)
    return Template(
        maps=Volume(np.zeros((*grid.shape, 4), np.float32), grid),
        voxel_mm=voxel_mm,
        iteration=0,
        mean_velocity=np.zeros((*mesh.shape, 4), np.float32),
        variances=_EMPTY_ARRAY,
        regularizer_weights=np.array(astuple(_REGULARIZER)),
        time_step_count=FINEST_LEVEL.time_step_count,
    )


def compute_template_contribution(
    segmentation: Segmentation, template: Template, velocity: np.ndarray | None
) -> tuple[np.ndarray, TemplateSums]:
    """Refine one scan's `velocity` from the previous iteration, and return the new velocity and the scan's sums."""
    level, moving_image = (
        _get_level(template.iteration),
        make_moving_image(segmentation, compute_lesion_mask(segmentation)),
    )
    mesh = level.make_velocity_mesh(template.voxel_mm)
    if template.iteration == 0:
        velocity = np.zeros_like(template.mean_velocity)
        displacement = make_identity_displacement(mesh)
    else:
        previous_mesh = _get_level(template.iteration - 1).make_velocity_mesh(template.voxel_mm)
        centered = None if velocity is None else Volume(velocity - template.mean_velocity, previous_mesh)
        velocity = level.refine_velocity(
            template.get_data_term(level), moving_image, template.regularizer, centered
        ).values
        displacement = shoot_geodesic(velocity, mesh, template.regularizer, level.time_step_count)
    values, jacobians = moving_image.warp_to_mask(get_registration_mask(_make_next_grid(template)), displacement)
    map_sum = WeightedMapSum.from_warped(values, jacobians)
    squared_differences = _EMPTY_ARRAY
    if template.iteration == TEMPLATE_ITERATION_COUNT - 1:
        # The last iteration is at full resolution, so the current and the next template have the same grid.
        warped = WarpedMaps(values, jacobians, compute_volume_scale(segmentation), template.maps)
        squared_differences = _compute_squared_differences(warped, template)
    return velocity, TemplateSums(map_sum, velocity, squared_differences, scan_count=1)


def update_template(template: Template, sums: TemplateSums) -> Template:
    """Complete an iteration, given the `sums` of all its scans."""
    scan_weight, iteration = np.float32(1 / sums.scan_count), template.iteration + 1
    return replace(
        template,
        maps=sums.maps.compute_mean(_make_next_grid(template)),
        iteration=iteration,
        mean_velocity=sums.velocity * scan_weight if iteration < TEMPLATE_ITERATION_COUNT else _EMPTY_ARRAY,
        variances=sums.squared_differences * scan_weight,
    )


def _get_level(iteration: int) -> ResolutionLevel:
    """Return the level at which scans are registered to the template in `iteration`."""
    return _ITERATION_LEVELS[max(iteration - 1, 0)] if iteration < TEMPLATE_ITERATION_COUNT else FINEST_LEVEL


def _make_next_grid(template: Template) -> Grid:
    return _get_level(template.iteration + 1).make_image_grid(template.voxel_mm)


def _compute_squared_differences(warped: WarpedMaps, template: Template) -> np.ndarray:
    """Return the squared differences from the template of the smoothed momentum (zero there) and tissue maps."""
    momentum, tissue = (
        MapSmoother(compute_map, template.maps.grid).smooth_to(_VARIANCE_FWHM_MM).values
        for compute_map in (warped.compute_momentum, warped.to_volume)
    )
    return np.square(np.stack([momentum, tissue - template.smoothed_maps.values]))
