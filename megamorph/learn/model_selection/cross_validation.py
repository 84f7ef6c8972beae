"""Out-of-sample predictions for the splits of a cross-validation scheme.

Besides the keys of `Predictions`, the results have "row", each prediction's row index in the task, and for a
continuous target "baseline", the prediction from site and confounds alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from megamorph._utils.executor import Executor
from megamorph._utils.linalg import solve_least_squares
from megamorph.learn.data.training_set import TrainingSet
from megamorph.learn.experiment import Experiment
from megamorph.learn.inference.calibration import Predictions
from megamorph.learn.inference.predictor import Predictor
from megamorph.learn.inference.training import FittedPredictor, fit_calibrator, fit_predictor
from megamorph.learn.model_selection.splitters import Split
from megamorph.learn.models.base import FitDetails, Scores
from megamorph.learn.preprocessing.design_matrix import DesignEncoder

type Job[Result] = Callable[[Experiment], Result]


class FinalFit(NamedTuple):
    """The predictor that is kept, and its predictions for any test rows."""

    predictor: Predictor
    details: FitDetails
    predictions: Predictions


def run_jobs[Result](
    executor: Executor, experiment: Experiment, jobs: Sequence[Job[Result]], label: str
) -> list[Result]:
    """Call each job with the experiment.

    Every call maps the same function, so a worker unpickles the experiment once and keeps its cached kernels.
    """
    return executor.map(partial(_run_job, experiment), jobs, label)


def _run_job[Result](experiment: Experiment, job: Job[Result]) -> Result:
    return job(experiment)


def predict_split(experiment: Experiment, split: Split) -> Predictions:
    """Fit on the training rows of `split`, and predict its test rows."""
    (train_indices, test_indices), site_codes = split, experiment.task.site_codes
    has_unseen_site = not set(site_codes[test_indices]) <= set(
        site_codes[experiment.task.select_reference_rows(train_indices)]
    )
    fitted = fit_predictor(experiment, train_indices, test_indices, for_unseen_sites=has_unseen_site)
    return _predict_rows(experiment, fitted, test_indices)


def fit_final_predictor(experiment: Experiment, train_indices: np.ndarray, test_indices: np.ndarray | None) -> FinalFit:
    fitted = fit_predictor(experiment, train_indices, test_indices, for_unseen_sites=True)
    predictions = {} if test_indices is None else _predict_rows(experiment, fitted, test_indices)
    return FinalFit(fitted.predictor, fitted.details, predictions)


def predict_closed_form_loo(experiment: Experiment, splits: Sequence[Split]) -> Predictions:
    """Predict leave-one-out `splits` from the held-out scores of a single fit, refitting only the calibrator."""
    task = experiment.task
    fitted = fit_predictor(experiment, task.labeled_indices)
    design, source, fitted_indices = (
        fitted.predictor.design,
        fitted.training_set.source,
        fitted.training_set.row_indices,
    )
    values, relative_std = np.empty(task.targets.shape), np.empty(len(task.targets))
    values[fitted_indices] = fitted.held_out_scores.values
    relative_std[fitted_indices] = fitted.held_out_scores.relative_std
    if len(other_indices := np.setdiff1d(task.labeled_indices, fitted_indices)):  # Those outside the reference group
        covariates = design.transform(task.phenotypes.iloc[other_indices], strict=False)
        scores = fitted.predictor.scorer.compute_scores(source, other_indices, covariates)
        values[other_indices], relative_std[other_indices] = scores.values, scores.relative_std
    fold_predictions = []
    for train_indices, test_indices in splits:
        training_set = fitted.training_set.select_rows(np.flatnonzero(np.isin(fitted_indices, train_indices)))
        row_indices, phenotypes = training_set.row_indices, task.phenotypes.iloc[test_indices]
        calibrator = fit_calibrator(
            experiment, design, training_set, Scores(values[row_indices], relative_std[row_indices])
        )
        predictions = replace(fitted.predictor, calibrator=calibrator).predict_from_scores(
            Scores(values[test_indices], relative_std[test_indices]), phenotypes
        )
        fold_predictions.append(
            predictions | {"row": test_indices} | _predict_baseline(training_set, design, phenotypes)
        )
    return concatenate_folds(fold_predictions)


def concatenate_folds(fold_predictions: Sequence[Predictions]) -> Predictions:
    """Concatenate the predictions of the folds, and add "fold", which numbers the folds from 1."""
    numbered = [
        predictions | {"fold": np.full(len(predictions["row"]), fold_number)}
        for fold_number, predictions in enumerate(fold_predictions, 1)
    ]
    return {key: np.concatenate([predictions[key] for predictions in numbered]) for key in numbered[0]}


def _predict_rows(experiment: Experiment, fitted: FittedPredictor, row_indices: np.ndarray) -> Predictions:
    phenotypes, predictor = experiment.task.phenotypes.iloc[row_indices], fitted.predictor
    predictions = predictor.predict_preprocessed(fitted.training_set.source, row_indices, phenotypes)
    return predictions | {"row": row_indices} | _predict_baseline(fitted.training_set, predictor.design, phenotypes)


def _predict_baseline(training_set: TrainingSet, design: DesignEncoder, phenotypes: pd.DataFrame) -> Predictions:
    """Predict a continuous target from site and confounds alone. `ClassificationMetrics` fits its own baseline."""
    if training_set.is_classification:
        return {}
    coefficients = solve_least_squares(training_set.covariates, training_set.labels, training_set.sample_weights)
    return {"baseline": design.transform(phenotypes, strict=False) @ coefficients}
