"""The summary of a validated model, which `fit` prints as JSON and stores for the report."""

from typing import TypedDict

import numpy as np

from megamorph._utils.formatting import join_with_and
from megamorph.learn.model_selection.evaluation import Evaluation, GroupSummary, MetricSummary
from megamorph.learn.model_selection.metrics import SurvivalMetrics
from megamorph.learn.model_selection.permutation import PermutationResult
from megamorph.learn.models.base import FitDetails
from megamorph.report.schema import GroupGap, ModelSteps, SurvivalSummary
from megamorph.workflows.cohort.record import Cohort
from megamorph.workflows.prediction.brain_age import compare_gaps
from megamorph.workflows.prediction.features import list_model_inputs
from megamorph.workflows.prediction.options import DEFAULT_COMPONENTS, DEFAULT_KEEP, ValidationOptions
from megamorph.workflows.prediction.task import TaskSetup

# With fewer permutations, no p-value can reach the significance level.
_MIN_DECISIVE_PERMUTATIONS = 19
_SIGNIFICANCE_LEVEL = 0.05


class _TargetSummary(TypedDict, total=False):
    """The keys that depend on whether the target is continuous or categorical."""

    target_mean: float
    target_sd: float
    classes: list[str]
    class_sizes: dict[str, int]
    confusion: np.ndarray
    prevalence: float
    survival: SurvivalSummary
    gap: dict[str, GroupGap]


class Diagnostics(TypedDict, total=False):
    """The results of the optional permutation test and learning curve."""

    permutation: PermutationResult
    learning_curve: list[dict[str, float]]


class FitSummary(MetricSummary, _TargetSummary, Diagnostics, FitDetails):
    """The cohort, options and out-of-sample metrics of a model. docs/validation.md describes the keys."""

    target: str
    task: str
    n: int
    participants: int
    n_tested: int
    folds: int
    site: str | None
    sites: list[str]
    confounds: list[str]
    signal: bool
    by_site: dict[str, GroupSummary]
    by_sex: dict[str, GroupSummary]
    model: str
    features: list[str]
    needs: list[str]
    steps: ModelSteps
    cv: str
    where: str | None
    test: str | None
    coverage: float
    left_out: dict[str, str]
    notes: list[str]
    verdict: str


def summarize_fit(
    evaluation: Evaluation,
    cohort: Cohort,
    setup: TaskSetup,
    model: str,
    options: ValidationOptions,
    diagnostics: Diagnostics,
) -> FitSummary:
    task, metrics, has_signal = setup.task, evaluation.summarize_metrics(), _has_signal(evaluation, diagnostics)
    sex_column = None if setup.sex_column == task.target.name else setup.sex_column
    optional_columns = [task.site_column, *task.default_confounds]
    summary: FitSummary = {
        "target": task.target.name,
        "task": "classification" if task.is_classification else "regression",
        "n": len(task.labeled_indices),
        "participants": task.count_participants(task.labeled_indices),
        "n_tested": len(set(evaluation.predictions["row"])),
        "folds": len(evaluation.splits),
        "site": task.site_column,
        "sites": evaluation.predictor.design.sites,
        "confounds": list(task.confounds),
        **metrics,
        "signal": has_signal,
        "by_site": evaluation.summarize_metrics_by(task.phenotypes[task.site_column]) if task.site_column else {},
        # Unlike the task, the candidates have no imputed values.
        "by_sex": evaluation.summarize_metrics_by(cohort.candidates[sex_column]) if sex_column else {},
        **_summarize_target(evaluation),
        **diagnostics,
        **_select_reported_details(evaluation.details),
        "model": model,
        "features": evaluation.predictor.feature_set_names,
        "needs": [
            *list_model_inputs(cohort.snapshot, evaluation.predictor.feature_set_names),
            *(f"the column {name!r}" for name in cohort.covariates.columns if name not in optional_columns),
        ],
        "steps": _summarize_steps(options),
        "cv": options.cv if task.test_mask is None else "test",
        "where": options.where,
        "test": options.test,
        "coverage": options.coverage,
        "left_out": cohort.excluded,
        "notes": list(setup.warnings),
        "verdict": _format_conclusion(
            metrics, task.target.name, join_with_and([task.site_column, *task.confounds]), has_signal
        ),
    }
    row_indices, calculator = evaluation.predictions["row"], evaluation.metric_calculator
    if isinstance(calculator, SurvivalMetrics):
        censored_count = summary["participants"] - sum(summary["class_sizes"].values())
        summary["survival"] = {
            "horizon": calculator.follow_up.horizon,
            "risk": calculator.risk,
            "censored": censored_count,
        }
        summary["prevalence"] = options.prevalence or calculator.risk
        summary["verdict"] += _format_survival(metrics, summary["survival"])
    elif len(task.target.classes) == 2:
        summary["prevalence"] = options.prevalence or (task.targets[row_indices] > 0.5).mean()
    if setup.gap_groups is not None:
        summary["gap"] = compare_gaps(task, setup.gap_groups, row_indices, evaluation.predictions["gap"])
    return summary


