"""Messages on how a target is confounded: with unused categorical columns, and with the sites."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from megamorph._utils.formatting import format_list
from megamorph._utils.linalg import residualize
from megamorph.io.tables.columns import ID_COLUMNS
from megamorph.stats.residualization import compute_orthonormal_basis
from megamorph.workflows.cohort.controls import MAX_GROUPS
from megamorph.workflows.cohort.covariates import get_max_category_count
from megamorph.workflows.cohort.record import Cohort
from megamorph.workflows.cohort.visits import get_participant_keys

_FAMILY_WISE_ERROR_RATE = 0.01
_MAX_ROWS = 2000
_MIN_INFORMATIVE_FRACTION = 0.9


def describe_unused_predictors(cohort: Cohort, target: str, used_columns: Sequence[str]) -> list[str]:
    """Return a sentence that names the categorical columns which predict `target` beyond the covariates, if any do."""
    is_usable = cohort.table[target].notna().to_numpy() & ~pd.Series(cohort.group_indices).duplicated().to_numpy()
    row_indices = np.flatnonzero(is_usable)
    row_indices = row_indices[:: len(row_indices) // _MAX_ROWS + 1]
    table = cohort.table.iloc[row_indices]
    ignored = {*ID_COLUMNS, *used_columns, *cohort.covariates.columns, cohort.covariates.family, target}
    columns = [column for column in table.columns if column not in ignored and _is_categorical(table, column)]
    if not columns:
        return []
    if pd.api.types.is_numeric_dtype(table[target]):
        responses = table[[target]].to_numpy(float)
    elif _is_categorical(table, target):
        responses = _encode_one_hot(table[target])
    else:
        return []
    covariates = compute_orthonormal_basis(cohort.build_design_matrix()[row_indices])
    residuals = residualize(covariates, responses)
    totals = np.square(residuals).sum(axis=0) + 1e-9 * np.square(responses).sum(axis=0) + 1e-30
    predictors = []
    for column in columns:
        basis = compute_orthonormal_basis(residualize(covariates, _encode_one_hot(table[column])))
        term_count, degrees_of_freedom = basis.shape[1], len(table) - covariates.shape[1] - basis.shape[1]
        if term_count and degrees_of_freedom > 0:
            r_squared = (np.square(basis.T @ residuals).sum(axis=0) / totals).max()
            p_value = fdtrc(
                term_count, degrees_of_freedom, r_squared / (1 - r_squared) * degrees_of_freedom / term_count
            )
            if p_value * len(columns) * len(totals) <= _FAMILY_WISE_ERROR_RATE:
                predictors.append((r_squared, column))
    if not predictors:
        return []
    names = format_list(f"{column} ({r_squared:.0%} of its variance)" for r_squared, column in sorted(predictors)[::-1])
    return [
        f"These columns predict {target} and are not adjusted for: {names}. If one is a scanner, a batch or another "
        "nuisance, name it in `site` or `confounds`."
    ]


def describe_informative_sites(cohort: Cohort, target: str) -> list[str]:
    """Return sentences that count the participants who inform an effect of `target`, if only some sites can."""
    if (site := cohort.covariates.site) is None:
        return []
    table = cohort.table[cohort.table[target].notna()]
    values, sites, participants = table[target], table[site], get_participant_keys(table)
    is_informative = values.groupby(sites).transform("nunique") > 1
    if sites.nunique() < 2 or not is_informative.any():
        return []

    def describe_rows(subject: str, row_mask: pd.Series) -> str:
        return (
            f"Only {sites[row_mask].nunique()} of {sites.nunique()} sites can estimate the effect of {subject}, so "
            f"{participants[row_mask].nunique()} of {participants.nunique()} people inform it."
        )

    is_minority = sites[is_informative].nunique() == 1 or is_informative.mean() < _MIN_INFORMATIVE_FRACTION
    messages = [describe_rows(target, is_informative)] if is_minority else []
    if not pd.api.types.is_numeric_dtype(values) and 2 < values.nunique() <= MAX_GROUPS:
        for level, level_sites in sites[is_informative].groupby(values):
            if level_sites.nunique() == 1 < sites[is_informative].nunique():
                messages.append(describe_rows(f"{target} {level}", sites == level_sites.iloc[0]))
    return messages


def _is_categorical(table: pd.DataFrame, column: str) -> bool:
    """Return whether a column has a few text levels, or fewer integer codes."""
    values = table[column].dropna()
    if not pd.api.types.is_numeric_dtype(values):
        return 1 < values.nunique() <= get_max_category_count(table)
    return 1 < values.nunique() <= MAX_GROUPS and bool((values.to_numpy(float) % 1 == 0).all())


def _encode_one_hot(values: pd.Series) -> np.ndarray:
    codes, levels = pd.factorize(values, use_na_sentinel=False)
    return np.eye(len(levels))[codes]
