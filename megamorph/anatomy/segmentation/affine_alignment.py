"""Affine alignment of a whole head or a skull-stripped brain to the ICBM152 atlas.

Only a shell around the inner surface of the skull is matched, because disease can change the rest of the brain.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
from scipy import linalg
from scipy.spatial.transform import Rotation

from megamorph.anatomy.atlas import compute_brain_distance, load_atlas_map, make_atlas_grid
from megamorph.geometry import Grid, Volume
from megamorph.geometry.interpolation import resample_scalar_volume, sample_points
from megamorph.geometry.simd import pad_to_float4
from megamorph.geometry.smoothing import smooth_and_downsample, smooth_volume

_TYPICAL_SCALE = 0.92  # ICBM152 is larger than most heads
_FALLBACK_SCALES = (0.7, 0.83, 1.15)  # relative to the typical scale
_COORDINATE_SCALE_MM = 60  # divides coordinates, so that linear and translation parameters have similar effects
_SEARCH_MM, _COARSE_MM, _FINE_MM = 16, 8, 5
_SHELL_DEPTH_MM = 14  # below the surface of the atlas's brain; even very large ventricles are deeper
_SKULL_BASE_Z_MM = -20  # the shell also includes the whole brain below this, which is below the lateral ventricles
_ENVELOPE_FWHM_MM = 50
_SUFFICIENT_CORRELATION = 0.45


@dataclass(frozen=True, eq=False)
class AffineAlignment:
    affine: np.ndarray  # from atlas to scan world coordinates
    skull_affine: np.ndarray  # the same, fitted to the skull and scalp alone where they suffice
    is_skull_stripped: bool
    correlation: float  # with the atlas; see `_compute_correlation`

    @property
    def is_confirmed(self) -> bool:
        return self.correlation > _SUFFICIENT_CORRELATION


@dataclass(frozen=True, eq=False)
class _AtlasSamples:
    """Points in the atlas, with the regressors of a linear model of a scan's intensities at those points."""

    points: np.ndarray
    brain_distance: np.ndarray
    is_near_face: np.ndarray  # where defacing may have removed the signal
    design_matrix: np.ndarray  # the atlas intensity, its 12 affine derivatives, then bias and offset terms


def align_to_atlas(scan: Volume) -> AffineAlignment:
    """Align a preprocessed scan, from several initial poses and as both a whole head and a stripped brain.

    The search widens until the correlation with the atlas confirms an alignment, or else the best one is returned.
    """
    flattened = _flatten_intensities(smooth_and_downsample(scan, 2, 2))
    search_image, coarse_image, fine_image = (
        _prepare_image(flattened, mm) for mm in (_SEARCH_MM, _COARSE_MM, _FINE_MM)
    )
    best_affine = np.eye(4)  # the pose in the header
    alignments = []
    for linear_maps, candidate_count in _list_search_stages():
        candidates = []
        for is_stripped in (False, True):
            samples = _sample_atlas(_COARSE_MM, margin_mm=20, is_stripped=is_stripped)
            starts = _search_poses(search_image, linear_maps, is_stripped=is_stripped)[:candidate_count]
            candidates += [_refine_affine(coarse_image, start, samples, 15) for start in (*starts, best_affine)]
        affine = max(candidates, key=lambda affine: _compute_correlation(fine_image, affine))
        is_stripped = _is_skull_stripped(coarse_image, affine)
        affine = _refine_affine(fine_image, affine, _sample_atlas(_FINE_MM, margin_mm=12, is_stripped=is_stripped), 20)
        correlation = _compute_correlation(fine_image, affine)
        skull_affine = affine if is_stripped else _refine_on_skull(fine_image, affine, correlation)
        alignments.append(AffineAlignment(affine, skull_affine, is_stripped, correlation))
        best = max(alignments, key=lambda alignment: alignment.correlation)
        best_affine = best.affine
        if best.is_confirmed:
            break
    return best


def _flatten_intensities(image: Volume) -> Volume:
    """Divide by the local intensity of bright tissue, which removes a bias field but ignores air, bone and CSF."""
    values = np.minimum(image.values, 1.5)
    coarse_grid = image.grid.with_spacing(np.maximum(image.grid.voxel_mm, 10))
    squares, cubes = (
        smooth_volume(Volume(power, image.grid), _ENVELOPE_FWHM_MM, coarse_grid).values
        for power in (values * values, values * values * values)
    )
    # The constants make the envelope 0.5 far from the head, so that the noise there is not amplified.
    envelope = smooth_volume(Volume((cubes + 5e-4) / (squares + 1e-3), coarse_grid), 15, image.grid).values
    return Volume(np.minimum(0.8 * values / envelope, 1), image.grid)


