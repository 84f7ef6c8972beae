"""The false positive rate of each method, in cohorts that have only effects of site and age.

The sites differ in their mean, their noise and their fraction of patients, and patients are older than controls.
"""

import argparse
from collections import Counter

import numpy as np
from measurement import print_table
from scipy import ndimage, stats

from megamorph.geometry import Grid
from megamorph.stats.bayesian_network.search import NetworkSearch
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.clustering.search import ClusterSearch
from megamorph.stats.glm.inference import run_permutation_test
from megamorph.stats.glm.linear_test import ContrastTest
from megamorph.stats.masker import Masker

GRID_SIZE = 10
MASKER = Masker(Grid.from_center(GRID_SIZE, 4), np.arange(GRID_SIZE**3), np.zeros(GRID_SIZE**3, int), ["gm"])


def detect_false_positives(participant_count: int, seed: int) -> dict[str, bool]:
    """Simulate one null cohort, and return whether each method reports an effect."""
    rng = np.random.default_rng(seed)

    def draw_smooth_maps(count: int) -> np.ndarray:
        white_noise = rng.standard_normal((count, GRID_SIZE, GRID_SIZE, GRID_SIZE), np.float32)
        return 5 * ndimage.gaussian_filter(white_noise, 0.8, axes=(1, 2, 3)).reshape(count, -1)

    sites, age = np.arange(participant_count) % 3, rng.uniform(-1, 1, participant_count)
    is_patient = rng.random(participant_count) < np.array([0.15, 0.85, 0.5])[sites] + 0.15 * age
    values = draw_smooth_maps(participant_count) * np.array([0.8, 1, 1.4])[sites, None] + 2 * draw_smooth_maps(3)[sites]
    factors = np.c_[age, rng.standard_normal(participant_count) / 2]
    maps = ChunkedMatrix.from_array(values + factors @ draw_smooth_maps(2))
    covariates = np.c_[np.ones(participant_count), age, sites[:, None] == [1, 2]]

    test = ContrastTest.from_design(np.c_[is_patient, covariates], np.eye(5)[:1])
    p_values = run_permutation_test(maps, test, MASKER.neighbor_indices, permutations=99, cluster_p=0.01).p_values
    network = NetworkSearch(permutations=99).fit(maps, MASKER, [is_patient.astype(int)], covariates, sites)
    clusters = ClusterSearch(max_clusters=3, n_resamples=2).fit(maps, covariates, ~is_patient, {"site": sites})
    return {
        **{f"vbm, {level}": p_values[level].min() <= 0.05 for level in ("voxel", "cluster", "tfce", "fdr")},
        "network": bool(network.regions),
        "cluster": clusters.n_clusters > 1,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=1000)
    parser.add_argument("--people", type=int, default=90)
    options = parser.parse_args()
    positive_counts: Counter[str] = Counter()
    for seed in range(options.cohorts):
        for method, is_positive in detect_false_positives(options.people, seed).items():
            positive_counts[method] += int(is_positive)
    rows = []
    for method, count in positive_counts.items():
        low, high = stats.binomtest(count, options.cohorts).proportion_ci()
        rate = count / options.cohorts
        rows.append({"method": method, "false positives": f"{rate:.1%}", "95% interval": f"{low:.1%} to {high:.1%}"})
    print_table(f"{options.cohorts} null cohorts of {options.people} participants", rows)


if __name__ == "__main__":
    main()
