"""Fitting of every step of a predictor on the training rows of one split."""

from dataclasses import dataclass, replace

import numpy as np

from megamorph.learn.data.sources import FeatureSource
from megamorph.learn.data.subsets import SubsetSource, select_all_columns
from megamorph.learn.data.task import PredictionTask
from megamorph.learn.data.training_set import TrainingSet, UnlabeledRows
from megamorph.learn.experiment import Experiment
from megamorph.learn.inference.calibration import ProbabilityCalibrator
from megamorph.learn.inference.intervals import TargetRange
from megamorph.learn.inference.predictor import Predictor
from megamorph.learn.inference.regression import RegressionCalibrator
from megamorph.learn.models.base import FitDetails, Scores, compute_held_out_scores
from megamorph.learn.preprocessing.design_matrix import DesignEncoder
from megamorph.learn.preprocessing.preprocessor import Preprocessor

# With this many sites, between-site differences in the target are informative, and no longer the effect of one scanner.
_MIN_SITES_TO_POOL = 5


@dataclass(frozen=True)
class FittedPredictor:
    """A predictor and the by-products of its fit. `training_set.source` is the preprocessed source, with all rows."""

    predictor: Predictor
    training_set: TrainingSet
    held_out_scores: Scores
    details: FitDetails


def fit_predictor(
    experiment: Experiment,
    train_indices: np.ndarray,
    test_indices: np.ndarray | None = None,
    *,
    for_unseen_sites: bool = False,
) -> FittedPredictor:
    """Fit on `train_indices`, and on the unlabeled rows that reveal nothing about `test_indices`.

    With `for_unseen_sites`, a regression on enough sites also gets a pooled predictor, which has no site terms, and
    missing measures can be imputed even if none is missing in the source.
    """
    task, source = experiment.task, experiment.source
    train_indices = task.select_reference_rows(train_indices)
    target_range = None
    if not task.is_classification:
        target_range = TargetRange.fit(task.targets[train_indices, 0], task.participant_ids[train_indices])
    design = task.fit_design(train_indices, pool_small_groups=experiment.pool_small_groups)
    preprocessor = _fit_preprocessor(experiment, train_indices, for_new_rows=for_unseen_sites)
    preprocessed = preprocessor.transform(source, task.phenotypes)
    subsets = source.subsets if isinstance(source, SubsetSource) else select_all_columns(source)
    unlabeled_indices = task.get_unlabeled_indices(
        train_indices, train_indices[:0] if test_indices is None else test_indices
    )

    def fit_with_design(
        design: DesignEncoder, preprocessor: Preprocessor, *, is_pooled: bool = False
    ) -> FittedPredictor:
        training_set = _make_training_set(task, preprocessed, design, train_indices, unlabeled_indices)
        training_set = replace(training_set, must_extrapolate=is_pooled or task.reference_mask is not None)
        result = experiment.learner(training_set)
        held_out_scores = compute_held_out_scores(experiment.learner, training_set, result)
        calibrator = fit_calibrator(experiment, design, training_set, held_out_scores)
        predictor = Predictor(
            task.target, subsets, preprocessor, design, result.scorer, calibrator, target_range=target_range
        )
        return FittedPredictor(predictor, training_set, held_out_scores, result.details)

    fitted = fit_with_design(design, preprocessor)
    if not for_unseen_sites or task.is_classification:
        return fitted
    # Small sites count even where they lose their terms, so that the saved model pools if the validated one did.
    if len(task.fit_design(train_indices).sites) < _MIN_SITES_TO_POOL:
        return fitted
    # The pooled predictor receives preprocessed features from the main one, so it stores no preprocessing.
    pooled = fit_with_design(replace(design, site_column=None, sites=[]), Preprocessor({}, None, {}), is_pooled=True)
    main_calibrator, calibrator = fitted.predictor.calibrator, pooled.predictor.calibrator
    assert isinstance(main_calibrator, RegressionCalibrator)
    assert isinstance(calibrator, RegressionCalibrator)
    # The pooled fit learns to cancel the training sites' scanner effects, which it cannot do for a new scanner.
    scanner_variance = main_calibrator.estimate_scanner_variance(design.site_slice)
    calibrator = calibrator.with_site_margin(pooled.held_out_scores, pooled.training_set, scanner_variance)
    pooled_predictor = replace(pooled.predictor, calibrator=calibrator)
    return replace(fitted, predictor=replace(fitted.predictor, pooled_predictor=pooled_predictor))


