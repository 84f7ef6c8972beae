"""Listing of a dataset directory on disk or in an object store."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from megamorph.io.images.formats import deduplicate_pairs, get_image_stem
from megamorph.io.object_store import ObjectStore
from megamorph.io.paths import get_file_name, is_url


class DatasetDirectory:
    """A directory whose files are listed by relative path, without hidden files. `directory / file` is a location.

    `denied_directories` collects the local directories that could not be searched for lack of permission.
    """

    def __init__(self, location: str) -> None:
        self.location = location
        self.name = get_file_name(location)
        self.denied_directories: set[str] = set()

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, file: str) -> str:
        return f"{self.location}/{file}"

    @cached_property
    def all_files(self) -> list[str]:
        """The sorted files at any depth. Symbolic links are followed, and each directory is visited once."""
        if is_url(self.location):
            return sorted(file for file in ObjectStore(self.location).list_objects() if "/." not in f"/{file}")
        files: list[str] = []
        visited = set()
        for parent, subdirectories, names in os.walk(self.location, onerror=self._record_denial, followlinks=True):
            if (real_path := os.path.realpath(parent)) in visited:
                subdirectories.clear()
                continue
            visited.add(real_path)
            subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
            prefix = f"{parent}/"[len(self.location) + 1 :]
            files += [prefix + name for name in names if not name.startswith(".")]
        return sorted(files)

    def find_files(self, *patterns: str) -> list[str]:
        """Return the sorted paths that match any of the glob `patterns`, in which "*" stays within one component."""
        if not is_url(self.location):
            return sorted(file for pattern in patterns for file in self._match_local_paths("", pattern.split("/")))
        return [
            file
            for file in self.all_files
            if any(file.count("/") == pattern.count("/") and fnmatchcase(file, pattern) for pattern in patterns)
        ]

    def find_images(self, *patterns: str) -> list[str]:
        """Return one file for each image that matches `patterns`, or for every image if there are no patterns."""
        files = self.find_files(*patterns) if patterns else self.all_files
        return deduplicate_pairs(filter(get_image_stem, files))

    def _match_local_paths(self, prefix: str, components: list[str]) -> Iterator[str]:
        """Yield the paths below `prefix` that match. The glob module would not report a denied directory."""
        pattern, *remaining = components
        parent = Path(self.location, prefix)
        try:
            if "*" in pattern:
                entries = os.listdir(parent)  # noqa: PTH208 (only the names are needed)
                names = [name for name in entries if not name.startswith(".") and fnmatchcase(name, pattern)]
            else:
                (parent / pattern).lstat()
                names = [pattern]
        except OSError as error:
            error.filename = str(parent)
            self._record_denial(error)
            return
        for name in names:
            yield from self._match_local_paths(f"{prefix}{name}/", remaining) if remaining else [prefix + name]

    def _record_denial(self, error: OSError) -> None:
        if isinstance(error, PermissionError):
            self.denied_directories.add(error.filename)
