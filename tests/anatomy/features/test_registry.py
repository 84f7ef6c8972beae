import subprocess
import sys

import pytest

from megamorph.anatomy.features.registry import find_feature_spec, list_default_feature_sets, parse_feature_name
from megamorph.exceptions import MegamorphError


def test_registry_does_not_import_numba():
    script = "import sys, megamorph.anatomy.features.registry; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_default_feature_sets_have_released_order():
    assert list_default_feature_sets([8, 2.5, 8], method_version=1) == [
        "momentum_2.5mm",
        "momentum_8mm",
        "modulated_2.5mm",
        "modulated_8mm",
        "momentum_z_8mm",
        "tissue_z_8mm",
        "shape",
        "volumes",
    ]
    assert "intensity_residual_8mm" in list_default_feature_sets([8, 2.5, 8])


@pytest.mark.parametrize(
    ("name", "feature", "fwhm_mm"),
    [("log_jacobian_2.5mm", "log_jacobian", 2.5), ("tissue_z_12mm", "tissue_z", 12), ("shape", "shape", 0)],
)
def test_feature_name_is_split_into_feature_and_fwhm(name, feature, fwhm_mm):
    assert parse_feature_name(name) == (feature, fwhm_mm)
    assert find_feature_spec(name).name == feature


@pytest.mark.parametrize(
    ("name", "message"),
    [("momentum", "no feature 'momentum'"), ("shape_8mm", "no feature 'shape_8mm'"), ("tissue_41mm", "1 and 40 mm")],
)
def test_invalid_feature_name_is_rejected(name, message):
    with pytest.raises(MegamorphError, match=message):
        parse_feature_name(name)
