"""Reading of a table from a delimited text file or a workbook, at a path or a URL."""

import csv
import zipfile
from collections.abc import Collection

from python_calamine import CalamineError

from megamorph._utils.types import Location
from megamorph.exceptions import MegamorphError
from megamorph.io.files import open_local_copy
from megamorph.io.tables.delimited import DELIMITED_SUFFIXES, read_delimited_rows
from megamorph.io.tables.records import Table
from megamorph.io.tables.sheet import Sheet, build_sheet, check_table_size
from megamorph.io.tables.type_inference import infer_column_types
from megamorph.io.tables.workbook import WORKBOOK_SUFFIXES, read_workbook_rows

TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, *WORKBOOK_SUFFIXES)


def read_table(location: Location, *, text_columns: Collection[str] = ()) -> Table:
    """Read a table, and infer the type of each column as `infer_column_types` describes."""
    return infer_column_types(read_sheet(location), text_columns=text_columns)


def read_sheet(location: Location) -> Sheet:
    """Read a delimited text file, or the participant worksheet of a workbook, with every cell as text."""
    warnings: list[str] = []
    with open_local_copy(location) as path:
        try:
            check_table_size(n_bytes=path.stat().st_size)
            is_workbook = path.suffix.lower() in WORKBOOK_SUFFIXES
            sheet = build_sheet(read_workbook_rows(path, warnings) if is_workbook else read_delimited_rows(path))
        except FileNotFoundError:
            raise MegamorphError(f"{location}: the file is missing") from None
        except (MegamorphError, OSError, csv.Error, CalamineError, zipfile.BadZipFile) as error:
            raise MegamorphError(f"{location}: cannot be read as a table: {error}") from error
    return Sheet(sheet.columns, warnings + sheet.warnings)
