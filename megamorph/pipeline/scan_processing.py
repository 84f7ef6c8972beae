"""The steps from one scan's files to its registration, which studies and saved models share."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from megamorph.anatomy.features.extraction import compute_feature_vectors
from megamorph.anatomy.morphometry.measure_specs import is_measure_name, parse_vertex_measure_name
from megamorph.anatomy.morphometry.measures import LabelledTemplate
from megamorph.anatomy.morphometry.vertex_values import smooth_vertex_measure
from megamorph.anatomy.registration.nonlinear import Registration, register_to_template
from megamorph.anatomy.registration.template import Template
from megamorph.anatomy.segmentation.tissue_maps import Segmentation, segment_scan
from megamorph.anatomy.segmentation.user_maps import resample_user_lesions
from megamorph.exceptions import ScanError
from megamorph.pipeline.manifest_update import get_scan_files
from megamorph.pipeline.stages.ingest import read_scan_images
from megamorph.storage.arrays.images import ScanImages


@dataclass(frozen=True)
class RegisteredScan:
    """A segmented T1 scan with its registration to `template`."""

    segmentation: Segmentation
    registration: Registration
    template: Template


def segment_images(images: ScanImages) -> Segmentation:
    segmentation = segment_scan(images.t1, mask=images.mask, tissues=images.tissues)
    if images.lesion is None:
        return segmentation
    return replace(segmentation, user_lesions=resample_user_lesions(images.lesion, segmentation.maps))


def segment_and_register(row: Mapping[Hashable, Any], template: Template, orientation: str | None) -> RegisteredScan:
    """Process a row of an input table: its `path`, and any masks and tissue maps. Raise ScanError if it fails."""
    images, _ = read_scan_images(get_scan_files(row), orientation)
    segmentation = segment_images(images)
    return RegisteredScan(segmentation, register_to_template(segmentation, template), template)


def compute_builtin_vectors(
    scan: RegisteredScan, names: Sequence[str], mni_registration: Registration | None
) -> dict[str, np.ndarray]:
    """Return the features `names`, of which the regional and vertexwise measures need `mni_registration`."""
    feature_names = [name for name in names if not is_measure_name(name)]
    vectors = compute_feature_vectors(scan.segmentation, scan.registration, scan.template, feature_names)
    if measure_names := list(filter(is_measure_name, names)):
        assert mni_registration is not None
        measures = _label_template(scan.template, mni_registration).measure_scan(scan.segmentation, scan.registration)
        vectors |= {name: _select_measure(measures, name) for name in measure_names}
    return vectors


_label_template = lru_cache(maxsize=1)(LabelledTemplate)


def _select_measure(measures: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    if (parsed_name := parse_vertex_measure_name(name)) is None:
        return measures[name]
    spec, fwhm_mm = parsed_name
    vector = smooth_vertex_measure(spec, measures[spec.unsmoothed_name], fwhm_mm)
    if np.isnan(vector).any():
        raise ScanError(f"{name} is not measurable in part of the mesh")
    return vector
