"""Rigid coregistration of another modality, such as PET, to a T1 scan, and its warping to the template."""

from functools import cache
from itertools import product

import numpy as np
from scipy import optimize
from scipy.spatial.transform import Rotation

from megamorph.anatomy.atlas import make_brain_mask
from megamorph.anatomy.registration.nonlinear import Registration
from megamorph.anatomy.registration.template import Template
from megamorph.anatomy.registration.transforms import apply_transform
from megamorph.anatomy.segmentation.tissue_maps import Segmentation
from megamorph.exceptions import ScanError
from megamorph.geometry import Grid, Volume
from megamorph.geometry.interpolation import sample_points
from megamorph.geometry.simd import pad_to_float4
from megamorph.geometry.smoothing import smooth_and_downsample, smooth_volume

_MIN_CORRELATION = 0.5
_SUFFICIENT_CORRELATION = 0.85  # ends the search for an initial pose
_MIN_COVERAGE = 0.95
_COARSE_MM, _FINE_MM = 8, 4
_ROTATION_RADIUS_MM = 60  # rotation parameters are arc lengths at this distance from the centre
_TREND_TERM_COUNT = 10  # of a quadratic polynomial in three coordinates
_STORED_VOXEL_MM = 4
# For each stage of the search, in degrees: the pitch angles, and the angles for both roll and yaw.
_SEARCH_ANGLES = ((range(-30, 31, 15), [0]), (range(-50, 51, 20), [-20, 0, 20]))


class _RigidObjective:
    """The fraction of an image's variance that a linear model of the T1 tissue maps leaves unexplained.

    The model allows any tissue intensities, blur and smooth trend, so it suits every modality. A pose is three
    translations and a rotation vector about the centre of the brain.
    """

    def __init__(self, image: Volume, segmentation: Segmentation, spacing_mm: float) -> None:
        maps = Volume(segmentation.maps.values / np.float32(255), segmentation.maps.grid)
        grid = maps.grid.with_spacing(spacing_mm)
        sharp, blurred = (smooth_volume(maps, fwhm_mm, grid).values for fwhm_mm in (spacing_mm, spacing_mm + 6))
        mask = blurred[..., :3].sum(axis=-1) > 0.1  # includes the inner surface of the skull, but not the scalp
        points = grid.compute_coordinates()[mask]
        self.center = points.mean(axis=0)
        self._points = pad_to_float4(points)
        linear_terms = np.c_[np.ones(len(points)), (points - self.center) / _ROTATION_RADIUS_MM]
        trends = np.stack([linear_terms[:, i] * linear_terms[:, j] for i in range(4) for j in range(i + 1)], axis=1)
        self._design_matrix = np.c_[trends, sharp[mask][:, :3], blurred[mask][:, :3]]
        self._basis = np.linalg.qr(self._design_matrix)[0].astype(np.float32)
        self._is_interior = blurred[mask][:, :3].sum(axis=1) > 0.95
        smoothed = smooth_and_downsample(image, spacing_mm, spacing_mm / 2)
        self.image = Volume(pad_to_float4(smoothed.values[..., None]), smoothed.grid)

    def make_affine(self, pose: np.ndarray) -> np.ndarray:
        """Convert `pose` to the matrix from T1 to image world coordinates."""
        matrix = np.eye(4)
        matrix[:3, :3] = Rotation.from_rotvec(pose[3:] / _ROTATION_RADIUS_MM).as_matrix()
        matrix[:3, 3] = self.center + pose[:3] - matrix[:3, :3] @ self.center
        return matrix

    def compute_cost(self, pose: np.ndarray) -> float:
        return float(np.square(self._compute_residuals(pose)).sum())

    def compute_correlation(self, pose: np.ndarray) -> float:
        """Return the multiple correlation in the brain's interior, where matching a head's outline is not enough."""
        basis = np.linalg.qr(self._design_matrix[self._is_interior])[0]
        residuals = _compute_normalized_residuals(self._sample_image(pose)[self._is_interior], basis)
        return float(np.sqrt(max(1 - residuals @ residuals, 0)))

    def refine_pose(self, pose: np.ndarray) -> np.ndarray:
        # Optimize an increment, so that the first trust region has the size `x_scale` for any initial pose.
        result = optimize.least_squares(
            lambda increment: self._compute_residuals(pose + increment),
            np.zeros(6),
            lambda increment: self._compute_jacobian(pose + increment),
            x_scale=5,
            ftol=1e-4,
            max_nfev=25,
        )
        return np.asarray(pose + result.x)

    def _sample_image(self, pose: np.ndarray) -> np.ndarray:
        values = sample_points(self.image.apply_affine(np.linalg.inv(self.make_affine(pose))), self._points)[:, 0]
        return np.asarray(values - values[0])  # exactly zero for a constant image

    def _compute_residuals(self, pose: np.ndarray) -> np.ndarray:
        return _compute_normalized_residuals(self._sample_image(pose), self._basis)

    def _compute_jacobian(self, pose: np.ndarray) -> np.ndarray:
        steps = np.eye(6) / 2
        return np.stack([self._compute_residuals(pose + s) - self._compute_residuals(pose - s) for s in steps], axis=1)


