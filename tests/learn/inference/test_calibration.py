"""Calibrated probabilities, decision thresholds, intervals and weights, against planted truth."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from megamorph.learn.inference.calibration import DecisionOptions
from megamorph.learn.inference.training import fit_predictor
from megamorph.learn.model_selection.evaluation import evaluate_model
from megamorph.learn.model_selection.schemes import CrossValidationScheme
from megamorph.learn.models.registry import load_learner


@pytest.mark.parametrize("model", ["gp", "svm", "lda", "naive-bayes", "knn", "rvm"])
def test_rare_class_is_calibrated_and_detected(make_experiment, model):
    rng = np.random.default_rng(0)
    is_patient = rng.random(3300) < 0.15
    x = rng.normal(size=(3300, 4)) + 0.8 * is_patient[:, None]
    experiment = make_experiment(x, load_learner(model), test_mask=np.arange(3300) >= 300, is_patient=is_patient)
    evaluation = evaluate_model(experiment, CrossValidationScheme())
    expected = expit(0.8 * x[300:].sum(axis=1) - 2 * 0.8**2 + np.log(0.15 / 0.85))
    assert np.abs(evaluation.predictions["probabilities"][:, 1] - expected).mean() < 0.07
    assert evaluation.metric_samples["calibration_error"][0] < 0.055
    assert evaluation.metric_samples["balanced_accuracy"][0] > 0.73
    assert evaluation.metric_samples["coverage"][0] == pytest.approx(0.95, abs=0.04)


@pytest.mark.parametrize("metric", ["sensitivity", "specificity"])
def test_threshold_reaches_requested_metric_on_test_set(make_experiment, metric):
    rng = np.random.default_rng(0)
    is_patient = np.arange(3000) % 2 == 0
    x = rng.normal(size=(3000, 4)) + 0.5 * is_patient[:, None]
    experiment = make_experiment(x, test_mask=np.arange(3000) >= 1000, is_patient=is_patient)
    experiment = replace(experiment, decision_options=DecisionOptions(**{metric: 0.9}))
    samples = evaluate_model(experiment, CrossValidationScheme(), prevalence=0.02).metric_samples
    sensitivity, specificity = samples["sensitivity"][0], samples["specificity"][0]
    assert samples[metric][0] == pytest.approx(0.9, abs=0.03)
    assert samples["ppv"][0] == pytest.approx(sensitivity / (sensitivity + 49 * (1 - specificity)))


def test_intervals_cover_heavy_tails_and_gap_is_independent_of_age(make_experiment):
    rng = np.random.default_rng(0)
    age = rng.normal(50, 10, 3000)
    x = age[:, None] + 10 * rng.standard_t(3, (3000, 3))
    experiment = make_experiment(x, test_mask=np.arange(3000) >= 1000, age=age)
    evaluation, test_age = evaluate_model(experiment, CrossValidationScheme()), age[1000:]
    assert evaluation.metric_samples["coverage"][0] == pytest.approx(0.95, abs=0.02)
    assert np.corrcoef(evaluation.predictions["prediction"] - test_age, test_age)[0, 1] < -0.5
    assert abs(np.corrcoef(evaluation.predictions["gap"], test_age)[0, 1]) < 0.1


def test_feature_weights_are_in_target_units(make_experiment):
    rng = np.random.default_rng(0)
    x, true_weights = rng.normal(size=(200, 3)), [2, -1, 0]
    for model in ("gp", "ridge", "pls"):
        y = x @ true_weights + 0.1 * rng.normal(size=200)
        fitted = fit_predictor(make_experiment(x, load_learner(model), y=y), np.arange(200))
        weights = fitted.predictor.compute_feature_weights(fitted.training_set.source)
        np.testing.assert_allclose(weights["x"][:, 0], true_weights, atol=0.05)
