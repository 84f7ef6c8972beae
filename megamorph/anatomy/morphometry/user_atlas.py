"""The volumes of the regions of a user's atlas in MNI space."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from megamorph.anatomy.morphometry.label_atlas import load_label_atlas
from megamorph.anatomy.morphometry.labels import STRUCTURE_NAMES
from megamorph.anatomy.morphometry.structure_types import get_structure_tissues, is_cortex
from megamorph.anatomy.registration.nonlinear import Registration
from megamorph.anatomy.registration.template import Template
from megamorph.anatomy.registration.transforms import compute_regional_volumes
from megamorph.anatomy.segmentation.tissue_maps import Segmentation
from megamorph.geometry import Volume

# A scan's cortex lies up to this far outside the cortex of a warped atlas.
_CORTEX_MARGIN_MM = 4.0
# An atlas that labels this fraction of the cerebral cortex is meant to label all of it.
_MIN_CORTEX_COVERAGE = 0.4


@dataclass(frozen=True, eq=False)
class UserAtlas:
    """Regions, each with the tissues that make up its whole structure.

    A ventricle is its CSF, a cortical region its grey matter, and any other region its grey and white matter, between
    which a T1 scan does not divide a nucleus reliably. The built-in parcellation decides which a region is.

    Attributes
    ----------
    labels
        The non-zero labels, in ascending order.
    codes
        2 * index + 1 in the region with that index in `labels`, 2 * index + 2 in its margin, and 0 elsewhere. Only the
        cortical regions of an atlas of the whole cortex have margins, which take the grey matter that no label has.
    tissue_weights
        For each region, whether its grey matter, white matter and CSF belong to the structure.
    """

    labels: np.ndarray
    codes: Volume
    tissue_weights: np.ndarray

    @classmethod
    def from_labels(cls, image: Volume) -> Self:
        labels = np.unique(image.values[image.values != 0])
        region_ids = (np.searchsorted(labels, image.values) + 1) * (image.values != 0)  # 0 is the background.
        builtin = load_label_atlas()
        transform = image.grid.inverse_affine @ builtin.grid.affine
        overlap = ndimage.affine_transform(region_ids, transform, 0, builtin.grid.shape, order=0, mode="grid-constant")

        def count_voxels(structures: list[int]) -> np.ndarray:
            return np.bincount(overlap[np.isin(builtin.values, structures)], minlength=len(labels) + 1)

        cortex_counts = count_voxels(list(filter(is_cortex, STRUCTURE_NAMES)))
        ventricle_counts = count_voxels([label for label in STRUCTURE_NAMES if "csf" in get_structure_tissues(label)])
        half_sizes = count_voxels(list(STRUCTURE_NAMES)) / 2
        is_ventricle, is_cortical = ventricle_counts > half_sizes, cortex_counts > half_sizes
        is_cortical[0] = False
        codes = np.maximum(2 * region_ids - 1, 0)
        if cortex_counts[is_cortical].sum() > _MIN_CORTEX_COVERAGE * cortex_counts.sum():
            distances, indices = ndimage.distance_transform_edt(
                region_ids == 0, image.grid.voxel_mm, return_indices=True
            )
            nearest = region_ids[tuple(indices)]
            codes += 2 * nearest * (is_cortical[nearest] & (region_ids == 0) & (distances <= _CORTEX_MARGIN_MM))
        tissue_weights = np.stack([~is_ventricle, ~is_ventricle & ~is_cortical, is_ventricle], axis=1)
        return cls(labels, Volume(codes.astype(np.int32), image.grid), tissue_weights[1:])

    def measure_scan(
        self, segmentation: Segmentation, registration: Registration, template: Template, mni_registration: Registration
    ) -> np.ndarray:
        """Return, for each region, the volumes in ml of the three tissues in it and then of the whole structure."""
        codes, code_volumes = compute_regional_volumes(
            self.codes, segmentation, registration, template, mni_registration
        )
        volumes = np.zeros((2 * len(self.labels), 3))
        volumes[codes - 1] = code_volumes
        inside, margin = volumes[::2], volumes[1::2]
        return np.column_stack([inside, ((inside + margin) * self.tissue_weights).sum(axis=1)])
