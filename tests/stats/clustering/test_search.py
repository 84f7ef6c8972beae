import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import adjusted_rand_score

from megamorph.exceptions import MegamorphError
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.clustering.methods import CLUSTERING_METHODS
from megamorph.stats.clustering.model import build_assignment_table
from megamorph.stats.clustering.search import ClusterSearch
from tests.stats.synthetic_maps import SyntheticCohort, compute_dice

CENTERS_MM = [(-12, -10, 0), (12, 10, 0), (-10, 12, 10)]


def fit_clusters(cohort, is_control=None, *, method="kmeans", max_clusters=3, n_resamples=3):
    is_control = np.zeros(cohort.n_participants, bool) if is_control is None else is_control
    search = ClusterSearch(method, max_clusters, n_resamples=n_resamples)
    return search.fit(cohort.matrix, cohort.covariates, is_control, {"site": cohort.sites})


def make_subtype_cohort(n_subtypes):
    """Return a cohort of 50 controls and 100 patients, the subtypes (-1 for controls), and each subtype's mask."""
    cohort = SyntheticCohort(150)
    subtypes = np.where(np.arange(150) < 50, -1, cohort.rng.integers(n_subtypes, size=150))
    true_masks = [
        cohort.plant_atrophy(CENTERS_MM[subtype], 2.5 * (subtypes == subtype) * cohort.rng.uniform(0.7, 1.3, 150))
        for subtype in range(n_subtypes)
    ]
    return cohort, subtypes, true_masks


@pytest.mark.parametrize("method", CLUSTERING_METHODS)
def test_method_recovers_subtypes_and_profiles(method):
    cohort, subtypes, true_masks = make_subtype_cohort(2)
    result = fit_clusters(cohort, subtypes < 0, method=method, max_clusters=2)
    assert result.n_clusters == 2
    assert adjusted_rand_score(subtypes[50:], build_assignment_table(result.scores, method)["cluster"][50:]) > 0.9
    for true_mask in true_masks:
        assert max(compute_dice(profile < -1.2, true_mask) for profile in result.profiles) > 0.9


@pytest.mark.usefixtures("small_chunks")
def test_raw_weights_reproduce_scores_of_three_subtypes():
    cohort, subtypes, _ = make_subtype_cohort(3)
    result = fit_clusters(cohort, subtypes < 0, method="mixture", max_clusters=4)
    assert result.n_clusters == 3
    scores = cohort.values @ result.voxel_weights + cohort.covariates @ result.covariate_weights
    np.testing.assert_allclose(scores, result.scores, atol=0.01)
    memberships = build_assignment_table(result.scores, "mixture").filter(like="membership")
    np.testing.assert_allclose(memberships.sum(axis=1), 1)


def test_search_is_robust_to_lesions():
    cohort, subtypes, _ = make_subtype_cohort(2)
    cohort.plant_atrophy(CENTERS_MM[2], 40 * (np.arange(150) == 60))
    cohort.plant_atrophy((10, -12, 10), 40 * (np.arange(150) == 70))
    assert adjusted_rand_score(subtypes[50:], fit_clusters(cohort, subtypes < 0).scores[50:].argmax(axis=1)) > 0.9


def test_continuum_gives_pathology_level_without_clusters():
    cohort = SyntheticCohort(240)
    severity = cohort.rng.uniform(0, 1, 240) * (np.arange(240) >= 60)
    cohort.plant_atrophy(CENTERS_MM[0], 6 * severity)
    result = fit_clusters(cohort, severity == 0, method="hierarchical")
    assert result.n_clusters == 1
    assert np.corrcoef(result.pathology_level, severity)[0, 1] > 0.85


def test_search_rejects_clusters_explained_by_site():
    cohort = SyntheticCohort(180)
    is_patient = np.arange(180) >= 90
    cohort.plant_atrophy(CENTERS_MM[0], 6 * (is_patient & (cohort.sites == 0)))
    result = fit_clusters(cohort, ~is_patient)
    assert result.n_clusters == 1
    assert result.validation_table["objection"][0] == "follows site"


@pytest.mark.slow
def test_false_positive_rate_in_elongated_null_cohorts():
    n_false_positives = 0
    for seed in range(200):
        cohort = SyntheticCohort(60, grid_size=5, seed=seed)
        # With one dominant direction, any method finds the same split in every resample.
        cohort.values += np.outer(cohort.rng.standard_normal(60), cohort.draw_noise(1))
        n_false_positives += fit_clusters(cohort, max_clusters=2, n_resamples=1).n_clusters > 1
    assert n_false_positives <= stats.binom.isf(0.01, 200, 0.05)


def make_table_with_global_component(rng, loss):
    values = rng.normal(size=loss.shape) + rng.normal(size=(len(loss), 1)) * rng.uniform(0.8, 1.6, loss.shape[1])
    return ChunkedMatrix.from_array(values - loss * values.std(axis=0))


@pytest.mark.parametrize("n_controls", [0, 60])
def test_subtypes_are_found_despite_a_larger_global_component(n_controls):
    subtypes = np.append(np.arange(80) % 2, np.full(n_controls, -1))
    matrix = make_table_with_global_component(
        np.random.default_rng(0), 1.5 * (np.arange(150) // 15 == subtypes[:, None])
    )
    result = ClusterSearch(max_clusters=2, n_resamples=3).fit(matrix, np.ones((len(matrix), 1)), subtypes < 0, {})
    assert adjusted_rand_score(subtypes[:80], result.scores[:80].argmax(axis=1)) > 0.9
    np.testing.assert_allclose(
        matrix.read_columns() @ result.voxel_weights + result.covariate_weights, result.scores, atol=0.05
    )


def test_subgroup_that_differs_only_globally_is_found():
    subtypes = np.arange(80) % 2
    matrix = make_table_with_global_component(np.random.default_rng(0), np.outer(5 * subtypes, np.ones(50)))
    result = ClusterSearch(max_clusters=2, n_resamples=3).fit(matrix, np.ones((80, 1)), subtypes < 0, {})
    assert adjusted_rand_score(subtypes, result.scores.argmax(axis=1)) > 0.9


def test_false_positive_rate_in_skewed_null_cohorts():
    n_false_positives, is_control = 0, np.arange(90) >= 60
    for seed in range(30):
        rng = np.random.default_rng(seed)
        loss = np.outer(rng.exponential(2, 90) * ~is_control, np.arange(40) < 15)
        matrix = make_table_with_global_component(rng, loss)
        result = ClusterSearch(max_clusters=2, n_resamples=1).fit(matrix, np.ones((90, 1)), is_control, {})
        n_false_positives += result.n_clusters > 1
    assert n_false_positives <= 2


def test_hydra_requires_controls():
    with pytest.raises(MegamorphError, match="too few controls: `method='hydra'` needs 10, not 0"):
        fit_clusters(SyntheticCohort(40, grid_size=4), method="hydra")
