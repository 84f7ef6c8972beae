"""A scan's maps in template space, and their smoothing onto the coarser grids on which features are stored."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy import linalg, ndimage

from megamorph.anatomy.atlas import make_brain_mask
from megamorph.anatomy.multiresolution import get_registration_mask
from megamorph.anatomy.segmentation.partial_volume import PURE_TISSUE_INTENSITIES
from megamorph.anatomy.segmentation.tissue_maps import Segmentation
from megamorph.geometry import Grid, Volume
from megamorph.geometry.lddmm.data_term import MovingImage
from megamorph.geometry.simd import pad_to_float4
from megamorph.geometry.smoothing import smooth_volume

# Differences in grey matter, white matter and CSF imply one in the background, because the four fractions sum to 1.
# These orthonormal contrasts of the four preserve all the information in three channels.
_CLASS_CONTRASTS = np.pad(np.c_[np.eye(3), -np.ones(3)] @ linalg.helmert(4).T, (0, 1)).astype(np.float32)
_PRESMOOTHING_FWHM_MM = 4.0
_EXCLUSION_MARGIN_MM = 2.0  # covers the partial volume at a lesion's edge, which would otherwise pull the warp


def make_moving_image(segmentation: Segmentation, excluded_mask: np.ndarray | None = None) -> MovingImage:
    """Place a scan's maps in the template's world space by the inverse of its affine.

    The voxels in and next to `excluded_mask`, which has the maps' shape, have no weight in a data term or in a mean.
    """
    to_template = np.linalg.inv(segmentation.affine)
    maps, field_of_view = segmentation.maps.apply_affine(to_template), segmentation.field_of_view
    excluded = None
    if excluded_mask is not None and excluded_mask.any():
        radii = np.rint(_EXCLUSION_MARGIN_MM / segmentation.maps.grid.voxel_mm).astype(int)
        (bounds,) = ndimage.find_objects(excluded_mask.view(np.uint8))
        box = tuple(slice(max(axis.start - r, 0), axis.stop + r) for axis, r in zip(bounds, radii, strict=True))
        excluded = Volume(np.zeros_like(maps.values), maps.grid)
        excluded.values[..., 0][box] = np.uint8(255) * ndimage.maximum_filter(excluded_mask[box], tuple(2 * radii + 1))
    return MovingImage(maps, field_of_view.apply_affine(to_template), excluded)


def compute_lesion_mask(segmentation: Segmentation) -> np.ndarray:
    """Return the voxels of a scan's maps that are in a detected cavity or in the user's lesion mask."""
    is_lesion = np.zeros(segmentation.maps.grid.shape, bool)
    for fractions in filter(None, (segmentation.cavities, segmentation.user_lesions)):
        is_lesion |= fractions.values > 127
    return is_lesion


def compute_volume_scale(segmentation: Segmentation) -> float:
    """Return the scan's volume per unit of template volume under its affine."""
    return float(abs(np.linalg.det(segmentation.affine)))


class WarpedMaps:
    """A scan's four maps, warped to the registration mask of `template_maps`.

    `values` and `jacobians` come from `MovingImage.warp_to_mask`, and are modified in place: voxels without data get
    the template's values. The Jacobian determinants are multiplied by `volume_scale`, so they include head size.
    """

    def __init__(self, values: np.ndarray, jacobians: np.ndarray, volume_scale: float, template_maps: Volume) -> None:
        self.mask = get_registration_mask(template_maps.grid)
        self.template_values = self.mask.pack_volume(template_maps)
        missing_indices = np.flatnonzero(jacobians == 0)
        values[missing_indices], jacobians[missing_indices] = self.template_values[missing_indices], 1
        self.values = values
        self.jacobians = jacobians[:, None] * np.float32(volume_scale)

    def to_volume(self) -> Volume:
        return self.mask.unpack_values(self.values)

    def compute_momentum(self) -> Volume:
        """Return the scalar momentum: the Jacobian times the difference from the template, as three contrasts."""
        return self.mask.unpack_values((self.values - self.template_values) @ _CLASS_CONTRASTS * self.jacobians)

    def compute_intensity_residual(self) -> Volume:
        """Return, in the first channel, the corrected intensity minus that of the voxel's mixture of pure tissues."""
        residuals = self.values[:, 3] - self.values[:, :2] @ PURE_TISSUE_INTENSITIES
        return self.mask.unpack_values(pad_to_float4(residuals[:, None]))


@cache
def get_feature_mask(template_grid: Grid, fwhm_mm: float) -> Volume:
    """Return the voxels of a smoothed map that are stored: those near the brain, as coarse as `fwhm_mm` allows."""
    spacing_mm = max(float(template_grid.voxel_mm[0]), min(0.75 * fwhm_mm, 2 + fwhm_mm / 4))
    return make_brain_mask(template_grid.with_spacing(spacing_mm), 4)


@dataclass(frozen=True, eq=False)
class MapSmoother:
    """A map that is smoothed at several widths. The large widths share one presmoothed, downsampled copy."""

    compute_map: Callable[[], Volume]  # a function, so that the full-resolution map is not kept in memory
    template_grid: Grid

    @cached_property
    def _presmoothed(self) -> Volume:
        grid = get_feature_mask(self.template_grid, _PRESMOOTHING_FWHM_MM).grid
        return smooth_volume(self.compute_map(), _PRESMOOTHING_FWHM_MM, grid)

    def smooth_to(self, fwhm_mm: float) -> Volume:
        """Return the map smoothed by `fwhm_mm`, on the grid of `get_feature_mask`."""
        if fwhm_mm == _PRESMOOTHING_FWHM_MM:
            return self._presmoothed
        grid = get_feature_mask(self.template_grid, fwhm_mm).grid
        if fwhm_mm < 2 * _PRESMOOTHING_FWHM_MM:
            return smooth_volume(self.compute_map(), fwhm_mm, grid)
        return smooth_volume(self._presmoothed, np.sqrt(fwhm_mm**2 - _PRESMOOTHING_FWHM_MM**2), grid)
