import numpy as np
import pytest
from scipy import stats

from megamorph.exceptions import MegamorphError
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.covariates import TermExclusion
from megamorph.stats.normative.regression import NormativeRegression, convert_t_to_z
from tests.stats.synthetic_maps import SyntheticCohort, compute_dice


def fit_regression(cohort, rows):
    return NormativeRegression.fit(cohort.matrix.select_rows(rows), cohort.age[rows, None], cohort.sites[rows])


def score_rows(regression, cohort, rows, reference_rows=None):
    return regression.compute_z_scores(cohort.values[rows], cohort.age[rows, None], cohort.sites[rows], reference_rows)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("n_controls", [30, 150])
def test_control_z_scores_are_standard_normal_at_each_site(n_controls):
    cohort = SyntheticCohort(n_controls + 90)
    fitted_rows, new_rows = np.arange(n_controls), np.arange(n_controls, n_controls + 90)
    regression = fit_regression(cohort, fitted_rows)
    for rows, reference_rows in ((fitted_rows, fitted_rows), (new_rows, None)):
        z_scores = score_rows(regression, cohort, rows, reference_rows)
        for site in range(3):
            assert z_scores[cohort.sites[rows] == site].mean() == pytest.approx(0, abs=0.08)
            assert z_scores[cohort.sites[rows] == site].std() == pytest.approx(1, abs=0.07)


def test_closed_form_leave_one_out_matches_refit():
    cohort = SyntheticCohort(41, grid_size=5)
    cohort.sites[:] = 0
    cohort.values -= cohort.values.mean(axis=0)  # A power transform would be shared by all controls.
    visits = np.array([0, 40])  # a fitted control, and a later visit of the same participant
    actual = score_rows(fit_regression(cohort, np.arange(40)), cohort, visits, np.array([0, 0]))
    expected = score_rows(fit_regression(cohort, np.arange(1, 40)), cohort, visits)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_lesion_is_extreme_and_constant_voxel_is_zero():
    cohort = SyntheticCohort(61)
    lesion_mask = cohort.plant_atrophy((6, 6, 0), 6 * (np.arange(61) == 60))
    cohort.values[:, 0] = 0.3
    z_scores = score_rows(fit_regression(cohort, np.arange(60)), cohort, np.array([60]))[0]
    assert compute_dice(z_scores < -3.5, lesion_mask) > 0.9
    assert z_scores[0] == 0


def test_add_site_calibrates_z_scores():
    cohort = SyntheticCohort(240)
    calibration_rows, test_rows = np.split(np.flatnonzero(cohort.sites == 2), [12])
    regression = fit_regression(cohort, np.flatnonzero(cohort.sites < 2))
    calibrated = regression.add_site(cohort.matrix.select_rows(calibration_rows), cohort.age[calibration_rows, None])
    z_scores = score_rows(calibrated, cohort, test_rows)
    assert (z_scores.mean(), z_scores.std()) == pytest.approx((0, 1), abs=0.1)


def test_convert_t_to_z_preserves_tail_areas():
    t = np.linspace(-7, 7, 50)
    np.testing.assert_allclose(convert_t_to_z(t, 10), stats.norm.ppf(stats.t.cdf(t, 10)), atol=0.03)


def test_fit_rejects_covariate_collinear_with_site():
    sites = np.arange(30) % 2
    with pytest.raises(MegamorphError, match="rank-deficient"):
        NormativeRegression.fit(ChunkedMatrix.from_array(np.ones((30, 2))), sites[:, None] * 1.0, sites)


def test_tails_are_calibrated_for_skewed_measures_whose_variance_grows_with_age():
    rng = np.random.default_rng(0)
    age, sites = rng.uniform(-1.7, 1.7, (1200, 1)), np.arange(1200) % 3
    noise = np.hstack([rng.normal(size=(1200, 15)), 1 - rng.gamma(6, 1 / 6, (1200, 15))]) * np.exp(0.3 * age)
    values = np.exp(0.4 * noise + 0.3 * age + 0.2 * sites[:, None]).astype(np.float32)
    controls = ChunkedMatrix.from_array(values[:600])
    regression = NormativeRegression.fit(controls, age[:600], sites[:600]).fit_tails(controls, age[:600], sites[:600])
    z_scores = regression.compute_z_scores(values[600:], age[600:], sites[600:])
    for columns in (slice(15), slice(15, 30)):  # right-skewed and left-skewed
        for age_mask in (age[600:, 0] < 0, age[600:, 0] > 0):
            z = z_scores[age_mask, columns]
            assert ((z < -1.96).mean(), (z > 1.96).mean()) == pytest.approx((0.025, 0.025), abs=0.01)
    assert np.isfinite(regression.compute_z_scores(-values[:2], age[:2], sites[:2])).all()


@pytest.mark.parametrize("site_size", [0, 1, 3])
def test_small_site_borrows_from_other_sites(site_size):
    rng = np.random.default_rng(0)
    sites = np.append(np.arange(120) % 10, np.full(site_size + 20, 10))
    age, site_effects = rng.normal(size=(len(sites), 1)), 1.5 * rng.normal(size=(11, 500))
    values, control_count = (
        (rng.normal(size=(len(sites), 500)) + age + site_effects[sites]).astype("f4"),
        120 + site_size,
    )
    controls = ChunkedMatrix.from_array(values[:control_count])
    regression = NormativeRegression.fit(controls, age[:control_count], sites[:control_count], n_sites=11)
    reference_rows = np.append(np.arange(site_size), np.full(20, -1))
    z_scores = regression.compute_z_scores(values[120:], age[120:], sites[120:], reference_rows)
    assert z_scores[site_size:].std() == pytest.approx(1, abs=0.1)
    assert not site_size or z_scores[:site_size].std() == pytest.approx(1, abs=0.1)
    saved = regression.drop_small_site_statistics()
    assert not saved.site_means[10].any()
    assert saved.compute_z_scores(values[120:], age[120:], sites[120:]).std() == pytest.approx(1, abs=0.1)


def test_excluded_terms_give_the_slopes_of_the_smaller_design():
    rng = np.random.default_rng(0)
    covariates, sites = rng.normal(size=(40, 2)) @ [[1, 1], [0, 1]], np.zeros(40, int)
    controls = ChunkedMatrix.from_array(rng.normal(size=(40, 2)))
    exclusion = TermExclusion(np.array([False, True]), np.array([True, False]))
    actual = NormativeRegression.fit(controls, covariates, sites, exclusion=exclusion).slopes
    smaller, full = (NormativeRegression.fit(controls, covariates[:, :count], sites).slopes for count in (1, 2))
    np.testing.assert_allclose(actual, [[smaller[0, 0], full[0, 1]], [0, full[1, 1]]], atol=1e-6)
