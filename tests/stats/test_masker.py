from types import SimpleNamespace

import numpy as np
import pytest

from megamorph.geometry import Grid
from megamorph.stats.masker import Masker, compute_dominance_mask

# Grey matter, white matter and CSF in cortex, a fissure, a ventricle, white matter and an even mixture.
MEANS = np.array([[0.6, 0.2, 0.2], [0.55, 0.05, 0.4], [0.2, 0.1, 0.7], [0.3, 0.7, 0], [0.4, 0.4, 0.2]])


@pytest.mark.parametrize(
    ("feature", "expected_columns"), [("modulated_8mm", [0, 8, 10]), ("tissue_8mm", [0, 3, 8, 10])]
)
def test_modulated_tissue_is_not_tested_beside_much_csf(feature, expected_columns):
    masker = Masker(Grid.from_center((5, 1, 1), 1), *np.indices(MEANS.shape).reshape(2, -1), ["gm", "wm", "csf"])
    matrix = SimpleNamespace(feature_name=feature, compute_moments=lambda: (MEANS.ravel(), None))
    assert np.flatnonzero(compute_dominance_mask(matrix, masker)).tolist() == expected_columns
