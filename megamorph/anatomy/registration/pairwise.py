"""Symmetric registration of two scans through a template of their own."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from megamorph.anatomy.quality_control import find_qc_failures
from megamorph.anatomy.registration.nonlinear import Registration, register_to_template
from megamorph.anatomy.registration.template import (
    Template,
    compute_template_contribution,
    initialize_template,
    update_template,
)
from megamorph.anatomy.segmentation.tissue_maps import Segmentation, segment_scan
from megamorph.exceptions import ScanError
from megamorph.geometry import Volume


def build_template_serially(segmentations: Sequence[Segmentation], voxel_mm: float) -> Template:
    """Run all template iterations in this process, which suits only a few scans."""
    template = initialize_template(voxel_mm)
    velocities = (None,) * len(segmentations)
    while not template.is_frozen:
        contributions = (
            compute_template_contribution(segmentation, template, velocity)
            for segmentation, velocity in zip(segmentations, velocities, strict=True)
        )
        velocities, sums = zip(*contributions, strict=True)
        template = update_template(template, reduce(add, sums))
    return template


def register_pair(moving: Volume, fixed: Volume, voxel_mm: float) -> tuple[Template, Registration, Registration]:
    """Return the template midway between two T1 scans, and the registrations of `moving` and `fixed` to it."""
    segmentations = [segment_scan(moving), segment_scan(fixed)]
    for role, segmentation in zip(("moving", "fixed"), segmentations, strict=True):
        if failures := find_qc_failures(segmentation.quality):
            raise ScanError(f"the {role} image is not a usable T1 scan: {'; '.join(failures)}")
    template = build_template_serially(segmentations, voxel_mm)
    return template, register_to_template(segmentations[0], template), register_to_template(segmentations[1], template)
