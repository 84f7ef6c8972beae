"""The analyses of regional and vertexwise measures, and their saved models."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csgraph

from megamorph import load_model
from megamorph.anatomy.morphometry.vertex_values import load_vertex_layout
from megamorph.simulate.cohort import REGIONS
from megamorph.stats.glm.tfce import compute_cluster_statistics
from megamorph.stats.masker import VertexMasker


def test_clusters_are_the_connected_components_of_the_mesh():
    layout = load_vertex_layout("structures")
    masker = VertexMasker.from_layout(layout)
    masker = masker.select_columns(np.arange(len(masker)) % 7 > 0)
    statistic = np.random.default_rng(0).uniform(0, 2, len(masker))
    clusters = compute_cluster_statistics(statistic, masker.neighbor_indices, 1)
    vertex_indices = masker.voxel_indices[statistic > 1]
    _, labels = csgraph.connected_components(layout.mesh.compute_adjacency()[vertex_indices][:, vertex_indices])
    expected_mass = np.bincount(labels, statistic[statistic > 1] - 1)[labels]
    np.testing.assert_allclose(clusters.mass[statistic > 1], expected_mass, atol=1e-4)


def test_vbm_of_thickness_finds_the_thinned_lobe(study, tmp_path):
    result = study.vbm("diagnosis", tmp_path / "out", features="thickness", permutations=99)
    peak = result.tables["peaks"].iloc[0]
    assert (peak["map"], peak["t"] < 0, peak["p_tfce"] <= 0.05, peak["mm2"] > 100) == ("lh", True, True, True)
    assert np.linalg.norm(peak[["x", "y", "z"]].to_numpy(float) - REGIONS[0].centre) < REGIONS[0].radius_mm
    assert peak["atlas"].startswith("ctx-lh-")
    assert "intracranial" not in result.summary[0]
    vertices = nib.load(tmp_path / "out/lh.surf.gii").agg_data("pointset")
    t_values = nib.load(tmp_path / "out/lh_t.func.gii").agg_data()
    assert REGIONS[0].contains(vertices[t_values.argmin()])
    assert not nib.load(tmp_path / "out/rh_t_tfce.func.gii").agg_data().any()


def test_builtin_parcellation_names_the_peaks_of_voxels(study):
    peak = study.vbm("diagnosis", tissues=["gm"], permutations=99, tfce=False).tables["peaks"].iloc[0]
    assert peak["atlas"] in {f"ctx-lh-{name}" for name in ("superiortemporal", "middletemporal", "insula")}


@pytest.mark.slow
def test_saved_model_measures_a_raw_scan_as_the_study_does(study, cohort_frame, write_tsv, tmp_path):
    features = ["regional_volumes", "regional_thickness", "thickness_10mm", "structure_shape"]
    study.fit("age", features=features, folds=2, save=tmp_path / "age.model")
    model = load_model(tmp_path / "age.model")
    expected = model.predict(study.store.location)["prediction"][:1]
    np.testing.assert_allclose(model.predict(write_tsv(cohort_frame[:1]))["prediction"], expected, atol=0.05)
    study.store.delete_object("records/measure/0")
    actual = model.predict(study.store.location, where="participant_id == 'sub-001'")["prediction"]
    np.testing.assert_allclose(actual, expected, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("features", ["regional_thickness", "structure_shape"])
def test_other_analyses_take_the_measures(study, features, tmp_path):
    options = {"features": features, "site": "none"}
    normative = study.normative(None, tmp_path / "norms", **options)
    network = study.network("diagnosis", permutations=99, **options)
    study.cluster(clusters=2, **options)
    harmonized_path, *_ = study.harmonise(tmp_path / "harmonized", features=[features])
    if features == "regional_thickness":
        assert "lh_insula_thickness" in normative.tables["regional_z"]
        assert "lh_insula_thickness" in pd.read_csv(harmonized_path, sep="\t")
    else:
        assert "Left-Hippocampus" in normative.tables["regional_z"]
        assert (tmp_path / "norms/z/sub-001_Left-Hippocampus_z.func.gii").exists()
        assert harmonized_path.endswith("sub-001_Left-Thalamus_structure_shape.func.gii")
        assert "mm2" in network.tables["regions"]
