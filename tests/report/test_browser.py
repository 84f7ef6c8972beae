"""Tests of the pages in Chromium from the PATH, driven by Playwright."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from megamorph.report.components import ScanTable, ScanTableColumn, ScanTableData, ScanTableRow, Section
from megamorph.report.html import render_page
from tests.report.page_text import MARKUP_NAME

pytestmark = pytest.mark.browser

COUNT_RED_PIXELS_BY_HALF = """canvas => [0, canvas.width / 2].map(x => {
    const {data} = canvas.getContext("2d").getImageData(x, 0, canvas.width / 2, canvas.height);
    return data.filter((red, offset) => offset % 4 == 0 && red > data[offset + 2] + 100).length;
})"""


@pytest.fixture
def page():
    """An offline page that fails its test on any error, dialog, or request for anything but its own file."""
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        arguments = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        page = playwright.chromium.launch(executable_path=chromium, args=arguments).new_page(offline=True)
        errors, requested_urls = [], []
        page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: requested_urls.append(request.url))
        yield page
        assert errors == []
        assert [url for url in requested_urls if not url.startswith(("data:", "blob:"))] == [page.url]


@pytest.fixture(scope="module")
def report(analyzed_study, tmp_path_factory):
    return analyzed_study.report(tmp_path_factory.mktemp("page") / "report.html")


def read_column(page, title):
    """Return the text of the visible cells in a column of the scan table."""
    position = page.locator(".scan-table th").all_text_contents().index(title) + 1
    return page.locator(f".scan-table tbody tr:first-child td:nth-child({position})").all_text_contents()


def test_scan_table_sorts_paginates_searches_and_enlarges(page, report, analyzed_study):
    page.goto(f"file://{report}")
    assert read_column(page, "Scan")[0] == "sub-missing"
    ids_by_icv = analyzed_study.volumes()["icv"].sort_values().index.tolist()
    page.get_by_role("button", name="ICV, ml").click()
    assert read_column(page, "Scan") == ids_by_icv[:12]
    page.get_by_role("button", name="Next").click()
    assert read_column(page, "Scan") == ids_by_icv[12:]
    page.get_by_role("button", name="ICV, ml").click()
    assert read_column(page, "Scan") == ids_by_icv[::-1][:12]
    page.get_by_role("searchbox").fill("ONERROR")
    assert read_column(page, "Site") == [MARKUP_NAME] * 8
    page.locator(".scan-table td img").first.click()
    expect(page.locator("dialog img")).to_be_visible()


def test_viewer_opens_at_left_peak_and_responds_to_input(page, report):
    page.goto(f"file://{report}")
    viewer = page.locator(".slice-viewer").first
    expect(viewer.locator("output")).to_have_text("x -40, y -12, z 20 (mm in the template), value 6")
    axial_canvas = viewer.locator(".slice-row canvas").last
    left_count, right_count = axial_canvas.evaluate(COUNT_RED_PIXELS_BY_HALF)
    assert (left_count > 2000, right_count) == (True, 0)
    axial_canvas.press("ArrowUp")
    expect(viewer.locator("output")).to_contain_text("x -40, y -10, z 20")
    viewer.locator("select").select_option("No overlay")
    assert axial_canvas.evaluate(COUNT_RED_PIXELS_BY_HALF) == [0, 0]
    box = axial_canvas.bounding_box()
    axial_canvas.click(position={"x": 0.8 * box["width"], "y": 0.5 * box["height"]})
    assert 35 < int(viewer.locator("output").text_content().split()[1].rstrip(",")) < 55


def test_figures_render_and_download(page, report):
    page.goto(f"file://{report}")
    widths = page.locator("figure > img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert len(widths) >= 2
    assert min(widths) > 100
    with page.expect_download() as download:
        page.locator("a.download-link").first.click()
    assert b"<svg" in download.value.path().read_bytes()


def test_widgets_work_in_notebook_iframe(page, report, tmp_path):
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{report._repr_html_()}")
    page.goto((tmp_path / "notebook.html").as_uri())
    frame = page.frame_locator("iframe")
    expect(frame.locator(".slice-viewer output").first).to_contain_text("value 6")
    expect(frame.locator(".scan-table output")).to_have_text("1 to 12 of 25")


def test_large_scan_table_renders_one_page_of_rows(page, tmp_path):
    columns = [ScanTableColumn(key=key, title=key, description="", decimals=0) for key in ("rank", "id", "state")]
    rows = [
        ScanTableRow(cells=[index, f"s{index}", "done"], outlier_columns=[], message="", thumbnail_index=None)
        for index in range(10_000)
    ]
    table = ScanTable("", ScanTableData(columns=columns, rows=rows, thumbnails=[]))
    (tmp_path / "large.html").write_text(render_page("Large", "", [Section("Quality", [table])]))
    page.goto((tmp_path / "large.html").as_uri())
    page.get_by_role("button", name="id").click()
    page.keyboard.press("Enter")
    assert read_column(page, "id") == [f"s{index}" for index in range(9999, 9987, -1)]


def test_participant_report_prints_on_one_sheet(page, age_model, finished_study, tmp_path):
    age_model.predict(finished_study, where="participant_id == 'sub-005'", report=tmp_path)
    page.goto((tmp_path / "sub-005.html").as_uri())
    expect(page.locator("figure > img")).to_have_count(2)
    for paper_format in ("A4", "Letter"):
        assert re.search(rb"/Count (\d+)", page.pdf(format=paper_format))[1] == b"1"
