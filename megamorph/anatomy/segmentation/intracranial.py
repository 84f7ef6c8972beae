"""The inner surface of the skull, fitted to intensity profiles along the normals of the atlas's intracranial surface.

Each profile is compared with templates of tissue, CSF, bone and scalp in layers of various thicknesses. The templates
include every width of CSF, so the result does not depend on how near the brain is to the skull. Lengths are in
millimetres of the atlas, and intensities are relative to the white matter below each vertex.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage, special

from megamorph.anatomy.atlas import compute_brain_distance
from megamorph.anatomy.segmentation.affine_alignment import AffineAlignment
from megamorph.anatomy.segmentation.atlas_surface import SKULL_MARGIN_MM, AtlasSurface, make_atlas_surface
from megamorph.anatomy.segmentation.bias_field import BiasField
from megamorph.geometry import Grid, Volume
from megamorph.geometry.grid import transform_points
from megamorph.geometry.interpolation import resample_scalar_volume

_STEP_MM = 0.75
_WINDOW_RADIUS = 6  # of a template, in steps
_PROFILE_MM = _STEP_MM * np.arange(-17, 20, dtype=np.float32)
_CANDIDATES_MM = _PROFILE_MM[_WINDOW_RADIUS:-_WINDOW_RADIUS]  # the positions at which the bone may start
_CSF_WIDTHS_MM = (1.5, 2.2, 3, 4.5, np.inf)  # including the dura
# The thickness of the dark bone, and the intensity of the marrow, muscle or fat beyond it.
_OUTER_LAYERS = ((1.5, 1.1), (2.25, 0.6), (2.25, 1.1), (3, 0.4), (3.25, 1), (4.25, 0.7), (np.inf, 0))
_RESIDUAL_STD = 0.1  # of the log intensities about the right template
_OUTLIER_LIKELIHOOD = 0.02  # a vertex with less likelihood than this shows no bone, as at a foramen
_PRIOR_STD_MM = 3.5
_MIN_VAULT_Z_MM = -5  # further down, thick muscle covers the skull
# The FWHM of the smoothing along the surface, and the SD of the search around the current surface.
_COARSE_STAGES_MM = ((60, 4), (40, 3), (25, 2.5), (25, 2), (15, 2))
_FINE_STAGES_MM = ((15, 1.5), (10, 1.5), (10, 1.2), (7, 1.2), (6, 1.2))
_FINE_PRIOR_STD_MM = 3


@dataclass(frozen=True, eq=False)
class _Profiles:
    """The intensities at `_PROFILE_MM` around each vertex's expected position, and those of CSF and bone."""

    values: np.ndarray
    pooled_values: np.ndarray  # averaged over neighbouring vertices, which removes sulci
    csf: float
    bone: float


@dataclass(frozen=True, eq=False)
class _Scalp:
    offsets: np.ndarray  # from each vertex to the outer surface of the skull
    weights: np.ndarray  # 0 at the skull base, and where the scalp is not in the image


def estimate_intracranial_distance(
    scan: Volume, head: Volume, alignment: AffineAlignment, bias_field: BiasField
) -> Volume | None:
    """Return the signed distance in millimetres to the inner surface of the skull, or None for a stripped scan.

    `scan` is the whole preprocessed scan, and `head` its denoised part around the brain. The distance is negative
    inside, on a grid parallel to that of `head`.
    """
    if alignment.is_skull_stripped:
        return None
    surface = make_atlas_surface()
    to_atlas = np.linalg.inv(alignment.skull_affine)
    # White matter is measured about 20 mm from the skull, so a bias field would change every layer relative to it.
    image = bias_field.correct_image(head).apply_affine(to_atlas)
    wm = _estimate_wm_intensities(image, surface)[:, None]
    field_grid = head.grid.with_spacing(4)
    log_bias = _sample_image(
        Volume(bias_field.evaluate_log(field_grid), field_grid.apply_affine(to_atlas)), surface.points
    )
    scalp = _locate_scalp(scan.apply_affine(to_atlas), surface, wm * np.exp(log_bias[:, None]))
    centers = _predict_offsets(surface, scalp)
    values = _sample_image(image, surface.make_rays(centers[:, None] + _PROFILE_MM)) / wm
    csf = _estimate_csf_intensity(image)
    profiles = _Profiles(values, surface.neighbor_weights @ values, csf, _estimate_bone_intensity(values, csf))
    voxel_mm = np.linalg.norm(surface.normals[:, :3] @ image.grid.affine[:3, :3], axis=1)  # along each normal
    likelihoods = _match_templates(profiles, voxel_mm)

    priors = np.exp(-_compute_layer_costs(profiles))
    # The outer table often looks like the inner one, but is too near to the scalp.
    thickness_ratios = ((scalp.offsets - centers)[:, None] - _CANDIDATES_MM) / surface.skull_thicknesses[:, None]
    priors *= 1 - scalp.weights[:, None] * special.expit((0.75 - thickness_ratios) / 0.1)
    priors *= image.grid.contains_points(surface.make_rays(centers[:, None] + 3)[..., :3])
    offsets = centers + _fit_surface(surface, profiles, likelihoods, priors)
    return _compute_signed_distance(surface, offsets, alignment.skull_affine, head.grid)


