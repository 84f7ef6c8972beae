"""Accuracy on a subset of real scans that is small enough for CI. benchmarks/anatomy.py uses all of them."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from megamorph.anatomy.quality_control import find_qc_failures
from megamorph.anatomy.registration.nonlinear import register_to_template
from megamorph.anatomy.registration.pairwise import build_template_serially
from megamorph.anatomy.registration.transforms import apply_transform
from megamorph.anatomy.segmentation.tissue_maps import segment_scan
from megamorph.geometry import Volume
from megamorph.geometry.displacement import compute_min_determinants
from megamorph.geometry.interpolation import resample_scalar_volume
from megamorph.io.images.read import read_scan, read_volume

MICCAI_IDS = ("1000", "1002", "1004", "1119")


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def segment_file(path):
    return segment_scan(read_scan(path).volume)


@pytest.fixture(scope="module")
def miccai_segmentations(real_data):
    return {scan_id: segment_file(real_data / f"miccai/t1/{scan_id}.nii.gz") for scan_id in MICCAI_IDS}


def test_tissues_match_expert_labels(real_data, miccai_segmentations):
    scores = []
    for scan_id, segmentation in miccai_segmentations.items():
        labels = read_volume(real_data / f"miccai/tissues/{scan_id}.nii.gz")
        expected = resample_scalar_volume(labels, segmentation.maps.grid).values.round()
        gm, wm = (segmentation.get_tissue_map(name).values for name in ("gm", "wm"))
        classes = np.argmax([1 - gm - wm, gm, wm], axis=0)
        scores.append([compute_dice(classes == 1, expected == 2), compute_dice(classes == 2, expected == 3)])
    assert (np.mean(scores, axis=0) > [0.9, 0.91]).all()


def test_caudate_is_grey_matter_beside_small_and_large_ventricles(real_data, miccai_segmentations):
    for scan_id, segmentation in miccai_segmentations.items():
        labels = read_volume(real_data / f"miccai/labels/{scan_id}.nii.gz")
        caudate = resample_scalar_volume(Volume(np.isin(labels.values, (36, 37)), labels.grid), segmentation.maps.grid)
        assert segmentation.get_tissue_map("gm").values[caudate.values > 0.5].mean() > 0.72, scan_id


def test_registration_aligns_expert_labels_without_folds(real_data, miccai_segmentations):
    template = build_template_serially(list(miccai_segmentations.values()), 1.5)
    warped_labels = []
    for scan_id, segmentation in miccai_segmentations.items():
        registration = register_to_template(segmentation, template)
        assert compute_min_determinants(registration.get_displacement(template)).min() > 0
        labels = read_volume(real_data / f"miccai/labels/{scan_id}.nii.gz")
        warped = apply_transform(labels, template, registration, None, template.grid, is_label_image=True)
        warped_labels.append(warped.values.astype(int).ravel())

    def count_labels(labels):
        return np.bincount(labels, minlength=256)

    common = np.flatnonzero(np.min([count_labels(labels) for labels in warped_labels], axis=0) > 30)[1:]
    scores = [
        2 * count_labels(first[first == second])[common] / (count_labels(first) + count_labels(second))[common]
        for first, second in combinations(warped_labels, 2)
    ]
    assert np.mean(scores) > 0.615  # These four scans include an elderly one, and overlap less than all twelve do.


def test_intracranial_mask_matches_labels_and_stripping_preserves_volumes(real_data):
    for path in sorted((real_data / "ixi/labels").iterdir())[1::6]:
        scan, labels = read_scan(real_data / "ixi/t1" / path.name).volume, read_volume(path)
        expected_mask = resample_scalar_volume(Volume(labels.values > 0, labels.grid), scan.grid).values > 0.5
        whole_head, stripped = segment_scan(scan), segment_scan(Volume(scan.values * expected_mask, scan.grid))
        actual_mask = resample_scalar_volume(whole_head.get_tissue_map("mask"), scan.grid).values > 0.5
        assert compute_dice(actual_mask, expected_mask) > 0.95
        for tissue in ("gm", "wm"):
            assert stripped.compute_volumes()[tissue] == pytest.approx(whole_head.compute_volumes()[tissue], rel=0.02)


def test_volumes_are_reproducible_across_rescans(real_data):
    for _, visits in pd.read_csv(real_data / "miccai/rescans.tsv", sep="\t").groupby("participant_id"):
        first, second = (segment_file(real_data / "miccai" / path).compute_volumes() for path in visits.path)
        for name in ("gm", "wm", "icv"):
            assert first[name] == pytest.approx(second[name], rel=0.015)


@pytest.mark.parametrize(("directory", "is_usable"), [("heads", True), ("ds002748/t1", True), ("not-usable", False)])
def test_qc_separates_usable_from_unusable_scans(real_data, directory, is_usable):
    paths = sorted((real_data / directory).glob("*.nii.gz"))
    assert len(paths) >= 3
    for path in paths:
        assert (find_qc_failures(segment_file(path).quality) == []) == is_usable, path.name
