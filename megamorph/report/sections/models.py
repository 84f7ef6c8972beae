"""The sections on a validated model, and on a comparison of models."""

from collections.abc import Sequence

import pandas as pd

from megamorph._utils.formatting import format_count, join_with_and
from megamorph.learn.models.registry import get_model_spec
from megamorph.report.components import MISSING_VALUE, Block, Card, CardRow, Paragraph, Section, Table, format_cell
from megamorph.report.metrics import (
    METRIC_NAMES,
    describe_validation_scheme,
    format_covariates,
    format_estimate,
    format_interval,
    format_metric,
    get_inline_metric_name,
    get_summary_metrics,
)
from megamorph.report.plotting.models import (
    plot_binary_classification,
    plot_diagnostics,
    plot_group_metrics,
    plot_model_comparison,
    plot_multiclass_classification,
    plot_regression,
)
from megamorph.report.redaction import DisclosurePolicy
from megamorph.report.scan_tables import ScanTables
from megamorph.report.schema import MetricEstimates, ModelSteps, StoredComparison, StoredModelResult
from megamorph.report.sections.cohort import build_result_exclusion_blocks

type _NamedGroups = Sequence[tuple[str, MetricEstimates]]

_MAX_PLOTTED_GROUPS = 50
# The covariate baseline is evaluated over all pairs of participants, so it is comparable with the pooled metrics.
_BASELINE_METRICS = {"pooled_auc": "auc", "pooled_r": "r", "mae": "mae"}


def build_model_section(
    name: str, result: StoredModelResult, study_features: list[str], scans: ScanTables, policy: DisclosurePolicy
) -> Section:
    """Return the section on one result of `fit`. `study_features` names all of the study's T1 features."""
    messages = [Paragraph(text, "note" if _mentions_option(text) else "warning") for text in result["notes"]]
    blocks: list[Block] = [
        Paragraph(f"{_describe_sample(result)} {result['verdict']}"),
        *messages,
        _build_metric_cards(result),
    ]
    result = _drop_unscored_predictions(result)
    match len(result.get("classes", ())):
        case 0:
            blocks += [plot_regression(result, policy), _build_metric_table(result), *_build_gap_tables(result, policy)]
        case 2:
            blocks += [plot_binary_classification(result), _build_metric_table(result), _build_confusion_table(result)]
        case _:
            blocks += [plot_multiclass_classification(result), _build_metric_table(result)]
    groups = _list_groups(result, policy)
    if len(groups) > 1:
        blocks += [plot_group_metrics(result, _select_largest_groups(groups)), _build_group_table(result, groups)]
    if diagnostics := plot_diagnostics(result):
        blocks.append(diagnostics)
    blocks += build_result_exclusion_blocks(result["left_out"], scans, policy)

    title = f"Predicting {name}"
    warnings = [message for message in messages if message.style == "warning"]
    summary = [Paragraph(result["verdict"], heading=title), *warnings]
    return Section(title, blocks, summary, _describe_methods(result, study_features))


def build_comparison_section(result: StoredComparison, scans: ScanTables, policy: DisclosurePolicy) -> Section:
    """Return the section on one result of `compare`."""
    table, target = result["table"], result["target"]
    columns = [column for column in table.columns if f"{column}_low" in table]
    metric = columns[0]  # the column "difference" is in this metric too

    def format_column(row: pd.Series[float], column: str) -> str:
        interval = [row[f"{column}_low"], row[f"{column}_high"]]
        return format_estimate(metric if column == "difference" else column, row[column], interval)

    titles = [METRIC_NAMES.get(column, f"Difference from {table.index[0]}") for column in columns]
    rows = [
        [
            str(model),
            *(format_column(row, column) for column in columns),
            MISSING_VALUE if pd.isna(row["log_evidence"]) else f"{row['log_evidence']:.1f}",
        ]
        for model, row in table.iterrows()
    ]
    best_model = str(table[metric].idxmin() if metric == "mae" else table[metric].idxmax())
    metric_name = get_inline_metric_name(metric)
    conclusion = (
        f"Of {format_count(len(table), 'model')}, {best_model} performed best "
        f"({metric_name} {format_metric(metric, table[metric][best_model])}). "
        "The estimate for the best of several models is optimistic."
    )
    caption = f"Out-of-sample metrics with 95% intervals. The difference is in {metric_name}."
    blocks: list[Block] = [
        Paragraph(conclusion),
        plot_model_comparison(target, table, metric),
        Table(caption, ["Model", *titles, "Log evidence"], rows),
        *build_result_exclusion_blocks(result["left_out"], scans, policy),
    ]
    methods_text = (
        f"The models {join_with_and(table.index)} of {target} were compared on the same {result['n']:,} scans and "
        f"splits, by {describe_validation_scheme(result['cv'], result['folds'])}."
    )
    title = f"Comparing models of {target}"
    return Section(title, blocks, [Paragraph(conclusion, heading=title)], methods_text)


