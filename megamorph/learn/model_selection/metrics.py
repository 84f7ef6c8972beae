"""Performance metrics that do not credit the features with what site or a confound explains."""

from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np
import pandas as pd

from megamorph._utils.linalg import residualize
from megamorph.exceptions import MegamorphError
from megamorph.learn.data.survival import FollowUp
from megamorph.learn.data.targets import to_class_memberships
from megamorph.learn.data.task import PredictionTask
from megamorph.learn.inference.calibration import Predictions, estimate_class_priors
from megamorph.learn.model_selection.splitters import compute_participant_weights, make_stratified_group_folds
from megamorph.learn.model_selection.weighted_statistics import (
    compute_calibration_error,
    compute_concordance,
    compute_correlation,
    compute_mean,
    compute_mean_recall,
    compute_stratified_auc,
    make_bootstrap_weights,
)

# For each metric's name, its estimate followed by its bootstrap resamples. The prefix "baseline_" marks the metrics of
# site and confounds alone.
type MetricSamples = dict[str, np.ndarray]

# With this many sites, their class frequencies are partly chance, so an in-sample baseline would be optimistic.
_MIN_SITES_TO_CROSS_FIT = 8
_CROSS_FIT_FOLD_COUNT = 5
_CROSS_FIT_ALPHAS = (5.0, 0.2)
_IN_SAMPLE_ALPHA = 0.01
_MAX_WEIGHT_BLOCK_VALUES = 2**21


@dataclass(frozen=True)
class RegressionMetrics:
    """The metrics of predictions of a continuous target.

    "r" is the partial correlation between the features' score and the target, given site and confounds.
    `chance_r_squared` is the fraction of the target's variance that so many covariates would explain by chance.
    """

    targets: np.ndarray
    predictions: Predictions
    score_residuals: np.ndarray
    target_residuals: np.ndarray
    chance_r_squared: float

    @classmethod
    def from_predictions(cls, task: PredictionTask, predictions: Predictions) -> Self:
        row_indices = predictions["row"]
        targets, nuisance = task.targets[row_indices, 0], task.build_nuisance_matrix(row_indices)
        weights = compute_participant_weights(task.participant_ids[row_indices])
        return cls(
            targets,
            predictions,
            score_residuals=residualize(nuisance, predictions["score"], weights),
            target_residuals=residualize(nuisance, targets, weights),
            chance_r_squared=(np.linalg.matrix_rank(nuisance) - 1) / max(weights.sum() - 1, 1),
        )

    def compute_metrics(self, indices: np.ndarray, weights: np.ndarray) -> MetricSamples:
        """Return the metrics of the predictions at `indices`, for each row of `weights`."""
        targets, target_residuals = self.targets[indices], self.target_residuals[indices]
        predictions = {key: values[indices] for key, values in self.predictions.items()}
        errors, baseline_errors = np.abs(predictions["prediction"] - targets), np.abs(predictions["baseline"] - targets)
        baseline_r_squared = compute_correlation((targets - target_residuals).round(9), targets, weights).clip(0) ** 2
        excess_r_squared = (baseline_r_squared - self.chance_r_squared).clip(0)
        return {
            "mae": compute_mean(errors, weights),
            "r": compute_correlation(self.score_residuals[indices], target_residuals, weights),
            "rmse": np.sqrt(compute_mean(errors**2, weights)),
            "mae_gain": compute_mean(baseline_errors - errors, weights),
            "pooled_r": compute_correlation(predictions["prediction"], targets, weights),
            "coverage": compute_mean((predictions["lower"] <= targets) & (targets <= predictions["upper"]), weights),
            "baseline_mae": compute_mean(baseline_errors, weights),
            "baseline_r": np.sqrt(excess_r_squared / max(1 - self.chance_r_squared, 1e-9)),
        }


