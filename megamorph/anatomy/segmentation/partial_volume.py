"""Tissue fractions of each voxel, from its intensity and from its class in the spatial model."""

import numpy as np

from megamorph._utils.jit import jit
from megamorph.anatomy.segmentation.atlas_fit import AtlasFit
from megamorph.anatomy.segmentation.atlas_regions import apply_ramp, compute_special_regions
from megamorph.anatomy.segmentation.mixture_model import (
    BIN_CENTERS,
    BIN_COUNT,
    MAX_BINNED_INTENSITY,
    STANDARD_INTENSITIES,
    TissueMixture,
)
from megamorph.anatomy.segmentation.spatial_model import VoxelClass
from megamorph.geometry import Volume
from megamorph.geometry.interpolation import interpolate_voxel
from megamorph.geometry.simd import apply_affine, interpolate_linear, load_float4, make_float4, pack_affine
from megamorph.geometry.smoothing import smooth_volume

# The distance from the atlas's brain mask to the inner surface of the skull.
INTRACRANIAL_MARGIN_MM = 1.0
# The values of the maps' intensity channel in pure grey and white matter. It is 0 in CSF.
PURE_TISSUE_INTENSITIES = apply_ramp(STANDARD_INTENSITIES[2:], STANDARD_INTENSITIES[1], 1)
_BOUNDARY_FWHM_MM = 1.5
_VESSEL_INTENSITIES = (1.3, 1.45)  # relative to white matter
_TABLE_COUNT = len(VoxelClass) + 2
_WHITE_MATTER_CHANNEL = int(VoxelClass.WHITE_MATTER)


def estimate_partial_volumes(head: Volume, fit: AtlasFit, intracranial_fraction: Volume) -> tuple[Volume, Volume]:
    """Return uint8 maps that are zero outside the skull.

    The first has grey matter, white matter, CSF and the intensity above CSF. The second is hypointense white matter.
    """
    regions = compute_special_regions()
    maps, hypointensities = np.zeros((*head.grid.shape, 4), np.uint8), np.zeros(head.grid.shape, np.uint8)
    _fill_tissue_maps(
        smooth_white_boundary(fit.intensity_model.bias_field.correct_image(head), fit.intensity_model.mixture),
        intracranial_fraction.values,
        _make_lookup_tables(fit.intensity_model.mixture),
        _make_hypointensity_table(fit.intensity_model.mixture),
        fit.class_weights.values,
        pack_affine(fit.class_weights.grid.inverse_affine @ head.grid.affine),
        fit.atlas_coordinates.values,
        pack_affine(fit.atlas_coordinates.grid.inverse_affine @ head.grid.affine),
        regions.values,
        pack_affine(regions.grid.inverse_affine),
        np.float32(INTRACRANIAL_MARGIN_MM),
        maps,
        hypointensities,
    )
    return Volume(maps, head.grid), Volume(hypointensities, head.grid)


def smooth_white_boundary(corrected: Volume, mixture: TissueMixture) -> np.ndarray:
    """Smooth the boundary of grey with white matter, which has the least contrast, and leave those of CSF sharp."""
    values = corrected.values
    if corrected.grid.voxel_mm.min() > _BOUNDARY_FWHM_MM:
        return values
    csf_mean, gm_mean, _ = mixture.means.tolist()
    clipped = np.maximum(values, gm_mean)
    change = smooth_volume(Volume(clipped, corrected.grid), _BOUNDARY_FWHM_MM).values
    change -= clipped
    change *= apply_ramp(values, (csf_mean + gm_mean) / 2, gm_mean)
    return np.asarray(np.add(values, change, out=change))


