"""Adaptive regions (Fan et al. 2007): groups of voxels whose correlation with a target is robust and consistent."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from skimage.segmentation import watershed

from megamorph._utils.jit import jit
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.masker import Masker
from megamorph.stats.residualization import (
    compute_column_sums_of_squares,
    compute_orthonormal_basis,
    residualize_in_place,
)

_MAX_REGIONS = 128
_MIN_RELATIVE_SCORE = 0.5  # of a voxel, relative to the peak of its region


@dataclass(frozen=True)
class AdaptiveRegions:
    """Regions that are labeled from 1 in decreasing order of their peak score."""

    labels: np.ndarray  # of each column, with 0 outside all regions
    peak_columns: np.ndarray  # of each region

    @classmethod
    def from_correlations(cls, correlations: np.ndarray, masker: Masker) -> Self:
        """Segment the score map by watershed from its local maxima, and keep the high-scoring voxels of each basin.

        A voxel's score is the geometric mean of its correlation and its neighbors' mean, or 0 if their signs differ.
        """
        scores = np.sqrt(np.maximum(correlations * masker.compute_neighbor_mean(correlations), 0))
        peak_columns = masker.find_local_maxima(masker.compute_neighbor_mean(scores) + scores)[:_MAX_REGIONS]
        peak_columns = peak_columns[(scores[peak_columns] > 0) | (peak_columns == peak_columns[0])]
        basins = np.zeros(len(masker), int)
        basins[peak_columns] = np.arange(len(peak_columns)) + 1
        peak_scores = np.append(np.inf, scores[peak_columns])  # indexed by label
        is_candidate = scores >= _MIN_RELATIVE_SCORE * peak_scores.min()
        for sign in (-1, 1):
            sign_mask = is_candidate & (np.sign(correlations) == sign)
            score_images = masker.to_volumes(np.where(sign_mask, scores, 0))
            marker_images = masker.to_volumes(basins * sign_mask)
            for channel, score_image in score_images.items():
                mask = sign_mask & masker.get_channel_masks()[channel]
                basin_image = _run_watershed(score_image.values, marker_images[channel].values)
                basins[mask] = masker.extract_values(basin_image)[mask]
        return cls(np.where(scores >= _MIN_RELATIVE_SCORE * peak_scores[basins], basins, 0), peak_columns)

    def build_averaging_matrix(self) -> sparse.csr_array:
        """Return the matrix, with shape (n_columns, n_regions), that maps voxel values to regional means."""
        column_indices = np.flatnonzero(self.labels)
        region_indices = self.labels[column_indices] - 1
        weights = (1 / np.bincount(region_indices)[region_indices]).astype(np.float32)
        shape = (len(self.labels), self.labels.max())
        return sparse.csr_array((weights, (column_indices, region_indices)), shape=shape)


class _RowSubset(NamedTuple):
    row_indices: np.ndarray
    covariate_basis: np.ndarray
    normalized_target: np.ndarray


def find_adaptive_regions(
    matrix: ChunkedMatrix, masker: Masker, target: np.ndarray, covariates: np.ndarray, row_subsets: Sequence[np.ndarray]
) -> list[tuple[AdaptiveRegions, np.ndarray]]:
    """Return, for each subset of rows, the regions found from it alone and the regional means of all rows.

    Two passes over `matrix` serve all the subsets.
    """
    subsets = []
    for row_indices in row_subsets:
        basis = compute_orthonormal_basis(covariates[row_indices])
        normalized_target = _normalize_residuals(target[row_indices, None].astype(np.float32), basis)[:, 0].copy()
        subsets.append(_RowSubset(row_indices, basis, normalized_target))
    correlations = matrix.map_chunks(partial(_correlate_chunk, subsets), "score voxels")
    region_sets = [AdaptiveRegions.from_correlations(row, masker) for row in correlations]
    averaging_matrix = sparse.hstack([regions.build_averaging_matrix() for regions in region_sets], format="csr")
    means = matrix.multiply_by(averaging_matrix, "average regions")
    boundaries = np.cumsum([regions.labels.max() for regions in region_sets])
    return list(zip(region_sets, np.split(means, boundaries[:-1], axis=1), strict=True))


def _run_watershed(scores: np.ndarray, markers: np.ndarray) -> np.ndarray:
    if not markers.any():
        return markers
    return np.asarray(watershed(-scores, markers, mask=scores > 0))  # type: ignore[no-untyped-call]


def _normalize_residuals(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    residuals = residualize_in_place(values, basis)
    normalized: np.ndarray = residuals / np.sqrt(compute_column_sums_of_squares(residuals)).clip(1e-30)
    return normalized


def _correlate_chunk(subsets: Sequence[_RowSubset], values: np.ndarray, _: slice) -> np.ndarray:
    """Return the robust partial correlation of each column with the target, with one row for each subset."""
    correlations = np.empty((len(subsets), values.shape[1]), np.float32)
    for (row_indices, basis, target), out in zip(subsets, correlations, strict=True):
        _write_robust_correlations(_normalize_residuals(values[row_indices], basis), target, out)
    return correlations


@jit
def _write_robust_correlations(values: np.ndarray, target: np.ndarray, out: np.ndarray) -> None:
    """Write each column's leave-one-out correlation that is nearest to 0. Inputs are centered and have unit norm."""
    one, centering_factor = np.float32(1), np.float32(len(values) / (len(values) - 1))
    correlations = target @ values
    out[:] = np.abs(correlations)
    for row in range(len(values)):
        y, x = target[row], values[row]
        y_squares = max(one - centering_factor * y * y, np.float32(1e-6))
        for column in range(len(out)):
            x_squares = max(one - centering_factor * x[column] * x[column], np.float32(1e-6))
            loo = (correlations[column] - centering_factor * y * x[column]) / np.sqrt(y_squares * x_squares)
            out[column] = min(out[column], max(loo if correlations[column] > 0 else -loo, np.float32(0)))
    out *= np.sign(correlations)
