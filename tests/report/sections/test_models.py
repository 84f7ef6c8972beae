import base64
import re

from tests.report.page_text import extract_text


def test_report_shows_model_and_baseline_metrics(measures_study, measures_fits):
    text, summary = extract_text(measures_study.report().html), measures_fits["diagnosis"].summary
    assert all(fit.summary["verdict"] in text for fit in measures_fits.values())
    assert f"Pooled AUC of site, age and sex alone {summary['baseline']['auc']:.2f}" in text
    site = summary["by_site"]["_north"]
    assert "_north 44 {:.2f} ({:.2f} to {:.2f})".format(site["metrics"]["auc"], *site["intervals"]["auc"]) in text
    assert f"Mean absolute error {measures_fits['age'].metrics['mae']:#.3g}" in text
    for phrase in ("Comparing models of age", "3 permutations", "ridge regression", "tiny 3"):
        assert phrase in text
    assert "3-fold cross-validation, repeated 2 times" in text


def test_message_about_option_is_omitted_from_summary(measures_study, measures_fits):
    (message,) = (note for note in measures_fits["age"].summary["notes"] if "site='none'" in note)
    summary_section, *other_sections = measures_study.report().html.split("</section>")
    assert message not in extract_text(summary_section)
    assert message in extract_text("".join(other_sections))


def test_shareable_report_omits_ids_small_groups_and_individual_points(measures_study, measures_fits):
    page = measures_study.report(shareable=True).html
    assert measures_fits["age"].summary["verdict"] in extract_text(page)
    assert not re.search(r"person\d|tiny 3 \d", extract_text(page))
    figures = [base64.b64decode(svg).decode() for svg in re.findall(r'svg\+xml;base64,([^"]+)', page)]
    assert not any("tiny" in svg for svg in figures)
    assert any("_north" in svg for svg in figures)
    assert figures[0].count("<use") < 60, "expected markers for the ticks and 10 bins, not for 90 participants"
