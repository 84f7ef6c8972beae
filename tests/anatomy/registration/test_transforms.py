import numpy as np
import pytest

from megamorph.anatomy.registration.transforms import (
    apply_transform,
    compute_coordinate_map,
    compute_deformation,
    register_atlas,
)
from megamorph.geometry.interpolation import resample_scalar_volume


def test_register_atlas_recovers_mni_coordinates(heads, registrations, template, template_brain_mask):
    expected = heads[0].to_atlas(compute_deformation(registrations[0], template).values[template_brain_mask])
    actual = compute_coordinate_map(template, register_atlas(template), None, template.grid).values[template_brain_mask]
    assert np.linalg.norm(actual - expected, axis=-1).mean() < 1.5


def test_transform_between_scans_aligns_tissue_and_modulation_preserves_volume(heads, registrations, template):
    wm, grid = heads[0].tissue("wm"), heads[1].scan.grid
    warped = apply_transform(wm, template, registrations[0], registrations[1], grid).values
    unregistered = resample_scalar_volume(wm, grid).values
    expected = heads[1].tissue("wm").values
    assert np.abs(warped - expected).sum() < 0.35 * np.abs(unregistered - expected).sum()
    modulated = apply_transform(wm, template, registrations[0], registrations[1], grid, modulate=True).values
    assert modulated.sum() * grid.voxel_mm3 / 1000 == pytest.approx(heads[0].volumes()["wm"], rel=0.01)
