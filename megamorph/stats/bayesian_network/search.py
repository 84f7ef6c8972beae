"""The structure search of Bayesian-network morphometry (Herskovits et al. 2004; Chen and Herskovits 2005).

Voxels and clinical variables are categorical. Regions become parents of a variable one at a time, for as long as the
best voxel raises the variable's K2 score significantly more than the best voxel does for permuted labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from megamorph._utils.executor import SerialExecutor
from megamorph.exceptions import MegamorphError
from megamorph.learn.model_selection.splitters import permute_participants
from megamorph.stats.bayesian_network.discretization import discretize_columns, fit_state_thresholds
from megamorph.stats.bayesian_network.k2_score import compute_k2_gains, find_best_parent
from megamorph.stats.bayesian_network.network import STATE_NAMES, BayesianNetwork, NetworkEdge
from megamorph.stats.bayesian_network.region_growing import grow_region
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.masker import Masker
from megamorph.stats.permutation import permute_within_strata
from megamorph.stats.residualization import compute_orthonormal_basis, residualize_in_place

GROUPINGS = ("clustering", "thresholding")
_MAX_PARENTS = 4
_MAX_PERMUTATIONS = 20_000
_N_PAIR_CANDIDATES = 64
_PAIR_ALPHA_FRACTION = 0.2  # of the error rate, spent on pairs of voxels
_MAX_CACHED_STATES = 1 << 29  # of one byte each; a serial search caches them instead of recomputing them in each pass


class _Seeds(NamedTuple):
    """One voxel or a pair, with their gain in log K2 score and its corrected p-value."""

    columns: list[int]
    gain: float
    p_value: float


@dataclass(frozen=True)
class NetworkSearch:
    """The settings of a search. `threshold` is the similarity that `grouping="thresholding"` requires of a voxel."""

    n_states: int = 2
    grouping: str = "clustering"
    threshold: float = 0.6
    permutations: int = 1000
    alpha: float = 0.05

    def fit(
        self,
        matrix: ChunkedMatrix,
        masker: Masker,
        variables: Sequence[np.ndarray],
        covariates: np.ndarray,
        sites: np.ndarray,
        families: np.ndarray | None = None,
    ) -> BayesianNetwork:
        """Find the parent regions of each variable, which is an array of class labels with one for each row.

        `covariates` has the intercept, the site terms and the confounds. Labels are permuted within `sites`, and
        between whole `families` if those are given.
        """
        self._validate_settings(len(variables))
        basis = compute_orthonormal_basis(covariates)
        multimodality = matrix.map_chunks(partial(_compute_multimodality, basis, self.n_states), "fit states")
        peak_columns = masker.find_local_maxima(multimodality + masker.compute_neighbor_mean(multimodality))
        pair_candidates = peak_columns[:_N_PAIR_CANDIDATES]
        states = _build_state_matrix(matrix, basis, self.n_states)

        network = BayesianNetwork([], [], self.n_states)
        for variable_index, labels in enumerate(variables):
            while len(network.get_parents(variable_index)) < _MAX_PARENTS:
                seeds = self._find_seeds(
                    network, states, variable_index, labels, sites, families, pair_candidates, len(variables)
                )
                if seeds is None:
                    break
                self._add_parents(network, states, variable_index, labels, seeds)
        return network

    def _validate_settings(self, n_variables: int) -> None:
        if self.n_states not in STATE_NAMES:
            raise MegamorphError(f"`states` must be 2 or 3, not {self.n_states}.")
        if self.grouping not in GROUPINGS:
            raise MegamorphError(f"`grouping` must be {' or '.join(map(repr, GROUPINGS))}, not {self.grouping!r}.")
        if not 0 < self.threshold <= 1:
            raise MegamorphError(f"`threshold` must be between 0 and 1, not {self.threshold}.")
        min_permutations = round(n_variables / (self.alpha * _PAIR_ALPHA_FRACTION)) - 1
        if not min_permutations <= self.permutations <= _MAX_PERMUTATIONS:
            raise MegamorphError(
                f"`permutations` must be between {min_permutations} and {_MAX_PERMUTATIONS:,}, not {self.permutations}."
            )

    def _find_seeds(
        self,
        network: BayesianNetwork,
        states: ChunkedMatrix,
        variable_index: int,
        labels: np.ndarray,
        sites: np.ndarray,
        families: np.ndarray | None,
        pair_candidates: np.ndarray,
        n_variables: int,
    ) -> _Seeds | None:
        """Return the best further voxel for a variable or else the best pair, or None if neither is significant."""
        parents = network.get_parents(variable_index)
        free_columns = np.flatnonzero(~np.isin(network.get_column_labels(states.n_columns) - 1, parents))
        if not len(free_columns):
            return None
        parent_states = self._encode_joint_states([network.regions[index].states for index in parents], len(labels))
        rng, strata = np.random.default_rng([variable_index, len(parents)]), parent_states * (sites.max() + 1) + sites
        permutations = [
            permute_within_strata(strata, rng) if families is None else permute_participants(families, strata, rng)
            for _ in range(self.permutations)
        ]
        labelings = np.vstack([labels, labels[permutations]]).astype(np.uint8)

        best, gain, p_value = find_best_parent(
            states.select_columns(free_columns), self.n_states, labelings, parent_states
        )
        seeds = _Seeds([free_columns[best]], gain, p_value * n_variables / (1 - _PAIR_ALPHA_FRACTION))
        pair_candidates = np.intersect1d(pair_candidates, free_columns)
        if seeds.p_value > self.alpha and len(pair_candidates) > 1 and len(parents) + 2 <= _MAX_PARENTS:
            # If two regions matter only through their interaction, neither has a significant voxel.
            columns, gain, p_value = self._find_best_pair(states, pair_candidates, labelings, parent_states)
            seeds = _Seeds(columns, gain, p_value * n_variables / _PAIR_ALPHA_FRACTION)
        return None if seeds.p_value > self.alpha + 1e-12 else seeds

    def _find_best_pair(
        self, states: ChunkedMatrix, candidates: np.ndarray, labelings: np.ndarray, parent_states: np.ndarray
    ) -> tuple[list[int], float, float]:
        """Return the pair of `candidates` with the largest joint gain, that gain, and its p-value."""
        first, second = np.triu_indices(len(candidates), 1)
        candidate_states = _read_states(states, candidates)
        pair_states = candidate_states[:, first] * np.uint8(self.n_states) + candidate_states[:, second]
        best, gain, p_value = find_best_parent(
            ChunkedMatrix.from_array(pair_states), self.n_states**2, labelings, parent_states
        )
        pair = [first[best], second[best]]
        single_gains = compute_k2_gains(candidate_states[:, pair], self.n_states, labelings[:1], parent_states)[0]
        if single_gains.max() >= gain - 1e-9:  # two voxels of one region, not an interaction
            pair = [pair[single_gains.argmax()]]
        return [candidates[index] for index in pair], gain, p_value

    def _add_parents(
        self, network: BayesianNetwork, states: ChunkedMatrix, variable_index: int, labels: np.ndarray, seeds: _Seeds
    ) -> None:
        """Add an edge from each seed's region, growing a new region if the seed is not in one."""
        parent_states = [network.regions[index].states for index in network.get_parents(variable_index)]
        seed_states = [_read_states(states, np.array([column]))[:, 0] for column in seeds.columns]
        for index, seed_column in enumerate(seeds.columns):
            column_regions = network.get_column_labels(states.n_columns) - 1
            region_index = int(column_regions[seed_column])
            if region_index < 0:
                other_states = [*parent_states, *seed_states[:index], *seed_states[index + 1 :]]
                region = grow_region(
                    states,
                    n_states=self.n_states,
                    seed_column=seed_column,
                    seed_states=seed_states[index],
                    candidate_columns=np.setdiff1d(np.flatnonzero(column_regions < 0), seeds.columns[index + 1 :]),
                    labels=labels,
                    parent_states=self._encode_joint_states(other_states, len(labels)),
                    similarity_threshold=self.threshold if self.grouping == "thresholding" else None,
                )
                region_index = len(network.regions)
                network.regions.append(region)
            seed_states[index] = network.regions[region_index].states
            if region_index not in network.get_parents(variable_index):
                is_paired = len(seeds.columns) > 1
                network.edges.append(NetworkEdge(region_index, variable_index, seeds.gain, seeds.p_value, is_paired))

    def _encode_joint_states(self, state_arrays: Sequence[np.ndarray], n_rows: int) -> np.ndarray:
        """Combine the states of several nodes into one integer for each row, as digits in base `n_states`."""
        digits = (states.astype(int) * self.n_states**index for index, states in enumerate(state_arrays))
        return sum(digits, np.zeros(n_rows, int))


