"""Locations: local paths and object-store URLs. Nothing here opens a file or a connection."""

import os
import posixpath
from pathlib import Path
from urllib.parse import unquote, urlsplit

from megamorph._utils.types import Location
from megamorph.exceptions import MegamorphError

_URL_SCHEMES = ("s3", "gs", "az")


def is_url(location: Location) -> bool:
    return "://" in os.fspath(location)


def validate_url(url: str) -> str:
    """Return `url` without trailing slashes, or raise if it is not a plain object-store URL."""
    parts = urlsplit(url)
    if "@" in parts.netloc or parts.query:
        # The URL is not quoted, because it may contain a secret.
        raise MegamorphError("A URL must not contain credentials or a query. Set credentials in the environment.")
    if parts.scheme not in _URL_SCHEMES or not parts.netloc:
        raise MegamorphError(f"{url} is not a URL of the form s3://bucket/..., gs://bucket/... or az://container/...")
    return url.rstrip("/")


def split_url(url: str) -> tuple[str, str]:
    """Split `url` into the URL of its bucket and a key prefix, with ".." and percent escapes resolved."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}", unquote(posixpath.normpath(parts.path or "/")).strip("/")


def join_location(directory: Location, name: str) -> str:
    """Return the location of the file `name` in a local directory or below a URL."""
    return f"{os.fspath(directory).rstrip('/')}/{name}" if is_url(directory) else str(Path(directory, name))


def get_file_name(location: str) -> str:
    """Return the last component of a slash-separated path or URL."""
    return location.rpartition("/")[2]


def get_parent(location: str) -> str:
    """Return a slash-separated path or URL without its last component."""
    return location.rpartition("/")[0]


def get_top_directory(relative_path: str) -> str:
    """Return the first component of a slash-separated relative path."""
    return relative_path.partition("/")[0]


def to_absolute_location(location: Location) -> str:
    """Return a form of `location` that is independent of the working directory.

    A symbolic link in the last component is not resolved, because its name may be a scan ID.
    """
    if is_url(location):
        return os.fspath(location).rstrip("/")
    path = Path(os.path.expanduser(location))  # noqa: PTH111 (Path raises for a name such as "~$table.xlsx")
    return os.path.realpath(path) if path.name in ("", "..") else str(Path(os.path.realpath(path.parent), path.name))
