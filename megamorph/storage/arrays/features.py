"""Feature vectors: one Zarr array for each feature name, with one uncompressed chunk for each scan.

Smooth maps hardly compress, and uncompressed rows can be read in column ranges. Each block of BLOCK_SIZE columns has
its own checksum. A vector's checksum record, `<length>:<CRC-32C of each block in hexadecimal>`, is stored in the scan's
completion record.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from megamorph.exceptions import MegamorphError
from megamorph.storage.arrays.values import compute_checksum, encode_array_metadata
from megamorph.storage.store import CorruptDataError, StudyStore, get_metadata_path

BLOCK_SIZE = 16384
FEATURE_DTYPE = np.dtype("<f4")


def get_feature_path(name: str, row_index: int) -> str:
    return f"features/{name}/c.{row_index}.0"


def write_feature_vector(store: StudyStore, name: str, row_index: int, vector: ArrayLike) -> str:
    """Write one scan's vector, and return its checksum record."""
    values = np.ascontiguousarray(vector, dtype=FEATURE_DTYPE).reshape(-1)
    store.write_object(get_feature_path(name, row_index), values.tobytes())
    return make_checksum_record(values)


def make_checksum_record(vector: np.ndarray) -> str:
    return f"{vector.size}:" + "".join(f"{checksum:08x}" for checksum in _compute_block_checksums(vector))


def parse_vector_length(checksum_record: str) -> int:
    """Return the number of values in the vector that has this checksum record."""
    return int(checksum_record.partition(":")[0])


def write_feature_metadata(store: StudyStore, name: str, shape: tuple[int, int]) -> None:
    """Write the Zarr metadata with which other programs read the vectors as one array, with NaN for a missing row."""
    path = f"features/{name}"
    if (store.read_attributes(path) or {}).get("shape") == list(shape):
        return
    metadata = encode_array_metadata(
        shape,
        (1, shape[1]),
        FEATURE_DTYPE,
        [],
        fill_value="NaN",
        dimension_names=["row", f"{name}_index"],
        attributes={"shape": shape},
    )
    store.write_object(get_metadata_path(path), metadata)


@dataclass(frozen=True)
class FeatureRows:
    """A picklable reference to the vectors of one feature for selected scans, which reads them on demand.

    `checksums` has shape (scans, blocks).
    """

    store: StudyStore
    name: str
    n_features: int
    row_indices: np.ndarray
    checksums: np.ndarray

    @classmethod
    def from_checksum_records(
        cls, store: StudyStore, name: str, row_indices: Sequence[int], checksum_records: Sequence[str]
    ) -> Self:
        lengths = sorted(set(map(parse_vector_length, checksum_records))) or [0]
        if len(lengths) > 1:
            raise MegamorphError(
                f"The scans differ in the number of values in the features {name!r}: {lengths[0]} to {lengths[-1]}."
            )
        (n_features,) = lengths
        packed = bytes.fromhex("".join(record.partition(":")[2] for record in checksum_records))
        checksums = np.frombuffer(packed, ">u4").astype("<u4").reshape(len(row_indices), _count_blocks(n_features))
        return cls(store, name, n_features, np.array(row_indices, dtype=np.int64), checksums)

    def __len__(self) -> int:
        return len(self.row_indices)

    def select_rows(self, indices: ArrayLike | slice) -> Self:
        """Return a subset of the scans. `indices` are positions in this object, not row indices of the study."""
        selection = indices if isinstance(indices, slice) else np.asarray(indices)
        return replace(self, row_indices=self.row_indices[selection], checksums=self.checksums[selection])

    def get_column_blocks(self) -> list[slice]:
        """Return the column ranges that have their own checksums, which are the most efficient to read."""
        starts = range(0, self.n_features, BLOCK_SIZE)
        return [slice(start, min(start + BLOCK_SIZE, self.n_features)) for start in starts]

    def compute_fingerprints(self) -> np.ndarray:
        """Return a nonzero 64-bit hash of each scan's vector."""
        digests = b"".join(hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in self.checksums)
        fingerprints: np.ndarray = np.frombuffer(digests, "<u8") | np.uint64(1)
        return fingerprints

    def read(
        self, columns: slice = slice(None), out: np.ndarray | None = None, reference: np.ndarray | None = None
    ) -> np.ndarray:
        """Return a range of columns for every scan. Raise CorruptDataError if a block fails its checksum.

        `out` is a flat array to use as the buffer. `reference` is a full-length vector to subtract from every row.
        """
        start, stop, step = columns.indices(self.n_features)
        # Only whole blocks can be verified.
        block_start, block_stop = start // BLOCK_SIZE, _count_blocks(stop)
        read_start, read_stop = block_start * BLOCK_SIZE, min(block_stop * BLOCK_SIZE, self.n_features)
        shape = (len(self), read_stop - read_start)
        values = np.empty(shape, FEATURE_DTYPE) if out is None else out[: shape[0] * shape[1]].reshape(shape)
        paths, offset = self._locate_vectors()
        buffers = [row.data.cast("B") for row in values]
        byte_counts = self.store.read_into(buffers, paths, (offset + read_start) * FEATURE_DTYPE.itemsize)
        checksums = self.checksums[:, block_start:block_stop].tolist()
        for row, path, byte_count, expected_checksums in zip(values, paths, byte_counts, checksums, strict=True):
            if byte_count != row.nbytes or _compute_block_checksums(row) != expected_checksums:
                raise CorruptDataError.from_path(self.store, path)
            if reference is not None:
                row -= reference[read_start:read_stop]
        return values[:, start - read_start : stop - read_start : step]

    def _locate_vectors(self) -> tuple[list[str], int]:
        """Return each scan's file, and the number of values that precede the vector in it."""
        return [get_feature_path(self.name, row_index) for row_index in self.row_indices.tolist()], 0


def _count_blocks(column_count: int) -> int:
    return -(-column_count // BLOCK_SIZE)


def _compute_block_checksums(vector: np.ndarray) -> list[int]:
    return [compute_checksum(vector[start : start + BLOCK_SIZE]) for start in range(0, len(vector), BLOCK_SIZE)]
