"""The methods section, with the study's settings and references, worded for use in a paper."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from megamorph._utils.formatting import format_count, join_with_and
from megamorph.anatomy.features.registry import FEATURE_SPECS, parse_feature_name
from megamorph.pipeline.feature_sets import get_external_feature_sets
from megamorph.report.components import Paragraph, Section
from megamorph.report.references import find_cited_references
from megamorph.report.sections.template import count_template_scans
from megamorph.storage.snapshot import Snapshot

if TYPE_CHECKING:  # importing it loads Numba, which a study of tabular features does not need
    from megamorph.anatomy.registration.template import Template

_SEGMENTATION_TEXT = (
    "Each T1-weighted scan was aligned to the ICBM152 2009c atlas (Fonov et al. 2011), corrected for intensity "
    "bias, and segmented into grey matter, white matter and CSF by a generative model with warped priors and "
    "partial volume (after Ashburner and Friston 2005), except where masks or tissue maps were supplied. Scans "
    "were checked automatically for noise, contrast, coverage and fit to the atlas."
)
# Applies from method version 2.
_DISEASE_MODEL_TEXT = (
    "The intracranial mask followed the inner surface of the skull in whole-head scans. The CerebrA atlas (Manera et "
    "al. 2020) located the deep nuclei and ventricles. White-matter hypointensities counted as white matter, and "
    "cavities as CSF."
)
_MEASURE_TEXT = (
    "Regional volumes came from the CerebrA atlas (Manera et al. 2020), which has the cortical regions of the DKT "
    "protocol (Klein and Tourville 2012), warped to each scan and refined with its tissue maps. Cortical thickness, "
    "and the displacement of the surfaces of six subcortical structures, were measured in each scan at the vertices of "
    "the atlas's meshes."
)


def build_methods_section(snapshot: Snapshot, template: Template | None, result_sections: Sequence[Section]) -> Section:
    """Describe the preprocessing, append the methods text of each result, and list the works that they cite."""
    version_history = [entry["packages"] for entry in snapshot.metadata["software"]]
    versions = join_with_and(dict.fromkeys(packages["megamorph"] for packages in version_history))
    sentences = [f"The data were processed with megamorph {versions}."]
    if snapshot.list_completed_scans("segment"):
        sentences.append(f"The image processing was method version {snapshot.method_version}.")
        sentences.append(_SEGMENTATION_TEXT)
        if snapshot.method_version > 1:
            sentences.append(_DISEASE_MODEL_TEXT)
    if template:
        sentences.append(_describe_registration(snapshot, template))
    if snapshot.list_completed_scans("register"):
        sentences.append(_describe_features(snapshot.settings.feature_names))
    if any(status.measure_checksums for status in snapshot.scan_statuses.values()):
        sentences.append(_MEASURE_TEXT)
    if feature_sets := get_external_feature_sets(snapshot.feature_set_descriptions):
        names = join_with_and(f"{feature_set.name} ({feature_set.kind})" for feature_set in feature_sets)
        sentences.append(f"These feature sets were added to the study: {names}.")

    texts = [" ".join(sentences), *(section.methods_text for section in result_sections if section.methods_text)]
    references = [Paragraph(reference, "reference") for reference in find_cited_references(" ".join(texts))]
    libraries = ", ".join(f"{name} {version}" for name, version in version_history[-1].items())
    return Section("Methods", [*map(Paragraph, texts), *references, Paragraph(f"Libraries: {libraries}.", "note")])


def _describe_registration(snapshot: Snapshot, template: Template) -> str:
    n_scans, site_column = count_template_scans(snapshot), snapshot.settings.site_column
    origin = "imported from another study"
    if n_scans:
        origin = (
            f"built in {template.iteration} iterations from {format_count(n_scans, 'scan')}, selected independently "
            "of any outcome"
        )
        if site_column and n_scans < len(snapshot.list_completed_scans("segment")):
            origin += f" and balanced over {site_column}"
    return (
        f"An average-shaped template with {template.voxel_mm:g} mm voxels was {origin}. Every scan was then registered "
        f"to it by diffeomorphic geodesic shooting in {template.time_step_count} time steps, with Gauss-Newton "
        "optimisation (Ashburner and Friston 2011)."
    )


def _describe_features(feature_names: Sequence[str]) -> str:
    """List the features, grouping those that have the same smoothing widths."""
    fwhms_by_title: dict[str, list[str]] = {}
    for base_name, fwhm_mm in map(parse_feature_name, feature_names):
        spec = FEATURE_SPECS[base_name]
        title = f"{spec.title} ({spec.citation})" if spec.citation else spec.title
        fwhms_by_title.setdefault(title, []).extend([f"{fwhm_mm:g}"] if fwhm_mm else [])
    titles_by_smoothing: dict[str, list[str]] = {}
    for title, fwhms in fwhms_by_title.items():
        smoothing = f", smoothed by {join_with_and(fwhms)} mm FWHM" if fwhms else ""
        titles_by_smoothing.setdefault(smoothing, []).append(title)
    clauses = (join_with_and(titles) + smoothing for smoothing, titles in titles_by_smoothing.items())
    return f"The stored features were {'; '.join(clauses)}."
