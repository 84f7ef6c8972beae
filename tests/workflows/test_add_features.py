import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from megamorph import MegamorphError, Study
from megamorph.anatomy.registration.coregistration import coregister_image
from megamorph.exceptions import ScanError
from megamorph.geometry import Grid, Volume
from megamorph.geometry.grid import transform_points
from megamorph.io.images.write import to_nifti_image
from megamorph.pipeline.feature_sets import get_feature_set
from megamorph.pipeline.table_features import compute_row_features, read_prediction_rows
from megamorph.workflows.cohort.selection import select_cohort
from megamorph.workflows.preprocess import update_kernels
from megamorph.workflows.spaces import compute_column_mask

MEASURES = pd.DataFrame(
    {
        "participant_id": ["a", "b", "c", "d"],
        "age": [20, 30, 40, 50],
        "lh_thickness": [2.5, 2.25, -9999, np.nan],
        "rh_thickness": [2.0, 2.75, 3.0, np.nan],
        "apoe": ["e3/e4", "e4/e4", "e3/e3", None],
    }
)
SLICE_GRID = Grid.from_center((6, 8, 1), 10)
SLICE_TABLE = {"id": range(5), "gm": [f"{index}.nii" for index in range(5)]}


@pytest.fixture
def new_study(tmp_path):
    return Study(tmp_path / "new.zarr")


@pytest.fixture
def write_csv(tmp_path):
    def write_table(columns, name="table.csv"):
        pd.DataFrame(columns).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return write_table


@pytest.fixture
def slices(tmp_path):
    """The values of the five files in SLICE_TABLE. The first is saved with swapped and flipped axes."""
    values = np.random.default_rng(0).random((5, *SLICE_GRID.shape), np.float32)
    for index, slice_values in enumerate(values):
        image = to_nifti_image(Volume(slice_values, SLICE_GRID))
        nib.save(image.as_reoriented([[1, -1], [0, 1], [2, 1]]) if index == 0 else image, tmp_path / f"{index}.nii")
    return values


def read_features(study, name):
    snapshot = study.context.read_snapshot()
    scan_ids = snapshot.list_scans_with_feature(name)
    return pd.DataFrame(snapshot.get_feature_rows(name, scan_ids).read(), scan_ids)


def get_descriptions(study):
    return study.context.read_snapshot().feature_set_descriptions


def compute_prediction_vectors(source, study, name, template=None):
    """Return the vectors that `predict` would compute from `source` for the study's feature set `name`."""
    descriptions = {name: get_descriptions(study)[name]}
    rows = read_prediction_rows(source, descriptions).frame.to_dict("index").values()
    return [compute_row_features(row, [name], descriptions, template).vectors[name] for row in rows]


def get_states(result):
    return {scan["id"]: scan["state"] for scan in result["scans"]}


def simulate_pet(segmentation, degrees, shift_mm, left_gain=1.0):
    """Return blurred, noisy uptake in a scanner with another origin, and the true affine from the T1 scan's space."""
    affine = nib.affines.from_matvec(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix(), shift_mm)
    grid = segmentation.maps.grid
    uptake = 4 * segmentation.get_tissue_map("gm").values + segmentation.get_tissue_map("wm").values
    uptake *= np.where(grid.compute_coordinates()[..., 0] < grid.center[0], left_gain, 1)
    pet_grid = Grid.from_center((64, 64, 56), 4, transform_points(affine, grid.center))
    voxels = transform_points(grid.inverse_affine @ np.linalg.inv(affine), pet_grid.compute_coordinates())
    values = ndimage.gaussian_filter(ndimage.map_coordinates(uptake, np.moveaxis(voxels, -1, 0), order=1), 0.6)
    return Volume(values + np.random.default_rng(0).normal(0, 0.1, values.shape).astype(np.float32), pet_grid), affine


def test_add_creates_study_from_measures_and_genotypes(new_study, write_csv, cli):
    result = cli(
        "add", write_csv(MEASURES), new_study, "--name", "m", "--measures", "*_THICKNESS", "--measures", "apoe"
    )
    assert result.exit_code == 0
    assert "no value for m: d" in result.stderr
    expected = [[2.5, 2, 1, 1], [2.25, 2.75, 0, 2], [np.nan, 3, 2, 0]]
    np.testing.assert_array_equal(read_features(new_study, "m"), expected)
    cohort = select_cohort(new_study.context)
    assert cohort.table.columns.tolist() == ["participant_id", "session_id", "age"]
    assert (cohort.features, list(cohort.excluded)) == (["m"], ["d"])


