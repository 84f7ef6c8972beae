"""File-name conventions of the supported image formats."""

import re
from collections.abc import Iterable

_IMAGE_SUFFIXES = (".nii.gz", ".nii", ".mgz", ".mgh", ".mnc.gz", ".mnc", ".hdr.gz", ".hdr", ".img.gz", ".img")
_PAIR_SUFFIX = re.compile(r"\.(hdr|img)(\.gz)?$", re.IGNORECASE)


def get_image_stem(name: str) -> str | None:
    """Return a file name without its volume-image suffix, or None if it has no such suffix."""
    return next((name[: -len(suffix)] for suffix in _IMAGE_SUFFIXES if name.lower().endswith(suffix)), None)


def is_gzipped(name: str) -> bool:
    return name.lower().endswith((".gz", ".mgz"))


def is_mgh(name: str) -> bool:
    return name.lower().endswith((".mgh", ".mgz"))


def is_gifti(name: str) -> bool:
    return name.lower().endswith((".gii", ".gii.gz"))


def get_paired_file(name: str) -> str | None:
    """Return the other file of a .hdr/.img pair, or None if `name` is in another format."""
    match = _PAIR_SUFFIX.search(name)
    return match and replace_pair_extension(name, "img" if match[1].lower() == "hdr" else "hdr")


def replace_pair_extension(name: str, extension: str) -> str:
    """Replace "hdr" or "img" by `extension`, keeping upper case and a trailing .gz as nibabel does."""
    return _PAIR_SUFFIX.sub(
        lambda match: f".{extension.upper() if match[1].isupper() else extension}{match[2] or ''}", name
    )


def deduplicate_pairs(files: Iterable[str]) -> list[str]:
    """Keep one file, the later, of each .hdr/.img pair."""
    return list({_PAIR_SUFFIX.sub("", file): file for file in files}.values())
