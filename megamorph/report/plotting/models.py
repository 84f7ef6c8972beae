"""Figures of the out-of-sample performance of a model."""

from collections.abc import Callable, Sequence
from typing import TypedDict

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.special import logit, ndtri

from megamorph._utils.disclosure import MIN_GROUP_SIZE
from megamorph.learn.model_selection.splitters import compute_participant_weights
from megamorph.report.components import ImageBlock
from megamorph.report.metrics import METRIC_NAMES, format_covariates, format_metric, get_primary_metrics
from megamorph.report.plotting.style import (
    GRAY,
    PALETTE,
    build_figure_block,
    compute_figure_height,
    create_figure,
    format_label,
    set_row_labels,
)
from megamorph.report.redaction import DisclosurePolicy
from megamorph.report.schema import MetricEstimates, StoredModelResult


class _LineStyle(TypedDict):
    color: str
    linewidth: float
    linestyle: str


_REFERENCE_LINE_STYLE = _LineStyle(color=GRAY, linewidth=0.8, linestyle=":")
_CHANCE_LEVELS = {"auc": 0.5, "balanced_accuracy": 0.5, "r": 0.0}
_MAX_VECTOR_POINTS = 1500  # a larger scatter plot is rasterized
_MAX_BARS = 12
_MAX_BINS = 10
_MIN_CALIBRATION_BIN_SIZE = 10


def compute_stratified_roc_curve(
    scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray, strata: np.ndarray
) -> np.ndarray:
    """Return false and true positive rates, comparing each positive only with the negatives of its own stratum.

    The area under the curve is the weighted fraction of such pairs that are ranked correctly.
    """
    # For each positive: the false positive rates at which its detection starts and ends, which differ if it is tied
    # with negatives, and its weight.
    segments = []
    for stratum in np.unique(strata):
        positives, negatives = (strata == stratum) & is_positive, (strata == stratum) & ~is_positive
        order = np.argsort(-scores[negatives])
        cumulative_weights = np.append(0, weights[negatives][order].cumsum())
        total_weight = cumulative_weights[-1]
        if positives.any() and total_weight > 0:
            negative_keys, positive_keys = -scores[negatives][order], -scores[positives]
            start_rates = cumulative_weights[negative_keys.searchsorted(positive_keys)] / total_weight
            end_rates = cumulative_weights[negative_keys.searchsorted(positive_keys, "right")] / total_weight
            segments.append(np.column_stack([start_rates, end_rates, weights[positives] * total_weight]))
    start_rates, end_rates, pair_weights = np.vstack(segments or [np.array([0, 1, 1])]).T
    false_positive_rates = np.linspace(0, 1, 501)
    true_positive_rates = [
        np.average(np.clip((rate - start_rates) / (end_rates - start_rates + 1e-9), 0, 1), weights=pair_weights)
        for rate in false_positive_rates + 1e-9
    ]
    return np.array([np.append(0, false_positive_rates), np.append(0, true_positive_rates)])


def plot_binary_classification(result: StoredModelResult) -> ImageBlock:
    """Plot the ROC curve, the score distribution of each class, and the calibration."""
    predictions, classes = result["predictions"], result["classes"]
    is_positive = (predictions["truth"] == classes[1]).to_numpy()
    with create_figure(3) as (figure, (roc_axes, score_axes, calibration_axes)):
        _draw_roc_curves(roc_axes, result, is_positive)
        _draw_score_histograms(score_axes, predictions["score"].to_numpy(), is_positive, classes)
        probabilities = predictions[f"probability_{classes[1]}"].to_numpy()
        odds_ratio = 1.0
        if (
            "survival" in result and 0 < is_positive.mean() < 1
        ):  # Censoring removes more of one class than of the other.
            odds_ratio = float(np.exp(logit(result["survival"]["risk"]) - logit(is_positive.mean())))
        _draw_calibration_curve(calibration_axes, probabilities, is_positive, format_label(classes[1]), odds_ratio)
    caption = f"Out-of-sample predictions of {result['target']}."
    if result["site"]:
        caption += " The solid ROC curve compares participants only within a site; the dashed one compares all pairs."
    caption += " Calibration bars are 95% intervals."
    return build_figure_block(f"{result['target']} validation", caption, figure)


