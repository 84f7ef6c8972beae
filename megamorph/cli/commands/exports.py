"""The commands that write reports, images and tables for use outside the study."""

from typing import Annotated

from megamorph import workflows
from megamorph._utils.options import Option
from megamorph.cli.options import StudyArgument, StudyWithWorkers
from megamorph.cli.output import CommandOutput, make_files_output
from megamorph.workflows.options import ExportOptions, OverwriteOption, ReportOptions, WarpOptions

type _ImageOutput = Annotated[str, Option("The NIfTI file to write.", metavar="PATH")]


def write_report(study: StudyArgument, options: ReportOptions) -> CommandOutput:
    """Write one self-contained HTML report, and print its path."""
    return make_files_output([workflows.write_report(study.open_context(), options).location])


def export_data(study: StudyWithWorkers, options: ExportOptions) -> CommandOutput:
    """Write a study's images or tables as NIfTI or TSV files."""
    return make_files_output(workflows.export_data(study.open_context(), options), options.folder)


def warp_image(
    study: StudyArgument, options: WarpOptions, out: _ImageOutput, *, overwrite: OverwriteOption = False
) -> CommandOutput:
    """Warp an image between a scan, the template and MNI space."""
    workflows.write_warped_image(study.open_context(), options, out, overwrite=overwrite)
    return make_files_output([out])
