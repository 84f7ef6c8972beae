import numpy as np

from megamorph.stats.regional.regions import _correlate_chunk


def test_robust_correlation_matches_weakest_leave_one_out_correlation():
    values = np.random.default_rng(0).standard_normal((30, 4), np.float32)
    target = np.linspace(-1, 1, 30, dtype=np.float32)
    values[-1, 0] = 40  # a correlation that comes from one outlier
    values[:, 1] -= 2 * target
    intercept_basis = np.full((30, 1), 30**-0.5)
    actual = _correlate_chunk([(np.arange(30), intercept_basis, target / np.linalg.norm(target))], values, None)[0]
    correlations = np.array([np.corrcoef(np.delete(np.c_[target, values], row, 0).T)[0, 1:] for row in range(30)])
    has_constant_sign = correlations.min(0) * correlations.max(0) > 0
    expected = np.where(has_constant_sign, correlations[np.abs(correlations).argmin(0), range(4)], 0)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
