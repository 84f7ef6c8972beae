"""Diffusion of label probabilities between neighbouring voxels of similar intensity."""

import numpy as np

from megamorph._utils.jit import jit
from megamorph.geometry import Volume
from megamorph.geometry.simd import dot_product, load_float4, make_float4, store_float4

_SWEEP_COUNT = 16


def propagate_labels(
    evidence: np.ndarray, conductances: np.ndarray, flat_indices: np.ndarray, image: Volume, edge_contrast: float
) -> np.ndarray:
    """Return the probabilities of four labels at the voxels `flat_indices`, none of which is on a face of `image`.

    Each voxel's result is the weighted mean of its own `evidence`, of shape (voxels, 4), and its six neighbours'
    results. A neighbour's weight is its conductance divided by its squared distance in mm, and is halved where the two
    intensities differ by `edge_contrast`.
    """
    _, ny, nz = image.grid.shape
    rows = np.zeros(image.values.size, np.uint32)
    rows[flat_indices] = np.arange(1, len(flat_indices) + 1)  # row 0 stands for all other voxels
    offsets, axis_weights = np.array([ny * nz, nz, 1, -ny * nz, -nz, -1]), np.tile(image.grid.voxel_mm**-2, 2)
    intensities = image.values.reshape(-1) / np.float32(edge_contrast)
    neighbors, weights = _connect_neighbors(flat_indices, rows, intensities, conductances, offsets, axis_weights)
    probabilities, updated = np.zeros((2, len(evidence) + 1, 4), np.float32)
    for _ in range(_SWEEP_COUNT):
        _run_sweep(evidence, neighbors, weights, probabilities, updated)
        probabilities, updated = updated, probabilities
    return np.asarray(probabilities[1:])


@jit
def _connect_neighbors(
    flat_indices: np.ndarray,
    rows: np.ndarray,
    intensities: np.ndarray,
    conductances: np.ndarray,
    offsets: np.ndarray,
    axis_weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    neighbors, weights = np.zeros((len(flat_indices), 6), np.uint32), np.zeros((len(flat_indices), 6), np.float32)
    for row, index in enumerate(flat_indices):
        for side in range(6):
            neighbor = rows[index + offsets[side]]
            if neighbor > 0:
                difference = intensities[index + offsets[side]] - intensities[index]
                neighbors[row, side] = neighbor
                weights[row, side] = conductances[neighbor - 1] * axis_weights[side] / (1 + difference * difference)
    return neighbors, weights


@jit
def _run_sweep(
    evidence: np.ndarray, neighbors: np.ndarray, weights: np.ndarray, probabilities: np.ndarray, out: np.ndarray
) -> None:
    """Run one Jacobi iteration, whose result does not depend on the order or direction of the axes."""
    ones = make_float4(1, 1, 1, 1)
    for row in range(len(evidence)):
        total = load_float4(evidence, row)
        for side in range(6):
            total = total + load_float4(probabilities, np.intp(neighbors[row, side])) * weights[row, side]
        # Dividing by slightly more than the sum keeps voxels that no evidence has reached at zero weight.
        store_float4(out, row + 1, total * (np.float32(1) / (dot_product(total, ones) + np.float32(1e-4))))
