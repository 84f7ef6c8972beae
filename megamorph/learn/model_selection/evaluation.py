"""Evaluation of a model: its final fit, its out-of-sample metrics with confidence intervals, and learning curves."""

from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from megamorph._utils.executor import SERIAL_EXECUTOR, Executor
from megamorph.learn.data.categorical import format_levels
from megamorph.learn.data.task import PredictionTask
from megamorph.learn.experiment import Experiment
from megamorph.learn.inference.calibration import Predictions
from megamorph.learn.inference.predictor import Predictor
from megamorph.learn.model_selection.cross_validation import (
    Job,
    concatenate_folds,
    fit_final_predictor,
    predict_closed_form_loo,
    predict_split,
    run_jobs,
)
from megamorph.learn.model_selection.metrics import (
    ClassificationMetrics,
    MetricCalculator,
    MetricSamples,
    SurvivalMetrics,
    bootstrap_metrics,
    get_primary_metric,
    make_metric_calculator,
)
from megamorph.learn.model_selection.schemes import CrossValidationScheme, subsample_split
from megamorph.learn.model_selection.splitters import Split
from megamorph.learn.models.base import FitDetails

_RESAMPLE_COUNT = 500
_LEARNING_CURVE_FRACTIONS = (0.125, 0.25, 0.5)
_CHANCE_LEVELS = {"auc": 0.5, "r": 0.0}
_OPTIMISM_CORRECTED_METRICS = (
    "concordance",
    "auc",
    "balanced_accuracy",
    "sensitivity",
    "specificity",
    "r",
    "mae",
    "rmse",
)
# The range of each metric that is not a fraction.
_METRIC_LIMITS = {
    **dict.fromkeys(("r", "pooled_r"), (-1.0, 1.0)),
    **dict.fromkeys(("mae", "rmse"), (0.0, np.inf)),
    **dict.fromkeys(("mae_gain", "difference"), (-np.inf, np.inf)),
}
# Each of two rows in different folds trains the model that tests the other. That pair's term thus enters a
# cross-validated metric twice, which doubles the variance of a metric at chance; resampling the predictions misses it.
_SHARED_TRAINING_VARIANCE_FACTOR = 2.0
_SIGNAL_Z_THRESHOLD = 1.96 * _SHARED_TRAINING_VARIANCE_FACTOR**0.5


class MetricSummary(TypedDict):
    """Estimates and 95% confidence intervals by metric: of the model, and of site and confounds alone."""

    metrics: dict[str, float]
    intervals: dict[str, list[float]]
    baseline: dict[str, float]
    baseline_intervals: dict[str, list[float]]


class GroupSummary(MetricSummary):
    """The metrics of a subgroup of `n` scans."""

    n: int


