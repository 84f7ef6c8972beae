"""The levels of categorical phenotype columns."""

from collections.abc import Sequence

import numpy as np
import pandas as pd


def format_levels(values: pd.Series) -> np.ndarray:
    """Return each value as a string, so that 1 and 1.0 are the same level."""
    codes, levels = pd.factorize(values, use_na_sentinel=False)
    names = [str(int(level)) if isinstance(level, float) and level.is_integer() else str(level) for level in levels]
    return np.array(names, dtype=object)[codes]


def encode_levels(values: pd.Series, levels: Sequence[str]) -> np.ndarray:
    """Return each value's index in `levels`, or -1 if it is absent.

    An exact match takes precedence over a case-insensitive one, so that genotypes such as AA and Aa stay distinct.
    """
    exact_codes = {level: code for code, level in enumerate(levels)}
    casefolded_codes = {level.casefold(): code for code, level in enumerate(levels)}
    codes = [exact_codes.get(name, casefolded_codes.get(name.casefold(), -1)) for name in format_levels(values)]
    return np.array(codes, dtype=np.int64)