def _sample_image(image: Volume, points: np.ndarray) -> np.ndarray:
    """Interpolate linearly. For so few points this is faster than making the four-channel copy for `sample_points`."""
    voxels = np.moveaxis(transform_points(image.grid.inverse_affine, points[..., :3]), -1, 0)
    return np.asarray(ndimage.map_coordinates(image.values, voxels, order=1, mode="nearest"))


def _evaluate_gaussian(values: np.ndarray, std: float) -> np.ndarray:
    """Return a Gaussian with a peak of 1, whose tails stay above the slow subnormal numbers."""
    return np.asarray(np.exp(-0.5 * np.minimum((values / std) ** 2, 30)))


def _estimate_wm_intensities(image: Volume, surface: AtlasSurface) -> np.ndarray:
    """Return the smoothed intensity of the white matter below each vertex, ignoring cavities."""
    samples = _sample_image(image, surface.make_rays(np.arange(-30, -9, 2)))
    maxima = np.log(np.sort(samples, axis=1)[:, -2] + 0.01)
    weights = np.ones_like(maxima)
    for fwhm_mm in (100, 70, 50):
        average = surface.average_values(maxima, weights, fwhm_mm, prior_weight=1e-6)
        weights = special.expit((maxima - average + 0.25) / 0.05)
    return np.asarray(np.exp(average))


def _estimate_csf_intensity(image: Volume) -> float:
    """Return the intensity of the lateral ventricles relative to the white matter around them."""
    samples = _sample_image(image, Grid.from_center((44, 48, 18), 2, (0, -12, 20)).compute_coordinates())
    darkest, wm = np.percentile(samples, [0.3, 95])
    return float(np.clip(np.median(samples[samples <= darkest + 0.15 * (wm - darkest)]) / (wm + 1e-6), 0.05, 0.6))


def _estimate_bone_intensity(profiles: np.ndarray, csf: float) -> float:
    """Return the typical intensity just after the `profiles` first become darker than CSF."""
    is_dark = profiles[:, :-4] < 0.75 * csf
    rows = np.flatnonzero(is_dark.any(axis=1))
    if not len(rows):
        return 0.5 * csf
    minima = profiles[rows[:, None], is_dark[rows].argmax(axis=1)[:, None] + np.arange(4)].min(axis=1)
    return float(np.median(minima))


def _locate_scalp(image: Volume, surface: AtlasSurface, wm: np.ndarray) -> _Scalp:
    """Find the skin, and then the steepest rise of the intensity at about the thickness of a scalp below it."""
    positions = np.arange(-4, 34, dtype=np.float32)
    rays = surface.make_rays(surface.skull_offsets[:, None] + positions)
    is_sampled = surface.points[:, 2] > _MIN_VAULT_Z_MM - 8  # including the neighbours of the lowest vertices
    profiles = np.zeros(rays.shape[:2], np.float32)
    profiles[is_sampled] = _sample_image(image, rays[is_sampled])
    profiles = surface.neighbor_weights @ (profiles / wm).clip(0, 1)
    air_counts = (profiles[:, ::-1] > 0.25).argmax(axis=1)
    skin = positions[-1 - air_counts] + 0.5
    depths = skin[:, None] - positions[1:-1]
    rises = (profiles[:, 2:] - profiles[:, :-2]).clip(0) * (depths > 3) * _evaluate_gaussian(depths - 7, 4)
    sharpened = np.maximum(rises, 1e-3) ** 4
    # An outermost edge very near to the brain is not the skin: the scalp was removed, or has no signal.
    is_found = (air_counts > 1) & (skin > 6) & image.grid.contains_points(rays[np.arange(len(rays)), -air_counts, :3])
    weights = is_found * ((surface.points[:, 2] - _MIN_VAULT_Z_MM) / 20).clip(0, 1)
    return _Scalp(surface.skull_offsets + sharpened @ positions[1:-1] / sharpened.sum(axis=1), weights)


