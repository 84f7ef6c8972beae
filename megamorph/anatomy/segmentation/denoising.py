"""Noise estimation and edge-preserving denoising."""

import numpy as np

from megamorph._utils.jit import jit
from megamorph.geometry import Volume

_SPATIAL_SIGMA_MM = 1.2
_EDGE_THRESHOLD_STDS = 4  # a neighbour that differs by this many noise SDs has zero weight
_SECOND_DIFFERENCE = {-1: 1, 0: -2, 1: 1}
_FILTER_NORM = 6  # of the outer product of two second differences
_NORMAL_MEDIAN_ABSOLUTE_DEVIATION = 0.6745


def estimate_noise_std(image: Volume, voxel_indices: np.ndarray) -> float:
    """Estimate the noise SD at `voxel_indices` from second differences along the two finest axes.

    The mixed difference cancels smooth anatomy and straight edges, and the median is robust to other structure.
    """
    first_axis, second_axis = np.eye(3, dtype=int)[np.argsort(image.grid.voxel_mm.round(2), kind="stable")[:2]]
    centers = voxel_indices.clip(1, np.array(image.grid.shape) - 2)
    mixed_differences = sum(
        first_weight * second_weight * image.values[tuple((centers + i * first_axis + j * second_axis).T)]
        for i, first_weight in _SECOND_DIFFERENCE.items()
        for j, second_weight in _SECOND_DIFFERENCE.items()
    )
    return float(np.median(np.abs(mixed_differences))) / (_FILTER_NORM * _NORMAL_MEDIAN_ABSOLUTE_DEVIATION)


def denoise_image(image: Volume, noise_std: float) -> Volume:
    """Apply a bilateral filter over each voxel's 26 neighbours."""
    offsets_mm = np.moveaxis(np.indices((3, 3, 3)) - 1, 0, -1) * image.grid.voxel_mm
    spatial_weights = np.exp(-0.5 * (offsets_mm**2).sum(axis=-1) / _SPATIAL_SIGMA_MM**2).astype(np.float32)
    range_scale = np.float32((_EDGE_THRESHOLD_STDS * noise_std + 1e-4) ** -2)
    out = np.empty_like(image.values)
    _apply_bilateral_filter(np.pad(image.values, 1, mode="edge"), spatial_weights, range_scale, out)
    return Volume(out, image.grid)


@jit
def _apply_bilateral_filter(
    padded: np.ndarray, spatial_weights: np.ndarray, range_scale: np.float32, out: np.ndarray
) -> None:
    nz = out.shape[2]
    value_sums, weight_sums = np.empty(nz, np.float32), np.empty(nz, np.float32)
    for x in range(out.shape[0]):
        for y in range(out.shape[1]):
            center_row = padded[x + 1, y + 1, 1:]
            value_sums[:], weight_sums[:] = 0, 0
            for tap in range(27):
                i, j, k = tap // 9, tap // 3 % 3, tap % 3
                neighbor_row, spatial_weight = padded[x + i, y + j, k:], spatial_weights[i, j, k]
                for z in range(nz):
                    difference = neighbor_row[z] - center_row[z]
                    similarity = max(np.float32(1) - difference * difference * range_scale, np.float32(0))
                    weight = spatial_weight * similarity * similarity
                    value_sums[z] += weight * neighbor_row[z]
                    weight_sums[z] += weight
            for z in range(nz):
                out[x, y, z] = value_sums[z] / weight_sums[z]
