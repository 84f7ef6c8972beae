"""Reading the input of `predict` and `calibrate`: image files, tables or a study."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from megamorph._utils.types import InputSource
from megamorph.exceptions import MegamorphError
from megamorph.io.paths import is_url
from megamorph.io.tables.columns import normalize_column_name
from megamorph.io.tables.join import join_phenotypes
from megamorph.io.tables.query import select_rows
from megamorph.learn.inference.predictor import Predictor
from megamorph.parallel.executor import DaskExecutor
from megamorph.pipeline.feature_sets import get_feature_set
from megamorph.pipeline.prediction_inputs import InputBatch, InputSpec, iter_study_batches, iter_table_batches
from megamorph.pipeline.table_features import read_prediction_rows
from megamorph.storage.metadata import contains_study
from megamorph.storage.snapshot import Snapshot
from megamorph.storage.store import StudyStore
from megamorph.workflows.prediction.method_compatibility import check_input_method, find_uncalibrated_scans
from megamorph.workflows.prediction.model_content import ModelContent, ModelMetadata
from megamorph.workflows.prediction.options import CalibrateOptions, NewScanOptions, StudyLike

logger = logging.getLogger("megamorph")


@dataclass(frozen=True)
class NewScans:
    """The rows that a model is applied to.

    Attributes
    ----------
    phenotypes
        One row for each scan, with the columns spelled as in training.
    batches
        The features, which are computed as the iterator advances.
    snapshot
        The study that the scans are in, if any.
    uses_t1
        Whether the features depend on the T1 scans.
    """

    phenotypes: pd.DataFrame
    batches: Iterator[InputBatch]
    snapshot: Snapshot | None
    uses_t1: bool

    def find_usable_scans(self, batch: InputBatch) -> np.ndarray:
        """Return a mask of the rows of `batch` whose image passed quality control, or was included by the user."""
        failed_ids = list(batch.qc_failures)
        if self.snapshot is not None:  # A study also flags duplicates, and the scans that the user excluded.
            statuses = self.snapshot.scan_statuses
            failed_ids = [scan_id for scan_id in failed_ids if self.uses_t1 and statuses[scan_id].qc_failures]
        return ~pd.Index(batch.scan_ids).isin(failed_ids)


def read_new_scans(
    content: ModelContent,
    input_spec: InputSpec,
    metadata: ModelMetadata,
    options: NewScanOptions,
    row_filter: str | None,
    executor: DaskExecutor,
) -> NewScans:
    """Return the scans that match the expression `row_filter`. Their phenotypes are validated before any image work."""
    source = _open_source(options.source)
    snapshot = source if isinstance(source, Snapshot) else None
    is_calibration = isinstance(options, CalibrateOptions)
    if input_spec.template is not None:
        check_input_method(metadata, snapshot, is_calibration=is_calibration)
    rows = _read_rows(source, input_spec, options)
    if snapshot is not None and isinstance(content, Predictor) and _is_training_study(snapshot, metadata):
        logger.warning(
            "The model comes from this study, so its predictions for the training scans are optimistic. `Study.fit` "
            "gives out-of-sample predictions."
        )
    if snapshot is not None and not isinstance(content, Predictor):
        rows = _add_measure_columns(rows, snapshot, content.phenotype_columns)
    if row_filter is not None:
        rows = rows[select_rows(rows, row_filter)]
    if rows.empty:
        raise MegamorphError("The input has no scans." if row_filter is None else f"No scan matches {row_filter!r}.")

    training_spellings = {
        normalize_column_name(column): column for column in content.phenotype_columns if column not in rows
    }
    phenotypes = rows.rename(columns=lambda column: training_spellings.pop(normalize_column_name(column), column))
    phenotype_errors = content.validate_phenotypes(phenotypes) if isinstance(content, Predictor) else {}
    if not is_calibration:
        phenotype_errors |= find_uncalibrated_scans(metadata, phenotypes)
    valid_rows = rows.drop(index=list(phenotype_errors))

    def iter_batches() -> Iterator[InputBatch]:
        yield InputBatch([], None, {}, phenotype_errors)
        if snapshot is None:
            yield from iter_table_batches(valid_rows, input_spec, executor, options.orientation)
        else:
            yield from iter_study_batches(snapshot, list(valid_rows.index), input_spec, executor)

    return NewScans(phenotypes, iter_batches(), snapshot, uses_t1=input_spec.template is not None)


def _open_source(source: InputSource | StudyLike) -> InputSource | Snapshot:
    """Return a snapshot if `source` is a study or the location of one, and otherwise `source` itself."""
    if isinstance(source, StudyLike):
        return source.context.read_snapshot()
    locations = [source] if isinstance(source, str | os.PathLike) else list(source)
    if len(locations) == 1:
        store = StudyStore(locations[0])
        if (is_url(store.location) or (store.directory and store.directory.is_dir())) and contains_study(store):
            return Snapshot(store)
    return source


def _read_rows(source: InputSource | Snapshot, input_spec: InputSpec, options: NewScanOptions) -> pd.DataFrame:
    """Return the rows of `source`, joined with `options.table`, and log the warnings from reading them."""
    warnings: list[str] = []
    if isinstance(source, Snapshot):
        rows = source.phenotypes
    else:
        needs_t1 = bool(input_spec.builtin_names)
        table = read_prediction_rows(source, input_spec.descriptions, options.id, needs_t1=needs_t1)
        rows, warnings = table.frame, table.warnings
    if options.table is not None:
        joined = join_phenotypes(rows, options.table)
        rows, warnings = joined.frame, [*warnings, *joined.warnings]
    for warning in warnings:
        logger.warning(warning)
    return rows


def _add_measure_columns(rows: pd.DataFrame, snapshot: Snapshot, columns: list[str]) -> pd.DataFrame:
    """Add those of `columns` that the study stores as measures and not as phenotypes, as it may do with head size."""
    for name in snapshot.feature_set_descriptions:
        value_names = get_feature_set(name, snapshot.feature_set_descriptions).get_value_names()
        for column in (column for column in columns if column in value_names and column not in rows):
            scan_ids = snapshot.list_scans_with_feature(name)
            values = snapshot.get_feature_rows(name, scan_ids).read()[:, value_names.index(column)]
            rows = rows.assign(**{column: pd.Series(values, scan_ids, float)})
    return rows


def _is_training_study(snapshot: Snapshot, metadata: ModelMetadata) -> bool:
    """Return whether the study has the model's input data, or built the model's template.

    A model file identifies no participant, so single training scans cannot be recognized.
    """
    training, current, record = metadata["provenance"], snapshot.get_provenance(), snapshot.template_record
    built_template = record is not None and record.details["sample"] and training["template"] == current["template"]
    return bool(built_template or training["inputs"] == current["inputs"])
