"""`fit` and `compare`: validating models on a cohort, and storing the results for the report."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

from megamorph._utils.formatting import format_list, join_with_and
from megamorph.learn.data.task import PredictionTask
from megamorph.learn.experiment import Experiment
from megamorph.learn.model_selection.evaluation import compute_learning_curve, evaluate_model
from megamorph.learn.model_selection.permutation import run_permutation_test
from megamorph.learn.model_selection.schemes import CrossValidationScheme
from megamorph.learn.models.registry import check_model_can_be_saved, get_model_spec
from megamorph.pipeline.feature_sets import get_default_feature_names
from megamorph.pipeline.feature_source import make_fit_executor
from megamorph.storage.model_file import check_model_destination
from megamorph.storage.records import hash_values
from megamorph.storage.results import read_results
from megamorph.storage.snapshot import Snapshot
from megamorph.workflows.cohort.naming import list_qualifiers
from megamorph.workflows.cohort.persistence import retry_on_study_conflict, store_result
from megamorph.workflows.cohort.record import Cohort
from megamorph.workflows.cohort.rules import PREDICTION_RULES
from megamorph.workflows.cohort.selection import select_cohort
from megamorph.workflows.context import StudyContext
from megamorph.workflows.prediction.experiment import build_experiment
from megamorph.workflows.prediction.features import choose_features, format_raw_scan_advice
from megamorph.workflows.prediction.options import DEFAULT_MODEL, CompareOptions, FitOptions, ValidationOptions
from megamorph.workflows.prediction.results import Comparison, Fit, build_comparison, tabulate_predictions
from megamorph.workflows.prediction.summary import Diagnostics, FitSummary, summarize_fit
from megamorph.workflows.prediction.task import TaskSetup, build_task, read_labels

logger = logging.getLogger("megamorph")

# Up to this many participants, leave-one-out refits the model for each.
_MAX_PARTICIPANTS_FOR_REFITTED_LOO = 200
_CLOSED_FORM_WARNING = "Leave-one-out used the closed form: the kernels' weights and scaling were shared by all folds."
_SCHEME_QUALIFIERS = {"kfold": None, "site": "leaving sites out"}


@retry_on_study_conflict
def fit_model(context: StudyContext, options: FitOptions) -> Fit:
    """Validate a model, refit it on all rows outside any test set, and store the result for the report."""
    get_model_spec(options.model)  # Raises for an unknown model.
    if options.save is not None:
        check_model_can_be_saved(options.model, keep_rows=options.keep_rows)
        check_model_destination(options.save, {"model": options.model}, overwrite=options.overwrite)
    fit = validate_model(context, options)
    if options.save is not None:  # The model is saved first, so that a refusal leaves the study unchanged.
        fit.save(options.save, keep_rows=options.keep_rows, overwrite=options.overwrite)
        if advice := format_raw_scan_advice(fit.cohort.snapshot, fit.summary["features"]):
            logger.warning(advice)
    snapshot = fit.cohort.snapshot
    content = {
        **fit.summary,
        "predictions": fit.predictions,
        "details": fit.evaluation.details,
        "request": _hash_request(snapshot, options),
    }
    name = _format_result_name(fit.summary["target"], options)
    store_result(fit.cohort, "model", name, content)
    return fit


def validate_model(context: StudyContext, options: FitOptions) -> Fit:
    """Validate and refit a model as `fit_model` does, but store nothing."""
    with context.open_executor():
        cohort, setup = _prepare_task(context, options.target, [options.model], options)
        if options.save is not None:
            check_model_destination(options.save, {"target": setup.task.target.name}, overwrite=options.overwrite)
        experiment = build_experiment(context, cohort, setup.task, options.model, options)
        return _run_experiment(
            context,
            experiment,
            cohort,
            setup,
            options.model,
            options,
            permutation_count=options.permutations,
            with_learning_curve=options.learning_curve,
        )


@retry_on_study_conflict
def compare_models(context: StudyContext, options: CompareOptions) -> Comparison:
    """Validate several models on the same scans and folds, and store the comparison for the report."""
    models = list(dict.fromkeys(options.models))
    with context.open_executor():
        cohort, setup = _prepare_task(context, options.target, models, options)
        # All experiments are built first, so that an unsuitable model is refused before any is validated.
        experiments = {model: build_experiment(context, cohort, setup.task, model, options) for model in models}
        fits = {
            model: _run_experiment(context, experiment, cohort, setup, model, options)
            for model, experiment in experiments.items()
        }
    comparison, cohort = build_comparison(fits), fits[models[0]].cohort
    content = {**comparison.summary, "table": comparison.table}
    store_result(cohort, "comparison", comparison.summary["target"], content)
    return comparison


def get_or_fit_summary(
    context: StudyContext, target: str, site: str | None = None, confounds: Sequence[str] = ()
) -> FitSummary:
    """Return the default model's summary, from a current stored result of the same request if there is one."""
    snapshot, options = context.read_snapshot(), FitOptions(target, site=site, confounds=confounds)
    request_hash = _hash_request(snapshot, options)
    for result in read_results(snapshot):
        if result.kind == "model" and result.is_current and result.content["request"] == request_hash:
            for key in ("predictions", "details", "request"):
                del result.content[key]
            summary: FitSummary = result.content
            return summary
    return fit_model(context, options).summary


