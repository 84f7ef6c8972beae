"""Measures of acquisition and processing artefacts in a segmented scan, each with the location of its evidence.

Intensities are relative to white matter. `quality_control` has the thresholds, and turns the measures into messages.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage, spatial

from megamorph.anatomy.acquisition import measure_ghosting, measure_sharpness_ratio, measure_slice_thickness
from megamorph.anatomy.atlas import compute_brain_distance, load_atlas_map, make_atlas_grid
from megamorph.anatomy.lobes import describe_location
from megamorph.exceptions import ScanError
from megamorph.geometry import Volume
from megamorph.geometry.grid import transform_points
from megamorph.geometry.interpolation import resample_scalar_volume

_SPACING_MM = 3
# No brain tissue is this bright in an unenhanced T1 scan; fat, marrow and enhanced blood are.
_MIN_BRIGHT_INTENSITY = 1.3
_MIN_VESSEL_DEPTH_MM = 5  # shallower bright voxels may be marrow
_MAX_SKULL_DEVIATION_MM = 10  # of a real skull's inner surface from that of the affinely aligned atlas
_FORAMEN_MAGNUM_Z_MM = -55
_STRIPPING_TOLERANCE_MM = 6  # the boundary of a stripped brain may lie this far inside the atlas's
_MAX_DROPOUT_SIGNAL = 0.6
_MAX_UNCORRECTED_INTENSITY = 0.85
_MAX_SCALP_RATIO = 0.7
_MAX_SCALP_RATIO_AT_CAVITY = 0.6  # only deep dropout makes tissue as dark as CSF
_MIN_SCALP_WEIGHT = 0.5  # a region with less is too deep for the scalp to be evidence
_SCALP_RANGE_MM = (5, 18)  # from the brain
_WINDOW_SIZE = 7  # lattice points, which average over gyri and sulci


@dataclass(frozen=True)
class Artifacts:
    metrics: dict[str, float]
    locations: dict[str, str]  # by the name of the metric


@dataclass(frozen=True, eq=False)
class _Lattice:
    """Points in MNI space, with the atlas's values there."""

    points: np.ndarray
    brain_distance: np.ndarray


@dataclass(frozen=True, eq=False)
class _Samples:
    """A scan's nearest voxel to each point of the lattice. Interpolation would hide thin vessels and exact zeros."""

    is_in_view: np.ndarray
    intensity: np.ndarray
    signal: np.ndarray  # the bias field, relative to its median in the brain
    corrected: np.ndarray
    is_tissue: np.ndarray
    is_intracranial: np.ndarray
    wm_intensity: float


