"""Reading of Excel and OpenDocument workbooks as rows of text."""

import datetime
import re
import unicodedata
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from python_calamine import CalamineSheet, CalamineWorkbook

from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import PARTICIPANT_ALIASES, normalize_column_name
from megamorph.io.tables.sheet import MAX_CELLS, SAMPLE_ROW_COUNT, check_table_size

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")

_LAST_CELL_REFERENCE = re.compile(rb'<dimension ref="\w+:([A-Z]+)(\d+)"')
_FILLED_CELL_REFERENCE = re.compile(rb'<c [^<>]*?\br="([A-Z]+)(\d+)"[^<>]*(?<!/)>(?!\s*</c>)')
_CHUNK_BYTES = 2**24


def read_workbook_rows(path: Path, warnings: list[str]) -> list[list[str]]:
    """Return the rows of the first long worksheet with an ID column. A choice is appended to `warnings`."""
    if zipfile.is_zipfile(path):
        _check_uncompressed_size(path)
    supports_merged_cells = path.suffix.lower() != ".ods"
    with CalamineWorkbook.from_path(path) as workbook:
        worksheets = [
            workbook.get_sheet_by_name(name, load_merged_cells=supports_merged_cells) for name in workbook.sheet_names
        ]
        worksheet = _select_worksheet(worksheets, warnings)
        rows = [[_format_cell(cell) for cell in row] for row in worksheet.to_python(skip_empty_area=False)]
        merged_ranges = worksheet.merged_cell_ranges if supports_merged_cells else None
    # A vertically merged cell, such as a site beside its participants, applies to each of its rows.
    for (top, column), (bottom, _) in merged_ranges or []:
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    return rows


def _select_worksheet(worksheets: list[CalamineSheet], warnings: list[str]) -> CalamineSheet:
    candidates = [worksheet for worksheet in worksheets if worksheet.height > 1 and worksheet.width > 1]
    max_height = max((worksheet.height for worksheet in candidates if _has_id_column(worksheet)), default=0)
    # A data dictionary may come first and may have a column named ID, but it is short.
    candidates.sort(key=lambda worksheet: (not _has_id_column(worksheet), 2 * worksheet.height < max_height))
    if len(candidates) > 1:
        ignored_names = ", ".join(worksheet.name for worksheet in candidates[1:])
        warnings.append(f"the sheet {candidates[0].name!r} was read; these were ignored: {ignored_names}")
    return (candidates or worksheets)[0]


def _has_id_column(worksheet: CalamineSheet) -> bool:
    for row in worksheet.to_python(nrows=SAMPLE_ROW_COUNT):
        names = [str(cell) for cell in row if cell]
        keys = [normalize_column_name(name) for name in names]
        if any(key in PARTICIPANT_ALIASES for key in keys) or (keys and keys[0].endswith("id")):
            is_dictionary_entry = len(names) == 2 and names[1].count(" ") > 2  # A name and its description.
            return not is_dictionary_entry
    return False


def _check_uncompressed_size(path: Path) -> None:
    """Check the declared sizes: calamine allocates a whole rectangle, so one distant cell could exhaust memory."""
    with zipfile.ZipFile(path) as archive:
        check_table_size(n_bytes=sum(member.file_size for member in archive.infolist()))
        for name in archive.namelist():
            with archive.open(name) as stream:
                match = _LAST_CELL_REFERENCE.search(stream.read(4096))
                # The declared range includes empty cells that were once formatted, which calamine skips.
                if match and _parse_column_number(match[1]) * int(match[2]) > MAX_CELLS:
                    stream.seek(0)
                    _check_filled_range(stream)


def _check_filled_range(stream: IO[bytes]) -> None:
    n_rows = n_columns = 0
    for letters, digits in _find_filled_cells(stream):
        n_rows, n_columns = max(n_rows, int(digits)), max(n_columns, _parse_column_number(letters))
        if n_rows * n_columns > MAX_CELLS:
            cell = (letters + digits).decode()
            raise MegamorphError(
                f"with the cell {cell}, which is not empty, it exceeds the limit of {MAX_CELLS:,} cells"
            )


def _find_filled_cells(stream: IO[bytes]) -> Iterator[tuple[bytes, bytes]]:
    remainder = b""
    while chunk := stream.read(_CHUNK_BYTES):
        rows, _, remainder = (remainder + chunk).rpartition(b"</row>")
        yield from _FILLED_CELL_REFERENCE.findall(rows)


def _parse_column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * int(26**power) for power, letter in enumerate(reversed(letters)))


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        # The exponent in "1.234e0" keeps the point from being parsed as a thousands separator.
        return str(int(cell)) if cell.is_integer() else re.sub(r"(\.\d{3})$", r"\1e0", repr(cell))
    if isinstance(cell, datetime.date):
        return cell.isoformat()
    return unicodedata.normalize("NFC", str(cell)).replace("\xa0", " ")
