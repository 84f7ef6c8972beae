"""The feature vectors of the rows of an input table, computed without a study."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import threadpool_limits

from megamorph._utils.types import InputSource
from megamorph.exceptions import MegamorphError, ScanError
from megamorph.io.datasets.discovery import read_source_rows
from megamorph.io.tables.columns import find_column
from megamorph.io.tables.identifiers import index_by_scan_id
from megamorph.io.tables.records import Table
from megamorph.pipeline.feature_sets import parse_table_feature_set
from megamorph.storage.feature_sets import FeatureSetDescription

if TYPE_CHECKING:  # Loads Numba.
    from megamorph.anatomy.registration.nonlinear import Registration
    from megamorph.anatomy.registration.template import Template


@dataclass(frozen=True)
class RowFeatures:
    """One row's vectors by feature name, and the quality checks that its T1 scan failed."""

    vectors: dict[str, np.ndarray]
    qc_failures: list[str]


def read_prediction_rows(
    source: InputSource,
    descriptions: Mapping[str, FeatureSetDescription],
    id_column: str | None = None,
    *,
    needs_t1: bool = False,
) -> Table:
    """Read the rows to predict, indexed by scan ID, with an extra column of input values for each external set.

    `needs_t1` says that the model also uses built-in features. If it uses only one set of maps, `source` may be the
    map files themselves.
    """
    feature_sets = [parse_table_feature_set(name, description) for name, description in descriptions.items()]
    file_columns = [feature_set.file_column for feature_set in feature_sets if feature_set.file_column]
    needs_t1 = needs_t1 or any(feature_set.requires_registration for feature_set in feature_sets)
    stored_id_column = next((feature_set.id_column for feature_set in feature_sets if feature_set.id_column), None)
    try:
        source_table = read_source_rows(source, id_column=id_column or stored_id_column, file_columns=file_columns)
    except MegamorphError:  # Unlike the training table, this one may have a standard ID column.
        source_table = read_source_rows(source, id_column=id_column, file_columns=file_columns)
    rows = source_table.frame
    if source_table.layout == "images" and len(file_columns) == 1 and file_columns[0] not in rows and not needs_t1:
        rows = rows.rename(columns={"path": file_columns[0]})
    indexed_table = index_by_scan_id(rows)
    table = indexed_table.frame
    if needs_t1:
        find_column(table, "path")  # Raises if the column is missing.
    for feature_set in feature_sets:
        try:
            table = table.assign(**{_get_value_column(feature_set.name): feature_set.extract_values(table)})
        except MegamorphError as error:
            raise MegamorphError(f"The model needs the {feature_set.kind} of {feature_set.name!r}: {error}") from None
    return Table(table, [*source_table.warnings, *indexed_table.warnings])


def compute_row_features(
    row: Mapping[Hashable, Any],
    names: Sequence[str],
    descriptions: Mapping[str, FeatureSetDescription],
    template: Template | None,
    orientation: str | None = None,
    mni_registration: Registration | None = None,
) -> RowFeatures:
    """Compute the built-in and external features `names` of one row. Raise ScanError if the row is unusable."""
    feature_sets = [parse_table_feature_set(name, descriptions[name]) for name in names if name in descriptions]
    values = {feature_set.name: row[_get_value_column(feature_set.name)] for feature_set in feature_sets}
    if missing_names := [name for name, value in values.items() if not isinstance(value, str | np.ndarray)]:
        raise ScanError(f"it has no {', '.join(missing_names)}")
    vectors = {
        feature_set.name: feature_set.compute_vector(values[feature_set.name], orientation)
        for feature_set in feature_sets
        if not feature_set.requires_registration
    }
    if vectors.keys() == set(names):
        return RowFeatures(vectors, [])
    if template is None or not isinstance(row.get("path"), str):
        raise ScanError("it has no T1 scan")
    # These load Numba, which a model of measures or maps does not need.
    from megamorph.anatomy.quality_control import find_qc_failures
    from megamorph.pipeline.scan_processing import compute_builtin_vectors, segment_and_register

    with threadpool_limits(1):  # As on a worker: on a busy machine, BLAS threads only wait for each other.
        scan = segment_and_register(row, template, orientation)
        builtin_names = [name for name in names if name not in values]
        builtin_vectors = compute_builtin_vectors(scan, builtin_names, mni_registration)
        for feature_set in feature_sets:
            if feature_set.requires_registration:
                vectors[feature_set.name] = feature_set.compute_vector(values[feature_set.name], orientation, scan)
    qc_failures = find_qc_failures(scan.segmentation.quality, scan.segmentation.artifact_locations)
    return RowFeatures(builtin_vectors | vectors, qc_failures)


def _get_value_column(feature_set_name: str) -> str:
    return f"set:{feature_set_name}"
