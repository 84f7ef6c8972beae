"""Diffeomorphic registration of one scan to a frozen template, the same for training scans and for new scans."""

from dataclasses import dataclass, field

import numpy as np

from megamorph._utils.serialization import serializable
from megamorph.anatomy.multiresolution import ResolutionLevel
from megamorph.anatomy.registration.template import FINEST_LEVEL, Template
from megamorph.anatomy.registration.warped_maps import compute_lesion_mask, make_moving_image
from megamorph.anatomy.segmentation.tissue_maps import Segmentation
from megamorph.geometry import Volume
from megamorph.geometry.lddmm.fold_correction import correct_folds
from megamorph.geometry.lddmm.shooting import shoot_geodesic
from megamorph.geometry.simd import pad_to_float4

_LEVELS = (
    ResolutionLevel(image_mm=3, mesh_mm=6, regularization=(12, 2), time_step_count=3, iteration_count=8),
    ResolutionLevel(image_mm=2, mesh_mm=4, regularization=(4, 1.5), time_step_count=4, iteration_count=4),
    FINEST_LEVEL,
)


@serializable(velocity="velocity", affine="affine", quality="quality")
@dataclass(frozen=True, eq=False)
class Registration:
    """The transform from template to scan world coordinates: the geodesic of `velocity`, followed by `affine`."""

    velocity: np.ndarray  # (X, Y, Z, 3) in millimetres, on a mesh over the template's field of view
    affine: np.ndarray
    quality: dict[str, float]  # see `quality_control`
    _displacements: dict[Template, Volume] = field(default_factory=dict, init=False, repr=False)

    def get_velocity_field(self, template: Template) -> Volume:
        """Return the initial velocity as a four-channel volume."""
        return Volume(pad_to_float4(self.velocity), template.grid.with_shape(self.velocity.shape[:3]))

    def get_displacement(self, template: Template) -> Volume:
        """Return the cached displacement field. It is always derived from `velocity`, so the two cannot disagree."""
        if template not in self._displacements:
            velocity = self.get_velocity_field(template)
            self._displacements[template] = shoot_geodesic(
                velocity.values, velocity.grid, template.regularizer, template.time_step_count
            )
        return self._displacements[template]


def register_to_template(segmentation: Segmentation, template: Template) -> Registration:
    """Register a scan from coarse to fine, remove any folds, and compute the quality metrics."""
    moving_image, velocity = make_moving_image(segmentation, compute_lesion_mask(segmentation)), None
    for level in _LEVELS:
        data_term = template.get_data_term(level)
        velocity = level.refine_velocity(data_term, moving_image, template.regularizer, velocity)
    assert velocity is not None
    velocity, displacement = correct_folds(velocity, template.regularizer, template.time_step_count)
    energy, _ = data_term.compute_energy_and_gradient(moving_image, displacement)
    cell_count = data_term.mask.voxel_count * data_term.fixed_image.grid.voxel_mm3 / data_term.mesh.voxel_mm3
    jacobians = displacement.values[..., 3]
    quality = {
        "residual": float(np.sqrt(2 * energy / cell_count / data_term.channel_weights.sum())),
        "jacobian_min": float(jacobians.min()),
        "jacobian_max": float(jacobians.max()),
    }
    registration = Registration(np.ascontiguousarray(velocity.values[..., :3]), segmentation.affine, quality)
    registration._displacements[template] = displacement
    return registration
