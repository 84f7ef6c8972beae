"""Writing of tables that are safe to open in a spreadsheet."""

from pathlib import Path

import pandas as pd

from megamorph._utils.types import Location
from megamorph.exceptions import MegamorphError
from megamorph.io.files import check_not_an_input
from megamorph.io.tables.cells import escape_formula
from megamorph.io.tables.delimited import DELIMITED_SUFFIXES


def check_table_name(location: Location, *inputs: Location | None) -> None:
    """Raise if `location` is not the name of a text table, or is one of `inputs`. Call this before any long work."""
    path = Path(location)
    if path.suffix.lower() not in DELIMITED_SUFFIXES or path.is_dir():
        raise MegamorphError(f"The name of an output table must end in .tsv or .csv; got {str(location)!r}.")
    check_not_an_input(location, *inputs)


def write_table(frame: pd.DataFrame, path: str | Path, *, missing_value: str = "n/a") -> None:
    """Write `frame` without its index, as CSV if `path` ends in .csv and otherwise as TSV.

    Text that a spreadsheet would evaluate as a formula gets a leading apostrophe, which `read_table` removes.
    """
    escaped = frame.rename(columns=escape_formula)
    for column_index, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            escaped.isetitem(column_index, frame.iloc[:, column_index].astype(object).map(escape_formula).to_numpy())
    delimiter = "," if Path(path).suffix.lower() == ".csv" else "\t"
    try:
        escaped.to_csv(path, sep=delimiter, index=False, na_rep=missing_value, lineterminator="\n")
    except OSError as error:
        raise MegamorphError(f"{path}: cannot be written: {error}") from error