def test_prediction_matches_measures_by_name(new_study, write_csv):
    new_study.add(write_csv(MEASURES), name="m", measures=["*thickness", "apoe"])
    reordered = write_csv(MEASURES.iloc[1:3, ::-1].rename(columns=str.upper))
    vectors = compute_prediction_vectors(reordered, new_study, "m")
    np.testing.assert_array_equal(vectors, read_features(new_study, "m")[1:])
    for table, message in (
        (MEASURES.drop(columns="rh_thickness"), "no column 'rh_thickness'"),
        (MEASURES.assign(apoe="e2/e3"), "alleles 3, 4"),
        (MEASURES.assign(lh_thickness="thin"), "must contain numbers"),
    ):
        with pytest.raises(MegamorphError, match=message):
            compute_prediction_vectors(write_csv(table), new_study, "m")


def test_prediction_reuses_id_column(new_study, write_csv):
    custom_id_table = write_csv(MEASURES.rename(columns={"participant_id": "code"}), "coded.csv")
    new_study.add(custom_id_table, name="m", measures="age", id="code")
    for table in (custom_id_table, write_csv(MEASURES)):
        assert read_prediction_rows(table, get_descriptions(new_study)).frame.index.tolist() == list("abcd")


def test_add_updates_only_changed_rows(new_study, write_csv):
    new_study.add(write_csv(MEASURES), name="m", measures="*thickness")
    objects_before = new_study.store.list_objects("features")
    new_study.add(write_csv(MEASURES), name="m", measures="*thickness")
    assert new_study.store.list_objects("features") == objects_before
    update = {"rh_thickness": [1, np.nan, 5], "lh_thickness": [2, np.nan, 6], "participant_id": ["sub-a", "b", "e"]}
    new_study.add(write_csv(update), name="m", measures="*thickness")
    assert read_features(new_study, "m")[1].to_dict() == {"a": 1, "c": 3, "e": 5}
    with pytest.raises(MegamorphError, match="Choose another `name`"):
        new_study.add(write_csv(MEASURES), name="m", measures="lh*")


def test_row_without_session_applies_to_all_sessions(new_study, write_csv):
    visits = {"id": ["a", "a", "b"], "session": [1, 2, 1], "x": [1.5, 2.5, 3.5]}
    new_study.add(write_csv(visits), name="visits", measures="x")
    new_study.add(write_csv({"Subject": ["b", "a"], "snp": ["A/G", "G/G"]}), name="genes", measures="snp")
    assert read_features(new_study, "genes")[1].to_dict() == {"a_1": 2, "a_2": 2, "b_1": 1}
    with pytest.raises(MegamorphError, match="no row of the table matches"):
        new_study.add(write_csv({"id": ["z"], "y": [1]}), name="other", measures="y")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--name m", "exactly one"),
        ("--name m --measures age --maps age", "exactly one"),
        ("--name ../m --measures age", "`--name` must be up to 64"),
        ("--name volumes --measures age", "is reserved for a feature"),
        ("--name m --measures *_area", "no column matches"),
        ("--name m --measures age --id subject", "no column 'subject'"),
        ("--name m --measures age --width 4", "--width"),
        ("--name m --maps gm", "no column 'gm'"),
        ("--name m --maps apoe", "None of the files"),
        ("--name m --images apoe", "`--images` needs T1 scans"),
    ],
)
def test_invalid_options_create_no_study(new_study, write_csv, cli, options, message):
    result = cli("add", write_csv(MEASURES), new_study, *options.split())
    assert result.exit_code == 2
    assert message in result.stderr
    assert not new_study.store.directory.exists()


