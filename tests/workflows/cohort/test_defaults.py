"""The covariates and groups that a cohort has by default: age, sex, site, head size, families and duplicates."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from megamorph import MegamorphError, Study
from megamorph.stats.covariates import USER_ICV_COLUMN
from megamorph.workflows.cohort.confounding import describe_informative_sites, describe_unused_predictors
from megamorph.workflows.cohort.covariates import Covariates, resolve_covariates
from megamorph.workflows.cohort.demographics import add_demographic_confounds
from megamorph.workflows.cohort.families import assign_families, find_duplicate_rows
from megamorph.workflows.cohort.head_size import add_head_size_confound
from megamorph.workflows.cohort.imputation import impute_default_confounds
from megamorph.workflows.cohort.options import CohortOptions
from megamorph.workflows.cohort.rules import VOXELWISE_RULES
from megamorph.workflows.cohort.selection import select_cohort

ROW_COUNT = 80


@pytest.fixture(scope="module")
def study(client, tmp_path_factory):
    """Return 40 pairs of twins, whose thickness falls with age and whose volumes follow head size."""
    directory, rng = tmp_path_factory.mktemp("defaults"), np.random.default_rng(0)
    age, head_size = np.repeat(rng.uniform(20, 80, ROW_COUNT // 2), 2), rng.normal(1500, 150, ROW_COUNT)
    inherited = np.repeat(rng.normal(size=(ROW_COUNT // 2, 20)), 2, axis=0) + 0.3 * rng.normal(size=(ROW_COUNT, 20))
    table = pd.DataFrame(
        {
            "participant_id": [f"p{index:02}" for index in range(ROW_COUNT)],
            "family_id": np.arange(ROW_COUNT) // 2,
            "age": age,
            "sex": rng.choice(["F", "M"], ROW_COUNT),
            "random": np.repeat(rng.permutation(["a", "b"] * (ROW_COUNT // 4)), 2),
            "follows_age": np.where(age + rng.normal(0, 10, ROW_COUNT) > 50, "b", "a"),
            **{f"r{index}_thickness": 3 - age / 100 + 0.1 * inherited[:, index] for index in range(20)},
            "Left-Hippocampus": head_size * rng.normal(3, 0.1, ROW_COUNT),
            "EstimatedTotalIntraCranialVol": head_size,
        }
    )
    table.to_csv(directory / "table.csv", index=False)
    study = Study(directory / "study.zarr")
    study.add(directory / "table.csv", name="fs", measures=["*thickness", "Left*", "Estimated*"])
    return study


@pytest.fixture(scope="module")
def make_cohort(study):
    """Return a function that gives a cohort with no covariates, and with some columns assigned."""
    cohort = select_cohort(study.context)
    return lambda **columns: replace(cohort, table=cohort.table.assign(**columns))


@pytest.mark.parametrize(
    ("columns", "target", "expected"),
    [
        ({}, "follows_age", ["age", "sex"]),
        ({}, "age", []),
        ({}, "sex", []),
        ({"born": lambda table: 2020 - table["age"].round()}, "born", []),
        ({"AgeGroup": lambda table: table["age"] > 50}, "AgeGroup", []),
        ({"is_male": lambda table: table["sex"] == "M"}, "is_male", []),
        ({"dementia": lambda table: table["age"] > 50}, "dementia", ["age", "sex"]),
        ({"age_at_onset": lambda table: table["family_id"]}, "age_at_onset", ["age", "sex"]),
        ({"sex": "F"}, "random", ["age"]),
        ({"age": lambda table: table["age"].where(table["family_id"] < 10)}, "random", ["sex"]),
        ({"age": lambda table: table["age"].astype(str).where(table["age"] < 78, "78+")}, "random", ["age", "sex"]),
    ],
)
def test_age_and_sex_are_confounds_unless_they_are_the_target(make_cohort, columns, target, expected):
    covariates = add_demographic_confounds(make_cohort(**columns), [target]).covariates
    assert covariates.confounds == covariates.default_confounds == expected


def test_target_that_sex_determines_is_refused_with_the_option(make_cohort):
    with pytest.raises(MegamorphError, match=r"'dementia' cannot be told apart from 'sex'.*default_confounds=False"):
        add_demographic_confounds(make_cohort(dementia=lambda table: table["sex"] == "M"), ["dementia"])


def test_missing_age_is_estimated_from_the_features(make_cohort):
    is_missing, true_ages = np.arange(ROW_COUNT) >= 60, make_cohort().table["age"]
    cohort = make_cohort(age=true_ages.mask(is_missing), sex=lambda table: table["sex"].mask(is_missing))
    cohort = impute_default_confounds(add_demographic_confounds(cohort, ["random"]))
    errors = (cohort.table["age"] - true_ages).abs()
    assert errors[~is_missing].max() == 0
    assert errors[is_missing].mean() < 0.3 * true_ages.std()
    assert set(cohort.table["sex"]) == {"F", "M"}
    assert "20 of 80 scans lack age" in " ".join(cohort.messages)


def test_labels_that_follow_age_are_no_finding_by_default(study):
    summary = study.fit("follows_age", folds=4).summary
    assert (summary["confounds"], summary["signal"]) == (["age", "sex"], False)
    assert study.fit("follows_age", folds=4, default_confounds=False).summary["signal"]


@pytest.mark.parametrize("name", ["scanner", "Centre", "center_id", "site_name", "ScanSite"])
def test_site_is_found_by_its_usual_names(name):
    table = pd.DataFrame({"site": ["one"] * 6, name: ["a", "b"] * 3})
    assert resolve_covariates(table, CohortOptions()).site == name


def test_unused_column_that_predicts_the_target_is_reported(make_cohort):
    is_changed = np.arange(ROW_COUNT) % 10 == 0
    cohort = make_cohort(batch=lambda table: np.where((table["random"] == "a") ^ is_changed, 1, 2))
    (message,) = describe_unused_predictors(cohort, "random", [])
    assert "not adjusted for: batch (" in message
    assert "sex" not in message
    assert describe_unused_predictors(make_cohort(), "random", []) == []


def test_effect_that_one_site_estimates_is_reported_with_its_participant_count(make_cohort):
    cohort = make_cohort(
        site=np.arange(ROW_COUNT) // 20, dx=["AD", "CN"] * 10 + ["CN"] * 60, group=["SZ", "CN"] * 10 + ["AD", "CN"] * 30
    )
    cohort = replace(cohort, covariates=Covariates(site="site"))
    for target, subject in (("dx", "dx"), ("group", "group SZ")):
        expected = f"Only 1 of 4 sites can estimate the effect of {subject}, so 20 of 80 people inform it."
        assert describe_informative_sites(cohort, target) == [expected]
    assert describe_informative_sites(cohort, "age") == []


def test_twins_share_a_fold(study):
    fit = study.fit("random", folds=4)
    assert fit.predictions.groupby(np.arange(ROW_COUNT) // 2)["fold"].nunique().max() == 1
    assert not fit.summary["signal"]


def test_family_flag_is_no_family_id(make_cohort):
    cohort = make_cohort(family_id=np.nan, family=["yes", "no"] * 40)
    assert assign_families(cohort, CohortOptions()).families is None
    with pytest.raises(MegamorphError, match="only 2 families"):
        assign_families(cohort, CohortOptions(family="family"))


def test_exact_and_rounded_copies_are_duplicates_but_genotypes_are_not():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(100, 30))
    values[3, 0] = np.nan
    pairs = find_duplicate_rows(np.vstack([values, values[:20], values[20:30].round(1)]))
    assert {tuple(sorted(pair)) for pair in pairs.T.tolist()} == {(index, 100 + index) for index in range(30)}
    assert find_duplicate_rows(rng.integers(0, 3, (100, 3)).astype(float)).size == 0


def test_head_size_among_the_measures_adjusts_only_the_volumes(study):
    cohort = select_cohort(study.context, CohortOptions(), rules=VOXELWISE_RULES)
    assert cohort.covariates.confounds == ["age", "sex", "EstimatedTotalIntraCranialVol"]
    assert cohort.volume_like_masks["fs"].tolist() == [False] * 20 + [True, True]
    assert cohort.complete_measures["fs"].tolist() == [True] * 21 + [False]


@pytest.mark.parametrize("name", ["eTIV", "ICV_ml", "intracranial_volume"])
def test_head_size_column_of_the_table_comes_first(make_cohort, name):
    cohort = add_head_size_confound(make_cohort(**{name: np.arange(ROW_COUNT)}), [])
    assert cohort.covariates.head_size == name
    assert add_head_size_confound(make_cohort(), [name]).covariates.confounds == []


def test_users_intracranial_volume_is_not_replaced_by_the_measured_one(finished_study, write_tsv):
    table = finished_study.context.read_snapshot().phenotypes[["participant_id"]]
    table["intracranial_volume"] = np.arange(len(table)) + 1000.0
    options = CohortOptions(confounds=["intracranial_volume"], table=write_tsv(table), default_confounds=False)
    cohort = select_cohort(finished_study.context, options, features=["modulated_8mm"], rules=VOXELWISE_RULES)
    assert cohort.covariates.confounds == [USER_ICV_COLUMN]
    assert cohort.table[USER_ICV_COLUMN].tolist() == table["intracranial_volume"].tolist()
