"""Affine alignment of one participant's visits to their mean: by the brain, and by the skull to measure scale drift."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg, ndimage

from megamorph.anatomy.atlas import make_atlas_grid
from megamorph.anatomy.segmentation.tissue_maps import Segmentation
from megamorph.geometry import Volume
from megamorph.geometry.interpolation import resample_volume, sample_points
from megamorph.geometry.simd import pad_to_float4
from megamorph.geometry.smoothing import smooth_and_downsample

_SAMPLE_SPACING_MM, _IMAGE_SPACING_MM, _IMAGE_FWHM_MM = 3, 1.5, 3
# Distances from the intracranial surface. Both gaps keep the brain's outline out of the smoothed samples.
_MIN_BRAIN_DEPTH_MM = 7
_SKULL_SHELL_MM = (4, 13)
# In MNI space, the face and the neck are where this plane is negative. They move between visits.
_VAULT_PLANE = np.array([0, -0.3, 1, 30])
_MIN_SKULL_CONTRAST = 0.15  # in the shell, relative to the brain's intensity; a stripped scan has none
_MIN_SAMPLE_COUNT = 1000
_ITERATION_COUNT = 10
_HEAD_RADIUS_MM = 70  # scales the coordinates to about 1
_OUTLIER_THRESHOLD = 3.5  # times the median absolute residual, at which a sample has half the weight


@dataclass(frozen=True, eq=False)
class VisitAlignment:
    """Two affine transforms for each visit, from the participant's mean space to the visit's world coordinates."""

    brain_affines: np.ndarray
    skull_affines: np.ndarray | None  # None unless every visit shows the skull

    @property
    def has_skull(self) -> bool:
        return self.skull_affines is not None

    @property
    def log_drifts(self) -> np.ndarray:
        """The logarithm of each visit's skull volume relative to the mean, or zeros without a skull."""
        if self.skull_affines is None:
            return np.zeros(len(self.brain_affines))
        return _compute_log_scales(self.skull_affines)

    @property
    def log_volume_scales(self) -> np.ndarray:
        """The logarithm of each visit's volume under `brain_affines` relative to the mean, less the drift."""
        return np.asarray(_compute_log_scales(self.brain_affines) - self.log_drifts)


def align_visits(scans: Sequence[Volume], segmentations: Sequence[Segmentation]) -> VisitAlignment:
    """Refine the affine transforms of preprocessed `scans`. The result does not depend on the order of the visits."""
    images = [smooth_and_downsample(scan, _IMAGE_FWHM_MM, _IMAGE_SPACING_MM) for scan in scans]
    images = [Volume(pad_to_float4(image.values[..., None]), image.grid) for image in images]
    affines = np.stack([segmentation.affine for segmentation in segmentations])
    brain_points, skull_points = (_select_visible(points, images, affines) for points in _select_points(segmentations))
    if len(brain_points) < _MIN_SAMPLE_COUNT:
        return VisitAlignment(affines, None)
    affines = _refine_affines(images, affines, brain_points)
    if len(skull_points) < _MIN_SAMPLE_COUNT:
        return VisitAlignment(affines, None)
    dark, bright = np.percentile(_sample_visits(images, affines, skull_points), [10, 75], axis=1)
    brain_intensities = np.median(_sample_visits(images, affines, brain_points), axis=1)
    has_skull = (bright - dark > _MIN_SKULL_CONTRAST * brain_intensities).all()
    return VisitAlignment(affines, _refine_affines(images, affines, skull_points) if has_skull else None)


def _compute_log_scales(affines: np.ndarray) -> np.ndarray:
    log_scales = np.linalg.slogdet(affines).logabsdet
    return np.asarray(log_scales - log_scales.mean())