def test_maps_are_reoriented_and_have_kernel(new_study, write_csv, slices, tmp_path, client):
    new_study.add(write_csv(SLICE_TABLE), name="gm", maps="gm")
    vectors = slices.reshape(5, -1)
    np.testing.assert_array_equal(read_features(new_study, "gm"), vectors)
    snapshot = update_kernels(new_study.context, ["gm"])
    centered = vectors - snapshot.read_kernel_reference("gm")
    np.testing.assert_allclose(snapshot.read_kernel("gm", list("01234")), centered @ centered.T, atol=1e-5)
    np.testing.assert_array_equal(compute_prediction_vectors(tmp_path / "0.nii", new_study, "gm"), vectors[:1])
    image = get_feature_set("gm", get_descriptions(new_study)).to_image(vectors[0], None)
    assert image.grid == SLICE_GRID
    np.testing.assert_array_equal(image.values[..., 0], slices[0])


def test_drop_deletes_data_and_frees_name(new_study, write_csv, slices, cli):
    new_study.add(write_csv(SLICE_TABLE), name="grey", maps="gm")
    update_kernels(new_study.context, ["grey"])
    assert cli("drop", new_study, "gray").exit_code == 2
    assert cli("drop", new_study, "grey").exit_code == 0
    objects = new_study.store.list_objects()
    assert [path for path, metadata in objects.items() if "grey" in path and metadata["size"] > 2] == []
    new_study.add(write_csv({"id": [1, 2], "volume": [5, 6]}), name="grey", measures="volume")
    assert read_features(new_study, "grey")[0].to_dict() == {"1": 5, "2": 6}


def test_cat12_maps_match_scans_by_file_name(study, slices, tmp_path):
    scan_ids = list(study.context.read_snapshot().manifest.entries)[:2]
    (tmp_path / "cat/mri").mkdir(parents=True)
    for index, scan_id in enumerate(scan_ids):
        (tmp_path / f"{index}.nii").rename(tmp_path / f"cat/mri/mwp1{scan_id}_T1w.nii")
    (tmp_path / "2.nii").rename(tmp_path / "cat/mri/mwp1unknown.nii")
    assert get_states(study.add(tmp_path / "cat", name="cat", maps="mwp1")) == dict.fromkeys(scan_ids, "done")
    np.testing.assert_array_equal(read_features(study, "cat"), slices[:2].reshape(2, -1))


def test_invalid_maps_fail_individually(new_study, write_csv, slices, tmp_path, cli):
    shifted_grid = Grid.from_center(SLICE_GRID.shape, 10, (5, 0, 0))
    nib.save(to_nifti_image(Volume(slices[0], shifted_grid)), tmp_path / "shifted.nii")
    nib.save(to_nifti_image(Volume(0 * slices[0], SLICE_GRID)), tmp_path / "empty.nii")
    stems = {"a": "shifted", "b": "1", "c": "2", "d": "missing", "e": "empty", "f": "1"}
    table = write_csv({"id": list(stems), "gm": [f"{stem}.nii" for stem in stems.values()]})
    result = cli("add", table, new_study, "--name", "gm", "--maps", "gm", "--json")
    assert result.exit_code == 1
    states = get_states(json.loads(result.stdout))
    assert list(states.values()) == ["failed", "done", "done", "failed", "flagged", "flagged"]
    assert "around (5, 0, 0), but the others" in result.stdout
    assert select_cohort(new_study.context).scan_ids == ["b", "c"]
    (tmp_path / "3.nii").rename(tmp_path / "missing.nii")
    (tmp_path / "2.nii").unlink()
    new_study.add(table, name="gm", maps="gm")
    assert select_cohort(new_study.context).scan_ids == ["b", "c", "d"]


def test_maps_are_smoothed_and_masked(new_study, write_csv, slices):
    new_study.add(write_csv(SLICE_TABLE), name="gm", maps="gm", width=23.548)
    weights = ndimage.gaussian_filter(np.ones(SLICE_GRID.shape), 1, mode="constant")
    expected = ndimage.gaussian_filter(slices[1], 1, mode="constant") / weights
    np.testing.assert_allclose(read_features(new_study, "gm").loc["1"], expected.ravel(), atol=1e-4)
    grid = Grid.from_center(40, 2)
    left_mask = to_nifti_image(Volume(grid.compute_coordinates()[..., 0] < 0, grid))
    column_mask = compute_column_mask(new_study.context, "gm", left_mask)
    np.testing.assert_array_equal(column_mask, SLICE_GRID.compute_coordinates()[..., 0].ravel() < 0)


