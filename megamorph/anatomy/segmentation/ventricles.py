"""A preliminary warp that gives a scan's ventricles the size of the atlas's.

One geodesic cannot follow ventricles of several times the atlas's volume, but a composition of short ones can.
"""

from dataclasses import dataclass

import numpy as np

from megamorph.anatomy.atlas import load_tissue_priors
from megamorph.anatomy.multiresolution import ResolutionLevel
from megamorph.anatomy.segmentation.atlas_regions import apply_ramp, compute_tissue_evidence
from megamorph.anatomy.segmentation.priors import AtlasContrast, warp_atlas
from megamorph.geometry import Grid, Volume
from megamorph.geometry.displacement import inverse_displace_points
from megamorph.geometry.interpolation import resample_volume, sample_points
from megamorph.geometry.simd import pad_to_float4
from megamorph.geometry.smoothing import smooth_volume

# Only deep CSF is matched. Grey matter, white matter and their lesions are all clipped to the same intensity.
_CONTRAST = AtlasContrast(max_intensity=0.5, weight=36, margin_mm=-16)
_LEVEL = ResolutionLevel(image_mm=4, mesh_mm=10, regularization=(2, 2), time_step_count=2, iteration_count=3)
_MAX_STEP_COUNT = 6
# A step is faded out as the factor by which it enlarges the ventricles falls through this range, and is then the last.
_GROWTH_RANGE = (1.1, 1.4)
_TAPER_DEPTH_MM = 22  # the displacement falls to zero over this distance from the brain's surface
_SPATIAL_CHANNELS = np.array([1, 1, 1, 0], np.float32)


@dataclass(frozen=True, eq=False)
class VentricleWarp:
    """A warp from the atlas to the affinely aligned scan, and its inverse, at the points of one grid."""

    displacement: Volume
    atlas_points: np.ndarray

    def normalize_image(self, image: Volume) -> Volume:
        """Resample the affinely aligned `image` so that it has the atlas's ventricles."""
        if not self.displacement.values.any():
            return image
        points = resample_volume(self.displacement, image.grid).values + pad_to_float4(image.grid.compute_coordinates())
        padded = Volume(pad_to_float4(image.values[..., None]), image.grid)
        return Volume(sample_points(padded, points)[..., 0], image.grid)


def fit_ventricle_warp(standardized: Volume, field_of_view: Grid, grid: Grid, scan_voxel_mm: float) -> VentricleWarp:
    """Compose warps while they enlarge the ventricles. All grids are in the atlas's world space, with parallel axes."""
    image, points = smooth_volume(standardized, 2, grid), pad_to_float4(grid.compute_coordinates())
    warp = VentricleWarp(Volume(np.zeros_like(points), grid), points)
    for _ in range(_MAX_STEP_COUNT):
        _, step = warp_atlas(warp.normalize_image(image), field_of_view, _CONTRAST, [_LEVEL], None, scan_voxel_mm)
        ventricles = resample_volume(compute_tissue_evidence(), step.grid).values[..., 3]
        step_weight = float(apply_ramp(np.average(step.values[..., 3], weights=ventricles), *_GROWTH_RANGE))
        if step_weight > 0:
            taper = apply_ramp(resample_volume(load_tissue_priors(), step.grid).values[..., 3:], 0, -_TAPER_DEPTH_MM)
            step = Volume(step.values * taper * (step_weight * _SPATIAL_CHANNELS), step.grid)
            offsets = resample_volume(step, grid).values
            displacement = Volume(offsets + sample_points(warp.displacement, points + offsets), grid)
            warp = VentricleWarp(displacement, inverse_displace_points(step, warp.atlas_points) * _SPATIAL_CHANNELS)
        if step_weight < 1:
            break
    return warp
