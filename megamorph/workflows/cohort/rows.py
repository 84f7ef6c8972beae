"""Row filters on a phenotype table that is indexed by scan ID."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.query import select_rows


def find_missing_values(table: pd.DataFrame, columns: Sequence[str]) -> dict[str, str]:
    """Return an exclusion reason for each scan with a missing value, which names its first such column."""
    reasons: dict[str, str] = {}
    for column in columns:
        for scan_id in table.index[table[column].isna()]:
            reasons.setdefault(scan_id, f"no {column}")
    return reasons


def drop_incomplete_rows(table: pd.DataFrame, columns: Sequence[str]) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return the rows that have a value in all of `columns`, and the exclusion reasons of the other rows."""
    reasons = find_missing_values(table, columns)
    if len(reasons) == len(table):
        raise MegamorphError(
            f"No selected scan has a value in all of the columns {format_list(dict.fromkeys(columns))}."
        )
    return table.drop(index=list(reasons)), reasons


def select_optional_rows(table: pd.DataFrame, expression: str | None, parameter: str) -> np.ndarray | None:
    """Return a mask of the rows that match `expression`, the value of `parameter`, or None if it is None."""
    if expression is None:
        return None
    mask = select_rows(table, expression)
    if not mask.any():
        raise MegamorphError(f"No usable scan matches `{parameter}` {expression!r}.")
    return mask


def find_undecidable_rows(table: pd.DataFrame, expression: str) -> np.ndarray:
    """Return a mask of the rows for which a missing value makes `expression` neither true nor false."""
    is_decidable: np.ndarray = select_rows(table, expression) | select_rows(table, f"not ({expression})")
    return ~is_decidable
