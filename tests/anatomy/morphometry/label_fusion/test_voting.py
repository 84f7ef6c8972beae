import numpy as np
import pytest
from scipy import ndimage

from megamorph.anatomy.morphometry.label_fusion.voting import vote_on_labels
from megamorph.geometry import Grid, Volume

GRID = Grid.from_center((32, 34, 36), 1)
INTERIOR = (slice(10, -10),) * 3


def make_labelled_image(seed):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=GRID.shape), 2, mode="wrap")
    image = (128 + 35 * field / field.std()).clip(0, 255).astype(np.uint8)
    return image, np.digitize(image, [110, 146]).astype(np.uint16)


def fuse_pairs(image, pairs):
    images, labels = map(np.stack, zip(*pairs, strict=True))
    return vote_on_labels(Volume(image, GRID), images, labels, 3)


def test_vote_corrects_shifts_of_the_atlases():
    image, expected = make_labelled_image(0)
    shifts = [(2, 0, 0), (1, -1, 0), (1, 1, -2)]
    pairs = [[np.roll(values, shift, (0, 1, 2)) for values in (image, expected)] for shift in shifts]
    assert (pairs[0][1] == expected).mean() < 0.7
    assert (fuse_pairs(image, pairs) == expected)[INTERIOR].mean() > 0.98


def test_matching_atlas_outvotes_a_majority_of_dissimilar_ones():
    image, expected = make_labelled_image(0)
    actual = fuse_pairs(image, [*[make_labelled_image(1)] * 3, (image, expected)])
    assert (actual == expected)[INTERIOR].mean() > 0.98


@pytest.mark.parametrize("atlas_count", [1, 2])
def test_unanimous_labels_are_kept(atlas_count):
    pair = make_labelled_image(1)
    np.testing.assert_array_equal(fuse_pairs(make_labelled_image(0)[0], [pair] * atlas_count), pair[1])
