"""Annual change within one participant. All visits are registered to their mean, so the result favours none of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from megamorph.anatomy.multiresolution import ResolutionLevel, get_registration_mask
from megamorph.anatomy.registration.coregistration import get_coregistered_mask
from megamorph.anatomy.registration.nonlinear import Registration
from megamorph.anatomy.registration.template import Template
from megamorph.anatomy.registration.transforms import compute_deformation
from megamorph.anatomy.registration.visit_alignment import align_visits
from megamorph.anatomy.registration.visit_images import make_visit_images
from megamorph.anatomy.registration.warped_maps import make_moving_image
from megamorph.anatomy.segmentation.preprocessing import preprocess_scan
from megamorph.anatomy.segmentation.tissue_maps import Segmentation
from megamorph.geometry import Volume
from megamorph.geometry.grid import transform_points
from megamorph.geometry.interpolation import resample_volume, sample_points
from megamorph.geometry.lddmm.data_term import DataTerm, MovingImage, RunLengthMask
from megamorph.geometry.lddmm.fold_correction import correct_folds
from megamorph.geometry.lddmm.regularizer import Regularizer
from megamorph.geometry.lddmm.shooting import make_identity_displacement
from megamorph.geometry.simd import pad_to_float4
from megamorph.geometry.smoothing import smooth_volume

# Increment this whenever a change to this module alters results, so that stored results are recomputed.
LONGITUDINAL_METHOD_VERSION = 2

# The visits are nearly aligned by their affine transforms, so one coarse level is enough.
_LEVELS = (
    ResolutionLevel(image_mm=3, mesh_mm=6, regularization=(4, 2), time_step_count=2, iteration_count=8),
    *[ResolutionLevel(image_mm=0, mesh_mm=3, regularization=(1, 1), time_step_count=2, iteration_count=6)] * 3,
)
# The negative volume term cancels most of the membrane term's penalty on volume change, which is the quantity of
# interest. What remains penalizes curl, which an image's edges do not constrain.
_REGULARIZER = Regularizer(absolute=1e-6, membrane=0.06, bending=0, volume=-0.0595)
# Only intensities are matched: each visit's segmentation has its own errors, which would read as change.
_CHANNEL_WEIGHTS = np.array([12, 0, 0, 0])
_GAIN_FWHM_MM = 8
_GAIN_WEIGHT_POWER = 4
# The variance of the blur in a log-Jacobian, in squared mesh cells. Central differences and linear interpolation add
# 1/3 and 1/6, and the regularizer about as much again.
_DISCRETIZATION_VARIANCE = 1.0
_FWHM_MM, _FINE_FWHM_MM = 8, 3


@dataclass(frozen=True, eq=False)
class AnnualChange:
    """One participant's rates of change, in percent a year."""

    rates: Volume  # of grey matter, white matter, CSF and volume, relative to the local volume, on the template's grid
    drift_rate: float | None  # of the skull's apparent volume, which `rates` excludes; None without a skull


def compute_slope_weights(years: Sequence[float]) -> np.ndarray:
    """Return the weight of each visit's value in the least-squares slope against `years`."""
    centered = np.subtract(years, np.mean(years))
    weights: np.ndarray = centered / np.square(centered).sum()
    return weights


def compute_annual_change(
    scans: Sequence[Volume],
    segmentations: Sequence[Segmentation],
    registrations: Sequence[Registration],
    years: Sequence[float],
    template: Template,
) -> AnnualChange:
    """Measure one participant's change. The four sequences have one item for each visit."""
    scans = [preprocess_scan(scan) for scan in scans]
    alignment, slope_weights = align_visits(scans, segmentations), 100 * compute_slope_weights(years)
    aligned = [
        replace(each, affine=affine) for each, affine in zip(segmentations, alignment.brain_affines, strict=True)
    ]
    moving_images = make_visit_images(scans, aligned, template.voxel_mm, has_skull=alignment.has_skull)
    displacements = _register_visits(moving_images, template.voxel_mm)
    grid, mesh = template.grid, displacements[0].grid
    mask = get_registration_mask(grid)
    tissue_rates, volume_rates = np.zeros((mask.voxel_count, 4), np.float32), np.zeros(mesh.shape, np.float32)
    is_covered = np.ones(mask.voxel_count, bool)
    volume_scales = np.exp(alignment.log_volume_scales).tolist()
    visits = zip(aligned, displacements, volume_scales, slope_weights.tolist(), strict=True)
    for segmentation, displacement, scale, weight in visits:
        values, jacobians = make_moving_image(segmentation).warp_to_mask(mask, displacement)
        tissue_rates += values * (jacobians * (weight * scale))[:, None]
        is_covered &= jacobians > 0
        volume_rates += weight * np.log(scale * displacement.values[..., 3])
    # The visits' displacements sum to about zero, so their mean registration is that of the participant's mean shape.
    coordinate_sum = np.zeros((*grid.shape, 3), np.float32)
    for segmentation, registration in zip(aligned, registrations, strict=True):
        deformation = compute_deformation(registration, template)
        coordinate_sum += transform_points(np.linalg.inv(segmentation.affine), deformation.values)
    points = pad_to_float4(coordinate_sum / len(aligned))
    rates = sample_points(mask.unpack_values(tissue_rates * is_covered[:, None]), points)
    volume_rates = _fill_excluded_rates(Volume(_deblur_rates(volume_rates), mesh), moving_images)
    rates[..., 3] = sample_points(Volume(pad_to_float4(volume_rates[..., None]), mesh), points)[..., 0]
    drift_rate = float(slope_weights @ alignment.log_drifts) if alignment.has_skull else None
    return AnnualChange(Volume(rates, grid), drift_rate)


