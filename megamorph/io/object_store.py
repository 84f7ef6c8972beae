"""One interface to the files in a local directory and the objects below an S3, GCS or Azure URL."""

import asyncio
import os
import re
import secrets
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Self

import obstore.store
from obstore.exceptions import AlreadyExistsError, BaseError, PermissionDeniedError, UnauthenticatedError

from megamorph._utils.types import Location
from megamorph.exceptions import MegamorphError
from megamorph.io.paths import is_url, split_url, validate_url

if TYPE_CHECKING:
    from obstore import ObjectMeta  # It exists only in the type stubs.

MAX_CONCURRENT_REQUESTS = 32

# Without one of these, obstore queries the instance metadata service even if AWS_EC2_METADATA_DISABLED is set.
_AWS_CREDENTIAL_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_SKIP_SIGNATURE",
)
_ACCESS_DENIED_STATUS = re.compile(r"status code: (401 Unauthorized|403 Forbidden)")
_STALE_LOCK_SECONDS = 10.0
_CLIENT_CACHE_LOCK = threading.Lock()


class StorageError(MegamorphError):
    """A failure of the file system or the object store, as opposed to a defect in a scan."""


class AccessDeniedError(StorageError):
    """A request that was rejected for lack of permission. The file may or may not exist."""


class ObjectStore:
    """A local directory or a key prefix in a bucket. Object paths are relative to it.

    It is pickled without its client, so each process connects with the credentials of its own environment.
    A missing object is reported by the return value; every other failure raises StorageError.
    `write_guard`, if set, is called before each write or deletion, and may raise to prevent it.
    """

    def __init__(self, location: Location) -> None:
        self.directory = None if is_url(location) else Path(location).expanduser().resolve()
        self.location = str(self.directory) if self.directory else validate_url(os.fspath(location))
        self._bucket_url, self._key_prefix = ("", "") if self.directory else split_url(self.location)
        self.write_guard: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[type[Self], tuple[str], dict[str, object]]:
        return type(self), (self.location,), {"write_guard": self.write_guard}

    def __str__(self) -> str:
        return self.location

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectStore) and self.location == other.location

    def __hash__(self) -> int:
        return hash(self.location)

    @cached_property
    def _client(self) -> obstore.store.ObjectStore:
        """The obstore client. Raises FileNotFoundError if the local directory does not exist."""
        if self.directory is None:
            return _get_bucket_client(self._bucket_url)
        with suppress(NotADirectoryError):
            # Path.is_dir would report a directory that may not be searched as missing.
            if stat.S_ISDIR(self.directory.stat().st_mode):
                return obstore.store.LocalStore(self.directory)
        raise FileNotFoundError(self.location)

    def _get_key(self, path: str) -> str:
        return "/".join(filter(None, (self._key_prefix, path)))

    def _call_write_guard(self) -> None:
        if self.write_guard is not None:
            self.write_guard()

    @contextmanager
    def translate_errors(self, path: str = "") -> Iterator[None]:
        """Convert obstore and OS errors to a StorageError that names the store, or the object `path` in it."""
        try:
            yield
        except (BaseError, OSError) as error:
            location = f"{self}/{path}" if path else str(self)
            if _is_access_denied(error):
                raise AccessDeniedError(f"Access to {location} was denied: {_describe_error(error)}") from None
            raise StorageError(f"Cannot use {location}: {_describe_error(error)}") from None

    def read_object(self, path: str) -> bytes | None:
        """Return the content of an object, or None if it does not exist."""
        with self.translate_errors(path), suppress(FileNotFoundError):
            return bytes(self._client.get(self._get_key(path)).bytes())
        return None

    def read_prefix(self, path: str, n_bytes: int) -> bytes | None:
        """Return up to `n_bytes` from the start of an object, or None if it does not exist."""
        with self.translate_errors(path), suppress(FileNotFoundError):
            # A range request would fail on an empty object.
            chunks = self._client.get(self._get_key(path)).stream(min_chunk_size=n_bytes)
            return bytes(next(iter(chunks), b""))[:n_bytes]
        return None

    def read_objects(self, paths: Sequence[str]) -> list[bytes | None]:
        """Return the content of each object, or None for a missing one. Remote reads are concurrent."""
        if self.directory:
            return [self.read_object(path) for path in paths]
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            return list(pool.map(self.read_object, paths))

    def read_into(self, buffers: Sequence[memoryview], paths: Sequence[str], start: int) -> Iterator[int]:
        """Fill each buffer from offset `start` of its object, and yield the byte count (0 for a missing object)."""
        with self.translate_errors():
            if self.directory:
                # Read lazily, so that each buffer is still in the CPU cache when the caller uses it.
                for buffer, path in zip(buffers, paths, strict=True):
                    yield _read_file_into(buffer, f"{self.location}/{path}", start)
            else:
                with ThreadPoolExecutor(1) as pool:  # The calling thread may already run an event loop.
                    yield from pool.submit(asyncio.run, self._fetch_into(buffers, paths, start)).result()

    async def _fetch_into(self, buffers: Sequence[memoryview], paths: Sequence[str], start: int) -> list[int]:
        semaphore = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)

        async def fetch_range(buffer: memoryview, path: str) -> int:
            async with semaphore:
                try:
                    content = await self._client.get_range_async(self._get_key(path), start=start, length=len(buffer))
                except FileNotFoundError:
                    return 0
            view = memoryview(content)
            buffer[: len(view)] = view
            return len(view)

        return await asyncio.gather(*map(fetch_range, buffers, paths, strict=True))

    def get_metadata(self, path: str) -> ObjectMeta | None:
        """Return an object's size, e_tag and last_modified (by the store's clock), or None if it does not exist."""
        with self.translate_errors(path), suppress(FileNotFoundError):
            return self._client.head(self._get_key(path))
        return None

    def write_object(self, path: str, data: bytes | memoryview) -> None:
        """Replace an object atomically: a reader sees either the old or the new content."""
        self._call_write_guard()
        with self.translate_errors():
            self.create_directory()
            self._client.put(self._get_key(path), data, use_multipart=False)

    def create_object(self, path: str, data: bytes) -> bool:
        """Write an object unless it exists. Of several concurrent callers, exactly one gets True."""
        self._call_write_guard()
        with self.translate_errors(), suppress(AlreadyExistsError):
            if self.directory:
                self.create_directory()
                return _create_file(self.directory / path, data)
            self._client.put(self._get_key(path), data, mode="create")
            return True
        return False

    def create_directory(self) -> None:
        """Create the local directory if it does not exist. A URL needs none."""
        if self.directory:
            try:
                self.directory.mkdir(parents=True, exist_ok=True)
            except FileExistsError, NotADirectoryError:
                raise MegamorphError(f"Cannot create the directory {self}: a file exists on that path.") from None

    def list_objects(self, prefix: str = "") -> dict[str, ObjectMeta]:
        """Return the metadata of every object below `prefix`, keyed by its path relative to `prefix`."""
        key = self._get_key(prefix)
        start = len(key) + 1 if key else 0
        with self.translate_errors(), suppress(FileNotFoundError):
            return {entry["path"][start:]: entry for entry in self._client.list(key or None).collect()}
        return {}

    def is_empty(self) -> bool:
        with self.translate_errors(), suppress(FileNotFoundError):
            return next(iter(self._client.list(self._key_prefix or None, chunk_size=1)), None) is None
        return True

    def delete_object(self, path: str) -> None:
        """Delete an object if it exists."""
        self._call_write_guard()
        with self.translate_errors():
            if self.directory:
                # A killed obstore writer leaves its temporary file, which has the suffix "#1".
                for file in (self.directory / path, self.directory / f"{path}#1"):
                    file.unlink(missing_ok=True)
                return
            with suppress(FileNotFoundError):
                self._client.delete(self._get_key(path))

    def delete_prefix(self, prefix: str) -> None:
        """Delete every object below `prefix`."""
        self._call_write_guard()
        with self.translate_errors(), suppress(FileNotFoundError):
            if self.directory:
                shutil.rmtree(self.directory / prefix)
            elif keys := [self._get_key(f"{prefix}/{path}") for path in self.list_objects(prefix)]:
                self._client.delete(keys)


