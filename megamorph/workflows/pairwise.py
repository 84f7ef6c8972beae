"""Registration of one image to another, without a study."""

from dataclasses import dataclass

import nibabel as nib
import numpy as np

from megamorph._utils.options import expand_method_options
from megamorph._utils.types import ImageLike
from megamorph.anatomy.registration.nonlinear import Registration
from megamorph.anatomy.registration.pairwise import register_pair
from megamorph.anatomy.registration.template import Template
from megamorph.anatomy.registration.transforms import apply_transform, compute_coordinate_map
from megamorph.geometry import Volume
from megamorph.io.images.read import Scan, read_scan, read_volume
from megamorph.io.images.write import to_itk_displacement_field, to_nifti_image
from megamorph.storage.metadata import StudySettings
from megamorph.workflows.options import PairWarpOptions


@dataclass(frozen=True)
class PairwiseRegistration:
    """Two scans, each registered to their midpoint shape. All images are returned on the fixed scan's grid."""

    _midpoint: Template
    # The moving scan comes first in both pairs.
    _scans: tuple[Scan, Scan]
    _registrations: tuple[Registration, Registration]

    @property
    def warped(self) -> nib.Nifti1Image:
        """The moving scan, warped to the fixed scan."""
        return self._warp_volume(self._scans[0].volume)

    @property
    def deformation(self) -> nib.Nifti1Image:
        """Each voxel's world coordinates in the moving scan (RAS, mm), of shape (X, Y, Z, 3)."""
        return to_nifti_image(self._compute_deformation())

    @property
    def jacobian(self) -> nib.Nifti1Image:
        """The local ratio of moving to fixed volume; 0 outside the moving scan's field of view."""
        grid = self._scans[0].volume.grid
        return self._warp_volume(Volume(np.ones(grid.shape, np.float32), grid), modulate=True)

    @property
    def transform(self) -> nib.Nifti1Image:
        """The displacement field with which ITK and ANTs warp the moving scan to the fixed scan."""
        moving, fixed = self._scans
        return to_itk_displacement_field(
            self._compute_deformation(), input_correction=moving.itk_correction, output_correction=fixed.itk_correction
        )

    @property
    def inverse(self) -> PairwiseRegistration:
        """The same registration with the moving and fixed scans swapped."""
        return PairwiseRegistration(self._midpoint, self._scans[::-1], self._registrations[::-1])

    @expand_method_options(PairWarpOptions)
    def warp(self, options: PairWarpOptions) -> nib.Nifti1Image:
        """Warp any image from the moving scan's space to the fixed scan's.

        Returns
        -------
        nibabel.Nifti1Image
            The image on the fixed scan's grid.
        """
        return self._warp_volume(read_volume(options.image), labels=options.labels, modulate=options.modulate)

    def _compute_deformation(self) -> Volume:
        return compute_coordinate_map(self._midpoint, *self._registrations, self._scans[1].original_grid)

    def _warp_volume(self, volume: Volume, *, labels: bool = False, modulate: bool = False) -> nib.Nifti1Image:
        grid = self._scans[1].original_grid
        moving, fixed = self._registrations
        warped = apply_transform(volume, self._midpoint, moving, fixed, grid, is_label_image=labels, modulate=modulate)
        return to_nifti_image(warped, self._scans[1].itk_correction)


def register(moving: ImageLike, fixed: ImageLike, *, voxel: float = StudySettings.voxel_mm) -> PairwiseRegistration:
    """Register two T1 scans, which may be whole heads or skull-stripped brains.

    Parameters
    ----------
    moving, fixed : path, URL or nibabel image
        The scan to warp, and the scan whose grid the results take.
    voxel : float, default 1.5
        The voxel size in mm at which the scans are registered.

    Returns
    -------
    PairwiseRegistration
        The warped scan, the deformation and its Jacobian determinant, and a method that warps other images.
    """
    scans = read_scan(moving), read_scan(fixed)
    midpoint, moving_registration, fixed_registration = register_pair(scans[0].volume, scans[1].volume, voxel)
    return PairwiseRegistration(midpoint, scans, (moving_registration, fixed_registration))
