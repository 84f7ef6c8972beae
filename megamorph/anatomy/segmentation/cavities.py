"""Detection of CSF that has replaced brain tissue, as after an infarct or a resection."""

import numpy as np
from scipy import ndimage

from megamorph.anatomy.segmentation.atlas_regions import apply_ramp, compute_special_regions, compute_tissue_evidence
from megamorph.anatomy.segmentation.mixture_model import STANDARD_INTENSITIES
from megamorph.geometry import Volume
from megamorph.geometry.interpolation import resample_scalar_volume, sample_points
from megamorph.geometry.smoothing import interpolate_along_axes, smooth_volume

_CSF_INTENSITY, _GM_INTENSITY = STANDARD_INTENSITIES[1:3].tolist()
_CORE_FWHM_MM = 10  # sulci are much narrower than this
_MIN_CORE_ML = 1.0
_MARGIN_MM = 8  # from the core of a cavity to its wall
_MIRROR = np.diag([-1.0, 1, 1, 1])


def _compute_csf_density(standardized: Volume, atlas_coordinates: Volume) -> Volume:
    csf = Volume(apply_ramp(standardized.values, _GM_INTENSITY - 0.1, _CSF_INTENSITY + 0.1), standardized.grid)
    return smooth_volume(csf, _CORE_FWHM_MM, atlas_coordinates.grid)


def _grow_cores(is_core: np.ndarray, density: Volume) -> Volume:
    """Return the large components of `is_core`, extended through the adjacent CSF."""
    components, _ = ndimage.label(is_core)
    is_large = np.bincount(components.ravel()) * density.grid.voxel_mm3 >= 1000 * _MIN_CORE_ML
    is_large[0] = False
    region = is_large[components]
    if region.any():
        step_count = max(round(_MARGIN_MM / density.grid.voxel_mm.mean()), 1)
        neighborhood = ndimage.generate_binary_structure(3, 2)
        region = ndimage.binary_dilation(region, neighborhood, step_count, mask=density.values > 0.3)
    return Volume(region.astype(np.float32), density.grid)


def compute_cavity_deficit(standardized: Volume, affine_coordinates: Volume, affine: np.ndarray) -> np.ndarray:
    """Return the intensity that fills wide spaces of CSF with the other hemisphere's tissue (Nachev et al. 2008).

    Symmetry tells a cavity from a large ventricle or atrophy before the atlas is warped, which would pull its ventricle
    and surface into the cavity. `affine` maps the atlas to the scan, and `affine_coordinates` is its inverse on a grid.
    """
    mirror = affine @ _MIRROR @ np.linalg.inv(affine)
    density = _compute_csf_density(standardized, affine_coordinates)
    mirrored_density = resample_scalar_volume(density.apply_affine(mirror), density.grid).values
    firm_tissue = sample_points(compute_special_regions(), affine_coordinates.values)[..., 2]
    region = _grow_cores((density.values > 0.85) & (mirrored_density < 0.25) & (firm_tissue > 0.5), density)
    if not region.values.any():
        return np.zeros_like(standardized.values)
    weights = interpolate_along_axes(region, standardized.grid).values
    mirrored = resample_scalar_volume(standardized.apply_affine(mirror), standardized.grid).values
    return np.asarray(weights * (mirrored - standardized.values).clip(0))


def find_cavities(standardized: Volume, atlas_coordinates: Volume) -> Volume:
    """Return the regions around wide spaces of CSF where the warped atlas has tissue, on the coordinates' grid."""
    density = _compute_csf_density(standardized, atlas_coordinates)
    firm_tissue = sample_points(compute_special_regions(), atlas_coordinates.values)[..., 2]
    region = _grow_cores((density.values > 0.85) & (firm_tissue > 0.5), density)
    ventricles = sample_points(compute_tissue_evidence(), atlas_coordinates.values)[..., 3]
    return Volume(region.values * (1 - ventricles), region.grid)


def compute_cavity_map(regions: Volume, csf: Volume) -> Volume:
    """Return the part of the uint8 map `csf` that is in the `regions` from `find_cavities`."""
    if not regions.values.any():
        return Volume(np.zeros(csf.grid.shape, np.uint8), csf.grid)
    return Volume(np.rint(interpolate_along_axes(regions, csf.grid).values * csf.values).astype(np.uint8), csf.grid)
