"""Conversion of numeric and genotype columns to feature vectors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import ID_COLUMNS, check_column, find_column

# A pair of nucleotides such as A/G, or of APOE alleles such as e3/e4 (with a Latin or Greek letter).
_GENOTYPE = re.compile(r"([ACGT])[/|: ]?([ACGT])|(?:E|\u0395)?([234])[/|_ ]?(?:E|\u0395)?([234])")


@dataclass(frozen=True)
class MeasureSelection:
    """The matching numeric and genotype `columns`, each genotype column's `alleles`, and the unusable matches."""

    columns: list[str]
    alleles: dict[str, list[str]]
    text_columns: list[str]


def select_measures(frame: pd.DataFrame, patterns: Sequence[str]) -> MeasureSelection:
    """Select the columns that match any of the case-insensitive glob `patterns`, in the order of `frame`."""
    names = [name for name in frame.columns if name not in ID_COLUMNS]
    matched_names: set[str] = set()
    for pattern in patterns:
        if pattern in names:  # An exact name such as "volume [ml]" is not a glob.
            matches = [pattern]
        else:
            matches = [name for name in names if fnmatchcase(name.casefold(), pattern.casefold())]
        if not matches and re.search(r"[*?]", pattern):
            raise MegamorphError(f"no column matches {pattern!r}; the columns are {format_list(names, 20)}")
        matched_names.update(matches or [find_column(frame[names], pattern)])
    columns, alleles, text_columns = [], {}, []
    for name in (name for name in names if name in matched_names):
        if pd.api.types.is_numeric_dtype(frame[name]):
            columns.append(name)
        elif (genotypes := _parse_genotypes(frame[name])) is not None:
            columns.append(name)
            alleles[name] = sorted(set("".join(genotypes.dropna())))
        else:
            text_columns.append(check_column(frame, name))
    if not columns:
        raise MegamorphError(
            f"measures must be numbers or genotypes, but these columns contain text: {format_list(text_columns)}"
        )
    return MeasureSelection(columns, alleles, text_columns)


def extract_measures(frame: pd.DataFrame, columns: Sequence[str], alleles: Mapping[str, Sequence[str]]) -> np.ndarray:
    """Return a float32 feature vector for each row, in the columns' own units, with NaN for an empty cell.

    A column in `alleles` contributes one count for each of its alleles.
    """
    frame_columns = [find_column(frame, name) for name in columns]
    features = []
    for name, column in zip(columns, frame_columns, strict=True):
        if name in alleles:
            features.extend(_count_alleles(frame[column], alleles[name]))
        elif pd.api.types.is_numeric_dtype(frame[column]):
            features.append(frame[column].to_numpy(float))
        else:
            check_column(frame, column)
            raise MegamorphError(f"the column {column!r} must contain numbers, not {frame[column].dropna().iloc[0]!r}")
    return np.stack(features, axis=1).astype(np.float32)


def _parse_genotypes(cells: pd.Series) -> pd.Series | None:
    """Return each genotype as two characters, or None if any cell is not a genotype."""
    matches = {cell: _GENOTYPE.fullmatch(str(cell).upper()) for cell in cells.dropna().unique()}
    genotypes = {cell: "".join(match.groups("")) for cell, match in matches.items() if match}
    return cells.map(genotypes).astype("str") if len(genotypes) == len(matches) else None


def _count_alleles(cells: pd.Series, alleles: Sequence[str]) -> list[np.ndarray]:
    genotypes = _parse_genotypes(cells)
    if genotypes is None or not set("".join(genotypes.dropna())) <= set(alleles):
        raise MegamorphError(
            f"the column {cells.name!r} must contain genotypes with the alleles {format_list(alleles)}"
        )
    return [genotypes.str.count(allele).to_numpy(float, na_value=np.nan) for allele in alleles]
