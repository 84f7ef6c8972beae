from dataclasses import replace

import numpy as np
import pytest
from nilearn.mass_univariate import permuted_ols
from scipy import stats

from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.glm.inference import run_permutation_test
from megamorph.stats.glm.linear_test import ContrastTest, NullModel
from megamorph.stats.glm.variance import ModeratedVariance
from tests.stats.synthetic_maps import SyntheticCohort, compute_dice

CORRECTIONS = ("voxel", "cluster", "tfce", "fdr")


def build_contrast_test(cohort, regressors, vector_size=1):
    """Return the test of `regressors`, with the cohort's covariates as nuisance terms."""
    design_matrix = np.c_[cohort.covariates, regressors]
    return ContrastTest.from_design(design_matrix, np.eye(design_matrix.shape[1])[4:], None, vector_size)


def compute_rss(design_matrix, values):
    return np.square(values - design_matrix @ np.linalg.lstsq(design_matrix, values.astype(float))[0]).sum(axis=0)


def compute_f_statistic(nuisance, regressors, values):
    design_matrix = np.c_[nuisance, regressors]
    n_rows, n_coefficients = design_matrix.shape
    full_rss, reduced_rss = compute_rss(design_matrix, values), compute_rss(nuisance, values)
    return (reduced_rss - full_rss) / (n_coefficients - nuisance.shape[1]) / (full_rss / (n_rows - n_coefficients))


@pytest.mark.usefixtures("small_chunks")
def test_statistics_and_p_values_match_nilearn():
    cohort = SyntheticCohort(60, grid_size=8)
    cohort.values = cohort.draw_noise(60) + 5 + cohort.age[:, None].astype(np.float32)
    score = cohort.rng.standard_normal(60) + cohort.age
    cohort.plant_atrophy((0, 0, 0), 0.5 * score)
    actual = run_permutation_test(cohort.matrix, build_contrast_test(cohort, score), None, permutations=1500)
    expected = permuted_ols(
        score[:, None], cohort.values.astype(float), cohort.covariates[:, 1:], n_perm=1500, random_state=0, verbose=0
    )
    # With equal variances, the robust statistic is Student's t but for the error of the variance ratio.
    np.testing.assert_allclose(actual.statistic, expected["t"][0], rtol=0.03, atol=1e-3)
    np.testing.assert_allclose(actual.p_values["voxel"], 10 ** -expected["logp_max_t"][0], atol=0.06)
    np.testing.assert_allclose(actual.p_values["uncorrected"], 2 * stats.t.sf(np.abs(actual.statistic), 55), atol=0.01)


def test_effect_sizes_match_least_squares():
    cohort = SyntheticCohort(40, grid_size=5)
    labels = cohort.draw_labels()
    result = run_permutation_test(cohort.matrix, build_contrast_test(cohort, labels), None, permutations=19)
    design_matrix = np.c_[cohort.covariates, labels]
    rss = compute_rss(design_matrix, cohort.values)
    np.testing.assert_allclose(result.effect, np.linalg.lstsq(design_matrix, cohort.values)[0][-1], atol=1e-4)
    np.testing.assert_allclose(result.residual_std**2, rss / 35, rtol=1e-4)
    expected_eta_squared = 1 - rss / compute_rss(cohort.covariates, cohort.values)
    np.testing.assert_allclose(result.partial_eta_squared, expected_eta_squared, atol=1e-5)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("n_regressors", [1, 2])
def test_null_statistics_are_f_tests_of_the_flipped_regressors(n_regressors):
    cohort = SyntheticCohort(45, grid_size=8)
    test = build_contrast_test(cohort, cohort.rng.standard_normal((45, n_regressors)) + cohort.age[:, None])
    equal_variances = NullModel(ModeratedVariance(np.ones(8**3), 1, 1), np.zeros(8**3, bool))
    statistics = test.compute_null_statistics(cohort.matrix, equal_variances, range(3))
    for basis, statistic in zip(test.draw_null_bases(range(3)), statistics, strict=True):
        expected = compute_f_statistic(cohort.covariates, basis.T, cohort.values)
        np.testing.assert_allclose(statistic**2, expected, atol=2e-3)


@pytest.mark.parametrize("patient_stds", [[3], [0.2, 1, 10, 0.3, 5, 1]], ids=["one measure", "unlike measures"])
def test_statistic_is_welchs_t_if_the_variance_ratio_cannot_be_pooled(patient_stds):
    rng, is_patient = np.random.default_rng(0), np.arange(1200) < 300
    values = rng.normal(size=(1200, len(patient_stds))) * np.where(is_patient[:, None], patient_stds, 1)
    values[is_patient] += 0.3
    test = ContrastTest.from_design(np.c_[is_patient, np.ones(1200)], np.eye(2)[:1])
    expected = stats.ttest_ind(values[is_patient], values[~is_patient], equal_var=False).statistic
    np.testing.assert_allclose(test.fit(ChunkedMatrix.from_array(values)).statistic, expected, rtol=0.05)


