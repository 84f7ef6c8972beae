"""Exports of labels, regional tables and surfaces."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from megamorph import MegamorphError
from megamorph.anatomy.morphometry.label_atlas import load_label_atlas
from megamorph.anatomy.morphometry.labels import CORTICAL_REGIONS, STRUCTURE_NAMES
from megamorph.io.images.write import to_nifti_image

FIRST_SCAN = "participant_id == 'sub-001'"


def export_table(study, kind, directory, **options):
    (path,) = study.export(kind, directory, **options)
    return pd.read_csv(path, sep="\t", index_col="id")


def test_tables_have_freesurfer_names_and_phenotypes(finished_study, tmp_path):
    volumes = export_table(finished_study, "volumes", tmp_path, phenotypes=True)
    assert volumes.columns[:7].tolist() == ["participant_id", "session_id", "state", "gm", "wm", "csf", "icv"]
    assert volumes["age"].tolist() == finished_study.phenotypes["age"].tolist()
    ventricles = volumes.filter(regex="Vent(ricle)?$").sum(axis=1)
    structures = volumes[list(STRUCTURE_NAMES.values())].sum(axis=1)
    np.testing.assert_allclose(structures - ventricles, volumes["gm"] + volumes["wm"], rtol=0.03)
    thickness = export_table(finished_study, "thickness", tmp_path)
    assert thickness.columns[3:].str.fullmatch(r"[lr]h_[a-z]+_thickness").sum() == len(thickness.columns) - 3 == 62
    assert thickness.iloc[:, 3:].mean(axis=1).corr(volumes["age"]) < -0.5
    with pytest.raises(MegamorphError, match="`phenotypes` does not apply"):
        finished_study.export("labels", tmp_path, phenotypes=True)


def test_labels_are_on_the_grid_of_the_file(finished_study, cohort_frame, tmp_path):
    finished_study.export("labels", tmp_path, where=FIRST_SCAN)
    image, scan = nib.load(tmp_path / "sub-001_labels.nii.gz"), nib.load(cohort_frame["path"][0])
    assert image.shape == scan.shape
    np.testing.assert_allclose(image.affine, scan.affine, atol=1e-4)
    names = pd.read_csv(tmp_path / "labels.tsv", sep="\t", index_col="index")["name"]
    assert (names[17], names[1002]) == ("Left-Hippocampus", "ctx-lh-caudalanteriorcingulate")
    labels = np.asarray(image.dataobj)
    expected_ml = finished_study.volumes().loc["sub-001", "Left-Cerebral-White-Matter"]
    assert (labels == 2).sum() * 0.064 == pytest.approx(expected_ml, rel=0.1)
    left_x, right_x = (nib.affines.apply_affine(image.affine, np.argwhere(labels == n))[:, 0].mean() for n in (17, 53))
    assert right_x - left_x > 35


def test_vertex_values_match_their_meshes_and_the_tables(finished_study, tmp_path):
    paths = finished_study.export("surfaces", tmp_path, where=FIRST_SCAN)
    assert len(paths) == 2 * 14 + 2
    for name, suffix in (("lh", "thickness"), ("Right-Hippocampus", "displacement")):
        vertices, faces = nib.load(tmp_path / f"template_{name}.surf.gii").agg_data(("pointset", "triangle"))
        assert len(nib.load(tmp_path / f"sub-001_{name}_{suffix}.shape.gii").agg_data()) == len(vertices) > faces.max()
    thickness = nib.load(tmp_path / "sub-001_lh_thickness.shape.gii").agg_data()
    labels = nib.load(tmp_path / "template_lh.label.gii")
    assert np.isnan(thickness[labels.agg_data() == 0]).all()
    assert labels.labeltable.get_labels_as_dict()[1028] == "ctx-lh-superiorfrontal"
    expected = export_table(finished_study, "thickness", tmp_path).loc["sub-001", "lh_superiorfrontal_thickness"]
    assert thickness[labels.agg_data() == 1028].mean() == pytest.approx(expected, rel=0.1)


def test_user_atlas_gives_named_whole_structures(finished_study, tmp_path):
    builtin = load_label_atlas().subsample_to_spacing(2)
    labels = np.select(
        [np.isin(builtin.values, CORTICAL_REGIONS), builtin.values == 4, builtin.values == 10], [1, 2, 3]
    )
    nib.Nifti1Image(labels.astype(np.uint8), to_nifti_image(builtin).affine).to_filename(tmp_path / "atlas.nii")
    (tmp_path / "atlas.csv").write_text("index,name\n1,cortex\n2,icv\n")
    (row,) = export_table(finished_study, "volumes", tmp_path, atlas=tmp_path / "atlas.nii", where=FIRST_SCAN).iloc
    assert row["region_icv"] == pytest.approx(row["csf_2"])
    assert row["region_3"] == pytest.approx(row["gm_3"] + row["wm_3"])
    expected_ml = finished_study.volumes().loc["sub-001"].filter(like="ctx-").sum()
    assert row["gm_1"] < 0.95 * expected_ml
    assert row["cortex"] == pytest.approx(expected_ml, rel=0.07)