def plot_multiclass_classification(result: StoredModelResult) -> ImageBlock:
    """Plot the confusion matrix, and the calibration of all class probabilities together."""
    predictions, classes = result["predictions"], result["classes"]
    height = max(3.4, 1.6 + 0.3 * len(classes))
    with create_figure(2, height=height, width=2 * height + 0.4) as (figure, (confusion_axes, calibration_axes)):
        _draw_confusion_matrix(confusion_axes, np.asarray(result["confusion"]), classes)
        probabilities = predictions[[f"probability_{name}" for name in classes]].to_numpy()
        is_true_class = predictions[["truth"]].to_numpy() == classes
        _draw_calibration_curve(calibration_axes, probabilities.ravel(), is_true_class.ravel(), "a class")
    caption = (
        f"Out-of-sample predictions of {result['target']}, with all sites pooled. Shading is the fraction of each row."
    )
    return build_figure_block(f"{result['target']} validation", caption, figure)


def plot_regression(result: StoredModelResult, policy: DisclosurePolicy) -> ImageBlock:
    """Plot predicted against true values, the distribution of errors, and the calibration of the intervals."""
    predictions, target, covariates = result["predictions"], format_label(result["target"]), format_covariates(result)
    truth = predictions["truth"].to_numpy()
    errors = (predictions["prediction"] - truth).abs().to_numpy()
    with create_figure(3) as (figure, (scatter_axes, error_axes, calibration_axes)):
        if policy.allows_individuals:
            _draw_individual_predictions(scatter_axes, predictions)
        else:
            _draw_binned_predictions(scatter_axes, predictions)
        scatter_axes.axline((truth.mean(), truth.mean()), slope=1, **_REFERENCE_LINE_STYLE)
        bounds = [*scatter_axes.get_xlim(), *scatter_axes.get_ylim()]
        scatter_axes.set(title="Predictions", xlabel=f"True {target}", ylabel=f"Predicted {target}")
        scatter_axes.set(xlim=(min(bounds), max(bounds)), ylim=(min(bounds), max(bounds)))

        quantiles, baseline_errors = np.linspace(0, 0.98, 50), (predictions["baseline"] - truth).abs()
        baseline_label = f"{format_label(covariates)} alone" if covariates else "Predicting the mean"
        error_axes.plot(np.quantile(errors, quantiles), quantiles, label="With the features")
        error_axes.plot(np.quantile(baseline_errors, quantiles), quantiles, "--", label=baseline_label)
        error_axes.set(
            title="Errors", xlabel="Absolute error", ylabel="Cumulative fraction of scans", xlim=0, ylim=(0, 1)
        )
        error_axes.legend(loc="lower right")

        nominal_coverage = np.linspace(0, 0.99, 34)
        observed_coverage = [np.mean(errors <= z * predictions["sd"]) for z in ndtri(0.5 + nominal_coverage / 2)]
        calibration_axes.plot(nominal_coverage, observed_coverage)
        _format_unit_square(calibration_axes, "Calibration", "Nominal coverage of an interval", "Observed coverage")
    caption = f"Out-of-sample predictions of {result['target']}."
    if covariates:
        caption += f" They include the contribution of {covariates}."
    if not policy.allows_individuals:
        caption += " Each point is the mean of a group, with its SD."
    return build_figure_block(f"{result['target']} validation", caption, figure)


def plot_group_metrics(result: StoredModelResult, groups: Sequence[tuple[str, MetricEstimates]]) -> ImageBlock:
    """Plot the primary metrics of all scans, and below them those of each named group."""
    names = ["All", *(name for name, _ in groups)]
    rows = [result, *(estimates for _, estimates in groups)]
    metrics, n_classes = get_primary_metrics(result["metrics"]), len(result.get("classes", ()))
    with create_figure(2, height=compute_figure_height(len(rows)), width=8, sharey=True) as (figure, panels):
        for axes, metric in zip(panels, metrics, strict=True):
            values = np.array([[row["metrics"][metric], *row["intervals"][metric]] for row in rows], float)
            _draw_forest_plot(axes, names, values, METRIC_NAMES[metric])
            if metric == "mae":
                axes.plot([row["baseline"][metric] for row in rows], range(len(rows)), "x", color=PALETTE[1])
                axes.set_xlim(left=0)
            elif metric != "balanced_accuracy" or n_classes == 2:
                axes.axvline(_CHANCE_LEVELS[metric], **_REFERENCE_LINE_STYLE)
    caption = "Out-of-sample metrics by group, with 95% intervals. The dotted line is the chance level."
    if "mae" in metrics:
        caption += " Crosses are the error without the features."
    else:
        caption += " The metrics are undefined for a group with one class."
    if n_classes > 2:
        caption += " The chance level of balanced accuracy is one over the number of classes in a group."
    return build_figure_block(f"{result['target']} by group", caption, figure)


