"""Compiled kernels that compare, and vote between, patches of a scan and of warped atlases.

Everything is computed once for each cell of 2 x 2 x 2 voxels. A cell's patch is the 3 x 3 x 3 cells around it. The
images are uint8 or uint16 arrays of one shape, and offsets are differences of flat indices. The caller pads the images
so that no patch of a listed cell, or of its neighbours, leaves them at any offset.
"""

import numpy as np

from megamorph._utils.jit import jit

PATCH_SIZE = 6
# The weight of a cell's vote along one axis, for the first and the second voxel of the next, the same and the previous.
_VOTE_WEIGHTS = np.array([[0.3, 0.1], [0.6, 0.6], [0.1, 0.3]], np.float32)


@jit
def find_best_offsets(
    scan: np.ndarray, atlas: np.ndarray, runs: np.ndarray, offsets: np.ndarray, penalties: np.ndarray
) -> np.ndarray:
    """Return, for each cell, the index of the offset whose squared patch difference times its penalty is smallest.

    `runs` lists the cells as in `RunLengthMask`. Other cells count as equal, and get index 0.
    """
    nx, ny, nz = scan.shape
    shape = (nx // 2, ny // 2, nz // 2)
    cell_sums, best_costs = np.zeros(shape, np.float32), np.full(shape, np.inf, np.float32)
    best_indices, row = np.zeros(shape, np.uint8), np.zeros(nz, np.float32)
    scan_values, atlas_values, sums = scan.ravel(), atlas.ravel(), cell_sums.ravel()
    costs, indices = best_costs.ravel(), best_indices.ravel()
    # Unsigned indices let the loops vectorize, because they need no check for negative values.
    x_stride, y_stride, one, two = np.uint64(ny * nz), np.uint64(nz), np.uint64(1), np.uint64(2)
    cell_x_stride, cell_y_stride = np.uint64(shape[1] * shape[2]), np.uint64(shape[2])
    for offset_index in range(len(offsets)):
        for run in range(len(runs)):
            x, y, z, count = runs[run, 0], runs[run, 1], runs[run, 2], np.uint64(runs[run, 3] - runs[run, 2])
            start = 2 * ((x * ny + y) * nz + z)
            s, a = np.uint64(start), np.uint64(start + offsets[offset_index])
            for k in range(two * count):
                total = np.float32(0)
                for step in (k, k + y_stride, k + x_stride, k + x_stride + y_stride):
                    difference = np.float32(scan_values[s + step]) - np.float32(atlas_values[a + step])
                    total += difference * difference
                row[k] = total
            cell = np.uint64((x * shape[1] + y) * shape[2] + z)
            for k in range(count):
                sums[cell + k] = row[two * k] + row[two * k + one]
        penalty, index = penalties[offset_index], np.uint8(offset_index)
        for run in range(len(runs)):
            x, y, z, count = runs[run, 0], runs[run, 1], runs[run, 2], np.uint64(runs[run, 3] - runs[run, 2])
            cell = np.uint64((x * shape[1] + y) * shape[2] + z)
            for k in range(count + two):
                center, total = cell + k - one, np.float32(0)
                for j in (center - cell_x_stride, center, center + cell_x_stride):
                    total += sums[j - cell_y_stride] + sums[j] + sums[j + cell_y_stride]
                row[k] = total
            for k in range(count):
                cost, previous_cost = (row[k] + row[k + one] + row[k + two]) * penalty, costs[cell + k]
                indices[cell + k] = index if cost < previous_cost else indices[cell + k]
                costs[cell + k] = min(cost, previous_cost)
    return best_indices


@jit
def fill_patch_errors(
    scan: np.ndarray, atlases: np.ndarray, origins: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> None:
    """Write the absolute differences between each cell's patch and each atlas's, of shape (cells, atlases, voxels).

    `origins` has the flat index of each cell's first voxel, and `offsets` has the shape (cells, atlases).
    """
    _, ny, nz = scan.shape
    scan_values, atlas_values, errors = scan.ravel(), atlases.ravel(), out.ravel()
    for atlas in range(len(atlases)):
        for cell in range(len(origins)):
            corner = origins[cell] - 2 * (ny * nz + nz + 1)
            position = np.uint64((cell * len(atlases) + atlas) * PATCH_SIZE**3)
            for x in range(PATCH_SIZE):
                for y in range(PATCH_SIZE):
                    start = corner + (x * ny + y) * nz
                    s, a = np.uint64(start), np.uint64(start + atlas * scan.size + offsets[cell, atlas])
                    for z in range(np.uint64(PATCH_SIZE)):
                        errors[position + z] = abs(np.float32(scan_values[s + z]) - np.float32(atlas_values[a + z]))
                    position += np.uint64(PATCH_SIZE)


@jit
def fill_winning_labels(
    atlas_labels: np.ndarray,
    label_count: int,
    cell_rows: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the label with the most weight to each voxel of the cells whose row in `offsets` and `weights` is not -1.

    A voxel receives votes from its own cell and the 26 around it, each with that cell's offsets and weights.
    """
    atlas_count, _, ny, nz = atlas_labels.shape
    labels = atlas_labels.ravel()
    votes = np.zeros((8, label_count), np.float32)
    for x, y, z in np.ndindex(cell_rows.shape):
        if cell_rows[x, y, z] < 0:
            continue
        votes[:] = 0
        origin = 2 * ((x * ny + y) * nz + z)
        for i, j, k in np.ndindex(3, 3, 3):
            row = cell_rows[x + i - 1, y + j - 1, z + k - 1]
            if row < 0:
                continue
            for atlas in range(atlas_count):
                start, weight = origin + atlas * out.size + offsets[row, atlas], weights[row, atlas]
                for dx in range(2):
                    for dy in range(2):
                        index = np.uint64(start + (dx * ny + dy) * nz)
                        vote = weight * _VOTE_WEIGHTS[i, dx] * _VOTE_WEIGHTS[j, dy]
                        votes[4 * dx + 2 * dy, labels[index]] += vote * _VOTE_WEIGHTS[k, 0]
                        votes[4 * dx + 2 * dy + 1, labels[index + np.uint64(1)]] += vote * _VOTE_WEIGHTS[k, 1]
        for voxel in range(8):
            out[2 * x + voxel // 4, 2 * y + voxel // 2 % 2, 2 * z + voxel % 2] = votes[voxel].argmax()
