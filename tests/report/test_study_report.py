import re
from pathlib import Path

import pandas as pd
import pytest

from megamorph import Study
from megamorph.storage.results import save_result
from tests.report.page_text import MARKUP_NAME, extract_text


@pytest.fixture(scope="module")
def full_page(analyzed_study):
    return analyzed_study.report().html


def test_report_describes_cohort_and_exclusions(full_page, cohort_table):
    text, table = extract_text(full_page), pd.read_csv(cohort_table, sep="\t")
    assert "has 25 scans. Usable: 24, from 24 participants at 3 sites" in text
    ages = table.age[table.site == "site2"]
    assert f"site2 8 {ages.mean():.3g} \N{PLUS-MINUS SIGN} {ages.std():.3g}" in text
    assert re.search(r"sub-missing failed \S+ the file is missing", text)
    assert "no age 1 sub-004" in text


def test_methods_state_settings_and_list_cited_references(full_page):
    text = extract_text(full_page)
    assert "template with 4 mm voxels" in text
    assert "from 24 scans" in text
    for title in ("Unified segmentation", "geodesic shooting and", "Gaussian Processes for"):
        assert title in text


def test_user_text_is_escaped(full_page):
    assert MARKUP_NAME in extract_text(full_page)
    assert "<img src=x" not in full_page
    assert "{{7*7}}" in full_page


def test_shareable_report_omits_ids_paths_and_individual_data(full_page, analyzed_study):
    shareable_page = analyzed_study.report(shareable=True).html
    study_directory = str(analyzed_study.store.directory.parent)
    for private_text in ("sub-0", "sub-missing", "image/webp", "Individual scores.", study_directory):
        assert private_text in full_page
        assert private_text not in shareable_page
    assert "participant_id != '[ID]'" in extract_text(shareable_page)
    assert "Peaks." in shareable_page


def test_shareable_report_omits_small_template_and_small_site(analyzed_study, monkeypatch, tmp_path):
    monkeypatch.setattr("megamorph.report.redaction._MIN_TEMPLATE_SCANS", 25)
    monkeypatch.setattr("megamorph._utils.disclosure.MIN_GROUP_SIZE", 9)
    page = analyzed_study.report(tmp_path / "report.html", shareable=True).html
    assert 'data-widget="' not in page
    assert "site2 8 \N{EN DASH} \N{EN DASH}" in extract_text(page)


def test_stale_result_is_listed_but_not_shown(study, tmp_path):
    save_result(study.context.read_snapshot(), "analysis", "vbm age", {"title": "Stale title"}, ["sub-001"])
    (tmp_path / "ages.tsv").write_text("participant_id\tage\nsub-001\t99\n")
    study.ingest(tmp_path / "ages.tsv")
    text = extract_text(study.report(shareable=True).html)
    assert "phenotypes have changed: vbm age" in text
    assert "Stale title" not in text


def test_report_of_unprocessed_study(client, cohort_table, tmp_path):
    study = Study(tmp_path / "new.zarr")
    study.ingest(cohort_table.parent / "scans" / "sub-001_T1w.nii.gz")
    assert "1 not processed yet" in extract_text(study.report().html)


def test_command_prints_path_and_writes_figure_files(cli, finished_study, tmp_path):
    output_path, figure_directory = tmp_path / "report.html", tmp_path / "figures"
    result = cli("report", finished_study, "--out", output_path, "--figures", figure_directory, "--shareable")
    assert (result.exit_code, Path(result.stdout.strip())) == (0, output_path)
    for extension, signature in (("pdf", b"%PDF"), ("png", b"\x89PNG"), ("svg", b"<?xml")):
        assert (figure_directory / f"02-template.{extension}").read_bytes().startswith(signature)


def test_command_rejects_output_without_html_extension(cli, finished_study, tmp_path):
    (tmp_path / "table.tsv").write_text("original")
    result = cli("report", finished_study, "--out", tmp_path / "table.tsv")
    assert (result.exit_code, (tmp_path / "table.tsv").read_text()) == (2, "original")
    assert "must end in .html" in result.stderr
