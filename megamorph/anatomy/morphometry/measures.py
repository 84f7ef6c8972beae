"""The regional and vertexwise measures of one registered scan, which studies and saved models share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from megamorph.anatomy.morphometry.measure_specs import VERTEX_MEASURE_SPECS
from megamorph.anatomy.morphometry.meshes import TemplateSurfaces
from megamorph.anatomy.morphometry.parcellation import Parcellation, parcellate_scan
from megamorph.anatomy.morphometry.surfaces import make_template_surfaces, measure_surfaces
from megamorph.anatomy.morphometry.vertex_values import load_vertex_layout, smooth_vertex_measure
from megamorph.anatomy.registration.nonlinear import Registration
from megamorph.anatomy.registration.template import Template
from megamorph.anatomy.segmentation.tissue_maps import Segmentation


@dataclass(frozen=True, eq=False)
class LabelledTemplate:
    """A template, with the registration that places the built-in parcellation and meshes on it."""

    template: Template
    mni_registration: Registration

    @cached_property
    def surfaces(self) -> TemplateSurfaces:
        return make_template_surfaces(self.template, self.mni_registration)

    def parcellate_scan(self, segmentation: Segmentation, registration: Registration) -> Parcellation:
        return parcellate_scan(segmentation, registration, self.template, self.mni_registration)

    def measure_scan(self, segmentation: Segmentation, registration: Registration) -> dict[str, np.ndarray]:
        """Return the vector of every measure, and the unsmoothed vertex values. NaN marks what cannot be measured."""
        parcellation = self.parcellate_scan(segmentation, registration)
        measures = measure_surfaces(segmentation, registration, self.template, parcellation, self.surfaces)
        vectors = {
            "regional_volumes": parcellation.volumes_ml,
            "regional_thickness": measures.regional_thickness,
            "regional_area": measures.regional_area,
            "regional_curvature": measures.regional_curvature,
        }
        for name, values in (("thickness", measures.thickness), ("structure_shape", measures.displacement)):
            spec = VERTEX_MEASURE_SPECS[name]
            vectors[spec.unsmoothed_name] = unsmoothed = values[load_vertex_layout(spec.surface).vertex_indices]
            vectors[name] = smooth_vertex_measure(spec, unsmoothed, spec.default_fwhm_mm)
        return {name: np.asarray(vector, np.float32) for name, vector in vectors.items()}
