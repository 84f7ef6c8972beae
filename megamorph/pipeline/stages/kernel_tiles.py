"""The computation of one tile of a kernel, from feature vectors that are read one block of columns at a time."""

import math
from dataclasses import dataclass

import numpy as np

from megamorph.parallel.timing import start_cpu_timer
from megamorph.storage.arrays.features import BLOCK_SIZE, FeatureRows
from megamorph.storage.arrays.kernels import (
    REFERENCE_PART,
    KernelTile,
    TileAxis,
    get_kernel_key,
    get_kernel_path,
    write_tile,
)
from megamorph.storage.arrays.values import read_value
from megamorph.storage.records import Record, write_record
from megamorph.storage.store import CorruptDataError


@dataclass(frozen=True)
class TileJob:
    """The inputs of one tile. `columns` is None for a tile on the diagonal, whose columns are its rows."""

    key: str
    input_hash: str
    reference_hash: str
    rows: FeatureRows
    columns: FeatureRows | None
    previous_record: Record | None

    @property
    def operation_count(self) -> int:
        """The number of floating-point operations. Symmetry halves it on the diagonal."""
        return self.rows.n_features * len(self.rows) * (2 * len(self.columns) if self.columns else len(self.rows))


def compute_inner_products(left: FeatureRows, right: FeatureRows | None, reference: np.ndarray) -> np.ndarray:
    """Return (left - reference) (right - reference)^T, where `right` defaults to `left`.

    Without the reference, the component that all brains share would exhaust the precision of float32.
    """
    total = np.zeros((len(left), len(left if right is None else right)))
    if total.size == 0:
        return total
    # The right operand is read in two halves, so that a worker of 1 GB has room for its libraries.
    block_size, half_size = min(BLOCK_SIZE, left.n_features), math.ceil(total.shape[1] / 2)
    left_buffer = np.empty(len(left) * block_size, np.float32)
    right_buffer = np.empty(half_size * block_size, np.float32)
    product_buffer = np.empty((len(left), len(left) if right is None else half_size), np.float32)
    for columns in left.get_column_blocks():
        left_block = left.read(columns, left_buffer, reference)
        if right is None:
            # With the same array as both operands, NumPy computes only one triangle.
            total += np.matmul(left_block, left_block.T, out=product_buffer)
            continue
        for half in (slice(half_size), slice(half_size, None)):
            right_block = right.select_rows(half).read(columns, right_buffer, reference)
            total[:, half] += np.matmul(left_block, right_block.T, out=product_buffer[:, : len(right_block)])
    return total


def update_tile(job: TileJob) -> None:
    """Store a tile, computing only the products that its previous version lacks."""
    get_cpu_seconds = start_cpu_timer()
    store, rows, columns = job.rows.store, job.rows, job.columns or job.rows
    reference_path = get_kernel_path(get_kernel_key(rows.name, REFERENCE_PART))
    reference = read_value(store, reference_path, job.reference_hash)[REFERENCE_PART]
    products = np.empty((len(rows), len(columns)), np.float32)
    tile = KernelTile(TileAxis.from_rows(rows), TileAxis.from_rows(columns), products)
    row_mask, column_mask = _copy_stored_products(job, tile)

    # The masks split the tile into four blocks, of which the one with stored rows and stored columns is filled.
    new_rows = rows.select_rows(np.flatnonzero(~row_mask))
    new_columns = columns.select_rows(np.flatnonzero(~column_mask)) if job.columns else None
    products[np.ix_(~row_mask, ~column_mask)] = compute_inner_products(new_rows, new_columns, reference)
    new_by_stored = compute_inner_products(new_rows, columns.select_rows(np.flatnonzero(column_mask)), reference)
    products[np.ix_(~row_mask, column_mask)] = new_by_stored
    products[np.ix_(row_mask, ~column_mask)] = (
        new_by_stored.T
        if new_columns is None
        else compute_inner_products(rows.select_rows(np.flatnonzero(row_mask)), new_columns, reference)
    )

    write_tile(store, job.key, tile, job.reference_hash)
    previous_cpu_seconds = job.previous_record.cpu_seconds if job.previous_record and row_mask.any() else 0.0
    record = Record(job.input_hash, previous_cpu_seconds + get_cpu_seconds(), {"reference": job.reference_hash})
    write_record(store, "kernel", job.key, record)


def _copy_stored_products(job: TileJob, tile: KernelTile) -> tuple[np.ndarray, np.ndarray]:
    """Copy the stored products that are still valid into `tile`, and return the masks of their rows and columns."""
    try:
        stored_tile = read_value(job.rows.store, get_kernel_path(job.key), job.reference_hash, KernelTile)
    except CorruptDataError:  # The tile is missing, damaged, or was computed with another reference.
        return np.zeros(tile.products.shape[0], bool), np.zeros(tile.products.shape[1], bool)
    row_indices = stored_tile.rows.find_indices(tile.rows)
    column_indices = stored_tile.columns.find_indices(tile.columns)
    row_mask, column_mask = row_indices >= 0, column_indices >= 0
    stored_products = stored_tile.products[np.ix_(row_indices[row_mask], column_indices[column_mask])]
    tile.products[np.ix_(row_mask, column_mask)] = stored_products
    return row_mask, column_mask
