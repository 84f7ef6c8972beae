"""The built-in parcellation of a scan.

In the cortex and the hindbrain, the warped atlas assigns each tissue of a voxel to a structure. Around the nuclei and
the ventricles, the warp is refined and the voxels are classified again, because tissue classes do not separate them.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from megamorph.anatomy.morphometry.label_atlas import load_label_atlas, load_subcortical_image, load_territory_atlas
from megamorph.anatomy.morphometry.label_sampling import compute_smooth_coordinate_map, warp_labels
from megamorph.anatomy.morphometry.labels import CORTICAL_REGIONS, RIGHT_LABELS, STRUCTURE_NAMES, Structure
from megamorph.anatomy.morphometry.subcortical import (
    CLASS_LABELS,
    CORTEX,
    WM_INTENSITY,
    ClassMemberships,
    classify_subcortical_voxels,
)
from megamorph.anatomy.morphometry.subcortical_warp import compute_expansion, fit_subcortical_warp
from megamorph.anatomy.registration.nonlinear import Registration
from megamorph.anatomy.registration.template import Template
from megamorph.anatomy.registration.transforms import compute_coordinate_map
from megamorph.anatomy.segmentation.tissue_maps import Segmentation
from megamorph.exceptions import ScanError
from megamorph.geometry import Grid, Volume
from megamorph.geometry.displacement import inverse_displace_points
from megamorph.geometry.grid import transform_points
from megamorph.geometry.interpolation import resample_volume

_LABEL_LIMIT = max(STRUCTURE_NAMES) + 1
_COORDINATE_SPACING_MM = 2.5
_COVERAGE_SPACING_MM = 5
_MAX_MISSING_FRACTION = 0.05  # of a structure outside the field of view, for its volume to be reported
_MEMBERSHIP_BORDER_VOXELS = 3
# The label of each class on the left and on the right.
_SIDE_LABELS = np.array([CLASS_LABELS, [RIGHT_LABELS.get(label, label) for label in CLASS_LABELS]], np.uint16)


@dataclass(frozen=True, eq=False)
class Parcellation:
    """The structures of one scan."""

    labels: Volume  # uint16, on the grid of the segmentation's maps
    volumes_ml: np.ndarray  # in the order of `STRUCTURE_NAMES`, with partial volume; NaN if the field of view cuts one
    memberships: ClassMemberships

    def get_membership_map(self, label: int) -> Volume:
        """Return the fraction of each voxel that belongs to a subcortical structure, in a box around it."""
        sides, class_indices = np.nonzero(np.equal(_SIDE_LABELS, label))
        mask, fractions = self.memberships.mask, self.memberships.fractions[:, class_indices[0]]
        rows = np.flatnonzero((fractions > 0.01) & np.isin(self.memberships.is_right, sides))
        voxels = np.stack(np.unravel_index(np.flatnonzero(mask.values)[rows], mask.grid.shape), axis=1)
        start, stop = (voxels.min(axis=0), voxels.max(axis=0) + 1) if len(rows) else (np.zeros(3, int), np.ones(3, int))
        values = np.zeros(stop - start, np.float32)
        values[tuple((voxels - start).T)] = fractions[rows]
        grid = mask.grid.select_box(start, stop).add_border(_MEMBERSHIP_BORDER_VOXELS)
        return Volume(np.pad(values, _MEMBERSHIP_BORDER_VOXELS), grid)


def parcellate_scan(
    segmentation: Segmentation, registration: Registration, template: Template, mni_registration: Registration
) -> Parcellation:
    """Label a registered scan. `mni_registration` is the result of `register_atlas` for `template`."""
    maps = segmentation.maps
    atlas_coordinates = compute_smooth_coordinate_map(template, mni_registration, registration, maps.grid)
    territories = warp_labels(load_territory_atlas(), atlas_coordinates, maps.grid).values
    box_grid = load_subcortical_image().grid.with_spacing(max(_COORDINATE_SPACING_MM, maps.grid.voxel_mm.min()))
    scan_coordinates = compute_smooth_coordinate_map(template, registration, mni_registration, box_grid)
    start, stop = _find_box(maps.grid, scan_coordinates)
    memberships = _classify_box(segmentation, start, stop, scan_coordinates, atlas_coordinates)

    is_outer = maps.values.view(np.uint32)[..., 0] != 0
    box, is_subcortical = tuple(map(slice, start, stop, strict=True)), memberships.mask.values
    is_outer[box] &= ~is_subcortical
    labels = np.zeros(maps.grid.shape, np.uint16)
    outer_fractions = maps.values.view(np.uint32)[..., 0][is_outer].view(np.uint8).reshape(-1, 4)
    labels[is_outer], outer_totals = _assign_tissues(outer_fractions, territories[is_outer])
    labels[box][is_subcortical], inner_totals = _assign_classes(memberships, territories[box][is_subcortical])
    volumes_ml = (outer_totals + inner_totals) * maps.grid.voxel_mm3 / 1000
    volumes_ml[_find_truncated_labels(segmentation.field_of_view, registration, template, mni_registration)] = np.nan
    return Parcellation(Volume(labels, maps.grid), volumes_ml[list(STRUCTURE_NAMES)], memberships)


def _find_box(grid: Grid, scan_coordinates: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop indices of the voxels of `grid` that `scan_coordinates` spans."""
    voxels = transform_points(grid.inverse_affine, scan_coordinates.values[1:-1:3, 1:-1:3, 1:-1:3, :3]).reshape(-1, 3)
    start, stop = np.rint([voxels.min(axis=0), voxels.max(axis=0) + 1]).astype(int).clip(0, grid.shape)
    if (stop - start < 2).any():
        raise ScanError("the centre of the brain is outside the field of view")
    return start, stop


