import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megamorph.storage.serializer import deserialize_value, serialize_value


def round_trip_through_json(value):
    document, _ = serialize_value(value)
    return deserialize_value(json.loads(json.dumps(document, allow_nan=False)), {})


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner),
        max_leaves=10,
    )
)
def test_nested_values_round_trip_through_strict_json(value):
    assert round_trip_through_json(value) == value


def test_data_frame_keeps_dtypes_and_missing_values():
    columns = {
        "text": ["007", None],
        "integer": [1, 2],
        "missing": [np.nan, 0.1],
        "infinite": [np.inf, 1],
        "boolean": [True, False],
        "date": pd.to_datetime(["2020-02-29", None]),
    }
    frame = pd.DataFrame(columns, index=["a", "b"])
    pd.testing.assert_frame_equal(round_trip_through_json(frame), frame)


@pytest.mark.parametrize("dtype", ["<U200000000", "S2000000000", "(1000,1000,200)f8"])
def test_oversized_dtype_is_rejected_before_allocation(dtype):
    column = {"name": None, "dtype": dtype, "values": [1]}
    for document in ({"inline": column | {"shape": [1]}}, {"frame": {"index": column, "columns": []}}):
        with pytest.raises(ValueError, match="exceeds the limit"):
            deserialize_value(document, {})
