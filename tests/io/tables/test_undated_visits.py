"""Joins in which only the scans or only the visits have sessions."""

import pandas as pd
import pytest

from megamorph.io.tables.join import join_rows
from megamorph.io.tables.records import Table


def join_visits(scan_columns, visit_sessions):
    """Return the MMSE that each scan of one participant takes from visits at the ages 72, 70 and 71."""
    scans = pd.DataFrame({"participant_id": "a", **scan_columns}).astype({"session_id": "str"})
    visits = pd.DataFrame(
        {"participant_id": "a", "session_id": visit_sessions, "age": [72, 70, 71], "mmse": [22, 30, 26]}
    )
    table = Table(visits.astype({"session_id": "str"}), [])
    return join_rows(scans.set_axis(["a", "a_2"][: len(scans)]), table, table_name="visits.csv").frame["mmse"]


@pytest.mark.parametrize(
    ("scan_columns", "visit_sessions", "expected"),
    [
        ({"session_id": [""], "age": [70]}, ["m24", "bl", "m12"], [30]),
        ({"session_id": [None], "age": [71.2]}, ["m24", "bl", "m12"], [26]),
        ({"session_id": ["1", "2"], "age": [70.1, 71.9]}, None, [30, 22]),
    ],
)
def test_scan_takes_the_visit_at_its_age(scan_columns, visit_sessions, expected):
    assert join_visits(scan_columns, visit_sessions).tolist() == expected


def test_visit_is_not_guessed_without_a_close_age():
    assert join_visits({"session_id": [None]}, ["m24", "bl", "m12"]).isna().all()
    assert join_visits({"session_id": [None], "age": [60]}, ["m24", "bl", "m12"]).isna().all()
