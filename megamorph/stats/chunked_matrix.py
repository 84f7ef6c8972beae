"""An out-of-core matrix of feature values, with one row for each scan, that is processed in chunks of columns."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np
from scipy import sparse

from megamorph._utils.executor import SERIAL_EXECUTOR, Executor
from megamorph._utils.linalg import make_block_slices
from megamorph.learn.data.sources import ArraySource, FeatureSource

# Takes the values of a chunk, and the slice of the matrix's columns that they belong to.
type ChunkFunction = Callable[[np.ndarray, slice], np.ndarray]
type _Aggregator = Callable[[Iterable[np.ndarray]], np.ndarray]

_MAX_CHUNK_SIZE = 1 << 21  # values passed to a ChunkFunction at once
_MAX_TASK_SIZE = 1 << 26  # values that a worker holds at once
_ROWS_PER_READ = 256


@dataclass(frozen=True)
class ChunkedMatrix:
    """A lazy selection of rows and columns of one feature set.

    A chunk has all rows and a contiguous range of the selected columns. It never splits a vector of `vector_size`
    consecutive columns. `transform` is applied to each chunk, so it must treat every column independently.
    """

    source: FeatureSource
    feature_name: str
    row_indices: np.ndarray
    column_indices: np.ndarray
    executor: Executor = SERIAL_EXECUTOR
    vector_size: int = 1
    transform: Callable[[np.ndarray], np.ndarray] | None = None

    @classmethod
    def from_array(cls, values: np.ndarray) -> Self:
        return cls(ArraySource({"maps": values}), "maps", np.arange(len(values)), np.arange(values.shape[1]))

    def __len__(self) -> int:
        return len(self.row_indices)

    @property
    def n_columns(self) -> int:
        return len(self.column_indices)

    @property
    def serial_copy(self) -> Self:
        """A copy without the executor, which can be pickled and sent to a worker."""
        return replace(self, executor=SERIAL_EXECUTOR)

    def select_rows(self, selection: np.ndarray | slice) -> Self:
        return replace(self, row_indices=self.row_indices[selection])

    def select_columns(self, selection: np.ndarray) -> Self:
        return replace(self, column_indices=self.column_indices[selection])

    def read_columns(self, column_slice: slice = slice(None)) -> np.ndarray:
        """Read a range of columns into a new float32 array, without applying `transform`."""
        indices = self.column_indices[column_slice]
        source_slice = slice(int(indices[0]), int(indices[-1]) + 1)
        values = np.empty((len(self), len(indices)), np.float32)
        for row_slice in make_block_slices(len(self), _ROWS_PER_READ):
            source_values = self.source.read(self.feature_name, self.row_indices[row_slice], source_slice)
            values[row_slice] = source_values.take(indices - indices[0], axis=1)
            del source_values  # frees the memory before the next read
        return values

    def iter_chunks(self, task_slices: Iterable[slice] | None = None) -> Iterator[tuple[np.ndarray, slice]]:
        """Yield the transformed values and the column slice of each chunk, reading in the calling process."""
        for task_slice in task_slices or self._get_task_slices():
            values, offset = self.read_columns(task_slice), task_slice.start
            for chunk_slice in self._split_column_range(task_slice.start, task_slice.stop, _MAX_CHUNK_SIZE):
                chunk = np.ascontiguousarray(values[:, chunk_slice.start - offset : chunk_slice.stop - offset])
                yield self.transform(chunk) if self.transform else chunk, chunk_slice
            del values  # frees the memory before the next read

    def map_chunks(self, function: ChunkFunction, label: str) -> np.ndarray:
        """Apply `function` to each chunk on the executor, and concatenate the results along their last axis."""
        return self._map_reduce(function, _concatenate_results, label)

    def sum_chunks(self, function: ChunkFunction, label: str) -> np.ndarray:
        """Apply `function` to each chunk on the executor, and sum the results in double precision."""
        return self._map_reduce(function, _sum_results, label)

    def compute_moments(self) -> np.ndarray:
        """Return the mean and the standard deviation of each column, with shape (2, n_columns)."""
        return self.map_chunks(
            lambda values, _: np.stack([values.mean(0, float), values.std(0, float)]), "compute mask"
        )

    def multiply_by(self, weights: np.ndarray | sparse.csr_array, label: str) -> np.ndarray:
        """Return the matrix product with `weights`, which has `n_columns` rows."""
        return self.sum_chunks(lambda values, column_slice: values @ weights[column_slice], label)

    def _map_reduce(self, function: ChunkFunction, aggregate: _Aggregator, label: str) -> np.ndarray:
        task = partial(_reduce_chunks, self.serial_copy, function, aggregate)
        return aggregate(self.executor.map(task, self._get_task_slices(), label))

    def _get_task_slices(self) -> list[slice]:
        """Split the columns into ranges that align with the stored blocks and fit in a worker's memory."""
        block_starts = [block.start for block in self.source.get_column_blocks(self.feature_name)]
        starts = np.searchsorted(self.column_indices, block_starts) // self.vector_size * self.vector_size
        boundaries = np.unique(np.append(starts, self.n_columns)).tolist()
        return [
            task_slice
            for start, stop in pairwise(boundaries)
            for task_slice in self._split_column_range(start, stop, _MAX_TASK_SIZE)
        ]

    def _split_column_range(self, start: int, stop: int, max_size: int) -> list[slice]:
        step = max(max_size // len(self) // self.vector_size, 1) * self.vector_size
        return [slice(offset, min(offset + step, stop)) for offset in range(start, stop, step)]


def _reduce_chunks(
    matrix: ChunkedMatrix, function: ChunkFunction, aggregate: _Aggregator, task_slice: slice
) -> np.ndarray:
    return aggregate(function(values, chunk_slice) for values, chunk_slice in matrix.iter_chunks([task_slice]))


def _concatenate_results(results: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate(list(results), axis=-1)


def _sum_results(results: Iterable[np.ndarray]) -> np.ndarray:
    return np.asarray(sum(np.asarray(result, float) for result in results))
