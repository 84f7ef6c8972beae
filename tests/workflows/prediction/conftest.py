import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from megamorph import Study

PARTICIPANT_COUNT = 90


@pytest.fixture(scope="session")
def feature_table(tmp_path_factory):
    """Return the path of a table of 90 participants at three sites, each with 12 measures and a 12 x 12 x 8 map.

    Some measures, and one corner of the map, depend on age and diagnosis. The last 27 rows have `held == 1`.
    """
    directory, rng = tmp_path_factory.mktemp("features"), np.random.default_rng(0)
    row_indices = np.arange(PARTICIPANT_COUNT)
    site, age, stage = row_indices % 3, rng.uniform(20, 80, PARTICIPANT_COUNT).round(3), row_indices // 3 % 3
    table = pd.DataFrame(
        {
            "participant_id": [f"person{index:03}" for index in row_indices],
            "site": np.array(["north", "south", "west"])[site],
            "age": age,
            "held": row_indices // 63,
            "sex": rng.choice(["F", "M"], PARTICIPANT_COUNT),
            "diagnosis": np.where(stage > 0, "ad", "control"),
            "stage": np.array(["none", "early", "late"])[stage],
            "map": [f"{index}.nii" for index in row_indices],
        }
    )
    measures = rng.normal(size=(PARTICIPANT_COUNT, 12)) + rng.normal(size=(3, 12))[site]
    measures[:, :3] += age[:, None] / 8
    measures[:, 3:6] += 2.5 * (stage > 0)[:, None]
    measures[:, 6:9] += 2.5 * (stage > 1)[:, None]
    table[[f"m{index}" for index in range(12)]] = measures * np.logspace(-2, 3, 12)
    table.loc[5, "m10"] = np.nan
    for index in row_indices:
        image = 5 + 0.3 * rng.normal(size=(12, 12, 8)) + 0.2 * site[index]
        image[:4, :4, :4] -= age[index] / 60
        image[4:8, :4, :4] -= 0.5 * (stage[index] > 0)
        nib.save(nib.Nifti1Image(image.astype(np.float32), np.eye(4)), directory / f"{index}.nii")
    table.to_csv(directory / "table.csv", index=False)
    return directory / "table.csv"


@pytest.fixture(scope="session")
def feature_study(client, feature_table):
    """Return a study of `feature_table`, with the measures as the set "fs" and the maps as "gm"."""
    study = Study(feature_table.parent / "study.zarr")
    study.add(feature_table, name="fs", measures="m[0-9]*")
    study.add(feature_table, name="gm", maps="map")
    return study