def test_surfaces_are_read_from_gifti_and_mgh(new_study, write_csv, tmp_path):
    values = np.random.default_rng(0).random((4, 10242), np.float32)
    nib.save(nib.GiftiImage(darrays=[nib.gifti.GiftiDataArray(values[0], "shape")]), tmp_path / "a.shape.gii")
    nib.save(nib.MGHImage(values[1].reshape(-1, 1, 1), np.eye(4)), tmp_path / "b.mgh")
    nib.save(nib.MGHImage(values[2].reshape(-1, 1, 2, order="F"), np.eye(4)), tmp_path / "c.mgz")
    nib.save(nib.MGHImage(values[3, :642].reshape(-1, 1, 1), np.eye(4)), tmp_path / "d.mgh")
    table = write_csv({"id": list("abcd"), "lh": ["a.shape.gii", "b.mgh", "c.mgz", "d.mgh"]})
    result = new_study.add(table, name="thickness", maps="lh")
    np.testing.assert_array_equal(read_features(new_study, "thickness"), values[:3])
    assert "642 vertices, but the others have 10,242" in result["scans"][3]["message"]


@pytest.mark.parametrize(("degrees", "shift_mm"), [((3, -2, 4), (2, 5, -3)), ((-25, 6, 10), (120, -80, 600))])
def test_coregistration_recovers_known_pose(finished_study, degrees, shift_mm):
    snapshot = finished_study.context.read_snapshot()
    segmentation = snapshot.get_scan_handle(snapshot.list_completed_scans("register")[0]).read_segmentation()
    image, true_affine = simulate_pet(segmentation, degrees, shift_mm)
    affine, goodness_of_fit = coregister_image(image, segmentation)
    brain_points = segmentation.maps.grid.compute_coordinates()[segmentation.get_tissue_map("mask").values > 0]
    errors = transform_points(affine, brain_points) - transform_points(true_affine, brain_points)
    assert np.linalg.norm(errors, axis=1).max() < 1
    assert goodness_of_fit > 0.9


@pytest.mark.slow
def test_images_are_warped_with_t1_scan(study, write_csv, tmp_path):
    snapshot = study.context.read_snapshot()
    template = snapshot.read_template()
    scan_ids = snapshot.list_completed_scans("register")[:3]
    segmentations = [snapshot.get_scan_handle(scan_id).read_segmentation() for scan_id in scan_ids[:2]]
    first, second = (simulate_pet(segmentation, (9, 0, 5), (30, 0, 9), 1.5)[0] for segmentation in segmentations)
    noise = np.random.default_rng(0).random(first.grid.shape, np.float32)
    for index, image in enumerate([first, Volume(1000 * second.values, second.grid), Volume(noise, first.grid)]):
        nib.save(to_nifti_image(image), tmp_path / f"{index}.nii")
    table = pd.DataFrame({"participant_id": scan_ids, "pet": ["0.nii", "1.nii", "2.nii"]})

    result = study.add(write_csv(table), name="pet", images="pet")
    assert list(get_states(result).values()) == ["done", "done", "failed"]
    assert "could not be aligned" in result["scans"][2]["message"]
    vectors = read_features(study, "pet").to_numpy()
    np.testing.assert_allclose(vectors.mean(axis=1), 1, atol=0.01)
    assert np.corrcoef(vectors)[0, 1] > 0.9
    image = get_feature_set("pet", get_descriptions(study)).to_image(vectors[0], template)
    x_mm = image.grid.compute_coordinates()[..., 0]
    assert image.values[x_mm < -10].sum() / image.values[x_mm > 10].sum() == pytest.approx(1.5, abs=0.15)

    table["path"] = [snapshot.manifest.entries[scan_id].files["path"] for scan_id in scan_ids]
    prediction_vectors = compute_prediction_vectors(write_csv(table[:1]), study, "pet", template)
    np.testing.assert_allclose(prediction_vectors, vectors[:1], atol=1e-4)
    with pytest.raises(ScanError, match="no pet"):
        compute_prediction_vectors(write_csv(table.assign(pet=[None, "1.nii", "2.nii"])), study, "pet")
