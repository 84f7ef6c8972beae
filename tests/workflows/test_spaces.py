"""Warps between spaces, and the exports that depend on them."""

import os
import shutil
import subprocess
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

import megamorph
from megamorph import Study
from megamorph.anatomy.atlas import load_atlas_map
from megamorph.geometry import Grid, Volume
from megamorph.io.images.write import to_nifti_image
from megamorph.pipeline.feature_sets import get_default_feature_names, get_feature_set
from megamorph.simulate import Anatomy, Scanner, simulate_head
from megamorph.workflows.spaces import compute_column_mask

ANTS_SCRIPT = """
import sys, ants
fixed, moving, output, *transforms = sys.argv[1:]
ants.image_write(ants.apply_transforms(ants.image_read(fixed), ants.image_read(moving), transforms), output)
"""


def read_values(image):
    return np.asarray((image if isinstance(image, nib.Nifti1Image) else nib.load(image)).dataobj, np.float32)


def integrate_ml(image):
    return read_values(image).sum() * abs(np.linalg.det(image.affine)) / 1000


def get_world_coordinates(image):
    return nib.affines.apply_affine(image.affine, np.moveaxis(np.indices(image.shape[:3]), 0, -1))


def sample_image(image, points):
    voxels = nib.affines.apply_affine(np.linalg.inv(image.affine), points)
    return ndimage.map_coordinates(read_values(image), np.moveaxis(voxels, -1, 0), order=1)


@pytest.fixture(scope="module")
def head():
    return simulate_head(Anatomy(77), Scanner(tilt_degrees=(12, -5, 8), shift_mm=(9, -14, 20)), voxel_mm=3)


@pytest.fixture(scope="module")
def head_study(finished_study, head, run_stages, tmp_path_factory):
    """A study of `head`, which is saved beside it as head.nii.gz with swapped and flipped axes."""
    directory = tmp_path_factory.mktemp("spaces")
    nib.save(head.to_nifti().as_reoriented([[1, -1], [2, 1], [0, -1]]), directory / "head.nii.gz")
    return run_stages(Study(directory / "study"), directory / "head.nii.gz", template=finished_study.store.location)


@pytest.fixture(scope="module")
def export_directory(head_study):
    """The directory with head.nii.gz and the images that `head_study` exports."""
    directory = head_study.store.directory.parent
    for kind in ("tissues", "deformation", "transforms", "template", "jacobian", "modulated"):
        head_study.export(kind, directory)
    return directory


def test_tissues_are_exported_on_original_grid(head_study, export_directory, head):
    scan, gray_matter = nib.load(export_directory / "head.nii.gz"), nib.load(export_directory / "head_gm.nii.gz")
    assert gray_matter.shape == scan.shape
    np.testing.assert_allclose(gray_matter.affine, scan.affine, atol=1e-4)
    assert integrate_ml(gray_matter) == pytest.approx(head_study.volumes().loc["head", "gm"], rel=1e-3)
    true_mask = sample_image(to_nifti_image(head.tissue("mask")), get_world_coordinates(scan)) > 0.5
    mask = read_values(export_directory / "head_mask.nii.gz") > 0
    assert 2 * (true_mask & mask).sum() / (true_mask.sum() + mask.sum()) > 0.93


def test_deformation_holds_scan_coordinates(head_study, export_directory):
    deformation = read_values(export_directory / "head_deformation.nii.gz")
    white_matter = nib.load(export_directory / "head_wm.nii.gz")
    warped = sample_image(white_matter, deformation)
    assert np.corrcoef(warped.ravel(), read_values(export_directory / "template_wm.nii.gz").ravel())[0, 1] > 0.9
    np.testing.assert_allclose(read_values(head_study.warp(white_matter, "head", "template")), warped, atol=1e-3)
    determinant = np.linalg.det(np.stack(np.gradient(deformation, 4, axis=(0, 1, 2)), axis=-1))
    jacobian = read_values(export_directory / "head_jacobian.nii.gz")
    assert np.median(abs(jacobian / determinant - 1)[warped > 0.5]) < 0.03


@pytest.mark.parametrize("space", ["template", "mni"])
def test_modulation_preserves_volume_and_labels_round_trip(head_study, export_directory, cli, tmp_path, space):
    mask, warped, restored = export_directory / "head_mask.nii.gz", tmp_path / "warped.nii", tmp_path / "back.nii.gz"
    assert cli("warp", head_study, mask, "--from", "head", "--to", space, "--modulate", "--out", warped).exit_code == 0
    assert integrate_ml(nib.load(warped)) == pytest.approx(integrate_ml(nib.load(mask)), rel=0.02)
    cli("warp", head_study, mask, "--from", "head", "--to", space, "--labels", "--out", warped)
    cli("warp", head_study, warped, "--from", space, "--to", "head", "--labels", "--out", restored)
    assert nib.load(restored).get_data_dtype() == np.uint8
    assert (read_values(restored) != read_values(mask)).sum() < 0.06 * read_values(mask).sum()


def test_mni_coordinates_match_simulation(head_study, export_directory, head):
    white_matter = nib.load(export_directory / "template_wm.nii.gz")
    mask = read_values(white_matter) > 0.5
    actual = head_study.mni_coordinates(get_world_coordinates(white_matter)[mask])
    expected = head.to_atlas(read_values(export_directory / "head_deformation.nii.gz")[mask])
    assert np.linalg.norm(actual - expected, axis=1).mean() < 3


