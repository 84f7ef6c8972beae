"""Tests of writing tables."""

import numpy as np
import pandas as pd
import pytest

from megamorph.exceptions import MegamorphError
from megamorph.io.tables.read import read_table
from megamorph.io.tables.write import check_table_name, write_table


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_formulas_are_escaped_and_round_trip(tmp_path, name):
    ids = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "'=quoted", 'a,"b"\tc', "<b>", "007"]
    frame = pd.DataFrame({"participant_id": ids, "=name": np.arange(8) - 3.5})
    write_table(frame, tmp_path / name)
    raw = pd.read_csv(tmp_path / name, sep="," if name.endswith("csv") else "\t", dtype=str)
    assert not any(cell.startswith(tuple("=+-@")) for cell in [*raw.columns, *raw["participant_id"]])
    pd.testing.assert_frame_equal(read_table(tmp_path / name).frame, frame)


def test_output_name_is_validated(tmp_path):
    input_path = tmp_path / "table.csv"
    input_path.write_text("id\na\n")
    check_table_name(input_path, None, tmp_path)
    with pytest.raises(MegamorphError, match="also an input"):
        check_table_name(input_path, tmp_path / ".." / tmp_path.name / input_path.name)
    with pytest.raises(MegamorphError, match="must end in"):
        check_table_name(tmp_path / "age.model")
