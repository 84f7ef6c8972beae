"""The commands that check, add, curate and pool a study's data."""

from collections.abc import Sequence
from typing import Annotated

from megamorph import workflows
from megamorph._utils.options import Option
from megamorph.cli.options import StudyArgument, StudyWithWorkers
from megamorph.cli.output import CommandOutput
from megamorph.cli.summaries import format_status, make_status_output
from megamorph.workflows.options import AddOptions, CheckOptions

type _Ids = Annotated[Sequence[str], Option("Scan or participant IDs.", metavar="ID...", is_argument=True)]
type _Undo = Annotated[bool, Option("Clear the override, so that quality control decides again.")]
type _FeatureSetName = Annotated[str, Option("The feature set's name.", metavar="NAME", is_argument=True)]
type _MergeSources = Annotated[
    Sequence[str], Option("Studies, or their exports of features.", metavar="SOURCE...", is_argument=True)
]


def check_inputs(options: CheckOptions) -> CommandOutput:
    """Report, from the headers and the table alone, what a run would find, reject and need."""
    result = workflows.check_inputs(options)
    return CommandOutput(result.to_json(), str(result), has_failures="refused" in set(result.scans["state"]))


def add_feature_set(options: AddOptions, study: StudyWithWorkers) -> CommandOutput:
    """Add a feature set: measures, maps in one space, or another modality."""
    return make_status_output(workflows.add_feature_set(study.open_context(), options))


def drop_feature_set(study: StudyArgument, name: _FeatureSetName) -> CommandOutput:
    """Delete a feature set that `add` created, or a result of `parcellate`."""
    workflows.drop_feature_set(study.open_context(), name)
    return CommandOutput({"dropped": name})


def include_scans(study: StudyArgument, ids: _Ids, *, undo: _Undo = False) -> CommandOutput:
    """Use scans although quality control has flagged them."""
    context = study.open_context()
    workflows.set_qc_override(context, ids, None if undo else "include")
    return _describe_scans(context)


def exclude_scans(study: StudyArgument, ids: _Ids, *, undo: _Undo = False) -> CommandOutput:
    """Exclude scans from templates and models, and keep their data."""
    context = study.open_context()
    workflows.set_qc_override(context, ids, None if undo else "exclude")
    return _describe_scans(context)


def remove_scans(study: StudyArgument, ids: _Ids) -> CommandOutput:
    """Delete the data of participants who have withdrawn."""
    removed_ids = workflows.withdraw_scans(study.open_context(), ids)
    text = f"Removed {len(removed_ids)} scans. Models, reports and exports saved outside the study are not changed."
    return CommandOutput({"removed": removed_ids}, text)


def verify_study(study: StudyWithWorkers) -> CommandOutput:
    """Find missing or damaged data, which the next run then repairs."""
    damaged = workflows.find_damaged_data(study.open_context())
    lines = [f"Missing or damaged: {item['what']}" + (f" of {item['id']}" if item["id"] else "") for item in damaged]
    if damaged:
        lines.append("To repair it, repeat the command that created it, such as `megamorph run`.")
    return CommandOutput({"damaged": damaged}, "\n".join(lines) or "All data are intact.", has_failures=bool(damaged))


def merge_studies(sources: _MergeSources, study: StudyWithWorkers) -> CommandOutput:
    """Pool the features of studies that share one template."""
    context = study.open_context()
    workflows.merge_studies(context, sources)
    return make_status_output(workflows.get_status(context))


def _describe_scans(context: workflows.StudyContext) -> CommandOutput:
    """Describe the study's scans. Earlier failures do not affect the exit status of an override."""
    status = workflows.get_status(context)
    return CommandOutput(status, format_status(status))