def _predict_offsets(surface: AtlasSurface, scalp: _Scalp) -> np.ndarray:
    """Combine two predictions of about equal accuracy: the affine alignment, and a typical skull below the scalp."""
    differences = (scalp.offsets - surface.skull_thicknesses - surface.skull_offsets).clip(-8, 8)
    shifts = surface.average_values(differences, scalp.weights, 25, prior_weight=0.05)
    return np.asarray(surface.skull_offsets + 0.6 * shifts)


def _compress_intensities(values: np.ndarray | float) -> np.ndarray:
    """Take a logarithm, which expands the contrast between CSF and bone relative to that between bright tissues."""
    return np.asarray(np.log(np.clip(values, 0, 0.8) + 0.1), np.float32)


def _make_templates(csf: float, bone: float, blur_std_mm: float) -> np.ndarray:
    """Return profiles through grey matter, CSF, bone and an outer layer, with the bone starting at the centre."""
    positions = _STEP_MM * np.arange(-_WINDOW_RADIUS, _WINDOW_RADIUS + 1)

    def make_step(position_mm: float) -> np.ndarray:
        return np.asarray(special.ndtr((positions - position_mm) / blur_std_mm))

    gm = csf + 0.6 * (1 - csf)
    inner = [gm + (csf - gm) * make_step(-width) + (bone - csf) * make_step(0) for width in _CSF_WIDTHS_MM]
    outer = [(intensity - bone) * make_step(width) for width, intensity in _OUTER_LAYERS]
    return np.array([first + second for first, second in product(inner, outer)])


def _match_templates(profiles: _Profiles, voxel_mm: np.ndarray) -> np.ndarray:
    """Return the heavy-tailed likelihood that the bone starts at each candidate, from the best template there."""
    taper = np.sqrt(np.hanning(2 * _WINDOW_RADIUS + 5)[2:-2] / (_WINDOW_RADIUS + 2)).astype(np.float32)
    values = _compress_intensities(profiles.values)
    windows = np.lib.stride_tricks.sliding_window_view(values, len(taper), axis=1) * taper
    errors = np.einsum("ijk,ijk->ij", windows, windows)
    quantized_mm = 2 ** (np.rint(4 * np.log2(voxel_mm)) / 4)  # so that vertices share templates
    for size_mm in np.unique(quantized_mm):
        is_selected = quantized_mm == size_mm
        blur_std_mm = np.hypot(0.5 * size_mm, 0.5)  # partial volume and linear interpolation add up to half a voxel
        templates = _compress_intensities(_make_templates(profiles.csf, profiles.bone, blur_std_mm)) * taper
        differences = -2 * templates @ windows[is_selected].reshape(-1, len(taper)).T
        differences += (templates**2).sum(axis=1, keepdims=True)
        errors[is_selected] += differences.min(axis=0).reshape(-1, len(_CANDIDATES_MM))
    return np.asarray((1 + errors / _RESIDUAL_STD**2) ** -2)


def _select_candidates(values: np.ndarray, shift: int) -> np.ndarray:
    """Return the columns of the profiles' `values` that are `shift` steps outside the candidates."""
    return values[:, _WINDOW_RADIUS + shift : shift - _WINDOW_RADIUS]


