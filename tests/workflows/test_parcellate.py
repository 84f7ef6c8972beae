import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from megamorph import MegamorphError, Study


@pytest.fixture(scope="module")
def atlas_frame(finished_small_study, cohort_frame, tmp_path_factory):
    """Three of the study's four scans, with their built-in labels."""
    directory = tmp_path_factory.mktemp("atlases")
    finished_small_study.export("labels", directory)
    frame = cohort_frame[1:4][["participant_id", "path"]]
    return frame.assign(labels=[str(directory / f"{name}_labels.nii.gz") for name in frame["participant_id"]])


@pytest.fixture(scope="module")
def parcellated_study(finished_small_study, atlas_frame, write_tsv, tmp_path_factory):
    study = Study(shutil.copytree(finished_small_study.store.location, tmp_path_factory.mktemp("fused") / "s.zarr"))
    label_names = Path(atlas_frame["labels"].iloc[0]).with_name("labels.tsv")
    result = study.parcellate(write_tsv(atlas_frame), name="mine", label_names=label_names)
    assert [scan["state"] for scan in result["scans"]] == ["done"] * 4
    return study


@pytest.fixture
def fused_study(parcellated_study, tmp_path):
    return Study(shutil.copytree(parcellated_study.store.location, tmp_path / "fused.zarr"))


def list_files(study):
    return {path: path.stat().st_mtime_ns for path in Path(study.store.location).rglob("*") if path.is_file()}


def test_exports_have_the_atlases_labels_on_the_scans_grid(parcellated_study, atlas_frame, cohort_frame, tmp_path):
    scan_id, path = cohort_frame.iloc[0][["participant_id", "path"]]
    builtin_directory = Path(atlas_frame["labels"].iloc[0]).parent
    for kind in ("labels", "volumes"):
        parcellated_study.export(kind, tmp_path, parcellation="mine")
    image = nib.load(tmp_path / f"{scan_id}_labels.nii.gz")
    np.testing.assert_allclose(image.affine, nib.load(path).affine, atol=1e-4)
    actual, expected = image.get_fdata(), nib.load(builtin_directory / f"{scan_id}_labels.nii.gz").get_fdata()
    assert (actual == expected)[expected > 0].mean() > 0.7
    assert pd.read_csv(tmp_path / "labels.tsv", sep="\t", index_col="index")["name"][17] == "Left-Hippocampus"
    volumes = pd.read_csv(tmp_path / "volumes.tsv", sep="\t", index_col="id")
    assert volumes["Left-Thalamus"][scan_id] == pytest.approx((actual == 10).sum() * 4**3 / 1000, rel=1e-3)


def test_rerun_with_reordered_atlases_computes_nothing(fused_study, atlas_frame, write_tsv):
    def list_results():
        return {path: time for path, time in list_files(fused_study).items() if path.name.startswith("c.")}

    expected = list_results()
    fused_study.parcellate(write_tsv(atlas_frame[::-1]), name="mine")
    assert list_results() == expected


@pytest.mark.slow
def test_other_atlases_make_earlier_labels_stale(fused_study, atlas_frame, cohort_frame, write_tsv, tmp_path):
    # The first atlas is not a scan of the study, and is registered from its file.
    atlas = atlas_frame[:1].assign(mask=atlas_frame["labels"].iloc[0])
    scan_id = cohort_frame["participant_id"][0]
    fused_study.parcellate(write_tsv(atlas), name="mine", where=f"participant_id == '{scan_id}'")
    fused_study.export("volumes", tmp_path, parcellation="mine")
    volumes = pd.read_csv(tmp_path / "volumes.tsv", sep="\t", index_col="id")["Left-Thalamus"]
    assert volumes.dropna().index.tolist() == [scan_id]
    assert len([path for path in list_files(fused_study) if path.parent.name == "summary"]) == 1


def test_unusable_atlas_is_named_and_replaces_nothing(fused_study, atlas_frame, write_tsv, tmp_path):
    frame = atlas_frame.assign(labels=[*atlas_frame["labels"][:2], atlas_frame["path"].iloc[2]])
    with pytest.raises(MegamorphError, match=f"{frame['participant_id'].iloc[2]}.*one integer for each region"):
        fused_study.parcellate(write_tsv(frame), name="mine")
    with pytest.raises(MegamorphError, match="has no labels"):
        fused_study.parcellate(write_tsv(frame.drop(columns="labels")), name="mine")
    assert len(fused_study.export("labels", tmp_path / "labels", parcellation="mine")) == 5


def test_damaged_labels_are_found_and_recomputed(fused_study, atlas_frame, write_tsv):
    (chunk,) = Path(fused_study.store.location, "parcellations/mine/0").rglob("c.*")
    expected = chunk.read_bytes()
    chunk.unlink()
    assert [item["what"] for item in fused_study.verify()] == ["parcellations/mine/0"]
    fused_study.parcellate(write_tsv(atlas_frame), name="mine")
    assert chunk.read_bytes() == expected


def test_remove_and_drop_delete_labels_and_atlases(fused_study, atlas_frame, tmp_path):
    def count_files(pattern):
        return len(list(Path(fused_study.store.location).glob(pattern)))

    fused_study.remove(atlas_frame["participant_id"].iloc[0])
    assert (count_files("parcellations/mine/*/zarr.json"), count_files("atlases/*/*/images/zarr.json")) == (3, 2)
    fused_study.drop("mine")
    assert count_files("parcellations/mine/*/zarr.json") == count_files("atlases/**/zarr.json") == 0
    with pytest.raises(MegamorphError, match="has no `parcellation='mine'`"):
        fused_study.export("volumes", tmp_path, parcellation="mine")
