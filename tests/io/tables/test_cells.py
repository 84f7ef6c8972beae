"""Property tests of number and date parsing."""

import datetime

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from megamorph.io.tables.cells import parse_date_candidates, parse_numbers

deterministic = settings(derandomize=True, database=None, max_examples=60, deadline=None)


@deterministic
@given(
    st.lists(st.decimals(-(10**7), 10**7, places=3), min_size=1, max_size=4),
    st.sampled_from([".", ",", ".,", ",.", ", ", ".'"]),
)
def test_numbers_are_parsed_correctly_or_rejected(values, marks):
    translation = str.maketrans({".": marks[0], ",": marks[1:]})
    cells = [f"{value:,}".translate(translation) for value in values]
    np.testing.assert_array_equal(parse_numbers(cells, {marks[0]}), np.array(values, float))
    without_hint = parse_numbers(cells, set())
    assert without_hint is None or without_hint.tolist() == [float(value) for value in values]


@deterministic
@given(
    st.lists(st.dates(datetime.date(1970, 1, 1), datetime.date(2040, 1, 1)), min_size=1, max_size=4),
    st.sampled_from(["%d/%m/%Y", "%m-%d-%Y", "%Y.%m.%d", "%d %b %Y", "%m/%d/%y", "%d.%m.%y", "%y-%m-%d", "%d-%b-%y"]),
)
def test_date_candidates_include_true_dates(dates, date_format):
    expected = {f"{date:{date_format}}": date.isoformat() for date in dates}
    assert expected in parse_date_candidates(expected, allow_two_digit_years=True)
