"""The relevance vector machines, against scikit-learn."""

import numpy as np
from sklearn.linear_model import ARDRegression
from sklearn.utils.estimator_checks import parametrize_with_checks

from megamorph.learn.estimators.rvm import RelevanceVectorClassifier, RelevanceVectorRegressor


@parametrize_with_checks([RelevanceVectorRegressor(), RelevanceVectorClassifier()])
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_regressor_is_sparse_and_matches_ard_regression():
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(-8, 8, 100))
    y, kernel = np.sinc(x / np.pi) + 0.05 * rng.normal(size=100), np.exp(-np.square(x[:, None] - x) / 8)
    regressor = RelevanceVectorRegressor().fit(kernel, y)
    assert np.count_nonzero(regressor.dual_coef_) < 15
    np.testing.assert_allclose(regressor.predict(kernel), ARDRegression().fit(kernel, y).predict(kernel), atol=0.04)