def _list_search_stages() -> list[tuple[np.ndarray, int]]:
    """Return each stage's 3 x 3 matrices and number of poses to refine: typical poses, other sizes, any rotation."""
    pitches = Rotation.from_euler("x", np.arange(-45, 46, 15)[:, None], degrees=True)
    yaws_and_rolls = Rotation.from_rotvec([[0, 0, 30], [0, 0, -30], [0, 30, 0], [0, -30, 0]], degrees=True)
    orientations = Rotation.concatenate([yaws_and_rolls, Rotation.create_group("O")])
    return [
        (Rotation.concatenate([pitches, yaws_and_rolls]).as_matrix(), 3),
        (np.concatenate([scale * pitches.as_matrix() for scale in _FALLBACK_SCALES]), 4),
        (Rotation.concatenate([orientation * pitches[1::2] for orientation in orientations]).as_matrix(), 8),
    ]


def _prepare_image(image: Volume, spacing_mm: float) -> Volume:
    """Smooth for sampling every `spacing_mm`, and add a zero border and a second channel that is 1 inside it."""
    smoothed = smooth_and_downsample(image, spacing_mm, spacing_mm / 2)
    values = pad_to_float4(np.stack([smoothed.values, np.ones_like(smoothed.values)], -1))
    return Volume(np.pad(values, [(1, 1)] * 3 + [(0, 0)]), smoothed.grid.add_border(1))


def _sample_intensities(image: Volume, points: np.ndarray) -> np.ndarray:
    return sample_points(image, points)[..., 0]


@cache
def _sample_atlas(
    spacing_mm: float, *, margin_mm: float, is_stripped: bool, min_distance_mm: float = -np.inf
) -> _AtlasSamples:
    """Sample the atlas every `spacing_mm` in a shell from at least `min_distance_mm` to `margin_mm` off the brain."""
    atlas = load_atlas_map("T1w")
    if is_stripped:
        atlas = Volume(atlas.values * load_atlas_map("brain_mask").values, atlas.grid)
    atlas = _prepare_image(_flatten_intensities(atlas), spacing_mm)
    grid = Grid.from_center(int(240 / spacing_mm), spacing_mm, make_atlas_grid(2).center)
    points = grid.compute_coordinates()
    distance = resample_scalar_volume(compute_brain_distance(), grid).values
    is_deep = (distance < -_SHELL_DEPTH_MM) & (points[..., 2] > _SKULL_BASE_Z_MM)
    is_selected = (distance > min_distance_mm) & (distance < margin_mm) & ~is_deep & (points[..., 2] > -74)
    points = pad_to_float4(points[is_selected])
    differences = [
        _sample_intensities(atlas, points + step) - _sample_intensities(atlas, points - step)
        for step in pad_to_float4(np.eye(3))
    ]
    gradients = np.stack(differences, 1) / 2
    coordinates = (points[:, :3] - grid.center) / _COORDINATE_SCALE_MM
    homogeneous = np.c_[coordinates, np.ones(len(points))]
    intensities = _sample_intensities(atlas, points)[:, None]
    affine_terms = (gradients[:, :, None] * homogeneous[:, None]).reshape(-1, 12)
    bias_terms = intensities * np.c_[coordinates, coordinates**2 - (coordinates**2).mean(axis=0)]
    design_matrix = np.c_[intensities, affine_terms, bias_terms, np.ones(len(points))].astype(np.float32)
    is_near_face = (points[:, 1] - points[:, 2] > 30) & (not is_stripped)
    return _AtlasSamples(points, distance[is_selected], is_near_face, design_matrix)


def _sample_scan(image: Volume, affine: np.ndarray, samples: _AtlasSamples) -> tuple[np.ndarray, np.ndarray]:
    """Return the scan's intensities at the atlas points, and a mask of the points that it covers."""
    values = sample_points(image.apply_affine(np.linalg.inv(affine)), samples.points)
    is_defaced = samples.is_near_face & (values[:, 0] < 0.25 * samples.design_matrix[:, 0])
    return values[:, 0], (values[:, 1] > 0.95) & ~is_defaced


def _search_poses(image: Volume, linear_maps: np.ndarray, *, is_stripped: bool) -> list[np.ndarray]:
    """Find the best translation around the centre of mass for each of `linear_maps`; return the affines, best first."""
    samples = _sample_atlas(_SEARCH_MM, margin_mm=20, is_stripped=is_stripped)
    expected = samples.design_matrix[:, 0] - samples.design_matrix[:, 0].mean()
    mass = np.minimum(image.values[..., 0], 0.4) ** 2
    center_of_mass = np.average(image.grid.compute_coordinates().reshape(-1, 3), axis=0, weights=mass.ravel())
    if is_stripped:
        translations = product([0], [-10, 0, 10], [-5, 5, 15])
    else:
        # With a long neck, the centre of mass is far below the brain.
        translations = product([-8, 0, 8], range(-30, 20, 10), range(0, 90, 10))
    offsets = pad_to_float4(np.array(list(translations)))
    atlas_center = make_atlas_grid(2).center
    translated_points = (samples.points - pad_to_float4(atlas_center)) * np.float32(_TYPICAL_SCALE) + offsets[:, None]
    scored_affines = []
    for linear_map in linear_maps:
        head_to_scan = np.eye(4)
        head_to_scan[:3, :3], head_to_scan[:3, 3] = linear_map, center_of_mass
        actual = _sample_intensities(image.apply_affine(np.linalg.inv(head_to_scan)), translated_points)
        scores = actual @ expected / (actual.std(axis=1) + 1e-3)
        atlas_to_head = np.diag([_TYPICAL_SCALE] * 3 + [1])
        atlas_to_head[:3, 3] = offsets[scores.argmax(), :3] - _TYPICAL_SCALE * atlas_center
        scored_affines.append((scores.max(), head_to_scan @ atlas_to_head))
    return [affine for _, affine in sorted(scored_affines, key=lambda pair: -pair[0])]


