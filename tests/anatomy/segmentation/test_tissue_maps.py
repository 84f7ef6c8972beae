import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from megamorph.anatomy.quality_control import find_qc_failures
from megamorph.anatomy.segmentation.tissue_maps import segment_scan
from megamorph.exceptions import ScanError
from megamorph.geometry import Grid, Volume
from megamorph.geometry.interpolation import resample_scalar_volume
from megamorph.simulate import Anatomy, Region, Scanner, simulate_head


def assert_volumes_close(segmentation, expected_volumes, rtol, names=("gm", "wm", "icv")):
    volumes = segmentation.compute_volumes()
    np.testing.assert_allclose([volumes[name] for name in names], [expected_volumes[name] for name in names], rtol)


def compute_dice(segmentation, head, name):
    actual = segmentation.get_tissue_map(name).values > 0.5
    expected = resample_scalar_volume(head.tissue(name), segmentation.maps.grid).values > 0.5
    return 2 * (actual & expected).sum() / (actual.sum() + expected.sum())


def replace_voxels(scan, mask, replacement):
    values = scan.values.copy()
    values[mask] = replacement
    return Volume(values, scan.grid)


@pytest.fixture
def scan(heads):
    return heads[0].scan


@pytest.fixture
def baseline_volumes(segmentations):
    """The volumes from the unmodified `scan`."""
    return segmentations[0].compute_volumes()


@pytest.mark.parametrize(
    ("anatomy", "scanner", "voxel_mm"),
    [
        pytest.param(Anatomy(1), Scanner(), 1.5, id="default"),
        pytest.param(Anatomy(2, ventricles=4, grey_loss=0.2), Scanner(), 2, id="atrophy"),
        pytest.param(Anatomy(3, lesions=(Region((40, -15, 15), 25),)), Scanner(), 2, id="stroke"),
        pytest.param(Anatomy(4, size=0.75), Scanner(), 1.5, id="small_head"),
        pytest.param(Anatomy(5), Scanner(bias=0.3, grey=0.8, csf=0.3), 2, id="strong_bias_low_contrast"),
        pytest.param(Anatomy(6), Scanner(noise=0.05), (1.5, 1.5, 4), id="thick_slices"),
    ],
)
def test_segmentation_matches_simulated_tissues(anatomy, scanner, voxel_mm):
    head = simulate_head(anatomy, scanner, voxel_mm=voxel_mm)
    segmentation = segment_scan(head.scan)
    assert_volumes_close(segmentation, head.volumes(), 0.03)
    assert min(compute_dice(segmentation, head, name) for name in ("gm", "wm", "mask")) > 0.9
    assert find_qc_failures(segmentation.quality) == []


@pytest.mark.parametrize("degrees", [(40, 0, 0), (-35, 15, 20), (180, 0, 90)])
def test_segmentation_is_invariant_to_pose(scan, segmentations, baseline_volumes, degrees):
    pose = np.eye(4)
    pose[:3] = np.c_[Rotation.from_euler("xyz", degrees, degrees=True).as_matrix(), [120, 110, 90]]
    segmentation = segment_scan(scan.apply_affine(pose))
    assert_volumes_close(segmentation, baseline_volumes, 0.005)
    np.testing.assert_allclose(segmentation.affine, pose @ segmentations[0].affine, atol=0.3)


def test_segmentation_is_robust_to_long_neck(scan, baseline_volumes):
    first_slice = np.flatnonzero((scan.values > 300).sum(axis=(0, 1)) > 200)[0] + 1
    values = np.pad(scan.values[..., first_slice:], [(0, 0), (0, 0), (32, 0)], mode="edge")
    extended = Volume(values, scan.grid.select_box((0, 0, first_slice - 32), scan.grid.shape))
    assert_volumes_close(segment_scan(extended), baseline_volumes, 0.01)


def test_segmentation_is_robust_to_defacing(scan, baseline_volumes):
    _, y, z = np.moveaxis(scan.grid.compute_coordinates(), -1, 0)
    assert_volumes_close(segment_scan(replace_voxels(scan, y - z > 112, 0)), baseline_volumes, 0.01)


def test_segmentation_is_robust_to_mp2rage_background(scan, baseline_volumes):
    is_air = scan.values < 70
    noisy = replace_voxels(scan, is_air, np.random.default_rng(0).uniform(0, 700, is_air.sum()))
    assert_volumes_close(segment_scan(noisy), baseline_volumes, 0.02)


def test_segmentation_is_invariant_to_intensity_scale_and_offset(scan, baseline_volumes):
    rescaled = Volume(scan.values * np.float32(1e-4) - np.float32(1), scan.grid)
    assert_volumes_close(segment_scan(rescaled), baseline_volumes, 0.002)


def test_skull_stripping_preserves_tissue_volumes(heads, scan, baseline_volumes):
    stripped = Volume(scan.values * heads[0].tissue("mask").values, scan.grid)
    assert_volumes_close(segment_scan(stripped), baseline_volumes, 0.02, ("gm", "wm"))


@pytest.mark.parametrize("scanner", [Scanner(grey=1.3, csf=2.2), Scanner(grey=1.25, csf=0.2)], ids=["T2", "FLAIR"])
def test_other_contrasts_fail_qc(scanner):
    assert "T1" in find_qc_failures(segment_scan(simulate_head(scanner=scanner, voxel_mm=3).scan).quality)[0]


def test_truncated_zero_padded_head_fails_qc(scan):
    truncated = replace_voxels(scan, scan.grid.compute_coordinates()[..., 2] > 35, 0)
    assert "missing" in find_qc_failures(segment_scan(truncated).quality)[0]


@pytest.mark.parametrize(
    ("shape", "voxel_mm", "message"),
    [((60, 60, 60), 3, "blank"), ((60, 60, 1), 3, "field of view"), ((60, 60, 60), 0.003, "field of view")],
)
def test_image_without_head_is_rejected(shape, voxel_mm, message):
    with pytest.raises(ScanError, match=message):
        segment_scan(Volume(np.zeros(shape, np.float32), Grid.from_center(shape, voxel_mm)))


def test_user_mask_replaces_intracranial_mask(heads, scan):
    mask = heads[0].tissue("mask")
    segmentation = segment_scan(scan, mask=Volume(mask.values * 255, mask.grid))
    assert compute_dice(segmentation, heads[0], "mask") == 1
    mask_ml = mask.values.sum() * mask.grid.voxel_mm3 / 1000
    assert segmentation.compute_volumes()["icv"] == pytest.approx(mask_ml, rel=0.002)


@pytest.mark.parametrize("names", [("gm", "wm"), ("gm", "wm", "csf")])
def test_user_tissue_maps_replace_estimates(heads, scan, names):
    segmentation = segment_scan(scan, tissues=[heads[0].tissue(name) for name in names])
    assert_volumes_close(segmentation, heads[0].volumes(), 0.002, names)


def test_invalid_user_maps_are_rejected(heads, scan):
    gm, wm = heads[0].tissue("gm"), heads[0].tissue("wm")
    with pytest.raises(ScanError, match="in the order"):
        segment_scan(scan, tissues=[wm, gm])
    with pytest.raises(ScanError, match="from 0 to 1"):
        segment_scan(scan, tissues=[Volume(gm.values * 100, gm.grid), wm])
    with pytest.raises(ScanError, match="size of a brain"):
        segment_scan(scan, mask=Volume(np.zeros_like(gm.values), gm.grid))
