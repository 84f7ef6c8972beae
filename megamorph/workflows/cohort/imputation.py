"""Imputation of default confounds, so that no scan is excluded for a column that the user did not name.

A missing value is predicted from the scan's features, and never from a target. Replacing it with the mean would leave
the scan unadjusted. Its expectation given the features carries all that the features say about the confound.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from megamorph._utils.linalg import make_block_slices, standardize_with_missing
from megamorph.workflows.cohort.record import Cohort, format_covariates
from megamorph.workflows.cohort.visits import get_participant_keys

_MAX_COLUMNS = 1500
_ROWS_PER_BLOCK = 64
# Multiples of the mean eigenvalue of the features' covariance.
_RIDGE_PENALTIES = np.logspace(-3, 4, 15)


def impute_default_confounds(cohort: Cohort) -> Cohort:
    """Fill the missing values of the default confounds, and report how many there were."""
    table, messages = cohort.table, list(cohort.messages)
    columns = [column for column in cohort.covariates.default_confounds if table[column].isna().any()]
    if not columns:
        return cohort
    features = _read_feature_sample(cohort)
    for column in columns:
        values = table[column]
        is_categorical = not pd.api.types.is_numeric_dtype(values) or values.nunique() <= 2
        if is_categorical:
            values = values.fillna(values.groupby(get_participant_keys(table)).transform("first"))
        is_known = values.notna().to_numpy()
        if is_categorical:
            codes, levels = pd.factorize(values[is_known])
            scores = _predict_by_ridge(features, is_known, np.eye(len(levels))[codes])
            estimates = levels.to_numpy()[scores.argmax(axis=1)]
        else:
            scores = _predict_by_ridge(features, is_known, values[is_known].to_numpy(float)[:, None])
            estimates = scores[:, 0].clip(values.min(), values.max())
        messages.append(
            f"{table[column].isna().sum()} of {len(table)} scans lack {format_covariates([column])}, which was "
            "estimated from their features. Naming it in `confounds` excludes them instead."
        )
        table = table.assign(**{column: values.fillna(pd.Series(estimates, table.index))})
    return replace(cohort, table=table, messages=messages)


def _read_feature_sample(cohort: Cohort) -> np.ndarray:
    """Return a random sample of the standardized columns of each feature set, and an indicator of each site."""
    rng, parts = np.random.default_rng(0), [np.eye(cohort.site_indices.max() + 1)[cohort.site_indices]]
    for name in cohort.features:
        rows = cohort.snapshot.get_feature_rows(name, cohort.scan_ids)
        column_indices = rng.permutation(rows.n_features)[: _MAX_COLUMNS // len(cohort.features) + 1]
        blocks = make_block_slices(len(rows), _ROWS_PER_BLOCK)
        values = np.vstack([rows.select_rows(block).read()[:, column_indices] for block in blocks])
        parts.append(standardize_with_missing(values))
    return np.hstack(parts)


def _predict_by_ridge(features: np.ndarray, is_known: np.ndarray, known_values: np.ndarray) -> np.ndarray:
    """Predict every row by ridge regression, with the penalty that minimizes the generalized cross-validation error."""
    features, mean = features - features[is_known].mean(axis=0), known_values.mean(axis=0)
    left, singular_values, right = np.linalg.svd(features[is_known], full_matrices=False)
    eigenvalues, projections = singular_values**2, left.T @ (known_values - mean)

    def compute_error(penalty: float) -> float:
        shrinkage = eigenvalues / (eigenvalues + penalty)
        residuals = known_values - mean - left @ (shrinkage[:, None] * projections)
        return float(np.square(residuals).sum() / max(len(left) - 1 - shrinkage.sum(), 1e-9) ** 2)

    penalty = min(_RIDGE_PENALTIES * (eigenvalues.mean() + 1e-12), key=compute_error)
    coefficients = right.T @ ((singular_values / (eigenvalues + penalty))[:, None] * projections)
    predictions: np.ndarray = mean + features @ coefficients
    return predictions
