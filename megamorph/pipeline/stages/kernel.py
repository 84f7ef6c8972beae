"""The kernel stage, which stores the inner products of each feature set's vectors in tiles.

A fixed reference vector is subtracted from every vector first, so that the products are accurate in float32.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import call

import numpy as np

from megamorph._utils.executor import Executor
from megamorph.parallel.compilation import load_compiled_kernels
from megamorph.parallel.timing import start_cpu_timer
from megamorph.pipeline.stages.kernel_tiles import TileJob, update_tile
from megamorph.storage.arrays.features import FeatureRows, write_feature_metadata
from megamorph.storage.arrays.images import TemplateHandle
from megamorph.storage.arrays.kernels import (
    REFERENCE_PART,
    delete_kernel_part,
    get_kernel_key,
    get_kernel_path,
    group_by_tile_row,
)
from megamorph.storage.arrays.values import write_value
from megamorph.storage.records import Record, hash_values, write_record
from megamorph.storage.snapshot import Snapshot
from megamorph.storage.store import StudyStore

_REFERENCE_SAMPLE_SIZE = 64


class KernelPlan:
    """The references and tiles that the kernels of the feature sets `names` lack. Creating a plan writes nothing."""

    def __init__(self, snapshot: Snapshot, names: Sequence[str]) -> None:
        self._snapshot, self._names = snapshot, names
        self._records = snapshot.get_records("kernel")
        self._feature_rows = {
            name: snapshot.get_feature_rows(name, scan_ids)
            for name in names
            if (scan_ids := snapshot.list_scans_with_feature(name))
        }
        self._required_keys: set[str] = set()
        self._pending_references: dict[str, Record] = {}
        self._pending_tiles: list[TileJob] = []
        for name, rows in self._feature_rows.items():
            reference_key, reference_record = get_kernel_key(name, REFERENCE_PART), self._plan_reference(rows)
            tile_jobs = list(self._iter_tile_jobs(rows, reference_record.input_hash))
            self._required_keys |= {reference_key, *(job.key for job in tile_jobs)}
            if not self._is_current(reference_key, reference_record.input_hash):
                self._pending_references[name] = reference_record
            self._pending_tiles += [job for job in tile_jobs if not self._is_current(job.key, job.input_hash)]

    @property
    def has_work(self) -> bool:
        return bool(self._pending_references or self._pending_tiles)

    def execute(self, executor: Executor) -> None:
        """Delete obsolete tiles, and compute the pending references and tiles. The caller must hold the lease."""
        store = self._snapshot.store
        for key in self._records.keys() - self._required_keys:
            if key.partition("@")[0] in self._names:
                delete_kernel_part(store, key)
        for name, rows in self._feature_rows.items():
            write_feature_metadata(store, name, (self._snapshot.manifest.row_count, rows.n_features))
        store.create_groups(*(f"kernels/{name}" for name in self._pending_references))
        executor.map(call, self._make_reference_tasks(), "reference")
        executor.map(update_tile, sorted(self._pending_tiles, key=lambda job: -job.operation_count), "kernel")

    def _plan_reference(self, rows: FeatureRows) -> Record:
        """Return the record that the reference vector should have.

        For a built-in feature, the reference is the template's own vector. For an external set, it is the mean of the
        first rows, and is kept for as long as those rows are unchanged.
        """
        if rows.name not in self._snapshot.external_feature_sets:
            return Record(hash_values(self._snapshot.template_digest, rows.name))
        fingerprints = dict(zip(rows.row_indices.tolist(), rows.compute_fingerprints().tolist(), strict=True))
        stored_record = self._records.get(get_kernel_key(rows.name, REFERENCE_PART))
        if stored_record and dict(stored_record.details["sample"]).items() <= fingerprints.items():
            return stored_record
        sample = list(fingerprints.items())[:_REFERENCE_SAMPLE_SIZE]
        return Record(hash_values(sample), details={"sample": sample})

    def _iter_tile_jobs(self, rows: FeatureRows, reference_hash: str) -> Iterator[TileJob]:
        """Yield a job for each tile (i, j) of the lower triangle."""
        tile_rows = {i: rows.select_rows(indices) for i, indices in group_by_tile_row(rows).items()}
        content_hashes = {
            i: hash_values(tile_row.row_indices.tolist(), tile_row.compute_fingerprints().tolist())
            for i, tile_row in tile_rows.items()
        }
        for i in tile_rows:
            for j in tile_rows:
                if j <= i:
                    key = get_kernel_key(rows.name, f"{i}-{j}")
                    input_hash = hash_values(reference_hash, content_hashes[i], content_hashes[j])
                    columns = tile_rows[j] if j < i else None
                    yield TileJob(key, input_hash, reference_hash, tile_rows[i], columns, self._records.get(key))

    def _is_current(self, key: str, input_hash: str) -> bool:
        return key in self._records and self._records[key].input_hash == input_hash

    def _make_reference_tasks(self) -> list[partial[None]]:
        """Return one task for each external set, and one for all built-in features, which share their work."""
        tasks, builtin_records = [], {}
        for name, record in self._pending_references.items():
            if name in self._snapshot.external_feature_sets:
                sample = self._feature_rows[name].select_rows(slice(_REFERENCE_SAMPLE_SIZE))
                tasks.append(partial(_store_mean_reference, sample, record))
            else:
                builtin_records[name] = record
        if builtin_records:
            tasks.append(partial(_store_template_references, self._snapshot.get_template_handle(), builtin_records))
        return tasks


def _store_mean_reference(sample: FeatureRows, record: Record) -> None:
    get_cpu_seconds = start_cpu_timer()
    block_means = [sample.read(columns).mean(axis=0, dtype=np.float64) for columns in sample.get_column_blocks()]
    record = replace(record, cpu_seconds=get_cpu_seconds())
    _write_reference(sample.store, sample.name, np.concatenate(block_means), record)


def _store_template_references(template: TemplateHandle, records: dict[str, Record]) -> None:
    # This loads Numba, which no other task of the stage needs.
    from megamorph.anatomy.features.extraction import compute_reference_vectors

    load_compiled_kernels()
    get_cpu_seconds = start_cpu_timer()
    vectors = compute_reference_vectors(template.read(), list(records))
    cpu_seconds_per_feature = get_cpu_seconds() / len(records)
    for name, record in records.items():
        _write_reference(template.store, name, vectors[name], replace(record, cpu_seconds=cpu_seconds_per_feature))


def _write_reference(store: StudyStore, name: str, vector: np.ndarray, record: Record) -> None:
    key = get_kernel_key(name, REFERENCE_PART)
    write_value(store, get_kernel_path(key), {REFERENCE_PART: vector.astype(np.float32)}, record.input_hash)
    write_record(store, "kernel", key, record)
