"""Reading of maps that already share one space: volumes, single slices, and values on the vertices of a surface."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np

from megamorph.exceptions import MegamorphError, ScanError
from megamorph.geometry import Grid, Volume
from megamorph.geometry.smoothing import smooth_volume
from megamorph.io.images.formats import is_gifti, is_mgh
from megamorph.io.images.header import MAX_VOXELS, load_mgh_image, read_image_header
from megamorph.io.images.source import open_image
from megamorph.io.images.voxels import read_voxels, reorient_grid

_POSITION_TOLERANCE_MM = 0.05
_SPACE_SAMPLE_SIZE = 25
_MAX_VOLUME_AXIS_LENGTH = 4096
_MESH_INTENTS = {nib.nifti1.intent_codes.code[name] for name in ("pointset", "triangle", "node index")}


@dataclass(frozen=True)
class SurfaceSpace:
    """A surface mesh, identified only by its number of vertices."""

    n_vertices: int


type MapSpace = Grid | SurfaceSpace


class EmptyMapError(ScanError):
    """A valid file with a constant value, which indicates that the program that wrote it failed."""


def find_common_space(files: Sequence[str], orientation: str | None) -> MapSpace:
    """Return the space of the majority of a sample of `files`, so that one outlier cannot determine it."""
    spaces, errors = [], []
    for file in files[:: math.ceil(len(files) / _SPACE_SAMPLE_SIZE)]:
        try:
            spaces.append(_read_space(file, orientation))
        except ScanError as error:
            errors.append(error)
    if not spaces:
        raise MegamorphError(f"the maps cannot be read: {errors[0]}")
    votes = Counter(index for index, space in enumerate(spaces) for other in spaces if is_same_space(space, other))
    index, vote_count = votes.most_common(1)[0]
    if 2 * vote_count < len(spaces):
        raise MegamorphError(
            "the maps are not in one space: most differ in their grids. Provide maps that were warped to a template, "
            "or use `images` for images in each participant's native space"
        )
    return spaces[index]


def is_same_space(first: MapSpace, second: MapSpace) -> bool:
    """Return whether two surfaces have the same vertex count, or two grids have the same voxel positions."""
    if isinstance(first, Grid) and isinstance(second, Grid):
        max_offset_mm = (np.abs(first.affine - second.affine) @ [*first.shape, 1]).max()
        return first.shape == second.shape and bool(max_offset_mm < _POSITION_TOLERANCE_MM)
    return isinstance(first, SurfaceSpace) and isinstance(second, SurfaceSpace) and first == second


def read_map_vector(
    file: str, space: MapSpace, *, orientation: str | None = None, fwhm_mm: float | None = None
) -> np.ndarray:
    """Read a map in `space` as a float32 vector, with zero for NaN and infinity. `fwhm_mm` smooths a volume."""
    file_space: MapSpace
    with open_image(file) as path:
        if (values := _read_surface_values(path)) is not None:
            file_space = SurfaceSpace(values.size)
        else:
            volume = read_voxels(read_image_header(path, orientation, is_native=False))
            values, file_space = volume.values, volume.grid
    if not is_same_space(file_space, space):
        raise ScanError(f"{file}: the map has {_format_space(file_space)}, but the others have {_format_space(space)}")
    values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    if values.min() == values.max():
        raise EmptyMapError(f"{file}: the map is empty: every value is {values.max():g}")
    if fwhm_mm and isinstance(file_space, Grid):
        values = smooth_volume(Volume(values, file_space), fwhm_mm).values
    return values.ravel()


def _format_space(space: MapSpace) -> str:
    if isinstance(space, SurfaceSpace):
        return f"{space.n_vertices:,} vertices"
    shape, size, center = ([f"{value:.5g}" for value in row] for row in (space.shape, space.voxel_mm, space.center))
    return f"{' x '.join(shape)} voxels of {' x '.join(size)} mm around ({', '.join(center)})"


def _read_space(file: str, orientation: str | None) -> MapSpace:
    with open_image(file) as path:
        if (values := _read_surface_values(path)) is not None:
            return SurfaceSpace(values.size)
        return reorient_grid(read_image_header(path, orientation, is_native=False).grid)


def _read_surface_values(path: Path) -> np.ndarray | None:
    """Return one value for each vertex, or None if `path` is not a surface file."""
    if not path.is_file():
        return None
    if is_gifti(path.name):
        return _read_gifti_values(path)
    if is_mgh(path.name):
        with suppress(Exception):  # Any defect is reported when the file is read as a volume.
            proxy = load_mgh_image(path).dataobj
            shape = proxy.shape
            # FreeSurfer stores a surface as one row, which it may fold to keep each axis under 32,768 values.
            is_row = shape[1] == 1 and (shape[2] == 1 or shape[0] > _MAX_VOLUME_AXIS_LENGTH)
            if is_row and len(shape) == 3 and np.prod(shape, dtype=np.int64) <= MAX_VOXELS:
                return np.asarray(proxy).ravel(order="F")
    return None


def _read_gifti_values(path: Path) -> np.ndarray:
    data_arrays = nib.GiftiImage.from_filename(path).darrays
    arrays: list[np.ndarray] = [array.data.squeeze() for array in data_arrays if array.intent not in _MESH_INTENTS]
    if len(arrays) != 1 or arrays[0].ndim != 1:
        shapes = [array.shape for array in arrays]
        raise ScanError(f"the file must contain one value for each vertex, but has arrays of shapes {shapes}")
    return arrays[0]
