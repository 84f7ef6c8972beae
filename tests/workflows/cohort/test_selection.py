"""Cohort selection, and the rules in which commands differ."""

import numpy as np
import pandas as pd
import pytest

from megamorph import MegamorphError, Study
from megamorph.stats.covariates import ICV_COLUMN
from megamorph.workflows.cohort.options import CohortOptions
from megamorph.workflows.cohort.record import LATER_VISIT_REASON
from megamorph.workflows.cohort.rules import (
    NORMATIVE_RULES,
    PREDICTION_RULES,
    SIZE_INVARIANT_RULES,
    VOXELWISE_RULES,
)
from megamorph.workflows.cohort.selection import select_cohort


@pytest.fixture(scope="module")
def context(client, tmp_path_factory):
    """Return a study of 24 scans at two sites, in which each of the first five has one irregularity."""
    directory, rng = tmp_path_factory.mktemp("cohort"), np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "participant_id": ["p00", *(f"p{index:02}" for index in range(23))],
            "session_id": ["2", *["1"] * 23],
            "site": ["north", "south"] * 12,
            "age": np.arange(70, 46, -1.0),
            "sex": ["F", "F", "M"] * 8,
            "dx": ["CN", "CN", "AD", "AD"] * 6,
            "m1": rng.normal(size=24),
            "m2": rng.normal(size=24),
        }
    )
    table.loc[2, ["site", "age"]] = table.loc[3, "dx"] = table.loc[4, "m1"] = table.loc[:11, "m2"] = np.nan
    table.to_csv(directory / "table.csv", index=False)
    study = Study(directory / "study.zarr")
    study.add(directory / "table.csv", name="m", measures="m?")
    return study.context


def test_default_selection_has_all_usable_scans_and_no_covariates(context):
    cohort = select_cohort(context)
    assert (cohort.features, cohort.covariates.columns) == (["m"], [])
    assert (len(cohort), cohort.excluded) == (23, {"p03_1": "no m"})


@pytest.mark.parametrize(
    ("rules", "excluded"),
    [
        (PREDICTION_RULES, {}),
        (NORMATIVE_RULES, {}),
        (VOXELWISE_RULES, {"p02_1": "a value that --controls needs is missing", "p00_2": LATER_VISIT_REASON}),
    ],
    ids=["prediction", "normative", "voxelwise"],
)
def test_rules_decide_exclusions(context, rules, excluded):
    cohort = select_cohort(context, CohortOptions(confounds=["AGE"], controls="dx == CN"), rules=rules)
    assert (cohort.covariates.site, cohort.covariates.confounds) == ("site", ["age", "sex"])
    assert cohort.excluded == {"p03_1": "no m", "p01_1": "no site", **excluded}
    assert set(cohort.scan_ids) == set(cohort.snapshot.phenotypes.index) - cohort.excluded.keys()


def test_measure_that_many_scans_lack_is_dropped_only_for_map_analyses(context):
    assert select_cohort(context, rules=VOXELWISE_RULES).complete_measures["m"].tolist() == [True, False]
    assert select_cohort(context, rules=PREDICTION_RULES).complete_measures == {}


def test_single_named_site_is_dropped_only_for_map_analyses(context):
    options = CohortOptions(site="site", where="site == north")
    assert select_cohort(context, options, rules=PREDICTION_RULES).covariates.site == "site"
    assert select_cohort(context, options, rules=VOXELWISE_RULES).covariates.site is None


def test_target_is_not_a_default_site(context):
    assert select_cohort(context, CohortOptions(), targets=["SITE"]).covariates.site is None
    assert select_cohort(context, CohortOptions(), targets=["age"]).covariates.is_site_inferred


def test_selection_without_complete_rows_names_the_columns(context):
    with pytest.raises(MegamorphError, match="all of the columns dx, site"):
        select_cohort(context, CohortOptions(site="site", where="participant_id == p02"), required_columns=["dx"])


@pytest.mark.parametrize(
    ("rules", "feature", "expected"),
    [
        (VOXELWISE_RULES, "modulated_8mm", [ICV_COLUMN]),
        (VOXELWISE_RULES, "volumes", []),
        (SIZE_INVARIANT_RULES, "shape", []),
        (PREDICTION_RULES, "modulated_8mm", []),
    ],
)
def test_head_size_is_a_confound_only_of_voxelwise_maps(finished_study, rules, feature, expected):
    cohort = select_cohort(
        finished_study.context, CohortOptions(default_confounds=False), features=[feature], rules=rules
    )
    assert cohort.covariates.confounds == expected
    if expected:
        np.testing.assert_array_equal(cohort.table[ICV_COLUMN], finished_study.volumes()["icv"])
