"""The metrics, against their definitions and scikit-learn."""

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, roc_auc_score

from megamorph.learn.model_selection.evaluation import evaluate_model
from megamorph.learn.model_selection.schemes import CrossValidationScheme
from megamorph.learn.model_selection.weighted_statistics import compute_stratified_auc


@pytest.mark.parametrize("seed", range(5))
def test_auc_counts_weighted_pairs_within_strata(seed):
    rng = np.random.default_rng(seed)
    scores, is_positive = rng.integers(6, size=60), rng.random(60) < 0.4
    weights, strata = rng.random(60), rng.integers(4, size=60)
    pair_weights = np.outer(weights * is_positive, weights * ~is_positive) * (strata[:, None] == strata)
    expected = np.average((1 + np.sign(scores[:, None] - scores)) / 2, weights=pair_weights)
    assert compute_stratified_auc(scores, is_positive, weights[None], strata) == pytest.approx([expected])


@pytest.mark.parametrize("n_classes", [2, 3])
def test_metrics_match_sklearn_without_covariates(make_experiment, n_classes):
    rng = np.random.default_rng(0)
    labels = rng.choice(n_classes, 150, p=np.arange(1, n_classes + 1) / sum(range(n_classes + 1)))
    x = rng.normal(size=(150, 5)) + rng.normal(size=(n_classes, 5))[labels] / 2
    evaluation = evaluate_model(make_experiment(x, group=labels.astype(str)), CrossValidationScheme(n_splits=3))
    predictions, samples = evaluation.predictions, evaluation.metric_samples
    true_labels, predicted_labels = labels[predictions["row"]], predictions["prediction"]
    assert samples["balanced_accuracy"][0] == pytest.approx(balanced_accuracy_score(true_labels, predicted_labels))
    expected_confusion = confusion_matrix(true_labels, predicted_labels)
    np.testing.assert_array_equal(evaluation.compute_confusion_matrix(), expected_confusion)
    if n_classes == 2:
        assert samples["auc"][0] == pytest.approx(roc_auc_score(true_labels, predictions["log_ratios"][:, 1]))