def _select_points(segmentations: Sequence[Segmentation]) -> tuple[np.ndarray, np.ndarray]:
    """Return points of the mean space in the brain's interior, and in the skull and scalp of the cranial vault."""
    grid = make_atlas_grid(_SAMPLE_SPACING_MM).add_border(3)
    visit_count = np.zeros(grid.shape, int)
    for segmentation in segmentations:
        maps = segmentation.maps.apply_affine(np.linalg.inv(segmentation.affine))
        visit_count += resample_volume(maps, grid).values[..., :3].sum(axis=-1) > 127
    # The transform measures to the nearest centre on the other side, which is half a voxel beyond the surface.
    depth_mm, height_mm = (
        ndimage.distance_transform_edt(mask, grid.voxel_mm) - _SAMPLE_SPACING_MM / 2
        for mask in (visit_count == len(segmentations), visit_count == 0)
    )
    points = grid.compute_coordinates()
    is_vault = points @ _VAULT_PLANE[:3] + _VAULT_PLANE[3] > 0
    is_skull = is_vault & (height_mm > _SKULL_SHELL_MM[0]) & (height_mm < _SKULL_SHELL_MM[1])
    return points[depth_mm > _MIN_BRAIN_DEPTH_MM], points[is_skull]


def _select_visible(points: np.ndarray, images: Sequence[Volume], affines: np.ndarray) -> np.ndarray:
    """Return the `points` that are in every field of view, away from the faces where smoothing is one-sided."""
    masks = [
        image.grid.add_border(-2).apply_affine(np.linalg.inv(affine)).contains_points(points)
        for image, affine in zip(images, affines, strict=True)
    ]
    return np.asarray(points[np.all(masks, axis=0)])


def _sample_visits(images: Sequence[Volume], affines: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the intensities at `points`, with shape (visits, points)."""
    padded = pad_to_float4(points)
    visits = zip(images, affines, strict=True)
    samples = [sample_points(image.apply_affine(np.linalg.inv(affine)), padded)[:, 0] for image, affine in visits]
    return np.array(samples, float)


def _refine_affines(images: Sequence[Volume], affines: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Register each image to the mean at `points` by robust Gauss-Newton steps, with a smooth gain and an offset."""
    to_local = np.diag([*[1 / _HEAD_RADIUS_MM] * 3, 1])
    to_local[:3, 3] = -points.mean(axis=0) / _HEAD_RADIUS_MM
    linear_terms = np.c_[points, np.ones(len(points))] @ to_local.T
    gain_terms = np.stack([linear_terms[:, i] * linear_terms[:, j] for i in range(4) for j in range(i + 1)], axis=1)
    scales = _sample_visits(images, affines, points).mean(axis=1, keepdims=True)
    weights = np.ones(len(points))
    for iteration in range(_ITERATION_COUNT):
        values = _sample_visits(images, affines, points) / scales
        mean = values.mean(axis=0)
        if iteration in (0, _ITERATION_COUNT // 3):  # The mean's gradient changes little once the visits overlap.
            differences = [
                _sample_visits(images, affines, points + step) - _sample_visits(images, affines, points - step)
                for step in np.eye(3) / 2
            ]
            gradients = (np.array(differences) / scales).mean(axis=1).T
            motion_terms = (gradients[:, :, None] * linear_terms[:, None]).reshape(len(points), 12)
            design_matrix = np.c_[motion_terms, gain_terms * mean[:, None], np.ones(len(points))]
        weighted = design_matrix.T * weights
        # One design for all visits makes their steps sum to zero, so the mean space stays in place.
        coefficients = np.linalg.lstsq(weighted @ design_matrix, weighted @ (mean - values).T)[0]
        residuals = np.linalg.norm((mean - values).T - design_matrix @ coefficients, axis=1)
        weights = 1 / (1 + np.square(residuals / (_OUTLIER_THRESHOLD * np.median(residuals) + 1e-9)))
        steps = np.pad(coefficients[:12].T.reshape(-1, 3, 4), ((0, 0), (0, 1), (0, 0)))
        affines = affines @ linalg.expm(steps @ to_local)
    return affines
