"""The commands that map where brains differ, find subgroups, and measure change."""

from dataclasses import replace

from megamorph import workflows
from megamorph._utils.types import Location
from megamorph.cli.options import StudyWithWorkers
from megamorph.cli.output import CommandOutput
from megamorph.workflows.analyses.options import (
    CaricatureOptions,
    ChangeOptions,
    ClusterOptions,
    NetworkOptions,
    NormativeOptions,
    VbmOptions,
    WeightMapOptions,
)


def run_vbm(study: StudyWithWorkers, options: VbmOptions) -> CommandOutput:
    """Map a column's effect, voxel by voxel, corrected by permutation."""
    return _make_output(workflows.run_vbm(study.open_context(), options), options.out)


def map_weights(study: StudyWithWorkers, options: WeightMapOptions) -> CommandOutput:
    """Map a model's weights, activation patterns and regions, with their stability over folds."""
    return _make_output(workflows.map_weights(study.open_context(), options), options.out)


def make_caricature(study: StudyWithWorkers, options: CaricatureOptions) -> CommandOutput:
    """Deform the template to a chosen value or probability, as images and an animation."""
    return _make_output(workflows.make_caricature(study.open_context(), options), options.out)


def find_network(study: StudyWithWorkers, options: NetworkOptions) -> CommandOutput:
    """Find regions that together predict clinical variables, as a Bayesian network."""
    return _make_output(workflows.find_network(study.open_context(), options), options.out)


def find_subgroups(study: StudyWithWorkers, options: ClusterOptions) -> CommandOutput:
    """Search for subgroups, of which there may be none."""
    return _make_output(workflows.find_subgroups(study.open_context(), options), options.out)


def fit_normative_model(study: StudyWithWorkers, options: NormativeOptions) -> CommandOutput:
    """Compute each scan's z-maps and centiles, against controls of its age, sex and site."""
    return _make_output(workflows.fit_normative_model(study.open_context(), options), options.out)


def measure_change(study: StudyWithWorkers, options: ChangeOptions) -> CommandOutput:
    """Measure yearly change between visits, and store it as features."""
    result = workflows.measure_change(study.open_context(), options)
    return replace(_make_output(result, options.out), has_failures=bool(result.failed_scans))


def _make_output(result: workflows.AnalysisResult, output_directory: Location | None) -> CommandOutput:
    lines = list(result.summary)
    if output_directory:
        lines.append(f"The results are in {output_directory}")
    return CommandOutput(result.to_document(), "\n".join(lines))
