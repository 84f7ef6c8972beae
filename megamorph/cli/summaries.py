"""Plain-text summaries of a study's status and of a model's performance."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from megamorph.cli.output import CommandOutput

_MAX_LISTED_SCANS = 20
_MAX_LISTED_KERNELS = 5
_MIN_LISTED_RELEVANCE = 0.005


def make_status_output(status: Mapping[str, Any]) -> CommandOutput:
    """Describe the scans in `status`, and count the command as a partial failure if any of them failed."""
    has_failures = any(scan["state"] == "failed" for scan in status["scans"])
    return CommandOutput(status, format_status(status), has_failures)


def format_status(status: Mapping[str, Any], *, verbose: bool = False) -> str:
    """Count the scans in each state, and list those that need attention: all of them if `verbose`."""
    scans = status["scans"]
    counts = Counter(scan["state"] for scan in scans)
    states = [f"{counts[state]} {state}" for state in ("done", "pending", "flagged", "failed") if counts[state]]
    lines = [f"{len(scans)} scans: {', '.join(states) or 'none'}"]
    problem_scans = [scan for scan in scans if scan["state"] in ("failed", "flagged")]
    warning_scans = [scan for scan in scans if scan["state"] == "done" and scan["message"]]
    listed_scans = [*problem_scans, *warning_scans] if verbose else problem_scans[:_MAX_LISTED_SCANS]
    lines += [f"  {scan['id']}: {scan['state']}: {scan['message']}" for scan in listed_scans]
    if len(listed_scans) < len(problem_scans):
        lines.append(f"  and {len(problem_scans) - len(listed_scans)} more; `megamorph status` lists them all")
    pending_causes = Counter(scan["message"].partition(";")[0] for scan in scans if scan["state"] == "pending")
    return "\n".join([*lines, *(f"  {count} pending: {cause}" for cause, count in pending_causes.items())])


def format_fit_summary(summary: Mapping[str, Any]) -> str:
    """Describe the cohort, the validation scheme and the performance of a fit."""
    is_classification = "classes" in summary
    metric = "auc" if is_classification else "mae"
    if summary["cv"] == "test":
        scheme = f"tested on {summary['n_tested']}"
    else:
        scheme = f"{summary['folds']} folds ({summary['cv']})"
    cohort = f"{summary['n']} scans of {summary['participants']} participants"
    lines = [f"{summary['target']} by {summary['model']}: {cohort}, {scheme}"]
    if is_classification:
        class_sizes = ", ".join(f"{name} {size}" for name, size in summary["class_sizes"].items())
        positive_class = f"; {summary['classes'][1]} is positive" if len(summary["classes"]) == 2 else ""
        lines.append(f"Classes: {class_sizes}{positive_class}")
    lines += [summary["verdict"], *format_metrics(summary)]
    if summary["cv"] == "site":
        for site, result in summary["by_site"].items():
            estimate = format_estimate(result["metrics"][metric], *result["intervals"][metric])
            lines.append(f"Left out, {site} ({result['n']} scans): {metric} {estimate}")
    for group, gap in summary.get("gap", {}).items():
        lines.append(f"Gap of {group} ({gap['n']}): {gap['mean']:+.2f}")
        if "difference" in gap:
            lines[-1] += (
                f"; minus the controls', {format_estimate(gap['difference'], *gap['interval'])}, p = {gap['p']:.2g}"
            )
    if "prevalence" in summary:
        lines.append(f"The predictive values are for a prevalence of {summary['prevalence']:.3g}.")
    if "permutation" in summary:
        lines.append(f"Permutation test: p = {summary['permutation']['p']:.3g}")
    if "log_evidence" in summary:
        lines.append(f"Log evidence: {summary['log_evidence']:.1f}")
    if len(relevance := summary.get("relevance", {})) > 1:
        lines.append(f"Relevance: {_format_relevance(relevance)}")
    for point in summary.get("learning_curve", []):
        estimate = format_estimate(point[metric], point[f"{metric}_low"], point[f"{metric}_high"])
        lines.append(f"Trained on {point['people']:.0f} participants: {metric} {estimate}")
    return "\n".join(lines)


def format_metrics(summary: Mapping[str, Any]) -> list[str]:
    """Return a line for each metric that has a value, with its confidence interval."""
    return [
        f"  {name:<18} {format_estimate(value, *summary['intervals'][name])}"
        for name, value in summary.get("metrics", {}).items()
        if value is not None
    ]


def format_estimate(value: float, low: float, high: float) -> str:
    return f"{value:.3f} ({low:.3f} to {high:.3f})"


def _format_relevance(relevance: Mapping[str, float]) -> str:
    top_names = sorted(relevance, key=relevance.__getitem__, reverse=True)[:_MAX_LISTED_KERNELS]
    return ", ".join(f"{name} {relevance[name]:.0%}" for name in top_names if relevance[name] >= _MIN_LISTED_RELEVANCE)
