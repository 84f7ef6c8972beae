import pytest

from megamorph import MegamorphError
from megamorph.parallel.sharding import Shard


@pytest.mark.parametrize("first_index", [0, 1])
def test_shards_partition_rows(first_index):
    shards = [Shard.parse(f"{index}/7") for index in range(first_index, first_index + 7)]
    assert all(sum(shard.contains_row(row_index) for shard in shards) == 1 for row_index in range(30))


@pytest.mark.parametrize("text", ["3/2", "0/0", "-1/2", "1", "a/b"])
def test_parse_rejects_invalid_shard(text):
    with pytest.raises(MegamorphError, match="I/N"):
        Shard.parse(text)
