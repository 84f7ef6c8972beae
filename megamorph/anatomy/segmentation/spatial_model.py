"""The spatial model, which classifies a voxel where its intensity alone cannot.

Cortex, white-matter hypointensities, partial volume of white matter with CSF, and choroid plexus all have the intensity
of grey matter. The warped atlas labels the voxels of which it is certain, and the labels spread through connected
voxels of that intensity. So a sulcus that the atlas lacks is still cortex, and a lesion ends at its edge in the image.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from scipy import special

from megamorph.anatomy.segmentation.atlas_regions import (
    apply_ramp,
    compute_nucleus_priors,
    compute_special_regions,
    compute_tissue_evidence,
)
from megamorph.anatomy.segmentation.label_propagation import propagate_labels
from megamorph.anatomy.segmentation.mixture_model import BIN_CENTERS, TissueMixture, to_bins
from megamorph.geometry import Volume
from megamorph.geometry.interpolation import resample_volume, sample_points
from megamorph.geometry.smoothing import reduce_neighborhoods, smooth_volume

_MARGIN_MM = 2  # around the atlas's brain
_EVIDENCE_WEIGHT = 0.02  # per mm^2, so a label spreads about 7 mm where the atlas contradicts it
_EDGE_CONTRAST = 0.4  # relative to the contrast of white with grey matter
_NORMAL_LESION_LOAD = 0.04  # the fraction of a healthy brain's deep white matter that is dark, mostly by partial volume
_OPENING_FWHM_MM = 4
_MIN_NUCLEUS_STD = 0.04
_NUCLEUS_PRIOR_WEIGHT = 2.0
_MAX_LOG_LIKELIHOOD_RATIO = 4


class VoxelClass(IntEnum):
    """The channels of `classify_voxels`."""

    WM_CSF_MIXTURE = 0
    WHITE_MATTER = 1  # of any intensity
    NON_BRAIN = 2  # CSF, and the choroid plexus, dura and vessels in it
    BRIGHT_NUCLEUS = 3


@dataclass(frozen=True, eq=False)
class _PackedScan:
    """A bias-corrected scan, and arrays with one row for each of its voxels in or next to the brain."""

    corrected: Volume
    mixture: TissueMixture
    flat_indices: np.ndarray
    intensities: np.ndarray
    atlas_points: np.ndarray

    def unpack_values(self, packed: np.ndarray) -> Volume:
        values = np.zeros((self.corrected.values.size, *packed.shape[1:]), packed.dtype)
        values[self.flat_indices] = packed
        return Volume(values.reshape(*self.corrected.grid.shape, *packed.shape[1:]), self.corrected.grid)

    def reduce_neighborhoods(self, values: np.ndarray, function: np.ufunc) -> np.ndarray:
        """Return the packed minimum or maximum of `values` over 3 x 3 x 3 voxels."""
        return reduce_neighborhoods(values, function).reshape(-1).take(self.flat_indices)


def classify_voxels(corrected: Volume, mixture: TissueMixture, atlas_coordinates: Volume) -> Volume:
    """Return the weight of each `VoxelClass`. The remainder is tissue whose fractions follow from its intensity.

    `corrected` is the bias-corrected scan with voxels of about 2 mm, and `atlas_coordinates` maps it to the atlas.
    """
    scan = _pack_scan(corrected, mixture, atlas_coordinates)
    csf_mean, gm_mean, wm_mean = mixture.means.tolist()
    csf, gm, wm, _ = _compute_label_probabilities(scan).T + np.float32(1e-6)
    non_gm = apply_ramp((csf + wm) / (csf + gm + wm), 0.4, 0.7)
    csf_share = apply_ramp(csf / (csf + wm), 0.3, 0.7)
    # A voxel is a mixture of white matter and CSF only if both are among its neighbours.
    darkest = scan.reduce_neighborhoods(corrected.values, np.minimum)
    brightest = scan.reduce_neighborhoods(corrected.values, np.maximum)
    near_csf = apply_ramp((darkest - csf_mean) / (gm_mean - csf_mean), 0.45, 0.2)
    near_wm = apply_ramp((brightest - gm_mean) / (wm_mean - gm_mean), 0.3, 0.7)
    mixed = np.maximum(near_csf, csf_share) * near_wm
    non_brain = csf_share * near_csf * (1 - near_wm)
    nuclei = _compute_nucleus_posterior(scan)
    non_gm *= 1 - nuclei
    # Dura, vessels and bright CSF are not next to any thick tissue. A white-matter lesion may be darker than cortex.
    is_isolated = apply_ramp(_compute_tissue_support(scan) + 0.25 * non_gm * (1 - csf_share), 0.75, 0.5)
    weights = np.stack([non_gm * mixed, non_gm * (1 - mixed - non_brain), non_gm * non_brain, nuclei], -1)
    weights *= 1 - is_isolated[:, None]
    weights[:, VoxelClass.NON_BRAIN] += is_isolated
    return scan.unpack_values(weights.astype(np.float32, copy=False))


def _pack_scan(corrected: Volume, mixture: TissueMixture, atlas_coordinates: Volume) -> _PackedScan:
    regions = Volume(sample_points(compute_special_regions(), atlas_coordinates.values), atlas_coordinates.grid)
    is_selected = resample_volume(regions, corrected.grid).values[1:-1, 1:-1, 1:-1, 3] < _MARGIN_MM
    flat_indices = np.flatnonzero(np.pad(is_selected, 1))
    atlas_points = resample_volume(atlas_coordinates, corrected.grid).values.reshape(-1, 4).take(flat_indices, axis=0)
    return _PackedScan(corrected, mixture, flat_indices, corrected.values.reshape(-1).take(flat_indices), atlas_points)


def _compute_label_probabilities(scan: _PackedScan) -> np.ndarray:
    """Return the probabilities that a voxel of grey-matter intensity belongs to the CSF, grey or white matter."""
    csf_mean, gm_mean, wm_mean = scan.mixture.means.tolist()
    evidence = sample_points(compute_tissue_evidence(), scan.atlas_points)
    # The more of the deep white matter is dark, the more likely an ambiguous voxel is to be a lesion too.
    deep_intensities = scan.intensities[evidence[:, 2] > 0.99]
    is_dark = (deep_intensities > (csf_mean + gm_mean) / 2) & (deep_intensities < (gm_mean + wm_mean) / 2)
    lesion_load = is_dark.sum() / max(len(is_dark), 1)
    evidence *= _EVIDENCE_WEIGHT * np.array([1, 1, np.sqrt(0.5 + lesion_load / _NORMAL_LESION_LOAD), 0], np.float32)
    knots = [*(csf_mean + np.array([0.2, 0.7]) * (gm_mean - csf_mean)), gm_mean, wm_mean]
    conductances = np.square(np.interp(BIN_CENTERS, knots, [0, 1, 1, 0]), dtype=np.float32)[to_bins(scan.intensities)]
    edge_contrast = _EDGE_CONTRAST * (wm_mean - gm_mean)
    return propagate_labels(evidence, conductances, scan.flat_indices, scan.corrected, edge_contrast)


def _compute_tissue_support(scan: _PackedScan) -> np.ndarray:
    """Return the highest smoothed intensity next to each voxel, scaled from 0 for CSF to 1 for grey matter."""
    csf_mean, gm_mean, wm_mean = scan.mixture.means.tolist()
    smoothed = smooth_volume(scan.unpack_values(np.minimum(scan.intensities, wm_mean)), _OPENING_FWHM_MM)
    opened = scan.reduce_neighborhoods(smoothed.values, np.maximum)
    return np.asarray((opened - csf_mean) / (gm_mean - csf_mean))


def _compute_nucleus_posterior(scan: _PackedScan) -> np.ndarray:
    """Return the probability that a voxel is in a bright nucleus and not in the white matter around it.

    Each nucleus has its own intensity, which is measured in the scan. Where it differs from that of white matter, the
    image decides on the boundary, and otherwise the atlas does.
    """
    priors = sample_points(compute_nucleus_priors(), scan.atlas_points)
    totals = priors @ np.ones(4, np.float32)
    posterior, rows = np.zeros_like(totals), np.flatnonzero(totals > 0.02)
    priors, totals, intensities = priors[rows], totals[rows], scan.intensities[rows]
    _, gm_mean, wm_mean = scan.mixture.means
    is_surrounding_wm = (totals < 0.2) & (intensities > (gm_mean + wm_mean) / 2)
    surrounding_mean = np.median(np.r_[intensities[is_surrounding_wm], wm_mean])
    nucleus_means = priors @ [np.median(np.r_[intensities[prior > 0.6], gm_mean]) for prior in priors.T] / totals
    contrasts = (surrounding_mean - nucleus_means).clip(0)
    variance = max(scan.mixture.stds[2], _MIN_NUCLEUS_STD) ** 2
    # A voxel that is darker than the nucleus is not more likely to be in it: it is other grey matter, or CSF.
    log_ratios = contrasts * (surrounding_mean - contrasts / 2 - np.maximum(intensities, nucleus_means)) / variance
    log_ratios = log_ratios.clip(-_MAX_LOG_LIKELIHOOD_RATIO, _MAX_LOG_LIKELIHOOD_RATIO)
    posterior[rows] = special.expit(_NUCLEUS_PRIOR_WEIGHT * special.logit(totals.clip(0.01, 0.99)) + log_ratios)
    return np.asarray(posterior)
