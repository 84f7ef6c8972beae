"""Cluster mass and threshold-free cluster enhancement (TFCE; Smith and Nichols 2009) of a signed statistic map.

Both come from one merge tree. Voxels are added in decreasing order of magnitude, and each becomes the parent of the
clusters that it touches. The TFCE integral over thresholds is then a sum along the tree, so it has no step size.

`neighbor_indices` has a row for each voxel, or each vertex of a mesh, in which -1 marks an unused entry.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megamorph._utils.jit import jit


@dataclass(frozen=True)
class ClusterStatistics:
    """The signed TFCE of each voxel, and the label and the mass of its suprathreshold cluster.

    Labels count from 1 in decreasing order of mass; 0 is below the threshold. The mass of a cluster is the sum of its
    voxels' excess over the threshold.
    """

    tfce: np.ndarray
    labels: np.ndarray
    mass: np.ndarray


class _MergeTree(NamedTuple):
    """A tree whose nodes are voxels in decreasing order of magnitude, so that suprathreshold nodes come first."""

    voxel_indices: np.ndarray  # of each node
    tfce: np.ndarray  # of each node
    cluster_roots: np.ndarray  # of each suprathreshold node
    cluster_masses: np.ndarray  # indexed by root node


def compute_cluster_statistics(
    statistic: np.ndarray, neighbor_indices: np.ndarray, threshold: float
) -> ClusterStatistics:
    tree = _build_merge_tree(statistic.astype(np.float32), neighbor_indices, threshold, all_voxels=True)
    tfce, mass, labels = np.zeros(len(statistic)), np.zeros(len(statistic)), np.zeros(len(statistic), int)
    suprathreshold_voxels = tree.voxel_indices[: len(tree.cluster_roots)]
    mass_ranks = np.argsort(np.argsort(-tree.cluster_masses, kind="stable"))
    tfce[tree.voxel_indices] = tree.tfce
    mass[suprathreshold_voxels] = tree.cluster_masses[tree.cluster_roots]
    labels[suprathreshold_voxels] = 1 + mass_ranks[tree.cluster_roots]
    return ClusterStatistics(tfce * np.sign(statistic), labels, mass)


def compute_max_cluster_statistics(
    statistic: np.ndarray, neighbor_indices: np.ndarray, threshold: float, *, tfce: bool
) -> tuple[float, float]:
    """Return the maximum cluster mass and TFCE of a float32 map. With `tfce=False`, only the mass is meaningful."""
    tree = _build_merge_tree(statistic, neighbor_indices, threshold, all_voxels=tfce)
    return tree.cluster_masses.max(initial=0), tree.tfce.max(initial=0)


def _build_merge_tree(
    statistic: np.ndarray, neighbor_indices: np.ndarray, threshold: float, *, all_voxels: bool
) -> _MergeTree:
    """Build the tree of all voxels, which TFCE needs, or only of the suprathreshold ones."""
    magnitudes = np.abs(statistic)
    if all_voxels:
        voxel_indices = np.argsort(-magnitudes)
    else:
        voxel_indices = np.flatnonzero(magnitudes > threshold)
        voxel_indices = voxel_indices[np.argsort(-magnitudes[voxel_indices])]
    magnitudes = magnitudes[voxel_indices]
    parents, sizes, cluster_roots = np.empty((3, len(voxel_indices)), np.int32)
    tfce = np.empty(len(voxel_indices))
    _link_nodes(statistic, voxel_indices, neighbor_indices, parents, sizes)
    _integrate_tree(magnitudes, parents, sizes, float(threshold), tfce, cluster_roots)
    cluster_roots = cluster_roots[: np.count_nonzero(magnitudes > threshold)]
    cluster_masses = np.bincount(cluster_roots, magnitudes[: len(cluster_roots)] - threshold)
    return _MergeTree(voxel_indices, tfce, cluster_roots, cluster_masses)


@jit
def _link_nodes(
    statistic: np.ndarray,
    voxel_indices: np.ndarray,
    neighbor_indices: np.ndarray,
    parents: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Fill in the parent (or -1) and the subtree size of each node. Only neighbors of the same sign are merged."""
    # A union-find forest over voxels, with union by size. -1 marks a voxel that has not been added, and the extra last
    # element serves the neighbor index -1.
    set_parents = np.full(len(statistic) + 1, -1, np.int32)
    latest_nodes = np.empty(len(statistic), np.int32)  # by set representative
    for node in range(len(voxel_indices)):
        voxel = voxel_indices[node]
        root, size, value = voxel, 1, statistic[voxel]
        set_parents[voxel] = voxel
        for neighbor in range(neighbor_indices.shape[1]):
            other = neighbor_indices[voxel, neighbor]
            if set_parents[other] < 0 or statistic[other] * value <= 0:
                continue
            while set_parents[other] != other:
                set_parents[other] = set_parents[set_parents[other]]
                other = set_parents[other]
            if other != root:
                child = latest_nodes[other]
                parents[child] = node
                if sizes[child] > size:
                    root, other = other, root
                set_parents[other] = root
                size += sizes[child]
        latest_nodes[root], sizes[node], parents[node] = node, size, -1


@jit
def _integrate_tree(
    magnitudes: np.ndarray,
    parents: np.ndarray,
    sizes: np.ndarray,
    threshold: float,
    tfce: np.ndarray,
    cluster_roots: np.ndarray,
) -> None:
    """Fill in each node's TFCE, the integral of sqrt(size) * h**2 over thresholds h, and the root of its cluster."""
    for node in range(len(magnitudes) - 1, -1, -1):
        parent = parents[node]
        lower, parent_tfce = (np.float64(magnitudes[parent]), tfce[parent]) if parent >= 0 else (0.0, 0.0)
        tfce[node] = parent_tfce + np.sqrt(np.float64(sizes[node])) * (np.float64(magnitudes[node]) ** 3 - lower**3) / 3
        cluster_roots[node] = cluster_roots[parent] if lower > threshold else node
