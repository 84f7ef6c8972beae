"""`caricature`, on simulated heads."""

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from megamorph import MegamorphError
from megamorph.anatomy.features.caricature import deform_template
from megamorph.geometry import Grid
from megamorph.geometry.interpolation import resample_volume
from megamorph.simulate.phantom import make_ventricle_mask


def test_shape_feature_reproduces_the_scans_deformation(finished_study):
    snapshot = finished_study.context.read_snapshot()
    scan_id, template = snapshot.list_completed_scans("register")[0], snapshot.read_template()
    _, jacobian = deform_template(template, snapshot.get_feature_rows("shape", [scan_id]).read()[0])
    displacement = snapshot.get_scan_handle(scan_id).read_registration().get_displacement(template)
    np.testing.assert_allclose(jacobian.values, resample_volume(displacement, template.grid).values[..., 3], atol=1e-2)


def test_older_caricature_has_larger_ventricles(study, cli, tmp_path):
    assert cli("caricature", study, "--target", "age", "--at", 20, "--at", 90, "--out", tmp_path).exit_code == 0
    young, old = (nib.load(tmp_path / f"csf_{age}.nii.gz") for age in (20, 90))
    ventricle_mask = ndimage.binary_dilation(make_ventricle_mask(Grid(old.shape, old.affine)))
    assert old.get_fdata()[ventricle_mask].sum() > 1.15 * young.get_fdata()[ventricle_mask].sum()
    assert (tmp_path / "caricature.gif").read_bytes().startswith(b"GIF")


@pytest.mark.parametrize("probability", [1e-20, 90])
def test_caricature_rejects_invalid_probability(study, probability):
    with pytest.raises(MegamorphError, match="between 0 and 1"):
        study.caricature("sex", at=probability)


def test_caricature_ignores_the_test_set(study):
    actual = study.caricature("age", at=70, site="none", test="site == site3").maps["jacobian_70"]
    expected = study.caricature("age", at=70, site="none", where="site != site3").maps["jacobian_70"]
    np.testing.assert_allclose(actual.get_fdata(), expected.get_fdata(), atol=1e-3)


def test_first_mode_is_the_first_principal_component(study):
    result = study.caricature(modes=1, site="none", default_confounds=False)
    snapshot = study.context.read_snapshot()
    shapes = snapshot.get_feature_rows("shape", snapshot.list_completed_scans("register")).read().astype(float)
    centered = shapes - shapes.mean(axis=0)
    variances = np.linalg.eigvalsh(centered @ centered.T)
    assert result.statistics["shares"][0] == pytest.approx(variances[-1] / variances.sum(), rel=1e-3)
    plus, minus = result.maps["t1_mode1_plus"], result.maps["t1_mode1_minus"]
    assert not np.allclose(plus.get_fdata(), minus.get_fdata(), atol=0.05)
