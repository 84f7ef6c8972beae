"""The Gaussian process estimators, against scikit-learn, refitting and Monte Carlo integration."""

import numpy as np
import pytest
from scipy.special import ndtr
from sklearn.gaussian_process import GaussianProcessRegressor as ReferenceRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct, WhiteKernel
from sklearn.utils.estimator_checks import parametrize_with_checks

from megamorph.learn.estimators.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from megamorph.learn.estimators.posterior import KernelStack


def simulate_linear_data(n_samples, n_features=30):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n_samples, n_features))
    return x, x @ rng.normal(size=n_features) / np.sqrt(n_features) + 0.5 * rng.normal(size=n_samples)


@parametrize_with_checks([GaussianProcessRegressor(), GaussianProcessClassifier()])
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_regressor_matches_sklearn():
    x, y = simulate_linear_data(90)
    x_test, x, y = x[70:], x[:70], y[:70] - y[:70].mean()
    regressor = GaussianProcessRegressor(tol=1e-8).fit(x @ x.T, y)
    scale, constant, noise = regressor.weights_
    prior = scale * DotProduct(0, "fixed") + ConstantKernel(constant, "fixed") + WhiteKernel(noise)
    reference = ReferenceRegressor(prior, alpha=0).fit(x, y)
    assert regressor.log_evidence_ == pytest.approx(reference.log_marginal_likelihood_value_, abs=1e-5)
    actual = regressor.predict(x_test @ x.T, return_std=True, diagonal=np.square(x_test).sum(axis=1))
    np.testing.assert_allclose(actual, reference.predict(x_test, return_std=True), atol=1e-3)


def test_evidence_downweights_irrelevant_kernel():
    x, y = simulate_linear_data(150)
    noise = np.random.default_rng(1).normal(size=x.shape)
    kernels = np.dstack([x @ x.T, noise @ noise.T])
    for estimator in (GaussianProcessRegressor().fit(kernels, y), GaussianProcessClassifier().fit(kernels, y > 0)):
        assert estimator.weights_[1] < 0.1 * estimator.weights_[0]


def test_held_out_scores_match_refit_without_participant():
    x, y = simulate_linear_data(40)
    kernel, participant_ids = x @ x.T, np.r_[0, 0, 0, np.arange(1, 38)]
    y -= y[3:].mean()
    y[:3] -= y[:3].mean()
    full_fit = GaussianProcessRegressor().fit(kernel, y, groups=participant_ids)
    refit = GaussianProcessRegressor(full_fit.weights_).fit(kernel[3:, 3:], y[3:])
    expected = refit.predict(kernel[:3, 3:]) - refit.intercept_
    np.testing.assert_allclose(full_fit.held_out_scores_[:3, 0], expected, atol=1e-8)


def test_expectation_propagation_matches_monte_carlo_posterior():
    x, y = simulate_linear_data(14, n_features=3)
    x_test, x, labels = x[10:], x[:10], y[:10] > 0
    classifier = GaussianProcessClassifier([1.0, 1.0], tol=1e-6).fit(x @ x.T, labels)
    draws = np.random.default_rng(0).normal(size=(400_000, 4))
    likelihood = ndtr((draws[:, :3] @ x.T + draws[:, 3:]) * (2 * labels - 1)).prod(axis=1)
    expected = likelihood @ ndtr(draws[:, :3] @ x_test.T + draws[:, 3:]) / likelihood.sum()
    assert classifier.log_evidence_ == pytest.approx(np.log(likelihood.mean()), abs=0.03)
    actual = classifier.predict_proba(x_test @ x.T, diagonal=np.square(x_test).sum(axis=1))[:, 1]
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_multiclass_expectation_propagation_matches_monte_carlo_posterior():
    x, _ = simulate_linear_data(11, n_features=2)
    x_test, x, labels = x[7:], x[:7], x[:7] @ [[1, 0, -1], [0, 1, -1]]
    labels, rng = labels.argmax(axis=1), np.random.default_rng(0)
    classifier = GaussianProcessClassifier([1.0, 1.0], tol=1e-6).fit(x @ x.T, labels)
    # Rejection sampling from the generative model: the class with the largest noisy latent value wins.
    design_matrix = np.c_[np.vstack([x, x_test]), np.ones(11)]
    latent = rng.standard_normal((900_000, 3), "f4") @ design_matrix.T.astype("f4")
    draws = (latent + rng.standard_normal(latent.shape, "f4")).reshape(-1, 3, 11).argmax(axis=1)
    accepted = draws[(draws[:, :7] == labels).all(axis=1), 7:]
    assert classifier.log_evidence_ == pytest.approx(np.log(len(accepted) / len(draws)), abs=0.5)
    actual = classifier.predict_proba(x_test @ x.T, diagonal=np.square(x_test).sum(axis=1))
    np.testing.assert_allclose(actual, np.eye(3)[accepted].mean(axis=0), atol=0.05)
    np.testing.assert_allclose(classifier.dual_coef_.sum(axis=1), 0, atol=1e-4)  # Only differences are observed.


