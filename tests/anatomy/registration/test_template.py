import numpy as np
import pytest

from megamorph.anatomy.registration.pairwise import build_template_serially
from megamorph.anatomy.segmentation.tissue_maps import segment_scan


def test_template_has_mean_shape_of_sample(registrations):
    velocities = np.array([registration.velocity for registration in registrations])
    assert np.abs(velocities.mean(axis=0)).mean() < 0.15 * np.abs(velocities).mean()


@pytest.mark.slow
def test_template_ignores_voxels_outside_field_of_view(heads, segmentations, template, template_brain_mask):
    scan = heads[0].scan
    first_slice = int(np.argmax(scan.grid.compute_coordinates()[0, 0, :, 2] > -28))
    truncated = segment_scan(scan.crop_to_box(np.array([0, 0, first_slice]), np.array(scan.grid.shape)))
    assert truncated.quality["coverage"] < 0.92
    rebuilt_template = build_template_serially([truncated, *segmentations[1:]], 3)
    is_cerebellum = template_brain_mask & (template.grid.compute_coordinates()[..., 2] < -35)
    expected = template.maps.values[is_cerebellum, :2].sum()
    assert rebuilt_template.maps.values[is_cerebellum, :2].sum() == pytest.approx(expected, rel=0.04)
