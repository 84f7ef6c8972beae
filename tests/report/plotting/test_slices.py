import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from megamorph.anatomy.atlas import compute_brain_distance
from megamorph.anatomy.segmentation.tissue_maps import segment_scan
from megamorph.geometry import Volume
from megamorph.geometry.interpolation import resample_scalar_volume
from megamorph.report.plotting.slices import render_scan_slices
from megamorph.simulate import Anatomy, Region, simulate_head


@pytest.fixture(scope="module")
def head():
    return simulate_head(Anatomy(lesions=(Region((-35, -16, 12), 20),)), voxel_mm=3)


@pytest.fixture(scope="module")
def segmentation(head):
    return segment_scan(head.scan)


def decode_grayscale(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("L"), float)


@pytest.mark.parametrize("atlas_fit", [None, 0.2, 0.9], ids=["unsegmented", "misaligned", "aligned"])
def test_slices_are_independent_of_face_and_skin(head, segmentation, atlas_fit):
    is_far_from_brain = (
        resample_scalar_volume(compute_brain_distance(), head.scan.grid.apply_affine(head.pose)).values > 16
    )
    is_face = is_far_from_brain & (head.scan.grid.compute_coordinates()[..., 1] > 70)
    is_skin = (is_far_from_brain if atlas_fit == 0.9 else is_face) & (head.scan.values > 1.5 * head.scan.values.mean())
    assert is_skin.sum() > 1000
    # Shuffling preserves the center and the mean intensity of the head.
    shuffled_values = head.scan.values.copy()
    shuffled_values[is_skin] = np.random.default_rng(0).permutation(shuffled_values[is_skin])
    # This misalignment would put the atlas's brain on the face.
    affine = segmentation.affine + (np.outer([0, 60, -40, 0], [0, 0, 0, 1]) if atlas_fit == 0.2 else 0)
    modified_segmentation = atlas_fit and replace(segmentation, affine=affine, quality={"fit": atlas_fit})
    original_image = decode_grayscale(render_scan_slices(head.scan, modified_segmentation))
    shuffled_image = decode_grayscale(
        render_scan_slices(Volume(shuffled_values, head.scan.grid), modified_segmentation)
    )
    assert original_image.max() > 200
    assert np.abs(original_image - shuffled_image).max() < 30


def test_left_lesion_is_shown_on_left_for_either_voxel_order(head, segmentation):
    flip = np.diag([-1.0, 1, 1, 1])
    flip[0, 3] = head.scan.grid.shape[0] - 1
    flipped_scan = Volume(head.scan.values[::-1], replace(head.scan.grid, affine=head.scan.grid.affine @ flip))
    for scan in (head.scan, flipped_scan):
        axial_slice = decode_grayscale(render_scan_slices(scan, segmentation, pixel_mm=2))[:, 102 + 84 : 102 + 168]
        assert axial_slice[44:52, 21:28].mean() < 0.5 * axial_slice[44:52, -28:-21].mean()