def test_multiclass_fit_counts_a_participant_once():
    x, _ = simulate_linear_data(30, n_features=2)
    labels, repeated = (x @ [[1, 0, -1], [0, 1, -1]]).argmax(axis=1), np.repeat(np.arange(30), 3)
    single = GaussianProcessClassifier([0.3, 1.0]).fit(x @ x.T, labels)
    triple = GaussianProcessClassifier([0.3, 1.0]).fit(x[repeated] @ x[repeated].T, labels[repeated], groups=repeated)
    np.testing.assert_allclose(triple.predict_proba(x @ x[repeated].T), single.predict_proba(x @ x.T), atol=0.02)


def test_classifier_recovers_probability_labels():
    x, y = simulate_linear_data(80, n_features=3)
    kernel, probabilities = x @ x.T, ndtr(0.5 * x[:, 0])
    classifier = GaussianProcessClassifier().fit(kernel, y > 0, probabilities=probabilities)
    np.testing.assert_allclose(classifier.predict_proba(kernel)[:, 1], probabilities, atol=0.15)


@pytest.mark.parametrize("estimator_class", [GaussianProcessRegressor, GaussianProcessClassifier])
def test_low_rank_fit_matches_dense_fit(estimator_class):
    x, y = simulate_linear_data(120, n_features=12)
    y, factors = y if estimator_class is GaussianProcessRegressor else y > 0, [x[:, :4], x[:, 4:10]]
    fit_params = {"covariates": x[:, 10:], "groups": np.arange(120) // 2}
    dense = estimator_class().fit(np.dstack([factor @ factor.T for factor in factors]), y, **fit_params)
    low_rank = estimator_class().fit(KernelStack.from_factors(factors), y, **fit_params)
    for attribute in ("log_evidence_", "weights_", "dual_coef_", "held_out_scores_", "held_out_variance_"):
        np.testing.assert_allclose(getattr(low_rank, attribute), getattr(dense, attribute), atol=1e-5)


def test_weight_search_matches_grid_for_nearly_separable_classes():
    rng = np.random.default_rng(0)
    labels = np.arange(80) % 2
    feature_sets = [
        rng.normal(size=(80, n_features)) + shift * labels[:, None] for n_features, shift in ((4, 1.2), (60, 0.4))
    ]
    stack = KernelStack.from_factors([(x - x.mean(axis=0)) / x.shape[1] ** 0.5 for x in feature_sets])
    grid = np.logspace(-1, 3, 5)
    best_on_grid = max(
        GaussianProcessClassifier([first, second, 1]).fit(stack, labels).log_evidence_
        for first in grid
        for second in grid
    )
    assert GaussianProcessClassifier(tol=0.01).fit(stack, labels).log_evidence_ > best_on_grid - 0.2
