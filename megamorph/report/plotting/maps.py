"""Slices of statistical maps and of synthesized brains, as PNG and GIF files."""

import io
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from megamorph.geometry import Grid, Volume
from megamorph.geometry.grid import transform_points
from megamorph.report.plotting.style import (
    DIVERGING_COLORMAP,
    LABEL_COLORMAP,
    compute_overlay_opacity,
    create_figure,
    encode_screen_png,
    format_label,
)

_N_MOSAIC_SLICES = 7
_SLICE_PIXELS = 200  # along the longest side of the brain's bounding box
_MARGIN_MM = 4
_ORTHOGONAL_POSITIONS_MM = (-26, -14, 8)  # through the hippocampus and the ventricles
_FRAME_DURATION_MS = 90


def sample_image(
    image: Volume, points: np.ndarray, *, order: int = 1, mode: Literal["nearest", "constant"] = "nearest"
) -> np.ndarray:
    """Interpolate `image` at world `points` with SciPy, which avoids compiling the interpolation kernels."""
    voxels = np.moveaxis(transform_points(image.grid.inverse_affine, points), -1, 0)
    values: np.ndarray = ndimage.map_coordinates(image.values, voxels, np.float32, order, mode=mode)
    return values


def plot_slice_mosaic(images: Mapping[str, Volume], background: Volume, unit: str | None) -> bytes:
    """Plot a row of slices for each image, with 0 transparent. Without a `unit`, the images hold labels."""
    axis, positions = _select_slice_positions(list(images.values()), background)
    base_plane, normal = _make_slice_plane(background, axis, 0), np.eye(3, dtype=np.float32)[axis]
    slice_height, slice_width = base_plane.shape[:2]
    points = np.hstack([base_plane + normal * np.float32(position) for position in positions])
    underlay = np.tile(sample_image(background, points), (len(images), 1))
    overlay = np.ma.masked_equal(np.vstack([sample_image(image, points, order=0) for image in images.values()]), 0)
    width = 6.5 if len(positions) > 1 else 2.6
    height = width * underlay.shape[0] / underlay.shape[1]
    with create_figure(height=height + 0.1, width=width + 0.7) as (figure, (axes,)):
        axes.imshow(underlay, cmap="gray", vmin=0, vmax=1.15 * np.quantile(background.values, 0.995))
        if unit is None:
            n_colors = LABEL_COLORMAP.N
            color_indices = (overlay - 1) % n_colors
            axes.imshow(color_indices, cmap=LABEL_COLORMAP, vmin=-0.5, vmax=n_colors - 0.5, interpolation="nearest")
        else:
            limit = max(float(np.abs(image.values).max()) for image in images.values()) or 1
            opacity = compute_overlay_opacity(overlay.filled(0) / limit).clip(max=0.9)
            artist = axes.imshow(
                overlay, cmap=DIVERGING_COLORMAP, vmin=-limit, vmax=limit, alpha=opacity, interpolation="nearest"
            )
            figure.colorbar(artist, ax=axes, label=unit, fraction=0.03, pad=0.01)
        for row, name in enumerate(images):
            axes.text(3, row * slice_height + 3, format_label(name), color="white", va="top", fontweight="bold")
        for column, position in enumerate(positions):
            label = f"{'xyz'[axis]}={position:.0f}"
            axes.text(column * slice_width + 3, len(underlay) - 3, label, color="white", fontsize=6)
        axes.set_axis_off()
        return encode_screen_png(figure)


def plot_brain_rows(brains: Mapping[str, Volume]) -> bytes:
    """Plot a labeled row of three orthogonal slices for each brain."""
    rows = _render_orthogonal_slices(list(brains.values()))
    image = np.vstack(rows)
    with create_figure(height=4.5 * image.shape[0] / image.shape[1], width=4.5) as (figure, (axes,)):
        axes.imshow(image, cmap="gray", vmin=0, vmax=255)
        for index, name in enumerate(brains):
            axes.text(3, index * len(rows[0]) + 3, name, color="white", va="top", fontweight="bold")
        axes.set_axis_off()
        return encode_screen_png(figure)


def render_brain_animation(brains: Sequence[Volume], captions: Sequence[str]) -> bytes:
    """Return a GIF that loops forward and backward through `brains`, pausing at the first and the last."""
    frames = [Image.fromarray(pixels) for pixels in _render_orthogonal_slices(brains)]
    for frame, caption in zip(frames, captions, strict=True):
        ImageDraw.Draw(frame).text((4, 2), caption, fill=255, font_size=13)
    buffer, loop = io.BytesIO(), frames + frames[-2:0:-1]
    durations = [_FRAME_DURATION_MS * (8 if index in (0, len(frames) - 1) else 1) for index in range(len(loop))]
    loop[0].save(buffer, "gif", save_all=True, append_images=loop[1:], duration=durations, loop=0)
    return buffer.getvalue()


def _make_slice_plane(background: Volume, axis: int, position: float) -> np.ndarray:
    """Return the world points of a slice through the brain's bounding box, with left on the left and up at the top."""
    foreground = background.grid.to_world(np.argwhere(background.values > 0.2 * background.values.max()))
    lower, upper = foreground.min(axis=0) - _MARGIN_MM, foreground.max(axis=0) + _MARGIN_MM
    pixel_mm = (upper - lower).max() / _SLICE_PIXELS
    shape, center = np.ceil((upper - lower) / pixel_mm).astype(int), (lower + upper) / 2
    shape[axis], center[axis] = 1, position
    return np.rot90(Grid.from_center(shape, pixel_mm, center).compute_coordinates().squeeze(axis))


def _select_slice_positions(images: Sequence[Volume], background: Volume) -> tuple[int, np.ndarray]:
    """Return a world axis and positions on it: axial slices that span the nonzero voxels, or a 2D grid's only slice."""
    grid = background.grid
    if min(grid.shape) == 1:
        axis = int(np.abs(grid.affine[:3, np.argmin(grid.shape)]).argmax())
        return axis, grid.center[[axis]]
    nonzero_images = [image for image in images if image.values.any()] or [background]
    z_coordinates = np.concatenate([image.grid.to_world(np.argwhere(image.values))[:, 2] for image in nonzero_images])
    return 2, np.quantile(z_coordinates, np.linspace(0.05, 0.95, _N_MOSAIC_SLICES), method="nearest")


def _render_orthogonal_slices(brains: Sequence[Volume]) -> list[np.ndarray]:
    """Return, for each brain, a sagittal, a coronal and an axial slice side by side, as uint8 on a common scale."""
    envelope = Volume(np.max([brain.values for brain in brains], axis=0), brains[0].grid)
    planes = [_make_slice_plane(envelope, axis, position) for axis, position in enumerate(_ORTHOGONAL_POSITIONS_MM)]
    height, max_intensity = max(map(len, planes)), np.quantile(envelope.values, 0.999)

    def pad_vertically(image: np.ndarray) -> np.ndarray:
        padding = height - len(image)
        return np.pad(image, [(padding // 2, (padding + 1) // 2), (0, 0)])

    rows = (np.hstack([pad_vertically(sample_image(brain, plane)) for plane in planes]) for brain in brains)
    return [np.rint(255 * (row / max_intensity).clip(0, 1)).astype(np.uint8) for row in rows]
