"""The assembly of a study report: which sections it has, and in what order."""

from collections.abc import Iterable, Sequence

from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import SITE_ALIASES, find_column_by_alias
from megamorph.report.components import Block, Paragraph, Section
from megamorph.report.redaction import DisclosurePolicy, IdRedactor
from megamorph.report.scan_tables import ScanTables
from megamorph.report.schema import StoredModelResult
from megamorph.report.sections.analyses import build_analysis_section
from megamorph.report.sections.cohort import build_cohort_section, build_exclusions_section
from megamorph.report.sections.methods import build_methods_section
from megamorph.report.sections.models import build_comparison_section, build_model_section
from megamorph.report.sections.quality_control import build_quality_control_section
from megamorph.report.sections.template import build_template_section, count_template_scans
from megamorph.storage.results import StoredResult, read_results
from megamorph.storage.snapshot import Snapshot


def build_study_sections(snapshot: Snapshot, *, shareable: bool) -> list[Section]:
    """Return the sections on the cohort, on every current result, and on quality control and methods."""
    if not snapshot.scan_statuses:
        raise MegamorphError("The study has no scans to report on.")
    policy = DisclosurePolicy(shareable=shareable)
    results = read_results(snapshot)
    models, comparisons, analyses = (
        {result.name: result.content for result in results if result.is_current and result.kind == kind}
        for kind in ("model", "comparison", "analysis")
    )
    scans = ScanTables.from_snapshot(snapshot, _find_site_column(snapshot, models.values()))
    template = snapshot.read_template() if snapshot.template_digest else None
    n_template_scans = count_template_scans(snapshot)
    visible_template = template if policy.allows_template(n_template_scans) else None
    background = visible_template.get_tissue_map("t1") if visible_template else None

    result_sections = [
        *(build_model_section(name, model, snapshot.feature_names, scans, policy) for name, model in models.items()),
        *(build_comparison_section(comparison, scans, policy) for comparison in comparisons.values()),
        *(build_analysis_section(analysis, background, scans, policy) for analysis in analyses.values()),
    ]
    model_columns = [column for model in models.values() for column in (model["target"], *model["confounds"])]
    sections = [
        build_cohort_section(scans, model_columns, policy),
        *result_sections,
        build_exclusions_section(scans, policy),
        build_quality_control_section(snapshot, scans, policy),
    ]
    if visible_template:
        sections.append(build_template_section(visible_template, n_template_scans))
    sections.append(build_methods_section(snapshot, template, result_sections))
    sections = [
        _build_summary_section(snapshot, results, sections),
        *(section for section in sections if section.blocks),
    ]
    if policy.allows_individuals:
        return sections
    return list(map(IdRedactor(scans.phenotypes).redact_section, sections))


def _find_site_column(snapshot: Snapshot, models: Iterable[StoredModelResult]) -> str | None:
    """Return the study's site column, or else a model's, or else one with a conventional name."""
    candidates = [
        snapshot.settings.site_column,
        *(model["site"] for model in models),
        find_column_by_alias(snapshot.phenotypes, SITE_ALIASES),
    ]
    return next((column for column in candidates if column in snapshot.phenotypes), None)


def _build_summary_section(snapshot: Snapshot, results: Sequence[StoredResult], sections: Sequence[Section]) -> Section:
    blocks: list[Block] = [paragraph for section in sections for paragraph in section.summary]
    if stale_names := "; ".join(result.name for result in results if not result.is_current):
        text = f"These results are not shown, because their scans or phenotypes have changed: {stale_names}."
        blocks.append(Paragraph(text, "warning"))
    if snapshot.template_stale_reason:
        blocks.append(Paragraph("The template is out of date. `megamorph status` gives the reason.", "warning"))
    if not results:
        blocks.append(Paragraph("The study has no fitted models and no analyses yet.", "note"))
    return Section("Summary", blocks)