def _get_bucket_client(bucket_url: str) -> obstore.store.ObjectStore:
    """Return this process's client for a bucket. A change to the credentials in the environment gives a new one."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))
    with _CLIENT_CACHE_LOCK:  # lru_cache alone would let concurrent threads each create a client.
        return _create_bucket_client(bucket_url, tuple(variables))


@lru_cache(maxsize=16)
def _create_bucket_client(bucket_url: str, variables: tuple[tuple[str, str], ...]) -> obstore.store.ObjectStore:
    """Create a client. Unencrypted HTTP is allowed only if an endpoint variable starts with http://."""
    environment = dict(variables)
    has_credentials = any(name in environment for name in _AWS_CREDENTIAL_VARIABLES)
    is_metadata_disabled = environment.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    if bucket_url.startswith("s3:") and is_metadata_disabled and not has_credentials:
        raise StorageError(
            f"Cannot use {bucket_url}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the environment."
        )
    allow_http = any("ENDPOINT" in name and value.startswith("http://") for name, value in variables)
    return obstore.store.from_url(bucket_url, client_options={"allow_http": True} if allow_http else None)


def _create_file(path: Path, data: bytes) -> bool:
    """Create a file atomically with the content `data`, or return False if it exists."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = Path(f"{path}#{secrets.randbits(63)}")  # obstore does not list names that end in # and digits.
    try:
        temporary_path.write_bytes(data)
        try:
            os.link(temporary_path, path)
        except FileExistsError:
            return False
        except OSError:  # FAT, SMB and many FUSE file systems have no hard links, and each uses a different errno.
            return _rename_unless_exists(temporary_path, path)
        return True
    finally:
        temporary_path.unlink(missing_ok=True)


def _rename_unless_exists(source: Path, target: Path) -> bool:
    """Rename `source` to `target` under a lock file, or return False if `target` exists."""
    lock_path = Path(f"{target}#0")
    deadline = time.monotonic() + _STALE_LOCK_SECONDS
    while not target.exists():
        try:
            lock_path.touch(exist_ok=False)
        except FileExistsError:
            if time.monotonic() > deadline:  # The holder of the lock was killed.
                lock_path.unlink(missing_ok=True)
                deadline = time.monotonic() + _STALE_LOCK_SECONDS
            time.sleep(0.01)
            continue
        try:
            if not target.exists():
                source.rename(target)
                return True
        finally:
            lock_path.unlink(missing_ok=True)
    return False


def _read_file_into(buffer: memoryview, path: str, start: int) -> int:
    try:
        with open(path, "rb", buffering=0) as stream:  # noqa: PTH123 (building a Path would double the cost)
            stream.seek(start)
            return stream.readinto(buffer)
    except FileNotFoundError:
        return 0


def _is_access_denied(error: Exception) -> bool:
    # obstore raises GenericError for a denied listing, with the status only in the message.
    is_typed = isinstance(error, PermissionDeniedError | UnauthenticatedError | PermissionError)
    return is_typed or bool(_ACCESS_DENIED_STATUS.search(str(error)))


def _describe_error(error: Exception) -> str:
    """Summarize an error by its first line or HTTP status, and the server's error code.

    The rest of a server's response is dropped, because it can contain the access key.
    """
    message = str(error)
    status = _ACCESS_DENIED_STATUS.search(message)
    summary = status[1] if status else re.split(r"[\n<]", message, maxsplit=1)[0].rstrip(": ")
    code = re.search(r"<Code>(\w+)</Code>", message)
    return f"{summary} ({code[1]})" if code else summary
