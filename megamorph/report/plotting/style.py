"""The colors and the Matplotlib style of all figures, and their encoding for the page and for print."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from megamorph.report.components import ImageBlock

# The palette of Okabe and Ito, which is distinguishable with any common color vision deficiency.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
GRAY = "#8a8f98"
LIGHT_GRAY = "#e6e8eb"
DIVERGING_COLORMAP = LinearSegmentedColormap.from_list(
    "diverging", ["#b8f3ff", "#1f9bff", "#1238a8", "#8f1010", "#f2561d", "#fff3a0"]
)
LABEL_COLORMAP = mpl.colormaps["tab10"]
TISSUE_COLORS = {"gm": "#E69F00", "wm": "#F4F4F4", "csf": "#2E8FD6"}
TISSUE_NAMES = {"gm": "Grey matter", "wm": "White matter", "csf": "CSF"}

_PANEL_INCHES = 3.0
_PRINT_DPI = 300
_RASTER_DPI = 160
_MAX_LABEL_LENGTH = 28
_RC_PARAMS: dict[Any, Any] = {
    "axes.prop_cycle": mpl.rcsetup.cycler(color=PALETTE),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 8,
    "legend.fontsize": 7.5,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "svg.fonttype": "none",
    "svg.hashsalt": "megamorph",
    "text.parse_math": False,  # a column name may contain dollar signs
    "text.usetex": False,
}


@contextmanager
def _apply_style() -> Iterator[None]:
    with mpl.rc_context(_RC_PARAMS), warnings.catch_warnings():
        # SVG figures keep text as text, so the browser supplies a font for any glyph that Matplotlib lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


@contextmanager
def create_figure(
    n_panels: int = 1, *, height: float = _PANEL_INCHES, width: float | None = None, sharey: bool = False
) -> Iterator[tuple[Figure, list[Axes]]]:
    """Yield a figure and its row of axes. The style applies only inside the `with` block. Sizes are in inches."""
    with _apply_style():
        figure = Figure((width or max(n_panels, 1.4) * _PANEL_INCHES, height), layout="constrained")
        yield figure, list(figure.subplots(1, n_panels, squeeze=False, sharey=sharey)[0])


def encode_figure(figure: Figure, extension: str) -> bytes:
    """Return a figure as a file of print quality."""
    buffer = io.BytesIO()
    metadata = {"Date": None, "Creator": None} if extension == "svg" else None
    with _apply_style():
        figure.savefig(buffer, format=extension, dpi=_PRINT_DPI, metadata=metadata)
    return buffer.getvalue()


def encode_screen_png(figure: Figure) -> bytes:
    """Return a figure as a PNG file of screen resolution. Call this inside the block of `create_figure`."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_RASTER_DPI, pil_kwargs={"compress_level": 4})
    return buffer.getvalue()


def build_figure_block(name: str, caption: str, figure: Figure) -> ImageBlock:
    return ImageBlock(name, caption, "svg", encode_figure(figure, "svg"), figure)


def compute_overlay_opacity(relative_values: np.ndarray) -> np.ndarray:
    """Return the opacity of values from -1 to 1. Small magnitudes are transparent, so that the anatomy is visible."""
    opacity: np.ndarray = np.minimum(3 * np.abs(relative_values) ** 1.5, 1)
    return opacity


def format_label(name: object) -> str:
    """Truncate a user-supplied name to fit an axis, and replace the characters that XML forbids."""
    text = "".join(character if character.isprintable() else " " for character in str(name))
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 1]}\N{HORIZONTAL ELLIPSIS}"


def compute_figure_height(n_rows: int) -> float:
    """Return the height, in inches, of a figure with `n_rows` labeled rows."""
    return 0.9 + 0.2 * max(n_rows, 3)


def set_row_labels(axes: Axes, names: Sequence[object]) -> None:
    """Label the y positions 0, 1, 2 and so on, from the top down."""
    axes.set_yticks(np.arange(len(names)), [format_label(name) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.locator_params(axis="x", nbins=5)
    axes.grid(axis="x", color=LIGHT_GRAY, linewidth=0.6)
    axes.set_axisbelow(True)
