"""Joint fit of the intensity model and of the atlas's warp to a scan."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megamorph.anatomy.atlas import load_tissue_priors, make_atlas_grid
from megamorph.anatomy.multiresolution import ResolutionLevel
from megamorph.anatomy.segmentation.atlas_regions import apply_ramp
from megamorph.anatomy.segmentation.bias_field import make_bias_domain
from megamorph.anatomy.segmentation.cavities import compute_cavity_deficit, find_cavities
from megamorph.anatomy.segmentation.mixture_model import STANDARD_INTENSITIES, IntensityModel, fit_intensity_model
from megamorph.anatomy.segmentation.priors import BRAIN_CONTRAST, COARSE_LEVELS, FINE_LEVELS, warp_atlas
from megamorph.anatomy.segmentation.spatial_model import VoxelClass, classify_voxels
from megamorph.anatomy.segmentation.ventricles import fit_ventricle_warp
from megamorph.exceptions import ScanError
from megamorph.geometry import Grid, Volume
from megamorph.geometry.displacement import inverse_displace_points
from megamorph.geometry.grid import transform_points
from megamorph.geometry.interpolation import resample_volume, sample_points
from megamorph.geometry.simd import pad_to_float4
from megamorph.geometry.smoothing import interpolate_along_axes, smooth_and_downsample

SAMPLE_SPACING_MM = 3.6
NO_BRAIN_MESSAGE = "no brain was found in the image"
_FINAL_SAMPLE_SPACING_MM = 2.6
_MAX_SAMPLE_DEFICIT = 0.1  # on the standard intensity scale
_MIN_SAMPLE_DEPTH_MM = 3  # nearer to the skull, dura and marrow would bias the intensity model


@dataclass(frozen=True, eq=False)
class AtlasFit:
    intensity_model: IntensityModel
    atlas_coordinates: Volume  # of a subsampled grid of the scan
    class_weights: Volume  # one channel for each `VoxelClass`
    cavity_regions: Volume  # in which CSF has replaced tissue


def compute_affine_coordinates(grid: Grid, affine: np.ndarray) -> np.ndarray:
    """Return the atlas coordinates of a scan's `grid` under the affine alignment, with four channels."""
    return pad_to_float4(grid.apply_affine(np.linalg.inv(affine)).compute_coordinates())


def fit_initial_model(head: Volume, affine: np.ndarray) -> IntensityModel:
    """Fit the intensity model with the priors that `affine` maps from the atlas to the scan."""
    samples = head.subsample_to_spacing(SAMPLE_SPACING_MM)
    bias_domain = make_bias_domain(head.grid, transform_points(affine, make_atlas_grid(2).center))
    return _fit_samples(samples, compute_affine_coordinates(samples.grid, affine), bias_domain, None)


def _fit_samples(
    samples: Volume, atlas_points: np.ndarray, bias_domain: Grid, initial: IntensityModel | None
) -> IntensityModel:
    """Fit the non-zero `samples` that are well inside the atlas's brain."""
    priors = sample_points(load_tissue_priors(), atlas_points)
    mask = (priors[..., 3] < -_MIN_SAMPLE_DEPTH_MM) & (samples.values > 0.01)
    if mask.sum() < 100:
        raise ScanError(NO_BRAIN_MESSAGE)
    return fit_intensity_model(samples, mask, priors[mask][:, :3], bias_domain, initial)


def fit_atlas(
    head: Volume, field_of_view: Grid, affine: np.ndarray, model: IntensityModel, skull_distance: Volume | None
) -> AtlasFit:
    """Alternate between fitting the intensity model and warping the atlas to the brain with its lesions filled.

    `affine` maps the atlas to the scan, and `model` is from `fit_initial_model`. `skull_distance` is negative inside
    the skull, and None for a stripped brain.
    """
    grid, downsampled = head.subsample_to_spacing(SAMPLE_SPACING_MM).grid, smooth_and_downsample(head, 1.8, 2)
    if skull_distance is not None:
        # The skull would hold the atlas's surface away from an atrophied brain.
        inside_fraction = apply_ramp(interpolate_along_axes(skull_distance, downsampled.grid).values, 1, -1)
        downsampled = Volume(downsampled.values * inside_fraction, downsampled.grid)
    to_atlas = np.linalg.inv(affine)
    field_of_view = field_of_view.apply_affine(to_atlas)
    affine_coordinates = Volume(compute_affine_coordinates(grid, affine), grid)
    voxel_mm = float(head.grid.voxel_mm.min())

    def fit_intensities(
        coordinates: Volume, spacing_mm: float, initial: IntensityModel, deficit: np.ndarray
    ) -> IntensityModel:
        samples = head.subsample_to_spacing(spacing_mm)
        if deficit.any():
            sample_deficits = interpolate_along_axes(Volume(deficit, downsampled.grid), samples.grid).values
            samples = Volume(samples.values * (sample_deficits < _MAX_SAMPLE_DEFICIT), samples.grid)
        atlas_points = resample_volume(coordinates, samples.grid).values
        return _fit_samples(samples, atlas_points, initial.bias_field.domain, initial)

    def classify_downsampled(model: IntensityModel, coordinates: Volume) -> Volume:
        return classify_voxels(model.bias_field.correct_image(downsampled), model.mixture, coordinates)

    def refine_warp(filled: Volume, levels: Sequence[ResolutionLevel], initial: Volume | None) -> tuple[Volume, Volume]:
        moving_image = ventricle_warp.normalize_image(filled)
        velocity, displacement = warp_atlas(moving_image, field_of_view, BRAIN_CONTRAST, levels, initial, voxel_mm)
        return velocity, Volume(inverse_displace_points(displacement, ventricle_warp.atlas_points), grid)

    # A deficit is the intensity that lesions have removed. Their voxels are filled for the warp, and are not fitted.
    standardized = model.standardize_image(downsampled)
    deficit = compute_cavity_deficit(standardized, affine_coordinates, affine)
    filled = Volume(standardized.values + deficit, downsampled.grid.apply_affine(to_atlas))
    ventricle_warp = fit_ventricle_warp(filled, field_of_view, grid.apply_affine(to_atlas), voxel_mm)
    velocity, coordinates = refine_warp(filled, COARSE_LEVELS, None)

    model = fit_intensities(coordinates, SAMPLE_SPACING_MM, model, deficit)
    standardized = model.standardize_image(downsampled)
    wm_weights = classify_downsampled(model, coordinates).values[..., VoxelClass.WHITE_MATTER]
    deficit = np.maximum(
        compute_cavity_deficit(standardized, affine_coordinates, affine),
        wm_weights * (STANDARD_INTENSITIES[3] - standardized.values),
    )
    _, coordinates = refine_warp(Volume(standardized.values + deficit, filled.grid), FINE_LEVELS, velocity)

    model = fit_intensities(coordinates, _FINAL_SAMPLE_SPACING_MM, model, deficit)
    cavity_regions = find_cavities(model.standardize_image(downsampled), coordinates)
    return AtlasFit(model, coordinates, classify_downsampled(model, coordinates), cavity_regions)
