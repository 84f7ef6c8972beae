"""The image in which the cortex is measured: 0 in CSF, 1 in grey matter, and 2 inside the white surface."""

import itertools
from functools import cache

import numpy as np

from megamorph._utils.jit import jit
from megamorph.anatomy.morphometry.labels import RIGHT_LABELS, STRUCTURE_NAMES, Structure
from megamorph.geometry import Volume
from megamorph.geometry.smoothing import multiply_along_axes

CSF_LEVEL, GM_LEVEL, WM_LEVEL = 0, 1, 2
# The structures that the white surface encloses, and those that are outside the cerebrum.
INTERIOR_STRUCTURES = (
    Structure.LATERAL_VENTRICLE,
    Structure.INFERIOR_LATERAL_VENTRICLE,
    Structure.THIRD_VENTRICLE,
    Structure.THALAMUS,
    Structure.CAUDATE,
    Structure.PUTAMEN,
    Structure.PALLIDUM,
    Structure.HIPPOCAMPUS,
    Structure.AMYGDALA,
    Structure.ACCUMBENS,
    Structure.VENTRAL_DIENCEPHALON,
    Structure.BASAL_FOREBRAIN,
)
_EXTERIOR_STRUCTURES = (
    Structure.CEREBELLAR_WHITE_MATTER,
    Structure.CEREBELLAR_CORTEX,
    Structure.BRAINSTEM,
    Structure.FOURTH_VENTRICLE,
    Structure.OPTIC_CHIASM,
)
# The variance of the blur in a white-matter map. In a fine scan it is mostly the segmentation's own smoothing, and in
# a coarse scan, which is not smoothed, the voxel's extent.
_BLUR_VARIANCE_MM2 = 1.0
# One of each opposite pair of the neighbours that share a face or an edge with a voxel.
_DIRECTIONS = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if step > (0, 0, 0) and 0 in step])
_MIN_SPACING_MM, _MIN_UPSAMPLING_FACTOR = 1.0, 1.25


@cache
def get_fixed_levels() -> np.ndarray:
    """Return the level that replaces the tissues of each label, or -1 for a label whose tissues are kept."""
    fixed_levels = np.full(max(STRUCTURE_NAMES) + 1, -1, np.int8)
    for level, structures in ((WM_LEVEL, INTERIOR_STRUCTURES), (CSF_LEVEL, _EXTERIOR_STRUCTURES)):
        fixed_levels[[*structures, *(RIGHT_LABELS.get(left, left) for left in structures)]] = level
    return fixed_levels


def compute_tissue_levels(maps: Volume, labels: np.ndarray) -> Volume:
    """Convert a segmentation's uint8 `maps` to levels, and upsample a coarse scan to 1 mm or half its voxel size."""
    grid = maps.grid
    tissue, wm = np.zeros((2, *grid.shape), np.float32)
    squared_lengths = np.square(_DIRECTIONS @ grid.affine[:3, :3].T).sum(axis=1)
    gains = (_BLUR_VARIANCE_MM2 / 2 / squared_lengths).astype(np.float32)
    _fill_fractions(maps.values, labels, get_fixed_levels(), gains, tissue, wm)
    spacing_mm = max(_MIN_SPACING_MM, float(grid.voxel_mm.min()) / 2)
    fine_grid = grid.with_spacing(
        np.where(grid.voxel_mm > _MIN_UPSAMPLING_FACTOR * spacing_mm, spacing_mm, grid.voxel_mm)
    )
    if fine_grid.shape != grid.shape:
        matrices = list(map(_make_cosine_matrix, grid.shape, grid.compute_axis_coordinates(fine_grid), strict=True))
        # Separately, so that the overshoot at one boundary is not mistaken for the tissue beyond the other.
        tissue, wm = multiply_along_axes(tissue, matrices).clip(0, 1), multiply_along_axes(wm, matrices).clip(0)
    return Volume(np.add(tissue, wm, out=wm), fine_grid)


def _make_cosine_matrix(size: int, coordinates: np.ndarray) -> np.ndarray:
    """Return the matrix that interpolates `size` samples at `coordinates` in the cosine basis, which adds no blur."""
    frequencies = np.pi * np.arange(size) / size
    synthesis = np.cos(np.outer(coordinates + 0.5, frequencies)) * np.where(frequencies > 0, 2, 1) / size
    return np.asarray(synthesis @ np.cos(np.outer(frequencies, np.arange(size) + 0.5)), np.float32)


@jit
def _fill_fractions(
    maps: np.ndarray,
    labels: np.ndarray,
    fixed_levels: np.ndarray,
    gains: np.ndarray,
    tissue: np.ndarray,
    wm: np.ndarray,
) -> None:
    """Fill in the fractions of tissue and of white matter, with the peak of each thin sheet of white matter restored.

    Blur lowers a peak by half its variance times the second derivative across the sheet. Adding that back in the one
    direction in which it is greatest amplifies noise a third as much as a Laplacian would.
    """
    nx, ny, nz = labels.shape
    for x in range(nx):
        for y in range(ny):
            for z in range(nz):
                fixed_level = fixed_levels[labels[x, y, z]]
                if fixed_level >= 0:
                    tissue[x, y, z] = wm[x, y, z] = fixed_level / WM_LEVEL
                    continue
                center, loss = np.float32(maps[x, y, z, 1]), np.float32(0)
                if 0 < center < 255 and 0 < x < nx - 1 and 0 < y < ny - 1 and 0 < z < nz - 1:
                    for index in range(len(_DIRECTIONS)):
                        dx, dy, dz = _DIRECTIONS[index, 0], _DIRECTIONS[index, 1], _DIRECTIONS[index, 2]
                        sides = np.float32(maps[x + dx, y + dy, z + dz, 1]) + maps[x - dx, y - dy, z - dz, 1]
                        loss = max(loss, gains[index] * (center + center - sides))
                tissue[x, y, z] = (maps[x, y, z, 0] + center) * np.float32(1 / 255)
                wm[x, y, z] = min((center + loss) * np.float32(1 / 255), 1)
