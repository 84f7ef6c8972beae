import numpy as np
from scipy.special import gammaln

from megamorph.stats.bayesian_network.k2_score import compute_k2_gains


def compute_log_k2_score(labels, parent_states):
    """Return the score of a variable with three classes, from its definition."""
    tables = [np.bincount(labels[parent_states == state], minlength=3) for state in np.unique(parent_states)]
    return sum(gammaln(3) - gammaln(counts.sum() + 3) + gammaln(counts + 1).sum() for counts in tables)


def test_gains_match_k2_score_differences():
    rng = np.random.default_rng(0)
    states = rng.integers(3, size=(50, 6), dtype=np.uint8)
    labels = rng.integers(3, size=50)
    parent_states = rng.integers(2, size=50)
    old_score = compute_log_k2_score(labels, parent_states)
    expected = [compute_log_k2_score(labels, parent_states * 3 + column) - old_score for column in states.T]
    np.testing.assert_allclose(compute_k2_gains(states, 3, labels[None], parent_states)[0], expected)