@dataclass(frozen=True)
class Evaluation:
    """A model's out-of-sample predictions and metrics, and the final predictor, fitted on `training_indices`."""

    task: PredictionTask
    splits: list[Split]
    predictions: Predictions
    metric_calculator: MetricCalculator
    metric_samples: MetricSamples
    predictor: Predictor
    training_indices: np.ndarray
    details: FitDetails

    @property
    def primary_metric(self) -> str:
        return get_primary_metric(self.task)

    @property
    def has_signal(self) -> bool:
        """Whether the primary metric is significantly above chance."""
        samples = self.metric_samples[self.primary_metric]
        standard_error = np.fmax(np.nanstd(samples[1:]), self._compute_min_standard_error())
        return bool(samples[0] - _CHANCE_LEVELS[self.primary_metric] > _SIGNAL_Z_THRESHOLD * standard_error)

    @property
    def classification_metrics(self) -> ClassificationMetrics | None:
        calculator = self.metric_calculator
        if isinstance(calculator, SurvivalMetrics):
            return calculator.classification
        return calculator if isinstance(calculator, ClassificationMetrics) else None

    def summarize_metrics(self) -> MetricSummary:
        return _summarize_samples(self.metric_samples, self.task, self.metric_calculator.predictions["row"])

    def summarize_metrics_by(self, column: pd.Series) -> dict[str, GroupSummary]:
        """Return the metrics within each level of a column that has the index of the task's phenotypes."""
        scored_indices = self.metric_calculator.predictions["row"]
        values = column.loc[self.task.phenotypes.index[scored_indices]]
        levels = format_levels(values)
        summaries: dict[str, GroupSummary] = {}
        for level in sorted(set(levels[values.notna()])):
            indices = np.flatnonzero(levels == level)
            row_indices = scored_indices[indices]
            samples = bootstrap_metrics(
                self.task, self.metric_calculator, n_resamples=_RESAMPLE_COUNT // 2, indices=indices
            )
            summary = _summarize_samples(samples, self.task, row_indices, len(indices) / len(scored_indices))
            summaries[level] = {"n": len(set(row_indices)), **summary}
        return summaries

    def compute_confusion_matrix(self) -> np.ndarray:
        """Count scans by true class (rows) and predicted class (columns), averaged over any repeats."""
        calculator = self.classification_metrics
        assert calculator is not None
        class_count, row_indices = len(self.task.target.classes), calculator.predictions["row"]
        counts = np.zeros((class_count, class_count))
        cells = calculator.labels, calculator.predictions["prediction"]
        np.add.at(counts, cells, 1 / np.bincount(row_indices)[row_indices])
        return counts.round(6)

    def _compute_min_standard_error(self) -> float:
        """Return a floor from the null distribution, because a perfect ranking has no bootstrap variance."""
        row_indices = np.unique(self.metric_calculator.predictions["row"])
        class_sizes = list(self.task.count_class_participants(row_indices).values())
        sizes = np.array(class_sizes or [self.task.count_participants(row_indices)])
        null_variance = np.mean(1 / sizes.clip(1)) / (6 if self.task.is_classification else 1)
        return float(np.sqrt(null_variance) / 2**0.5)


def evaluate_model(
    experiment: Experiment,
    scheme: CrossValidationScheme,
    *,
    executor: Executor = SERIAL_EXECUTOR,
    prevalence: float | None = None,
    closed_form: bool = False,
) -> Evaluation:
    """Validate a model, and fit it on all labeled rows outside any test set.

    `prevalence` is used for the predictive values. `closed_form` computes leave-one-out predictions from a single fit.
    """
    task, splits = experiment.task, scheme.make_splits(experiment.task)
    # The bootstrap also needs the final fit's in-sample predictions.
    train_indices = task.labeled_indices
    test_indices = train_indices if scheme.name == "bootstrap" else None
    validation_jobs: list[Job[Predictions]] = []
    if task.test_mask is not None:
        train_indices, test_indices = splits[0]
    elif closed_form:
        validation_jobs = [partial(predict_closed_form_loo, splits=splits)]
    else:
        validation_jobs = _make_split_jobs(splits)
    # One list of jobs, so that the final fit runs in parallel with the folds.
    final_job = partial(fit_final_predictor, train_indices=train_indices, test_indices=test_indices)
    jobs: list[Job[Any]] = [final_job, *validation_jobs]
    final_fit, *job_predictions = run_jobs(executor, experiment, jobs, "validate")
    predictions = job_predictions[0] if closed_form else concatenate_folds(job_predictions or [final_fit.predictions])
    calculator = make_metric_calculator(task, predictions, prevalence)
    samples = bootstrap_metrics(task, calculator, n_resamples=_RESAMPLE_COUNT)
    if scheme.name == "bootstrap":
        in_sample = bootstrap_metrics(task, make_metric_calculator(task, final_fit.predictions), n_resamples=0)
        samples = _apply_632_plus_rule(samples, in_sample, get_primary_metric(task))
    return Evaluation(
        task, splits, predictions, calculator, samples, final_fit.predictor, train_indices, final_fit.details
    )


