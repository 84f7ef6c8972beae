"""The commands that validate, compare, apply and calibrate models."""

import logging
from typing import TYPE_CHECKING, Annotated

from megamorph import workflows
from megamorph._utils.formatting import format_list, join_with_and
from megamorph._utils.options import Option
from megamorph.cli.options import StudyWithWorkers
from megamorph.cli.output import CommandOutput, make_files_output
from megamorph.cli.summaries import format_estimate, format_fit_summary, format_metrics
from megamorph.workflows.options import OverwriteOption
from megamorph.workflows.prediction.options import (
    CalibrateOptions,
    CompareOptions,
    FitOptions,
    HarmonizeOptions,
    PredictOptions,
)

if TYPE_CHECKING:
    import pandas as pd

type _ModelArgument = Annotated[str, Option("The model's file or URL.", metavar="MODEL", is_argument=True)]
type _FitOutput = Annotated[str | None, Option("Write the out-of-sample predictions to this table.", metavar="FILE")]
type _TableOutput = Annotated[str | None, Option("Write the result to this table.", metavar="FILE")]
type _ModelOutput = Annotated[str, Option("The file for the calibrated model.", metavar="MODEL", aliases=("--out",))]

logger = logging.getLogger("megamorph")

# `about` prints the metrics separately, and the rest only with --json.
_OMITTED_DESCRIPTION_KEYS = ("metrics", "intervals", "provenance", "method")


def fit_model(study: StudyWithWorkers, options: FitOptions, out: _FitOutput = None) -> CommandOutput:
    """Validate a model, refit it on all rows, and save it."""
    context = study.open_context()
    if out is not None:
        command = ["fit", workflows.identify_study(context.store, out), options.target, options.outcome, options.model]
        inputs = [options.save, options.table, options.visits]
        guard = workflows.check_table_output(out, inputs, command, overwrite=options.overwrite)
    result = workflows.fit_model(context, options)
    if out is not None:
        with guard.protect():
            workflows.write_table_output(result.predictions, out)
    text = format_fit_summary(result.summary)
    if options.save is not None:
        text += f"\nFor each new participant, {options.save} needs {join_with_and(result.summary['needs'])}."
    return CommandOutput(result.summary, text)


def compare_models(
    study: StudyWithWorkers, options: CompareOptions, out: _TableOutput = None, *, overwrite: OverwriteOption = False
) -> CommandOutput:
    """Validate several models on the same folds."""
    context = study.open_context()
    if out is not None:
        command = ["compare", workflows.identify_study(context.store, out), options.target, options.outcome]
        guard = workflows.check_table_output(out, [options.table, options.visits], command, overwrite=overwrite)
    comparison = workflows.compare_models(context, options)
    if out is not None:
        with guard.protect():
            workflows.write_table_output(comparison.table.reset_index(), out)
    document = {**comparison.summary, "models": comparison.table.to_dict("index")}
    return CommandOutput(document, _format_comparison(comparison.table))


def predict_scans(model: _ModelArgument, options: PredictOptions, out: _TableOutput = None) -> CommandOutput:
    """Apply a saved model to new scans."""
    loaded_model = workflows.load_model(model)
    if out is not None:
        command, inputs = ["predict", workflows.identify_model(loaded_model)], [model, options.table, options.source]
        guard = workflows.check_table_output(out, inputs, command, overwrite=options.overwrite)
    predictions = workflows.predict_scans(loaded_model, options)
    table = predictions.table
    if out is None:
        text = table.to_string(index=False, na_rep="n/a")
    else:
        for note, rows in table[table["note"] != ""].groupby("note"):
            logger.warning("%s: %s", format_list(rows.index, 5), note)
        with guard.protect():
            workflows.write_table_output(table, out)
        text = f"{out}: {len(table)} scans, of which {table['outlier'].sum()} are outliers for this model."
    return CommandOutput({"predictions": table.to_dict("records")}, text, has_failures=bool(predictions.failed_scans))


def calibrate_model(
    model: _ModelArgument, options: CalibrateOptions, save: _ModelOutput, *, overwrite: OverwriteOption = False
) -> CommandOutput:
    """Adapt a saved model to a new site, from that site's controls."""
    calibration = workflows.calibrate_model_file(model, options, save, overwrite=overwrite).about["calibration"]
    text = f"{save}: calibrated to {calibration['site']} on {calibration['controls']} controls."
    return CommandOutput(calibration, text)


def describe_model(model: _ModelArgument) -> CommandOutput:
    """Show what a saved model was trained on, and how well it performed."""
    description = workflows.read_model_description(model)
    lines = [
        f"{key}: {_format_json_value(value)}"
        for key, value in description.items()
        if key not in _OMITTED_DESCRIPTION_KEYS and value not in (None, [], {})
    ]
    return CommandOutput(description, "\n".join([*lines, *format_metrics(description)]))


def harmonize_features(study: StudyWithWorkers, options: HarmonizeOptions) -> CommandOutput:
    """Export features with the site effects removed by ComBat."""
    return make_files_output(workflows.harmonize_features(study.open_context(), options), options.out)


def _format_comparison(table: pd.DataFrame) -> str:
    metrics = [str(column) for column in table if f"{column}_low" in table]
    estimates = {
        metric: [format_estimate(*row) for row in table[[metric, f"{metric}_low", f"{metric}_high"]].to_numpy()]
        for metric in metrics
    }
    formatted_table = table[[]].assign(**estimates, log_evidence=table["log_evidence"].round(1))
    return (
        f"{formatted_table.to_string(na_rep='', index_names=False)}\n"
        f"The difference is in {metrics[0]}, from {table.index[0]}. The best score of many models is optimistic."
    )


def _format_json_value(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_format_json_value(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_format_json_value, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)
