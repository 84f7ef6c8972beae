"""Reading of CSV and TSV files, with detection of the encoding and the delimiter."""

import csv
import io
import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from megamorph.exceptions import MegamorphError
from megamorph.io.tables.sheet import SAMPLE_ROW_COUNT, check_table_size

DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")

_DELIMITERS = "\t;,|"


def read_delimited_rows(path: Path) -> Iterator[list[str]]:
    """Yield the cells of each row of a delimited text file."""
    # A one-character sample leaves the choice to validity. Scored as prose, a UTF-8 minus sign loses to Windows-1252.
    decoded = charset_normalizer.from_path(
        path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=10, steps=1, chunk_size=1
    ).best()
    if decoded is None:
        raise MegamorphError("it is not text in UTF-8, UTF-16 or Windows-1252")
    text = unicodedata.normalize("NFC", str(decoded)).replace("\xa0", " ").replace("\0", "")
    stream = io.StringIO(text, newline=None)
    sample_lines = list(itertools.islice(filter(str.strip, stream), SAMPLE_ROW_COUNT))
    delimiter = _detect_delimiter(sample_lines)
    check_table_size(n_cells=text.count(delimiter))
    stream.seek(0)
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    first_line_number = 1
    for row in reader:
        # After an unclosed quotation mark, the csv module reads the following rows into one cell.
        if reader.line_num > first_line_number and any(_contains_row(cell, delimiter, sample_lines) for cell in row):
            raise MegamorphError(f"a quotation mark in line {first_line_number} is not closed")
        first_line_number = reader.line_num + 1
        yield row


def _detect_delimiter(lines: list[str]) -> str:
    """Return the delimiter that gives the most lines the same cell count. A space must do so for every line."""
    delimiter = max(_DELIMITERS, key=lambda candidate: _count_consistent_lines(lines, candidate))
    if 2 * _count_consistent_lines(lines, delimiter) < len(lines) == _count_consistent_lines(lines, " "):
        return " "
    return delimiter


def _count_consistent_lines(lines: list[str], delimiter: str) -> int:
    """Return how many lines have the most frequent cell count above one."""
    frequencies = Counter(len(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))) for line in lines)
    return max((frequency for n_cells, frequency in frequencies.items() if n_cells > 1), default=0)


def _contains_row(cell: str, delimiter: str, sample_lines: list[str]) -> bool:
    delimiters_per_row = Counter(line.count(delimiter) for line in sample_lines).most_common(1)[0][0]
    if delimiters_per_row == 0:
        return cell.endswith("\n")
    return "\n" in cell and cell.count(delimiter) >= delimiters_per_row
