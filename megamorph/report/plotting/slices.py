"""Slice images of one scan for quality control. They show the brain and the adjacent bone, never the skin or face."""

import io
from functools import cache

import numpy as np
from matplotlib.colors import to_rgba_array
from PIL import Image
from scipy import ndimage

from megamorph.anatomy.atlas import load_atlas_map
from megamorph.anatomy.segmentation.tissue_maps import Segmentation
from megamorph.geometry import Grid, Volume
from megamorph.geometry.grid import transform_points
from megamorph.report.plotting.maps import sample_image
from megamorph.report.plotting.style import TISSUE_COLORS

# The size and the center, in mm in MNI space, of the sagittal, coronal and axial slices.
_SLICE_BOXES_MM = (((0, 204, 196), (-8, -18, 6)), ((168, 0, 196), (0, -16, 6)), ((168, 196, 0), (0, -18, 12)))
_OUTLINE_RGB = (0.1, 0.85, 0.55)
_BRAIN_MARGIN_MM = 8
_MIN_ATLAS_FIT = 0.6  # below this the alignment may be wrong, and the atlas's brain mask could cover the face
_FALLBACK_RADIUS_MM = 60  # a sphere of this radius at the center of a head includes neither the nose nor the lips


def render_scan_slices(scan: Volume, segmentation: Segmentation | None, pixel_mm: float = 1.75) -> bytes:
    """Return a WebP file of sagittal, coronal and axial slices with the intracranial outline, and a tissue slice.

    Without a reliable segmentation, it shows only a sphere at the center of the head.
    """
    if segmentation is not None and segmentation.quality["fit"] >= _MIN_ATLAS_FIT:
        panels = _render_aligned_panels(scan, segmentation, pixel_mm)
    else:
        panels = _render_unaligned_panels(scan, pixel_mm)
    buffer = io.BytesIO()
    pixels = np.rint(np.hstack(panels).clip(0, 1) * 255).astype(np.uint8)
    Image.fromarray(pixels).save(buffer, "webp", quality=80, method=2)
    return buffer.getvalue()


def _render_aligned_panels(scan: Volume, segmentation: Segmentation, pixel_mm: float) -> list[np.ndarray]:
    planes = [transform_points(segmentation.affine, points) for points in _make_mni_planes(pixel_mm)]
    visible_masks = _make_dilated_brain_masks(pixel_mm)
    tissue_maps = [segmentation.maps.get_channel(index) for index in range(len(TISSUE_COLORS))]
    tissue_fractions = [
        np.stack([_sample_finite_values(tissue_map, points) * is_visible / 255 for tissue_map in tissue_maps], -1)
        for points, is_visible in zip(planes, visible_masks, strict=True)
    ]
    intracranial_masks = [fractions.sum(axis=-1) > 0.5 for fractions in tissue_fractions]
    slices = [_sample_finite_values(scan, points) for points in planes]
    panels = _convert_to_rgb(slices, visible_masks, intracranial_masks)
    for panel, mask in zip(panels, intracranial_masks, strict=True):
        panel[ndimage.binary_dilation(mask) & ~mask] = _OUTLINE_RGB
    return [*panels, tissue_fractions[-1] @ to_rgba_array(list(TISSUE_COLORS.values()))[:, :3]]


def _render_unaligned_panels(scan: Volume, pixel_mm: float) -> list[np.ndarray]:
    coarse_scan = scan.subsample_to_spacing(6)
    values = np.nan_to_num(coarse_scan.values, posinf=0, neginf=0)
    head_center = coarse_scan.grid.to_world(np.argwhere(values >= values.mean()).mean(axis=0))
    offsets = [points - points.mean(axis=(0, 1)) for points in _make_mni_planes(pixel_mm)]
    sphere_masks = [np.linalg.norm(offset, axis=-1) < _FALLBACK_RADIUS_MM for offset in offsets]
    slices = [_sample_finite_values(scan, head_center + offset) for offset in offsets]
    return _convert_to_rgb(slices, sphere_masks, sphere_masks)


@cache
def _make_mni_planes(pixel_mm: float) -> list[np.ndarray]:
    """Return the MNI coordinates of each slice's pixels, in display orientation."""
    grids = [
        Grid.from_center(np.maximum(np.divide(size_mm, pixel_mm), 1).astype(int), pixel_mm, center)
        for size_mm, center in _SLICE_BOXES_MM
    ]
    return [np.rot90(grid.compute_coordinates().squeeze()) for grid in grids]


@cache
def _make_dilated_brain_masks(pixel_mm: float) -> list[np.ndarray]:
    brain_mask = load_atlas_map("brain_mask")
    masks = [_sample_finite_values(brain_mask, points) > 0.5 for points in _make_mni_planes(pixel_mm)]
    return [ndimage.distance_transform_edt(~mask, pixel_mm) < _BRAIN_MARGIN_MM for mask in masks]


def _sample_finite_values(image: Volume, points: np.ndarray) -> np.ndarray:
    return np.asarray(np.nan_to_num(sample_image(image, points, mode="constant"), posinf=0, neginf=0))


def _convert_to_rgb(
    slices: list[np.ndarray], visible_masks: list[np.ndarray], window_masks: list[np.ndarray]
) -> list[np.ndarray]:
    """Return RGB images that are black outside `visible_masks`, scaled by the intensities inside `window_masks`."""
    values = np.concatenate([image[mask] for image, mask in zip(slices, window_masks, strict=True)])
    max_intensity = max(1.08 * float(np.percentile(values, 99)), 1e-30) if len(values) else 1
    return [
        np.repeat((image * mask / max_intensity)[..., None], 3, -1)
        for image, mask in zip(slices, visible_masks, strict=True)
    ]
