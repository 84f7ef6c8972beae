"""Assembly of an experiment from a task, the study's stored features and a model."""

from collections.abc import Sequence
from functools import partial

from megamorph._utils.resources import get_memory_limit
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import normalize_column_name
from megamorph.learn.data.sources import FeatureSource, has_few_features
from megamorph.learn.data.subsets import SubsetSource
from megamorph.learn.data.task import PredictionTask
from megamorph.learn.experiment import Experiment
from megamorph.learn.inference.calibration import DecisionOptions
from megamorph.learn.models.base import Learner
from megamorph.learn.models.registry import MODELS, check_model_capabilities, get_model_spec, load_learner
from megamorph.learn.preprocessing.decomposition import Reduction
from megamorph.learn.preprocessing.feature_selection import fit_with_feature_selection
from megamorph.pipeline.feature_sets import get_external_feature_sets
from megamorph.pipeline.feature_source import StudyFeatureSource
from megamorph.pipeline.stages.kernel import KernelPlan
from megamorph.stats.learners import REGIONAL_LEARNERS
from megamorph.storage.scratch import is_read_only
from megamorph.workflows.cohort.record import Cohort
from megamorph.workflows.context import StudyContext
from megamorph.workflows.prediction.features import build_column_subsets, choose_features
from megamorph.workflows.prediction.options import DEFAULT_COMPONENTS, DEFAULT_KEEP, ValidationOptions
from megamorph.workflows.preprocess import resolve_feature_names, update_kernels

# Below this many multiplications, computing a kernel in memory is quicker than starting workers to store it.
_MIN_PRODUCTS_TO_STORE_KERNEL = 2e10
_KERNEL_BYTES_PER_PAIR = 24


def build_experiment(
    context: StudyContext, cohort: Cohort, task: PredictionTask, model: str, options: ValidationOptions
) -> Experiment:
    """Return the experiment that applies `model` to `task`. This stores any large kernels that are out of date."""
    learner = _build_learner(model, task, options)
    if len(task.target.classes) != 2 and (options.sensitivity or options.specificity or options.prevalence):
        raise MegamorphError("`sensitivity`, `specificity` and `prevalence` require a target with two classes.")
    feature_names = resolve_feature_names(cohort.snapshot, choose_features(cohort.snapshot, model, options))
    study_source = StudyFeatureSource(cohort.snapshot, feature_names, cohort.scan_ids)
    if get_model_spec(model).needs_kernel:
        if not has_few_features(study_source, len(task.labeled_indices)):
            _check_kernel_fits_in_memory(context, len(task.labeled_indices))
        # Harmonization changes the features in each fold, so it cannot use stored kernels.
        if not options.harmonise:
            study_source = _prepare_kernels(context, cohort, study_source)
    _check_target_is_not_a_measure(study_source, task.target.name)

    source: FeatureSource = study_source
    if options.mask is not None or options.atlas is not None:
        source = SubsetSource(study_source, build_column_subsets(context, study_source, options))
    protected_columns: Sequence[str] | None = cohort.covariates.protected if options.harmonise else None
    decisions = DecisionOptions(options.coverage, options.sensitivity, options.specificity)
    return Experiment(task, source, learner, protected_columns, decisions)


def _build_learner(model: str, task: PredictionTask, options: ValidationOptions) -> Learner:
    """Return the model's learner, wrapped in any dimensionality reduction and feature selection."""
    check_model_capabilities(
        model,
        target_name=task.target.name,
        is_classification=task.is_classification,
        probability_labels=options.task == "probability",
        reduce=bool(options.reduce),
    )
    reduction = Reduction(options.reduce, options.components or DEFAULT_COMPONENTS) if options.reduce else None
    learner = load_learner(model, REGIONAL_LEARNERS, reduction=reduction)
    if options.select:
        learner = partial(
            fit_with_feature_selection,
            learner=learner,
            method=options.select,
            keep=options.keep or DEFAULT_KEEP,
        )
    return learner


def _check_kernel_fits_in_memory(context: StudyContext, row_count: int) -> None:
    required_bytes, available_bytes = _KERNEL_BYTES_PER_PAIR * row_count**2, get_memory_limit()
    with context.open_executor() as executor:
        if required_bytes > available_bytes and not executor.has_cluster:
            alternatives = " or ".join(f"`model={name!r}`" for name, spec in MODELS.items() if not spec.needs_kernel)
            raise MegamorphError(
                f"A kernel model of {row_count:,} scans needs {required_bytes / 2**30:.0f} GB of memory, and "
                f"{available_bytes / 2**30:.0f} GB is available. Use {alternatives}, or a `scheduler` with larger "
                "workers."
            )


def _prepare_kernels(context: StudyContext, cohort: Cohort, source: StudyFeatureSource) -> StudyFeatureSource:
    """Return a source that reads no stale kernel. Large ones are stored if possible, and others computed in memory."""
    if not KernelPlan(cohort.snapshot, source.stored_kernel_names).has_work:
        return source
    product_count = len(cohort) ** 2 * sum(map(source.count_features, source.stored_kernel_names))
    if product_count < _MIN_PRODUCTS_TO_STORE_KERNEL or is_read_only(context.store):
        source.stored_kernel_names = []
        return source
    return StudyFeatureSource(update_kernels(context, source.names), source.names, cohort.scan_ids)


def _check_target_is_not_a_measure(source: StudyFeatureSource, target_name: str) -> None:
    for feature_set in get_external_feature_sets(source.descriptions):
        if normalize_column_name(target_name) in map(normalize_column_name, feature_set.measure_columns):
            raise MegamorphError(
                f"The `target` {target_name!r} is one of the measures in the feature set {feature_set.name!r}. "
                "Add the set without it, or choose other `features`."
            )