@pytest.mark.parametrize("design", ["unequal variances", "twins"])
def test_family_wise_error_rate_is_robust(design):
    rng, groups = np.random.default_rng(0), np.arange(120) // (2 if design == "twins" else 1)
    is_patient, false_positive_count = np.arange(120) < 20, 0
    test = ContrastTest.from_design(np.c_[is_patient, np.ones(120)], np.eye(2)[:1], groups)
    for _ in range(100):
        values = rng.normal(size=(120, 50))[groups] * (1 + 0.5 * is_patient[:, None] * (design != "twins"))
        result = run_permutation_test(ChunkedMatrix.from_array(values), test, None, permutations=39)
        false_positive_count += result.p_values["voxel"].min() <= 0.05
    assert false_positive_count <= stats.binom.isf(0.01, 100, 0.05)


def test_family_wise_error_rate_holds_for_skewed_values_in_unequal_groups():
    rng, false_positive_count = np.random.default_rng(0), 0
    test = ContrastTest.from_design(np.c_[np.arange(120) < 20, np.ones(120)], np.eye(2)[:1])
    for _ in range(300):
        values = rng.beta(0.2, 2, size=(120, 300))  # As the tissue fractions at the edge of unsmoothed cortex
        result = run_permutation_test(ChunkedMatrix.from_array(values), test, None, permutations=39)
        false_positive_count += result.p_values["voxel"].min() <= 0.05
    assert false_positive_count <= stats.binom.isf(0.01, 300, 0.05)


@pytest.mark.usefixtures("small_chunks")
def test_vector_statistic_matches_hotelling():
    cohort = SyntheticCohort(40, grid_size=9)
    labels = cohort.draw_labels()
    test = build_contrast_test(cohort, labels, vector_size=3)
    result = run_permutation_test(replace(cohort.matrix, vector_size=3), test, None, permutations=200)
    # Hotelling's test of a group difference is the F test of the vector as a predictor of the group.
    vectors = np.split(cohort.values, 243, axis=1)
    expected = [compute_f_statistic(cohort.covariates, vector, labels) for vector in vectors]
    np.testing.assert_allclose(result.statistic / expected, np.median(result.statistic / expected), rtol=1e-3)
    assert np.median(result.statistic / expected) == pytest.approx(1, abs=0.15)
    np.testing.assert_allclose(result.p_values["uncorrected"], stats.f.sf(result.statistic, 3, 33), atol=0.03)


def test_sign_flipping_detects_nonzero_mean():
    cohort = SyntheticCohort(30)
    true_mask = cohort.make_sphere_mask((0, 0, 0))
    values = cohort.draw_noise(30) + 2 * true_mask
    test = ContrastTest.from_design(np.ones((30, 1)), np.ones((1, 1)))
    result = run_permutation_test(
        ChunkedMatrix.from_array(values), test, cohort.masker.neighbor_indices, permutations=99
    )
    np.testing.assert_allclose(result.statistic, stats.ttest_1samp(values, 0).statistic, atol=1e-3)
    assert np.array_equal(result.p_values["voxel"] <= 0.05, true_mask)


def test_planted_region_is_detected_despite_constant_voxels():
    cohort = SyntheticCohort(80)
    labels = cohort.draw_labels((0.3, 0.5, 0.7))
    true_mask = cohort.plant_atrophy((6, -6, 0), 1.8 * labels)
    cohort.values[:, 0] = 7.1
    cohort.values[:, 1] = cohort.sites * 0.3
    cohort.values[cohort.sites == 0, 2] = 1
    test = build_contrast_test(cohort, labels)
    result = run_permutation_test(cohort.matrix, test, cohort.masker.neighbor_indices, permutations=199)
    assert result.statistic[:2].tolist() == [0, 0]
    assert (result.statistic[true_mask] < 0).all()
    for correction in CORRECTIONS:
        assert np.isfinite(result.p_values[correction]).all()
        assert compute_dice(result.p_values[correction] <= 0.05, true_mask) > 0.8


def test_false_positive_rate_with_confounded_labels():
    false_positive_counts = dict.fromkeys(CORRECTIONS, 0)
    for seed in range(200):
        cohort = SyntheticCohort(48, grid_size=7, seed=seed)
        labels = cohort.rng.random(48) < np.array([0.1, 0.9, 0.5])[cohort.sites] + 0.2 * cohort.age
        test = build_contrast_test(cohort, labels)
        result = run_permutation_test(
            cohort.matrix, test, cohort.masker.neighbor_indices, permutations=99, cluster_p=0.01
        )
        for correction in CORRECTIONS:
            false_positive_counts[correction] += result.p_values[correction].min() <= 0.05
    assert max(false_positive_counts.values()) <= stats.binom.isf(0.01, 200, 0.05)
    assert false_positive_counts["voxel"] >= 3