def _has_signal(evaluation: Evaluation, diagnostics: Diagnostics) -> bool:
    """Return whether the features predict the target: by any permutation test, or else by the bootstrap."""
    test = diagnostics.get("permutation")
    if test is not None and len(test["null"]) >= _MIN_DECISIVE_PERMUTATIONS:
        return test["p"] <= _SIGNIFICANCE_LEVEL
    return evaluation.has_signal


def _summarize_target(evaluation: Evaluation) -> _TargetSummary:
    task = evaluation.task
    if not task.is_classification:
        targets = task.targets[task.select_reference_rows(task.labeled_indices)]
        return {"target_mean": targets.mean(), "target_sd": targets.std()}
    return {
        "classes": task.target.classes,
        "class_sizes": task.count_class_participants(task.labeled_indices),
        "confusion": evaluation.compute_confusion_matrix(),
    }


def _select_reported_details(details: FitDetails) -> FitDetails:
    """Return the details without the region tables and labels, which are not JSON values."""
    reported: FitDetails = {}
    if "log_evidence" in details:
        reported["log_evidence"] = details["log_evidence"]
    if "relevance" in details:
        reported["relevance"] = details["relevance"]
    if "setting" in details:
        reported["setting"] = details["setting"]
    if "selected" in details:
        reported["selected"] = details["selected"]
    if "unlabelled" in details:
        reported["unlabelled"] = details["unlabelled"]
    return reported


def _summarize_steps(options: ValidationOptions) -> ModelSteps:
    """Return the optional steps that are in use, with their settings."""
    steps: ModelSteps = {}
    if options.mask is not None:
        steps["mask"] = True
    if options.atlas is not None:
        steps["atlas"] = True
    if options.regions:
        steps["regions"] = list(options.regions)
    if options.harmonise:
        steps["harmonise"] = True
    if options.protect:
        steps["protect"] = list(options.protect)
    if options.select:
        steps["select"] = {"method": options.select, "keep": options.keep or DEFAULT_KEEP}
    if options.reduce:
        steps["reduce"] = {"method": options.reduce, "components": options.components or DEFAULT_COMPONENTS}
    if options.outcome:
        steps["outcome"] = {"kind": options.outcome, "horizon": options.horizon}
    if options.sensitivity:
        steps["sensitivity"] = options.sensitivity
    if options.specificity:
        steps["specificity"] = options.specificity
    return steps


def _format_survival(summary: MetricSummary, survival: SurvivalSummary) -> str:
    low, high = summary["intervals"]["concordance"]
    return (
        f" The concordance index is {summary['metrics']['concordance']:.2f} ({low:.2f} to {high:.2f}). The risk within "
        f"{survival['horizon']:g} years is {survival['risk']:.0%}, allowing for {survival['censored']:,} censored."
    )


def _format_conclusion(summary: MetricSummary, target: str, covariates: str, has_signal: bool) -> str:
    """Return the main result in one or two sentences. `covariates` is a phrase, which may be empty."""
    metrics, baseline, intervals = summary["metrics"], summary["baseline"], summary["intervals"]
    is_classification = "auc" in metrics
    key, label = ("auc", "AUC") if is_classification else ("r", "r")
    low, high = intervals[key]
    subject = "The features" if has_signal else "There is no clear sign that the features"
    beyond = f" beyond {covariates}" if covariates else ""
    headline = f"{subject} predict {target}{beyond} ({label} {metrics[key]:.2f}, 95% interval {low:.2f} to {high:.2f})."
    if not is_classification:
        reference = f"from {covariates} alone" if covariates else "for guessing the mean"
        caveat = "" if intervals["mae_gain"][0] > 0 else ", which is no clear gain"
        return (
            f"{headline} The mean absolute error is {metrics['mae']:.3g}, against {baseline['mae']:.3g} "
            f"{reference}{caveat}."
        )
    if not covariates:
        return headline
    return (
        f"{headline} Over all pairs of people, {covariates} alone would give {baseline['auc']:.2f}, and with the "
        f"features {metrics['pooled_auc']:.2f}."
    )
