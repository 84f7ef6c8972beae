"""Access to any supported image source as a local file: a path, a URL, a DICOM series or an image in memory."""

import html
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

import nibabel as nib
from nibabel.openers import ImageOpener
from nibabel.spatialimages import SpatialImage

from megamorph._utils.types import ImageLike
from megamorph.exceptions import MegamorphError, ScanError
from megamorph.io.files import get_file_signature, open_local_copy
from megamorph.io.images.dicom import convert_series, select_series
from megamorph.io.images.formats import get_paired_file, is_gifti, replace_pair_extension
from megamorph.io.paths import is_url

_GIFTI_EXTERNAL_FILE = re.compile(rb"""ExternalFileName\s*=\s*(["'])(.*?)\1""")


@contextmanager
def open_image(image: ImageLike, *, warnings: list[str] | None = None, choose_t1: bool = False) -> Iterator[Path]:
    """Yield a local file that nibabel can load, and report a failure to read it as a ScanError that names `image`.

    An image in memory is saved to a temporary file, so that it passes the same checks. A DICOM file or directory is
    converted to NIfTI: `choose_t1` allows a directory with several series, and choices are appended to `warnings`.
    """
    warnings = [] if warnings is None else warnings
    name = "the image in memory" if isinstance(image, SpatialImage) else os.fspath(image)
    try:
        with ExitStack() as stack:
            if isinstance(image, SpatialImage):
                path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "image.nii")
                nib.save(image, path)
            elif series := select_series(name, warnings, choose_t1=choose_t1):
                path = convert_series(series, Path(stack.enter_context(tempfile.TemporaryDirectory())), warnings)
            else:
                path = stack.enter_context(open_local_copy(image, find_companions=_find_companions))
            with _translate_read_errors():
                yield path
    except ScanError as error:
        raise ScanError(f"{name}: {str(error).removeprefix(f'{name}: ')}") from error.__cause__


def get_image_signature(location: str) -> str | None:
    """Return a value that changes when any file of an image does, or None if a required file is missing."""
    signature, paired_file = get_file_signature(location), get_paired_file(location)
    if not (signature and paired_file):
        return signature
    if (paired_signature := get_file_signature(paired_file)) is None:
        return None
    # SPM's sidecar is optional, and without permission to list, S3 would deny a request for a missing one.
    sidecar_signature = None if is_url(location) else get_file_signature(replace_pair_extension(location, "mat"))
    return "+".join(filter(None, (signature, paired_signature, sidecar_signature)))


@contextmanager
def _translate_read_errors() -> Iterator[None]:
    try:
        yield
    except MegamorphError:
        raise
    except PermissionError as error:
        raise ScanError(f"{error.filename} cannot be accessed: {error.strerror}") from None
    except Exception as error:  # The formats and decompressors raise exceptions with no common base class.
        raise ScanError(f"the file is truncated, damaged or not an image ({error})") from error


def _find_companions(path: Path) -> Iterator[str]:
    """Yield the relative paths of the other files that make up the image `path`."""
    if paired_name := get_paired_file(path.name):
        yield paired_name
        # Only Analyze uses SPM's sidecar. Without permission to list, S3 would deny a request for a missing one.
        if not any(pair_class.path_maybe_image(path)[0] for pair_class in (nib.Nifti1Pair, nib.Nifti2Pair)):
            yield replace_pair_extension(path.name, "mat")
    elif is_gifti(path.name):
        yield from _find_gifti_data_files(path)


def _find_gifti_data_files(path: Path) -> list[str]:
    """Return the external data files of a GIFTI file, except those outside its directory."""
    with suppress(Exception), ImageOpener(str(path)) as stream:  # A damaged file is reported when it is parsed.
        names = {html.unescape(name.decode()) for _, name in _GIFTI_EXTERNAL_FILE.findall(stream.read())}
        paths = [PurePosixPath(name) for name in sorted(names) if name]
        return [str(file) for file in paths if not file.is_absolute() and ".." not in file.parts]
    return []
