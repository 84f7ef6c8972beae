"""Pathology and bias fields that are planted in simulated heads, with the true intracranial mask as the skull."""

import numpy as np
import pytest
from scipy import ndimage

from megamorph.anatomy.segmentation.atlas_fit import fit_atlas, fit_initial_model
from megamorph.anatomy.segmentation.cavities import compute_cavity_map
from megamorph.anatomy.segmentation.partial_volume import estimate_partial_volumes
from megamorph.geometry import Volume
from megamorph.simulate import Anatomy, Region, Scanner, simulate_head

VOXEL_MM = 2
VOXEL_ML = VOXEL_MM**3 / 1000
SCANNER = Scanner(grey=0.78, csf=0.35, noise=0.015, gain=1)  # CSF that is bright enough for a bias field to absorb


def segment_head(head, values=None):
    """Return the fractions of grey matter, white matter, CSF, hypointensities and cavities."""
    grid, is_inside = head.scan.grid, head.tissue("mask").values > 0
    distance = ndimage.distance_transform_edt(~is_inside) - ndimage.distance_transform_edt(is_inside)
    distance = Volume(np.float32(VOXEL_MM * (distance - np.sign(distance) / 2)), grid)
    scan = head.scan if values is None else Volume(np.float32(values), grid)
    affine = np.linalg.inv(head.pose)
    fit = fit_atlas(scan, grid, affine, fit_initial_model(scan, affine), distance)
    maps, hypointensities = estimate_partial_volumes(scan, fit, Volume(head.fractions.values.sum(axis=-1), grid))
    cavities = compute_cavity_map(fit.cavity_regions, maps.get_channel(2))
    return np.stack([*np.moveaxis(maps.values, -1, 0)[:3], hypointensities.values, cavities.values]) / 255


def compute_distance(head, centre):
    return np.linalg.norm(head.to_atlas(head.scan.grid.compute_coordinates()) - centre, axis=-1)


@pytest.fixture(scope="module")
def head():
    return simulate_head(Anatomy(7, ventricles=2), SCANNER, voxel_mm=VOXEL_MM)


@pytest.fixture(scope="module")
def baseline(head):
    return segment_head(head)


def test_healthy_head_has_true_volumes_and_no_lesions(head, baseline):
    gm_ml, wm_ml, csf_ml, hypointensity_ml, cavity_ml = baseline.sum(axis=(1, 2, 3)) * VOXEL_ML
    expected = head.volumes()
    np.testing.assert_allclose([gm_ml, wm_ml], [expected["gm"], expected["wm"]], 0.02)
    assert csf_ml == pytest.approx(expected["csf"], rel=0.04)
    assert hypointensity_ml < 2
    assert cavity_ml == 0


def test_infarct_is_csf_and_cavity():
    region = Region((-50, -20, 15), 35)
    head = simulate_head(Anatomy(8, lesions=(region,)), SCANNER, voxel_mm=VOXEL_MM)
    gm, _, csf, _, cavities = segment_head(head)
    distance = compute_distance(head, region.centre)
    is_infarct = (distance < region.radius_mm - 2) & (head.tissue("mask").values > 0)
    assert csf[is_infarct].mean() > 0.95
    assert cavities[is_infarct].mean() > 0.85
    # A cavity has no boundary with the sulci that open into it.
    assert cavities[distance > region.radius_mm + 5].sum() < 0.05 * is_infarct.sum()
    assert gm.sum() * VOXEL_ML == pytest.approx(head.volumes()["gm"], rel=0.02)


def test_large_ventricles_are_csf_without_grey_rim_or_cavity():
    head = simulate_head(Anatomy(9, ventricles=7), SCANNER, voxel_mm=VOXEL_MM)
    gm, _, csf, _, cavities = segment_head(head)
    true_gm, true_wm, true_csf = np.moveaxis(head.fractions.values, -1, 0)
    is_deep = ndimage.binary_erosion(head.tissue("mask").values, iterations=10)
    is_wall = is_deep & (np.minimum(true_wm, true_csf) > 0.2) & (true_gm < 0.05)
    assert is_wall.sum() > 100
    assert gm[is_wall].mean() < 0.15
    assert csf[is_deep & (true_csf > 0.99)].mean() > 0.97
    assert cavities.sum() == 0


def test_hypointensities_are_white_matter(head, baseline):
    is_deep_wm = ndimage.binary_erosion(head.tissue("wm").values + head.tissue("csf").values > 0.9, iterations=1)
    is_near = np.minimum(compute_distance(head, (26, -15, 30)), compute_distance(head, (-28, -45, 22))) < 26
    is_lesion = is_deep_wm & is_near & (head.tissue("wm").values > 0.99)
    lesion_ml = is_lesion.sum() * VOXEL_ML
    assert lesion_ml > 30
    gm, wm, _, hypointensities, _ = segment_head(head, head.scan.values * np.where(is_lesion, SCANNER.grey, 1))
    assert wm[is_lesion].mean() > 0.85
    assert hypointensities.sum() * VOXEL_ML == pytest.approx(lesion_ml, rel=0.2)
    assert gm.sum() == pytest.approx(baseline[0].sum(), rel=0.01)


@pytest.mark.parametrize("central_gain", [0, 2.5])
def test_local_dropout_is_corrected(head, baseline, central_gain):
    dropout = np.exp(-0.5 * (compute_distance(head, (-48, -15, -25)) / 25) ** 2)
    center = np.exp(-0.5 * (compute_distance(head, (0, -18, 10)) / 50) ** 2)
    bias = (1 + central_gain * center) / (1 + central_gain / 2) * (1 - 0.55 * dropout)
    gm, wm, *_ = segment_head(head, head.scan.values * bias)
    assert wm[dropout > 0.5].sum() == pytest.approx(baseline[1][dropout > 0.5].sum(), rel=0.1)
    assert gm.sum() == pytest.approx(baseline[0].sum(), rel=0.01)


def test_choroid_plexus_is_not_grey_matter(head):
    is_pure_csf = ndimage.binary_erosion(head.tissue("csf").values > 0.99)
    is_plexus = is_pure_csf & (compute_distance(head, (24, -40, 12)) < 12)
    assert is_plexus.sum() > 20
    gm, _, csf, *_ = segment_head(head, head.scan.values + is_plexus * (SCANNER.grey - SCANNER.csf))
    assert gm[is_plexus].mean() < 0.1
    assert csf[is_plexus].mean() > 0.7


def test_shrunken_brain_in_same_skull_loses_grey_matter_in_proportion(head, baseline):
    mask = head.tissue("mask").values
    scale, centre = 0.8 ** (-1 / 3), np.array(ndimage.center_of_mass(mask))
    contrast = (head.scan.values / head.bias.values - SCANNER.csf) * (head.fractions.values.sum(axis=-1) > 0.99)
    shrunken = ndimage.affine_transform(contrast, [scale] * 3, centre * (1 - scale), order=3)
    gm, *_ = segment_head(head, (head.scan.values + (shrunken - contrast) * head.bias.values).clip(0))
    assert gm.sum() / baseline[0].sum() == pytest.approx(0.8, abs=0.025)
