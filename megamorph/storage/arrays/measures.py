"""The regional and vertexwise measures: one file for each scan, in which its vectors follow each other.

The scan's record lists each vector's checksum record, in the order of the file.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import override

import numpy as np

from megamorph._utils.linalg import make_block_slices
from megamorph.anatomy.morphometry.measure_specs import parse_vertex_measure_name
from megamorph.storage.arrays.features import FEATURE_DTYPE, FeatureRows, make_checksum_record, parse_vector_length
from megamorph.storage.layout import get_measures_path
from megamorph.storage.store import StudyStore

_SMOOTHED_ROWS_PER_BLOCK = 64


def write_measures(store: StudyStore, row_index: int, vectors: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Write one scan's vectors, and return their checksum records by name."""
    arrays = {name: np.ascontiguousarray(vector, FEATURE_DTYPE) for name, vector in vectors.items()}
    store.write_object(get_measures_path(row_index), b"".join(array.tobytes() for array in arrays.values()))
    return {name: make_checksum_record(array) for name, array in arrays.items()}


def read_measures(store: StudyStore, row_index: int, checksum_records: Mapping[str, str]) -> dict[str, np.ndarray]:
    """Return the vectors that `write_measures` stored. Raise CorruptDataError if one fails its checksums."""
    return {
        name: _open_stored_rows(store, name, [row_index], [checksum_records]).read()[0] for name in checksum_records
    }


@dataclass(frozen=True)
class MeasureRows(FeatureRows):
    """A reference to the vectors of one measure, which start at value `offset` of each scan's file."""

    offset: int = 0

    @override
    def _locate_vectors(self) -> tuple[list[str], int]:
        return [get_measures_path(row_index) for row_index in self.row_indices.tolist()], self.offset


class _SmoothingRows(MeasureRows):
    """A reference to unsmoothed vertex values, which it smooths by the FWHM in `name` as it reads them."""

    @override
    def read(
        self, columns: slice = slice(None), out: np.ndarray | None = None, reference: np.ndarray | None = None
    ) -> np.ndarray:
        from megamorph.anatomy.morphometry.vertex_values import smooth_vertex_measure  # `status` needs no SciPy.

        parsed_name = parse_vertex_measure_name(self.name)
        assert parsed_name is not None
        assert reference is None  # Only stored kernels have one.
        spec, fwhm_mm = parsed_name
        values = np.empty((len(self), len(range(self.n_features)[columns])), FEATURE_DTYPE)
        for rows in make_block_slices(len(self), _SMOOTHED_ROWS_PER_BLOCK):
            values[rows] = smooth_vertex_measure(spec, MeasureRows.read(self.select_rows(rows)), fwhm_mm)[:, columns]
        return values


def open_measure_rows(
    store: StudyStore, name: str, row_indices: Sequence[int], scan_records: Sequence[Mapping[str, str]]
) -> MeasureRows:
    """Return a reference to the measure `name`, given each scan's checksum records, which have the same layout."""
    parsed_name = parse_vertex_measure_name(name)
    if parsed_name is None:
        return _open_stored_rows(store, name, row_indices, scan_records)
    spec, fwhm_mm = parsed_name
    if fwhm_mm == spec.default_fwhm_mm:
        return _open_stored_rows(store, spec.name, row_indices, scan_records)
    rows = _open_stored_rows(store, spec.unsmoothed_name, row_indices, scan_records)
    return _SmoothingRows(store, name, rows.n_features, rows.row_indices, rows.checksums, rows.offset)


def _open_stored_rows(
    store: StudyStore, name: str, row_indices: Sequence[int], scan_records: Sequence[Mapping[str, str]]
) -> MeasureRows:
    rows = MeasureRows.from_checksum_records(store, name, row_indices, [records[name] for records in scan_records])
    if not scan_records:
        return rows
    lengths = list(map(parse_vector_length, scan_records[0].values()))
    return replace(rows, offset=sum(lengths[: list(scan_records[0]).index(name)]))
