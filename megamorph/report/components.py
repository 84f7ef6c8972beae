"""The building blocks of a report page. Every string is plain text, which the HTML template escapes."""

import math
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypedDict

import pandas as pd
from matplotlib.figure import Figure

MISSING_VALUE = "\N{EN DASH}"


@dataclass(frozen=True)
class Paragraph:
    """A paragraph of text. `style` is its CSS class, and `heading` is shown in bold at its start."""

    text: str
    style: Literal["", "warning", "note", "reference"] = ""
    heading: str = ""


class Card(NamedTuple):
    """One prominent value, with a label above it and a line of detail below."""

    label: str
    value: str
    detail: str


@dataclass(frozen=True)
class CardRow:
    """Cards that are shown side by side."""

    cards: list[Card]


@dataclass(frozen=True)
class Table:
    """A static table of formatted cells."""

    caption: str
    header: list[str]
    rows: list[list[str]]

    @classmethod
    def from_frame(cls, caption: str, frame: pd.DataFrame, *, max_rows: int = 100) -> Self:
        if len(frame) > max_rows:
            caption = f"{caption} The first {max_rows} of {len(frame):,} rows."
        rows = [[format_cell(value) for value in row] for row in frame.head(max_rows).itertuples(index=False)]
        return cls(caption, [str(name) for name in frame.columns], rows)


@dataclass(frozen=True)
class ImageBlock:
    """An encoded image. If it was rendered from `figure`, it can also be saved in print formats."""

    name: str
    caption: str
    extension: str
    data: bytes
    figure: Figure | None = None


class LayerData(TypedDict):
    """An 8-bit image for the slice viewer. Level 0 is transparent."""

    shape: list[int]
    world_to_voxel: list[float]  # the first three rows of the affine, flattened
    levels: str  # zlib-compressed, in base64
    color_table: str  # RGBA bytes for each level, in base64


class OverlayData(LayerData):
    """An overlay, whose levels 1 to 255 span `min_value` to `max_value`."""

    name: str
    caption: str
    is_label_image: bool
    interpolate: bool
    min_value: float
    max_value: float
    peak: list[float] | None  # the world position that the viewer moves to when the overlay is selected


class SliceViewerData(TypedDict):
    """The input of assets/slice_viewer.js. Positions are world coordinates in mm."""

    background: LayerData
    overlays: list[OverlayData]
    initial_position: list[float]
    lower_bounds: list[float]
    upper_bounds: list[float]
    coordinate_label: str


@dataclass(frozen=True)
class SliceViewer:
    """An interactive view of three orthogonal slices."""

    widget_name: ClassVar[str] = "slice-viewer"
    caption: str
    data: SliceViewerData


class ScanTableColumn(TypedDict):
    """A column of the scan table."""

    key: str
    title: str
    description: str
    decimals: int


class ScanTableRow(TypedDict):
    """A row of the scan table."""

    cells: list[str | float | None]
    outlier_columns: list[int]
    message: str
    thumbnail_index: int | None


class ScanTableData(TypedDict):
    """The input of assets/scan_table.js. The thumbnails are data URIs."""

    columns: list[ScanTableColumn]
    rows: list[ScanTableRow]
    thumbnails: list[str]


@dataclass(frozen=True)
class ScanTable:
    """A sortable and searchable table of each scan's quality metrics and slices."""

    widget_name: ClassVar[str] = "scan-table"
    caption: str
    data: ScanTableData


type Block = Paragraph | CardRow | Table | ImageBlock | SliceViewer | ScanTable


@dataclass(frozen=True)
class Section:
    """A titled part of a page. A study report collects `summary` at its top, and `methods_text` in its methods."""

    title: str
    blocks: list[Block]
    summary: list[Paragraph] = field(default_factory=list)
    methods_text: str = ""


def format_cell(value: Any) -> str:
    """Format a scalar for display: about three significant digits, with an exponent only for a tiny number."""
    if pd.isna(value):
        return MISSING_VALUE
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{int(value):,}"
    if isinstance(value, Real) and math.isfinite(value):
        return f"{float(value):,.0f}" if abs(float(value)) >= 100 else f"{float(value):.3g}"
    return str(value)