def _compute_multimodality(basis: np.ndarray, n_states: int, values: np.ndarray, _: slice) -> np.ndarray:
    """Return the fraction of each column's residual variance that lies between its states."""
    return fit_state_thresholds(residualize_in_place(values, basis), n_states)[1]


def _discretize_chunk(basis: np.ndarray, n_states: int, values: np.ndarray) -> np.ndarray:
    return discretize_columns(residualize_in_place(values, basis), n_states)


def _build_state_matrix(matrix: ChunkedMatrix, basis: np.ndarray, n_states: int) -> ChunkedMatrix:
    """Return the states of the residuals from the covariate `basis`, cached in memory where that is possible."""
    states = replace(matrix, transform=partial(_discretize_chunk, basis, n_states))
    if not isinstance(matrix.executor, SerialExecutor) or len(matrix) * matrix.n_columns > _MAX_CACHED_STATES:
        return states
    cached_states = np.empty((len(matrix), matrix.n_columns), np.uint8)
    for values, column_slice in states.iter_chunks():
        cached_states[:, column_slice] = values
    return ChunkedMatrix.from_array(cached_states)


def _read_states(states: ChunkedMatrix, columns: np.ndarray) -> np.ndarray:
    return states.select_columns(columns).map_chunks(lambda values, _: values, "read seed voxels")
