import shutil

import numpy as np
import pandas as pd
import pytest

from megamorph import Study
from megamorph.geometry import Grid, Volume
from megamorph.report.schema import StoredAnalysis, StoredMap, StoredTable
from megamorph.storage.results import save_result
from tests.report.page_text import MARKUP_NAME


@pytest.fixture(scope="session")
def age_model(finished_study, tmp_path_factory):
    location = shutil.copytree(finished_study.store.directory, tmp_path_factory.mktemp("age_model") / "study.zarr")
    return Study(location).fit("age", site="none", folds=3).model


@pytest.fixture(scope="session")
def analyzed_study(finished_study, cohort_table, tmp_path_factory):
    """A copy of the finished study with a missing scan, markup as a site name, and a map with a peak on the left."""
    directory = tmp_path_factory.mktemp("analyzed_study")
    study = Study(shutil.copytree(finished_study.store.directory, directory / "study.zarr"))
    table = pd.read_csv(cohort_table, sep="\t")
    table["path"] = [cohort_table.parent / path for path in table.path]
    table.loc[len(table)] = {"participant_id": "sub-missing", "path": directory / "sub-missing.nii", "site": "site1"}
    table.replace({"site3": MARKUP_NAME}).to_csv(directory / "table.tsv", sep="\t", index=False)
    study.ingest(directory / "table.tsv")

    grid = Grid.from_center(41, 4)
    statistic = 6 - np.linalg.norm(grid.compute_coordinates() - [-40, -12, 20], axis=-1) / 4
    t_map = Volume(statistic * (statistic > 2), grid)
    individual_scores = pd.DataFrame({"scan": ["sub-003"], "z": [4.25]})
    analysis = StoredAnalysis(
        title="A map",
        summary=["One region differs where participant_id != 'sub-002'.", MARKUP_NAME],
        method="It was mapped (Rasmussen and Williams 2006).",
        left_out={"sub-004": "no age"},
        smallest_group=12,
        tables=[
            StoredTable(name="peaks", caption="Peaks.", frame=pd.DataFrame({MARKUP_NAME: [6.125]}), individual=False),
            StoredTable(name="scores", caption="Individual scores.", frame=individual_scores, individual=True),
        ],
        maps=[StoredMap(name="t", caption="The t statistic, excluding sub-002.", volume=t_map, labels=False)],
        background=None,
        figures=[],
    )
    save_result(study.context.read_snapshot(), "analysis", "a map", analysis, ["sub-001", "sub-003"])
    return study


@pytest.fixture(scope="session")
def measures_table(tmp_path_factory):
    """A table of measures that predict age and, weakly, diagnosis. One site has most patients, and one is tiny."""
    rng = np.random.default_rng(0)
    sites = np.repeat([0, 1, 2], [45, 42, 3])
    is_patient, age = rng.random(90) < np.where(sites == 1, 0.8, 0.25), rng.uniform(20, 80, 90)
    columns = {
        "participant_id": [f"person{index:02d}" for index in range(90)],
        "site": np.array(["_north", MARKUP_NAME, "tiny"])[sites],
        "age": age,
        "sex": rng.choice(["F", "M"], 90),
        "diagnosis": np.where(is_patient, "patient", "control"),
        "stage": np.array(["early", "middle", "late"])[(age // 20 - 1).astype(int)],
    }
    for index in range(4):
        columns[f"m{index}"] = (age / 15 if index < 2 else is_patient) + rng.standard_normal(90)
    path = tmp_path_factory.mktemp("measures") / "table.tsv"
    pd.DataFrame(columns).to_csv(path, sep="\t", index=False)
    return path


@pytest.fixture(scope="session")
def measures_study(client, measures_table):
    study = Study(measures_table.with_name("study.zarr"))
    study.add(measures_table, name="measures", measures="m*")
    return study


@pytest.fixture(scope="session")
def measures_fits(measures_study):
    """A binary, a continuous and a multiclass fit by target. The study stores them, and a comparison."""
    fits = {
        "diagnosis": measures_study.fit(
            "diagnosis",
            confounds=["age"],
            where="participant_id != 'person07'",
            permutations=3,
            learning_curve=True,
            folds=3,
        ),
        "age": measures_study.fit("age", folds=3, repeats=2),
        "stage": measures_study.fit("stage", model="ridge", cv="split-half", repeats=1),
    }
    measures_study.compare("age", ["gp", "ridge"], folds=3)
    return fits
