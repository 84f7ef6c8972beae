"""Tests of reading tables in the forms that spreadsheets and scripts produce."""

import csv
import datetime
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megamorph.exceptions import MegamorphError
from megamorph.io.tables import sheet
from megamorph.io.tables.columns import check_column, find_column, parse_date_column
from megamorph.io.tables.identifiers import index_by_scan_id, read_participant_table
from megamorph.io.tables.read import read_table

deterministic = settings(derandomize=True, database=None, max_examples=60, deadline=None)

ROWS = [
    ["participant_id", "age", "sex", "icv", "seen", "site"],
    ["0010001", "46.71", "M", "1453170.5", "2020-01-31", "Zürich"],
    ["0010002", "34.2", "F", "1309881.25", "2019-11-02", "Guys, London"],
    ["0010003", "", "F", "1507937", "2021-03-15", "Zürich"],
    ["0010004", "71", "F", "1654233.75", "2018-07-24", "Zürich"],
]
CLEAN_FRAME = pd.DataFrame(ROWS[1:], columns=ROWS[0]).replace("", np.nan).astype({"age": float, "icv": float})


def read_participants(path):
    return index_by_scan_id(read_participant_table(path).frame).frame


def format_csv(rows=ROWS, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return stream.getvalue()


def transform_columns(columns, transform):
    column_indices = [ROWS[0].index(column) for column in columns.split()]
    return [
        ROWS[0],
        *([transform(cell) if i in column_indices else cell for i, cell in enumerate(row)] for row in ROWS[1:]),
    ]


def format_with_dates(date_format):
    return format_csv(transform_columns("seen", lambda cell: f"{datetime.date.fromisoformat(cell):{date_format}}"))


def format_european_number(cell):
    return cell and f"{float(cell):,}".translate(str.maketrans(".,", ",."))


@pytest.fixture
def write_content(tmp_path):
    def write_to_file(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_to_file


def write_workbook(path, **rows_by_sheet):
    workbook = openpyxl.Workbook(write_only=True)
    for name, rows in rows_by_sheet.items():
        worksheet = workbook.create_sheet(name)
        for row in rows:
            worksheet.append(row)
    workbook.save(path)
    return path


VARIANTS = {
    "plain": format_csv(),
    **{f"separator {mark!r}": format_csv(delimiter=mark) for mark in "\t;|"},
    "spaces between": format_csv(transform_columns("age", lambda cell: cell or "NA"), delimiter=" "),
    **{f"line end {end!r}": format_csv(lineterminator=end) for end in ("\r\n", "\r")},
    **{encoding: format_csv().encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")},
    **{
        f"dates {form}": format_with_dates(form)
        for form in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%b-%Y", "%B %d, %Y", "%F 09:30")
    },
    **{
        f"missing {code}": format_csv(transform_columns("age", lambda c, code=code: c or code))
        for code in ("NA", "n/a", ".", "#N/A")
    },
    **{
        f"code {code}": format_csv(transform_columns("age", lambda c, code=code: c or code))
        for code in ("-9999", "999", "-1", "-4", "3.4e38")
    },
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "decimal commas": format_csv(transform_columns("age icv", lambda cell: cell.replace(".", ",")), delimiter=";"),
    "thousands points": format_csv(transform_columns("age icv", format_european_number), delimiter=";"),
    "thousands commas": format_csv(transform_columns("icv", lambda cell: f"{float(cell):,}")),
    "titles": "Memory clinic, second wave\nExported: today\n\n" + format_csv(),
    "padded title": format_csv([["Cohort", *[""] * 5], *ROWS]),
    "sep line": "sep=;\n" + format_csv(delimiter=";"),
    "empty rows": format_csv([ROWS[0], [], ROWS[1], [""] * 6, *ROWS[2:], [""] * 6]),
    "empty columns": format_csv([["", *row, "", ""] for row in ROWS]),
    "trailing delimiters": format_csv([ROWS[0], *([*row, ""] for row in ROWS[1:])]),
    "repeated header": format_csv([*ROWS[:3], ROWS[0], *ROWS[3:]]),
    "units": format_csv([ROWS[0], ["", "years", "", "mm3", "", ""], *ROWS[1:]]),
    "summary": format_csv([*ROWS, ["Mean", "50.6", "", "1481305", "", ""]]),
    "spaces": format_csv([[f" {cell}\xa0" for cell in row] for row in ROWS]),
    "one lower-case level": format_csv().replace(",F,13", ",f,13"),
    "capitals": format_csv([["Participant ID", *map(str.upper, ROWS[0][1:])], *ROWS[1:]]),
}


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_table_variant_equals_clean_table(write_content, content):
    frame = read_table(write_content(content)).frame
    assert [find_column(frame, name) for name in CLEAN_FRAME] == list(frame)
    pd.testing.assert_frame_equal(frame.set_axis(CLEAN_FRAME.columns, axis=1), CLEAN_FRAME)


def test_workbook_title_and_data_dictionary_are_skipped(tmp_path):
    typed = CLEAN_FRAME.assign(seen=pd.to_datetime(CLEAN_FRAME["seen"])).astype(object).where(CLEAN_FRAME.notna(), None)
    codes = [["ID", "ETHNIC"], [1, "White"]]
    data = [["Cohort"], [], ROWS[0], *typed.values.tolist()]
    table = read_table(write_workbook(tmp_path / "a.xlsx", codes=codes, data=data))
    pd.testing.assert_frame_equal(table.frame, CLEAN_FRAME)
    assert "'data' was read; these were ignored: codes" in table.warnings[0]


def test_merged_cells_are_filled_downward(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (
        ["participant_id", "Baseline"],
        [None, "site", "age"],
        ["a", "Guys", 1],
        ["b", None, 2],
        ["c", None, 3],
    ):
        workbook.active.append(row)
    for cells in ("A1:A2", "B1:C1", "B3:B4"):
        workbook.active.merge_cells(cells)
    workbook.save(tmp_path / "a.xlsx")
    frame = read_table(tmp_path / "a.xlsx").frame.fillna("")
    assert frame.to_dict("list") == {"participant_id": list("abc"), "site": ["Guys", "Guys", ""], "age": [1, 2, 3]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("participant_id,age\n", "no rows"),
        ("participant_id,age\na,46,7\nb,30\n", "row 2 has 3 cells"),
        ('participant_id,age,site\na,4,"Guys\nb,5,HH\nc,6,HH\n', "quotation mark in line 2"),
        ("participant_id,age,age\na,1,2\n", "two different columns are named 'age'"),
        ("name,age\na,1\n", "no column 'participant_id'"),
        ("participant_id,age\n1.23457E+11,1\n", "rounded by a spreadsheet"),
        (f"participant_id,age\n{'x' * 300},1\n", "exceeds the limit"),
    ],
)
def test_malformed_table_reports_cause(write_content, content, message):
    with pytest.raises(MegamorphError, match=message):
        read_participants(write_content(content))


def test_ambiguous_cells_are_rejected_when_column_is_used(write_content):
    frame = read_table(
        write_content('id,volume,seen,tau\na,"1,234",01/02/2020,200\nb,"2,345",03/04/2020,>1300\nc,,,310\n')
    ).frame
    with pytest.raises(MegamorphError, match="'1,234' could be a decimal mark"):
        check_column(frame, "volume")
    with pytest.raises(MegamorphError, match="could be swapped in '01/02/2020'"):
        parse_date_column(frame, "seen")
    with pytest.raises(MegamorphError, match="also '>1300'"):
        check_column(frame, "tau")
    with pytest.raises(MegamorphError, match="did you mean volume"):
        check_column(frame, "volumes")
    with pytest.raises(MegamorphError, match="thousands separator"):
        check_column(read_table(write_content("id;volume\na;950\nb;1.020\n")).frame, "volume")


def test_two_digit_years_and_compact_dates_are_parsed(write_content):
    frame = read_table(write_content("id,short,compact\na,1/31/20,20200131\nb,2/3/21,20210203\n")).frame
    for column in ("short", "compact"):
        assert parse_date_column(frame, column).dt.strftime("%F").tolist() == ["2020-01-31", "2021-02-03"]


def test_values_resembling_missing_codes_are_kept(write_content):
    columns = {
        "label": [-1, 1, 1, -1, 1, 1],
        "change": [-1, 0, 1, 2, 3, 4],
        "volume": [999, 1020, 870, 1100, 950, 990],
        "amyloid": ["+", "-", "-", "+", "-", "+"],
        "genotype": ["Aa", "AA", "aa", "Aa", "AA", "aa"],
    }
    table = read_table(write_content(pd.DataFrame(columns).to_csv(index=False)))
    assert table.frame.to_dict("list") == columns
    assert table.warnings == ["-1 could be a missing-value code, but was read as a number in change"]


def test_index_columns_duplicates_and_missing_codes_are_handled(write_content):
    """Published tables have unnamed index columns, other ID names, conflicting duplicate rows, and -9999."""
    content = ",Unnamed: 0,SUB_ID,SEX,AGE\n0,1,50002,1,16.8\n1,2,50003,2,-9999\n2,3,50004,1,20\n2,3,50004,2,20\n"
    rows = read_participant_table(write_content(content))
    scans = index_by_scan_id(rows.frame)
    frame = scans.frame
    assert frame.index.tolist() == ["50002", "50003", "50004"]
    np.testing.assert_array_equal(frame[["SEX", "AGE"]], [[1, 16.8], [2, np.nan], [np.nan, 20]])
    assert "-9999 was read as missing in AGE (1 rows)" in rows.warnings
    assert "the rows of 50004 disagree in SEX; those values were set to missing" in scans.warnings


@pytest.mark.real_data
def test_ixi_and_abide_tables_are_read(real_data):
    ixi = read_participants(real_data / "tables/IXI.xls")
    assert len(ixi) == 593
    assert ixi.loc["2", "AGE"] == pytest.approx(35.8, abs=0.01)
    assert ixi["SEX_ID (1=m, 2=f)"].isna().any()
    abide = read_participants(real_data / "tables/abide_phenotypes.csv")
    assert len(abide) == 1112
    assert not abide.isin([-9999, "-9999"]).any(axis=None)
    assert abide["FIQ"].min() == 41


def test_measures_with_one_non_ascii_character_and_moved_id_column(write_content):
    rows = "".join(f"{sign}0.25,2.513,p{index}_01\n" for index, sign in enumerate(["\N{MINUS SIGN}", "", ""]))
    frame = read_participants(write_content(f"change,lh_a_thickness,lh.aparc.thickness\n{rows}"))
    assert frame["change"].to_dict() == {"p0_01": -0.25, "p1_01": 0.25, "p2_01": 0.25}


def test_distant_empty_cell_is_ignored(tmp_path):
    workbook = openpyxl.Workbook()
    for row in ROWS:
        workbook.active.append(row)
    workbook.active["BZ1048576"].number_format = "0.00"
    workbook.save(tmp_path / "far.xlsx")
    pd.testing.assert_frame_equal(read_table(tmp_path / "far.xlsx").frame, CLEAN_FRAME)


def test_size_limits_are_enforced(write_content, tmp_path, monkeypatch):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["XFD1048576"] = "participant_id", 1
    workbook.save(tmp_path / "far.xlsx")
    with pytest.raises(MegamorphError, match="exceeds the limit"):
        read_table(tmp_path / "far.xlsx")
    for limit in ("MAX_CELLS", "MAX_BYTES"):
        with monkeypatch.context() as patch:
            patch.setattr(sheet, limit, 20)
            with pytest.raises(MegamorphError, match="exceeds the limit"):
                read_table(write_content(format_csv()))


@deterministic
@given(
    st.lists(st.lists(st.text('xy ,;|\t"é', max_size=5).map("w{}w".format), min_size=3, max_size=3), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_text_round_trips_with_any_delimiter(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(format_csv([["participant_id", "a", "b"], *rows], delimiter=separator), "utf-8")
    assert read_table(path).frame.to_numpy().tolist() == rows


@deterministic
@given(st.binary(max_size=40) | st.text('id1.,;"\n\t -', max_size=40).map(str.encode), st.sampled_from(["csv", "xlsx"]))
def test_random_content_raises_only_megamorph_error(tmp_path_factory, content, suffix):
    path = tmp_path_factory.getbasetemp() / f"noise.{suffix}"
    path.write_bytes(b"id,a\n" * (len(content) % 2) + content)
    try:
        frame = read_participants(path)
    except MegamorphError:
        return
    assert frame.index.is_unique