def pool_small_groups(experiment: Experiment, predictor: Predictor, train_indices: np.ndarray) -> Predictor:
    """Return `predictor`, refitted without any terms that are specific to a small site or level of a covariate."""
    pooled_experiment = replace(experiment, pool_small_groups=True)
    train_indices = experiment.task.select_reference_rows(train_indices)
    designs = [(predictor.design, experiment.task.fit_design(train_indices, pool_small_groups=True))]
    if predictor.preprocessor.design:
        pooled_design = _fit_preprocessor(pooled_experiment, train_indices).design
        assert pooled_design is not None
        designs.append((predictor.preprocessor.design, pooled_design))
    if all((actual.sites, actual.confounds) == (pooled.sites, pooled.confounds) for actual, pooled in designs):
        return predictor
    test_mask = experiment.task.test_mask
    test_indices = None if test_mask is None else np.flatnonzero(test_mask)
    return fit_predictor(pooled_experiment, train_indices, test_indices, for_unseen_sites=True).predictor


def fit_calibrator(
    experiment: Experiment, design: DesignEncoder, training_set: TrainingSet, held_out_scores: Scores
) -> RegressionCalibrator | ProbabilityCalibrator:
    """Fit the calibrator. Unless the task designates controls, they are the first class, or all rows in regression."""
    task, row_indices = experiment.task, training_set.row_indices
    labels = training_set.labels
    if task.follow_up is not None:
        follow_up = task.follow_up.select_rows(row_indices)
        scores = held_out_scores.values[:, 0] / held_out_scores.relative_std
        risks = follow_up.impute_labels(scores, training_set.covariates[:, 1:])
        training_set, labels = replace(training_set, targets=risks[:, None]), follow_up.labels
    if task.control_mask is not None and task.control_mask[row_indices].any():
        control_mask = task.control_mask[row_indices]
    else:
        control_mask = labels == 0 if task.is_classification else np.ones(len(row_indices), bool)
    site_slice, options = design.site_slice, experiment.decision_options
    if task.is_classification:
        return ProbabilityCalibrator.fit(
            held_out_scores, training_set, labels, site_slice=site_slice, options=options, control_mask=control_mask
        )
    calibrator = RegressionCalibrator.fit(
        held_out_scores, training_set, site_slice=site_slice, options=options, control_mask=control_mask
    )
    return calibrator.with_gap_in_target_units() if task.is_age else calibrator


def _fit_preprocessor(experiment: Experiment, train_indices: np.ndarray, *, for_new_rows: bool = False) -> Preprocessor:
    """Fit the scalers and imputers on all training rows, and any ComBat on the controls among them."""
    task, preprocessor = experiment.task, Preprocessor.fit(experiment.source, train_indices)
    preprocessor = preprocessor.fit_imputers(experiment.source, train_indices, for_new_rows=for_new_rows)
    if experiment.protected_columns is None:
        return preprocessor
    assert task.site_column is not None
    row_indices = train_indices if task.control_mask is None else train_indices[task.control_mask[train_indices]]
    protected_columns = [*task.confounds, *experiment.protected_columns]
    return preprocessor.fit_combat(
        experiment.source,
        row_indices,
        task.phenotypes,
        task.site_column,
        protected_columns,
        task.targets[row_indices],
        pool_small_groups=experiment.pool_small_groups,
    )


def _make_training_set(
    task: PredictionTask,
    source: FeatureSource,
    design: DesignEncoder,
    train_indices: np.ndarray,
    unlabeled_indices: np.ndarray,
) -> TrainingSet:
    unlabeled = None
    if len(unlabeled_indices):
        covariates = design.transform(task.phenotypes.iloc[unlabeled_indices], strict=False)
        unlabeled = UnlabeledRows(unlabeled_indices, covariates)
    return TrainingSet(
        source=source,
        row_indices=train_indices,
        targets=task.compute_training_targets(train_indices),
        is_classification=task.is_classification,
        covariates=design.transform(task.phenotypes.iloc[train_indices]),
        participant_ids=task.group_ids[train_indices],
        site_codes=task.site_codes[train_indices],
        unlabeled=unlabeled,
    )