@dataclass(frozen=True)
class ClassificationMetrics:
    """The metrics of predicted classes. Each pair of classes is compared within sites, with its confounds balanced.

    Attributes
    ----------
    labels, site_codes : ndarray
        The true class and the site of each prediction.
    predictions : Predictions
        The out-of-sample predictions.
    propensities : ndarray
        The class probabilities given site and confounds. They are fitted on the tested rows, because a training fold's
        class frequencies are negatively correlated with the test labels and would understate the effect of site.
    baseline_log_ratios : ndarray
        The log likelihood ratios of site and confounds alone; cross-fitted if there are many sites.
    overlap_weights : dict
        For each pair of class indices, the overlap weights (Li et al. 2018) that balance the confounds.
    prevalence : float or None
        The prevalence for the predictive values; by default that of the tested rows.
    """

    labels: np.ndarray
    site_codes: np.ndarray
    predictions: Predictions
    propensities: np.ndarray
    baseline_log_ratios: np.ndarray
    overlap_weights: dict[tuple[int, int], np.ndarray]
    prevalence: float | None

    @classmethod
    def from_predictions(cls, task: PredictionTask, predictions: Predictions, prevalence: float | None) -> Self:
        row_indices, class_count = predictions["row"], len(task.target.classes)
        labels = to_class_memberships(task.targets[row_indices]).argmax(axis=1)
        site_codes, one_hot = task.site_codes[row_indices], np.eye(class_count)[labels]
        weights = compute_participant_weights(task.participant_ids[row_indices])
        has_all_classes = one_hot.any(axis=0).all()
        if task.confounds and has_all_classes:
            nuisance = task.build_nuisance_matrix(row_indices)
            propensities = estimate_class_priors(nuisance, one_hot, weights, alpha=_IN_SAMPLE_ALPHA)
        else:
            class_sizes = pd.DataFrame(one_hot * weights[:, None]).groupby(site_codes).transform("sum").to_numpy()
            propensities = class_sizes / class_sizes.sum(axis=1, keepdims=True)
        overlap_weights = {
            pair: _compute_overlap_weights(pair, labels, site_codes, propensities, weights)
            for pair in combinations(range(class_count), 2)
        }
        should_cross_fit = len(np.unique(site_codes)) >= _MIN_SITES_TO_CROSS_FIT and has_all_classes
        baseline = _cross_fit_propensities(task, row_indices, one_hot, weights) if should_cross_fit else propensities
        class_frequencies = np.average(one_hot, axis=0, weights=weights)
        baseline_log_ratios = np.log(baseline.clip(1e-6) / class_frequencies.clip(1e-6)).round(9)
        return cls(labels, site_codes, predictions, propensities, baseline_log_ratios, overlap_weights, prevalence)

    def compute_metrics(self, indices: np.ndarray, weights: np.ndarray) -> MetricSamples:
        """Return the metrics of the predictions at `indices`, for each row of `weights`."""
        labels, baseline = self.labels[indices], self.baseline_log_ratios[indices]
        log_ratios, probabilities = self.predictions["log_ratios"][indices], self.predictions["probabilities"][indices]
        one_hot = np.eye(probabilities.shape[1])[labels]
        is_binary = one_hot.shape[1] == 2
        return {
            "auc": self._compute_auc(log_ratios, indices, weights, adjusted=True),
            **(self._compute_binary_metrics if is_binary else self._compute_multiclass_metrics)(indices, weights),
            "brier": compute_mean(np.square(probabilities - one_hot).sum(axis=1) / 2, weights),
            "calibration_error": compute_calibration_error(probabilities, one_hot, weights),
            "coverage": compute_mean(self.predictions["sets"][indices][one_hot > 0], weights),
            "pooled_auc": self._compute_auc(log_ratios + baseline, indices, weights, adjusted=False),
            "baseline_auc": self._compute_auc(baseline, indices, weights, adjusted=False),
            "baseline_balanced_accuracy": compute_mean_recall(baseline.argmax(axis=1), labels, weights),
        }

    def _compute_auc(
        self, logits: np.ndarray, indices: np.ndarray, weights: np.ndarray, *, adjusted: bool
    ) -> np.ndarray:
        """Return the mean AUC over the pairs of classes for which it is defined (Hand and Till 2001).

        If `adjusted`, compare rows only within a site, and apply the overlap weights.
        """
        labels = self.labels[indices]
        strata = self.site_codes[indices] if adjusted else np.zeros(len(labels), int)
        pair_aucs = [np.full(len(weights), np.nan)]  # The result if no pair is present.
        for (negative, positive), overlap_weights in self.overlap_weights.items():
            if negative in labels and positive in labels:
                in_pair = np.flatnonzero((labels == negative) | (labels == positive))
                pair_weights = weights[:, in_pair] * (overlap_weights[indices[in_pair]] if adjusted else 1)
                scores = (logits[:, positive] - logits[:, negative])[in_pair]
                is_positive = labels[in_pair] == positive
                pair_aucs.append(compute_stratified_auc(scores, is_positive, pair_weights, strata[in_pair]))
        auc: np.ndarray = np.ma.masked_invalid(pair_aucs).mean(axis=0).filled(np.nan)
        return auc

    def _compute_binary_metrics(self, indices: np.ndarray, weights: np.ndarray) -> MetricSamples:
        labels, is_predicted_positive = self.labels[indices], self.predictions["prediction"][indices] == 1
        # Within each site both classes get the same total weight, so a rule that depends only on site scores 0.5.
        weights = weights * self.overlap_weights[0, 1][indices]
        cells = 2 * np.unique(self.site_codes[indices], return_inverse=True)[1] + labels
        cell_sizes = weights @ np.eye(cells.max() + 2)[cells]
        own_class_sizes, other_class_sizes = cell_sizes[:, cells], cell_sizes[:, cells ^ 1]
        weights = weights * np.nan_to_num(other_class_sizes / (own_class_sizes + other_class_sizes))
        sensitivity = compute_mean(is_predicted_positive, weights * (labels == 1))
        specificity = compute_mean(~is_predicted_positive, weights * (labels == 0))
        prevalence = self.labels.mean() if self.prevalence is None else self.prevalence
        true_positives, false_positives = prevalence * sensitivity, (1 - prevalence) * (1 - specificity)
        true_negatives, false_negatives = (1 - prevalence) * specificity, prevalence * (1 - sensitivity)
        return {
            "balanced_accuracy": (sensitivity + specificity) / 2,
            "sensitivity": sensitivity,
            "specificity": specificity,
            "ppv": true_positives / (true_positives + false_positives),
            "npv": true_negatives / (true_negatives + false_negatives),
        }

    def _compute_multiclass_metrics(self, indices: np.ndarray, weights: np.ndarray) -> MetricSamples:
        """Return the mean recall, corrected as in Cohen's kappa for the recall expected from site and confounds."""
        labels, predicted = self.labels[indices], self.predictions["prediction"][indices]
        classes = np.unique(labels)
        expected_recall = np.mean(
            [compute_mean(predicted == label, weights * self.propensities[indices, label]) for label in classes], axis=0
        )
        if len(classes) == 1:
            return {"balanced_accuracy": np.full(len(weights), np.nan)}
        kappa = (compute_mean_recall(predicted, labels, weights) - expected_recall) / (1 - expected_recall)
        return {"balanced_accuracy": (1 + (len(classes) - 1) * kappa) / len(classes)}


