"""Feature sets restricted to some of their columns, by a mask, an atlas region or feature selection."""

from collections.abc import Mapping
from itertools import pairwise
from typing import override

import numpy as np

from megamorph.geometry import Volume
from megamorph.learn.data.sources import FeatureSource

# For each subset's name, the name of its parent set and its ascending column indices there, or None for all columns.
# Model files store this structure as it is.
type FeatureSubsets = dict[str, tuple[str, np.ndarray | None]]


class SubsetSource(FeatureSource):
    """A view of a parent source in which each subset is a feature set."""

    def __init__(self, parent: FeatureSource, subsets: FeatureSubsets) -> None:
        self.parent = parent
        self.subsets = subsets
        self.names = list(subsets)
        self.tabular_names = [name for name, (parent_name, _) in subsets.items() if parent_name in parent.tabular_names]

    @override
    def __len__(self) -> int:
        return len(self.parent)

    @override
    def count_features(self, name: str) -> int:
        parent_name, column_indices = self.subsets[name]
        return self.parent.count_features(parent_name) if column_indices is None else len(column_indices)

    @override
    def get_column_blocks(self, name: str) -> list[slice]:
        """Return blocks that each lie within one block of the parent."""
        parent_name, column_indices = self.subsets[name]
        parent_blocks = self.parent.get_column_blocks(parent_name)
        if column_indices is None:
            return parent_blocks
        boundaries = np.unique([0, *np.searchsorted(column_indices, [block.stop for block in parent_blocks])])
        return [slice(start, stop) for start, stop in pairwise(boundaries.tolist())]

    @override
    def read(self, name: str, row_indices: np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        parent_name, column_indices = self.subsets[name]
        if column_indices is None:
            return self.parent.read(parent_name, row_indices, columns)
        requested = column_indices[columns]
        enclosing_block = self.parent.read(parent_name, row_indices, slice(requested[0], requested[-1] + 1))
        return enclosing_block[:, requested - requested[0]]

    @override
    def get_layout(self, name: str) -> Volume | None:
        parent_name, column_indices = self.subsets[name]
        layout = self.parent.get_layout(parent_name)
        if layout is None or column_indices is None:
            return layout
        subset_indices = np.full(self.parent.count_features(parent_name) + 1, -1)  # The extra entry maps -1 to -1.
        subset_indices[column_indices] = np.arange(len(column_indices))
        return Volume(subset_indices[layout.values], layout.grid)

    @override
    def compute_set_kernel(self, name: str, row_indices: np.ndarray, other_indices: np.ndarray) -> np.ndarray:
        parent_name, column_indices = self.subsets[name]
        if column_indices is None:
            return self.parent.compute_set_kernel(parent_name, row_indices, other_indices)
        return super().compute_set_kernel(name, row_indices, other_indices)


def select_all_columns(source: FeatureSource) -> FeatureSubsets:
    return {name: (name, None) for name in source.names}


def expand_subset_weights(
    weights: Mapping[str, np.ndarray], subsets: FeatureSubsets, parent: FeatureSource
) -> dict[str, np.ndarray]:
    """Convert weights of shape (columns, outputs) on subsets to weights on the parent sets, with zeros elsewhere."""
    parent_weights: dict[str, np.ndarray] = {}
    for name, subset_weights in weights.items():
        parent_name, column_indices = subsets[name]
        shape = parent.count_features(parent_name), subset_weights.shape[1]
        total = parent_weights.setdefault(parent_name, np.zeros(shape))
        total[slice(None) if column_indices is None else column_indices] += subset_weights
    return parent_weights
