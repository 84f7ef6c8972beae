"""The array forms of nonlinear estimators, against the scikit-learn estimators that they replace."""

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.naive_bayes import GaussianNB

from megamorph.learn.models.nonlinear import NaiveBayes, TreeEnsemble


def simulate_classes():
    rng = np.random.default_rng(0)
    return rng.normal(size=(100, 4)), rng.integers(3, size=100), rng.normal(size=(50, 4))


def test_tree_ensemble_matches_random_forest():
    x, labels, x_test = simulate_classes()
    forest = RandomForestClassifier(5, random_state=0).fit(x, labels)
    node_values = [tree.tree_.value[:, 0] / 5 for tree in forest.estimators_]
    ensemble = TreeEnsemble.from_estimators(forest.estimators_, node_values)
    np.testing.assert_allclose(ensemble.predict(x_test), forest.predict_proba(x_test))


def test_naive_bayes_matches_sklearn():
    x, labels, x_test = simulate_classes()
    reference = GaussianNB(priors=[1 / 3] * 3).fit(x, labels)
    actual = NaiveBayes(reference.theta_, reference.var_).predict(x_test)
    np.testing.assert_allclose(actual, reference.predict_log_proba(x_test))
