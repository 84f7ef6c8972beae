"""Brain-age gaps in a cohort with patients, against a planted gap."""

import numpy as np
import pandas as pd
import pytest

from megamorph import Study
from megamorph.learn.model_selection.evaluation import evaluate_model
from megamorph.learn.model_selection.schemes import CrossValidationScheme

PLANTED_GAPS = {"controls": 0, "AD": 10, "anxiety": 0}


@pytest.fixture(scope="module")
def patient_study(client, tmp_path_factory):
    """Return a study whose measures explain about two thirds of the variance of age."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("brain_age")
    age, diagnosis = rng.uniform(40, 80, 800), np.resize(["CN", "AD", "CN", "anxiety"], 800)
    measures = (age + PLANTED_GAPS["AD"] * (diagnosis == "AD"))[:, None] + 16 * rng.normal(size=(800, 4))
    table = pd.DataFrame(measures).add_prefix("m")
    table = table.assign(row=np.arange(800), age=age, DX=diagnosis, arm=(diagnosis == "CN") * 1)
    table.rename(index="p{}".format).to_csv(directory / "table.csv", index_label="participant_id")
    study = Study(directory / "study.zarr")
    study.add(directory / "table.csv", name="fs", measures="m?")
    return study


@pytest.mark.parametrize("controls", [None, "arm == 1"])
def test_gap_is_zero_in_controls_and_recovers_the_planted_years(patient_study, controls):
    fit = patient_study.fit("age", controls=controls, folds=3)
    gaps, predictions = fit.summary["gap"], fit.predictions
    assert {group: gap["mean"] for group, gap in gaps.items()} == pytest.approx(PLANTED_GAPS, abs=1.5)
    for group in ("AD", "anxiety"):
        low, high = gaps[group]["interval"]
        assert low < PLANTED_GAPS[group] < high < low + 3.5
    assert (len(predictions), predictions["gap"].count(), predictions["control"].sum()) == (800, 800, 400)
    control_rows = predictions[predictions["control"] == 1]
    assert abs(control_rows["gap"].mean()) < 0.3
    assert fit.metrics["mae"] == pytest.approx((control_rows["prediction"] - control_rows["truth"]).abs().mean())


def test_few_controls_set_the_zero_of_the_gap(patient_study):
    fit = patient_study.fit("age", where="DX == 'AD' or (DX == 'CN' and row < 32)", folds=3)
    gaps = fit.summary["gap"]
    assert "control" not in fit.predictions
    assert abs(gaps["controls"]["mean"]) < 1
    assert gaps["AD"]["interval"][0] < PLANTED_GAPS["AD"] < gaps["AD"]["interval"][1]


def test_closed_form_loo_gives_patients_a_gap(patient_study):
    experiment = patient_study.fit("age", where="age < 46", folds=2).experiment
    predictions = evaluate_model(experiment, CrossValidationScheme("loo"), closed_form=True).predictions
    assert sorted(predictions["row"]) == list(experiment.task.labeled_indices)
    assert np.isfinite(predictions["gap"]).all()


def test_command_and_report_compare_the_groups(cli, patient_study, tmp_path):
    assert "Gap of AD (200)" in cli("fit", patient_study, "--target", "age", "--folds", 2).stdout
    assert "Mean gap" in patient_study.report(tmp_path / "report.html").html
