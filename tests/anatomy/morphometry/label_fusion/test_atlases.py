import numpy as np
import pytest
from scipy import ndimage

from megamorph.anatomy.morphometry.label_atlas import load_label_atlas
from megamorph.anatomy.morphometry.label_fusion.atlases import fuse_labels, make_registered_atlas, select_atlases
from megamorph.exceptions import ScanError
from megamorph.geometry import Volume
from megamorph.geometry.grid import transform_points


def make_true_labels(head, grid):
    """Return the built-in atlas in a simulated head, with numbers that need 32 bits."""
    atlas = load_label_atlas()
    voxels = transform_points(atlas.grid.inverse_affine, head.to_atlas(grid.compute_coordinates()))
    return Volume(100 * ndimage.map_coordinates(atlas.values, np.moveaxis(voxels, -1, 0), np.int32, order=0), grid)


@pytest.fixture(scope="module")
def atlases(heads, segmentations, registrations, template):
    return [
        make_registered_atlas(make_true_labels(head, head.scan.grid), segmentation, registration, template)
        for head, segmentation, registration in zip(heads, segmentations, registrations, strict=True)
    ]


def test_fusion_recovers_the_labels_of_another_head(atlases, heads, segmentations, registrations, template):
    label_values = np.union1d(atlases[1].summary.label_values, atlases[2].summary.label_values)
    actual = fuse_labels(atlases[1:], label_values, segmentations[0], registrations[0], template)
    expected = make_true_labels(heads[0], actual.grid).values
    assert actual.values.max() == 203_500
    assert (actual.values == expected)[expected > 0].mean() > 0.82


def test_most_similar_atlas_comes_first(atlases, registrations, template):
    assert select_atlases([atlas.summary for atlas in atlases], registrations[2], template)[0] == 2


def test_labels_in_another_space_are_refused(heads, segmentations, registrations, template):
    shift = np.eye(4) + 60 * np.eye(4, k=3)
    labels = make_true_labels(heads[0], heads[0].scan.grid).apply_affine(shift)
    with pytest.raises(ScanError, match="not in the scan's space"):
        make_registered_atlas(labels, segmentations[0], registrations[0], template)
