"""The vote between atlases that have been warped to a scan.

Each atlas's patches are shifted to where they best match the scan's, which corrects the errors of the warps. The votes
are then weighted as in joint label fusion (Wang et al. 2013), which discounts atlases whose errors are alike.
"""

from functools import reduce

import numpy as np
from scipy import ndimage

from megamorph.anatomy.morphometry.label_fusion.patch_matching import (
    PATCH_SIZE,
    fill_patch_errors,
    fill_winning_labels,
    find_best_offsets,
)
from megamorph.geometry import Grid, Volume
from megamorph.geometry.lddmm.data_term import RunLengthMask

BORDER_CELL_COUNT = 4  # that are not voted on, so that no shifted patch leaves the image

_MAX_STEP = 3
_SEARCH_RADIUS_MM = 2.5
_OFFSET_PENALTY = 0.02  # the relative increase in a patch's cost for each mm^2 of squared offset
_RIDGE = 5  # relative to the best atlas's error
_CELLS_PER_BATCH = 128  # so that their patches stay in the processor's cache


def find_cells(mask: np.ndarray) -> np.ndarray:
    """Return the cells of 2 x 2 x 2 voxels that contain any voxel of `mask`, whose shape must be even."""
    return reduce(np.logical_or, (mask[x::2, y::2, z::2] for x, y, z in np.ndindex(2, 2, 2)))


def vote_on_labels(scan: Volume, images: np.ndarray, labels: np.ndarray, label_count: int) -> np.ndarray:
    """Return each voxel's label, given the atlases' uint8 `images` and uint16 `labels` stacked on the scan's grid."""
    winners: np.ndarray = labels[0].copy()
    is_disputed = reduce(np.logical_or, (other != winners for other in labels[1:]), np.zeros(winners.shape, bool))
    interior = (slice(BORDER_CELL_COUNT, -BORDER_CELL_COUNT),) * 3
    cell_mask = np.pad(find_cells(is_disputed)[interior], BORDER_CELL_COUNT)
    strides = np.array(scan.values.strides)
    steps, penalties = _list_steps(scan.grid)
    candidates = steps @ strides
    runs = RunLengthMask(Volume(ndimage.maximum_filter(cell_mask, 3), scan.grid.merge_blocks(np.full(3, 2)))).runs
    best_indices = [find_best_offsets(scan.values, image, runs, candidates, penalties)[cell_mask] for image in images]
    offsets = candidates.astype(np.int32)[np.stack(best_indices, axis=1)]
    weights = _compute_joint_weights(scan.values, images, 2 * np.argwhere(cell_mask) @ strides, offsets)
    cell_rows = np.full(cell_mask.shape, -1, np.int32)
    cell_rows[cell_mask] = np.arange(len(offsets))
    fill_winning_labels(labels, label_count, cell_rows, offsets, weights, winners)
    return winners


def _list_steps(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the shifts in voxels that are searched, from the shortest, and the factor of each one's cost."""
    steps = np.array(list(np.ndindex((2 * _MAX_STEP + 1,) * 3))) - _MAX_STEP
    squared_mm = np.square(steps * grid.voxel_mm).sum(axis=1)
    order = np.argsort(squared_mm, kind="stable")[: np.count_nonzero(squared_mm <= _SEARCH_RADIUS_MM**2)]
    return steps[order], (1 + _OFFSET_PENALTY * squared_mm[order]).astype(np.float32)


def _compute_joint_weights(
    scan: np.ndarray, images: np.ndarray, origins: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return the weights, summing to 1 in each cell, that minimize the expected error of the atlases' combination."""
    weights = np.empty(offsets.shape, np.float32)
    buffer = np.empty((_CELLS_PER_BATCH, len(images), PATCH_SIZE**3), np.float32)
    for start in range(0, len(origins), _CELLS_PER_BATCH):
        batch = slice(start, start + _CELLS_PER_BATCH)
        errors = buffer[: len(origins[batch])]
        fill_patch_errors(scan, images, origins[batch], offsets[batch], errors)
        # Adding the quantization error keeps the matrix regular where an atlas matches exactly.
        products = np.square(errors @ errors.mT / PATCH_SIZE**3 + 1)
        diagonals = np.einsum("nii->ni", products)
        diagonals += _RIDGE * diagonals.min(axis=1, keepdims=True)
        solutions = np.linalg.solve(products, np.ones(len(images), np.float32))
        weights[batch] = solutions / solutions.sum(axis=1, keepdims=True)
    return weights