def measure_artifacts(
    image: Volume,
    maps: Volume,
    hypointensities: Volume,
    log_bias: Volume,
    affine: np.ndarray,
    *,
    brain_affine: np.ndarray,
    is_skull_stripped: bool,
) -> Artifacts:
    """Measure the artefacts of a preprocessed `image`, given its tissue `maps` and the logarithm of its bias field.

    `affine` maps the atlas to the scan. It must come from the skull, because a fit to a cut brain shrinks with it.
    `brain_affine` is the fit to the brain, which locates the white matter under any degree of atrophy.
    """
    lattice, samples = _make_lattice(), _sample_scan(image, maps, log_bias, affine)
    is_brain, is_bright = lattice.brain_distance < 0, samples.corrected > _MIN_BRIGHT_INTENSITY
    is_interior = lattice.brain_distance < -_MIN_VESSEL_DEPTH_MM
    is_beyond_skull = (lattice.brain_distance > _MAX_SKULL_DEVIATION_MM) & (
        lattice.points[..., 2] > _FORAMEN_MAGNUM_Z_MM
    )
    is_rim = ~is_interior & ~ndimage.binary_erosion(samples.is_intracranial, iterations=2)
    is_asymmetric = _find_dark_asymmetry(samples)
    is_uncorrected = _find_uncorrected_dropout(
        samples,
        wm_prior=_sample_nearest(load_atlas_map("wm").apply_affine(brain_affine), affine)[0],
        is_hypointense=_sample_nearest(hypointensities, affine)[0] > 0,
    )
    masks = {
        "defaced_ml": _find_removed_brain(samples, is_skull_stripped=is_skull_stripped),
        "enhancement_ml": samples.is_intracranial & is_interior & is_bright,
        "mask_leak_ml": samples.is_intracranial & (is_beyond_skull | (is_rim & is_bright)),
        "asymmetry_ml": is_asymmetric,
        "dropout_ml": is_uncorrected | _select_regions_with_dark_scalp(samples, is_asymmetric),
    }
    sample_ml = abs(float(np.linalg.det(affine))) * _SPACING_MM**3 / 1000
    metrics = {name: int(mask.sum()) * sample_ml for name, mask in masks.items()}

    masks["coverage"] = is_brain & (~samples.is_in_view | masks["defaced_ml"])
    metrics["coverage"] = 1 - int(masks["coverage"].sum()) / int(is_brain.sum())
    lowest_signal = float(np.percentile(samples.signal[samples.is_tissue], 1))
    masks["signal_loss"] = samples.is_tissue & (samples.signal <= lowest_signal)
    metrics["signal_loss"] = 1 - lowest_signal
    locations = {name: describe_location(lattice.points[mask]) for name, mask in masks.items()}

    metrics["ghosting"], locations["ghosting"] = measure_ghosting(image, affine, samples.wm_intensity)
    metrics["sharpness_ratio"], locations["sharpness_ratio"] = measure_sharpness_ratio(
        image, transform_points(affine, lattice.points[is_interior & samples.is_in_view]), affine
    )
    metrics["slice_mm"], locations["slice_mm"] = measure_slice_thickness(image.grid, affine)
    metrics["in_plane_mm"] = float(image.grid.voxel_mm.min())
    return Artifacts(metrics, locations)


@cache
def _make_lattice() -> _Lattice:
    grid = make_atlas_grid(_SPACING_MM).add_border(2)
    return _Lattice(grid.compute_coordinates(), resample_scalar_volume(compute_brain_distance(), grid).values)


