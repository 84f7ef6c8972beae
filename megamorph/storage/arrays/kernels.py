"""Kernel matrices, stored as the tiles of a lower triangle.

A scan belongs to tile row `row_index // TILE_SIZE`. The parts of a kernel are its tiles, named `<i>-<j>` with i >= j,
and the reference vector that is subtracted from each scan's features before the products are computed.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, Self

import numpy as np

from megamorph._utils.serialization import serializable
from megamorph.exceptions import MegamorphError
from megamorph.storage.arrays.features import FeatureRows
from megamorph.storage.arrays.values import read_value, write_value
from megamorph.storage.records import Record, delete_record
from megamorph.storage.store import CorruptDataError, StudyStore

# Larger tiles read the features fewer times. Two blocks of this many rows and their product fit in a 1 GB worker.
TILE_SIZE = 2500
REFERENCE_PART: Final = "reference"


@serializable(row_indices="numbers", fingerprints="fingerprints")
@dataclass(frozen=True)
class TileAxis:
    """The scans along one axis of a tile, with the fingerprints of the feature vectors that were multiplied."""

    row_indices: np.ndarray
    fingerprints: np.ndarray

    @classmethod
    def from_rows(cls, rows: FeatureRows) -> Self:
        return cls(rows.row_indices, rows.compute_fingerprints())

    def find_indices(self, other: TileAxis) -> np.ndarray:
        """Return the index on this axis of each scan in `other`, or -1 if it is absent or its vector has changed."""
        indices = {key: index for index, key in enumerate(self._iterate_keys())}
        return np.array([indices.get(key, -1) for key in other._iterate_keys()], dtype=np.int64)

    def _iterate_keys(self) -> Iterator[tuple[int, int]]:
        return zip(self.row_indices.tolist(), self.fingerprints.tolist(), strict=True)


@serializable(rows="rows", columns="columns", products="products")
@dataclass(frozen=True)
class KernelTile:
    """The inner products between the scans in `rows` and those in `columns`."""

    rows: TileAxis
    columns: TileAxis
    products: np.ndarray


def get_kernel_key(name: str, part: str) -> str:
    """Return the record key of one part of the kernel of the feature `name`."""
    return f"{name}@{part}"


def get_kernel_path(key: str) -> str:
    return f"kernels/{key.replace('@', '/')}"


def group_by_tile_row(rows: FeatureRows) -> dict[int, np.ndarray]:
    """Return, for each tile row, the positions in `rows` of the scans that belong to it."""
    tile_rows = rows.row_indices // TILE_SIZE
    return {tile_row: np.flatnonzero(tile_rows == tile_row) for tile_row in np.unique(tile_rows).tolist()}


def read_reference(store: StudyStore, name: str, records: Mapping[str, Record]) -> np.ndarray:
    """Return the reference vector of the kernel of the feature `name`."""
    key = get_kernel_key(name, REFERENCE_PART)
    if key not in records:
        raise _make_stale_kernel_error(name)
    reference: np.ndarray = read_value(store, get_kernel_path(key), records[key].input_hash)[REFERENCE_PART]
    return reference


def read_kernel(rows: FeatureRows, records: Mapping[str, Record], columns: FeatureRows | None = None) -> np.ndarray:
    """Return the kernel between `rows` and `columns` (by default `rows` itself), in the order of their scans."""
    columns = rows if columns is None else columns
    kernel = np.empty((len(rows), len(columns)), np.float32)
    row_groups, column_groups = _split_into_axes(rows), _split_into_axes(columns)
    for high, low in sorted({(max(i, j), min(i, j)) for i in row_groups for j in column_groups}):
        stored_tile = _read_current_tile(rows.store, rows.name, f"{high}-{low}", records)
        transposed_tile = KernelTile(stored_tile.columns, stored_tile.rows, stored_tile.products.T)
        for (i, j), tile in {(high, low): stored_tile, (low, high): transposed_tile}.items():
            if i not in row_groups or j not in column_groups:
                continue
            (row_positions, row_axis), (column_positions, column_axis) = row_groups[i], column_groups[j]
            source_rows, source_columns = tile.rows.find_indices(row_axis), tile.columns.find_indices(column_axis)
            if min(source_rows.min(), source_columns.min()) < 0:
                raise _make_stale_kernel_error(rows.name)
            kernel[np.ix_(row_positions, column_positions)] = tile.products[np.ix_(source_rows, source_columns)]
    return kernel


def _split_into_axes(rows: FeatureRows) -> dict[int, tuple[np.ndarray, TileAxis]]:
    """Return, for each tile row, the positions in `rows` of its scans and the axis that they form."""
    return {
        tile_row: (positions, TileAxis.from_rows(rows.select_rows(positions)))
        for tile_row, positions in group_by_tile_row(rows).items()
    }


def _read_current_tile(store: StudyStore, name: str, part: str, records: Mapping[str, Record]) -> KernelTile:
    """Read a tile. Raise MegamorphError unless it was computed with the current reference vector."""
    key = get_kernel_key(name, part)
    reference = records.get(get_kernel_key(name, REFERENCE_PART))
    if reference is None or key not in records or records[key].details[REFERENCE_PART] != reference.input_hash:
        raise _make_stale_kernel_error(name)
    return read_value(store, get_kernel_path(key), reference.input_hash, KernelTile)


def _make_stale_kernel_error(name: str) -> MegamorphError:
    return MegamorphError(f"The kernel of the features {name!r} is out of date. Run `Study.kernel`.")


def write_tile(store: StudyStore, key: str, tile: KernelTile, reference_hash: str) -> None:
    store.delete_prefix(get_kernel_path(key))  # A smaller tile may have fewer arrays than the one that it replaces.
    write_value(store, get_kernel_path(key), tile, reference_hash)


def delete_kernel_part(store: StudyStore, key: str) -> None:
    """Delete a tile or a reference vector, and its record."""
    delete_record(store, "kernel", key)
    store.delete_prefix(get_kernel_path(key))


def remove_rows_from_kernels(store: StudyStore, row_indices: Sequence[int], records: Mapping[str, Record]) -> None:
    """Remove these scans from every tile. Delete a whole kernel if its reference vector is a mean that includes one."""
    affected_tile_rows = {str(row_index // TILE_SIZE) for row_index in row_indices}
    affected_references = {
        key for key, record in records.items() if dict(record.details.get("sample", [])).keys() & {*row_indices}
    }
    for path in store.list_objects("kernels"):
        if path.count("/") != 2 or not path.endswith("zarr.json"):
            continue
        name, part, _ = path.split("/")
        key, reference_key = get_kernel_key(name, part), get_kernel_key(name, REFERENCE_PART)
        if reference_key in affected_references or reference_key not in records:
            delete_kernel_part(store, key)
        elif affected_tile_rows & {*part.split("-")}:
            _remove_rows_from_tile(store, key, records[reference_key].input_hash, row_indices)


def _remove_rows_from_tile(store: StudyStore, key: str, reference_hash: str, row_indices: Sequence[int]) -> None:
    try:
        tile = read_value(store, get_kernel_path(key), reference_hash, KernelTile)
    except CorruptDataError:
        delete_kernel_part(store, key)
        return
    row_mask, column_mask = (~np.isin(axis.row_indices, row_indices) for axis in (tile.rows, tile.columns))
    rows = TileAxis(tile.rows.row_indices[row_mask], tile.rows.fingerprints[row_mask])
    columns = TileAxis(tile.columns.row_indices[column_mask], tile.columns.fingerprints[column_mask])
    write_tile(store, key, KernelTile(rows, columns, tile.products[np.ix_(row_mask, column_mask)]), reference_hash)
