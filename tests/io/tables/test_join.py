"""Tests of reading and joining tables with arbitrary cells."""

import random
from contextlib import suppress

import pandas as pd

from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import check_column
from megamorph.io.tables.identifiers import build_participant_table, index_by_scan_id
from megamorph.io.tables.join import join_rows
from megamorph.io.tables.sheet import Sheet

COLUMNS = ["VISCODE", "EXAMDATE", "AGE", "Years_bl", "sex", "days_to_visit", "IMAGEUID", "21003-2.0", "31-0.0", "x"]
IDS = ["999_S_0001", "sub-1", "sub-1_ses-2", "OAS39001_MR_d0030", "a.long.b", "9000011", ""]
CELLS = [
    *("", "NA", "0", "2", "-4", "1,5", "1.234", "1e999", "9" * 400, "²", "٣", "+", "'=1", "M", "male", "bl", "m12"),
    *("d0030", "43831", "20200131", "2020-01-31", "01/02/20", "0001-01-01", "9999-12-31", "a.nii", "~/a.nii"),
]
SCANS = pd.DataFrame(
    [("999_S_0001", None, "2020-01-01"), ("sub-1", "ses-2", None), ("OAS39001", "d0030", None), ("9000011", "2", None)],
    pd.Index(["999_S_0001_I2", "sub-1_ses-2", "OAS39001_d0030", "9000011_2"], name="id"),
    ["participant_id", "session_id", "scan_date"],
    "str",
)


def test_random_cells_raise_only_megamorph_error():
    rng = random.Random(0)
    for _ in range(60):
        columns = {name: tuple(rng.choices(rng.sample(CELLS, 2), k=3)) for name in rng.sample(COLUMNS, 4)}
        sheet = Sheet({"PTID": tuple(rng.choices(IDS, k=3))} | columns, [])
        with suppress(MegamorphError):
            table = build_participant_table(sheet, id_column="PTID", base_directory="/data")
            joined = join_rows(SCANS, table, table_name="t.csv").frame
            assert joined.index.equals(SCANS.index)
            assert index_by_scan_id(table.frame).frame.index.is_unique
            for column in joined:
                check_column(joined, column)
