"""Display names and formatting of performance metrics, and descriptions of how they were estimated."""

from collections.abc import Collection, Sequence

import pandas as pd

from megamorph._utils.formatting import format_count, join_with_and
from megamorph.report.components import MISSING_VALUE
from megamorph.report.schema import StoredModelResult

METRIC_NAMES = {
    "concordance": "Concordance index",
    "auc": "AUC",
    "balanced_accuracy": "Balanced accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "brier": "Brier score",
    "calibration_error": "Calibration error",
    "pooled_auc": "Pooled AUC",
    "mae": "Mean absolute error",
    "r": "Correlation",
    "rmse": "Root mean square error",
    "mae_gain": "Error reduction from the features",
    "pooled_r": "Pooled correlation",
    "coverage": "Coverage",
}
_METRICS_IN_TARGET_UNITS = ("mae", "rmse", "mae_gain", "gap")


def get_primary_metrics(available: Collection[str]) -> tuple[str, str]:
    """Return the two main metrics of a classifier or of a regression model, whichever `available` belongs to."""
    return ("auc", "balanced_accuracy") if "auc" in available else ("mae", "r")


def get_summary_metrics(available: Collection[str]) -> list[str]:
    """Return the primary metrics, followed by those of concordance, sensitivity and specificity that are available."""
    further_metrics = ("concordance", "sensitivity", "specificity")
    return [*get_primary_metrics(available), *(key for key in further_metrics if key in available)]


def get_inline_metric_name(metric: str) -> str:
    """Return a metric's display name for use inside a sentence."""
    name = METRIC_NAMES[metric]
    return name if name.isupper() else name.lower()


def format_metric(metric: str, value: float | None) -> str:
    if value is None or pd.isna(value):
        return MISSING_VALUE
    if metric not in _METRICS_IN_TARGET_UNITS:
        return f"{value:.2f}"
    return f"{value:#.3g}" if abs(value) < 99 else f"{value:,.0f}"


def format_interval(metric: str, interval: Sequence[float | None]) -> str:
    bounds = [format_metric(metric, bound) for bound in interval]
    return MISSING_VALUE if MISSING_VALUE in bounds else " to ".join(bounds)


def format_estimate(metric: str, value: float | None, interval: Sequence[float | None]) -> str:
    """Return text such as "0.81 (0.74 to 0.88)", without the interval if it is undefined."""
    value_text, interval_text = format_metric(metric, value), format_interval(metric, interval)
    return value_text if interval_text == MISSING_VALUE else f"{value_text} ({interval_text})"


def format_covariates(result: StoredModelResult) -> str:
    """Return the columns that a model was adjusted for, such as "site, age and sex", or "" if there are none."""
    return join_with_and([result["site"] or None, *result["confounds"]])


def describe_validation_scheme(cv: str, n_splits: int, *, n_folds: int | None = None) -> str:
    """Return a noun phrase for the scheme `cv`. `n_splits` counts all repeats, and `n_folds` those of one, if known."""
    if n_folds is None:
        kfold = f"stratified cross-validation with {n_splits} splits"
    else:
        repeats = f", repeated {n_splits // n_folds} times" if n_splits > n_folds else ""
        kfold = f"stratified {n_folds}-fold cross-validation{repeats}"
    return {
        "kfold": kfold,
        "loo": "leave-one-participant-out cross-validation",
        "split-half": f"{format_count(n_splits // 2, 'repeat')} of split-half cross-validation",
        "bootstrap": f"the .632+ bootstrap with {n_splits} resamples (Efron and Tibshirani 1997)",
        "site": f"leave-one-site-out cross-validation over {n_splits} sites",
        "test": "a held-out test set",
    }[cv]
