import numpy as np
from scipy import ndimage

from megamorph.stats.glm.tfce import compute_cluster_statistics
from tests.stats.synthetic_maps import SyntheticCohort


def test_tfce_and_mass_match_connected_component_labeling():
    cohort = SyntheticCohort(3, grid_size=9)
    statistic = 2 * cohort.draw_noise(1)[0]
    clusters = compute_cluster_statistics(statistic, cohort.masker.neighbor_indices, 2.5)
    expected_tfce, step = np.zeros(len(statistic)), 0.01
    for sign in (-1, 1):
        for threshold in np.arange(step / 2, np.abs(statistic).max(), step):
            labels = ndimage.label((sign * statistic > threshold).reshape(9, 9, 9))[0].ravel()
            expected_tfce += sign * (labels > 0) * np.sqrt(np.bincount(labels)[labels]) * threshold**2 * step
        labels = ndimage.label((sign * statistic > 2.5).reshape(9, 9, 9))[0].ravel()
        expected_mass = np.bincount(labels, sign * statistic - 2.5)[labels]
        np.testing.assert_allclose(clusters.mass[labels > 0], expected_mass[labels > 0], rtol=1e-4)
    np.testing.assert_allclose(clusters.tfce, expected_tfce, rtol=0.02, atol=0.1)
    assert clusters.mass[clusters.labels == 1][0] == clusters.mass.max()
