import json
import re

import pandas as pd

from megamorph.report.sections.quality_control import compute_outlier_scores


def render_scan_table(study, directory):
    """Write the study's report, and return the data of its scan table."""
    page = study.report(directory / "report.html").html
    return json.loads(re.search(r'data-widget="scan-table">\s*<script[^>]*>(.*?)</script>', page, re.DOTALL)[1])


def test_scan_table_sorts_worst_first_with_distinct_thumbnails(analyzed_study, tmp_path):
    table = render_scan_table(analyzed_study, tmp_path)
    assert table["rows"][0]["cells"][:3] == [1, "sub-missing", "failed"]
    assert len({table["thumbnails"][row["thumbnail_index"]] for row in table["rows"][1:]}) == 24


def test_thumbnail_limit_keeps_worst_scans(analyzed_study, monkeypatch, tmp_path):
    monkeypatch.setattr("megamorph.report.sections.quality_control._MAX_THUMBNAILS", 3)
    rows = render_scan_table(analyzed_study, tmp_path)["rows"]
    assert [row["thumbnail_index"] for row in rows] == [None, 0, 1, 2] + [None] * 21


def test_outlier_scores_are_one_sided():
    qc_metrics = pd.DataFrame({"noise": [0.03, 0.031, 0.029, 0.032, 0.1, 0.001], "coverage": [1, 1, 1, 0.97, 1, 1]})
    is_outlier = compute_outlier_scores(qc_metrics).max(axis=1) > 3.5
    assert is_outlier.tolist() == [False, False, False, True, True, False]
