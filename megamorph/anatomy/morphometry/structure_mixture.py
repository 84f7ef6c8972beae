"""A mixture model of the intensities of neighbouring structures, fitted to one scan by expectation-maximization.

Each class has a smoothly varying mean and its own variance, and a Markov random field favours the class of a voxel's
neighbours. So the image decides on a boundary where it shows one, and the priors decide elsewhere.
"""

from dataclasses import dataclass

import numpy as np

from megamorph.geometry import Grid, Volume
from megamorph.geometry.grid import transform_points
from megamorph.geometry.smoothing import smooth_volume

_ITERATION_COUNT = 3
_MIN_PRIOR = 1e-3
_MIN_STD = 0.02  # on the scale of a segmentation's intensity channel
_MAX_SQUARED_Z_SCORE = 60  # keeps a vessel, which fits no class, from having no posterior
_NEIGHBOR_WEIGHT = 3  # the logarithm of the factor in favour of a class that all six neighbours have
_CELL_MM, _MEAN_FWHM_MM = 10, 40


@dataclass(frozen=True, eq=False)
class _ClassSupport:
    """The rows of the voxels in which one class is possible, and their data."""

    rows: np.ndarray
    priors: np.ndarray
    intensities: np.ndarray
    cell_indices: np.ndarray
    neighbor_rows: np.ndarray

    def compute_likelihoods(self, weights: np.ndarray, cells: Grid) -> np.ndarray:
        """Fit the class to its voxels with these `weights`, and return how typical of it each one is, from 0 to 1.

        The Gaussian is not normalized, because a uniform class would then take the voxels of a more varied neighbour.
        """
        squared_errors = np.square(self.intensities - self._compute_local_means(weights, cells))
        variance = _MIN_STD**2 + float(weights @ squared_errors) / (float(weights.sum()) + 1)
        return np.asarray(np.exp(-0.5 * np.minimum(squared_errors / variance, _MAX_SQUARED_Z_SCORE)))

    def _compute_local_means(self, weights: np.ndarray, cells: Grid) -> np.ndarray:
        terms = weights * self.intensities, weights
        sums = np.stack([np.bincount(self.cell_indices, term, np.prod(cells.shape)) for term in terms], axis=1)
        smoothed = smooth_volume(Volume(sums.reshape(*cells.shape, 2), cells), _MEAN_FWHM_MM).values.reshape(-1, 2)
        totals = smoothed + 1e-4 * sums.sum(axis=0) + 1e-12  # Far from any data, the mean is the overall one.
        return np.asarray((totals[:, 0] / totals[:, 1]).astype(np.float32).take(self.cell_indices))


def compute_class_fractions(
    priors: np.ndarray, intensities: np.ndarray, totals: np.ndarray, mask: np.ndarray, points: np.ndarray, box: Grid
) -> np.ndarray:
    """Divide `totals` among the classes by their posteriors. The result and `priors` have shape (classes, voxels).

    The voxels are those of `mask`. `points` are their coordinates in MNI space, which `box` encloses.
    """
    cells = box.with_spacing(_CELL_MM)
    cell_voxels = np.rint(transform_points(cells.inverse_affine, points[:, :3])).astype(int)
    cell_indices = np.ravel_multi_index(tuple(cell_voxels.T), cells.shape, mode="clip")
    neighbor_rows, supports = _find_neighbor_rows(mask), []
    for prior in priors:
        rows = np.flatnonzero(prior > _MIN_PRIOR)
        supports.append(
            _ClassSupport(rows, prior[rows], intensities[rows], cell_indices[rows], neighbor_rows.take(rows, axis=1))
        )
    fractions = np.zeros(priors.shape, np.float32)
    for iteration in range(_ITERATION_COUNT):
        for support, class_fractions in zip(supports, fractions, strict=True):
            if iteration == 0:  # The first fit is to the core of the class.
                joint = support.compute_likelihoods(np.square(np.square(support.priors)) * totals[support.rows], cells)
            else:
                joint = support.compute_likelihoods(class_fractions[support.rows], cells)
                joint *= np.exp(_NEIGHBOR_WEIGHT * class_fractions.take(support.neighbor_rows).mean(axis=0))
            class_fractions[support.rows] = joint * support.priors
        fractions *= totals / fractions.sum(axis=0)
    return fractions


def _find_neighbor_rows(mask: np.ndarray) -> np.ndarray:
    """Return the rows of the six neighbours of each voxel of `mask`, or its own row for a neighbour outside it."""
    padded = np.pad(mask, 1).copy(order="C")
    flat_indices, steps = np.flatnonzero(padded), np.array(padded.strides)
    own_rows, rows = np.arange(len(flat_indices)), np.full(padded.size, -1, np.int32)
    rows[flat_indices] = own_rows
    neighbor_rows = rows.take(np.add.outer(np.r_[steps, -steps], flat_indices))
    return np.where(neighbor_rows < 0, own_rows, neighbor_rows)
