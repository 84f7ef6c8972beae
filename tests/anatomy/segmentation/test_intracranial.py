import numpy as np
import pytest
from scipy import ndimage

from megamorph.anatomy.segmentation.affine_alignment import align_to_atlas
from megamorph.anatomy.segmentation.atlas_fit import fit_initial_model
from megamorph.anatomy.segmentation.intracranial import estimate_intracranial_distance
from megamorph.anatomy.segmentation.preprocessing import preprocess_scan
from megamorph.geometry import Volume
from megamorph.geometry.interpolation import resample_scalar_volume
from megamorph.simulate import Anatomy, Scanner, simulate_head

CSF_INTENSITY = Scanner().csf * Scanner().gain


@pytest.fixture(scope="module")
def head():
    return simulate_head(Anatomy(7), Scanner(bias=0), voxel_mm=2)


@pytest.fixture(scope="module")
def true_distance(head):
    mask = head.tissue("mask").values > 0
    return np.where(mask, 1 - ndimage.distance_transform_edt(mask, 2), ndimage.distance_transform_edt(~mask, 2) - 1)


def estimate_distance(scan):
    image = preprocess_scan(scan)
    alignment = align_to_atlas(image)
    bias_field = fit_initial_model(image, alignment.affine).bias_field
    return estimate_intracranial_distance(image, image, alignment, bias_field)


def keep_brain(head, true_distance):
    return head.scan.values


def shrink_brain(head, true_distance):
    """Remove a quarter of the brain's volume, and fill the skull with CSF."""
    brain = (head.scan.values - CSF_INTENSITY) * (true_distance < -1)
    center, scale = np.array(ndimage.center_of_mass(true_distance < 0)), 0.75 ** (-1 / 3)
    return head.scan.values - brain + ndimage.affine_transform(brain, [scale] * 3, center * (1 - scale), order=1)


def add_cavity_at_skull(head, true_distance):
    radius_mm = np.linalg.norm(head.scan.grid.compute_coordinates() - (55, 0, 20), axis=-1)
    return np.where((radius_mm < 45) & (true_distance < -1), CSF_INTENSITY, head.scan.values)


def add_marrow(head, true_distance):
    """Split the bone into an inner and an outer table, with marrow as bright as grey matter between them."""
    return np.where((true_distance > 2) & (true_distance < 4.5), 400, head.scan.values)


def darken_center(head, true_distance):
    """Apply the bias field of a receive array, which is least sensitive at its centre."""
    radius_mm = np.linalg.norm(head.scan.grid.compute_coordinates() - (0, 0, 10), axis=-1)
    return head.scan.values * (1 - 0.7 * np.exp(-0.5 * np.square(radius_mm / 40)))


@pytest.mark.parametrize("modify", [keep_brain, shrink_brain, add_cavity_at_skull, add_marrow, darken_center])
def test_mask_follows_inner_table(head, true_distance, modify):
    distance = estimate_distance(Volume(modify(head, true_distance).astype(np.float32), head.scan.grid))
    values = resample_scalar_volume(distance, head.scan.grid).values
    volume_ml = (0.5 - values / 2).clip(0, 1).sum() * head.scan.grid.voxel_mm3 / 1000
    assert volume_ml == pytest.approx(head.volumes()["icv"], rel=0.02)
    is_vault = head.scan.grid.compute_coordinates()[..., 2] > -10
    assert np.abs(true_distance[is_vault & ((values < 0) != (true_distance < 0))]).max() < 3.5
    assert ndimage.label(distance.values < 0)[1] == ndimage.label(distance.values >= 0)[1] == 1


def test_mask_keeps_brain_where_field_of_view_cuts_skull(head, true_distance):
    top_index = np.flatnonzero((true_distance < 0).any(axis=(0, 1)))[-1]
    scan = head.scan.crop_to_box(np.zeros(3, int), np.array([*head.scan.grid.shape[:2], top_index]))
    is_inside = resample_scalar_volume(estimate_distance(scan), scan.grid).values < 0
    assert is_inside[true_distance[..., :top_index] < -3].all()


def test_stripped_scan_has_no_skull(head):
    assert estimate_distance(Volume(head.scan.values * head.tissue("mask").values, head.scan.grid)) is None
