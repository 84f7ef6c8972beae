"""The section on one analysis. All kinds of analysis store their results in the same schema."""

from megamorph._utils.disclosure import MIN_GROUP_SIZE
from megamorph.geometry import Volume
from megamorph.report.components import Block, ImageBlock, Paragraph, Section, Table
from megamorph.report.redaction import DisclosurePolicy
from megamorph.report.scan_tables import ScanTables
from megamorph.report.schema import StoredAnalysis
from megamorph.report.sections.cohort import build_result_exclusion_blocks
from megamorph.report.viewer import TEMPLATE_COORDINATE_LABEL, Overlay, build_slice_viewer

_MAX_TABLE_ROWS = 30


def build_analysis_section(
    analysis: StoredAnalysis, template_image: Volume | None, scans: ScanTables, policy: DisclosurePolicy
) -> Section:
    """Return the section. `template_image` is None if the study has no template, or if it may not be shown."""
    title = analysis["title"]
    if not policy.allows_group(analysis["smallest_group"]):
        text = f"Not shown, because it describes a group of fewer than {MIN_GROUP_SIZE} participants."
        return Section(title, [Paragraph(text, "note")])
    blocks: list[Block] = [Paragraph(" ".join(analysis["summary"]))]
    is_on_template = analysis["background"] is None
    background = template_image if is_on_template else analysis["background"]
    if analysis["maps"] and background is not None:
        overlays = [
            Overlay(image["name"], image["volume"], image["caption"], is_label_image=image["labels"])
            for image in analysis["maps"]
        ]
        blocks.append(build_slice_viewer(background, overlays, TEMPLATE_COORDINATE_LABEL if is_on_template else "mm"))
    blocks += [
        ImageBlock(f"{title} {figure['name']}", figure["caption"], figure["format"], figure["data"].tobytes())
        for figure in analysis["figures"]
        if policy.allows_analysis_figure(figure["name"], has_hidden_background=background is None)
    ]
    blocks += [
        Table.from_frame(table["caption"], table["frame"], max_rows=_MAX_TABLE_ROWS)
        for table in analysis["tables"]
        if len(table["frame"]) and (policy.allows_individuals or not table["individual"])
    ]
    blocks += build_result_exclusion_blocks(analysis["left_out"], scans, policy)
    return Section(title, blocks, [Paragraph(" ".join(analysis["summary"][:2]), heading=title)], analysis["method"])
