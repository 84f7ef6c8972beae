"""The model file: a ZIP archive of one JSON document and NumPy arrays. Reading it executes no code."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from megamorph._utils.types import Location
from megamorph.exceptions import MegamorphError
from megamorph.io.files import open_local_copy, write_file
from megamorph.storage.serializer import deserialize_value, serialize_value

MODEL_FORMAT_VERSION = 2

_DOCUMENT_NAME = "model.json"
# The limits on uncompressed size: a constant, plus a multiple of the compressed size that no real model reaches.
_DOCUMENT_ALLOWANCE_BYTES = 2**24
_ARCHIVE_ALLOWANCE_BYTES = 2**27
_MAX_COMPRESSION_RATIO = 30
# A model replaces an existing one only if these entries of their `about` are equal.
_IDENTITY_KEYS = ("target", "model", "analysis", "calibration")


def check_model_destination(location: Location, identity: Mapping[str, Any], *, overwrite: bool) -> None:
    """Raise MegamorphError if `location` exists, unless `overwrite` is set or it is an earlier version of this model.

    `identity` has the entries of the new model's `about` that are known so far.
    """
    with open_local_copy(location) as path:
        if path.is_dir():
            raise MegamorphError(f"{location} exists and is not a model. Save the model under another name.")
        # An empty file is allowed, because a caller may have created it to reserve the name.
        if overwrite or not path.exists() or not path.stat().st_size:
            return
        existing = _read_about(path)
    if existing is None:
        conflict = "is not a model"
    elif keys := [key for key in _IDENTITY_KEYS if key in identity and identity[key] != existing.get(key)]:
        conflict = f"is a model with another {keys[0]} ({existing.get(keys[0]) or 'none'})"
    else:
        return
    raise MegamorphError(f"{location} exists and {conflict}. Choose another name, or replace it with `overwrite=True`.")


def write_model_file(
    location: Location, about: Mapping[str, Any], parts: Mapping[str, Any], *, overwrite: bool = False
) -> None:
    """Write a model. `about` is human-readable JSON, and `parts` is anything that `serialize_value` accepts."""
    check_model_destination(location, {key: about.get(key) for key in _IDENTITY_KEYS}, overwrite=overwrite)
    parts_document, arrays = serialize_value(parts)
    document = {
        "megamorph_model": MODEL_FORMAT_VERSION,
        "about": about,
        "parts": parts_document,
        "arrays": list(arrays),
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_DOCUMENT_NAME, json.dumps(document, allow_nan=False))
        for index, array in enumerate(arrays.values()):
            with archive.open(f"{index}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
    write_file(location, buffer.getvalue())


def read_model_file(location: Location) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the `about` and `parts` that `write_model_file` stored."""
    with open_local_copy(location) as path:
        if not path.is_file():
            reason = ": that path is a directory" if path.is_dir() else ""
            raise MegamorphError(f"There is no model file at {location}{reason}. `Study.fit(save=PATH)` writes one.")
        with translate_model_errors(location):
            with zipfile.ZipFile(path) as archive:
                _check_uncompressed_size(archive, path.stat().st_size)
                with archive.open(_DOCUMENT_NAME) as file:  # Without a size, zipfile inflates past the declared one.
                    document = json.loads(file.read(archive.getinfo(_DOCUMENT_NAME).file_size))
                if (version := document["megamorph_model"]) > MODEL_FORMAT_VERSION:
                    raise MegamorphError(
                        f"{location} has model format {version}, and this version of megamorph reads formats up to "
                        f"{MODEL_FORMAT_VERSION}. Upgrade megamorph."
                    )
                array_names = document["arrays"]
                arrays = {name: _read_array(archive, f"{index}.npy") for index, name in enumerate(array_names)}
            return {**document["about"]}, {**deserialize_value(document["parts"], arrays)}


@contextmanager
def translate_model_errors(location: Location) -> Iterator[None]:
    """Report any failure to interpret the content of a model file as a MegamorphError."""
    try:
        yield
    except MegamorphError:
        raise
    except RecursionError:
        raise MegamorphError(f"{location} is not a megamorph model: its JSON is nested too deeply.") from None
    except Exception as error:  # The decompressors, NumPy and pandas raise exceptions with no common base class.
        raise MegamorphError(f"{location} is not a megamorph model, or is damaged ({error}).") from None


def _check_uncompressed_size(archive: zipfile.ZipFile, file_bytes: int) -> None:
    document = archive.getinfo(_DOCUMENT_NAME)
    total_bytes = sum(member.file_size for member in archive.infolist())
    if (
        document.file_size
        > _DOCUMENT_ALLOWANCE_BYTES + _MAX_COMPRESSION_RATIO * min(document.compress_size, file_bytes)
        or total_bytes > _ARCHIVE_ALLOWANCE_BYTES + _MAX_COMPRESSION_RATIO * file_bytes
    ):
        raise ValueError(f"its {file_bytes:,} bytes would expand to {total_bytes:,}, which exceeds the limit")


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as file:
        array: np.ndarray = np.lib.format.read_array(file, allow_pickle=False)
        if file.read(1):  # The checksum is verified only at the end of the member.
            raise ValueError(f"{name} is longer than its array")
    return array


def _read_about(path: Path) -> dict[str, Any] | None:
    """Return the `about` of a model file, or None if it is another kind of file."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(_DOCUMENT_NAME) as file:
            return dict(json.loads(file.read(_DOCUMENT_ALLOWANCE_BYTES))["about"])
    except Exception:  # The decompressors and the parser raise exceptions with no common base class.
        return None