def _sample_nearest(volume: Volume, affine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values at the lattice's points, and whether each point is in the volume's field of view."""
    voxels = np.rint(transform_points(volume.grid.inverse_affine @ affine, _make_lattice().points)).astype(np.int32)
    is_inside = np.ones(voxels.shape[:3], bool)
    indices = []
    for axis, size in enumerate(volume.grid.shape):
        indices.append(voxels[..., axis].clip(0, size - 1))
        is_inside &= indices[-1] == voxels[..., axis]
    return volume.values[tuple(indices)], is_inside


def _sample_scan(image: Volume, maps: Volume, log_bias: Volume, affine: np.ndarray) -> _Samples:
    intensity, is_in_view = _sample_nearest(image, affine)
    encoded, is_in_maps = _sample_nearest(maps, affine)
    gm, wm, csf = (encoded[..., channel] * is_in_maps / np.float32(255) for channel in range(3))
    is_tissue, is_wm = gm + wm > 0.5, (wm > 0.5) & (intensity > 0)
    if not is_wm.any():
        raise ScanError("no white matter was found in the image")
    lattice_grid = make_atlas_grid(_SPACING_MM).add_border(2)
    log_signal = resample_scalar_volume(log_bias, lattice_grid.apply_affine(affine)).values
    signal = np.exp((log_signal - np.median(log_signal[is_tissue])).clip(-3, 3))
    corrected = intensity / signal
    # This percentile is pure white matter even if many voxels are mixed or hypointense.
    wm_intensity = float(np.percentile(corrected[is_wm], 70))
    return _Samples(
        is_in_view, intensity, signal, corrected / wm_intensity, is_tissue, gm + wm + csf > 0.5, wm_intensity
    )


def _find_removed_brain(samples: _Samples, *, is_skull_stripped: bool) -> np.ndarray:
    """Return the part of the brain that is inside a solid block of zeros which reaches outside the skull."""
    lattice = _make_lattice()
    is_zero = (samples.intensity == 0) & samples.is_in_view
    is_candidate: np.ndarray = is_zero & (
        lattice.brain_distance < (-_STRIPPING_TOLERANCE_MM if is_skull_stripped else 0)
    )
    if not is_candidate.any():
        return is_candidate
    if is_skull_stripped:
        # Stripping also zeroes ventricles, sulci and cavities, but those are concave, unlike a cut.
        has_signal = (samples.intensity > 0) & samples.is_in_view
        surface = lattice.points[has_signal & ~ndimage.binary_erosion(has_signal)]
        planes = spatial.ConvexHull(surface, qhull_options="QJ").equations
        is_candidate[is_candidate] = (lattice.points[is_candidate] @ planes[:, :3].T + planes[:, 3]).max(axis=1) > 0
        return is_candidate
    labels, _ = ndimage.label(ndimage.binary_opening(is_zero, np.ones((2, 2, 2))))
    exterior_labels = np.unique(labels[(lattice.brain_distance > _MAX_SKULL_DEVIATION_MM) & (labels > 0)])
    is_removed: np.ndarray = is_candidate & np.isin(labels, exterior_labels)
    return is_removed


def _find_uncorrected_dropout(samples: _Samples, *, wm_prior: np.ndarray, is_hypointense: np.ndarray) -> np.ndarray:
    """Return the tissue that has little signal, and whose white matter is still dark after bias correction.

    `wm_prior` must be placed affinely, because a nonlinear warp moves it out of the dark region.
    """
    weights = (samples.is_tissue & (wm_prior > 0.6)).astype(np.float32)
    # Lesions are dark too, but end before the cortex, whereas dropout does not.
    intensities = np.where(is_hypointense, 1, samples.corrected)
    total, count = (ndimage.uniform_filter(values, _WINDOW_SIZE) for values in (weights * intensities, weights))
    wm_level = np.divide(total, count, out=np.ones_like(total), where=count > 0.05)
    is_dark = (wm_level < _MAX_UNCORRECTED_INTENSITY) & (samples.signal < _MAX_DROPOUT_SIGNAL)
    is_dropout: np.ndarray = samples.is_tissue & is_dark
    return is_dropout


def _find_dark_asymmetry(samples: _Samples) -> np.ndarray:
    """Return the part of the brain that is much darker than its mirror image, even after bias correction."""
    lattice = _make_lattice()
    is_usable = (lattice.brain_distance < -_SPACING_MM) & (lattice.points[..., 2] > _FORAMEN_MAGNUM_Z_MM)
    is_usable &= samples.is_in_view & (samples.intensity > 0)
    is_paired = is_usable & is_usable[::-1]
    level = ndimage.uniform_filter(samples.corrected * is_paired, _WINDOW_SIZE)
    is_dark: np.ndarray = is_paired & (level < _MAX_UNCORRECTED_INTENSITY * level[::-1])
    return is_dark


def _select_regions_with_dark_scalp(samples: _Samples, mask: np.ndarray) -> np.ndarray:
    """Return the connected regions of `mask` beside which the scalp is darker than on the other side of the head.

    Dropout does not stop at the skull, whereas a lesion does.
    """
    labels, _ = ndimage.label(mask)
    distance = _make_lattice().brain_distance
    is_scalp = (distance > _SCALP_RANGE_MM[0]) & (distance < _SCALP_RANGE_MM[1])
    is_scalp &= samples.is_in_view & (samples.intensity > 0)
    is_paired, is_selected = is_scalp & is_scalp[::-1], np.zeros_like(mask)
    for label in np.flatnonzero(np.bincount(labels[mask]) >= _WINDOW_SIZE**3 / 2):
        is_region = labels == label
        weights = np.square(ndimage.uniform_filter(is_region.astype(np.float32), 2 * _WINDOW_SIZE - 1)) * is_paired
        level, mirrored_level = ((weights * values).sum() for values in (samples.intensity, samples.intensity[::-1]))
        is_cavity = samples.is_tissue[is_region].mean() < 0.5
        max_ratio = _MAX_SCALP_RATIO_AT_CAVITY if is_cavity else _MAX_SCALP_RATIO
        if weights.sum() > _MIN_SCALP_WEIGHT and level < max_ratio * mirrored_level:
            is_selected |= is_region
    return is_selected
