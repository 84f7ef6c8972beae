import numpy as np
import pytest

from megamorph.anatomy.atlas import load_atlas_map
from megamorph.anatomy.morphometry.label_atlas import load_label_atlas
from megamorph.anatomy.morphometry.label_sampling import resample_labels
from megamorph.anatomy.morphometry.labels import CORTICAL_REGIONS, RIGHT_LABELS, STRUCTURE_NAMES


def test_atlas_has_freesurfer_numbers_and_names():
    assert set(np.unique(load_label_atlas().values)) == {0, *STRUCTURE_NAMES}
    assert len(CORTICAL_REGIONS) == 62
    assert STRUCTURE_NAMES[17] == "Left-Hippocampus"
    assert STRUCTURE_NAMES[1002] == "ctx-lh-caudalanteriorcingulate"
    assert STRUCTURE_NAMES[2035] == "ctx-rh-insula"


def test_left_labels_have_negative_x():
    atlas = load_label_atlas().subsample_to_spacing(2)
    x = atlas.grid.compute_coordinates()[..., 0]
    for left, right in RIGHT_LABELS.items():
        assert x[atlas.values == left].mean() < -2
        assert x[atlas.values == right].mean() > 2


@pytest.mark.parametrize(("tissue", "min_fraction"), [("gm", 0.96), ("wm", 0.995)])
def test_atlas_labels_the_tissue_of_the_asymmetric_template(tissue, min_fraction):
    prior = load_atlas_map(tissue)
    assert (resample_labels(load_label_atlas(), prior.grid).values[prior.values > 0.5] > 0).mean() > min_fraction
