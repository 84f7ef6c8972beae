"""A permutation test of a model's primary metric that preserves the target's association with site and confounds."""

from dataclasses import replace
from functools import partial
from typing import TypedDict

import numpy as np
import pandas as pd

from megamorph._utils.executor import SERIAL_EXECUTOR, Executor
from megamorph.learn.data.task import PredictionTask
from megamorph.learn.experiment import Experiment
from megamorph.learn.model_selection.cross_validation import concatenate_folds, predict_split, run_jobs
from megamorph.learn.model_selection.metrics import bootstrap_metrics, get_primary_metric, make_metric_calculator
from megamorph.learn.model_selection.schemes import CrossValidationScheme
from megamorph.learn.model_selection.splitters import bin_by_quantiles, permute_participants

_MAX_BIN_COUNT = 5
_MIN_BLOCK_SIZE = 5


class PermutationResult(TypedDict):
    """The name of the tested metric, its observed value, its null distribution, and the one-sided p-value."""

    metric: str
    observed: float
    null: list[float]
    p: float


def run_permutation_test(
    experiment: Experiment, scheme: CrossValidationScheme, n_permutations: int, *, executor: Executor = SERIAL_EXECUTOR
) -> PermutationResult:
    """Repeat the whole validation, including the assignment of folds, for each permutation of the labels."""
    seeds = [None, *np.random.default_rng(scheme.seed).integers(2**31, size=n_permutations).tolist()]
    jobs = [partial(_compute_permuted_metric, scheme=scheme, seed=seed) for seed in seeds]
    observed, *null = run_jobs(executor, experiment, jobs, "permute")
    exceedance_count = np.sum(~(np.array(null) < observed - 1e-12))  # NaN counts, which is conservative.
    p_value = float((1 + exceedance_count) / (1 + n_permutations))
    return PermutationResult(metric=get_primary_metric(experiment.task), observed=observed, null=null, p=p_value)


def _compute_permuted_metric(experiment: Experiment, scheme: CrossValidationScheme, seed: int | None) -> float:
    """Return the primary metric after the permutation with this `seed`, or for the true labels if it is None."""
    task = experiment.task if seed is None else _permute_labels(experiment.task, seed)
    experiment = replace(experiment, task=task)
    predictions = concatenate_folds([predict_split(experiment, split) for split in scheme.make_splits(task)])
    samples = bootstrap_metrics(task, make_metric_calculator(task, predictions), n_resamples=0)
    return float(samples[get_primary_metric(task)][0])


def _permute_labels(task: PredictionTask, seed: int) -> PredictionTask:
    """Exchange labels between families with the same site, similar confounds and the same test-set membership."""
    row_indices = task.labeled_indices
    block_keys = [task.site_codes[row_indices]]
    block_keys += [mask[row_indices] for mask in (task.test_mask, task.reference_mask) if mask is not None]
    continuous_values = []
    for column in task.confounds:
        values = task.phenotypes[column].iloc[row_indices]
        if pd.api.types.is_numeric_dtype(values) and values.nunique() > _MAX_BIN_COUNT:
            continuous_values.append(values.to_numpy())
        else:
            block_keys.append(pd.factorize(values)[0])
    if continuous_values:
        # With smaller blocks, few labels would move, and no effect could be significant.
        block_size = len(set(task.group_ids[row_indices])) / len(np.unique(np.column_stack(block_keys), axis=0))
        bin_count = np.clip((block_size / _MIN_BLOCK_SIZE) ** (1 / len(continuous_values)), 2, _MAX_BIN_COUNT)
        block_keys += [bin_by_quantiles(values, int(bin_count)) for values in continuous_values]
    blocks = np.unique(np.column_stack(block_keys), axis=0, return_inverse=True)[1]
    permutation = np.arange(len(task.participant_ids))
    permutation[row_indices] = row_indices[permute_participants(task.group_ids[row_indices], blocks, seed)]
    return task.permute_labels(permutation)
