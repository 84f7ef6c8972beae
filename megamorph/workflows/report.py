"""Writing a study's HTML report."""

from contextlib import ExitStack
from datetime import date
from pathlib import PurePath

from megamorph._utils.types import Location
from megamorph.io.files import write_file
from megamorph.io.paths import join_location
from megamorph.report.html import Report, iter_figure_files, render_page
from megamorph.report.study_report import build_study_sections
from megamorph.storage.layout import REPORT_FILES
from megamorph.workflows.context import StudyContext
from megamorph.workflows.files import OutputGuard, identify_study
from megamorph.workflows.options import ReportOptions


def write_report(context: StudyContext, options: ReportOptions) -> Report:
    """Write one HTML file on the cohort, its quality and every stored result."""
    sections = build_study_sections(context.read_snapshot(), shareable=options.shareable)
    if options.shareable:
        privacy_notice = "Shareable form: no IDs and no individual images"
    else:
        privacy_notice = "Full form: it names participants"
    title = PurePath(context.store.location).name.removesuffix(".zarr")
    html = render_page(title, f"Study report, {date.today().isoformat()}. {privacy_notice}.", sections)
    location = str(options.out or join_location(context.store.location, REPORT_FILES[bool(options.shareable)]))
    files, guards = {location: html.encode()}, []
    if options.out:
        guards.append(make_report_guard(context, options.out, overwrite=options.overwrite))
    if options.figures:
        figures = dict(iter_figure_files(sections))
        files |= {join_location(options.figures, file_name): content for file_name, content in figures.items()}
        command = ["report", identify_study(context.store, options.figures)]
        guards.append(OutputGuard(options.figures, command, list(figures), overwrite=options.overwrite))
    for guard in guards:
        guard.check()
    with ExitStack() as stack:
        for guard in guards:
            stack.enter_context(guard.protect())
        for file_location, content in files.items():
            write_file(file_location, content)
    return Report(location, html)


def make_report_guard(context: StudyContext, location: Location, *, overwrite: bool) -> OutputGuard:
    return OutputGuard.for_file(location, ["report", identify_study(context.store, location)], overwrite=overwrite)
