import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from megamorph.report.plotting.models import compute_stratified_roc_curve


def compute_area(curve):
    false_positive_rates, true_positive_rates = curve
    return np.trapezoid(true_positive_rates, false_positive_rates)


@pytest.mark.parametrize("decimals", [0, 3], ids=["many_ties", "few_ties"])
def test_single_stratum_roc_area_matches_sklearn(decimals):
    rng = np.random.default_rng(1)
    is_positive, weights = rng.random(200) < 0.3, rng.random(200)
    scores = (is_positive + rng.standard_normal(200)).round(decimals)
    curve = compute_stratified_roc_curve(scores, is_positive, weights, np.zeros(200))
    assert compute_area(curve) == pytest.approx(roc_auc_score(is_positive, scores, sample_weight=weights), abs=0.002)


def test_stratified_roc_area_matches_reported_auc(measures_fits):
    fit = measures_fits["diagnosis"]
    predictions = fit.predictions
    columns = (predictions.score, predictions.truth == "patient", predictions.weight, predictions.site.factorize()[0])
    curve = compute_stratified_roc_curve(*map(np.asarray, columns))
    assert compute_area(curve) == pytest.approx(fit.metrics["auc"], abs=0.002)
