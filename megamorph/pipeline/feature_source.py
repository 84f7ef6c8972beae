"""A study's stored features and kernels as a `FeatureSource`, and the executor that fits models to one."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import combinations_with_replacement
from typing import override

import numpy as np

from megamorph._utils.executor import Executor
from megamorph._utils.linalg import make_block_slices
from megamorph.geometry import Volume
from megamorph.learn.data.sources import MAX_BLOCK_VALUES, MAX_CACHED_VALUES, FeatureSource, has_few_features
from megamorph.parallel.adaptive import AdaptiveExecutor
from megamorph.parallel.executor import DaskExecutor
from megamorph.pipeline.feature_sets import get_feature_set, requires_template
from megamorph.storage.arrays.features import BLOCK_SIZE
from megamorph.storage.arrays.kernels import group_by_tile_row, read_kernel
from megamorph.storage.snapshot import Snapshot

_MAX_ROWS_FOR_CLIENT = 2500
_ROWS_PER_CHUNK = 512


class StudyFeatureSource(FeatureSource):
    """The feature sets `names` of some scans of a study.

    It holds only locations and checksums, so it is cheap to send to a worker, which reads the data itself. The stored
    kernels must be current before `compute_kernel` is called.
    """

    def __init__(self, snapshot: Snapshot, names: Sequence[str], scan_ids: Sequence[str]) -> None:
        descriptions = snapshot.feature_set_descriptions
        self.names = list(names)
        self.features = {name: snapshot.get_feature_rows(name, scan_ids) for name in names}
        self.descriptions = {name: descriptions[name] for name in names if name in descriptions}
        self.tabular_names = [name for name in names if get_feature_set(name, descriptions).is_tabular]
        self.stored_kernel_names = [name for name in names if name in snapshot.kernel_names]
        self.kernel_records = snapshot.get_records("kernel")
        self.template = snapshot.get_template_handle() if requires_template(names, descriptions) else None

    @override
    def __len__(self) -> int:
        return len(self.features[self.names[0]])

    @override
    def count_features(self, name: str) -> int:
        return self.features[name].n_features

    @override
    def get_column_blocks(self, name: str) -> list[slice]:
        """Return multiples of the stored blocks, because each stored block has one checksum and is read whole."""
        stored_block_count = max(MAX_BLOCK_VALUES // (BLOCK_SIZE * len(self)), 1)
        return make_block_slices(self.count_features(name), BLOCK_SIZE * stored_block_count)

    @override
    def read(self, name: str, row_indices: np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        if len(self) * sum(map(self.count_features, self.names)) > MAX_CACHED_VALUES:
            return self.features[name].select_rows(row_indices).read(columns)
        if name not in self._value_cache:
            self._value_cache[name] = self.features[name].read()
        return self._value_cache[name][row_indices, columns]

    @override
    def get_layout(self, name: str) -> Volume | None:
        feature_set = get_feature_set(name, self.descriptions)
        if not feature_set.is_image:
            return None
        return feature_set.get_voxel_layout(self.count_features(name), self.template.read() if self.template else None)

    @override
    def should_cache_kernel(self, name: str) -> bool:
        return self.kernels_fit_in_cache if name in self.stored_kernel_names else super().should_cache_kernel(name)

    @override
    def compute_kernel(
        self, weights: Mapping[str, float], row_indices: np.ndarray, other_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the weighted sum of kernels.

        In a large cohort only the latest sum is cached, because a fold requests its training and test parts in turn.
        """
        if self.kernels_fit_in_cache or len(weights) == 1 or not weights.keys() <= {*self.stored_kernel_names}:
            return super().compute_kernel(weights, row_indices, other_indices)
        if (cache_key := tuple(weights.items())) not in self._sum_cache:
            self._sum_cache.clear()
            self._sum_cache[cache_key] = self._sum_stored_kernels(weights)
        other_indices = row_indices if other_indices is None else other_indices
        kernel = np.empty((len(row_indices), len(other_indices)))
        for chunk in make_block_slices(len(row_indices), _ROWS_PER_CHUNK):
            kernel[chunk] = self._sum_cache[cache_key][row_indices[chunk]].take(other_indices, axis=1)
        return kernel

    # The caches are cached properties, because the base class omits those when it is pickled.
    @cached_property
    def _value_cache(self) -> dict[str, np.ndarray]:
        return {}

    @cached_property
    def _sum_cache(self) -> dict[tuple[tuple[str, float], ...], np.ndarray]:
        return {}

    def _sum_stored_kernels(self, weights: Mapping[str, float]) -> np.ndarray:
        """Return the weighted sum over all rows. It is accumulated by tile, so no whole kernel is ever read at once."""
        total = np.empty((len(self), len(self)), np.float32)
        tile_rows = group_by_tile_row(self.features[self.stored_kernel_names[0]]).values()
        for row_indices, column_indices in combinations_with_replacement(reversed(tile_rows), 2):
            tile = np.zeros((len(row_indices), len(column_indices)))
            for name, weight in weights.items():
                tile += weight * self._compute_dot_products(name, row_indices, column_indices)
            total[np.ix_(row_indices, column_indices)] = tile
            total[np.ix_(column_indices, row_indices)] = tile.T
        return total

    @override
    def _compute_dot_products(self, name: str, row_indices: np.ndarray, other_indices: np.ndarray) -> np.ndarray:
        if name not in self.stored_kernel_names:
            return super()._compute_dot_products(name, row_indices, other_indices)
        rows = self.features[name]
        return read_kernel(rows.select_rows(row_indices), self.kernel_records, rows.select_rows(other_indices))


def make_fit_executor(executor: DaskExecutor, source: FeatureSource) -> Executor:
    """Return an executor for fitting models to `source`, which starts a local cluster only if that saves time."""
    is_fold_too_large = len(source) > _MAX_ROWS_FOR_CLIENT and not has_few_features(source, len(source))
    return AdaptiveExecutor(executor, force_cluster=is_fold_too_large)
