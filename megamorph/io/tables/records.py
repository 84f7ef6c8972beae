"""The records that the table and dataset readers return."""

from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True)
class Table:
    """A data frame, and the warnings for the user from the call that produced it."""

    frame: pd.DataFrame
    warnings: list[str]


@dataclass(frozen=True)
class JoinResult(Table):
    """Scans joined to a phenotype table. `unmatched_ids` are the scans that no row matched."""

    unmatched_ids: list[str]


@dataclass(frozen=True)
class ScanTable(Table):
    """The rows of an input source. `layout` is "table", "images" or the name of a dataset layout such as "BIDS"."""

    layout: str
