"""The RBF terms of the default model on tables."""

import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from megamorph.learn.data.sources import ArraySource
from megamorph.learn.inference.training import fit_predictor
from megamorph.learn.models.nystroem import RbfBasis
from megamorph.workflows.analyses.activation_patterns import compute_patterns


def simulate_table(row_count, curvature):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 4))
    return x, x[:, 0] + curvature * x[:, 1] * x[:, 2] + 0.3 * rng.normal(size=row_count)


def test_whitened_basis_approximates_rbf_kernel():
    x, _ = simulate_table(100, 0)
    basis = RbfBasis.fit(x, point_count=300, participant_count=100)
    features = basis.transform(x) @ basis.compute_whitening_matrix()
    clipped = (x - basis.mean).clip(-basis.limits, basis.limits)
    expected = rbf_kernel(clipped, gamma=0.5 / (1.5**2 * clipped.var(axis=0).sum()))
    np.testing.assert_allclose(features @ features.T, expected, atol=5e-3)


def test_default_model_stays_linear_for_linear_target(make_experiment):
    x, y = simulate_table(150, 0)
    assert not fit_predictor(make_experiment(x, y=y), np.arange(150)).predictor.scorer.rbf_terms


@pytest.mark.parametrize("training_count", [100, 500])  # the dual and the primal solver
def test_default_model_fits_interaction_and_weights_are_mean_gradient(make_experiment, training_count):
    x, y = simulate_table(training_count + 200, 1)
    noise = np.random.default_rng(1).normal(size=(len(x), 2))
    experiment, train_indices = make_experiment({"x": x, "noise": noise}, y=y), np.arange(training_count)
    fitted = fit_predictor(experiment, train_indices)
    assert fitted.details["relevance"]["x"] > 0.9
    predictor = fitted.predictor.to_serializable(experiment, train_indices)

    def compute_scores(values):
        source = ArraySource({"x": values, "noise": noise})
        scores = predictor.scorer.compute_scores(source, np.arange(len(x)), np.ones((len(x), 1)))
        return predictor.calibrator.slope * scores.values[:, 0]

    assert (compute_scores(x) - y)[training_count:].std() < 0.45  # A linear model leaves 1.04.
    gradients = [(compute_scores(x + step) - compute_scores(x - step)) / 2e-3 for step in 1e-3 * np.eye(4)]
    patterns = compute_patterns(experiment, predictor, train_indices)
    np.testing.assert_allclose(
        patterns.weights["x"][:, 0], np.array(gradients)[:, train_indices].mean(axis=1), atol=1e-4
    )
    assert patterns.unexplained_fraction == pytest.approx(0.5, abs=0.15)
