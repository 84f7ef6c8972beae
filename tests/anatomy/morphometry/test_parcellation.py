from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from megamorph.anatomy.morphometry.label_atlas import load_label_atlas
from megamorph.anatomy.morphometry.labels import CORTICAL_REGIONS, STRUCTURE_NAMES
from megamorph.anatomy.morphometry.parcellation import parcellate_scan
from megamorph.anatomy.registration.nonlinear import register_to_template
from megamorph.anatomy.segmentation.tissue_maps import segment_scan
from megamorph.geometry.grid import transform_points
from megamorph.simulate import Anatomy, Region, simulate_head


@pytest.fixture(scope="module")
def parcellation(segmentations, registrations, template, mni_registration):
    return parcellate_scan(segmentations[0], registrations[0], template, mni_registration)


def get_volumes(parcellation):
    return dict(zip(STRUCTURE_NAMES.values(), parcellation.volumes_ml, strict=True))


def sample_true_labels(head, grid):
    atlas = load_label_atlas()
    voxels = transform_points(atlas.grid.inverse_affine, head.to_atlas(grid.compute_coordinates()))
    return ndimage.map_coordinates(atlas.values, np.moveaxis(voxels, -1, 0), order=0)


def test_labels_follow_the_simulated_deformation(parcellation, heads):
    actual, expected = parcellation.labels.values, sample_true_labels(heads[0], parcellation.labels.grid)
    for label in (4, 43, 10, 49, 11, 50, 12, 51, 17, 53, 8, 47, 16, 2, 41):
        overlap = np.count_nonzero((actual == label) & (expected == label))
        assert 2 * overlap / (np.count_nonzero(actual == label) + np.count_nonzero(expected == label)) > 0.72, label
    is_cortex = np.isin(actual, CORTICAL_REGIONS) & np.isin(expected, CORTICAL_REGIONS)
    assert (actual == expected)[is_cortex].mean() > 0.9


def test_volumes_account_for_all_brain_tissue(parcellation, segmentations):
    tissue_volumes = segmentations[0].compute_volumes()
    actual = sum(
        volume for name, volume in get_volumes(parcellation).items() if not name.endswith(("Ventricle", "Vent"))
    )
    assert actual == pytest.approx(tissue_volumes["gm"] + tissue_volumes["wm"], rel=0.02)


def test_membership_map_integrates_to_the_volume(parcellation):
    for label in (17, 53):
        memberships = parcellation.get_membership_map(label)
        actual = memberships.values.sum() * memberships.grid.voxel_mm3 / 1000
        assert actual == pytest.approx(get_volumes(parcellation)[STRUCTURE_NAMES[label]], rel=0.02)


def test_atrophy_changes_only_the_affected_volumes(parcellation, template, mni_registration):
    anatomy = Anatomy(0, ventricles=2.5, shrinkage={Region((-27, -20, -16), 20): 0.25})
    segmentation = segment_scan(simulate_head(anatomy, voxel_mm=2.5).scan)
    atrophied = parcellate_scan(segmentation, register_to_template(segmentation, template), template, mni_registration)
    ratios = dict(zip(STRUCTURE_NAMES.values(), atrophied.volumes_ml / parcellation.volumes_ml, strict=True))
    assert ratios["Left-Hippocampus"] / ratios["Right-Hippocampus"] == pytest.approx(0.78, abs=0.08)
    assert ratios["Right-Lateral-Ventricle"] == pytest.approx(2.5, rel=0.2)
    assert ratios["Right-Caudate"] == pytest.approx(1, abs=0.15)


def test_structure_outside_the_field_of_view_has_no_volume(segmentations, registrations, template, mni_registration):
    grid = segmentations[0].field_of_view
    lowest_index = int(transform_points(grid.inverse_affine @ segmentations[0].affine, [0, -50, -45])[2])
    segmentation = replace(segmentations[0], field_of_view=grid.select_box((0, 0, lowest_index), grid.shape))
    volumes = get_volumes(parcellate_scan(segmentation, registrations[0], template, mni_registration))
    assert np.isnan([volumes["Left-Cerebellum-Cortex"], volumes["Brain-Stem"]]).all()
    assert np.isfinite([volumes["Left-Hippocampus"], volumes["ctx-rh-precentral"]]).all()