def _classify_box(
    segmentation: Segmentation, start: np.ndarray, stop: np.ndarray, scan_coordinates: Volume, atlas_coordinates: Volume
) -> ClassMemberships:
    box = segmentation.maps.crop_to_box(start, stop)
    maps = Volume(box.values / np.float32(255), box.grid)
    if segmentation.hypointensities is not None:  # They are filled, because they are as dark as the caudate.
        hypointensities = segmentation.hypointensities.crop_to_box(start, stop).values / np.float32(255)
        maps.values[..., 3] += hypointensities * (WM_INTENSITY - maps.values[..., 3])
    displacement = fit_subcortical_warp(maps.get_channel(3), scan_coordinates)
    grid = box.grid.with_spacing(np.maximum(box.grid.voxel_mm, _COORDINATE_SPACING_MM)).add_border(1)
    points = inverse_displace_points(displacement, resample_volume(atlas_coordinates, grid).values)
    points[..., 3] = compute_expansion(Volume(points, grid), segmentation.affine)
    return classify_subcortical_voxels(maps, Volume(points, grid))


@cache
def _make_recipient_table() -> np.ndarray:
    """Return the labels that receive the grey matter, white matter and CSF (the rows) of each territory."""
    wm, brainstem, ventricle = Structure.CEREBRAL_WHITE_MATTER, Structure.BRAINSTEM, Structure.FOURTH_VENTRICLE
    cerebellum = Structure.CEREBELLAR_CORTEX, Structure.CEREBELLAR_WHITE_MATTER
    left_recipients = {label: (label, wm) for label in (wm, *CORTICAL_REGIONS) if label in RIGHT_LABELS}
    table = np.zeros((3, _LABEL_LIMIT), np.uint16)
    for left, recipients in (left_recipients | dict.fromkeys(cerebellum, cerebellum)).items():
        table[:2, left], table[:2, RIGHT_LABELS[left]] = recipients, [RIGHT_LABELS[label] for label in recipients]
    table[:2, brainstem], table[:, ventricle] = brainstem, (ventricle, brainstem, ventricle)
    return table


def _assign_tissues(fractions: np.ndarray, territories: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the label of each row of a segmentation's maps, and the number of voxels of each label."""
    table, (gm, wm, csf, _) = _make_recipient_table(), fractions.T
    totals = np.zeros(_LABEL_LIMIT)
    territories = territories.astype(np.intp)
    for recipients, tissue in zip(table, (gm, wm, csf), strict=True):
        totals += np.bincount(recipients, np.bincount(territories, tissue, _LABEL_LIMIT) / 255, _LABEL_LIMIT)
    tissue_indices = np.where(gm > 127 - np.minimum(wm, 127), wm > gm, np.where(wm > 127, np.uint8(1), np.uint8(2)))
    return table[tissue_indices, territories], totals


def _assign_classes(memberships: ClassMemberships, territories: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the label of each row of `memberships`, and the number of voxels of each label."""
    fractions, sides = memberships.fractions, memberships.is_right.view(np.uint8)
    cortical_labels, cortex_index = _make_recipient_table()[0, territories], CLASS_LABELS.index(CORTEX)
    totals = np.bincount(cortical_labels, fractions[:, cortex_index], _LABEL_LIMIT)
    for side, side_labels in enumerate(_SIDE_LABELS):
        class_totals = (sides == side).astype(np.float32) @ fractions
        class_totals[cortex_index] = 0
        totals += np.bincount(side_labels, class_totals, _LABEL_LIMIT)
    class_indices = fractions.argmax(axis=1)
    return np.where(class_indices == cortex_index, cortical_labels, _SIDE_LABELS[sides, class_indices]), totals


def _find_truncated_labels(
    field_of_view: Grid, registration: Registration, template: Template, mni_registration: Registration
) -> np.ndarray:
    atlas = load_label_atlas().subsample_to_spacing(_COVERAGE_SPACING_MM)
    points = compute_coordinate_map(template, registration, mni_registration, atlas.grid).values
    missing_counts = np.bincount(atlas.values[~field_of_view.contains_points(points)], minlength=_LABEL_LIMIT)
    counts = np.bincount(atlas.values.ravel(), minlength=_LABEL_LIMIT)
    return np.flatnonzero(missing_counts > _MAX_MISSING_FRACTION * counts)