@dataclass(frozen=True)
class SurvivalMetrics:
    """The concordance index of all participants, and the metrics of the classes of those who are not censored.

    Attributes
    ----------
    follow_up, site_codes : FollowUp, ndarray
        The visits and the site of each prediction.
    predictions : Predictions
        The out-of-sample predictions.
    risk : float
        The estimated fraction that converts by the horizon.
    classification : ClassificationMetrics
        The metrics of the predictions whose class is determined. Each class is weighted to its estimated frequency,
        because a stable participant takes longer to determine and is censored more often.
    """

    follow_up: FollowUp
    site_codes: np.ndarray
    predictions: Predictions
    risk: float
    classification: ClassificationMetrics

    @classmethod
    def from_predictions(cls, task: PredictionTask, predictions: Predictions, prevalence: float | None) -> Self:
        assert task.follow_up is not None
        row_indices = predictions["row"]
        follow_up, nuisance = task.follow_up.select_rows(row_indices), task.build_nuisance_matrix(row_indices)
        if not (follow_up.labels >= 0).any():
            raise MegamorphError(f"No tested participant converted or was followed for {follow_up.horizon:g} years.")
        risk = float(follow_up.impute_labels(predictions["log_ratios"][:, 1], nuisance[:, 1:]).mean())
        determined = _select_predictions(predictions, follow_up.labels >= 0)
        classification = ClassificationMetrics.from_predictions(task, determined, prevalence or risk)
        return cls(follow_up, task.site_codes[row_indices], predictions, risk, classification)

    def compute_metrics(self, indices: np.ndarray, weights: np.ndarray) -> MetricSamples:
        """Return the metrics of the predictions at `indices`, for each row of `weights`."""
        follow_up, scores = self.follow_up.select_rows(indices), self.predictions["log_ratios"][indices, 1]
        concordance = compute_concordance(
            scores, follow_up.stable_until, follow_up.converted_by, weights, self.site_codes[indices]
        )
        labels, is_determined = self.classification.labels, follow_up.labels >= 0
        class_weights = np.array([1 - self.risk, self.risk]) / np.bincount(labels, minlength=2).clip(1)
        determined_indices = (np.cumsum(self.follow_up.labels >= 0) - 1)[indices[is_determined]]
        weights = weights[:, is_determined] * class_weights[labels[determined_indices]]
        if not is_determined.any():  # One row without weight makes every metric NaN.
            determined_indices, weights = np.zeros(1, int), np.zeros((len(weights), 1))
        return {"concordance": concordance} | self.classification.compute_metrics(determined_indices, weights)


