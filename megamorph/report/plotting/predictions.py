"""Figures of the prediction for one participant."""

import pandas as pd

from megamorph.report.components import ImageBlock
from megamorph.report.plotting.style import (
    GRAY,
    PALETTE,
    build_figure_block,
    create_figure,
    format_label,
    set_row_labels,
)

_WIDTH_INCHES = 6.6
_MAX_CLASSES = 6


def plot_prediction_interval(
    target: str, prediction: float, interval: tuple[float, float], training_mean: float, training_std: float
) -> ImageBlock:
    lower_bounds, upper_bounds = (
        [interval[0], training_mean - training_std],
        [interval[1], training_mean + training_std],
    )
    colors = [PALETTE[0], GRAY]
    with create_figure(height=1.1, width=_WIDTH_INCHES) as (figure, (axes,)):
        axes.hlines([0, 1], lower_bounds, upper_bounds, colors=colors, linewidth=7, alpha=0.45)
        axes.scatter([prediction, training_mean], [0, 1], s=40, c=colors, zorder=3)
        set_row_labels(axes, ["This participant", "Training set"])
        axes.set(xlabel=format_label(target), ylim=(1.6, -0.6))
    caption = "The prediction with its interval, and the mean of the training set with one SD on each side."
    return build_figure_block("prediction", caption, figure)


def plot_class_probabilities(probabilities: pd.Series[float]) -> ImageBlock:
    """Plot the largest of `probabilities`, which is indexed by class name."""
    largest = probabilities.nlargest(_MAX_CLASSES)
    with create_figure(height=0.65 + 0.2 * len(largest), width=_WIDTH_INCHES) as (figure, (axes,)):
        axes.barh(range(len(largest)), 100 * largest, height=0.6)
        set_row_labels(axes, list(largest.index))
        axes.set(xlabel="Probability, %", xlim=(0, 100))
    return build_figure_block("probabilities", "The probabilities are valid only at the stated prevalence.", figure)