def test_mni_mask_selects_t1_feature_columns(finished_study):
    grid, snapshot = Grid.from_center(60, 4), finished_study.context.read_snapshot()
    name = next(name for name in get_default_feature_names(snapshot) if name.endswith("mm"))
    left_mask = to_nifti_image(Volume(grid.compute_coordinates()[..., 0] < -20, grid))
    column_mask = compute_column_mask(finished_study.context, name, left_mask)
    image = get_feature_set(name, {}).to_image(column_mask.astype(np.float32), snapshot.read_template())
    assert 0.2 < column_mask.mean() < 0.45
    assert image.grid.compute_coordinates()[image.values.any(axis=-1), 0].max() < -10


def test_regional_volumes_match_atlas_and_sum_to_total(head_study, head, cli, tmp_path):
    grid = load_atlas_map("T1w").grid
    labels = np.where(grid.compute_coordinates()[..., 0] < -20, 7, 3).astype(np.int16)
    nib.save(to_nifti_image(Volume(labels, grid)), tmp_path / "atlas.nii")
    assert cli("export", head_study, "volumes", tmp_path, "--atlas", tmp_path / "atlas.nii").exit_code == 0
    volumes = pd.read_csv(tmp_path / "volumes.tsv", sep="\t", index_col="id").loc["head"]
    assert volumes["gm_3"] + volumes["gm_7"] == pytest.approx(volumes["gm"], rel=0.01)
    gray_matter = head.tissue("gm")
    is_left = head.to_atlas(gray_matter.grid.compute_coordinates())[..., 0] < -20
    left_fraction = gray_matter.values[is_left].sum() / gray_matter.values.sum()
    assert volumes["gm_7"] / volumes["gm"] == pytest.approx(left_fraction, abs=0.02)


def test_exported_kernel_is_labeled_by_scan_id(finished_study, cli, tmp_path):
    assert cli("export", finished_study, "kernel", tmp_path, "--where", "sex == F").exit_code == 0
    kernel = pd.read_csv(tmp_path / "kernel.tsv", sep="\t", index_col=0)
    female_ids = finished_study.phenotypes.query("sex == 'F'").index.tolist()
    assert kernel.index.tolist() == kernel.columns.tolist() == female_ids
    snapshot = finished_study.context.read_snapshot()
    vectors = snapshot.get_feature_rows("momentum_8mm", female_ids).read().astype(float)
    centered = vectors - snapshot.read_kernel_reference("momentum_8mm")
    np.testing.assert_allclose(kernel, centered @ centered.T, atol=1e-5 * kernel.max(axis=None))


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("export brains out", "no 'brains' to export"),
        ("export tissues head.nii.gz", "a file exists on that path"),
        ("export tissues out --width 8", "`--width` does not apply"),
        ("export volumes out --atlas head_gm.nii.gz", "one integer for each region"),
        ("warp head.nii.gz --from nobody --to mni --out x.nii", "no scan or participant 'nobody'"),
        ("warp absent.nii --from head --to mni --out x.nii", "missing"),
        ("warp head.nii.gz --from head --to mni --out x.png", "must end in .nii"),
    ],
)
def test_invalid_arguments_print_error(head_study, export_directory, cli, monkeypatch, command_line, message):
    monkeypatch.chdir(export_directory)
    command, *arguments = command_line.split()
    result = cli(command, head_study, *arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_scan_is_rejected_as_atlas_and_as_own_output(study, cohort_table, cli, tmp_path):
    scan = shutil.copy(cohort_table.parent / "scans/sub-001_T1w.nii.gz", tmp_path)
    assert "for each region" in cli("export", study, "volumes", tmp_path, "--atlas", scan).stderr
    assert "also an input" in cli("warp", study, scan, "--from", "sub-001", "--to", "mni", "--out", scan).stderr


@pytest.mark.slow
def test_pairwise_registration_recovers_deformation(head):
    fixed_head = simulate_head(Anatomy(78), Scanner(), voxel_mm=3)
    pair = megamorph.register(head.to_nifti(), fixed_head.to_nifti(), voxel=4)
    white_matter = fixed_head.tissue("wm")
    mask = white_matter.values > 0.5
    expected = head.from_atlas(fixed_head.to_atlas(white_matter.grid.compute_coordinates()[mask]))
    assert np.linalg.norm(read_values(pair.deformation)[mask] - expected, axis=1).mean() < 3
    warped = read_values(pair.warp(to_nifti_image(head.tissue("wm"))))
    assert np.corrcoef(warped.ravel(), white_matter.values.ravel())[0, 1] > 0.88
    assert (warped * read_values(pair.jacobian)).sum() * 27 / 1000 == pytest.approx(head.volumes()["wm"], rel=0.02)
    assert (pair.warped.shape, pair.inverse.warped.shape) == (fixed_head.scan.grid.shape, head.scan.grid.shape)


@pytest.mark.tools
@pytest.mark.parametrize(
    ("image", "source", "target", "transforms"),
    [
        ("head_gm", "head", "template", ["head_to_template"]),
        ("template_gm", "template", "head", ["head_from_template"]),
        ("head_gm", "head", "mni", ["template_to_mni", "head_to_template"]),
    ],
)
def test_ants_reproduces_warp(head_study, export_directory, tmp_path, image, source, target, transforms):
    actual, expected = tmp_path / "megamorph.nii", tmp_path / "ants.nii"
    moving, *fields = (export_directory / f"{name}.nii.gz" for name in (image, *transforms))
    nib.save(head_study.warp(moving, source, target), actual)
    python = Path(os.environ["MEGAMORPH_TOOLS"], "bin", "python")
    subprocess.run([python, "-c", ANTS_SCRIPT, actual, moving, expected, *fields], check=True)
    difference = abs(read_values(actual) - read_values(expected))
    assert read_values(actual).max() > 0.8
    if len(fields) == 1:
        assert difference.max() < 1e-3
    else:  # In a chain, ANTs interpolates the second field, whereas megamorph evaluates the deformation itself.
        assert difference[read_values(actual) > 0.1].mean() < 0.02
