"""The accuracy of the Gaussian process models on data whose best classifier is known."""

import numpy as np
from sklearn.metrics import roc_auc_score

from megamorph.learn.model_selection.evaluation import evaluate_model
from megamorph.learn.model_selection.schemes import CrossValidationScheme
from megamorph.learn.models.registry import load_learner


def compute_test_auc(experiment):
    return evaluate_model(experiment, CrossValidationScheme()).metric_samples["auc"][0]


def test_default_model_approaches_mean_difference_classifier(make_experiment):
    rng = np.random.default_rng(0)
    is_patient = np.arange(2200) % 2 == 0
    x = rng.normal(size=(2200, 500)) + 0.15 * is_patient[:, None]
    mean_difference = x[:200][is_patient[:200]].mean(axis=0) - x[:200][~is_patient[:200]].mean(axis=0)
    actual = compute_test_auc(make_experiment(x, test_mask=np.arange(2200) >= 200, is_patient=is_patient))
    assert actual > roc_auc_score(is_patient[200:], x[200:] @ mean_difference) - 0.015


def test_unlabeled_rows_improve_auc_for_clustered_classes(make_experiment):
    gains, test_mask = [], np.arange(400) >= 300
    for seed in range(4):
        is_patient = np.arange(400) % 2
        x = np.random.default_rng(seed).normal(size=(400, 100)) + 0.35 * is_patient[:, None]
        labels = np.where((np.arange(400) < 12) | test_mask, is_patient, np.nan)
        supervised, semi_supervised = (
            compute_test_auc(make_experiment(x, load_learner(model), test_mask=test_mask, is_patient=labels))
            for model in ("gp", "semi-supervised")
        )
        gains.append(semi_supervised - supervised)
    assert np.mean(gains) > 0.01
