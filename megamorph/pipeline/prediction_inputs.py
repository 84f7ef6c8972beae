"""The features that a saved model needs for new scans, in batches, from an input table or from a study."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from megamorph._utils.executor import Executor
from megamorph.exceptions import MegamorphError, ScanError
from megamorph.learn.data.sources import ArraySource, FeatureSource
from megamorph.parallel.compilation import precompile_kernels
from megamorph.pipeline.feature_sets import get_feature_set, requires_template
from megamorph.pipeline.feature_source import StudyFeatureSource
from megamorph.pipeline.table_features import RowFeatures, compute_row_features
from megamorph.storage.arrays.images import ScanHandle
from megamorph.storage.arrays.values import hash_content
from megamorph.storage.feature_sets import FeatureSetDescription
from megamorph.storage.snapshot import Snapshot

if TYPE_CHECKING:  # Loads Numba.
    from megamorph.anatomy.registration.nonlinear import Registration
    from megamorph.anatomy.registration.template import Template

_COMPUTED_ROWS_PER_BATCH = 128
_STORED_ROWS_PER_BATCH = 1024
_ROWS_PER_TASK = 4  # Each task contains the template, and prepares it for registration.
_MAX_ROWS_IN_PROCESS = 2 * _ROWS_PER_TASK

# A row's features, or the error message that explains why it has none.
type _RowResult = RowFeatures | str


@dataclass(frozen=True)
class InputSpec:
    """The inputs of a model: its feature sets, the descriptions of the external ones, and any template.

    `mni_registration` places the built-in parcellation on the template. Only regional and vertexwise measures need it.
    """

    feature_set_names: list[str]
    descriptions: Mapping[str, FeatureSetDescription]
    template: Template | None
    mni_registration: Registration | None = None

    @property
    def tabular_names(self) -> list[str]:
        return [name for name in self.feature_set_names if get_feature_set(name, self.descriptions).is_tabular]

    @property
    def builtin_names(self) -> list[str]:
        return [name for name in self.feature_set_names if name not in self.descriptions]


@dataclass(frozen=True)
class InputBatch:
    """The features of some scans.

    `source` has one row for each of `scan_ids`, and `qc_failures` has a message for those that are flagged. The scans
    in `errors` have no features, and are not among `scan_ids`.
    """

    scan_ids: list[str]
    source: FeatureSource | None
    qc_failures: dict[str, str]
    errors: dict[str, str]


def iter_table_batches(
    rows: pd.DataFrame, input_spec: InputSpec, executor: Executor, orientation: str | None
) -> Iterator[InputBatch]:
    """Compute the features of `rows`, which come from `read_prediction_rows`."""
    compute_features = partial(_compute_table_row_features, input_spec, orientation)
    rows_by_id = dict(zip(rows.index, rows.to_dict("records"), strict=True))
    is_tabular = input_spec.template is None and input_spec.tabular_names == input_spec.feature_set_names
    for scan_ids in batched(rows.index, max(len(rows), 1) if is_tabular else _COMPUTED_ROWS_PER_BATCH, strict=False):
        yield _compute_batch(compute_features, {key: rows_by_id[key] for key in scan_ids}, input_spec, executor)


def iter_study_batches(
    snapshot: Snapshot, scan_ids: Sequence[str], input_spec: InputSpec, executor: Executor
) -> Iterator[InputBatch]:
    """Read a study's stored features if they match the model's, and otherwise register its stored segmentations."""
    for name, description in input_spec.descriptions.items():
        if name not in snapshot.feature_set_descriptions:
            raise MegamorphError(
                f"The model needs the feature set {name!r}, which the study lacks. Give a table instead."
            )
        if snapshot.feature_set_descriptions[name] != description:
            raise MegamorphError(
                f"The model needs the feature set {name!r}, which in this study has other columns, another space or "
                "other settings. Give a table instead."
            )
    if input_spec.template is None:
        return _iter_stored_batches(snapshot, scan_ids, input_spec)
    is_same_template = snapshot.template_digest == hash_content(input_spec.template)
    if is_same_template and all(_is_stored(snapshot, scan_ids, name) for name in input_spec.builtin_names):
        return _iter_stored_batches(snapshot, scan_ids, input_spec)
    if not is_same_template and requires_template(input_spec.descriptions.keys(), input_spec.descriptions):
        raise MegamorphError(
            "The study's images or maps of change were warped to another template than the model's. "
            "For images, give a table instead."
        )
    return _iter_registered_batches(snapshot, scan_ids, input_spec, executor)


def _is_stored(snapshot: Snapshot, scan_ids: Sequence[str], name: str) -> bool:
    """Return whether the study has computed the built-in feature `name` for those of the scans that it can."""
    if snapshot.is_builtin_measure(name):
        return not any(snapshot.scan_statuses[scan_id].needs_measures() for scan_id in scan_ids)
    return name in snapshot.settings.feature_names


@dataclass(frozen=True)
class _SegmentedScan:
    """A scan of a study, with its external vectors and the reasons for which the study excludes it."""

    handle: ScanHandle
    external_vectors: dict[str, np.ndarray]
    exclusion_reasons: list[str]


def _iter_stored_batches(snapshot: Snapshot, scan_ids: Sequence[str], input_spec: InputSpec) -> Iterator[InputBatch]:
    names = input_spec.feature_set_names
    available_ids = set(scan_ids).intersection(*map(snapshot.list_scans_with_feature, names))
    reasons = snapshot.get_exclusion_reasons(names)
    yield InputBatch([], None, {}, {scan_id: reasons[scan_id] for scan_id in scan_ids if scan_id not in available_ids})
    selected_ids = [scan_id for scan_id in scan_ids if scan_id in available_ids]
    for batch_ids in batched(selected_ids, _STORED_ROWS_PER_BATCH, strict=False):
        qc_failures = {scan_id: reasons[scan_id] for scan_id in batch_ids if scan_id in reasons}
        yield InputBatch(list(batch_ids), StudyFeatureSource(snapshot, names, batch_ids), qc_failures, {})


def _iter_registered_batches(
    snapshot: Snapshot, scan_ids: Sequence[str], input_spec: InputSpec, executor: Executor
) -> Iterator[InputBatch]:
    external_names, statuses = list(input_spec.descriptions), snapshot.scan_statuses
    segmented_ids = set(snapshot.list_completed_scans("segment"))
    available_ids = segmented_ids.intersection(*map(snapshot.list_scans_with_feature, external_names))
    reasons = snapshot.get_exclusion_reasons(external_names)
    errors = {
        scan_id: reasons.get(scan_id) or snapshot.get_scan_state(statuses[scan_id])[1] or "no T1 scan"
        for scan_id in scan_ids
        if scan_id not in available_ids
    }
    yield InputBatch([], None, {}, errors)
    compute_features = partial(_compute_segmented_scan_features, input_spec)
    selected_ids = [scan_id for scan_id in scan_ids if scan_id in available_ids]
    for batch_ids in batched(selected_ids, _COMPUTED_ROWS_PER_BATCH, strict=False):
        external_arrays = {name: snapshot.get_feature_rows(name, batch_ids).read() for name in external_names}
        scans = {
            scan_id: _SegmentedScan(
                snapshot.get_scan_handle(scan_id),
                {name: array[index] for name, array in external_arrays.items()},
                statuses[scan_id].get_exclusion_reasons(),
            )
            for index, scan_id in enumerate(batch_ids)
        }
        yield _compute_batch(compute_features, scans, input_spec, executor)


def _compute_table_row_features(
    input_spec: InputSpec, orientation: str | None, row: Mapping[Hashable, Any]
) -> RowFeatures:
    names, descriptions = input_spec.feature_set_names, input_spec.descriptions
    return compute_row_features(row, names, descriptions, input_spec.template, orientation, input_spec.mni_registration)


def _compute_segmented_scan_features(input_spec: InputSpec, scan: _SegmentedScan) -> RowFeatures:
    # These load Numba, which stored features do not need.
    from megamorph.anatomy.registration.nonlinear import register_to_template
    from megamorph.pipeline.scan_processing import RegisteredScan, compute_builtin_vectors

    segmentation, template = scan.handle.read_segmentation(), input_spec.template
    assert template is not None
    registered_scan = RegisteredScan(segmentation, register_to_template(segmentation, template), template)
    builtin_vectors = compute_builtin_vectors(registered_scan, input_spec.builtin_names, input_spec.mni_registration)
    return RowFeatures(builtin_vectors | scan.external_vectors, scan.exclusion_reasons)


def _compute_batch[Item](
    compute_features: Callable[[Item], RowFeatures],
    items_by_id: Mapping[str, Item],
    input_spec: InputSpec,
    executor: Executor,
) -> InputBatch:
    """Compute the features of some scans, on workers only if there are many that need registration."""
    items = list(items_by_id.values())
    if input_spec.template is None or len(items) <= _MAX_ROWS_IN_PROCESS:
        results = _compute_row_results(compute_features, items)
    else:
        precompile_kernels(executor)
        task_results: list[list[_RowResult]] = executor.map(
            partial(_compute_row_results, compute_features),
            batched(items, _ROWS_PER_TASK, strict=False),
            "predict",
            on_crash=lambda task_items: ["its worker died"] * len(task_items),
        )
        results = list(chain.from_iterable(task_results))
    return _assemble_batch(dict(zip(items_by_id, results, strict=True)), input_spec)


def _compute_row_results[Item](
    compute_features: Callable[[Item], RowFeatures], items: Sequence[Item]
) -> list[_RowResult]:
    results: list[_RowResult] = []
    for item in items:
        try:
            results.append(compute_features(item))
        except ScanError as error:
            results.append(str(error))
    return results


def _assemble_batch(results: Mapping[str, _RowResult], input_spec: InputSpec) -> InputBatch:
    features = {scan_id: result for scan_id, result in results.items() if isinstance(result, RowFeatures)}
    errors = {scan_id: result for scan_id, result in results.items() if isinstance(result, str)}
    if not features:
        return InputBatch([], None, {}, errors)
    arrays = {
        name: np.array([row.vectors[name] for row in features.values()], np.float32)
        for name in input_spec.feature_set_names
    }
    qc_failures = {scan_id: "; ".join(row.qc_failures) for scan_id, row in features.items() if row.qc_failures}
    return InputBatch(list(features), ArraySource(arrays, tabular_names=input_spec.tabular_names), qc_failures, errors)
