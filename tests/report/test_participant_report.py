import html
import re
import shutil

import pandas as pd

from megamorph import Study
from tests.report.page_text import extract_text


def test_page_shows_probability_except_for_outlier(measures_fits, measures_table, cli, tmp_path):
    new_rows = pd.read_csv(measures_table, sep="\t").head(2).assign(participant_id=["../<b>one", "outlier"])
    new_rows.loc[1, "m0"] = 500
    new_rows.to_csv(tmp_path / "new.tsv", sep="\t", index=False)
    measures_fits["diagnosis"].save(tmp_path / "dx.model")
    options = ("--report", tmp_path / "pages", "--out", tmp_path / "out.tsv", "--prevalence", 0.1)
    assert cli("predict", tmp_path / "dx.model", tmp_path / "new.tsv", *options).exit_code == 0
    pages = [path.read_text() for path in (tmp_path / "pages").glob("*.html")]
    texts = {html.unescape(re.search("<h1>(.*)</h1>", page)[1]): extract_text(page) for page in pages}
    predictions = pd.read_csv(tmp_path / "out.tsv", sep="\t").set_index("participant_id")
    probability = predictions.probability_patient["../<b>one"]
    assert f"Probability of patient {probability:.0%} at a prevalence of 10%" in texts["../<b>one"]
    assert "not applicable to this scan" in texts["outlier"]
    assert "Probability of" not in texts["outlier"]


def test_page_of_raw_scan_has_slices_and_volumes(age_model, cohort_table, finished_study, tmp_path):
    predictions = age_model.predict(cohort_table.parent / "scans" / "sub-005_T1w.nii.gz", report=tmp_path)
    page = (tmp_path / "sub-005_T1w.html").read_text()
    assert f"Predicted age {predictions.prediction.iloc[0]:.3g}" in extract_text(page)
    assert f"Intracranial volume {finished_study.volumes().icv['sub-005']:.0f} ml" in extract_text(page)
    assert "data:image/webp" in page


def test_normative_page_lists_most_extreme_centile_first(measures_study, measures_table, tmp_path):
    # The analysis is stored in the study, so a copy keeps it out of the reports of other tests.
    study = Study(shutil.copytree(measures_study.store.directory, tmp_path / "study.zarr"))
    model = study.normative(controls="diagnosis == 'control'", where="site != 'tiny'").model
    pd.read_csv(measures_table, sep="\t").head(1).assign(m3=-2.5).to_csv(tmp_path / "new.tsv", sep="\t", index=False)
    model.predict(tmp_path / "new.tsv", report=tmp_path)
    assert re.search(r"centile (m\d)", extract_text((tmp_path / "person00.html").read_text()))[1] == "m3"
