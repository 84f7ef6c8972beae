from typing import NamedTuple

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from megamorph.learn.data.training_set import TrainingSet
from megamorph.stats.learners import REGIONAL_LEARNERS
from tests.stats.synthetic_maps import SyntheticCohort, compute_dice


class SplitHalfResult(NamedTuple):
    selected_mask: np.ndarray
    held_out_scores: np.ndarray | None  # of the training rows
    test_scores: np.ndarray
    test_indices: np.ndarray


def fit_first_half(model, cohort, targets):
    """Fit `model` to the first half of the cohort, and score the second half."""
    train_indices, test_indices = np.split(np.arange(cohort.n_participants), 2)
    training_set = TrainingSet(
        source=cohort.source,
        row_indices=train_indices,
        targets=targets.reshape(cohort.n_participants, -1).astype(float)[train_indices],
        is_classification=model != "pattern",
        covariates=cohort.covariates[train_indices],
        participant_ids=train_indices,
        site_codes=cohort.sites[train_indices],
    )
    fit = REGIONAL_LEARNERS[model](training_set)
    return SplitHalfResult(
        selected_mask=np.isin(np.arange(cohort.values.shape[1]), fit.scorer.column_indices),
        held_out_scores=fit.held_out_scores and fit.held_out_scores.values,
        test_scores=fit.scorer.compute_scores(cohort.source, test_indices, cohort.covariates[test_indices]).values,
        test_indices=test_indices,
    )


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("model", ["compare", "network"])
def test_classifier_selects_planted_region_and_predicts(model):
    cohort = SyntheticCohort(200)
    labels = cohort.draw_labels((0.3, 0.5, 0.7))
    severity = labels * cohort.rng.uniform(0.5, 1.5, 200)
    true_mask = cohort.plant_atrophy((6, -6, 0), 2.5 * severity)
    result = fit_first_half(model, cohort, labels)
    assert compute_dice(result.selected_mask, true_mask) > 0.75
    assert roc_auc_score(labels[result.test_indices], result.test_scores) > 0.9
    assert np.corrcoef(result.test_scores[:, 0], severity[result.test_indices])[0, 1] > 0.75


def test_pattern_regression_recovers_severity():
    cohort = SyntheticCohort(160)
    severity = cohort.rng.random(160)
    true_mask = cohort.plant_atrophy((-12, -10, 0), 4 * severity) | cohort.plant_atrophy((12, 10, 0), -4 * severity)
    result = fit_first_half("pattern", cohort, severity)
    assert compute_dice(result.selected_mask, true_mask) > 0.75
    assert np.corrcoef(result.test_scores[:, 0], severity[result.test_indices])[0, 1] > 0.9
    assert np.corrcoef(result.held_out_scores[:, 0], severity[:80])[0, 1] > 0.9


@pytest.mark.parametrize("model", ["compare", "network"])
def test_classifier_separates_three_classes(model):
    cohort = SyntheticCohort(240)
    labels = cohort.rng.integers(3, size=240)
    cohort.plant_atrophy((-12, -10, 0), 3 * (labels == 1))
    cohort.plant_atrophy((12, 10, 0), 3 * (labels == 2))
    result = fit_first_half(model, cohort, np.eye(3)[labels])
    assert (result.test_scores.argmax(axis=1) == labels[result.test_indices]).mean() > 0.9


def test_held_out_scores_of_noise_are_at_chance():
    aucs = []
    for seed in range(6):
        cohort = SyntheticCohort(120, grid_size=8, seed=seed)
        labels = cohort.draw_labels()
        aucs.append(roc_auc_score(labels[:60], fit_first_half("compare", cohort, labels).held_out_scores))
    assert np.mean(aucs) < 0.6
