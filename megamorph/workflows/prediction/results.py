"""The results of `fit` and `compare`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

import numpy as np
import pandas as pd

from megamorph._utils.types import Location
from megamorph.io.tables.columns import ID_COLUMNS
from megamorph.learn.data.categorical import format_levels
from megamorph.learn.data.targets import to_class_memberships
from megamorph.learn.experiment import Experiment
from megamorph.learn.inference.predictor import make_prediction_table
from megamorph.learn.inference.training import pool_small_groups
from megamorph.learn.model_selection.evaluation import Evaluation, compute_confidence_interval
from megamorph.workflows.cohort.record import Cohort
from megamorph.workflows.prediction.saved_model import Model, build_model
from megamorph.workflows.prediction.summary import FitSummary

# The keys of the summary that a model file repeats. The others can identify participants, or describe small groups.
_SHAREABLE_SUMMARY_KEYS = (
    *("target", "model", "task", "classes", "n", "participants", "class_sizes", "features", "site", "sites"),
    *("confounds", "steps", "cv", "folds", "metrics", "intervals", "baseline", "prevalence", "coverage", "verdict"),
    *("log_evidence", "target_mean", "target_sd", "survival", "needs"),
)
# Models are compared by the first metric of each tuple.
_CLASSIFICATION_METRICS: tuple[str, ...] = ("auc", "balanced_accuracy", "brier")
_REGRESSION_METRICS = ("mae", "r", "rmse")


@dataclass(frozen=True, repr=False)
class Fit:
    """A validated model, as `Study.fit` returns it.

    Attributes
    ----------
    summary : dict
        The cohort, the options and the out-of-sample metrics. `megamorph fit --json` prints the same.
    predictions : pandas.DataFrame
        The out-of-sample prediction and the true value of each tested scan, indexed by scan ID.
    cohort : Cohort
        The scans and covariates that were used, and the reason for each exclusion.
    experiment : Experiment
        The task, the features and the learner.
    evaluation : Evaluation
        The splits, the bootstrap resamples of each metric, and the final predictor.
    """

    summary: FitSummary
    predictions: pd.DataFrame
    cohort: Cohort
    experiment: Experiment
    evaluation: Evaluation

    def __repr__(self) -> str:
        return f"Fit({self.summary['verdict']!r})"

    @property
    def metrics(self) -> dict[str, float]:
        """The out-of-sample metrics by name, such as "mae" or "auc"."""
        return self.summary["metrics"]

    @cached_property
    def model(self) -> Model:
        """The final model, which can predict new scans. The first access reads the features once.

        It has no terms for a site or a confound's level of fewer than five participants, which would disclose them.
        """
        training_indices = self.evaluation.training_indices
        predictor = pool_small_groups(self.experiment, self.evaluation.predictor, training_indices)
        predictor = predictor.to_serializable(self.experiment, training_indices)
        summary: Mapping[str, object] = self.summary
        metadata = {key: summary[key] for key in _SHAREABLE_SUMMARY_KEYS if key in summary}
        if (task := self.experiment.task).reference_mask is not None:
            row_indices = task.select_reference_rows(task.labeled_indices)
            metadata |= {"n": len(row_indices), "participants": task.count_participants(row_indices)}
        return build_model(self.cohort.snapshot, predictor, metadata)

    def save(self, location: Location, *, keep_rows: bool = False, overwrite: bool = False) -> None:
        """Write the final model to a file that `load_model` reads.

        Parameters
        ----------
        location : str or path-like
            The path or URL of the file.
        keep_rows : bool, default False
            Whether to save a model that contains the features of the training scans.
        overwrite : bool, default False
            Whether to replace a file other than a model of the same target and kind.
        """
        self.model.save(location, keep_rows=keep_rows, overwrite=overwrite)


class ComparisonSummary(TypedDict):
    """The keys of `FitSummary` that are equal for all compared models."""

    target: str
    n: int
    participants: int
    site: str | None
    confounds: list[str]
    cv: str
    folds: int
    baseline: dict[str, float]
    left_out: dict[str, str]


@dataclass(frozen=True)
class Comparison:
    """The metrics of several models on the same folds.

    Attributes
    ----------
    table : pandas.DataFrame
        For each model, its metrics and its paired difference from the first model, with their 95% intervals.
    summary : dict
        The target, the cohort and the validation scheme.
    """

    table: pd.DataFrame
    summary: ComparisonSummary


def build_comparison(fits: Mapping[str, Fit]) -> Comparison:
    """Compare each fit with the first. All must have the same rows, folds and bootstrap resamples."""
    reference = next(iter(fits.values()))
    metric_names = _CLASSIFICATION_METRICS if "classes" in reference.summary else _REGRESSION_METRICS
    if "survival" in reference.summary:
        metric_names = (*metric_names, "concordance")
    rows: dict[str, dict[str, float]] = {}
    for model, fit in fits.items():
        # Each array holds the estimate and then its resamples.
        metrics = {name: fit.evaluation.metric_samples[name] for name in metric_names}
        metrics["difference"] = metrics[metric_names[0]] - reference.evaluation.metric_samples[metric_names[0]]
        rows[model] = {}
        for name, values in metrics.items():
            low, high = compute_confidence_interval(fit.evaluation.task, name, values)
            rows[model] |= {name: values[0], f"{name}_low": low, f"{name}_high": high}
        rows[model]["log_evidence"] = fit.summary.get("log_evidence", np.nan)
    summary = reference.summary
    return Comparison(
        pd.DataFrame.from_dict(rows, orient="index").rename_axis("model"),
        ComparisonSummary(
            target=summary["target"],
            n=summary["n"],
            participants=summary["participants"],
            site=summary["site"],
            confounds=summary["confounds"],
            cv=summary["cv"],
            folds=summary["folds"],
            baseline=summary["baseline"],
            left_out=summary["left_out"],
        ),
    )


def tabulate_predictions(evaluation: Evaluation, cohort: Cohort, sex_column: str | None) -> pd.DataFrame:
    """Return the out-of-sample prediction of each tested scan: its first, if it was tested several times."""
    task = evaluation.task
    row_indices, first_indices = np.unique(evaluation.predictions["row"], return_index=True)
    predictions = {key: values[first_indices] for key, values in evaluation.predictions.items()}
    phenotypes, classes, targets = task.phenotypes.iloc[row_indices], task.target.classes, task.targets[row_indices]

    table = make_prediction_table(predictions, task.target).set_axis(phenotypes.index)
    if not classes:
        table["baseline"] = predictions["baseline"]
    if (calculator := evaluation.classification_metrics) and len(classes) == 2:  # Censored rows have neither column.
        scored_rows, indices = np.unique(calculator.predictions["row"], return_index=True)
        scan_ids = task.phenotypes.index[scored_rows]
        table["baseline"] = pd.Series(calculator.baseline_log_ratios[indices] @ [-1, 1], scan_ids)
        table["weight"] = pd.Series(calculator.overlap_weights[0, 1][indices], scan_ids)
    table["fold"] = predictions["fold"]
    for name, column in (("site", task.site_column), ("sex", sex_column)):
        if column:
            values = cohort.candidates.loc[phenotypes.index, column]  # These are never imputed.
            table[name] = pd.Series(format_levels(values), phenotypes.index, str).where(values.notna())
    true_values = np.array(classes)[to_class_memberships(targets).argmax(axis=1)] if classes else targets[:, 0]
    if task.follow_up is not None:
        follow_up = task.follow_up.select_rows(row_indices)
        true_values, table["stable_until"] = follow_up.state_names, follow_up.stable_until
        table["converted_by"] = np.where(np.isinf(follow_up.converted_by), np.nan, follow_up.converted_by)
    if task.reference_mask is not None:
        table["control"] = task.reference_mask[row_indices].astype(int)
    return pd.concat([cohort.table.loc[phenotypes.index, ID_COLUMNS].assign(truth=true_values), table], axis=1)