def plot_model_comparison(target: str, table: pd.DataFrame, metric: str) -> ImageBlock:
    """Plot each model's `metric`, and its paired difference from that of the first model."""
    titles = {metric: METRIC_NAMES[metric], "difference": f"Difference from {format_label(table.index[0])}"}
    with create_figure(2, height=compute_figure_height(len(table)), width=8, sharey=True) as (figure, panels):
        for axes, (column, title) in zip(panels, titles.items(), strict=True):
            values = table[[column, f"{column}_low", f"{column}_high"]].to_numpy(float)
            _draw_forest_plot(axes, list(table.index), values, title)
        panels[1].axvline(0, **_REFERENCE_LINE_STYLE)
    return build_figure_block(f"{target} comparison", "The models on the same folds, with 95% intervals.", figure)


def plot_diagnostics(result: StoredModelResult) -> ImageBlock | None:
    """Plot those of the kernel weights, the permutation test and the learning curve that `result` has."""
    # Each function draws one panel and returns its caption.
    draw_functions: list[Callable[[Axes, StoredModelResult], str]] = []
    if len(result.get("relevance", ())) > 1:
        draw_functions.append(_draw_kernel_weights)
    if "permutation" in result:
        draw_functions.append(_draw_permutation_test)
    if len(result.get("learning_curve", ())) > 1:
        draw_functions.append(_draw_learning_curve)
    if not draw_functions:
        return None
    with create_figure(len(draw_functions), height=2.6, width=2.4 + 2.2 * len(draw_functions)) as (figure, panels):
        captions = [draw_panel(axes, result) for draw_panel, axes in zip(draw_functions, panels, strict=True)]
    return build_figure_block(f"{result['target']} checks", " ".join(captions), figure)


