"""The commands that process scans, from the input files to the kernels, and report their status."""

from megamorph import workflows
from megamorph.anatomy import METHOD_VERSION
from megamorph.cli.options import StudyArgument, StudyWithWorkers
from megamorph.cli.output import CommandOutput
from megamorph.cli.summaries import format_fit_summary, format_status, make_status_output
from megamorph.workflows.options import (
    DemoOptions,
    IngestOptions,
    ParcellateOptions,
    RunOptions,
    SegmentOptions,
    ShardOptions,
    TemplateOptions,
)


def run_demo(options: DemoOptions) -> CommandOutput:
    """Simulate a cohort, run everything on it, and print the path of the report."""
    return _make_run_output(workflows.run_demo(options))


def run_study(options: RunOptions, study: StudyWithWorkers) -> CommandOutput:
    """Run every stage, fit a model for each target, and write the report."""
    return _make_run_output(workflows.run_study(study.open_context(), options))


def ingest_scans(options: IngestOptions, study: StudyWithWorkers) -> CommandOutput:
    """Add scans, phenotypes or both to a study."""
    context = study.open_context()
    workflows.ingest_scans(context, options)
    return make_status_output(workflows.get_status(context, shard=options.shard))


def segment_scans(study: StudyWithWorkers, options: SegmentOptions) -> CommandOutput:
    """Segment each scan's tissues and intracranial space."""
    context = study.open_context()
    workflows.segment_scans(context, shard=options.shard, rebuild=options.rebuild)
    return make_status_output(workflows.get_status(context, shard=options.shard))


def update_template(study: StudyWithWorkers, options: TemplateOptions) -> CommandOutput:
    """Build the study's average-shaped template, and freeze it."""
    context = study.open_context()
    workflows.update_template(context, options)
    return make_status_output(workflows.get_status(context))


def register_scans(study: StudyWithWorkers, options: ShardOptions) -> CommandOutput:
    """Register each scan to the template, and store its features."""
    context = study.open_context()
    workflows.register_scans(context, shard=options.shard)
    return make_status_output(workflows.get_status(context, shard=options.shard))


def update_kernels(study: StudyWithWorkers) -> CommandOutput:
    """Compute the kernel of each feature."""
    context = study.open_context()
    workflows.update_all_kernels(context)
    return make_status_output(workflows.get_status(context))


def parcellate_scans(study: StudyWithWorkers, options: ParcellateOptions) -> CommandOutput:
    """Label each scan by fusing the labels of your own labelled scans."""
    return make_status_output(workflows.parcellate_scans(study.open_context(), options))


def show_status(study: StudyArgument) -> CommandOutput:
    """Show each scan's state, and why any failed or was flagged."""
    status = workflows.get_status(study.open_context())
    cpu_seconds = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in status["cpu_seconds"].items())
    lines = [format_status(status, verbose=True), f"Template: {status['template']}", f"CPU seconds: {cpu_seconds}"]
    if status["unmeasured"]:
        lines.append(f"Scans without regional measures: {status['unmeasured']}. `megamorph register` adds them.")
    if status["method"] != METHOD_VERSION:
        lines.append(f"Method version: {status['method']}. `megamorph run --rebuild` upgrades to {METHOD_VERSION}.")
    return CommandOutput(status, "\n".join(lines))


def _make_run_output(result: workflows.RunResult) -> CommandOutput:
    status_output = make_status_output(result.status)
    fit_texts = [f"\n{format_fit_summary(summary)}\n" for summary in result.fits.values()]
    return CommandOutput(
        {**result.status, "models": result.fits, "report": str(result.report)},
        "\n".join([status_output.text, *fit_texts, str(result.report)]),
        status_output.has_failures,
    )
