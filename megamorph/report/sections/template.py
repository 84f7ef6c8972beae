"""The section on the template."""

from typing import TYPE_CHECKING

import numpy as np

from megamorph._utils.formatting import format_count
from megamorph.geometry import Volume
from megamorph.report.components import ImageBlock, Paragraph, Section
from megamorph.report.plotting.style import TISSUE_COLORS, TISSUE_NAMES, build_figure_block, create_figure
from megamorph.report.viewer import TEMPLATE_COORDINATE_LABEL, Overlay, build_slice_viewer
from megamorph.storage.snapshot import Snapshot

if TYPE_CHECKING:  # importing it loads Numba, which a study of tabular features does not need
    from megamorph.anatomy.registration.template import Template

_SLICE_POSITIONS_MM = (-32, -16, 0, 16, 32, 48)


def count_template_scans(snapshot: Snapshot) -> int:
    """Return the number of the study's scans that its template was built from, which is 0 for an imported one."""
    return len(snapshot.template_record.details["sample"]) if snapshot.template_record else 0


def build_template_section(template: Template, n_scans: int) -> Section:
    origin = f"is the average of {format_count(n_scans, 'scan')}" if n_scans else "was imported from another study"
    text = f"Every scan was registered to this template, which has {template.voxel_mm:g} mm voxels and {origin}."
    overlays = [
        Overlay(TISSUE_NAMES[tissue], template.get_tissue_map(tissue), color=color)
        for tissue, color in TISSUE_COLORS.items()
    ]
    viewer = build_slice_viewer(template.get_tissue_map("t1"), overlays, TEMPLATE_COORDINATE_LABEL)
    return Section("Template", [Paragraph(text), viewer, _plot_gray_matter(template.get_tissue_map("gm"))])


def _plot_gray_matter(image: Volume) -> ImageBlock:
    slice_indices = [round(float((image.grid.inverse_affine @ [0, 0, z, 1])[2])) for z in _SLICE_POSITIONS_MM]
    mosaic = np.hstack([np.rot90(image.values[:, :, index]) for index in slice_indices])
    with create_figure(height=2.0, width=9) as (figure, (axes,)):
        axes.imshow(mosaic, cmap="gray", vmin=0, vmax=1, interpolation="bicubic")
        axes.set_axis_off()
    first, *_, last = _SLICE_POSITIONS_MM
    caption = f"The template's grey matter, from z = {first} to {last} mm. Left is on the left."
    return build_figure_block("template", caption, figure)