def _prepare_task(
    context: StudyContext, target: str, models: Sequence[str], options: ValidationOptions
) -> tuple[Cohort, TaskSetup]:
    """Return the cohort that all `models` can use, and its task. Unlabeled scans are reported as excluded."""
    snapshot = context.read_snapshot()
    cohort = select_cohort(
        context,
        options,
        features=[name for model in models for name in choose_features(snapshot, model, options)],
        rules=PREDICTION_RULES,
        targets=[] if options.outcome else [target],
        protect=options.protect,
    )
    labels = read_labels(cohort.candidates, cohort.snapshot.phenotypes, target, options)
    setup = build_task(cohort.table, cohort.covariates, labels, options, family_ids=cohort.group_indices)
    setup = replace(setup, warnings=[*cohort.messages, *setup.warnings])
    cohort = replace(cohort, excluded=dict(sorted((cohort.excluded | labels.excluded).items())))
    for message in [*_format_exclusions(cohort.excluded), *setup.warnings]:
        logger.warning(message)
    return cohort, setup


def _format_exclusions(excluded: Mapping[str, str]) -> list[str]:
    scans_by_reason = defaultdict(list)
    for scan_id, reason in excluded.items():
        scans_by_reason[reason].append(scan_id)
    return [
        f"{len(scan_ids)} excluded ({reason}): {format_list(scan_ids)}" for reason, scan_ids in scans_by_reason.items()
    ]


def _run_experiment(
    context: StudyContext,
    experiment: Experiment,
    cohort: Cohort,
    setup: TaskSetup,
    model: str,
    options: ValidationOptions,
    *,
    permutation_count: int = 0,
    with_learning_curve: bool = False,
) -> Fit:
    scheme = CrossValidationScheme(options.cv, options.folds, options.repeats, options.seed)
    if closed_form := _uses_closed_form_loo(setup.task, model, options):
        logger.warning(_CLOSED_FORM_WARNING)
        setup = replace(setup, warnings=[*setup.warnings, _CLOSED_FORM_WARNING])
    diagnostics: Diagnostics = {}
    with context.open_executor() as study_executor:
        executor = make_fit_executor(study_executor, experiment.source)
        evaluation = evaluate_model(
            experiment, scheme, executor=executor, prevalence=options.prevalence, closed_form=closed_form
        )
        if permutation_count:
            diagnostics["permutation"] = run_permutation_test(experiment, scheme, permutation_count, executor=executor)
        if with_learning_curve:
            curve = compute_learning_curve(experiment, evaluation, executor=executor)
            diagnostics["learning_curve"] = [
                {str(name): value for name, value in point.items()} for point in curve.to_dict("records")
            ]
    summary = summarize_fit(evaluation, cohort, setup, model, options, diagnostics)
    predictions = tabulate_predictions(evaluation, cohort, setup.sex_column)
    return Fit(summary, predictions, cohort, experiment, evaluation)


def _uses_closed_form_loo(task: PredictionTask, model: str, options: ValidationOptions) -> bool:
    return (
        options.cv == "loo"
        and task.test_mask is None
        and get_model_spec(model).has_closed_form_loo
        and not (options.harmonise or options.select or options.reduce)
        and task.count_participants(task.labeled_indices) > _MAX_PARTICIPANTS_FOR_REFITTED_LOO
    )


def _format_result_name(target_name: str, options: FitOptions) -> str:
    """Return the target's name, followed by the options in which the fit differs from the default."""
    qualifiers = [options.model] if options.model != DEFAULT_MODEL else []
    if options.features:
        qualifiers.append(f"from {join_with_and(options.features)}")
    qualifiers += list_qualifiers(
        options,
        has_mask=options.mask is not None,
        ignores_site=options.ignores_site,
        is_by_region=options.atlas is not None,
        methods=[
            "harmonised" if options.harmonise else None,
            options.select or options.reduce,
            _SCHEME_QUALIFIERS.get(options.cv, options.cv),
            f"tested on {options.test}" if options.test else None,
        ],
    )
    return f"{target_name} ({', '.join(qualifiers)})" if qualifiers else target_name


def _hash_request(snapshot: Snapshot, options: FitOptions) -> str:
    """Hash the options and the study's scans, columns, default features and site column."""
    arguments = ", ".join(f"{field.name}={getattr(options, field.name)!r}" for field in fields(ValidationOptions))
    return hash_values(
        options.target,
        options.model,
        f"FitOptions({arguments})",
        [*snapshot.phenotypes.index],
        [*snapshot.phenotypes],
        get_default_feature_names(snapshot),
        snapshot.settings.site_column,
    )
