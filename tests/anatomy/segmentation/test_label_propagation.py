import numpy as np

from megamorph.anatomy.segmentation.label_propagation import propagate_labels
from megamorph.geometry import Grid, Volume


def propagate_along_line(conductances, intensities):
    """Return the probability of label 0 on a line of nine voxels that has label 0 at one end and 1 at the other."""
    image = Volume(np.zeros((3, 3, 11), np.float32), Grid.from_center((3, 3, 11), 1))
    image.values[1, 1, 1:-1] = intensities
    evidence = np.zeros((9, 4), np.float32)
    evidence[0, 0] = evidence[-1, 1] = 100
    flat_indices = np.ravel_multi_index((1, 1, np.arange(1, 10)), image.grid.shape)
    return propagate_labels(evidence, np.float32(conductances), flat_indices, image, 0.1)[:, 0]


def test_uniform_line_gives_linear_probabilities():
    np.testing.assert_allclose(propagate_along_line(np.ones(9), 1), np.linspace(1, 0, 9), atol=0.05)


def test_labels_stop_at_voxel_without_conductance():
    probabilities = propagate_along_line(np.arange(9) != 2, 1)
    np.testing.assert_allclose(np.delete(probabilities, 2), [1, 1, 0, 0, 0, 0, 0, 0], atol=0.01)


def test_labels_stop_at_intensity_edge():
    probabilities = propagate_along_line(np.ones(9), np.arange(9) < 4)
    np.testing.assert_allclose(probabilities, np.arange(9) < 4, atol=0.1)
