"""Tests of row selection by expressions."""

import sqlite3

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megamorph.exceptions import MegamorphError
from megamorph.io.tables.query import select_rows

deterministic = settings(derandomize=True, database=None, max_examples=100, deadline=None)

FRAME = pd.DataFrame(
    {
        "participant_id": ["001", "002", "003", "004", "005"],
        "age": [20, 65.5, np.nan, 70, 45],
        "onset": [25, 60, 30, np.nan, 45],
        "site": ["Guys", "HH", "HH", None, "St Mary's"],
        "scan date": ["2020-01-31", "2021-05-02", None, "2019-12-01", "2020-06-01"],
    }
)


@pytest.mark.parametrize(
    ("expression", "expected_rows"),
    [
        ("age >= 60", [1, 3]),
        ("AGE>=60 & site=='hh'", [1]),
        ("30 < age <= 65.5", [1, 4]),
        ('site in [Guys, "St Mary\'s"]', [0, 4]),
        ("site != HH", [0, 4]),
        ("not age > 50", [0, 4]),
        ("age is missing or site is missing", [2, 3]),
        ("age > onset", [1]),
        ("participant_id == 002", [1]),
        ("`scan date` < 2020-02-01", [0, 3]),
    ],
)
def test_expression_selects_expected_rows(expression, expected_rows):
    assert np.flatnonzero(select_rows(FRAME, expression)).tolist() == expected_rows


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("agee > 3", "did you mean age"),
        ("site == Gyus", "no value 'Gyus'"),
        ("site > 3", "no order"),
        ("age > old", "neither a number nor a column"),
        ("age > 3 site == HH", "expected 'and' or 'or'"),
        ("site == 'HH", "not closed"),
        ("__import__('os').getcwd()", "expected a comparison"),
        ("(" * 200 + "age > 3" + ")" * 200, "nested"),
        ("age > 3 or " * 10_000 + "age > 3", "exceeds the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_expression_reports_cause(expression, message):
    with pytest.raises(MegamorphError, match=message):
        select_rows(FRAME, expression)


COMPARISONS = st.builds(
    "{} {} {}".format,
    st.sampled_from(["age", "onset"]),
    st.sampled_from(["<", "<=", "==", "!=", ">", ">="]),
    st.sampled_from(["45", "-1", "6.55e1", "onset"]),
) | st.sampled_from(["site == 'HH'", "site in ('HH', 'Guys')", "site not in ('Guys')"])


def combine_expressions(operands):
    joined = st.builds("{} {} {}".format, operands, st.sampled_from(["and", "or"]), operands)
    return joined | operands.map("not {}".format) | operands.map("({})".format)


@deterministic
@given(st.recursive(COMPARISONS, combine_expressions, max_leaves=6))
def test_precedence_and_missing_values_match_sqlite(expression):
    database = sqlite3.connect(":memory:")
    FRAME.to_sql("scans", database, index_label="row_index")
    expected = [
        row_index
        for (row_index,) in database.execute(f"select row_index from scans where {expression} order by row_index")
    ]
    database.close()
    assert np.flatnonzero(select_rows(FRAME, expression)).tolist() == expected


@deterministic
@given(
    st.lists(st.sampled_from(["age", "site", "`scan date`", "HH", "3", "in", "is", "not", "or", *"<=(),'"]), max_size=6)
)
def test_random_tokens_raise_only_megamorph_error(tokens):
    try:
        mask = select_rows(FRAME, " ".join(tokens))
    except MegamorphError:
        return
    assert mask.shape == (5,)
