"""Nonlinear registration of the atlas's brain to a scan's, so that its priors follow the individual anatomy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from megamorph.anatomy.atlas import compute_brain_distance, load_atlas_map, make_brain_mask
from megamorph.anatomy.multiresolution import REGISTRATION_MARGIN_MM, ResolutionLevel
from megamorph.anatomy.segmentation.mixture_model import STANDARD_INTENSITIES
from megamorph.geometry import Grid, Volume
from megamorph.geometry.interpolation import resample_scalar_volume
from megamorph.geometry.lddmm.data_term import DataTerm, MovingImage, RunLengthMask
from megamorph.geometry.lddmm.fold_correction import correct_folds
from megamorph.geometry.lddmm.regularizer import Regularizer
from megamorph.geometry.simd import pad_to_float4
from megamorph.geometry.smoothing import smooth_volume

COARSE_LEVELS = (
    ResolutionLevel(image_mm=4, mesh_mm=10, regularization=(4, 1.5), time_step_count=3, iteration_count=4),
    ResolutionLevel(image_mm=3, mesh_mm=6, regularization=(1, 0.5), time_step_count=3, iteration_count=4),
)
FINE_LEVELS = (ResolutionLevel(image_mm=2, mesh_mm=5, regularization=(0.4, 0.3), time_step_count=3, iteration_count=4),)
_REGULARIZER = Regularizer(absolute=1e-4, membrane=0.01, bending=0.1, volume=0)
_MIN_VOXEL_MM = 2
_MIN_INTENSITY = 0.35  # above CSF, so that the result does not depend on how much of it a brain mask has removed
_MAX_INTENSITY = 0.9  # vessels and fat are brighter, but vary too much between scanners to be matched
_MIN_Z_MM = -76  # the atlas ends just below this


@dataclass(frozen=True, kw_only=True)
class AtlasContrast:
    """The selection of the structures of the atlas and the scan that are matched."""

    max_intensity: float  # both images are clipped to this
    weight: float  # of the data term
    margin_mm: float  # of the matched region around the atlas's brain

    def make_channels(self, standardized: Volume) -> Volume:
        values = standardized.values.clip(_MIN_INTENSITY, self.max_intensity)
        return Volume(pad_to_float4(values[..., None]), standardized.grid)


BRAIN_CONTRAST = AtlasContrast(max_intensity=_MAX_INTENSITY, weight=1, margin_mm=REGISTRATION_MARGIN_MM)


@cache
def _standardize_atlas() -> Volume:
    """Return the atlas's brain on the standard intensity scale."""
    atlas = load_atlas_map("T1w")
    tissue_means = [atlas.values[load_atlas_map(name).values > 0.9].mean() for name in ("csf", "gm", "wm")]
    standardized = np.interp(atlas.values, [0.08, *tissue_means, 1], [*STANDARD_INTENSITIES, _MAX_INTENSITY])
    brain_fraction = (0.5 - resample_scalar_volume(compute_brain_distance(), atlas.grid).values / 2).clip(0, 1)
    return Volume(np.asarray(standardized * brain_fraction, np.float32), atlas.grid)


@cache
def _make_atlas_data_term(contrast: AtlasContrast, grid: Grid, mesh: Grid) -> DataTerm:
    image = smooth_volume(contrast.make_channels(_standardize_atlas()), float(grid.voxel_mm[0]) - 0.5, grid)
    mask = make_brain_mask(grid, contrast.margin_mm).values & (grid.compute_coordinates()[..., 2] > _MIN_Z_MM)
    return DataTerm(image, RunLengthMask(Volume(mask, grid)), np.array([contrast.weight, 0, 0, 0]), mesh)


def warp_atlas(
    standardized: Volume,
    field_of_view: Grid,
    contrast: AtlasContrast,
    levels: Sequence[ResolutionLevel],
    velocity: Volume | None,
    scan_voxel_mm: float,
) -> tuple[Volume, Volume]:
    """Refine `velocity` from the atlas to a scan, and return it with its displacement field.

    `standardized` is the scan on the standard intensity scale. It and `field_of_view` are in the atlas's world space.
    """
    moving_image = MovingImage(contrast.make_channels(standardized), field_of_view)
    # No finer than the scan, and quantized so that scans share the cached data terms.
    voxel_mm = _MIN_VOXEL_MM * max(round(scan_voxel_mm) // _MIN_VOXEL_MM, 1)
    for level in levels:
        data_term = _make_atlas_data_term(contrast, level.make_image_grid(voxel_mm), level.make_velocity_mesh(voxel_mm))
        velocity = level.refine_velocity(data_term, moving_image, _REGULARIZER, velocity)
    assert velocity is not None
    return correct_folds(velocity, _REGULARIZER, levels[-1].time_step_count)
