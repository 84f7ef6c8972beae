"""Splits, samples and permutations of rows that keep each group of rows, such as a participant's scans, together.

`groups` gives each row's group. A stratum gives each row's level, and a group takes the level of its first row.
"""

from collections.abc import Sequence

import numpy as np

# The training indices and the test indices.
type Split = tuple[np.ndarray, np.ndarray]

_QUANTILE_BIN_COUNT = 5


def compute_participant_weights(participant_ids: np.ndarray) -> np.ndarray:
    """Return row weights that sum to one for each participant."""
    _, participant_indices, row_counts = np.unique(participant_ids, return_inverse=True, return_counts=True)
    return 1 / row_counts[participant_indices]


def bin_by_quantiles(values: np.ndarray, bin_count: int = _QUANTILE_BIN_COUNT) -> np.ndarray:
    """Return the index of each value's bin, when the bins are equally frequent."""
    return np.searchsorted(np.quantile(values, np.linspace(0, 1, bin_count + 1)[1:-1]), values)


def make_strata(targets: np.ndarray, site_codes: np.ndarray, *, is_classification: bool) -> list[np.ndarray]:
    """Return the strata on which to balance folds, in decreasing priority, for an encoded target."""
    if not is_classification:
        return [site_codes, bin_by_quantiles(targets[:, 0])]
    labels = (targets[:, 0] > 0.5).astype(int) if targets.shape[1] == 1 else targets.argmax(axis=1)
    return [labels, site_codes]


def make_holdout_split(test_mask: np.ndarray, groups: np.ndarray) -> Split:
    """Test on `test_mask`, and train on the groups that have no test row."""
    return np.flatnonzero(~np.isin(groups, groups[test_mask])), np.flatnonzero(test_mask)


def make_predefined_splits(fold_labels: np.ndarray, groups: np.ndarray) -> list[Split]:
    """Return one split for each distinct value of `fold_labels`, which tests on the rows with that value."""
    return [make_holdout_split(fold_labels == label, groups) for label in np.unique(fold_labels)]


def make_stratified_group_folds(
    groups: np.ndarray, strata: Sequence[np.ndarray], *, n_splits: int, seed: int = 0
) -> list[Split]:
    """Split rows into `n_splits` folds that keep each group together and balance `strata` in decreasing priority."""
    return make_predefined_splits(_rank_groups(groups, strata, seed) % n_splits, groups)


def make_bootstrap_splits(groups: np.ndarray, stratum: np.ndarray, *, n_splits: int, seed: int = 0) -> list[Split]:
    """Draw groups with replacement within each level of `stratum`. Train on those drawn, and test on the others."""
    rng = np.random.default_rng(seed)
    _, first_row_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    group_levels = stratum[first_row_indices]
    groups_by_level = [np.flatnonzero(group_levels == level) for level in np.unique(group_levels)]
    splits = []
    for _ in range(n_splits):
        drawn = np.concatenate([rng.choice(candidates, len(candidates)) for candidates in groups_by_level])
        splits.append(make_holdout_split(~np.isin(group_indices, drawn), groups))
    return splits


def sample_groups(groups: np.ndarray, strata: Sequence[np.ndarray], fraction: float, *, seed: int = 0) -> np.ndarray:
    """Return the row indices of a stratified sample of about `fraction` of the groups."""
    ranks = _rank_groups(groups, strata, seed)
    return np.flatnonzero(np.floor(ranks * fraction) > np.floor((ranks - 1) * fraction))


def subsample_rows(row_indices: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced elements of `row_indices`."""
    return row_indices[:: -(-len(row_indices) // max_count)]


def permute_participants(
    participant_ids: np.ndarray, blocks: np.ndarray, seed: int | np.random.Generator
) -> np.ndarray:
    """Return, for each row, the index of the row whose label it takes.

    Two participants are exchangeable only if their rows are equally many and lie in the same exchangeability `blocks`.
    """
    rng = np.random.default_rng(seed)
    order = np.lexsort([blocks, participant_ids])
    boundaries = np.unique(participant_ids[order], return_index=True)[1][1:]
    exchangeable_rows: dict[tuple[int, ...], list[np.ndarray]] = {}
    for row_indices in np.split(order, boundaries):
        exchangeable_rows.setdefault(tuple(blocks[row_indices]), []).append(row_indices)
    permutation = np.arange(len(participant_ids))
    for rows_by_participant in map(np.array, exchangeable_rows.values()):
        permutation[rows_by_participant] = rng.permutation(rows_by_participant)
    return permutation


def _rank_groups(groups: np.ndarray, strata: Sequence[np.ndarray], seed: int) -> np.ndarray:
    """Return the rank of each row's group, when the groups are sorted by `strata` and ties are broken at random."""
    _, first_row_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    tie_breakers = np.random.default_rng(seed).random(len(first_row_indices))
    order = np.lexsort([tie_breakers, *(stratum[first_row_indices] for stratum in reversed(strata))])
    return np.argsort(order)[group_indices]
