"""The classification of the voxels around the nuclei and ventricles, by the atlas's priors and the scan's intensities.

A voxel is part CSF and part tissue. The priors divide the CSF among the ventricles and the cisterns, and a mixture
model divides the tissue.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage

from megamorph.anatomy.morphometry.label_atlas import load_label_atlas, load_subcortical_image
from megamorph.anatomy.morphometry.label_sampling import warp_labels
from megamorph.anatomy.morphometry.labels import CORTICAL_REGIONS, RIGHT_LABELS, STRUCTURE_NAMES, Structure
from megamorph.anatomy.morphometry.structure_mixture import compute_class_fractions
from megamorph.anatomy.morphometry.subcortical_warp import compute_subcortical_distance
from megamorph.geometry import Volume
from megamorph.geometry.grid import transform_points
from megamorph.geometry.interpolation import resample_volume, sample_points
from megamorph.geometry.simd import pad_to_float4
from megamorph.geometry.smoothing import interpolate_along_axes, reduce_neighborhoods, smooth_volume

CORTEX = CORTICAL_REGIONS[0]  # stands for all cortical regions
_CSF_CLASSES = (
    0,
    Structure.LATERAL_VENTRICLE,
    Structure.INFERIOR_LATERAL_VENTRICLE,
    Structure.THIRD_VENTRICLE,
    Structure.FOURTH_VENTRICLE,
)
# The left label of each class, with those of CSF first. No cerebellar white matter is near the forebrain.
CLASS_LABELS = (
    *_CSF_CLASSES,
    CORTEX,
    *(label for label in Structure if label not in (*_CSF_CLASSES, Structure.CEREBELLAR_WHITE_MATTER)),
)
# A further class is what the atlas counts as white matter although it is dark: the claustrum, the substantia innominata
# and the walls of the ventricles. Without it, the nuclei beside them would grow into them.
_DARK_WM_INDEX, _WM_INDEX = len(CLASS_LABELS), CLASS_LABELS.index(Structure.CEREBRAL_WHITE_MATTER)
_MAX_DARK_WM_INTENSITY = 0.65
GM_INTENSITY, WM_INTENSITY = 0.467, 0.8  # in a segmentation's intensity channel, in which CSF is 0

_MARGIN_MM = 4
_PRIOR_FWHM_MM, _PRIOR_VOXEL_MM = 4.0, 1.5
_CSF_NEIGHBOR_INTENSITIES = (0.3, 0.15)  # over which a voxel's darkest neighbour becomes certain to be CSF
_SHARPENING = 0.7  # the fraction of the way by which a mixed voxel's intensity moves to that of its main tissue
# The CSF classes also take choroid plexus, vessels and slits narrower than a voxel, with their priors times this.
_NON_CSF_PRIOR_WEIGHT = 0.4
_MAX_EXPANSION = 3
# Behind this coronal plane and beyond this distance from the midline, no cistern touches a ventricle.
_OCCIPITAL_Y_MM, _OCCIPITAL_X_MM = -46, 10


@dataclass(frozen=True, eq=False)
class ClassMemberships:
    """The fraction of each class of `CLASS_LABELS` in the voxels of `mask`, which are the rows of the arrays."""

    mask: Volume
    fractions: np.ndarray
    is_right: np.ndarray


def classify_subcortical_voxels(maps: Volume, atlas_coordinates: Volume) -> ClassMemberships:
    """Classify the voxels of `maps` that are near a nucleus or ventricle.

    `maps` has four channels, of which the last two are the CSF fraction and the intensity, both from 0 to 1.
    `atlas_coordinates` maps its world space to MNI space, and its fourth channel is the local expansion of the atlas.
    """
    points = resample_volume(atlas_coordinates, maps.grid).values
    is_ventricle = _find_lateral_ventricles(maps, atlas_coordinates, points)
    mask = is_ventricle | (sample_points(_pad_subcortical_distance(), points)[..., 0] < _MARGIN_MM)
    # Coarse voxels are subdivided, because a boundary between two structures runs through most of them.
    factors = np.rint(maps.grid.voxel_mm / max(maps.grid.voxel_mm.min() / 2, 1)).clip(1).astype(int)
    if (factors == 1).all():
        fractions = _classify_voxels(maps, mask, points[mask], is_ventricle[mask])
    else:
        grid, row_count = maps.grid.with_shape(factors * maps.grid.shape), np.count_nonzero(mask)
        rows = np.full(mask.shape, -1, np.int32)
        rows[mask] = np.arange(row_count)
        rows = rows.repeat(factors[0], 0).repeat(factors[1], 1).repeat(factors[2], 2)
        fine_mask, fine_points = rows >= 0, resample_volume(atlas_coordinates, grid).values
        rows = rows[fine_mask]
        fine_maps = interpolate_along_axes(maps, grid)
        fractions = _classify_voxels(fine_maps, fine_mask, fine_points[fine_mask], is_ventricle[mask][rows])
        sums = np.stack([np.bincount(rows, values, row_count) for values in fractions], dtype=np.float32)
        fractions = sums / np.float32(factors.prod())
    return ClassMemberships(Volume(mask, maps.grid), fractions.T, points[..., 0][mask] > 0)


def _classify_voxels(maps: Volume, mask: np.ndarray, points: np.ndarray, is_ventricle: np.ndarray) -> np.ndarray:
    """Return the fraction of each class (the rows) in each voxel of `mask`."""
    csf, intensities = _separate_csf(maps, np.flatnonzero(mask))
    priors = np.empty((_DARK_WM_INDEX + 1, len(points)), np.float32)
    for index, group in enumerate(_compute_priors()):
        priors[4 * index : 4 * index + 4] = sample_points(group, points).T
    csf_priors = priors[: len(_CSF_CLASSES)].copy()
    # CSF where the atlas has none is a sulcus or a lacune, unless it is continuous with a lateral ventricle.
    csf_priors[0] += 0.001 + 0.1 * priors[CLASS_LABELS.index(CORTEX)]
    csf_priors[1] += 0.1 * is_ventricle
    _limit_caudate_prior(priors, points[:, 3])
    priors[: len(_CSF_CLASSES)] *= _NON_CSF_PRIOR_WEIGHT
    fractions = compute_class_fractions(priors, intensities, 1 - csf, mask, points, load_subcortical_image().grid)
    fractions[: len(_CSF_CLASSES)] += csf_priors * (csf / csf_priors.sum(axis=0))
    fractions[_WM_INDEX] += fractions[_DARK_WM_INDEX]
    return fractions[:_DARK_WM_INDEX]


def _limit_caudate_prior(priors: np.ndarray, expansions: np.ndarray) -> None:
    """Move the margin of the caudate's prior to dark white matter, where the warp has enlarged it.

    An enlarged ventricle stretches the atlas's caudate along its wall, over hypointensities of the same intensity.
    """
    caudate_priors = priors[CLASS_LABELS.index(Structure.CAUDATE)]
    excess = caudate_priors - caudate_priors.clip(0, 1) ** np.square(expansions.clip(1, _MAX_EXPANSION))
    caudate_priors -= excess
    priors[_DARK_WM_INDEX] += excess


@cache
def _pad_subcortical_distance() -> Volume:
    distance = compute_subcortical_distance()
    return Volume(pad_to_float4(distance.values[..., None]), distance.grid)


@cache
def _make_class_table() -> np.ndarray:
    """Return the index in `CLASS_LABELS` of each label."""
    table = np.zeros(max(STRUCTURE_NAMES) + 1, np.uint8)
    for index, label in enumerate(CLASS_LABELS):
        table[[label, RIGHT_LABELS.get(label, label)]] = index
    table[list(CORTICAL_REGIONS)] = CLASS_LABELS.index(CORTEX)
    return table


@cache
def _compute_priors() -> list[Volume]:
    """Return the smoothed mask of each class, in groups of four channels."""
    atlas, image = load_label_atlas(), load_subcortical_image()
    box = image.grid
    start = np.rint(transform_points(atlas.grid.inverse_affine, box.to_world([0, 0, 0]))).astype(int)
    classes = _make_class_table()[atlas.crop_to_box(start, start + box.shape).values]
    classes[(classes == _WM_INDEX) & (image.values < 255 * _MAX_DARK_WM_INTENSITY)] = _DARK_WM_INDEX
    one_hot, grid = np.eye(_DARK_WM_INDEX + 1, dtype=np.float32), box.with_spacing(_PRIOR_VOXEL_MM)
    groups = np.split(one_hot, len(one_hot) // 4, axis=1)
    return [smooth_volume(Volume(group.take(classes, axis=0), box), _PRIOR_FWHM_MM, grid) for group in groups]


def _find_lateral_ventricles(maps: Volume, atlas_coordinates: Volume, points: np.ndarray) -> np.ndarray:
    """Return the CSF that is continuous with the atlas's lateral ventricles, and one voxel around it.

    This finds the occipital horns, which the atlas almost lacks, and ventricles that are too large for the warp.
    """
    classes = _make_class_table()[warp_labels(load_label_atlas(), atlas_coordinates, maps.grid).values]
    is_csf = maps.values[..., 2] > 0.5
    is_seed = is_csf & (classes == CLASS_LABELS.index(Structure.LATERAL_VENTRICLE))
    is_occipital = (points[..., 1] < _OCCIPITAL_Y_MM) & (np.abs(points[..., 0]) > _OCCIPITAL_X_MM)
    is_reachable = (classes == _WM_INDEX) | is_occipital & (classes == CLASS_LABELS.index(CORTEX))
    components, component_count = ndimage.label(is_seed | is_csf & is_reachable)
    is_connected = np.zeros(component_count + 1, bool)
    is_connected[components[is_seed]] = True
    return reduce_neighborhoods(is_connected[components], np.maximum)


def _separate_csf(maps: Volume, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the CSF fraction of the voxels with these flat `indices`, and the intensity of the rest of each.

    A mixture of white matter and CSF is as bright as grey matter, so the wall of a ventricle would look like caudate.
    A voxel is therefore taken to be a mixture of its darkest and its brightest neighbour.
    """
    image = np.ascontiguousarray(maps.values[..., 3])
    darkest, brightest = (reduce_neighborhoods(image, f).ravel()[indices] for f in (np.minimum, np.maximum))
    intensities, csf = image.ravel()[indices], maps.values.reshape(-1, 4)[indices, 2]
    no_csf, all_csf = _CSF_NEIGHBOR_INTENSITIES
    is_near_csf = ((no_csf - darkest) / (no_csf - all_csf)).clip(0, 1)
    csf = np.maximum(csf, is_near_csf * (1 - intensities / brightest.clip(GM_INTENSITY, WM_INTENSITY)))
    sharpened = np.where(intensities - darkest > brightest - intensities, brightest, darkest)
    sharpened = intensities + _SHARPENING * (sharpened - intensities)
    return csf, sharpened + is_near_csf * (brightest - sharpened)