type MetricCalculator = ClassificationMetrics | RegressionMetrics | SurvivalMetrics


def get_primary_metric(task: PredictionTask) -> str:
    return "auc" if task.is_classification else "r"


def make_metric_calculator(
    task: PredictionTask, predictions: Predictions, prevalence: float | None = None
) -> MetricCalculator:
    if task.reference_mask is not None and task.reference_mask[predictions["row"]].any():
        predictions = _select_predictions(predictions, task.reference_mask[predictions["row"]])
    if task.follow_up is not None:
        return SurvivalMetrics.from_predictions(task, predictions, prevalence)
    if task.is_classification:
        return ClassificationMetrics.from_predictions(task, predictions, prevalence)
    return RegressionMetrics.from_predictions(task, predictions)


def bootstrap_metrics(
    task: PredictionTask, calculator: MetricCalculator, *, n_resamples: int, indices: np.ndarray | None = None
) -> MetricSamples:
    """Return each metric of the predictions at `indices`, by default all, with resamples of the participants."""
    row_indices = calculator.predictions["row"]
    indices = np.arange(len(row_indices)) if indices is None else indices
    weights = make_bootstrap_weights(
        task.participant_ids[row_indices[indices]], task.group_ids[row_indices[indices]], n_resamples
    )
    weight_blocks = np.array_split(weights, 1 + weights.size // _MAX_WEIGHT_BLOCK_VALUES)
    with np.errstate(divide="ignore", invalid="ignore"):  # A metric is NaN in a resample that lacks a class.
        blocks = [calculator.compute_metrics(indices, weight_block) for weight_block in weight_blocks]
    samples = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    if n_resamples and (errors := samples.get("calibration_error")) is not None:
        # Resampling inflates absolute differences, so the resamples are recentered on the estimate.
        errors[1:] = (errors[1:] - errors[1:].mean() + errors[0]).clip(0)
    return samples


def _select_predictions(predictions: Predictions, mask: np.ndarray) -> Predictions:
    return {key: values[mask] for key, values in predictions.items()}


def _compute_overlap_weights(
    pair: tuple[int, int], labels: np.ndarray, site_codes: np.ndarray, propensities: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Weight each row of two classes by the other class's propensity, with mean one in each class of each site."""
    overlap = np.where(labels == pair[0], propensities[:, pair[1]], propensities[:, pair[0]]) + 1e-12
    overlap /= propensities[:, pair].sum(axis=1) + 2e-12
    sums = pd.DataFrame(np.c_[overlap * weights, weights]).groupby([site_codes, labels]).transform("sum").to_numpy()
    overlap_weights: np.ndarray = np.isin(labels, pair) * overlap * sums[:, 1] / sums[:, 0]
    return overlap_weights


def _cross_fit_propensities(
    task: PredictionTask, row_indices: np.ndarray, one_hot: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Estimate each row's class probabilities from other participants, or without site if that is more likely."""
    nuisance, site_count = task.build_nuisance_matrix(row_indices), len(np.unique(task.site_codes[row_indices]))
    candidates = [estimate_class_priors(nuisance[:, :-site_count], one_hot, weights, alpha=_IN_SAMPLE_ALPHA)]
    if (weights @ one_hot).min() >= _CROSS_FIT_FOLD_COUNT:
        groups, strata = task.group_ids[row_indices], [one_hot.argmax(axis=1)]
        splits = make_stratified_group_folds(groups, strata, n_splits=_CROSS_FIT_FOLD_COUNT)
        for alpha in _CROSS_FIT_ALPHAS:
            propensities = np.empty_like(one_hot)
            for _, test_indices in splits:
                training_weights = weights * ~np.isin(np.arange(len(row_indices)), test_indices)
                priors = estimate_class_priors(nuisance, one_hot, training_weights, alpha=alpha)
                propensities[test_indices] = priors[test_indices]
            candidates.append(propensities)
    return max(candidates, key=lambda candidate: weights @ np.log(candidate[one_hot > 0]))
