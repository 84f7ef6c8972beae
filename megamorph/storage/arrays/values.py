"""Storage of one serializable value as a Zarr group, with checksums and the hash of the inputs that produced it.

Each array is a single chunk that is encoded here with Zarr's codecs. `zarr.create_array` would cost several
milliseconds per array, and a template iteration writes three arrays for about 50 ms of image processing.
"""

import json
from typing import Any, overload

import google_crc32c
import numpy as np
from numcodecs import Blosc, blosc

from megamorph.storage.records import hash_values
from megamorph.storage.serializer import deserialize_value, serialize_value
from megamorph.storage.store import CorruptDataError, StudyStore


def compute_checksum(array: np.ndarray) -> int:
    """Return the CRC-32C of an array's bytes in C order."""
    return int(google_crc32c.value(np.ascontiguousarray(array).reshape(-1).view(np.uint8)))


def hash_content(value: object) -> str:
    """Return a hash that depends only on the serialized content of `value`."""
    document, arrays = serialize_value(value)
    return hash_values(document, {name: compute_checksum(array) for name, array in arrays.items()})


def encode_array_metadata(
    shape: tuple[int, ...],
    chunk_shape: tuple[int, ...],
    dtype: np.dtype,
    compressors: list[dict[str, object]],
    **overrides: object,
) -> bytes:
    """Encode the Zarr v3 metadata document of an array. `overrides` add or replace top-level keys."""
    metadata: dict[str, object] = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": dtype.type(0).item(),
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, *compressors],
    }
    return json.dumps(metadata | overrides).encode()


def write_value(store: StudyStore, path: str, value: object, input_hash: str) -> None:
    """Write the arrays of `value` and then the group's attributes, so that a partial write is never read as valid."""
    document, arrays = serialize_value(value)
    checksums = {}
    for name, array in arrays.items():
        files = _encode_array(np.ascontiguousarray(array, array.dtype.newbyteorder("<")))
        for file_name, content in files.items():
            store.write_object(f"{path}/{name}/{file_name}", content)
        checksums[name] = {file_name: google_crc32c.value(content) for file_name, content in files.items()}
    store.write_attributes(path, {"inputs": input_hash, "value": document, "checksums": checksums})


@overload
def read_value[T](store: StudyStore, path: str, input_hash: str, cls: type[T]) -> T: ...
@overload
def read_value(store: StudyStore, path: str, input_hash: str) -> Any: ...
def read_value(store: StudyStore, path: str, input_hash: str, cls: type | None = None) -> Any:
    """Return the value at `path`, as an instance of the dataclass `cls` if one is specified.

    Raise CorruptDataError if it is missing, fails its checksums, or was written with another `input_hash`.
    """
    attributes = store.read_attributes(path) or {}
    if attributes.get("inputs") != input_hash:
        raise CorruptDataError.from_path(store, path)
    arrays = {}
    for name, checksums in attributes["checksums"].items():
        metadata, chunk = (
            _read_verified_object(store, f"{path}/{name}/{file_name}", checksum)
            for file_name, checksum in checksums.items()
        )
        arrays[name] = _decode_array(metadata, chunk)
    return deserialize_value(attributes["value"], arrays, cls)


def _read_verified_object(store: StudyStore, path: str, expected_checksum: int) -> bytes:
    content = store.read_object(path)
    if content is None or google_crc32c.value(content) != expected_checksum:
        raise CorruptDataError.from_path(store, path)
    return content


def _encode_array(array: np.ndarray) -> dict[str, bytes]:
    """Return the metadata document and the single compressed chunk of a Zarr array, by file name."""
    # Shuffling with the size of a whole voxel groups the bytes of each channel, which compresses better.
    type_size = array.itemsize * (array.shape[3] if array.ndim == 4 and array.shape[3] <= 4 else 1)
    configuration = {"cname": "lz4", "clevel": 5, "shuffle": "shuffle", "typesize": type_size, "blocksize": 0}
    return {
        "zarr.json": encode_array_metadata(
            array.shape, array.shape, array.dtype, [{"name": "blosc", "configuration": configuration}]
        ),
        "c" + ".0" * array.ndim: Blosc("lz4", 5, Blosc.SHUFFLE, typesize=type_size).encode(array),
    }


def _decode_array(encoded_metadata: bytes, chunk: bytes) -> np.ndarray:
    metadata = json.loads(encoded_metadata)
    array = np.empty(metadata["shape"], np.dtype(metadata["data_type"]).newbyteorder("<"))
    blosc.decompress(chunk, array)
    return array
