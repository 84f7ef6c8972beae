"""The whole pipeline: every stage, the models and the report, on the user's scans or on simulated ones."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from megamorph.exceptions import MegamorphError
from megamorph.io.object_store import ObjectStore
from megamorph.io.paths import is_url
from megamorph.io.tables.columns import check_column
from megamorph.report.html import Report
from megamorph.simulate import write_demo_cohort
from megamorph.storage.metadata import contains_study
from megamorph.storage.snapshot import StudyStatus
from megamorph.workflows.analyses.options import VbmOptions
from megamorph.workflows.analyses.vbm import run_vbm
from megamorph.workflows.context import StudyContext
from megamorph.workflows.curation import get_status
from megamorph.workflows.files import OutputGuard
from megamorph.workflows.ingest import store_inputs
from megamorph.workflows.options import DemoOptions, ReportOptions, RunOptions
from megamorph.workflows.prediction.fit import get_or_fit_summary
from megamorph.workflows.prediction.summary import FitSummary
from megamorph.workflows.prediction.task import check_target
from megamorph.workflows.preprocess import import_images, run_image_stages, update_all_kernels
from megamorph.workflows.report import make_report_guard, write_report

logger = logging.getLogger("megamorph")


@dataclass(frozen=True)
class RunResult:
    """The result of `Study.run`.

    Attributes
    ----------
    status
        Each scan's state, as `Study.status` returns it.
    fits
        The summary of each target's validated model.
    report
        The report that was written.
    """

    status: StudyStatus
    fits: dict[str, FitSummary]
    report: Report


def run_study(context: StudyContext, options: RunOptions) -> RunResult:
    """Run every stage, fit a model for each target, and write the report. With no source, resume the stored scans."""
    with context.open_executor():
        store_inputs(context, options.source, options, validate_phenotypes=partial(_validate_columns, options))
        with context.acquire_lease("run"):
            import_images(context, detect_changes=True)
            run_image_stages(context, rebuild_template=options.rebuild and options.template is None)
            update_all_kernels(context)
            summaries = {
                target: get_or_fit_summary(context, target, options.site, options.confounds)
                for target in options.targets
            }
    return RunResult(get_status(context), summaries, write_report(context, ReportOptions()))


def run_demo(options: DemoOptions) -> RunResult:
    """Simulate a cohort and analyse it, writing `demo-scans`, `demo.zarr` and `report.html` to a directory."""
    directory = options.directory
    if is_url(directory):
        raise MegamorphError(f"The demo needs a local directory, not the URL {str(directory)!r}.")
    ObjectStore(directory).create_directory()
    context = StudyContext(Path(directory, "demo.zarr"), workers=options.workers, scheduler=options.scheduler)
    report_options = ReportOptions(report_path := Path(directory, "report.html").resolve(), overwrite=options.overwrite)
    make_report_guard(context, report_path, overwrite=options.overwrite).check()
    scans_guard = OutputGuard(
        directory, ["demo"], patterns=["demo-scans/*.tsv", "demo-scans/scans/*"], overwrite=options.overwrite
    )
    if contains_study(context.store) and not (options.overwrite or scans_guard.list_own_files()):
        raise MegamorphError(f"The demo did not create {context.store}. Use another directory, or `overwrite=True`.")
    with context.open_executor():
        logger.info("Simulating scans from three sites. Patients have a thinned left temporal lobe.")
        with scans_guard.protect():
            table = write_demo_cohort(Path(directory, "demo-scans"))
        result = run_study(context, RunOptions(table, targets=["diagnosis", "age"], site="site", voxel=3))
        run_vbm(context, VbmOptions("diagnosis", confounds=["age"], tissues=["gm"], permutations=1000))
    return replace(result, report=write_report(context, report_options))


def _validate_columns(options: RunOptions, phenotypes: pd.DataFrame) -> None:
    """Raise now, before any image is processed, what fitting the targets would raise later."""
    for column in options.confounds:
        check_column(phenotypes, column)
    for target in options.targets:
        check_target(phenotypes, target, options.site, options.confounds)
