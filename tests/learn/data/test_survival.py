"""Conversion with drop-out and irregular visits, against planted times."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from megamorph.learn.data.survival import FollowUp
from megamorph.learn.model_selection.evaluation import evaluate_model
from megamorph.learn.model_selection.schemes import CrossValidationScheme
from megamorph.learn.model_selection.weighted_statistics import compute_concordance

HORIZON = 3.0


def simulate_follow_up(rng, risk_score, dropout_slope=0.0):
    """Return yearly visits that vary by a month, and whether each participant truly converts by the horizon."""
    count = len(risk_score)
    onset = rng.exponential(1 / (0.09 * np.exp(risk_score)))[:, None]
    dropout = 1.3 + rng.exponential(1 / (0.3 * np.exp(dropout_slope * risk_score)))[:, None]
    years = np.arange(1, 6) + rng.normal(0, 1 / 12, (count, 5))
    stable_until = np.where((years < dropout) & (years < onset), years, 0).max(axis=1)
    converted_by = np.where((years < dropout) & (years >= onset), years, np.inf).min(axis=1)
    return FollowUp(stable_until, converted_by, HORIZON), onset[:, 0] <= HORIZON


@pytest.mark.parametrize("dropout_slope", [0, 1])
def test_risk_allows_for_censoring(dropout_slope):
    rng = np.random.default_rng(0)
    risk_score = rng.normal(size=10_000)
    follow_up, has_converted = simulate_follow_up(rng, risk_score, dropout_slope)
    risk = follow_up.impute_labels(risk_score, np.zeros((10_000, 0))).mean()
    assert risk == pytest.approx(has_converted.mean(), abs=0.012)


def test_model_states_the_true_risk_and_ranks_the_censored(make_experiment):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1000, 4))
    follow_up, has_converted = simulate_follow_up(rng, features[:, 0])
    experiment = make_experiment(features, converted=follow_up.labels == 1)
    experiment = replace(experiment, task=replace(experiment.task, follow_up=follow_up))
    evaluation = evaluate_model(experiment, CrossValidationScheme(n_splits=3))
    risks = evaluation.predictions["probabilities"][np.argsort(evaluation.predictions["row"]), 1]
    assert follow_up.labels[follow_up.labels >= 0].mean() > has_converted.mean() + 0.05
    assert (risks.mean(), evaluation.metric_calculator.risk) == pytest.approx([has_converted.mean()] * 2, abs=0.02)
    assert np.abs(risks - (1 - np.exp(-0.09 * HORIZON * np.exp(features[:, 0])))).mean() < 0.04
    assert evaluation.metric_samples["auc"][0] == pytest.approx(roc_auc_score(has_converted, risks), abs=0.03)
    assert evaluation.metric_samples["calibration_error"][0] < 0.05


def test_concordance_counts_weighted_pairs_whose_order_is_known():
    rng = np.random.default_rng(0)
    scores, weights, strata = rng.integers(6, size=50), rng.random(50), rng.integers(2, size=50)
    follow_up, _ = simulate_follow_up(rng, scores / 3)
    pairs = [
        (np.sign(scores[first] - scores[second]) / 2 + 0.5, weights[first] * weights[second])
        for first, second in np.ndindex(50, 50)
        if strata[first] == strata[second] and follow_up.converted_by[first] <= follow_up.stable_until[second]
    ]
    concordances, pair_weights = np.transpose(pairs)
    actual = compute_concordance(scores, follow_up.stable_until, follow_up.converted_by, weights[None], strata)
    assert actual == pytest.approx([np.average(concordances, weights=pair_weights)])