def _refine_affine(image: Volume, affine: np.ndarray, samples: _AtlasSamples, max_iterations: int) -> np.ndarray:
    """Take Gauss-Newton steps that use the atlas's gradients, with a weak prior against strain."""
    to_scaled_coordinates = np.eye(4)
    to_scaled_coordinates[:3] = np.c_[np.eye(3), -make_atlas_grid(2).center] / _COORDINATE_SCALE_MM
    # The derivative of the strain, the symmetric part of the linear map, with respect to each parameter.
    linear_basis = np.eye(12).reshape(12, 3, 4)[:, :, :3] / _COORDINATE_SCALE_MM
    strain_basis = (linear_basis + linear_basis.transpose(0, 2, 1)).reshape(12, 9) / 2
    initial_scale = np.cbrt(abs(np.linalg.det(affine)))
    prior_weight = 0.002 * len(samples.points)
    for _ in range(max_iterations):
        intensities, is_covered = _sample_scan(image, affine, samples)
        design, intensities = samples.design_matrix[is_covered], intensities[is_covered]
        gain = float(design[:, 0] @ intensities / (design[:, 0] @ design[:, 0] + 1e-6))
        if is_covered.mean() < 0.1 or gain < 0.02:
            break
        normal_matrix = (design.T @ design).astype(float)
        right_hand_side = (design.T @ intensities).astype(float) / gain
        strain = linalg.polar(affine[:3, :3])[1] / initial_scale - np.eye(3)
        normal_matrix[1:13, 1:13] += prior_weight * strain_basis @ strain_basis.T
        right_hand_side[1:13] += prior_weight * strain_basis @ strain.ravel()
        solution = np.linalg.solve(normal_matrix + 1e-6 * np.eye(len(normal_matrix)), right_hand_side)
        update = solution[1:13].reshape(3, 4)
        max_update_mm = np.abs(update).max()
        step = np.eye(4)
        step[:3] -= 1.3 * min(1, 5 / max_update_mm) * update @ to_scaled_coordinates
        affine = affine @ step
        if max_update_mm < 0.03:
            break
    return affine


def _refine_on_skull(image: Volume, affine: np.ndarray, correlation: float) -> np.ndarray:
    """Refit `affine`, which has `correlation`, without the brain, whose edge pulls it inwards after atrophy."""
    samples = _sample_atlas(_FINE_MM, margin_mm=14, is_stripped=False, min_distance_mm=2)
    refined = _refine_affine(image, affine, samples, 20)
    # The fit diverges if much of the scalp is missing.
    return refined if _compute_correlation(image, refined) > 0.8 * correlation else affine


def _compute_correlation(image: Volume, affine: np.ndarray) -> float:
    """Return the geometric mean of the correlations with the atlas in the whole shell and in its brain tissue.

    The second term rejects a stripped atlas that was stretched over a whole head, whose outline alone matches well.
    The result is reduced for incomplete coverage.
    """
    samples = _sample_atlas(_FINE_MM, margin_mm=12, is_stripped=_is_skull_stripped(image, affine))
    intensities, is_covered = _sample_scan(image, affine, samples)
    is_tissue = is_covered & (samples.brain_distance < -4)
    if is_covered.mean() < 0.2 or is_tissue.sum() < 100:
        return 0.0
    pairs = np.c_[intensities, samples.design_matrix[:, 0]].astype(float)
    shell, tissue = (_correlate_detrended(pairs[mask], samples.points[mask, :3]) for mask in (is_covered, is_tissue))
    return float(np.sqrt(max(shell, 0) * max(tissue, 0) * is_covered.mean()))


def _correlate_detrended(pairs: np.ndarray, points: np.ndarray) -> float:
    """Return the correlation of the two columns of `pairs` after removing a quadratic function of `points`."""
    coordinates = points / _COORDINATE_SCALE_MM
    trends = np.c_[np.ones(len(pairs)), coordinates, coordinates**2]
    detrended = pairs - trends @ np.linalg.lstsq(trends.T @ trends, trends.T @ pairs)[0]
    return float(detrended[:, 0] @ detrended[:, 1] / (np.linalg.norm(detrended, axis=0).prod() + 1e-9))


def _is_skull_stripped(image: Volume, affine: np.ndarray) -> bool:
    samples = _sample_atlas(_COARSE_MM, margin_mm=20, is_stripped=False)
    intensities, _ = _sample_scan(image, affine, samples)
    scalp, brain = intensities[samples.brain_distance > 10], intensities[samples.brain_distance < 0]
    return bool(np.percentile(scalp, 70) < 0.1 * np.median(brain))
