from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from megamorph import Study
from tests.stats.synthetic_maps import SyntheticCohort, compute_dice

STUDY_SIZE, NEW_SCAN_COUNT = 150, 30
CENTERS_MM = {"left": (-12, -10, 0), "right": (12, 10, 0), "lesion": (-10, 12, 10)}


@dataclass(frozen=True)
class PlantedCohort:
    """Smooth maps from three sites, with an age effect, two disease subtypes, and a lesion in the first participant.

    `table` and `values` hold the participants of `study`, which are also in old.tsv. Those of `new_table` are only
    in new.tsv. `masks` has the voxels of each planted effect, and `centers_mm` its center.
    """

    study: Study
    directory: Path
    table: pd.DataFrame
    new_table: pd.DataFrame
    values: np.ndarray
    masks: dict[str, np.ndarray]
    centers_mm: dict[str, tuple[int, int, int]]

    @property
    def atlas_path(self):
        return self.directory / "atlas.nii.gz"

    def compute_dice(self, actual, *effects):
        """Return the overlap of the voxel mask `actual` with the union of the named effects."""
        return compute_dice(actual, np.any([self.masks[effect] for effect in effects], axis=0))


@pytest.fixture(scope="session")
def planted(client, tmp_path_factory):
    directory, count = tmp_path_factory.mktemp("maps"), STUDY_SIZE + NEW_SCAN_COUNT
    cohort = SyntheticCohort(count)
    rng, grid = cohort.rng, cohort.grid
    subtype = rng.choice(3, count, p=[0.5, 0.25, 0.25])
    subtype[0] = 1
    severity = rng.uniform(0.8, 1.2, count) * (subtype > 0)
    amounts = {
        "left": 3 * severity * (subtype == 1),
        "right": 3 * severity * (subtype == 2),
        "lesion": 8 * (np.arange(count) == 0),
    }
    masks = {name: cohort.plant_atrophy(center, amounts[name]) for name, center in CENTERS_MM.items()}
    age, values = 60 + 20 * cohort.age, cohort.values
    table = pd.DataFrame(
        {
            "participant_id": [f"p{index:03d}" for index in range(count)],
            "subtype": subtype,
            "site": cohort.sites + 1,
            "age": age,
            "sex": rng.choice(["F", "M"], count),
            "diagnosis": np.where(subtype > 0, "AD", "control"),
            "left": severity * (subtype == 1),
            "months": 12 * age,
            "map": [f"p{index:03d}.nii" for index in range(count)],
        }
    )
    for file_name, row in zip(table["map"], values, strict=True):
        nib.Nifti1Image(row.reshape(grid.shape), grid.affine).to_filename(directory / file_name)
    table[:STUDY_SIZE].to_csv(directory / "old.tsv", sep="\t", index=False)
    table[STUDY_SIZE:].to_csv(directory / "new.tsv", sep="\t", index=False)
    atlas_labels = (3 + 4 * (grid.compute_coordinates()[..., 0] > 0)).astype(np.int16)
    nib.Nifti1Image(atlas_labels, grid.affine).to_filename(directory / "atlas.nii.gz")
    (directory / "atlas.csv").write_text("index,name\n3,Left side\n7,Right side\n")
    study = Study(directory / "study.zarr")
    study.add(directory / "old.tsv", name="gm", maps="map")
    return PlantedCohort(
        study, directory, table[:STUDY_SIZE], table[STUDY_SIZE:], values[:STUDY_SIZE], masks, CENTERS_MM
    )


@pytest.fixture
def grouped_study(planted, tmp_path):
    """Return a study of 60 participants with three measures. The last six have no diagnosis."""
    table = planted.table[["participant_id", "age"]][:60].copy()
    table[["m1", "m2", "m3"]] = planted.values[:60, :3]
    table["dx"] = ["CN"] * 24 + ["MCI"] * 15 + ["AD"] * 15 + [None] * 6
    table["pooled"] = ["CN", "HC", "AD"] * 20
    table.to_csv(tmp_path / "grouped.csv", index=False)
    study = Study(tmp_path / "grouped.zarr")
    study.add(tmp_path / "grouped.csv", name="m", measures="m?")
    return study


@pytest.fixture(scope="session")
def read_voxels():
    """Return a function that flattens a NIfTI file or image."""
    return lambda image: (nib.load(image) if isinstance(image, Path) else image).get_fdata().ravel()


@pytest.fixture(scope="session")
def read_tsv():
    return lambda path: pd.read_csv(path, sep="\t")
