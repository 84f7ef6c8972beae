"""Reading of head scans, masks, tissue maps and atlases from a path, a URL or an image in memory."""

import hashlib
import itertools
import math
from dataclasses import dataclass

import numpy as np

from megamorph._utils.types import ImageLike
from megamorph.exceptions import MegamorphError, ScanError
from megamorph.geometry import Grid, Volume
from megamorph.io.images.header import check_head_extent, compute_itk_correction, read_image_header
from megamorph.io.images.source import open_image
from megamorph.io.images.voxels import read_voxels

_MAX_INTERPOLATED_VOXELS = 10_000


@dataclass(frozen=True)
class Scan:
    """A head scan that is ready for processing.

    `volume` is float32, finite, non-negative and in millimeters, with its axes closest to RAS. `original_grid` is the
    grid of the file. `digest` identifies the values and the grid, independently of the file format. `itk_correction`
    maps world coordinates to those that ITK reads from the file, and is None if they agree.
    """

    volume: Volume
    warnings: list[str]
    original_grid: Grid
    digest: str
    itk_correction: np.ndarray | None


def read_scan(image: ImageLike, orientation: str | None = None) -> Scan:
    """Read a head scan, or raise ScanError. `orientation`, such as "LAS", applies only to a file that has none."""
    warnings: list[str] = []
    with open_image(image, warnings=warnings, choose_t1=True) as path:
        header = read_image_header(path, orientation)
        check_head_extent(header.grid)
        volume = read_voxels(header, np.dtype(np.float32))
        warnings += header.warnings
        values = volume.values
        if not math.isfinite(values.min() + values.max()):
            warnings.append(_replace_non_finite_values(values))
        if values.min() == values.max():
            raise ScanError(f"the image is empty: every voxel is {'zero' if values.max() == 0 else values.max()}")
        if values.min() < 0:
            warnings.append(_remove_negative_values(values))
    digest = hashlib.sha256(values.data)
    digest.update(np.rint([*volume.grid.shape, *(volume.grid.affine.ravel() * 1000)]).astype("<i8").data)
    return Scan(volume, warnings, header.grid, digest.hexdigest(), compute_itk_correction(header, header.grid))


def read_volume(image: ImageLike, orientation: str | None = None, *, is_native: bool = True) -> Volume:
    """Read a mask, label map or tissue map, with its axes closest to RAS.

    The data type is kept unless the file scales its values. NaN and infinity become zero. `is_native` is False for an
    image in a template's space, as in `read_image_header`.
    """
    with open_image(image) as path:
        volume = read_voxels(read_image_header(path, orientation, is_native=is_native))
    np.nan_to_num(volume.values, copy=False, posinf=0, neginf=0)
    return volume


def read_image_grid(image: ImageLike) -> Grid:
    """Return the grid of an image in the axis order of its file."""
    with open_image(image) as path:
        return read_image_header(path).grid


def read_label_image(image: ImageLike, *, is_native: bool = False) -> Volume:
    """Read an atlas as int32 labels, or raise if the image does not look like one. See `read_volume`."""
    volume = read_volume(image, is_native=is_native)
    labels = np.rint(volume.values).astype(np.int32)
    # A scan may have integer values too, but few of its voxels equal their neighbors.
    equal_neighbor_count = max(
        np.count_nonzero((np.diff(labels, axis=axis, append=0) == 0) & (labels != 0)) for axis in range(3)
    )
    if np.abs(labels - volume.values).max() > 0.01 or equal_neighbor_count <= np.count_nonzero(labels) / 4:
        raise MegamorphError("An atlas must have one integer for each region, and 0 elsewhere. This image does not.")
    return Volume(labels, volume.grid)


def _replace_non_finite_values(values: np.ndarray) -> str:
    """Replace NaN and infinity in place, and return a warning.

    Isolated voxels get the median of their neighbors. Large regions lie outside the field of view, and become zero.
    """
    is_non_finite = ~np.isfinite(values)
    n_non_finite = np.count_nonzero(is_non_finite)
    is_isolated = np.isinf(values) if n_non_finite > _MAX_INTERPOLATED_VOXELS else is_non_finite
    values[is_non_finite] = 0
    if np.count_nonzero(is_isolated) <= _MAX_INTERPOLATED_VOXELS:
        offsets = np.concatenate([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
        neighbors = (np.argwhere(is_isolated)[:, None] + offsets).clip(0, np.array(values.shape) - 1)
        values[is_isolated] = np.median(values[tuple(neighbors.T)], axis=0)
    return f"{n_non_finite:,} voxels were NaN or infinite and were replaced"


def _remove_negative_values(values: np.ndarray) -> str:
    """Make `values` non-negative in place, and return a warning.

    An offset of the whole image is subtracted. Ringing and padding around a true zero are clipped.
    """
    sample = values[::2, ::2, ::2]
    unpadded = sample[sample > sample.min()]  # The minimum may be a padding value.
    corners = [values[block] for block in itertools.product((slice(4), slice(-4, None)), repeat=3)]
    # With an offset, the histogram is continuous from the minimum; with padding, it has a gap above the minimum.
    is_continuous = np.count_nonzero(unpadded < sample.min() / 2) > 0.001 * unpadded.size
    if np.percentile(corners, 75) < 0 and (is_continuous or np.count_nonzero(unpadded < 0) > 0.1 * unpadded.size):
        offset = np.percentile(sample, 0.1)
        values -= offset
        warning = f"the background was negative, so {-offset:.4g} was added to every voxel"
    elif values.max() <= 0 or -unpadded[unpadded < 0].sum() > 0.25 * unpadded[unpadded > 0].sum():
        raise ScanError("much of the image is negative, so it is not a magnitude T1 scan")
    else:
        warning = "negative values were set to zero"
    np.maximum(values, 0, out=values)
    return warning
