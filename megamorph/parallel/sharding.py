"""Shards of a per-scan stage, for batch systems that start independent jobs without a scheduler."""

import re
from dataclasses import dataclass
from typing import Self

from megamorph.exceptions import MegamorphError


@dataclass(frozen=True)
class Shard:
    """The rows whose index modulo `count` is `index`."""

    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse "I/N". N/N is the same shard as 0/N, so that array jobs may count from 0 or from 1."""
        if match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip()):
            index, count = map(int, match.groups())
            if count > 0 and index <= count:
                return cls(index % count, count)
        raise MegamorphError(f"`shard` must be I/N, with I from 0 to N - 1 or from 1 to N, not {text!r}.")

    def contains_row(self, row_index: int) -> bool:
        return row_index % self.count == self.index
