"""Synthesis of the brain that corresponds to a vector of the "shape" feature."""

import numpy as np

from megamorph.anatomy.features.extraction import unflatten_feature_vector
from megamorph.anatomy.registration.nonlinear import Registration
from megamorph.anatomy.registration.template import Template
from megamorph.anatomy.registration.transforms import apply_transform
from megamorph.geometry import Volume
from megamorph.geometry.interpolation import resample_volume
from megamorph.geometry.simd import pad_to_float4


def deform_template(template: Template, shape_vector: np.ndarray) -> tuple[Volume, Volume]:
    """Return the template's maps deformed by `shape_vector`, and the Jacobian determinant in template space."""
    field = unflatten_feature_vector("shape", shape_vector.astype(np.float32), template)
    velocity = template.regularizer.apply_power(pad_to_float4(field.values), field.grid, power=-0.5)
    registration = Registration(np.ascontiguousarray(velocity[..., :3]), np.eye(4), {})
    jacobians = resample_volume(registration.get_displacement(template), template.grid).get_channel(3)
    return apply_transform(template.maps, template, None, registration, template.grid), jacobians
