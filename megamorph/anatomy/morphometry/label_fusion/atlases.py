"""Labelled scans, each registered only to the template, and their fusion in a scan that they reach through it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from megamorph._utils.jit import jit
from megamorph._utils.serialization import serializable
from megamorph.anatomy.morphometry.label_fusion.voting import BORDER_CELL_COUNT, find_cells, vote_on_labels
from megamorph.anatomy.morphometry.label_sampling import compute_smooth_coordinate_map, resample_labels
from megamorph.anatomy.registration.nonlinear import Registration
from megamorph.anatomy.registration.template import Template
from megamorph.anatomy.segmentation.tissue_maps import Segmentation
from megamorph.exceptions import ScanError
from megamorph.geometry import Volume
from megamorph.geometry.grid import transform_points
from megamorph.geometry.interpolation import interpolate_voxel, resample_volume, sample_points
from megamorph.geometry.simd import load_float4, make_float4, max_lanes, min_lanes, pad_to_float4, to_indices

MAX_LABEL_COUNT = 2**16 - 1
# More atlases add time but little accuracy, so a scan uses only those that are most similar in shape.
_MAX_FUSED_ATLAS_COUNT = 20
_SHAPE_SPACING_MM = 12
_MIN_VOXEL_MM = 0.9  # a finer scan is labelled at 1 mm
_MIN_OVERLAP = 0.8  # of the labels with the intracranial space, relative to the smaller of the two


@serializable(label_values="label_values", shape_vector="shape_vector")
@dataclass(frozen=True, eq=False)
class AtlasSummary:
    """The labels that an atlas contains, in ascending order with 0, and a short descriptor of its shape."""

    label_values: np.ndarray
    shape_vector: np.ndarray


@serializable(maps="maps", label_indices="label_indices", voxel_coordinates="voxel_coordinates", summary="summary")
@dataclass(frozen=True, eq=False)
class RegisteredAtlas:
    """A labelled scan, with its transform from the template."""

    maps: np.ndarray  # as in its segmentation
    label_indices: np.ndarray  # of each voxel of `maps` in `summary.label_values`, as uint16
    voxel_coordinates: Volume  # in `maps`, of points in the template's space
    summary: AtlasSummary


def make_registered_atlas(
    labels: Volume, segmentation: Segmentation, registration: Registration, template: Template
) -> RegisteredAtlas:
    """Combine a registered scan with integer `labels` in its world space. Raise ScanError if they do not match it."""
    grid, is_intracranial = segmentation.maps.grid, segmentation.get_tissue_map("mask").values > 0
    values = resample_labels(labels, grid).values
    labelled_count = int(np.count_nonzero(labels.values)) * labels.grid.voxel_mm3 / grid.voxel_mm3
    overlap = int(np.count_nonzero(values[is_intracranial])) / max(
        min(labelled_count, float(is_intracranial.sum())), 1.0
    )
    if overlap < _MIN_OVERLAP:
        raise ScanError(f"only {overlap:.0%} of its labels lie in its brain, so they are not in the scan's space")
    label_values = np.union1d(labels.values, [0]).astype(np.int32)
    if len(label_values) > MAX_LABEL_COUNT or label_values[0] < 0:
        raise ScanError(f"its labels must be at most {MAX_LABEL_COUNT} different non-negative integers")
    coordinates = compute_smooth_coordinate_map(
        template, registration, None, registration.get_displacement(template).grid
    )
    voxel_coordinates = pad_to_float4(transform_points(grid.inverse_affine, coordinates.values[..., :3]))
    return RegisteredAtlas(
        segmentation.maps.values,
        np.searchsorted(label_values, values).astype(np.uint16),
        Volume(voxel_coordinates, coordinates.grid),
        AtlasSummary(label_values, _compute_shape_vector(registration, template)),
    )


def select_atlases(summaries: Sequence[AtlasSummary], registration: Registration, template: Template) -> list[int]:
    """Return the indices of the atlases to fuse for a scan, from the most similar to the least."""
    shape_vector = _compute_shape_vector(registration, template)
    distances = [np.linalg.norm(summary.shape_vector - shape_vector) for summary in summaries]
    return [int(index) for index in np.argsort(distances, kind="stable")[:_MAX_FUSED_ATLAS_COUNT]]


def fuse_labels(
    atlases: Iterable[RegisteredAtlas],
    label_values: np.ndarray,
    segmentation: Segmentation,
    registration: Registration,
    template: Template,
) -> Volume:
    """Return a scan's labels. `label_values` is the sorted union of the atlases', which are read one at a time."""
    intensities, is_intracranial = _make_padded_images(segmentation.maps)
    grid = intensities.grid
    cell_mask = ndimage.maximum_filter(find_cells(is_intracranial), 3)
    flat_indices = np.flatnonzero(cell_mask.repeat(2, 0).repeat(2, 1).repeat(2, 2))
    voxels = np.stack(np.unravel_index(flat_indices, grid.shape), axis=1, dtype=np.float32)
    template_coordinates = compute_smooth_coordinate_map(template, None, registration, grid)
    points = sample_points(template_coordinates, pad_to_float4(grid.to_world(voxels)))
    images, label_images = [], []
    for atlas in atlases:
        images.append(np.zeros(grid.shape, np.uint8))
        label_images.append(np.zeros(grid.shape, np.uint16))
        indices = np.searchsorted(label_values, atlas.summary.label_values).astype(np.uint16)
        positions = sample_points(atlas.voxel_coordinates, points)
        _sample_atlas(atlas.maps, atlas.label_indices, indices, positions, flat_indices, images[-1], label_images[-1])
    winners = vote_on_labels(intensities, np.stack(images), np.stack(label_images), len(label_values))
    return Volume(label_values.astype(np.uint16 if label_values[-1] < 2**16 else np.int32)[winners], grid)


def _compute_shape_vector(registration: Registration, template: Template) -> np.ndarray:
    return registration.get_displacement(template).subsample_to_spacing(_SHAPE_SPACING_MM).values[..., :3].ravel()


def _make_padded_images(maps: Volume) -> tuple[Volume, np.ndarray]:
    """Return the intensities and the intracranial mask, on a grid of even shape with the border that voting needs."""
    if maps.grid.voxel_mm.min() < _MIN_VOXEL_MM:
        grid = maps.grid.with_spacing(np.maximum(maps.grid.voxel_mm, 1))
        maps = Volume(np.rint(resample_volume(maps, grid).values).astype(np.uint8), grid)
    border = 2 * BORDER_CELL_COUNT
    pad_widths = [(border, border + size % 2) for size in maps.grid.shape]
    intensities = np.pad(maps.values[..., 3], pad_widths)
    padded_grid = maps.grid.select_box([-border] * 3, np.subtract(intensities.shape, border))
    return Volume(intensities, padded_grid), np.pad(maps.values.view(np.uint32)[..., 0] != 0, pad_widths)


@jit
def _sample_atlas(
    maps: np.ndarray,
    label_indices: np.ndarray,
    index_table: np.ndarray,
    positions: np.ndarray,
    flat_indices: np.ndarray,
    image: np.ndarray,
    labels: np.ndarray,
) -> None:
    """Write the intensity and the nearest label at each of the voxel `positions` to `flat_indices` of the outputs."""
    max_indices = make_float4(maps.shape[0] - 1, maps.shape[1] - 1, maps.shape[2] - 1, 0)
    flat_image, flat_labels = image.ravel(), labels.ravel()
    for row, index in enumerate(flat_indices):
        position = load_float4(positions, row)
        flat_image[index] = np.uint8(interpolate_voxel(maps, position)[3] + 0.5)
        x, y, z = to_indices(min_lanes(max_lanes(position + 0.5, 0), max_indices))
        flat_labels[index] = index_table[label_indices[x, y, z]]
