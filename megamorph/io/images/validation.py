"""Checks of a scan that need only its header and file metadata."""

import math
import os
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path

from megamorph.exceptions import ScanError
from megamorph.geometry import Grid
from megamorph.io.files import get_file_signature
from megamorph.io.images.dicom import is_dicom, require_dicom_extra
from megamorph.io.images.formats import get_image_stem, get_paired_file, is_gzipped
from megamorph.io.images.header import ImageHeader, check_head_extent, read_image_header
from megamorph.io.images.read import read_scan
from megamorph.io.images.source import open_image
from megamorph.io.images.voxels import MAX_TRAILER_BYTES
from megamorph.io.object_store import AccessDeniedError
from megamorph.io.paths import is_url

_THICK_SLICE_MM = 2.5
_MIN_BRAIN_EXTENT_MM = 110


@dataclass(frozen=True)
class ScanInspection:
    """The result of `inspect_scan`.

    `error` is the reason that the scan would be rejected. `grid` is None if the header was not read. Scans with an
    equal `content_key` are copies of one image.
    """

    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    grid: Grid | None = None
    content_key: Hashable = None


def check_file_access(location: str) -> str | None:
    """Return a message if an image file, or the other file of its pair, is missing or denied; otherwise None.

    A store that cannot be reached raises StorageError, because that is not a property of one file.
    """
    for file in filter(None, (location, get_paired_file(location))):
        try:
            if get_file_signature(file) is None:
                return f"{file}: the file is missing"
        except (AccessDeniedError, ScanError) as error:
            return str(error)
    return None


def inspect_scan(location: str, orientation: str | None) -> ScanInspection:
    """Check a scan's header and file length. DICOM series are not converted, and remote files are not downloaded."""
    if is_url(location):
        return ScanInspection(check_file_access(location), content_key=location)
    path = Path(location)
    try:
        if not get_image_stem(path.name) and (path.is_dir() or is_dicom(location)):
            require_dicom_extra()
            return ScanInspection(content_key=path.resolve())
        with open_image(path) as file:
            header = read_image_header(file, orientation)
            check_head_extent(header.grid)
            content_key, is_complete = _identify_content(header)
        if not is_complete:
            read_scan(path, orientation)  # A multi-member gzip file also looks truncated, so only reading can tell.
    except ScanError as error:
        return ScanInspection(str(error))
    return ScanInspection(None, [*header.warnings, *_get_grid_warnings(header.grid)], header.grid, content_key)


def _identify_content(header: ImageHeader) -> tuple[Hashable, bool]:
    """Return a key for the file's content, and whether the file has its full length.

    A gzip file ends with its checksum and uncompressed length. Any other file is identified by its inode.
    """
    proxy, file = header.image.dataobj, header.image.file_map["image"].filename
    with Path(file).open("rb") as stream:
        status = os.fstat(stream.fileno())
        inode = (status.st_dev, status.st_ino)
        if not hasattr(proxy, "offset"):  # MINC has no fixed data offset.
            return inode, True
        expected_bytes = int(proxy.offset) + math.prod(header.grid.shape) * proxy.dtype.itemsize
        if not is_gzipped(file):
            return inode, status.st_size >= expected_bytes
        stream.seek(-8, os.SEEK_END)
        trailer = stream.read()
    is_complete = 0 <= int.from_bytes(trailer[4:], "little") - expected_bytes <= MAX_TRAILER_BYTES
    return (trailer, status.st_size) if is_complete else inode, is_complete


def _get_grid_warnings(grid: Grid) -> list[str]:
    spacing = grid.voxel_mm
    warnings = []
    if spacing.max() > max(_THICK_SLICE_MM, 2 * spacing.min()):
        warnings.append("the slices are thick")
    if grid.extent_mm.min() < _MIN_BRAIN_EXTENT_MM:
        warnings.append("the field of view may not contain a whole brain")
    return warnings
