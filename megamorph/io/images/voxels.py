"""Reading of an image's voxels into a C-ordered array with its axes closest to RAS."""

import math
from pathlib import Path

import numpy as np
from isal import igzip
from nibabel.arrayproxy import ArrayProxy
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

from megamorph.exceptions import ScanError
from megamorph.geometry import Grid, Volume
from megamorph.io.images.formats import is_gzipped
from megamorph.io.images.header import ImageHeader

MAX_TRAILER_BYTES = 2**24  # MGZ stores its processing history after the voxels.

_MAX_GZIP_RATIO = 1032


def reorient_grid(grid: Grid) -> Grid:
    """Return `grid` with its axes permuted and flipped to be closest to RAS."""
    axis_transform = io_orientation(grid.affine)
    shape = np.array(grid.shape)[np.argsort(axis_transform[:, 0])]
    return Grid(tuple(shape), grid.affine @ inv_ornt_aff(axis_transform, grid.shape))


def read_voxels(header: ImageHeader, dtype: np.dtype | None = None) -> Volume:
    """Read the voxels onto `reorient_grid(header.grid)`.

    If `dtype` is None, the result has the stored data type, or float32 if the file scales its values.
    """
    stored, slope, intercept = _read_unscaled_voxels(header)
    is_scaled = (slope, intercept) != (1, 0)
    if dtype is None:
        dtype = np.dtype(np.float32) if is_scaled else stored.dtype.newbyteorder("=")
    reoriented = apply_orientation(stored.reshape(header.grid.shape), io_orientation(header.grid.affine))
    values = np.empty(reoriented.shape, dtype)
    # Files are in Fortran order. Transposing one slab at a time stays in the CPU cache, and is several times faster.
    axis = int(np.abs(reoriented.strides[:2]).argmax())
    for source, target in zip(np.moveaxis(reoriented, axis, 0), np.moveaxis(values, axis, 0), strict=True):
        target[...] = source
    if is_scaled:
        values *= slope
        values += intercept
    return Volume(values, reorient_grid(header.grid))


def _read_unscaled_voxels(header: ImageHeader) -> tuple[np.ndarray, float, float]:
    """Return the stored values, and the slope and intercept that scale them."""
    proxy = header.image.dataobj
    if not isinstance(proxy, ArrayProxy):  # MINC scales each slice separately.
        return np.asarray(proxy), 1, 0
    file = header.image.file_map["image"].filename
    n_bytes = math.prod(header.grid.shape) * proxy.dtype.itemsize
    if n_bytes > Path(file).stat().st_size * (_MAX_GZIP_RATIO if is_gzipped(file) else 1):
        raise ScanError(f"the file is truncated: it is too small for {n_bytes:,} bytes of voxels")
    with (igzip.open if is_gzipped(file) else open)(file, "rb") as stream:
        stream.seek(int(proxy.offset))
        content = stream.read(n_bytes)
        stream.read(MAX_TRAILER_BYTES)  # gzip verifies its checksum only at the end, which nibabel never reaches.
    if len(content) < n_bytes:
        raise ScanError(f"the file is truncated: it has {len(content):,} of {n_bytes:,} bytes of voxels")
    stored = np.frombuffer(content, proxy.dtype).reshape(header.grid.shape, order="F")
    return stored, float(proxy.slope), float(proxy.inter)
