"""Prognostic targets derived from a table of visits."""

import numpy as np
import pandas as pd
import pytest

from megamorph import MegamorphError
from megamorph.workflows.prediction.outcomes import derive_outcomes

# Each participant's diagnosis by month.
HISTORIES = {
    "converts": {0: "mci", 12: "mci", 24: "ad"},
    "stable": {0: "mci", 24: "mci", 36: "mci"},
    "late": {0: "mci", 36: "mci", 48: "ad"},
    "dropped": {0: "mci", 12: "mci"},
    "unclear": {0: "mci", 24: "mci", 48: "ad"},
    "already": {0: "ad", 36: "ad"},
    "unrated": {0: "mci", 36: None},
}
VISITS = pd.DataFrame(
    [
        (participant_id, f"m{month}", month, diagnosis)
        for participant_id, history in HISTORIES.items()
        for month, diagnosis in history.items()
    ],
    columns=["participant_id", "session_id", "months", "dx"],
).assign(
    mmse=lambda table: 30 - table["months"] / 6,
    age=lambda table: 70 + table["months"] / 12,
    date=lambda table: [f"{2001 + month // 12}-03-15" for month in table["months"]],
)
BASELINE_SCANS = pd.DataFrame({"participant_id": list(HISTORIES), "session_id": "m0"}, list(HISTORIES))


@pytest.mark.parametrize("session_id", ["", None])
def test_scan_without_a_session_is_at_the_first_visit(session_id):
    scans = BASELINE_SCANS.assign(session_id=session_id)
    labels = derive_outcomes(scans, VISITS, "mmse", outcome="later", time="months", horizon=1)
    assert labels.values.to_dict() == {"converts": 28, "dropped": 28}


@pytest.mark.parametrize("time", ["months", "age", "date", "session"])
def test_conversion_keeps_censored_participants(time):
    visits = VISITS.sample(frac=1, random_state=0)
    labels = derive_outcomes(BASELINE_SCANS, visits, "dx", outcome="conversion", time=time, horizon=3, positive="AD")
    states = {
        "converts": "converted",
        "stable": "stable",
        "late": "stable",
        "dropped": "censored",
        "unclear": "censored",
    }
    assert labels.values.to_dict() == states
    intervals = np.c_[labels.follow_up.stable_until, labels.follow_up.converted_by]
    expected = {"converts": (1, 2), "stable": (3, np.inf), "late": (3, 4), "dropped": (1, np.inf), "unclear": (2, 4)}
    np.testing.assert_allclose(intervals, [expected[name] for name in labels.values.index], atol=0.01)
    assert labels.excluded == {"already": "already had the condition at the scan", "unrated": "no visit after the scan"}


def test_horizon_starts_at_each_participants_first_scan():
    scans = VISITS.set_axis(VISITS["participant_id"].str.cat(VISITS["session_id"])).query("months >= 12")
    labels = derive_outcomes(scans, VISITS, "mmse", outcome="later", time="months", horizon=1)
    assert labels.values.to_dict() == {"convertsm12": 26, "stablem24": 24, "latem36": 22}
    assert labels.excluded["convertsm24"] == "not the baseline scan"


def test_rate_is_the_slope_per_year():
    labels = derive_outcomes(BASELINE_SCANS, VISITS, "mmse", outcome="rate", time="months")
    np.testing.assert_allclose(labels.values, [-2] * len(HISTORIES))


def test_months_in_a_column_without_a_unit_are_rejected():
    with pytest.raises(MegamorphError, match="months"):
        derive_outcomes(BASELINE_SCANS, VISITS.rename(columns={"months": "t"}), "mmse", outcome="rate", time="t")


@pytest.mark.slow
def test_fit_predicts_conversion_from_the_baseline_scan(feature_study, feature_table, tmp_path):
    table, visits_path = pd.read_csv(feature_table)[["participant_id", "diagnosis"]], tmp_path / "visits.csv"
    visits = pd.concat([table.assign(years=0, diagnosis="mci"), table.assign(years=np.where(table.index < 6, 1, 2))])
    visits.to_csv(visits_path, index=False)
    fit = feature_study.fit(
        "diagnosis", positive="ad", folds=3, outcome="conversion", time="years", horizon=2, visits=visits_path
    )
    summary = fit.summary
    assert (summary["target"], summary["class_sizes"]) == ("diagnosis_within_2y", {"stable": 27, "converted": 60})
    assert (summary["n"], summary["left_out"], summary["survival"]["censored"]) == (90, {}, 3)
    assert list(fit.predictions.index[fit.predictions["truth"] == "censored"]) == [
        "person000",
        "person001",
        "person002",
    ]
    assert min(summary["metrics"]["auc"], summary["metrics"]["concordance"]) > 0.9
    assert summary["prevalence"] == pytest.approx(2 / 3, abs=0.02)
    assert "Concordance index" in feature_study.report(tmp_path / "report.html").html


def test_conversion_to_an_intermediate_numeric_level_is_rejected(feature_study, feature_table, tmp_path):
    table, visits_path = pd.read_csv(feature_table)[["participant_id"]], tmp_path / "visits.csv"
    visits = pd.concat([table.assign(years=0, cdr=0), table.assign(years=2, cdr=np.resize([0, 0.5, 1], len(table)))])
    visits.to_csv(visits_path, index=False)
    with pytest.raises(MegamorphError, match="both sides"):
        feature_study.fit("cdr", positive="0.5", outcome="conversion", time="years", horizon=2, visits=visits_path)
