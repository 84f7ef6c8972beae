import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from megamorph.storage.arrays.values import read_value, write_value
from megamorph.storage.store import CorruptDataError, StudyStore


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(arrays(st.sampled_from(["?", "u1", ">i2", "i8", "f4", "f8"]), array_shapes(min_dims=4, max_dims=4, min_side=3)))
def test_written_array_round_trips_and_opens_with_zarr(tmp_path_factory, array):
    store = StudyStore(tmp_path_factory.mktemp("store"))
    write_value(store, "value", {"array": array.T}, "hash")
    np.testing.assert_array_equal(read_value(store, "value", "hash")["array"], array.T)
    np.testing.assert_array_equal(zarr.open_array(store.directory / "value/array-0", mode="r")[...], array.T)


def test_read_value_rejects_other_input_hash(store):
    write_value(store, "value", [1], "old")
    with pytest.raises(CorruptDataError):
        read_value(store, "value", "new")
