import numpy as np
import pytest

from megamorph.anatomy.lobes import describe_location


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([(-26, -20, -16)], "left temporal lobe"),  # hippocampus
        ([(44, 36, 24)], "right frontal lobe"),  # middle frontal gyrus
        ([(-46, -60, 44)], "left parietal lobe"),  # angular gyrus
        ([(-14, -98, 2), (14, -98, 2)], "bilateral occipital lobe"),
        ([(30, -66, -44)] * 3 + [(-30, -66, -44), (44, 36, 24)], "right cerebellum"),
        ([(30, -66, -44)] * 3 + [(-44, 36, 24)] * 2, "right cerebellum and left frontal lobe"),
        ([], ""),
    ],
)
def test_location_names_side_and_lobe(points, expected):
    assert describe_location(np.reshape(points, (-1, 3))) == expected
