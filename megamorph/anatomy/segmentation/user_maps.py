"""Validation and resampling of user-supplied masks and tissue maps."""

from collections.abc import Sequence

import numpy as np

from megamorph.exceptions import ScanError
from megamorph.geometry import Grid, Volume
from megamorph.geometry.interpolation import resample_scalar_volume

_MIN_MASK_ML, _MAX_MASK_ML = 300, 3500
_MIN_DICE = 0.7
_MIN_INTRACRANIAL_LESION_FRACTION = 0.5
_MAX_LESION_FRACTION = 0.6  # of the intracranial volume; more than a hemisphere


def resample_user_mask(mask: Volume, grid: Grid) -> Volume:
    """Return the fraction of each voxel of `grid` that is inside `mask`."""
    fractions = _resample_with_zero_fill(_binarize_mask(mask), grid)
    volume_ml = float(fractions.sum()) * grid.voxel_mm3 / 1000
    if not _MIN_MASK_ML <= volume_ml <= _MAX_MASK_ML:
        raise ScanError(
            f"the supplied mask covers {volume_ml:.0f} ml of the scan, which is not the size of a brain "
            f"({_MIN_MASK_ML} to {_MAX_MASK_ML} ml)"
        )
    return Volume(fractions, grid)


def resample_user_lesions(lesions: Volume, maps: Volume) -> Volume:
    """Return the fraction of each voxel of a segmentation's `maps` that is inside the mask `lesions`, as uint8."""
    mask = _binarize_mask(lesions)
    fractions = _resample_with_zero_fill(mask, maps.grid)
    is_intracranial = maps.values[..., :3].sum(axis=-1, dtype=np.uint16) > 127
    lesion_ml = int(mask.values.sum()) * mask.grid.voxel_mm3 / 1000
    inside_ml, intracranial_ml = np.array([fractions[is_intracranial].sum(), is_intracranial.sum()]) * (
        maps.grid.voxel_mm3 / 1000
    )
    # A lesion of a few voxels can vanish between the voxels of a coarser grid.
    if inside_ml < _MIN_INTRACRANIAL_LESION_FRACTION * lesion_ml - 4 * maps.grid.voxel_mm3 / 1000:
        raise ScanError(
            f"only {inside_ml:.1f} of the supplied lesion mask's {lesion_ml:.1f} ml are inside the skull: it must be "
            "in the scan's native space, and non-zero only in lesions"
        )
    if inside_ml > _MAX_LESION_FRACTION * intracranial_ml:
        raise ScanError(
            f"the supplied lesion mask covers {inside_ml / intracranial_ml:.0%} of the intracranial volume (maximum "
            f"{_MAX_LESION_FRACTION:.0%}): it must be non-zero only in lesions"
        )
    return Volume(np.rint(fractions * 255).astype(np.uint8), maps.grid)


def substitute_user_tissues(maps: Volume, tissues: Sequence[Volume], *, has_user_mask: bool) -> Volume:
    """Replace the tissue channels of the estimated `maps` by `tissues`: grey matter, white matter and optionally CSF.

    Without a CSF map, or with a user's mask, CSF is the remainder of the intracranial volume. With a user's mask, the
    tissues are also limited to it.
    """
    for tissue in tissues:
        minimum, maximum = tissue.values.min(), tissue.values.max()
        if minimum < -0.05 or maximum > 1.05:
            raise ScanError(
                f"a supplied tissue map ranges from {minimum:g} to {maximum:g}, but must contain fractions from 0 to 1"
            )
    supplied = [_resample_with_zero_fill(Volume(each.values.clip(0, 1), each.grid), maps.grid) for each in tissues]
    estimated = [maps.values[..., channel] / np.float32(255) for channel in range(3)]
    _check_overlap("brain", supplied[0] + supplied[1], estimated[0] + estimated[1])
    _check_overlap("white matter", supplied[1], estimated[1])
    intracranial_fraction = estimated[0] + estimated[1] + estimated[2]
    if has_user_mask or len(supplied) == 2:
        supplied[2:] = [(intracranial_fraction - supplied[0] - supplied[1]).clip(0)]
    fractions = np.stack(supplied, -1)
    max_total = intracranial_fraction[..., None] if has_user_mask else 1
    fractions *= np.minimum(max_total / np.maximum(fractions.sum(axis=-1, keepdims=True), 1e-6), 1)
    values = maps.values.copy()
    values[..., :3] = np.rint(fractions * 255)
    return Volume(values, maps.grid)


def _binarize_mask(mask: Volume) -> Volume:
    """Select every non-zero label of an integer-valued `mask`, and threshold any other mask at half its maximum."""
    values = mask.values
    return Volume(values != 0 if np.array_equal(values, np.rint(values)) else values > values.max() / 2, mask.grid)


def _resample_with_zero_fill(volume: Volume, grid: Grid) -> np.ndarray:
    return resample_scalar_volume(Volume(np.pad(volume.values, 1), volume.grid.add_border(1)), grid).values


def _check_overlap(structure: str, supplied: np.ndarray, estimated: np.ndarray) -> None:
    dice = 2 * np.minimum(supplied, estimated).sum() / (supplied.sum() + estimated.sum())
    if not dice >= _MIN_DICE:
        raise ScanError(
            f"the supplied tissue maps overlap only {dice:.0%} of the scan's {structure} (minimum {_MIN_DICE:.0%}): "
            "they must be unmodulated, in the scan's native space, and in the order grey matter, white matter, CSF"
        )