def compute_change_vectors(rates: Volume) -> dict[str, np.ndarray]:
    """Smooth `AnnualChange.rates`, and return a vector for each longitudinal feature set."""
    mask = get_coregistered_mask(rates.grid)
    fine, (gm, wm, csf, volume) = (
        smooth_volume(rates, fwhm_mm, mask.grid).values[mask.values].T for fwhm_mm in (_FINE_FWHM_MM, _FWHM_MM)
    )
    return {"change": volume, "change_fine": fine[3], "change_gm": gm, "change_wm": wm, "change_csf": csf}


def _deblur_rates(rates: np.ndarray) -> np.ndarray:
    """Cancel, to second order, the blur that the mesh adds to a log-Jacobian. The sum of `rates` is preserved."""
    tap = _DISCRETIZATION_VARIANCE / 2
    for axis in range(3):
        rates = ndimage.correlate1d(rates, [-tap, 1 + 2 * tap, -tap], axis, mode="wrap")
    return rates


def _fill_excluded_rates(rates: Volume, moving_images: Sequence[MovingImage]) -> np.ndarray:
    """Extend the measured `rates` into the voxels that had no weight, where the regularizer alone decided them."""
    excluded = [resample_volume(image.excluded, rates.grid).values[..., 0] for image in moving_images if image.excluded]
    weights = 1 - np.max(excluded, axis=0) / np.float32(255)
    local_sums, local_weights = (
        smooth_volume(Volume(values, rates.grid), _FWHM_MM).values for values in (weights * rates.values, weights)
    )
    return np.asarray(weights * rates.values + (1 - weights) * local_sums / (local_weights + np.float32(1e-3)))


def _register_visits(moving_images: Sequence[MovingImage], voxel_mm: float) -> list[Volume]:
    """Return the displacement from the participant's mean shape to each visit."""
    velocities: list[Volume | None] = [None] * len(moving_images)
    displacements = [make_identity_displacement(_LEVELS[0].make_velocity_mesh(voxel_mm))] * len(moving_images)
    for level in _LEVELS:
        grid, mesh = level.make_image_grid(voxel_mm), level.make_velocity_mesh(voxel_mm)
        mask = get_registration_mask(grid)
        fixed_images = _make_fixed_images(moving_images, displacements, mask)
        refined = [
            level.refine_velocity(DataTerm(fixed, mask, _CHANNEL_WEIGHTS, mesh), moving, _REGULARIZER, velocity).values
            for fixed, moving, velocity in zip(fixed_images, moving_images, velocities, strict=True)
        ]
        centered = np.stack(refined) - np.mean(refined, axis=0)
        velocities = [Volume(velocity, mesh) for velocity in centered]
        displacements = [correct_folds(Volume(each, mesh), _REGULARIZER, level.time_step_count)[1] for each in centered]
    return displacements


def _make_fixed_images(
    moving_images: Sequence[MovingImage], displacements: Sequence[Volume], mask: RunLengthMask
) -> Iterator[Volume]:
    """Return the mean of the warped visits times each visit's smooth gain, which models its remaining bias field."""
    warped = [image.warp_to_mask(mask, each) for image, each in zip(moving_images, displacements, strict=True)]
    intensities, weights = np.array([values[:, 0] for values, _ in warped]), np.array([each for _, each in warped])
    total_weights = np.maximum(weights.sum(axis=0), np.float32(1e-6))
    mean = (weights * intensities).sum(axis=0) / total_weights
    # Bright voxels count most, because dark ones are mostly partial volume, whose intensity changes with atrophy.
    gain_weights = weights.min(axis=0) * mean**_GAIN_WEIGHT_POWER
    coarse_grid = mask.grid.with_spacing(_GAIN_FWHM_MM / 3)
    gains = np.empty_like(intensities)
    for index, intensity in enumerate(intensities):
        products = pad_to_float4(np.stack([gain_weights * intensity, gain_weights * mean], axis=-1))
        smoothed = smooth_volume(mask.unpack_values(products), _GAIN_FWHM_MM, coarse_grid)
        local_sums = mask.pack_volume(resample_volume(smoothed, mask.grid)) + np.float32(1e-6)
        gains[index] = local_sums[:, 0] / local_sums[:, 1]
    mean = (weights * intensities / gains).sum(axis=0) / total_weights
    return (mask.unpack_values(pad_to_float4((gain * mean)[:, None])) for gain in gains)
