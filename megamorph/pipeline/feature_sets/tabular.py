"""Feature sets whose values are columns of a table."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Self, override

import numpy as np
import pandas as pd

from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import normalize_column_name
from megamorph.io.tables.measures import extract_measures, select_measures
from megamorph.pipeline.feature_sets.base import TableFeatureSet
from megamorph.storage.feature_sets import FeatureSetDescription

if TYPE_CHECKING:  # Loads Numba.
    from megamorph.pipeline.scan_processing import RegisteredScan


class TabularFeatureSet(TableFeatureSet[np.ndarray]):
    """Numeric measures and genotypes.

    The description has `columns`, and `alleles`, which lists the alleles of each genotype column.
    """

    kind = "measures"
    is_tabular = True

    @classmethod
    def from_table(cls, name: str, table: pd.DataFrame, patterns: Sequence[str]) -> tuple[Self, list[str]]:
        """Return the set of the columns that match `patterns`, and the matching text columns, which it omits."""
        selection = select_measures(table, patterns)
        description = {"kind": cls.kind, "columns": selection.columns, "alleles": selection.alleles}
        return cls(name, description), selection.text_columns

    def is_compatible(self, stored_description: FeatureSetDescription, table: pd.DataFrame) -> bool:
        """Return whether a stored set has the same columns as this one, and can encode the values in `table`."""
        stored_columns = stored_description.get("columns", [])
        if {*map(normalize_column_name, stored_columns)} == {*map(normalize_column_name, self.measure_columns)}:
            with suppress(MegamorphError):
                extract_measures(table, stored_columns, stored_description["alleles"])
                return True
        return False

    @property
    @override
    def measure_columns(self) -> list[str]:
        return list(self.description["columns"])

    @property
    @override
    def input_columns(self) -> list[str]:
        return self.measure_columns

    @override
    def get_value_names(self) -> list[str]:
        alleles = self.description["alleles"]
        return [
            name
            for column in self.measure_columns
            for name in ([f"{column} {allele}" for allele in alleles[column]] if column in alleles else [column])
        ]

    @override
    def extract_values(self, table: pd.DataFrame) -> pd.Series:
        vectors = extract_measures(table, self.measure_columns, self.description["alleles"])
        return pd.Series(list(vectors), table.index, object)[~np.isnan(vectors).all(axis=1)]

    @override
    def get_hash_inputs(self, value: np.ndarray, orientation: str | None) -> tuple[str | None, ...]:
        return (value.tobytes().hex(),)

    @override
    def compute_vector(
        self, value: np.ndarray, orientation: str | None, scan: RegisteredScan | None = None
    ) -> np.ndarray:
        return value
