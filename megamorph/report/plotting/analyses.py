"""Charts of the results of analyses, as PNG files."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Text
from matplotlib.typing import ColorType

from megamorph.report.plotting.style import (
    GRAY,
    LABEL_COLORMAP,
    LIGHT_GRAY,
    PALETTE,
    compute_figure_height,
    create_figure,
    encode_screen_png,
    format_label,
    set_row_labels,
)


def plot_network(
    region_names: Sequence[str], variable_names: Sequence[str], edges: Sequence[tuple[int, int, str]]
) -> bytes:
    """Draw arrows from regions, colored as in their label image, to variables.

    Each edge is a region index, a variable index and a label.
    """
    height = 0.4 + 0.7 * max(len(region_names), len(variable_names))
    with create_figure(height=height, width=5.5) as (figure, (axes,)):
        region_colors = [LABEL_COLORMAP(index % LABEL_COLORMAP.N) for index in range(len(region_names))]
        region_nodes = _draw_nodes(axes, 0.2, region_names, region_colors)
        variable_nodes = _draw_nodes(axes, 0.82, list(map(format_label, variable_names)), [GRAY] * len(variable_names))
        arrow_style = {"arrowstyle": "-|>", "color": "#333333", "shrinkA": 7, "shrinkB": 7}
        for region_index, variable_index, label in edges:
            start, end = region_nodes[region_index], variable_nodes[variable_index]
            axes.annotate("", (0, 0.5), (1, 0.5), xycoords=end, textcoords=start, arrowprops=arrow_style)
            x, y = 0.45 * np.array(start.get_position()) + 0.55 * np.array(end.get_position())
            axes.text(x, y, label, ha="center", va="center", fontsize=7, backgroundcolor="white", zorder=4)
        axes.set_axis_off()
        return encode_screen_png(figure)


def _draw_nodes(axes: Axes, x: float, names: Sequence[str], colors: Sequence[ColorType]) -> list[Text]:
    """Draw a column of evenly spaced boxes."""
    nodes = []
    for index, (name, color) in enumerate(zip(names, colors, strict=True)):
        box_style = {"boxstyle": "round,pad=0.5", "facecolor": "white", "edgecolor": color, "linewidth": 2}
        nodes.append(axes.text(x, 1 - (index + 0.5) / len(names), name, ha="center", va="center", bbox=box_style))
    return nodes


def plot_clusters(
    component_scores: np.ndarray,
    labels: np.ndarray,
    cluster_counts: np.ndarray,
    stability: np.ndarray,
    min_stability: float,
) -> bytes:
    """Plot the first two components by cluster, with label 0 for controls, and the stability of each cluster count."""
    with create_figure(2) as (figure, (scatter_axes, stability_axes)):
        for label in np.unique(labels):
            x, y = component_scores[labels == label][:, [0, min(1, component_scores.shape[1] - 1)]].T
            color = LABEL_COLORMAP((label - 1) % LABEL_COLORMAP.N) if label else GRAY
            name = f"cluster {label}" if label else "controls"
            scatter_axes.scatter(x, y, s=10, color=color, linewidths=0, alpha=0.8, label=name)
        scatter_axes.set(xlabel="component 1", ylabel="component 2")
        scatter_axes.legend()
        stability_axes.plot(cluster_counts, stability, "o-")
        stability_axes.axhline(min_stability, color=GRAY, linestyle=":")
        stability_axes.set(xlabel="clusters", ylabel="split-half stability", xticks=cluster_counts, ylim=(-0.1, 1.05))
        return encode_screen_png(figure)


def plot_z_scores(
    covariate: np.ndarray, covariate_name: str, z_scores: Mapping[str, np.ndarray], is_control: np.ndarray
) -> bytes:
    """Plot each of `z_scores` against a covariate, with the band that is expected to contain 95% of the controls."""
    width = 2.3 * max(len(z_scores), 1.4)
    with create_figure(len(z_scores), height=2.4, width=width, sharey=True) as (figure, panels):
        for axes, (name, values) in zip(panels, z_scores.items(), strict=True):
            axes.axhspan(-1.96, 1.96, color=LIGHT_GRAY)
            for mask, color, group in ((is_control, PALETTE[0], "controls"), (~is_control, PALETTE[1], "others")):
                if mask.any():
                    axes.scatter(covariate[mask], values[mask], s=8, color=color, linewidths=0, label=group)
            axes.set(title=format_label(name), xlabel=format_label(covariate_name))
        panels[0].set_ylabel("z")
        panels[0].legend()
        return encode_screen_png(figure)


def plot_intervals(names: Sequence[str], means: np.ndarray, half_widths: np.ndarray, unit: str) -> bytes:
    with create_figure(height=compute_figure_height(len(names)), width=5) as (figure, (axes,)):
        axes.axvline(0, color=GRAY, linewidth=0.8)
        axes.errorbar(means, np.arange(len(names)), xerr=half_widths, fmt="o", markersize=3)
        set_row_labels(axes, names)
        axes.set_xlabel(unit)
        return encode_screen_png(figure)