def _format_unit_square(axes: Axes, title: str, xlabel: str, ylabel: str) -> None:
    axes.plot([0, 1], [0, 1], **_REFERENCE_LINE_STYLE)
    axes.set(title=title, xlabel=xlabel, ylabel=ylabel, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


def _split_into_bins(values: np.ndarray, min_size: int) -> list[np.ndarray]:
    """Return the row indices of equal-frequency bins, in increasing order of `values`."""
    n_bins = int(np.clip(len(values) // min_size, 1, _MAX_BINS))
    return np.array_split(np.argsort(values, kind="stable"), n_bins)


def _draw_roc_curves(axes: Axes, result: StoredModelResult, is_positive: np.ndarray) -> None:
    predictions = result["predictions"]
    weights = compute_participant_weights(predictions["participant_id"].to_numpy())
    single_stratum = np.zeros(len(predictions))
    strata = pd.factorize(predictions["site"])[0] if result["site"] else single_stratum
    balanced_weights = weights * predictions["weight"].to_numpy()
    curve = compute_stratified_roc_curve(predictions["score"].to_numpy(), is_positive, balanced_weights, strata)
    axes.plot(*curve, label=f"Features: AUC {format_metric('auc', result['metrics']['auc'])}", clip_on=False, zorder=3)
    if covariates := format_covariates(result):
        curve = compute_stratified_roc_curve(predictions["baseline"].to_numpy(), is_positive, weights, single_stratum)
        baseline_auc = format_metric("auc", result["baseline"]["auc"])
        axes.plot(*curve, "--", label=f"{format_label(covariates)} alone: {baseline_auc}")
    _format_unit_square(axes, "ROC curve", "1 - specificity", "Sensitivity")
    axes.legend(loc="lower right")


def _draw_score_histograms(axes: Axes, scores: np.ndarray, is_positive: np.ndarray, classes: Sequence[str]) -> None:
    edges = np.histogram_bin_edges(scores, int(np.clip(np.sqrt(len(scores)) * 1.5, 6, 40))).tolist()
    for class_mask in (~is_positive, is_positive):
        axes.hist(scores[class_mask], edges, alpha=0.65)
    # Explicit handles, because an automatic legend omits labels that start with an underscore.
    axes.legend(axes.containers, map(format_label, classes))
    axes.margins(y=0.2)
    axes.locator_params(axis="y", integer=True)
    axes.set(title="Scores", xlabel="Log likelihood ratio", ylabel="Scans")


def _draw_calibration_curve(
    axes: Axes, probabilities: np.ndarray, outcomes: np.ndarray, class_name: str, odds_ratio: float = 1.0
) -> None:
    """Draw the observed frequencies, after multiplying their odds by `odds_ratio`, against the probabilities."""
    bins = _split_into_bins(probabilities, _MIN_CALIBRATION_BIN_SIZE)
    predicted, observed, n = np.array(
        [(probabilities[rows].mean(), outcomes[rows].mean(), len(rows)) for rows in bins]
    ).T
    observed = odds_ratio * observed / (1 + (odds_ratio - 1) * observed)
    # Wilson's 95% interval, which has a nonzero width even at a frequency of 0 or 1.
    center = (observed + 1.92 / n) / (1 + 3.84 / n)
    half_width = 1.96 * np.sqrt(observed * (1 - observed) / n + 0.96 / n**2) / (1 + 3.84 / n)
    axes.vlines(predicted, center - half_width, center + half_width, color=PALETTE[0], linewidth=0.8, alpha=0.6)
    axes.plot(predicted, observed, "o-", markersize=4, linewidth=1)
    _format_unit_square(axes, "Calibration", f"Predicted probability of {class_name}", "Observed frequency")


def _draw_confusion_matrix(axes: Axes, counts: np.ndarray, classes: Sequence[str]) -> None:
    row_fractions = counts / counts.sum(axis=1, keepdims=True).clip(1e-9)
    axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        color = "white" if row_fractions[row, column] > 0.55 else "black"
        axes.text(column, row, f"{count:.0f}", ha="center", va="center", color=color)
    axes.set_xticks(range(len(classes)), map(format_label, classes), rotation=40, ha="right")
    axes.set_yticks(range(len(classes)), map(format_label, classes))
    axes.set(title="Confusion matrix", xlabel="Predicted class", ylabel="True class")


def _draw_individual_predictions(axes: Axes, predictions: pd.DataFrame) -> None:
    color_by_site = "site" in predictions and 1 < predictions["site"].nunique() <= len(PALETTE)
    groups = dict(iter(predictions.groupby("site"))) if color_by_site else {"": predictions}
    marker_size, rasterized = np.clip(2000 / len(predictions), 2, 14), len(predictions) > _MAX_VECTOR_POINTS
    handles = [
        axes.scatter(rows["truth"], rows["prediction"], s=marker_size, alpha=0.75, linewidths=0, rasterized=rasterized)
        for rows in groups.values()
    ]
    if color_by_site:
        marker_scale = (14 / marker_size) ** 0.5
        axes.legend(handles, map(format_label, groups), loc="upper left", handletextpad=0, markerscale=marker_scale)


def _draw_binned_predictions(axes: Axes, predictions: pd.DataFrame) -> None:
    first_scans = predictions.drop_duplicates("participant_id")
    bins = [first_scans.iloc[rows] for rows in _split_into_bins(first_scans["truth"].to_numpy(), MIN_GROUP_SIZE)]
    statistics = [(rows["truth"].mean(), rows["prediction"].mean(), rows["prediction"].std()) for rows in bins]
    true_means, predicted_means, predicted_stds = np.array(statistics).T
    axes.errorbar(true_means, predicted_means, predicted_stds, fmt="o", markersize=4, linewidth=0.8)


def _draw_forest_plot(axes: Axes, names: Sequence[str], values: np.ndarray, title: str) -> None:
    """Draw rows of an estimate and its lower and upper bounds, with the first row emphasized."""
    estimates, lower_bounds, upper_bounds = values.T
    colors = ["black", *[PALETTE[0]] * (len(names) - 1)]
    axes.hlines(range(len(names)), lower_bounds, upper_bounds, colors=colors, linewidth=1.2)
    axes.scatter(estimates, range(len(names)), s=16, c=colors, zorder=3)
    axes.set_title(title)
    set_row_labels(axes, names)


def _draw_kernel_weights(axes: Axes, result: StoredModelResult) -> str:
    weights = pd.Series(result["relevance"]).nlargest(_MAX_BARS)
    axes.barh(range(len(weights)), 100 * weights)
    axes.set(title="Kernel weights", xlabel="Fraction of the total weight, %")
    set_row_labels(axes, list(weights.index))
    return "Correlated feature sets can substitute for each other, so a small weight does not imply no effect."


def _draw_permutation_test(axes: Axes, result: StoredModelResult) -> str:
    test = result["permutation"]
    null_distribution = np.array(test["null"], float)
    axes.hist(null_distribution[np.isfinite(null_distribution)], 20, color=GRAY)
    axes.axvline(test["observed"], color=PALETTE[1])
    axes.locator_params(axis="y", integer=True)
    axes.set(title=f"Permutation test: p = {test['p']:.2g}", xlabel=METRIC_NAMES[test["metric"]], ylabel="Permutations")
    return f"The line is the observed metric, against those of {len(null_distribution):,} permutations of the target."


def _draw_learning_curve(axes: Axes, result: StoredModelResult) -> str:
    curve, metric = pd.DataFrame(result["learning_curve"]), get_primary_metrics(result["metrics"])[0]
    axes.fill_between(curve["people"], curve[f"{metric}_low"], curve[f"{metric}_high"], alpha=0.2, linewidth=0)
    axes.plot(curve["people"], curve[metric], "o-", markersize=4)
    axes.set(title="Learning curve", xlabel="Participants in the training set", ylabel=METRIC_NAMES[metric], xlim=0)
    return "The band of the learning curve is a 95% interval."
