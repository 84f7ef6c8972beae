from dataclasses import replace

import numpy as np
import pytest

from megamorph.anatomy.atlas import make_atlas_grid
from megamorph.exceptions import MegamorphError
from megamorph.geometry import Grid
from megamorph.geometry.displacement import compute_min_determinants
from megamorph.simulate import REGIONS, Anatomy, Region, Scanner, simulate_head
from megamorph.simulate.phantom import make_ventricle_mask

BASELINE_ANATOMY = Anatomy(seed=3)


def make_head(voxel_mm=4, **anatomy_changes):
    return simulate_head(replace(BASELINE_ANATOMY, **anatomy_changes), voxel_mm=voxel_mm)


def measure_volume_ml(head, tissue, contains):
    """Return the volume of `tissue` in the voxels whose MNI coordinates satisfy `contains`."""
    mask = contains(head.to_atlas(head.scan.grid.compute_coordinates()))
    return head.tissue(tissue).values[mask].sum() * head.scan.grid.voxel_mm3 / 1000


def test_seed_determines_scan_but_not_volumes():
    head, same_seed, rescan = (simulate_head(BASELINE_ANATOMY, voxel_mm=5, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(head.scan.values, same_seed.scan.values)
    assert not np.allclose(head.pose, rescan.pose, atol=0.01)
    assert rescan.volumes() == pytest.approx(head.volumes(), rel=0.004)


@pytest.mark.parametrize("voxel_mm", [2, 6, (2, 2, 5)])
def test_volumes_are_realistic_and_independent_of_voxel_size(voxel_mm):
    volumes = make_head(voxel_mm).volumes()
    assert volumes == pytest.approx(make_head().volumes(), rel=0.01)
    assert 1350 < volumes["icv"] < 1650
    assert volumes["gm"] > volumes["wm"] > volumes["csf"] > 150


def test_intensity_is_biased_tissue_mixture_plus_noise():
    scanner = Scanner(grey=0.6, csf=0.3, noise=0.02, bias=0.2, gain=100)
    head = simulate_head(BASELINE_ANATOMY, scanner, voxel_mm=4)
    intracranial_mask = head.fractions.values.sum(axis=-1) > 0.9999
    expected = head.fractions.values @ [60, 100, 30] * head.bias.values
    assert np.std((head.scan.values - expected)[intracranial_mask]) == pytest.approx(2, rel=0.03)
    assert 0.08 < np.log(head.bias.values).std() < 0.35
    scalp_voxel_count = (head.scan.values[head.tissue("mask").values == 0] > 50).sum()
    assert scalp_voxel_count > 0.2 * intracranial_mask.sum()


def test_size_scales_every_volume():
    expected = {name: 1.331 * volume_ml for name, volume_ml in make_head().volumes().items()}
    assert make_head(size=1.1).volumes() == pytest.approx(expected, rel=0.005)


def test_grey_loss_and_thinning_remove_specified_fraction():
    aged = make_head(grey_loss=0.15)
    assert aged.volumes()["gm"] / make_head().volumes()["gm"] == pytest.approx(0.85, abs=0.01)
    assert aged.volumes()["wm"] == pytest.approx(make_head().volumes()["wm"])
    for region in REGIONS:
        patient = make_head(grey_loss=0.15, thinning={region: 0.3})
        loss_ml = aged.volumes()["gm"] - patient.volumes()["gm"]
        assert loss_ml / measure_volume_ml(aged, "gm", region.contains) == pytest.approx(0.3, abs=0.04)
        outside_mask = region.compute_signed_distance(patient.to_atlas(patient.scan.grid.compute_coordinates())) > 12
        assert np.array_equal(patient.scan.values[outside_mask], aged.scan.values[outside_mask])


def test_shrinkage_changes_jacobian_only_inside_region():
    region = REGIONS[1]
    heads = make_head(2.5, variation=0), make_head(2.5, variation=0, shrinkage={region: 0.2})
    for offset_mm, expected_ratio in ((0, 0.8), (-45, 1)):
        vertices = np.add(region.centre, [0, offset_mm, 0]) + np.vstack([np.zeros(3), 4 * np.eye(3)])
        volume_before, volume_after = (np.linalg.det(np.diff(head.from_atlas(vertices), axis=0)) for head in heads)
        assert volume_after / volume_before == pytest.approx(expected_ratio, abs=0.02)
    assert heads[1].volumes()["icv"] == pytest.approx(heads[0].volumes()["icv"])


def test_ventricles_grow_by_specified_factor_without_folding():
    grid = make_atlas_grid(2)
    ventricle_mask = make_ventricle_mask(grid)

    def is_in_ventricles(points):
        indices = np.rint((points - grid.affine[:3, 3]) / 2).astype(int).clip(0, np.array(grid.shape) - 1)
        return ventricle_mask[tuple(np.moveaxis(indices, -1, 0))]

    baseline, enlarged = make_head(2.5, variation=0), make_head(2.5, variation=0, ventricles=4)
    growth_ml = enlarged.volumes()["csf"] - baseline.volumes()["csf"]
    assert 1 + growth_ml / measure_volume_ml(baseline, "csf", is_in_ventricles) == pytest.approx(4, rel=0.2)
    assert compute_min_determinants(enlarged.displacement)[1:-1, 1:-1, 1:-1].min() > 0


def test_lesion_replaces_tissue_with_csf():
    lesion = Region((28, -10, 36), 14)
    added_csf_ml = make_head(lesions=(lesion,)).volumes()["csf"] - make_head().volumes()["csf"]
    tissue_ml = sum(measure_volume_ml(make_head(), tissue, lesion.contains) for tissue in ("gm", "wm"))
    assert added_csf_ml == pytest.approx(tissue_ml, rel=0.15)


def test_true_deformation_is_invertible_and_aligns_tissue():
    atlas_points = Grid.from_center(20, 5, (0, -18, 15)).compute_coordinates()
    white_fractions = []
    for seed in (1, 2):
        head = make_head(3, seed=seed)
        scan_points = head.from_atlas(atlas_points)
        assert np.abs(head.to_atlas(scan_points) - atlas_points).max() < 0.02
        indices = np.rint((scan_points - head.scan.grid.affine[:3, 3]) / 3).astype(int)
        white_fractions.append(head.tissue("wm").values[tuple(np.moveaxis(indices, -1, 0))].ravel())
    assert np.corrcoef(white_fractions)[0, 1] > 0.85


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: Anatomy(grey_loss=1.2), "`grey_loss` must be a fraction"),
        (lambda: simulate_head(voxel_mm=0.01), "between 0.5 and 12"),
        (lambda: make_head(thinning={Region((200, 0, 0), 5): 0.1}), "no grey matter"),
    ],
)
def test_invalid_parameters_are_rejected(create, message):
    with pytest.raises(MegamorphError, match=message):
        create()
