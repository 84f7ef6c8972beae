"""Operations on a single file at a path or a URL."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from megamorph._utils.types import Location
from megamorph.exceptions import MegamorphError, ScanError
from megamorph.io.object_store import ObjectStore
from megamorph.io.paths import is_url, validate_url


def _split_location(location: Location) -> tuple[ObjectStore, str]:
    """Return the store that contains a file, and the file's name in it."""
    if not is_url(location):
        return ObjectStore(Path(location).parent), Path(location).name
    parent, _, name = validate_url(os.fspath(location)).rpartition("/")
    if not is_url(parent):
        raise MegamorphError(f"{location} is a bucket; a file name is required.")
    return ObjectStore(parent), name


def is_directory(location: Location) -> bool:
    """Return whether `location` is a local directory, or a URL with objects below it."""
    return not ObjectStore(location).is_empty() if is_url(location) else Path(location).is_dir()


def check_not_an_input(output: Location, *inputs: Location | None) -> None:
    """Raise if writing `output` would overwrite one of `inputs`."""
    path = Path(output)
    for other in filter(None, inputs):
        if other == output or (path.exists() and Path(other).exists() and path.samefile(other)):
            raise MegamorphError(f"{output} is also an input, and would be overwritten. Give the output another name.")


def read_file_prefix(location: Location, n_bytes: int) -> bytes | None:
    """Return up to `n_bytes` from the start of a file, or None if there is no such file.

    Raises StorageError if an object store rejects the request, and ScanError if the file system does.
    """
    if is_url(location):
        store, name = _split_location(location)
        return store.read_prefix(name, n_bytes)
    try:
        with Path(location).open("rb") as stream:
            return stream.read(n_bytes)
    except PermissionError as error:
        raise _make_access_error(location, error) from None
    except OSError:
        return None


def get_file_signature(location: str) -> str | None:
    """Return a value that changes when the file or directory does, or None if it does not exist.

    Raises StorageError if an object store rejects the request, and ScanError if the file system does.
    """
    if is_url(location):
        return _get_url_signature(location)
    try:
        status = Path(location).stat()
    except FileNotFoundError, NotADirectoryError:
        return None
    except OSError as error:
        raise _make_access_error(location, error) from None
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _get_url_signature(url: str) -> str | None:
    store, name = _split_location(url)
    if (metadata := store.get_metadata(name)) is not None:
        return str(metadata["e_tag"])
    e_tags = sorted((path, entry["e_tag"]) for path, entry in ObjectStore(url).list_objects().items())
    return hashlib.sha256(repr(e_tags).encode()).hexdigest() if e_tags else None


def _make_access_error(location: Location, error: OSError) -> ScanError:
    return ScanError(f"{location}: the file cannot be accessed: {error.strerror}")


def write_file(location: Location, data: bytes) -> None:
    """Create or replace a file atomically."""
    store, name = _split_location(location)
    if store.directory and (store.directory / name).is_dir():
        raise MegamorphError(f"{location} is a directory; a file name is required.")
    store.write_object(name, data)


def download_file(url: str, path: Path) -> None:
    """Copy the object at `url` to `path`, or do nothing if it does not exist."""
    store, name = _split_location(url)
    if (data := store.read_object(name)) is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


@contextmanager
def open_local_copy(
    location: Location, *, find_companions: Callable[[Path], Iterable[str]] | None = None
) -> Iterator[Path]:
    """Yield a local path with the name and content of `location`. The path does not exist if `location` does not.

    For a URL, `find_companions` receives the downloaded file and yields the relative paths of other files to
    download beside it. Each is downloaded before the next is requested.
    """
    if not is_url(location):
        yield Path(location)
        return
    store, name = _split_location(location)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, name)
        download_file(f"{store}/{name}", path)
        if find_companions and path.exists():
            for companion in find_companions(path):
                download_file(f"{store}/{companion}", Path(directory, companion))
        try:
            yield path
        except MegamorphError as error:
            error.args = (str(error).replace(directory, store.location),)  # Name the URL, not the temporary copy.
            raise


@contextmanager
def open_output_file(location: Location) -> Iterator[Path]:
    """Yield a temporary path to write to, and copy it to `location` if the block raises no exception."""
    with tempfile.TemporaryDirectory() as directory:
        temporary_path = Path(directory, _split_location(location)[1])
        yield temporary_path
        write_file(location, temporary_path.read_bytes())
