"""Relatives and duplicates: participants whose rows are not independent of each other."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from megamorph._utils.linalg import standardize_with_missing
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import FAMILY_ALIASES, find_column, find_columns_by_alias
from megamorph.pipeline.feature_sets import get_feature_set
from megamorph.workflows.cohort.options import CohortOptions
from megamorph.workflows.cohort.record import Cohort
from megamorph.workflows.cohort.visits import get_participant_keys

_MIN_FAMILY_COUNT = 4
# Rows are compared on the measures that have at least this many distinct values, or one for every fourth row.
_MIN_DISTINCT_VALUES = 20
_MIN_MEASURES_FOR_EXACT_DUPLICATES = 3
_MIN_MEASURES_FOR_NEAR_DUPLICATES = 8
# A near duplicate, such as a rounded copy, is closer to a row than this fraction of the distance to its neighbors.
_MAX_DISTANCE_RATIO = 0.1
_NEIGHBOR_COUNT = 9
_PROJECTION_DIMENSIONS = 8


def assign_families(cohort: Cohort, options: CohortOptions) -> Cohort:
    """Link the participants who share a family or a row of measures. `options.family` may turn both off."""
    if options.ignores_family:
        return cohort
    table, messages = cohort.table, list(cohort.messages)
    participant_indices = pd.factorize(get_participant_keys(table), sort=True)[0]
    links = [np.zeros((2, 0), int)]
    if column := _resolve_family_column(table, options.family):
        links.append(participant_indices[_link_equal_codes(pd.factorize(table[column])[0])])
        if count := _count_linked(links[-1]):
            messages.append(f"{count} participants have relatives by {column}, and each family is kept together.")
    for name in cohort.features:
        if get_feature_set(name, cohort.snapshot.feature_set_descriptions).is_tabular:
            values = cohort.snapshot.get_feature_rows(name, cohort.scan_ids).read()
            links.append(participant_indices[find_duplicate_rows(values)])
            if count := _count_linked(links[-1]):
                messages.append(
                    f"{count} participants have the same values of {name} as another, as if entered twice. They are "
                    "kept together like a family."
                )
    first, second = np.hstack(links)
    if (first == second).all():
        return cohort
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(participant_indices.max() + 1,) * 2)
    families = pd.Series(connected_components(graph, directed=False)[1][participant_indices], table.index)
    return replace(cohort, families=families, covariates=replace(cohort.covariates, family=column), messages=messages)


def find_duplicate_rows(values: np.ndarray) -> np.ndarray:
    """Return the pairs of rows of measures that are equal or nearly so, as an array of shape (2, pairs).

    Rows of few or discrete measures, such as genotypes, are equal by chance and are never duplicates.
    """
    distinct_counts = pd.DataFrame(values).nunique().to_numpy()
    values = values[:, distinct_counts >= max(min(_MIN_DISTINCT_VALUES, len(values) / 4), _MIN_FAMILY_COUNT)]
    row_indices = np.flatnonzero(np.isfinite(values).sum(axis=1) >= _MIN_MEASURES_FOR_EXACT_DUPLICATES)
    codes = pd.factorize(np.array([row.tobytes() for row in values[row_indices]], object))[0]
    exact_pairs: np.ndarray = row_indices[_link_equal_codes(codes)]
    row_indices = row_indices[np.unique(codes, return_index=True)[1]]
    row_indices = row_indices[np.isfinite(values[row_indices]).sum(axis=1) >= _MIN_MEASURES_FOR_NEAR_DUPLICATES]
    if len(row_indices) <= _NEIGHBOR_COUNT:
        return exact_pairs
    # A tree finds candidates in a random projection, and their distances are then measured in full.
    scores = standardize_with_missing(values[row_indices])
    projected = scores @ np.random.default_rng(0).normal(size=(scores.shape[1], _PROJECTION_DIMENSIONS))
    neighbors = np.asarray(KDTree(projected).query(projected, list(range(2, _NEIGHBOR_COUNT + 2)), eps=0.5)[1])
    distances = np.column_stack([np.linalg.norm(scores - scores[indices], axis=1) for indices in neighbors.T])
    rows, ranks = np.nonzero(distances <= _MAX_DISTANCE_RATIO * np.median(distances, axis=1, keepdims=True))
    return np.hstack([exact_pairs, row_indices[np.stack([rows, neighbors[rows, ranks]])]])


def _resolve_family_column(table: pd.DataFrame, name: str | None) -> str | None:
    """Return the column `name`, or else one that is named like a family ID and is no flag such as a family history."""
    if name is None:
        columns = find_columns_by_alias(table, FAMILY_ALIASES)
        return next((column for column in columns if _identifies_families(table[column])), None)
    column = find_column(table, name)
    if (family_count := table[column].nunique() + table[column].isna().sum()) < _MIN_FAMILY_COUNT:
        raise MegamorphError(
            f"The `family` column {column!r} has only {family_count} families, and at least {_MIN_FAMILY_COUNT} "
            "independent ones are needed."
        )
    return column


def _identifies_families(values: pd.Series) -> bool:
    sizes = values.value_counts()
    return len(sizes) >= _MIN_FAMILY_COUNT and sizes.max() <= len(values) / _MIN_FAMILY_COUNT


def _link_equal_codes(codes: np.ndarray) -> np.ndarray:
    """Return pairs of row indices that connect the rows of each code. The code -1 is a missing value."""
    _, first_indices, inverse = np.unique(codes, return_index=True, return_inverse=True)
    row_indices = np.flatnonzero((codes >= 0) & (first_indices[inverse] != np.arange(len(codes))))
    return np.stack([first_indices[inverse[row_indices]], row_indices])


def _count_linked(pairs: np.ndarray) -> int:
    return len(np.unique(pairs[:, pairs[0] != pairs[1]]))