def compute_learning_curve(
    experiment: Experiment, evaluation: Evaluation, *, executor: Executor = SERIAL_EXECUTOR
) -> pd.DataFrame:
    """Return the metrics when each fold trains on increasing fractions of its participants.

    The column "people" is the mean number of training participants.
    """
    task, points = experiment.task, []
    for fraction in _LEARNING_CURVE_FRACTIONS:
        splits = [subsample for split in evaluation.splits if (subsample := subsample_split(task, split, fraction))]
        if len(splits) == len(evaluation.splits):
            predictions = concatenate_folds(run_jobs(executor, experiment, _make_split_jobs(splits), "curve"))
            points.append(_summarize_curve_point(task, splits, predictions))
    return pd.DataFrame([*points, _summarize_curve_point(task, evaluation.splits, evaluation.predictions)])


def compute_confidence_interval(
    task: PredictionTask, metric: str, samples: np.ndarray, shared_fraction: float = 1.0
) -> list[float]:
    """Return the 95% interval of one entry of `MetricSamples`: the percentiles, widened for shared training rows.

    `shared_fraction` is the fraction of the training rows that are also among the metric's rows. A test set has none.
    """
    estimate, resamples = samples[0], samples[1:][np.isfinite(samples[1:])]
    if not len(resamples):
        return [np.nan, np.nan]
    variance_factor = 1 + (_SHARED_TRAINING_VARIANCE_FACTOR - 1) * shared_fraction * (task.test_mask is None)
    bounds = estimate + np.sqrt(variance_factor) * (np.quantile(resamples, [0.025, 0.975]) - estimate)
    return [float(bound) for bound in bounds.clip(*_METRIC_LIMITS.get(metric, (0.0, 1.0))).round(12)]


def _make_split_jobs(splits: list[Split]) -> list[Job[Predictions]]:
    return [partial(predict_split, split=split) for split in splits]


def _summarize_curve_point(task: PredictionTask, splits: list[Split], predictions: Predictions) -> dict[str, float]:
    sizes = [task.count_participants(task.select_reference_rows(train_indices)) for train_indices, _ in splits]
    point = {"people": float(np.mean(sizes))}
    samples = bootstrap_metrics(task, make_metric_calculator(task, predictions), n_resamples=_RESAMPLE_COUNT)
    for name in ("auc", "balanced_accuracy") if task.is_classification else ("mae", "r"):
        point[name] = float(samples[name][0])
        point[f"{name}_low"], point[f"{name}_high"] = compute_confidence_interval(task, name, samples[name])
    return point


def _summarize_samples(
    metric_samples: MetricSamples, task: PredictionTask, row_indices: np.ndarray, row_fraction: float = 1.0
) -> MetricSummary:
    summary = MetricSummary(metrics={}, intervals={}, baseline={}, baseline_intervals={})
    for key, samples in metric_samples.items():
        name, estimate = key.removeprefix("baseline_"), round(float(samples[0]), 12)
        interval = compute_confidence_interval(task, name, samples, row_fraction if name == key else 0.0)
        if task.is_classification and interval == [1, 1]:
            # Every resample of a perfect result is perfect, so use the exact binomial bound for the smallest class.
            interval[0] = 0.025 ** (1 / min(filter(None, task.count_class_participants(row_indices).values())))
        if name == key:
            summary["metrics"][name], summary["intervals"][name] = estimate, interval
        else:
            summary["baseline"][name], summary["baseline_intervals"][name] = estimate, interval
    return summary


def _apply_632_plus_rule(out_of_bag: MetricSamples, in_sample: MetricSamples, primary_metric: str) -> MetricSamples:
    """Combine out-of-bag and in-sample metrics by the .632+ rule (Efron and Tibshirani 1997).

    With this many features, Harrell's subtraction of the mean optimism would leave an AUC of 0.8 for pure noise.
    """
    in_sample_value, out_of_bag_value = in_sample[primary_metric][0], out_of_bag[primary_metric][0]
    chance = _CHANCE_LEVELS[primary_metric]
    overfitting_rate = np.clip((in_sample_value - out_of_bag_value) / max(in_sample_value - chance, 1e-9), 0, 1)
    weight = 0.632 / (1 - 0.368 * overfitting_rate) if out_of_bag_value > chance else 1
    return out_of_bag | {
        name: weight * samples + (1 - weight) * in_sample[name][0]
        for name, samples in out_of_bag.items()
        if name in _OPTIMISM_CORRECTED_METRICS
    }