def _drop_unscored_predictions(result: StoredModelResult) -> StoredModelResult:
    """Return `result` with only the predictions behind its metrics: not those of patients' ages or of the censored."""
    predictions, scored = result["predictions"], result.copy()
    if "survival" in result:
        scored["predictions"] = predictions[predictions["truth"].isin(result["classes"])]
    elif "control" in predictions and predictions["control"].any():
        scored["predictions"] = predictions[predictions["control"] == 1]
    return scored


def _build_gap_tables(result: StoredModelResult, policy: DisclosurePolicy) -> list[Table]:
    rows = [
        [
            group,
            format_cell(gap["n"]),
            format_metric("gap", gap["mean"]),
            format_estimate("gap", gap.get("difference"), gap.get("interval", [None])),
            f"{gap['p']:.2g}" if "p" in gap else MISSING_VALUE,
        ]
        for group, gap in result.get("gap", {}).items()
        if policy.allows_group(gap["n"])
    ]
    caption = (
        "The out-of-sample brain-age gap of each group. The difference from the controls, with its 95% interval, is "
        f"adjusted for {join_with_and([result['site'], *result['confounds'], result['target']])}."
    )
    return [Table(caption, ["Group", "Participants", "Mean gap", "Difference", "p"], rows)] if rows else []


def _mentions_option(message: str) -> bool:
    """Return whether a stored message names a command-line option or a parameter.

    Such a message concerns the user who ran the command, so it is not repeated in the summary.
    """
    return "--" in message or "`" in message


def _count_folds_per_repeat(result: StoredModelResult) -> int:
    # The stored predictions are the first of each scan, so their folds are those of one repeat.
    return int(result["predictions"]["fold"].max())


def _describe_sample(result: StoredModelResult) -> str:
    scans, participants = format_count(result["n"], "scan"), format_count(result["participants"], "participant")
    text = f"The model is based on {scans} of {participants}"
    if result.get("where"):
        text += f" where {result['where']}"
    if class_sizes := join_with_and(f"{size:,} {name}" for name, size in result.get("class_sizes", {}).items()):
        classes = result["classes"]
        text += f" ({class_sizes}; {classes[1]} is the positive class)" if len(classes) == 2 else f" ({class_sizes})"
    return f"{text}."


def _build_metric_cards(result: StoredModelResult) -> CardRow:
    values, baseline, covariates = result["metrics"], result["baseline"], format_covariates(result)
    cards = [
        Card(
            METRIC_NAMES[metric],
            format_metric(metric, values[metric]),
            f"95% CI {format_interval(metric, result['intervals'][metric])}",
        )
        for metric in get_summary_metrics(values)
    ]
    if "auc" not in values:
        detail = f"from {covariates} alone" if covariates else "from predicting the mean"
        cards.append(Card("Error without the features", format_metric("mae", baseline["mae"]), detail))
    elif covariates:
        cards[0] = cards[0]._replace(label=f"AUC adjusted for {covariates}")
        detail = f"{format_metric('auc', values['pooled_auc'])} with the features"
        cards.append(Card(f"Pooled AUC of {covariates} alone", format_metric("auc", baseline["auc"]), detail))
    return CardRow(cards)


def _build_metric_table(result: StoredModelResult) -> Table:
    covariates = format_covariates(result)

    def format_baseline(metric: str) -> str:
        if key := _BASELINE_METRICS.get(metric):
            return format_estimate(key, result["baseline"][key], result["baseline_intervals"][key])
        return MISSING_VALUE

    rows = []
    for metric, value in result["metrics"].items():
        row = [METRIC_NAMES.get(metric, metric), format_estimate(metric, value, result["intervals"][metric])]
        if covariates:
            rows.append([*row, format_baseline(metric)])
        elif not metric.startswith("pooled"):
            rows.append(row)

    is_classifier = "classes" in result
    sentences = [
        "Out-of-sample metrics, with 95% intervals from resampling participants.",
        f"Coverage is how often the true value was in the model's {result['coverage']:.0%} prediction "
        f"{'set' if is_classifier else 'interval'}.",
    ]
    if covariates:
        sentences.append(
            f"The {'AUC' if is_classifier else 'correlation'} excludes the contribution of {covariates}; the pooled "
            "metric includes it."
        )
    if "prevalence" in result:
        sentences.append(f"The predictive values are for a prevalence of {100 * result['prevalence']:.3g}%.")
    if result["cv"] in ("split-half", "bootstrap") or _count_folds_per_repeat(result) < result["folds"]:
        sentences.append("These metrics use every repeat; the plots above use the first prediction of each scan.")
    return Table(" ".join(sentences), ["Metric", "Model", *([f"{covariates} alone"] if covariates else [])], rows)


