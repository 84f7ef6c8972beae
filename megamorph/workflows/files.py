"""The files that commands read and write outside a study, and their protection from being overwritten."""

import json
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph._utils.types import Location
from megamorph.exceptions import MegamorphError
from megamorph.io.files import open_output_file
from megamorph.io.object_store import ObjectStore
from megamorph.io.tables.write import check_table_name, write_table
from megamorph.storage.model_file import read_model_file
from megamorph.storage.records import hash_values

if TYPE_CHECKING:
    from obstore import ObjectMeta

_LEDGER_DIRECTORY = ".megamorph"


@dataclass(frozen=True)
class OutputGuard:
    """Lets a command replace only the files in `directory` that it wrote itself, and that are unmodified.

    `command` is a JSON value that identifies the command. Its ledger, in `.megamorph/`, has the signature of each file
    that it wrote. Files are given as relative `names`, or as glob `patterns` if their names are not known in advance.
    """

    directory: Location
    command: Sequence[object]
    names: Sequence[str] = ()
    patterns: Sequence[str] = ()
    overwrite: bool = False

    @classmethod
    def for_file(cls, location: Location, command: Sequence[object], *, overwrite: bool) -> Self:
        directory, name = posixpath.split(os.fspath(location))
        return cls(directory or ".", [*command, name], [name], overwrite=overwrite)

    def check(self) -> None:
        """Raise if any of the files exists and may not be replaced. Call this before any long work."""
        self._check_signatures(self._read_signatures())

    def list_own_files(self) -> set[str]:
        """Return the files that exist as this command wrote them."""
        return self._find_own_files(self._read_signatures())

    @contextmanager
    def protect(self) -> Iterator[None]:
        """Check the files, and record those that the block writes."""
        initial_signatures = self._read_signatures()
        self._check_signatures(initial_signatures)
        own_files, pending_keys = self._find_own_files(initial_signatures), {*self.names, *self.patterns}
        if own_files == initial_signatures.keys():
            # An entry without a signature matches any content, so that a killed command can be repeated.
            self._write_ledger(self._read_ledger() | dict.fromkeys(pending_keys))
        try:
            yield
        finally:
            ledger = {key: signature for key, signature in self._read_ledger().items() if key not in pending_keys}
            for name, signature in self._read_signatures().items():
                if name in own_files or signature != initial_signatures.get(name):
                    ledger[name] = signature
            self._write_ledger(ledger)

    def _check_signatures(self, signatures: dict[str, str]) -> None:
        if not self.overwrite and (foreign_files := sorted(signatures.keys() - self._find_own_files(signatures))):
            raise MegamorphError(
                f"In {os.fspath(self.directory)!r}, these files exist and are not this command's unmodified output: "
                f"{format_list(foreign_files)}. Write elsewhere, or replace them with `overwrite=True`."
            )

    def _find_own_files(self, signatures: dict[str, str]) -> set[str]:
        ledger = self._read_ledger()
        pending_patterns = [key for key, signature in ledger.items() if signature is None and "*" in key]
        return {
            name
            for name, signature in signatures.items()
            if ledger.get(name, "") in (signature, None) or any(fnmatchcase(name, key) for key in pending_patterns)
        }

    def _read_signatures(self) -> dict[str, str]:
        """Return a signature of each existing file. An empty one, which may reserve a name, counts as absent."""
        store, names = ObjectStore(self.directory), set(self.names)
        if store.directory is None:
            return {
                name: str(metadata["e_tag"])
                for name, metadata in self._list_remote_objects(store).items()
                if metadata["size"] and (name in names or any(fnmatchcase(name, key) for key in self.patterns))
            }
        signatures = {}
        with store.translate_errors():
            for pattern in self.patterns:
                names |= {path.relative_to(store.directory).as_posix() for path in store.directory.glob(pattern)}
            for name in names:
                with suppress(FileNotFoundError, NotADirectoryError):
                    if (status := (store.directory / name).stat()).st_size:
                        signatures[name] = f"{status.st_size}:{status.st_mtime_ns}"  # Both survive a move.
        return signatures

    def _list_remote_objects(self, store: ObjectStore) -> dict[str, ObjectMeta]:
        if self.patterns or len(self.names) != 1:
            return store.list_objects()
        metadata = store.get_metadata(self.names[0])  # The file's directory may be a whole bucket.
        return {} if metadata is None else {self.names[0]: metadata}

    @property
    def _ledger_path(self) -> str:
        return f"{_LEDGER_DIRECTORY}/{hash_values(*self.command)}"

    def _read_ledger(self) -> dict[str, str | None]:
        with suppress(ValueError, TypeError):
            return dict(json.loads(ObjectStore(self.directory).read_object(self._ledger_path) or b"{}"))
        return {}

    def _write_ledger(self, ledger: dict[str, str | None]) -> None:
        ObjectStore(self.directory).write_object(self._ledger_path, json.dumps(ledger, sort_keys=True).encode())


def identify_study(study: ObjectStore, output_location: Location) -> str:
    """Return a name for `study` in an OutputGuard's `command`, which is unchanged if it moves with its outputs."""
    output_directory = ObjectStore(output_location).directory
    if study.directory is None or output_directory is None:
        return str(study)
    # The manifest of a scratch copy is a link into the original study.
    return os.path.relpath((study.directory / "rows/zarr.json").resolve().parent.parent, output_directory)


def check_table_output(
    location: Location, inputs: Iterable[object], command: Sequence[object], *, overwrite: bool
) -> OutputGuard:
    """Return the guard of an output table, after checking it.

    Raise if `location` is not a table's name, or is a path in `inputs`, which may hold lists of paths and None.
    """
    candidates = [item for value in inputs for item in (value if isinstance(value, list) else [value])]
    check_table_name(location, *(item for item in candidates if isinstance(item, str | os.PathLike)))
    guard = OutputGuard.for_file(location, command, overwrite=overwrite)
    guard.check()
    return guard


def write_table_output(table: pd.DataFrame, location: Location, *, missing_value: str = "n/a") -> None:
    """Write `table` atomically to a path or URL."""
    with open_output_file(location) as path:
        write_table(table, path, missing_value=missing_value)


def read_model_description(location: Location) -> dict[str, Any]:
    """Return what a saved model was trained on and how well it performed, without importing its estimator."""
    description, _ = read_model_file(location)
    return description
