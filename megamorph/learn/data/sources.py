"""The interface through which models read features: by blocks of columns or as kernels, never all voxels at once."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, override

import numpy as np

from megamorph._utils.linalg import make_block_slices
from megamorph.geometry import Volume

MAX_BLOCK_VALUES = 2**24
MAX_CACHED_VALUES = 2**27
ORIGIN_ROW_COUNT = 16  # The mean of this many rows is subtracted before float32 products, which preserves precision.

_MIN_FEATURES_TO_CACHE_KERNEL = 300  # With fewer, multiplying is as fast as indexing a cached kernel.
_MAX_PRIMAL_FEATURES = 3000


class FeatureSource(ABC):
    """Named feature sets, each a matrix with one row for each scan.

    Attributes
    ----------
    names : list of str
        The names of the feature sets.
    tabular_names : collection of str
        The sets whose columns have mixed units and may have missing values.
    """

    names: list[str]
    tabular_names: Collection[str] = ()

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of rows."""

    @abstractmethod
    def count_features(self, name: str) -> int:
        """Return the number of columns of a set."""

    @abstractmethod
    def read(self, name: str, row_indices: np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        """Return some rows and columns of a set. The caller must not modify the result."""

    def count_all_features(self) -> int:
        return sum(map(self.count_features, self.names))

    def get_layout(self, name: str) -> Volume | None:
        """Return each voxel's column index, or -1, with channels on the last axis; None if the set is not an image."""
        return None

    def get_column_blocks(self, name: str) -> list[slice]:
        """Partition a set's columns into blocks that fit in memory with all rows."""
        return make_block_slices(self.count_features(name), max(MAX_BLOCK_VALUES // len(self), 1))

    def compute_kernel(
        self, weights: Mapping[str, float], row_indices: np.ndarray, other_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the weighted sum of the sets' linear kernels between `row_indices` and `other_indices`.

        `other_indices` defaults to `row_indices`. The features' origin is unspecified, but the same in every call.
        """
        other_indices = row_indices if other_indices is None else other_indices
        kernel = np.zeros((len(row_indices), len(other_indices)))
        for name, weight in weights.items():
            kernel += weight * self.compute_set_kernel(name, row_indices, other_indices)
        return kernel

    def compute_set_kernel(self, name: str, row_indices: np.ndarray, other_indices: np.ndarray) -> np.ndarray:
        """Return one set's linear kernel. If memory allows, compute it once for all rows and cache it."""
        if not self.should_cache_kernel(name):
            return self._compute_dot_products(name, row_indices, other_indices)
        if name not in self._kernel_cache:
            all_indices = np.arange(len(self))
            self._kernel_cache[name] = self._compute_dot_products(name, all_indices, all_indices)
        return self._kernel_cache[name].take(row_indices, axis=0).take(other_indices, axis=1)

    @property
    def kernels_fit_in_cache(self) -> bool:
        return len(self) ** 2 * len(self.names) <= MAX_CACHED_VALUES

    def should_cache_kernel(self, name: str) -> bool:
        return self.kernels_fit_in_cache and self.count_features(name) >= _MIN_FEATURES_TO_CACHE_KERNEL

    def _compute_dot_products(self, name: str, row_indices: np.ndarray, other_indices: np.ndarray) -> np.ndarray:
        products = np.zeros((len(row_indices), len(other_indices)))
        for block in self.get_column_blocks(name):
            origin = self.read(name, np.arange(min(len(self), ORIGIN_ROW_COUNT)), block).mean(axis=0)
            left = self.read(name, row_indices, block) - origin
            right = left if other_indices is row_indices else self.read(name, other_indices, block) - origin
            products += left @ right.T
        return products

    @cached_property
    def _kernel_cache(self) -> dict[str, np.ndarray]:
        return {}

    @override
    def __getstate__(self) -> dict[str, Any]:
        """Omit cached properties, so that a source is cheap to send to a worker."""
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }


class ArraySource(FeatureSource):
    """Feature sets that are held in memory."""

    def __init__(
        self,
        arrays: Mapping[str, np.ndarray],
        layouts: Mapping[str, Volume] | None = None,
        tabular_names: Collection[str] = (),
    ) -> None:
        self.arrays = arrays
        self.layouts = layouts or {}
        self.names = list(arrays)
        self.tabular_names = tabular_names

    @override
    def __len__(self) -> int:
        return len(self.arrays[self.names[0]])

    @override
    def count_features(self, name: str) -> int:
        return int(self.arrays[name].shape[1])

    @override
    def read(self, name: str, row_indices: np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        return self.arrays[name][row_indices, columns]

    @override
    def get_layout(self, name: str) -> Volume | None:
        return self.layouts.get(name)


def has_few_features(source: FeatureSource, row_count: int) -> bool:
    """Return whether fitting `row_count` rows is cheaper on the features themselves than on their kernel."""
    return source.count_all_features() <= min(row_count / 2, _MAX_PRIMAL_FEATURES)
