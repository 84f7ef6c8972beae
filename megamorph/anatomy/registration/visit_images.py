"""The intensities of one participant's visits, with the differences in bias field and contrast between them removed."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.interpolate import CubicSpline

from megamorph.anatomy.atlas import make_atlas_grid
from megamorph.anatomy.registration.warped_maps import compute_lesion_mask, make_moving_image
from megamorph.anatomy.segmentation.tissue_maps import Segmentation
from megamorph.geometry import Grid, Volume
from megamorph.geometry.interpolation import resample_scalar_volume, resample_volume
from megamorph.geometry.lddmm.data_term import MovingImage
from megamorph.geometry.smoothing import multiply_along_axes, smooth_volume

_SAMPLE_SPACING_MM = 3
_BIAS_FWHM_MM = 25
_MIN_PURE_FRACTION = 0.9  # of a tissue in every visit; such a voxel's intensity does not depend on atrophy
_WM_LEVEL = 190  # of the uint8 result
_BACKGROUND_THRESHOLD = 0.05  # relative to white matter
# Linear interpolation blurs each visit by an amount that depends on its pose, which reads as change in thin structures.
# Scans with large voxels relative to the registration's are upsampled, but not so far that they are block-averaged.
_MAX_RELATIVE_SPACING, _UPSAMPLED_RELATIVE_SPACING = 0.9, 0.62


def make_visit_images(
    scans: Sequence[Volume], segmentations: Sequence[Segmentation], voxel_mm: float, *, has_skull: bool
) -> list[MovingImage]:
    """Return images whose first channel is the matched intensity. The segmentations' affines must align the visits.

    Lesions have no weight. Nor has the skull, which does not move with the brain, or the edge that stripping leaves.
    """
    grid = make_atlas_grid(_SAMPLE_SPACING_MM)
    intensities = [
        resample_scalar_volume(scan, each.maps.grid) for scan, each in zip(scans, segmentations, strict=True)
    ]
    to_mean_space = [np.linalg.inv(segmentation.affine) for segmentation in segmentations]
    samples, fractions = [], []
    for intensity, segmentation, affine in zip(intensities, segmentations, to_mean_space, strict=True):
        samples.append(resample_scalar_volume(intensity.apply_affine(affine), grid).values)
        is_visible = segmentation.field_of_view.apply_affine(affine).contains_points(grid.compute_coordinates())
        fractions.append(resample_volume(segmentation.maps.apply_affine(affine), grid).values * is_visible[..., None])
    is_pure = np.min(fractions, axis=0)[..., :3] > 255 * _MIN_PURE_FRACTION
    is_pure &= (np.min(samples, axis=0) > 0)[..., None]
    bias_fields = [_estimate_bias_field(Volume(sample, grid), is_pure[..., 1]) for sample in samples]
    levels = np.array(
        [
            _measure_tissue_levels(sample / bias.values, is_pure)
            for sample, bias in zip(samples, bias_fields, strict=True)
        ]
    )
    images = []
    for index, segmentation in enumerate(segmentations):
        maps = segmentation.maps
        bias = resample_scalar_volume(bias_fields[index].apply_affine(segmentation.affine), maps.grid)
        corrected = intensities[index].values / bias.values
        matched = Volume(np.interp(corrected, levels[index], levels.mean(axis=0)).astype(np.float32), maps.grid)
        images.append(_make_masked_image(matched, segmentation, voxel_mm, has_skull=has_skull))
    return images


def _make_masked_image(
    intensity: Volume, segmentation: Segmentation, voxel_mm: float, *, has_skull: bool
) -> MovingImage:
    is_outside = segmentation.maps.values[..., :3].sum(axis=-1, dtype=np.uint16) < 128
    excluded_mask = compute_lesion_mask(segmentation)
    if not has_skull:
        is_background = is_outside | (intensity.values < _BACKGROUND_THRESHOLD)
        excluded_mask |= ndimage.binary_propagation(is_outside, mask=is_background)
    image = make_moving_image(segmentation, excluded_mask)
    excluded = image.excluded or Volume(np.zeros_like(image.volume.values), image.volume.grid)
    # The skull gets no margin, which would cover the cortex. Bone is about as dark as the CSF next to it.
    excluded.values[is_outside, 0] = 255
    intensity = Volume(intensity.values, excluded.grid)
    if intensity.grid.voxel_mm.max() > _MAX_RELATIVE_SPACING * voxel_mm:
        grid = intensity.grid.with_spacing(np.minimum(intensity.grid.voxel_mm, _UPSAMPLED_RELATIVE_SPACING * voxel_mm))
        intensity = _interpolate_cubic(intensity, grid)
        excluded = Volume(np.rint(resample_volume(excluded, grid).values).astype(np.uint8), grid)
    values = np.zeros_like(excluded.values)
    values[..., 0] = np.rint(_WM_LEVEL * intensity.values).clip(0, 255)
    return MovingImage(Volume(values, excluded.grid), image.field_of_view, excluded)


def _interpolate_cubic(image: Volume, grid: Grid) -> Volume:
    matrices = [
        CubicSpline(np.arange(size), np.eye(size))(coordinates).round(6).astype(np.float32)
        for size, coordinates in zip(image.grid.shape, image.grid.compute_axis_coordinates(grid), strict=True)
    ]
    return Volume(multiply_along_axes(image.values, matrices), grid)


def _estimate_bias_field(image: Volume, wm_mask: np.ndarray) -> Volume:
    """Return the local mean in `wm_mask`. The visits share the mask, so anatomy affects all their fields equally."""
    weighted, weights = (
        smooth_volume(Volume(values.astype(np.float32), image.grid), _BIAS_FWHM_MM).values
        for values in (image.values * wm_mask, wm_mask)
    )
    # Far from white matter, the field tends to the global mean.
    prior_weight = np.float32(1e-5)
    return Volume((weighted + prior_weight * image.values[wm_mask].mean()) / (weights + prior_weight), image.grid)


def _measure_tissue_levels(corrected: np.ndarray, is_pure: np.ndarray) -> np.ndarray:
    """Return the increasing knots of a piecewise linear intensity map: 0, CSF, grey matter, white matter and beyond."""
    medians = [np.median(corrected[is_pure[..., index]]) if is_pure[..., index].any() else 0 for index in (2, 0, 1)]
    return np.maximum.accumulate([0, *medians, 2])
