"""Each planted artefact gets its own message, at its location, and unusual anatomy never fails quality control."""

import numpy as np
import pytest
from scipy import fft, ndimage

from megamorph.anatomy.artifacts import measure_artifacts
from megamorph.anatomy.quality_control import find_qc_failures, find_qc_warnings
from megamorph.anatomy.segmentation.preprocessing import preprocess_scan
from megamorph.anatomy.segmentation.tissue_maps import segment_scan
from megamorph.geometry import Volume
from megamorph.geometry.interpolation import resample_scalar_volume
from megamorph.io.images.read import read_scan
from megamorph.simulate import simulate_head

WM_INTENSITY, CSF_INTENSITY = 600, 132


def get_messages(scan):
    """Return a scan's failures and its warnings, each joined into one string."""
    segmentation = segment_scan(scan)
    arguments = segmentation.quality, segmentation.artifact_locations
    return "; ".join(find_qc_failures(*arguments)), "; ".join(find_qc_warnings(*arguments))


@pytest.fixture
def scan(heads):
    return heads[0].scan


@pytest.fixture
def mni_points(scan, segmentations):
    return scan.grid.apply_affine(np.linalg.inv(segmentations[0].affine)).compute_coordinates()


@pytest.fixture
def brain_mask(heads):
    return sum(heads[0].tissue(name).values for name in ("gm", "wm", "csf")) > 0.5


def test_clean_scans_have_no_messages(segmentations):
    for segmentation in segmentations:
        arguments = segmentation.quality, segmentation.artifact_locations
        assert find_qc_failures(*arguments) + find_qc_warnings(*arguments) == []


@pytest.mark.parametrize(("axis", "direction"), [(0, "left-right"), (1, "anterior-posterior")])
def test_motion_is_reported_with_its_axis(axis, direction):
    scan = simulate_head(voxel_mm=2.5).scan
    padded = np.pad(scan.values, 8, mode="reflect")
    spectrum = np.moveaxis(fft.fftn(padded), axis, 0)
    moved = np.moveaxis(fft.fftn(np.roll(padded, (2, 1, 1), (0, 1, 2))), axis, 0)
    is_moved = np.random.default_rng(0).random(len(spectrum)) < 0.3
    spectrum[is_moved] = moved[is_moved]
    values = np.abs(fft.ifftn(np.moveaxis(spectrum, 0, axis))).astype(np.float32)
    failures, warnings = get_messages(Volume(np.ascontiguousarray(values), scan.grid.add_border(8)))
    assert (failures, f"motion has spread ghosts along the {direction} axis" in warnings) == ("", True)


def test_thick_slices_are_reported_even_after_resampling():
    scan = simulate_head(voxel_mm=(2, 2, 6)).scan
    assert get_messages(scan) == ("", "thick slices (6.0 mm) along the superior-inferior axis blur the cortex")
    failures, warnings = get_messages(resample_scalar_volume(scan, scan.grid.with_spacing(2)))
    assert (failures, "blurred along the superior-inferior axis" in warnings) == ("", True)


def test_contrast_agent_is_reported(scan, mni_points, brain_mask):
    is_falx = brain_mask & (np.abs(mni_points[..., 0]) < 2) & (mni_points[..., 2] > 35)
    failures, warnings = get_messages(Volume(np.where(is_falx, 2 * WM_INTENSITY, scan.values), scan.grid))
    assert (failures, "contrast agent" in warnings) == ("", True)


def test_uncorrected_dropout_fails(scan, mni_points):
    signal = 1 - 0.85 * np.exp(-np.square(mni_points - np.float32([-62, -25, -5])).sum(axis=-1) / (2 * 22**2))
    failures, _ = get_messages(Volume(scan.values * signal, scan.grid))
    assert "signal dropout" in failures
    assert "left temporal lobe" in failures


def test_atrophy_under_low_signal_is_not_dropout(heads, scan, mni_points, brain_mask):
    scale, center = 0.75 ** (-1 / 3), np.array(ndimage.center_of_mass(brain_mask))
    contrast = (scan.values - CSF_INTENSITY) * (heads[0].fractions.values.sum(axis=-1) > 0.99)
    shrunken = ndimage.affine_transform(contrast, [scale] * 3, center * (1 - scale), order=1)
    signal = np.exp(-np.square(mni_points[..., 2].clip(0) / 60))
    assert get_messages(Volume((scan.values + shrunken - contrast).clip(0) * np.float32(signal), scan.grid))[0] == ""


def test_hypointensities_under_low_signal_are_not_dropout(heads, scan, mni_points):
    distance = np.linalg.norm(mni_points - np.float32([0, -15, 25]), axis=-1)
    is_deep = ndimage.binary_erosion(heads[0].tissue("gm").values < 0.1) & (distance < 50)
    is_lesion = is_deep & (heads[0].tissue("wm").values > 0.99) & (mni_points[..., 2] > 10)
    signal = 1 - 0.7 * np.exp(-0.5 * np.square(distance / 40))  # a receive array is least sensitive at its centre
    assert get_messages(Volume(np.float32(scan.values * np.where(is_lesion, 0.68, 1) * signal), scan.grid))[0] == ""


@pytest.mark.parametrize("is_stripped", [False, True])
def test_cavity_is_only_reported(scan, mni_points, brain_mask, is_stripped):
    is_cavity = ndimage.binary_erosion(brain_mask) & (np.linalg.norm(mni_points - (-55, -25, -5), axis=-1) < 35)
    values = np.where(is_cavity, CSF_INTENSITY, scan.values) * (brain_mask if is_stripped else 1)
    failures, warnings = get_messages(Volume(values, scan.grid))
    assert (failures, "left temporal lobe" in warnings) == ("", True)


@pytest.mark.parametrize("is_stripped", [False, True])
def test_defacing_into_brain_fails(scan, mni_points, brain_mask, is_stripped):
    height = mni_points @ (0.3, 0.9, -0.3)
    removed_count = round(80_000 / scan.grid.voxel_mm3)
    is_kept = (height < np.sort(height[brain_mask])[-removed_count]) & (brain_mask if is_stripped else True)
    failures, _ = get_messages(Volume(scan.values * is_kept, scan.grid))
    assert failures.startswith("defacing")
    assert "frontal lobe" in failures


def test_mask_leak_is_measured_at_its_location(scan, segmentations, mni_points, brain_mask):
    segmentation = segmentations[0]
    maps = np.stack([resample_scalar_volume(segmentation.maps.get_channel(i), scan.grid).values for i in range(4)], -1)
    maps = np.rint(maps * 255).astype(np.uint8)
    maps[~brain_mask & (np.linalg.norm(mni_points - (55, -55, 55), axis=-1) < 35), 2] = 255
    zeros = Volume(np.zeros(scan.grid.shape, np.float32), scan.grid)
    artifacts = measure_artifacts(
        preprocess_scan(scan),
        Volume(maps, scan.grid),
        hypointensities=zeros,
        log_bias=zeros,
        affine=segmentation.affine,
        brain_affine=segmentation.affine,
        is_skull_stripped=False,
    )
    warnings = find_qc_warnings(segmentation.quality | artifacts.metrics, artifacts.locations)
    assert any("mask leaks" in warning and "right parietal lobe" in warning for warning in warnings)


@pytest.mark.parametrize(("name", "expected"), [("gadolinium", "contrast agent"), ("ms12_2", "thick slices")])
def test_real_faults_are_named(real_data, name, expected):
    failures, warnings = get_messages(read_scan(real_data / f"patients/{name}.nii.gz").volume)
    assert (failures, expected in warnings) == ("", True)
