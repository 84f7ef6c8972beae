"""Encoding of images for the slice viewer of a report."""

import base64
import itertools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib as mpl
import numpy as np
from matplotlib.colors import to_rgba_array

from megamorph.geometry import Volume
from megamorph.report.components import LayerData, OverlayData, SliceViewer, SliceViewerData
from megamorph.report.plotting.style import DIVERGING_COLORMAP, LABEL_COLORMAP, compute_overlay_opacity

TEMPLATE_COORDINATE_LABEL = "mm in the template"
_MAX_VOXELS = 3_000_000
_N_LEVELS = 255  # of a byte, apart from the transparent 0
_MARGIN_VOXELS = 3
_INITIAL_OFFSET_MM = (8, 0, 8)  # from the center, which would show the interhemispheric fissure


@dataclass(frozen=True)
class Overlay:
    """An image in which 0 is transparent. With a `color` it holds fractions, such as those of a tissue."""

    name: str
    volume: Volume
    caption: str = ""
    is_label_image: bool = False
    color: str | None = None


def build_slice_viewer(background: Volume, overlays: Sequence[Overlay], coordinate_label: str) -> SliceViewer:
    """Return a viewer that opens at the peak of the first overlay, unless that holds fractions."""
    values = np.nan_to_num(background.values)
    foreground = values > 0.02 * values.max()
    corners = background.grid.to_world(list(itertools.product(*_compute_bounding_box(foreground))))
    max_intensity = float(np.percentile(values[foreground], 99.5)) if foreground.any() else 1
    # 64 gray levels look the same as 256, and compress to half the size.
    levels = (np.rint((values / max_intensity).clip(0, 1) * 63) * 4).astype(np.uint8)
    gray_colors = mpl.colormaps["gray"](np.linspace(0, 1, _N_LEVELS))
    data = SliceViewerData(
        background=_encode_layer(Volume(levels, background.grid), gray_colors),
        overlays=[_encode_overlay(overlay) for overlay in overlays],
        initial_position=(corners.mean(axis=0) + _INITIAL_OFFSET_MM).tolist(),
        lower_bounds=corners.min(axis=0).tolist(),
        upper_bounds=corners.max(axis=0).tolist(),
        coordinate_label=coordinate_label,
    )
    return SliceViewer("Click, drag or use the arrow keys to move the crosshair. Left is on the left.", data)


def _compute_bounding_box(mask: np.ndarray) -> list[tuple[int, int]]:
    """Return the first and last voxel index of `mask` on each axis, with a margin; the whole grid if it is empty."""
    if not mask.any():
        return [(0, size - 1) for size in mask.shape]
    return [
        (max(indices.min() - _MARGIN_VOXELS, 0), min(indices.max() + _MARGIN_VOXELS, size - 1))
        for indices, size in zip(np.nonzero(mask), mask.shape, strict=True)
    ]


def _encode_overlay(overlay: Overlay) -> OverlayData:
    values, grid = np.nan_to_num(overlay.volume.values.astype(np.float32), posinf=0, neginf=0), overlay.volume.grid
    max_value = float(np.abs(values).max()) or 1.0
    min_value = -max_value if values.min() < 0 else 0.0
    level_values = np.linspace(min_value, max_value, _N_LEVELS)
    if overlay.color:
        values = np.rint(values * 32).astype(np.float32) / np.float32(32)  # fewer distinct levels compress better
        colors = to_rgba_array(overlay.color, alpha=(0.8 * level_values).clip(0, 1))
    elif overlay.is_label_image:
        colors = LABEL_COLORMAP((np.rint(level_values).astype(int) - 1) % LABEL_COLORMAP.N)
    else:
        relative_values = level_values / max_value
        colors = DIVERGING_COLORMAP(0.5 + relative_values / 2, alpha=compute_overlay_opacity(relative_values))
    nonzero_levels = 1 + np.rint((values - min_value) / (max_value - min_value) * (_N_LEVELS - 1))
    levels = np.where(values == 0, 0, nonzero_levels).astype(np.uint8)
    peak_value = values[values != 0].min(initial=max_value) if overlay.is_label_image else max_value
    return OverlayData(
        **_encode_layer(Volume(levels, grid), colors),
        name=overlay.name,
        caption=overlay.caption,
        is_label_image=overlay.is_label_image,
        interpolate=bool(overlay.color),
        min_value=min_value,
        max_value=max_value,
        peak=None if overlay.color else grid.to_world(_find_central_voxel(np.abs(values) == peak_value)).tolist(),
    )


def _find_central_voxel(mask: np.ndarray) -> np.ndarray:
    """Return the voxel of `mask` that is nearest to its centroid, or the center of the grid if it is empty."""
    voxels = np.argwhere(mask) if mask.any() else np.array([mask.shape]) // 2
    central_voxel: np.ndarray = voxels[np.linalg.norm(voxels - voxels.mean(axis=0), axis=1).argmin()]
    return central_voxel


def _encode_layer(levels: Volume, colors: np.ndarray) -> LayerData:
    """Encode a uint8 image, subsampled if it is large. `colors` has an RGBA row for each level but 0."""
    while levels.values.size > _MAX_VOXELS:
        levels = levels.subsample_to_spacing(2 * float(levels.grid.voxel_mm.min()))
    color_table = np.rint(np.vstack([np.zeros(4), colors]) * 255).astype(np.uint8)
    return LayerData(
        shape=list(levels.grid.shape),
        world_to_voxel=levels.grid.inverse_affine[:3].ravel().tolist(),
        levels=base64.b64encode(zlib.compress(levels.values.tobytes(), 4)).decode(),
        color_table=base64.b64encode(color_table.tobytes()).decode(),
    )
