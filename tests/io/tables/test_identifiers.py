"""Tests of converting scan IDs to file names."""

from hypothesis import given, settings
from hypothesis import strategies as st

from megamorph.io.tables.identifiers import to_file_stem

deterministic = settings(derandomize=True, database=None, max_examples=60, deadline=None)


@deterministic
@given(st.lists(st.text("a./\\%2F-:\0é", min_size=1, max_size=4), unique=True))
def test_file_stems_are_distinct_and_safe(ids):
    stems = [to_file_stem(scan_id) for scan_id in ids]
    assert len(set(stems)) == len(ids)
    assert not any(stem[0] in ".-" or set(stem) & set("/\\:\0") for stem in stems)
