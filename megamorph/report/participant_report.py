"""The one-page report on a saved model's prediction for one scan."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from megamorph._utils.formatting import format_count, join_with_and
from megamorph.report.components import Block, Card, CardRow, ImageBlock, Paragraph, Section, Table, format_cell
from megamorph.report.metrics import (
    describe_validation_scheme,
    format_estimate,
    get_inline_metric_name,
    get_summary_metrics,
)
from megamorph.report.plotting.predictions import plot_class_probabilities, plot_prediction_interval
from megamorph.report.plotting.style import TISSUE_NAMES
from megamorph.report.schema import ModelDescription

# One row of the table that `Model.predict` returns. Its columns depend on the model and on the names of its classes.
type PredictionRow = Mapping[str, Any]

_MAX_TABLE_ROWS = 12
_METADATA_COLUMNS = ("participant_id", "session_id", "outlier", "note")


def build_participant_sections(
    prediction: PredictionRow,
    model: ModelDescription,
    prevalence: float | None,
    slice_image: bytes | None,
    volumes_ml: Mapping[str, float],
) -> list[Section]:
    """Return the sections on a prediction that was made for `prevalence`, on the scan, and on the model.

    `slice_image` is a WebP file, or None if there is no scan. `volumes_ml` is empty if the scan is not usable.
    """
    sections = [Section("Result", _build_result_blocks(prediction, model, prevalence))]
    if slice_image:
        sections.append(Section("Scan", [ImageBlock("scan", _describe_scan(volumes_ml), "webp", slice_image)]))
    return [*sections, Section("Model", _build_model_blocks(model))]


def _describe_scan(volumes_ml: Mapping[str, float]) -> str:
    legend = "The green line is the intracranial mask. Left is on the left."
    if not volumes_ml:
        return legend
    icv = volumes_ml["icv"]
    tissues = (f"{name} {volumes_ml[key]:.0f} ml ({volumes_ml[key] / icv:.0%})" for key, name in TISSUE_NAMES.items())
    return f"{'. '.join(tissues)}. Intracranial volume {icv:.0f} ml. {legend}"


def _build_result_blocks(prediction: PredictionRow, model: ModelDescription, prevalence: float | None) -> list[Block]:
    # Readers trust a number in spite of any warning beside it, so an unreliable prediction is not shown.
    if prediction["outlier"]:
        text = f"The model is not applicable to this scan, so no result is given: {prediction['note']}."
        return [Paragraph(text, "warning")]
    warnings = [Paragraph(f"Note: {prediction['note']}.", "warning")] if prediction["note"] else []
    if "metrics" not in model:
        return [*warnings, _build_output_table(prediction)]
    if model.get("classes"):
        return [*warnings, *_build_classification_blocks(prediction, model, prevalence)]
    return [*warnings, *_build_regression_blocks(prediction, model)]


def _build_output_table(prediction: PredictionRow) -> Table:
    """Tabulate the outputs of a clustering or normative model."""
    outputs = pd.Series(prediction).drop(list(_METADATA_COLUMNS), errors="ignore").rename_axis("Measure")
    centiles = outputs.filter(regex="^centile ").sort_values(key=lambda centile: -abs(centile - 50))
    outputs = pd.concat([outputs.drop(centiles.index), centiles])
    caption = "The outputs of the model." + (" The most extreme centiles come first." if len(centiles) else "")
    return Table.from_frame(caption, outputs.reset_index(name="Value"), max_rows=_MAX_TABLE_ROWS)


def _build_regression_blocks(prediction: PredictionRow, model: ModelDescription) -> list[Block]:
    target, value, interval = model["target"], prediction["prediction"], (prediction["lower"], prediction["upper"])
    cards = [
        Card(f"Predicted {target}", format_cell(value), f"SD {format_cell(prediction['sd'])}"),
        Card(
            f"{model['coverage']:.0%} interval",
            " to ".join(map(format_cell, interval)),
            "for a population like the training set",
        ),
    ]
    if pd.notna(prediction.get("gap")):
        cards.append(Card("Gap", f"{prediction['gap']:+.3g}", f"predicted minus true, corrected for {target}"))
    return [CardRow(cards), plot_prediction_interval(target, value, interval, model["target_mean"], model["target_sd"])]


def _build_classification_blocks(
    prediction: PredictionRow, model: ModelDescription, prevalence: float | None
) -> list[Block]:
    classes, class_sizes = model["classes"], model["class_sizes"]
    probabilities = pd.Series({name: prediction[f"probability_{name}"] for name in classes})
    reported_class = classes[1] if len(classes) == 2 else prediction["prediction"]
    if prevalence is None and "survival" in model:
        prevalence = model["survival"]["risk"]
    prevalence = prevalence or class_sizes[reported_class] / sum(class_sizes.values())
    prediction_set = str(prediction["set"]).replace("|", " or ") or "no class"
    cards = [
        Card(
            f"Predicted {model['target']}",
            str(prediction["prediction"]),
            f"{model['coverage']:.0%} prediction set: {prediction_set}",
        ),
        Card(
            f"Probability of {reported_class}",
            _format_probability(probabilities[reported_class]),
            f"at a prevalence of {100 * prevalence:.3g}%",
        ),
    ]
    if len(classes) == 2:
        ratio = _format_likelihood_ratio(prediction["score"])
        cards.append(Card("Likelihood ratio", ratio, f"for {classes[1]} against {classes[0]}"))
    return [CardRow(cards), plot_class_probabilities(probabilities)]


def _format_probability(probability: float) -> str:
    """Format a probability as a percentage, capped because no training set is large enough to support certainty."""
    return "over 99%" if probability > 0.99 else "under 1%" if probability < 0.01 else f"{probability:.0%}"


def _format_likelihood_ratio(log_ratio: float) -> str:
    ratio = float(np.exp(np.clip(log_ratio, -20, 20)))
    return "over 100" if ratio > 100 else "under 0.01" if ratio < 0.01 else format_cell(ratio)


def _build_model_blocks(model: ModelDescription) -> list[Block]:
    n_sites = len(model.get("sites") or ())
    text = (
        f"The model was trained on {format_count(model['n'], 'scan')}{f' at {n_sites} sites' if n_sites > 1 else ''}."
    )
    if calibration := model.get("calibration"):
        text += f" It was calibrated to {calibration['site']} on {format_count(calibration['controls'], 'control')}."
    if "metrics" not in model:
        return [Paragraph(text)]
    metrics, intervals = model["metrics"], model["intervals"]
    estimates = join_with_and(
        f"{get_inline_metric_name(metric)} {format_estimate(metric, metrics[metric], intervals[metric])}"
        for metric in (*get_summary_metrics(metrics), "coverage")
        if metric in metrics
    )
    scheme = describe_validation_scheme(model["cv"], model["folds"])
    return [
        Paragraph(f"{text} {model['verdict']}"),
        Paragraph(f"Performance in {scheme}, with 95% intervals: {estimates}.", "note"),
        Paragraph("Performance may be worse on other scanners and populations. This page is not a diagnosis.", "note"),
    ]