def _build_confusion_table(result: StoredModelResult) -> Table:
    classes = result["classes"]
    rows = [[name, *map(format_cell, counts)] for name, counts in zip(classes, result["confusion"], strict=True)]
    return Table(
        f"The confusion matrix of all {'uncensored ' if 'survival' in result else ''}scans.",
        ["True class", *(f"Predicted {name}" for name in classes)],
        rows,
    )


def _list_groups(result: StoredModelResult, policy: DisclosurePolicy) -> _NamedGroups:
    """Return the display name and the metrics of each site and sex that may be shown."""
    groups = [(f"Site {site}" if site.isdigit() else site, estimates) for site, estimates in result["by_site"].items()]
    groups += [(f"Sex {sex}", estimates) for sex, estimates in result["by_sex"].items()]
    return [(name, estimates) for name, estimates in groups if policy.allows_group(estimates["n"])]


def _select_largest_groups(groups: _NamedGroups) -> _NamedGroups:
    min_size = sorted(estimates["n"] for _, estimates in groups)[-_MAX_PLOTTED_GROUPS:][0]
    return [(name, estimates) for name, estimates in groups if estimates["n"] >= min_size][-_MAX_PLOTTED_GROUPS:]


def _build_group_table(result: StoredModelResult, groups: _NamedGroups) -> Table:
    metrics = get_summary_metrics(result["metrics"])
    rows = [
        [
            name,
            format_cell(group["n"]),
            *(format_estimate(metric, group["metrics"][metric], group["intervals"][metric]) for metric in metrics),
        ]
        for name, group in groups
    ]
    return Table("The metrics of each group.", ["Group", "Scans", *(METRIC_NAMES[metric] for metric in metrics)], rows)


def _describe_methods(result: StoredModelResult, study_features: list[str]) -> str:
    spec = get_model_spec(result["model"])
    features = "all of these features" if result["features"] == study_features else join_with_and(result["features"])
    sentences = [
        f"To predict {result['target']} from {features}, we used the model {result['model']}: "
        f"{spec.description}{spec.methods_clause}."
    ]
    if covariates := format_covariates(result):
        sentences.append(f"It was adjusted for {covariates}.")
    sentences += _describe_steps(result["steps"])
    if "survival" in result:
        sentences.append(
            "Times to conversion were treated as interval-censored, in a proportional odds model, so participants who "
            "left before the horizon were retained."
        )
    if "control" in result["predictions"]:
        sentences.append("It was trained and evaluated on the controls, and applied to all participants.")
    scheme = describe_validation_scheme(result["cv"], result["folds"], n_folds=_count_folds_per_repeat(result))
    if result.get("test"):
        scheme += f" ({result['test']})"
    sentences.append(
        f"It was validated by {scheme}, with all of a participant's scans on the same side of each split and every "
        "step fitted on the training data alone."
    )
    if "permutation" in result:
        n_permutations, restriction = len(result["permutation"]["null"]), " within sites" if result["site"] else ""
        sentences.append(f"The validation was repeated for {n_permutations:,} permutations of the target{restriction}.")
    return " ".join(sentences)


def _describe_steps(steps: ModelSteps) -> list[str]:
    sentences = []
    if outcome := steps.get("outcome"):
        horizon = f", with a horizon of {outcome['horizon']:g} years" if outcome["horizon"] else ""
        sentences.append(
            f"The outcome ({outcome['kind']}{horizon}) was predicted from each participant's baseline scan."
        )
    if regions := steps.get("regions"):
        sentences.append(f"Features were restricted to the atlas regions {join_with_and(regions)}.")
    elif steps.get("mask"):
        sentences.append("Features were restricted to a mask.")
    if steps.get("harmonise"):
        protected = f", protecting {join_with_and(steps['protect'])}" if steps.get("protect") else ""
        sentences.append(f"Sites were harmonised by ComBat (Johnson et al. 2007){protected}.")
    if selection := steps.get("select"):
        sentences.append(f"Features were chosen by {selection['method']} selection (keep {selection['keep']:g}).")
    if reduction := steps.get("reduce"):
        sentences.append(
            f"Features were reduced to at most {reduction['components']} components by {reduction['method'].upper()}."
        )
    if "sensitivity" in steps:
        sentences.append(f"The decision threshold was set for a sensitivity of {steps['sensitivity']:g}.")
    if "specificity" in steps:
        sentences.append(f"The decision threshold was set for a specificity of {steps['specificity']:g}.")
    return sentences