def _compute_normalized_residuals(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the residuals from an orthonormal `basis`, divided by the norm of the detrended `values`.

    Trends do not count as explained variance, because a pose with half of the brain outside the head has a strong one.
    """
    coefficients = values @ basis
    detrended = values - basis[:, :_TREND_TERM_COUNT] @ coefficients[:_TREND_TERM_COUNT]
    if not (norm := np.linalg.norm(detrended)):
        return np.full(len(values), len(values) ** -0.5)
    return np.asarray((detrended - basis[:, _TREND_TERM_COUNT:] @ coefficients[_TREND_TERM_COUNT:]) / norm)


def coregister_image(image: Volume, segmentation: Segmentation) -> tuple[np.ndarray, float]:
    """Return the rigid transform from T1 to `image` world coordinates, and the image's correlation with the tissues.

    Scanners have different origins, so poses around the centre of mass are searched if the header's pose fits poorly.
    """
    coarse, fine = (_RigidObjective(image, segmentation, spacing_mm) for spacing_mm in (_COARSE_MM, _FINE_MM))
    magnitudes = np.abs(coarse.image.values[..., 0])
    is_foreground = magnitudes > magnitudes.mean()
    if not is_foreground.any():
        raise ScanError("the image is blank")
    center_offset = coarse.image.grid.compute_coordinates()[is_foreground].mean(axis=0) - coarse.center
    pose = coarse.refine_pose(np.zeros(6))
    for angles in _SEARCH_ANGLES:
        if coarse.compute_correlation(pose) < _SUFFICIENT_CORRELATION:
            pitches, others = (np.radians(degrees) * _ROTATION_RADIUS_MM for degrees in angles)
            poses = np.array(list(product([0], range(-24, 16, 8), range(-8, 72, 8), pitches, others, others)))
            # The translations compensate for the neck, which rotates with the head.
            poses[:, :3] = Rotation.from_rotvec(poses[:, 3:] / _ROTATION_RADIUS_MM).apply(poses[:, :3])
            initial_poses = sorted(poses + np.r_[center_offset, 0, 0, 0], key=coarse.compute_cost)[:5]
            pose = max([pose, *map(coarse.refine_pose, initial_poses)], key=coarse.compute_correlation)
    pose[:3] += (coarse.make_affine(pose)[:3, :3] - np.eye(3)) @ (fine.center - coarse.center)
    pose = fine.refine_pose(pose)
    return fine.make_affine(pose), fine.compute_correlation(pose)


@cache
def get_coregistered_mask(template_grid: Grid) -> Volume:
    """Return the voxels that make up the feature vector of a coregistered image or of a longitudinal change map."""
    return make_brain_mask(template_grid.with_spacing(max(_STORED_VOXEL_MM, template_grid.voxel_mm[0])), 2)


def compute_coregistered_vector(
    image: Volume,
    segmentation: Segmentation,
    registration: Registration,
    template: Template,
    fwhm_mm: float,
    quantitative: bool,
) -> np.ndarray:
    """Warp `image` to the template, smooth it and, unless it is `quantitative`, divide it by its mean in the brain."""
    affine, correlation = coregister_image(image, segmentation)
    if correlation < _MIN_CORRELATION:
        raise ScanError(
            f"the image could not be aligned to the T1 scan (correlation {correlation:.2f}, minimum {_MIN_CORRELATION})"
        )
    mask, spacing_mm = get_coregistered_mask(template.grid), _STORED_VOXEL_MM / 2
    aligned = smooth_and_downsample(image, spacing_mm, spacing_mm).apply_affine(np.linalg.inv(affine))
    # The second channel tracks the field of view through warping and smoothing.
    channels = Volume(np.stack([aligned.values, np.ones_like(aligned.values)], axis=-1), aligned.grid)
    warped = apply_transform(channels, template, registration, None, template.grid.with_spacing(spacing_mm))
    smoothed, voxel_coverage = smooth_volume(warped, fwhm_mm, mask.grid).values[mask.values].T
    if (coverage := voxel_coverage.mean()) < _MIN_COVERAGE:
        raise ScanError(f"{1 - coverage:.0%} of the brain is missing from the image (maximum {1 - _MIN_COVERAGE:.0%})")
    mean = smoothed.sum() / voxel_coverage.sum()
    values: np.ndarray = np.where(voxel_coverage > 0.05, smoothed / np.maximum(voxel_coverage, 0.05), mean)
    if quantitative:
        return values
    if mean <= 0.1 * values.std():
        raise ScanError(
            f"the image's mean in the brain ({mean:.3g}) is not positive enough to divide by; "
            "`quantitative=True` keeps the values unscaled"
        )
    return np.asarray(values / mean)
