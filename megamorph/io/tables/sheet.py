"""Detection of the header and the data rows in a grid of text cells."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import normalize_column_name

MAX_BYTES = 500_000_000
MAX_CELLS = 50_000_000
# The number of leading rows that are searched for the header and the delimiter.
SAMPLE_ROW_COUNT = 50

_SUMMARY_LABEL = re.compile(r"(grand )?(totals?|sum|mean|average|median|sd|std)\W*", re.IGNORECASE)


@dataclass(frozen=True)
class Sheet:
    """A table before type inference: equal-length columns of stripped text, and warnings about skipped rows."""

    columns: dict[str, tuple[str, ...]]
    warnings: list[str]


class _Row(NamedTuple):
    line_number: int
    cells: list[str]


def check_table_size(*, n_bytes: int = 0, n_cells: int = 0) -> None:
    if n_bytes > MAX_BYTES or n_cells > MAX_CELLS:
        raise MegamorphError(f"it exceeds the limit of {MAX_BYTES // 10**6} MB or {MAX_CELLS:,} cells")


def build_sheet(raw_rows: Iterable[list[str]]) -> Sheet:
    """Split rows into named columns, skipping titles, empty rows, repeated headers, units and summaries."""
    rows = _collect_nonempty_rows(raw_rows)
    header_index = _find_header_index([row.cells for row in rows[:SAMPLE_ROW_COUNT]])
    header = rows[header_index].cells
    body = [row for row in rows[header_index + 1 :] if row.cells != header]
    check_table_size(n_cells=len(header) * len(body))
    warnings = []
    while body and _is_summary_row(body[-1].cells):
        warnings.append(f"row {body.pop().line_number} is a summary and was skipped")
    if len(body) > 1 and _is_units_row(body[0].cells, body[1].cells):
        warnings.append(f"row {body.pop(0).line_number} contains units and was skipped")
    if not body:
        raise MegamorphError("it has no rows below its header")
    return Sheet(_transpose_rows(header, body), warnings)


def _collect_nonempty_rows(raw_rows: Iterable[list[str]]) -> list[_Row]:
    rows, n_cells = [], 0
    for line_number, raw_row in enumerate(raw_rows, 1):
        n_cells += len(raw_row)
        check_table_size(n_cells=n_cells)
        cells = [cell.strip() for cell in raw_row]
        if any(cells) and not cells[0].startswith("```"):  # A Markdown code fence around a pasted table.
            rows.append(_Row(line_number, cells))
    if not rows:
        raise MegamorphError("it is empty")
    return rows


def _find_header_index(rows: list[list[str]]) -> int:
    """Return the index of the row that names participant_id, or else of the first row that is mostly filled.

    Titles, export details and group labels above the header fill few columns.
    """
    indices = [index for index, row in enumerate(rows) if "participantid" in map(normalize_column_name, row)]
    if indices:
        return next(index for index in indices if index + 1 not in indices)  # The last row of a merged header.
    filled_counts = [1 + sum(map(bool, row[1:])) for row in rows]  # An index column often has no name.
    return next(index for index, count in enumerate(filled_counts) if 3 * count > 2 * max(filled_counts))


def _is_summary_row(cells: list[str]) -> bool:
    # "SD" can also be initials or a site, but a summary row has no other text.
    return bool(_SUMMARY_LABEL.fullmatch(cells[0])) and not any(re.search(r"[^\W\d_eE]", cell) for cell in cells[1:])


def _is_units_row(cells: list[str], next_cells: list[str]) -> bool:
    """Return whether a row has text above numbers, has no number, and is bracketed or has an empty first cell."""
    above_numbers = [cell for cell, below in zip(cells, next_cells, strict=False) if re.fullmatch(r"[-\d.,]+", below)]
    has_units_format = not cells[0] or all(cell[0] in "([" for cell in cells if cell)
    return has_units_format and any(above_numbers) and not any(re.match(r"[-\d.,]*\d", cell) for cell in cells)


def _transpose_rows(header: list[str], body: list[_Row]) -> dict[str, tuple[str, ...]]:
    """Return the columns by name. An unnamed column is named by its position, or dropped if it is empty."""
    for line_number, cells in body:
        if any(cells[len(header) :]):
            raise MegamorphError(f"row {line_number} has {len(cells)} cells, but the header has {len(header)}")
    padding = [""] * len(header)
    unnamed_columns = zip(*((row.cells + padding)[: len(header)] for row in body), strict=True)
    columns: dict[str, tuple[str, ...]] = {}
    for position, (label, column) in enumerate(zip(header, unnamed_columns, strict=True), 1):
        name = " ".join(label.split()) or (f"column_{position}" if any(column) else "")
        if name and columns.setdefault(name, column) != column:
            raise MegamorphError(f"two different columns are named {name!r}")
    return columns
