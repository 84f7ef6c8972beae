import numpy as np
import pytest
from scipy import stats

from megamorph.stats.bayesian_network.search import NetworkSearch
from megamorph.stats.glm.inference import run_permutation_test
from megamorph.stats.glm.linear_test import ContrastTest
from tests.stats.synthetic_maps import SyntheticCohort, compute_dice

LEFT_CENTER, RIGHT_CENTER = (-12, -10, 0), (12, 10, 0)


def fit_network(cohort, *variables, **settings):
    """Run the search with the minimum number of permutations."""
    search = NetworkSearch(permutations=100 * len(variables) - 1, **settings)
    return search.fit(cohort.matrix, cohort.masker, variables, cohort.covariates, cohort.sites)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("grouping", ["clustering", "thresholding"])
@pytest.mark.parametrize("n_states", [2, 3])
def test_search_recovers_single_region(grouping, n_states):
    cohort = SyntheticCohort(120)
    atrophy = cohort.draw_labels()
    true_mask = cohort.plant_atrophy(LEFT_CENTER, 2.5 * atrophy)
    deficit = atrophy ^ (cohort.rng.random(120) < 0.05)
    network = fit_network(cohort, deficit, grouping=grouping, n_states=n_states)
    assert network.get_parents(0) == [0]
    assert compute_dice(network.get_column_labels(len(true_mask)) == 1, true_mask) > 0.8
    counts = network.build_contingency_table(0, deficit, 2)
    assert counts[0, 1] > 5 * counts[0, 0]


@pytest.mark.parametrize(
    "probabilities", [[[0.03, 0.97], [0.97, 0.03]], [[0.02, 0.45], [0.98, 0.55]]], ids=["xor", "masked"]
)
def test_search_recovers_interaction_missed_by_t_test(probabilities):
    cohort = SyntheticCohort(300)
    left_atrophy, right_atrophy = cohort.draw_labels(), cohort.draw_labels()
    left_mask = cohort.plant_atrophy(LEFT_CENTER, 3.5 * left_atrophy)
    right_mask = cohort.plant_atrophy(RIGHT_CENTER, 3.5 * right_atrophy)
    deficit = (cohort.rng.random(300) < np.array(probabilities)[left_atrophy, right_atrophy]).astype(int)
    t_test = ContrastTest.from_design(np.c_[cohort.covariates, deficit], np.eye(5)[4:])
    assert run_permutation_test(cohort.matrix, t_test, None, permutations=99).p_values["voxel"][right_mask].min() > 0.05
    labels = fit_network(cohort, deficit).get_column_labels(len(left_mask))
    assert labels.max() == 2
    for true_mask in (left_mask, right_mask):
        assert max(compute_dice(labels == label, true_mask) for label in (1, 2)) > 0.8


def test_voxel_pair_within_one_region_is_not_an_interaction():
    # With 12 participants no single voxel is significant, so only the search over pairs detects the region.
    cohort = SyntheticCohort(12, grid_size=20)
    labels = np.arange(12) // 3 % 2
    cohort.plant_atrophy(LEFT_CENTER, 40 * labels)
    intercept, single_site = cohort.covariates[:, :1], np.zeros_like(cohort.sites)
    (edge,) = NetworkSearch().fit(cohort.matrix, cohort.masker, [labels], intercept, single_site).edges
    assert not edge.is_paired


def test_variables_share_region():
    cohort = SyntheticCohort(200)
    left_atrophy, right_atrophy = cohort.draw_labels(), cohort.draw_labels()
    cohort.plant_atrophy(LEFT_CENTER, 3 * left_atrophy)
    cohort.plant_atrophy(RIGHT_CENTER, 3 * right_atrophy)
    network = fit_network(cohort, left_atrophy, left_atrophy + right_atrophy, cohort.draw_labels())
    assert [sorted(network.get_parents(index)) for index in range(3)] == [[0], [0, 1], []]


def test_false_positive_rate_with_site_confounded_labels():
    n_false_positives = 0
    for seed in range(200):
        cohort = SyntheticCohort(60, grid_size=6, seed=seed)
        network = fit_network(cohort, cohort.draw_labels((0.1, 0.5, 0.9)), n_states=2 + seed % 2)
        n_false_positives += bool(network.regions)
    assert n_false_positives <= stats.binom.isf(0.01, 200, 0.05)
