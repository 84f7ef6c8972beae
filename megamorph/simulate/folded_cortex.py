"""A phantom of folded cortex whose thickness is known exactly."""

import numpy as np
from scipy.spatial.transform import Rotation

from megamorph.anatomy.morphometry.labels import CORTICAL_REGIONS, Structure
from megamorph.anatomy.morphometry.thickness import measure_cortex
from megamorph.anatomy.segmentation.denoising import denoise_image
from megamorph.anatomy.segmentation.mixture_model import TissueMixture, to_bins
from megamorph.anatomy.segmentation.partial_volume import smooth_white_boundary
from megamorph.geometry import Grid, Volume
from megamorph.geometry.smoothing import smooth_volume
from megamorph.simulate.head import Scanner

_EXTENT_MM, _MARGIN_MM = 48, 7
_WALL_HEIGHT_MM = 9
_SUBVOXEL_MM = 0.34
_ROTATION = Rotation.from_euler("xy", [24, 17], degrees=True).as_matrix().astype(np.float32)


def simulate_folded_cortex(
    thickness_mm: float, *, voxel_mm: float = 1, gap_mm: float = 0, blade_mm: float = 3, blur_fwhm_mm: float = 0
) -> Volume:
    """Return the fractions of grey matter, white matter and CSF in concentric gyri, which are oblique to the grid.

    Each gyrus has a core of white matter `blade_mm` wide. Its banks are `gap_mm` from those of the next, so by default
    they touch. `blur_fwhm_mm` is a Gaussian point spread function, in addition to the mean over each voxel.
    """
    grid = Grid.from_center(round(_EXTENT_MM / voxel_mm), voxel_mm)
    factor = int(np.ceil(voxel_mm / _SUBVOXEL_MM))
    fine_grid = grid.with_shape(np.multiply(grid.shape, factor))
    x, y, height = np.moveaxis(fine_grid.compute_coordinates() @ _ROTATION, -1, 0)
    crown_radius, fundus_radius = blade_mm / 2, thickness_mm + gap_mm / 2
    half_period = crown_radius + fundus_radius
    # The cross-section of the white surface consists of semicircles joined by straight walls.
    from_fundus = np.abs(np.hypot(x, y) % (2 * half_period) - half_period)
    crown_distance = np.hypot(half_period - from_fundus, (height - _WALL_HEIGHT_MM / 2).clip(0)) - crown_radius
    fundus_distance = fundus_radius - np.hypot(from_fundus, (-height - _WALL_HEIGHT_MM / 2).clip(0))
    distance = np.where(height > 0, crown_distance, fundus_distance)

    def compute_fraction_within(distance_mm: float) -> np.ndarray:
        is_within = Volume((distance <= distance_mm).astype(np.float32), fine_grid)
        values = (smooth_volume(is_within, blur_fwhm_mm) if blur_fwhm_mm else is_within).values
        return np.asarray(values.reshape((grid.shape[0], factor) * 3).mean(axis=(1, 3, 5)))

    wm, tissue = compute_fraction_within(0), compute_fraction_within(thickness_mm)
    return Volume(np.stack([tissue - wm, wm, 1 - tissue], axis=-1).clip(0, 1), grid)


def estimate_fractions(fractions: Volume, scanner: Scanner, seed: int = 0) -> Volume:
    """Image the true `fractions` with noise, and estimate them as the segmentation does from known tissue means."""
    means = np.array([scanner.csf, scanner.grey, 1])
    noise = np.random.default_rng(seed).normal(0, scanner.noise, fractions.grid.shape)
    image = Volume((fractions.values @ means[[1, 2, 0]] + noise).astype(np.float32), fractions.grid)
    mixture = TissueMixture(means, np.full(3, scanner.noise), np.full(5, 0.2))
    bins = to_bins(smooth_white_boundary(denoise_image(image, scanner.noise), mixture))
    return Volume(mixture.compute_tissue_fractions()[:, [1, 2, 0]][bins], fractions.grid)


def measure_phantom_thickness(fractions: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Return the thickness and weight of each sample of a phantom, except near the faces of its grid."""
    maps = np.zeros((*fractions.grid.shape, 4), np.uint8)
    maps[..., :3] = np.rint(fractions.values * 255)
    labels = np.array([CORTICAL_REGIONS[0], Structure.CEREBRAL_WHITE_MATTER, 0], np.uint16)[maps.argmax(axis=-1)]
    samples = measure_cortex(Volume(maps, fractions.grid), labels)
    is_central = (np.abs(samples.points) < _EXTENT_MM / 2 - _MARGIN_MM).all(axis=1)
    return samples.thickness[is_central], samples.weights[is_central]
