from dataclasses import replace

import numpy as np
import pytest
from nibabel import orientations

from megamorph.anatomy.features import registry
from megamorph.anatomy.features.extraction import (
    compute_feature_map,
    compute_feature_vectors,
    unflatten_feature_vector,
)
from megamorph.anatomy.registration.nonlinear import register_to_template
from megamorph.anatomy.segmentation.tissue_maps import segment_scan
from megamorph.geometry import Grid, Volume
from megamorph.geometry.smoothing import smooth_volume
from megamorph.simulate import Anatomy, Region, simulate_head


def test_modulation_preserves_tissue_volumes(segmentations, registrations, template):
    modulated = compute_feature_map("modulated", segmentations[1], registrations[1], template)
    volumes_ml = modulated.values.sum(axis=(0, 1, 2), dtype=float) * modulated.grid.voxel_mm3 / 1000
    np.testing.assert_allclose(volumes_ml, list(segmentations[1].compute_volumes().values())[:3], rtol=0.01)


def test_intensity_residual_measures_dark_white_matter(segmentations, registrations, template):
    segmentation, darkening = segmentations[0], 30
    values = segmentation.maps.values.copy()
    values[values[..., 1] > 230, 3] -= darkening
    baseline, darkened = (
        compute_feature_map("intensity_residual", each, registrations[0], template).values
        for each in (segmentation, replace(segmentation, maps=Volume(values, segmentation.maps.grid)))
    )
    gm, wm, _ = np.moveaxis(compute_feature_map("tissue", segmentation, registrations[0], template).values, -1, 0)
    assert [np.median(baseline[tissue > 0.95]) for tissue in (gm, wm)] == pytest.approx([0, 0], abs=0.02)
    assert np.median(darkened[wm > 0.95]) == pytest.approx(-darkening / 255, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("axis_codes", [("L", "A", "S"), ("P", "I", "L"), ("S", "R", "P")])
def test_features_are_invariant_to_axis_order(template, axis_codes):
    lesion_center = (-30, -15, 30)
    scan = simulate_head(Anatomy(8, lesions=(Region(lesion_center, 10),)), voxel_mm=3).scan
    transform = orientations.ornt_transform(orientations.axcodes2ornt("RAS"), orientations.axcodes2ornt(axis_codes))
    values = np.ascontiguousarray(orientations.apply_orientation(scan.values, transform))
    affine = scan.grid.affine @ orientations.inv_ornt_aff(transform, scan.grid.shape)
    vectors = []
    for image in (scan, Volume(values, Grid(values.shape, affine))):
        segmentation = segment_scan(image)
        registration = register_to_template(segmentation, template)
        vectors.append(compute_feature_vectors(segmentation, registration, template, ["momentum_8mm"])["momentum_8mm"])
    assert np.corrcoef(vectors)[0, 1] > 0.98
    momentum = unflatten_feature_vector("momentum_8mm", vectors[1], template)
    peak_index = np.unravel_index(np.linalg.norm(momentum.values, axis=-1).argmax(), momentum.grid.shape)
    np.testing.assert_allclose(momentum.grid.to_world(peak_index), lesion_center, atol=8)


def test_new_feature_needs_only_a_spec(monkeypatch, segmentations, registrations, template):
    spec = registry.MapFeatureSpec(
        name="signed_growth",
        title="signed growth",
        description="the Jacobian and its negative",
        channels=("positive", "negative"),
        compute=lambda scan: scan.make_map(scan.compute_jacobians() * [1, -1]),
        default_fwhms="largest",
    )
    monkeypatch.setitem(registry.FEATURE_SPECS, spec.name, spec)
    monkeypatch.setitem(registry.MAP_FEATURE_SPECS, spec.name, spec)
    inputs = segmentations[0], registrations[0], template
    jacobians = compute_feature_map("jacobian", *inputs)
    expected = Volume(np.stack([jacobians.values, -jacobians.values], axis=-1), jacobians.grid)

    assert registry.list_default_feature_sets([4, 6])[-1] == "signed_growth_6mm"
    np.testing.assert_array_equal(compute_feature_map(spec.name, *inputs).values, expected.values)
    (vector,) = compute_feature_vectors(*inputs, ["signed_growth_6mm"]).values()
    image = unflatten_feature_vector("signed_growth_6mm", vector, template)
    is_stored = image.values[..., 0] != 0
    assert 2 * is_stored.sum() == len(vector)
    np.testing.assert_allclose(image.values[is_stored], smooth_volume(expected, 6, image.grid).values[is_stored], 1e-5)