def _compute_layer_costs(profiles: _Profiles) -> np.ndarray:
    """Return the negative log prior of each candidate, which is large unless it starts the first layer of bone."""
    values = _compress_intensities(profiles.pooled_values)
    csf, bone = profiles.csf, profiles.bone

    # Bone was crossed if the profile was darker than CSF, or brightened again in a layer thicker than the dura.
    inner = _select_candidates(values, -2)
    darkness = (_compress_intensities((csf + bone) / 2) - inner[:, 1:]).clip(0)
    opened = _select_candidates(ndimage.grey_opening(values, (1, 4)), -2)[:, 1:]
    rises = np.maximum.accumulate((opened - np.minimum.accumulate(opened, axis=1) - 0.1).clip(0), axis=1)
    crossing_costs = np.pad(3 * _STEP_MM * np.cumsum(darkness, axis=1) + 6 * rises, [(0, 0), (1, 0)])

    # The candidate is in CSF if a darker layer follows, with nothing bright in between.
    values = np.maximum(values, _compress_intensities(bone))
    barriers = 1.2 * (values - _compress_intensities(csf + 0.15)).clip(0)
    darkest = values.copy()
    for index in reversed(range(values.shape[1] - 1)):
        np.minimum(values[:, index], darkest[:, index + 1] + barriers[:, index], out=darkest[:, index])
    adjacent = np.minimum.reduce([_select_candidates(values, shift) for shift in range(1, 5)])
    return np.asarray(crossing_costs + 4 * (adjacent - _select_candidates(darkest, 4)).clip(0))


def _fit_surface(surface: AtlasSurface, profiles: _Profiles, likelihoods: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """Select the layer from the pooled evidence of neighbouring vertices, then locate its edge at each vertex."""
    # Where no template fits, as in a skull with bright marrow, a dark layer is still more likely than brain tissue.
    is_dark = special.expit((profiles.csf + 0.1 - _select_candidates(profiles.pooled_values, 2)) / 0.05)
    floor = 1e-3
    # A geometric mean, so that the gyri around a sulcus rule it out.
    pooled = np.exp(surface.neighbor_weights @ np.log((likelihoods + 0.03 * is_dark) * priors + floor)) - floor
    pooled = pooled.clip(0) * _evaluate_gaussian(_CANDIDATES_MM, _PRIOR_STD_MM)
    offsets = _refine_offsets(surface, pooled, np.zeros(len(pooled), np.float32), _COARSE_STAGES_MM)
    scores = likelihoods * priors * _evaluate_gaussian(_CANDIDATES_MM - offsets[:, None], _FINE_PRIOR_STD_MM)
    return _refine_offsets(surface, scores, offsets, _FINE_STAGES_MM)


def _refine_offsets(
    surface: AtlasSurface, scores: np.ndarray, offsets: np.ndarray, stages_mm: tuple[tuple[float, float], ...]
) -> np.ndarray:
    """Take smoothed mean-shift steps. Vertices with low `scores` at all nearby candidates follow their neighbours."""
    for fwhm_mm, std_mm in stages_mm:
        residuals = _CANDIDATES_MM - offsets[:, None]
        posteriors = scores * _evaluate_gaussian(residuals, std_mm)
        totals = posteriors.sum(axis=1) + 1e-12
        steps, weights = (posteriors * residuals).sum(axis=1) / totals, totals / (totals + _OUTLIER_LIKELIHOOD)
        offsets = offsets + surface.average_values(steps, weights, fwhm_mm, prior_weight=0.3)
    return offsets


def _compute_signed_distance(surface: AtlasSurface, offsets: np.ndarray, affine: np.ndarray, head_grid: Grid) -> Volume:
    """Return the signed distance to the surface at `offsets`, whose interior is one component without holes."""
    grid = head_grid.with_spacing(2)
    atlas_grid = grid.apply_affine(np.linalg.inv(affine))
    distance = resample_scalar_volume(compute_brain_distance(), atlas_grid).values - SKULL_MARGIN_MM
    distance -= resample_scalar_volume(surface.extend_values(offsets), atlas_grid).values
    for sign in (1, -1):
        components, component_count = ndimage.label(np.pad(sign * distance < 0, 1, constant_values=sign < 0))
        if component_count > 1:
            largest = np.bincount(components.ravel())[1:].argmax() + 1
            distance[((components > 0) & (components != largest))[1:-1, 1:-1, 1:-1]] *= -1
    return Volume(distance * np.float32(np.cbrt(abs(np.linalg.det(affine)))), grid)