def _make_lookup_tables(mixture: TissueMixture) -> np.ndarray:
    """Return the four output channels for each intensity bin: by default, in each class, and in subarachnoid space."""
    csf, gm, wm = mixture.compute_tissue_fractions().T
    intensity = apply_ramp(mixture.compute_standard_intensities(), STANDARD_INTENSITIES[1], 1)
    zeros = np.zeros(BIN_COUNT)
    mixed_wm = apply_ramp(BIN_CENTERS, mixture.means[0] + mixture.stds[0], mixture.means[2] - mixture.stds[2])
    dark_wm = apply_ramp(BIN_CENTERS, mixture.means[0] + mixture.stds[0], mixture.means[:2] @ [0.4, 0.6])
    # Enhancing or flowing blood is much brighter than any tissue.
    tissue = apply_ramp(BIN_CENTERS, *_VESSEL_INTENSITIES[::-1])
    subarachnoid_brain = 1 - apply_ramp(wm, 0.4, 0.9)
    # Vessels and membranes make CSF brighter there than in the ventricles, so a small fraction is not grey matter.
    subarachnoid_gm = subarachnoid_brain * apply_ramp(1 - csf, 0.28, 0.7)
    class_tables = {
        VoxelClass.WM_CSF_MIXTURE: (zeros, mixed_wm * tissue, 1 - mixed_wm * tissue, intensity * tissue),
        VoxelClass.WHITE_MATTER: (zeros, dark_wm, 1 - dark_wm, intensity),
        VoxelClass.NON_BRAIN: (zeros, zeros, 1 - zeros, intensity * tissue),
        VoxelClass.BRIGHT_NUCLEUS: (1 - csf, zeros, csf, intensity),
    }
    tables = [
        (gm * tissue, wm * tissue, 1 - (1 - csf) * tissue, intensity * tissue),
        *(class_tables[voxel_class] for voxel_class in VoxelClass),
        (subarachnoid_gm, zeros, 1 - subarachnoid_gm, intensity * subarachnoid_brain),
    ]
    return np.ascontiguousarray(np.transpose(tables, (2, 0, 1)), np.float32)


def _make_hypointensity_table(mixture: TissueMixture) -> np.ndarray:
    """Return, for each intensity bin, the degree to which it is closer to grey than to white matter."""
    _, gm_mean, wm_mean = mixture.means
    return apply_ramp((wm_mean - BIN_CENTERS) / (wm_mean - gm_mean), 0.35, 0.65).astype(np.float32)


@jit
def _fill_tissue_maps(
    corrected: np.ndarray,
    intracranial_fraction: np.ndarray,
    tables: np.ndarray,
    hypointensity_table: np.ndarray,
    class_weights: np.ndarray,
    to_class_voxels: np.ndarray,
    atlas_coordinates: np.ndarray,
    to_coordinate_voxels: np.ndarray,
    regions: np.ndarray,
    to_region_voxels: np.ndarray,
    margin_mm: np.float32,
    maps: np.ndarray,
    hypointensities: np.ndarray,
) -> None:
    for x in range(maps.shape[0]):
        for y in range(maps.shape[1]):
            for z in range(maps.shape[2]):
                if intracranial_fraction[x, y, z] <= 0:
                    continue
                position = make_float4(x, y, z, 0)
                weights = interpolate_voxel(class_weights, apply_affine(to_class_voxels, position))
                atlas_point = interpolate_voxel(atlas_coordinates, apply_affine(to_coordinate_voxels, position))
                region_values = interpolate_voxel(regions, apply_affine(to_region_voxels, atlas_point))
                bin_index = min(max(int(corrected[x, y, z] * (BIN_COUNT / MAX_BINNED_INTENSITY)), 0), BIN_COUNT - 1)
                row = _TABLE_COUNT * bin_index
                voxel = default = load_float4(tables, row)
                for index in range(4):
                    voxel = voxel + (load_float4(tables, row + 1 + index) - default) * weights[index]
                voxel = interpolate_linear(voxel, load_float4(tables, row + _TABLE_COUNT - 1), region_values[0])
                # Everything between the brain and the skull is CSF.
                outside_fraction = min(max(region_values[3] - margin_mm + 0.5, 0), 1)
                voxel = interpolate_linear(voxel, make_float4(0, 0, 1, 0), outside_fraction)
                voxel = voxel * (255 * intracranial_fraction[x, y, z])
                for channel in range(4):
                    maps[x, y, z, channel] = np.uint8(voxel[channel] + 0.5)
                hypointense_fraction = (
                    weights[_WHITE_MATTER_CHANNEL] * region_values[1] * hypointensity_table[bin_index]
                )
                hypointensities[x, y, z] = np.uint8(voxel[1] * hypointense_fraction + 0.5)
