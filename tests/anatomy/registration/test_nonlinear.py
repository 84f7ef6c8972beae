from dataclasses import replace

import numpy as np
import pytest

from megamorph.anatomy.features.extraction import compute_feature_map
from megamorph.anatomy.registration.nonlinear import Registration, register_to_template
from megamorph.anatomy.registration.template import (
    compute_template_contribution,
    initialize_template,
    make_template_grid,
    update_template,
)
from megamorph.anatomy.registration.transforms import compute_deformation
from megamorph.anatomy.segmentation.tissue_maps import Segmentation, segment_scan
from megamorph.geometry import Volume
from megamorph.geometry.displacement import compute_min_determinants
from megamorph.geometry.interpolation import resample_volume
from megamorph.simulate import Anatomy, Region, simulate_head


def compute_jacobians(segmentation, template):
    return compute_feature_map("jacobian", segmentation, register_to_template(segmentation, template), template).values


@pytest.mark.parametrize("voxel_mm", [1, 1.5, 2])
def test_self_registration_has_unit_jacobian(template, voxel_mm):
    maps = resample_volume(template.maps, make_template_grid(voxel_mm))
    upsampled_template = replace(template, maps=maps, voxel_mm=voxel_mm)
    quantized_maps = Volume(np.rint(maps.values * 255).astype(np.uint8), maps.grid)
    jacobians = compute_jacobians(Segmentation(quantized_maps, maps.grid, np.eye(4), {}), upsampled_template)
    errors = np.abs(jacobians[maps.values[..., :2].sum(axis=-1) > 0.5] - 1)
    assert errors.mean() < 0.01
    assert errors.max() < 0.1


def test_jacobian_is_cubic_in_scale(heads, segmentations, template, template_brain_mask):
    enlarged = segment_scan(heads[0].scan.apply_affine(np.diag([1.1, 1.1, 1.1, 1])))
    ratios = compute_jacobians(enlarged, template) / compute_jacobians(segmentations[0], template)
    assert np.median(ratios[template_brain_mask]) == pytest.approx(1.331, rel=0.005)
    assert np.percentile(np.abs(ratios[template_brain_mask] / 1.331 - 1), 95) < 0.05


def test_registration_recovers_anatomical_correspondence(heads, registrations, template, template_brain_mask):
    def compute_mean_error(registration_pair):
        first, second = (
            head.to_atlas(compute_deformation(registration, template).values[template_brain_mask])
            for head, registration in zip(heads[:2], registration_pair, strict=True)
        )
        return np.linalg.norm(first - second, axis=-1).mean()

    affine_only = [replace(registration, velocity=registration.velocity * 0) for registration in registrations[:2]]
    assert compute_mean_error(registrations[:2]) < min(0.4 * compute_mean_error(affine_only), 1)


def test_stored_velocity_reproduces_deformation(registrations, template):
    stored = Registration(registrations[0].velocity.copy(), registrations[0].affine, {})
    expected = compute_deformation(registrations[0], template)
    np.testing.assert_array_equal(compute_deformation(stored, template).values, expected.values)


def test_enlarged_ventricles_are_registered_without_folds(template):
    typical, enlarged = (segment_scan(simulate_head(Anatomy(7, ventricles=size), voxel_mm=2.5).scan) for size in (1, 4))
    registration = register_to_template(enlarged, template)
    x, y, z = np.moveaxis(template.grid.compute_coordinates(), -1, 0)
    is_central = (np.abs(x) < 30) & (y > -45) & (y < 30) & (z > 8) & (z < 30)
    is_ventricle = is_central & (template.get_tissue_map("csf").values > 0.7)
    assert compute_min_determinants(registration.get_displacement(template)).min() > 0
    typical_volume, enlarged_volume = (
        compute_jacobians(segmentation, template)[is_ventricle].sum() for segmentation in (typical, enlarged)
    )
    assert 3 < enlarged_volume / typical_volume < 5
    warped_csf = compute_feature_map("tissue", enlarged, registration, template).values[..., 2]
    assert (warped_csf[is_central] > 0.7).sum() == pytest.approx(is_ventricle.sum(), rel=0.25)


@pytest.mark.parametrize("field_name", ["cavities", "user_lesions"])
def test_lesions_have_no_weight_in_registration_or_template(segmentations, registrations, template, field_name):
    intact, maps = segmentations[0], segmentations[0].maps
    lesion = Region((30, -20, 30), 22)
    is_lesion = lesion.contains(maps.grid.apply_affine(np.linalg.inv(intact.affine)).compute_coordinates())
    damaged_values = np.where(is_lesion[..., None], np.array([0, 0, 255, 40], np.uint8), maps.values)
    unmasked = replace(intact, maps=Volume(damaged_values, maps.grid))
    masked = replace(unmasked, **{field_name: Volume(is_lesion * np.uint8(255), maps.grid)})
    distance_mm = lesion.compute_signed_distance(template.grid.compute_coordinates())

    def compute_mean_error(registration):
        actual, expected = (compute_deformation(each, template).values for each in (registration, registrations[0]))
        return np.linalg.norm(actual - expected, axis=-1)[distance_mm < 5].mean()

    registration = register_to_template(masked, template)
    assert compute_mean_error(registration) < min(0.3 * compute_mean_error(register_to_template(unmasked, template)), 1)
    # The features still show the lesion.
    assert compute_feature_map("tissue", masked, registration, template).values[distance_mm < -6, 2].min() > 0.95

    initial = initialize_template(template.voxel_mm)
    masked_sums, other_sums = (compute_template_contribution(s, initial, None)[1] for s in (masked, segmentations[1]))
    actual, expected = (update_template(initial, sums).maps.values for sums in (masked_sums + other_sums, other_sums))
    np.testing.assert_allclose(actual[distance_mm < -2], expected[distance_mm < -2], atol=1e-3)
