"""The template stage.

Each iteration is stored as it finishes, so that an interrupted build resumes from it. A frozen template stays in use
until its replacement is complete.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from megamorph._utils.formatting import format_list
from megamorph.anatomy.registration.template import TEMPLATE_ITERATION_COUNT, Template
from megamorph.exceptions import MegamorphError, ScanError
from megamorph.parallel.compilation import precompile_kernels
from megamorph.parallel.executor import DaskExecutor, WorkerCrashError
from megamorph.parallel.progress import show_progress
from megamorph.pipeline.jobs import CRASH_MESSAGE
from megamorph.pipeline.stages.template_iteration import TemplateState, diagnose_scan, run_template_iteration
from megamorph.pipeline.stages.template_sample import (
    get_recorded_sample,
    list_template_candidates,
    select_study_sample,
)
from megamorph.storage.arrays.images import ScanHandle
from megamorph.storage.arrays.values import hash_content, write_value
from megamorph.storage.layout import PENDING_TEMPLATE_KEY, TEMPLATE_KEY, get_velocities_path
from megamorph.storage.metadata import read_settings, update_metadata
from megamorph.storage.records import Record, RecordDetails, delete_record, write_record
from megamorph.storage.removal import delete_other_template_data
from megamorph.storage.snapshot import Snapshot, hash_template_inputs

# A rebuild is suggested if the sample is smaller than this, and the study has grown by this factor.
_SMALL_SAMPLE_SIZE = 20
_REBUILD_GROWTH_FACTOR = 3

_logger = logging.getLogger("megamorph")

type _Sample = Sequence[tuple[int, str]]  # The row index and segmentation hash of each scan


def build_template(snapshot: Snapshot, executor: DaskExecutor, *, rebuild: bool = False) -> None:
    """Build and freeze the template. A current one is replaced only with `rebuild`, or after `set_voxel_size`.

    If a scan fails, the build restarts with a sample that excludes it.
    """
    record = snapshot.template_record
    if record and snapshot.template_digest and not rebuild and snapshot.target_voxel_mm == snapshot.settings.voxel_mm:
        if record.is_damaged:
            _repair_template(snapshot, executor, record)
        _suggest_rebuild(snapshot, len(record.details["sample"]))
        return
    _check_can_build(snapshot, rebuild=rebuild)
    precompile_kernels(executor)
    failed_ids: set[str] = set()
    while True:
        builder = _make_builder(snapshot, executor, failed_ids, needs_current_sample=rebuild)
        try:
            builder.run_remaining_iterations(partial(_write_pending_record, snapshot))
        except ScanError, WorkerCrashError:
            if not (errors := builder.find_failing_scans()):
                raise
        else:
            _freeze_template(builder.state, builder.sample, snapshot.method_version)
            return
        for scan_id, error in errors.items():
            _logger.warning("%s is excluded from the template: %s", scan_id, error)
        failed_ids |= errors.keys()


def import_template(snapshot: Snapshot, template: Template, method_version: int) -> None:
    """Store a frozen template from another study or a model as this study's template."""
    digest, record = hash_content(template), snapshot.template_record
    state = _make_initial_state(snapshot, float(template.voxel_mm))
    state = replace(state, iteration=template.iteration, digest=digest)
    delete_record(snapshot.store, "template", PENDING_TEMPLATE_KEY)
    write_value(snapshot.store, state.path, template, digest)
    # A copy of the study's own template keeps its sample, so that a withdrawal still makes it out of date.
    sample = record.details["sample"] if record and snapshot.template_digest == digest else []
    _freeze_template(state, sample, method_version)


def set_voxel_size(snapshot: Snapshot, voxel_mm: float) -> None:
    """Set the voxel size of the next build. A current template, and its voxel size, stay in use until then."""
    if voxel_mm == snapshot.target_voxel_mm:
        return
    delete_record(snapshot.store, "template", PENDING_TEMPLATE_KEY)
    if snapshot.template_digest is None:
        update_metadata(snapshot.store, replace(snapshot.settings, voxel_mm=voxel_mm))
    elif voxel_mm != snapshot.settings.voxel_mm:
        _write_pending_record(snapshot, _make_initial_state(snapshot, voxel_mm), [])


class _TemplateBuilder:
    """The iterations over one sample."""

    def __init__(self, snapshot: Snapshot, state: TemplateState, scan_ids: list[str], executor: DaskExecutor) -> None:
        self.state, self._executor = state, executor
        self._scans: dict[str, ScanHandle] = {scan_id: snapshot.get_scan_handle(scan_id) for scan_id in scan_ids}
        self.sample = [(scan.row_index, scan.segmentation_hash) for scan in self._scans.values()]

    def run_remaining_iterations(self, save_checkpoint: Callable[[TemplateState, _Sample], None]) -> None:
        store, scans = self.state.store, list(self._scans.values())
        save_checkpoint(self.state, self.sample)
        iterations = range(self.state.iteration, TEMPLATE_ITERATION_COUNT)
        with show_progress("template", len(iterations) * len(scans)) as advance:
            for iteration in iterations:
                store.create_groups(get_velocities_path(iteration + 1))
                previous_path = self.state.path
                self.state = run_template_iteration(self.state, scans, self._executor, advance)
                save_checkpoint(self.state, self.sample)
                store.delete_prefix(previous_path)
                store.delete_prefix(get_velocities_path(iteration))

    def find_failing_scans(self) -> dict[str, str]:
        """Repeat the failed iteration for each scan alone, and return the errors by scan ID."""
        errors = self._executor.map(
            partial(diagnose_scan, self.state), self._scans.values(), "diagnose", on_crash=lambda _: CRASH_MESSAGE
        )
        return {scan_id: error for scan_id, error in zip(self._scans, errors, strict=True) if error}


def _make_builder(
    snapshot: Snapshot, executor: DaskExecutor, excluded_ids: set[str], *, needs_current_sample: bool
) -> _TemplateBuilder:
    """Return a builder that resumes the pending build if its sample is still usable, and otherwise starts anew."""
    state = _make_initial_state(snapshot, snapshot.target_voxel_mm)
    scan_ids, record = select_study_sample(snapshot, excluded_ids), snapshot.pending_template_record
    if (
        record
        and not excluded_ids
        and record.input_hash == hash_template_inputs(state.voxel_mm, snapshot.method_version)
    ):
        recorded_ids = get_recorded_sample(list_template_candidates(snapshot), record)
        if recorded_ids and (recorded_ids == scan_ids or not needs_current_sample):
            scan_ids, details = recorded_ids, record.details
            state = replace(state, iteration=details["round"], digest=details["latest"], cpu_seconds=record.cpu_seconds)
    return _TemplateBuilder(snapshot, state, scan_ids, executor)


def _make_initial_state(snapshot: Snapshot, voxel_mm: float) -> TemplateState:
    """Return the state of a new build, whose paths differ from those of any frozen template."""
    record = snapshot.template_record
    generation = record.details.get("generation", 0) + 1 if record and record.details["digest"] else 0
    return TemplateState(snapshot.store, voxel_mm, generation)


def _repair_template(snapshot: Snapshot, executor: DaskExecutor, record: Record) -> None:
    """Build a damaged template again from its sample. Raise MegamorphError unless the result is identical."""
    segmented = [status for status in snapshot.scan_statuses.values() if status.has_completed("segment")]
    if scan_ids := get_recorded_sample(segmented, record):
        precompile_kernels(executor)
        delete_record(snapshot.store, "template", PENDING_TEMPLATE_KEY)  # Its arrays are about to be overwritten.
        builder = _TemplateBuilder(
            snapshot, _make_initial_state(snapshot, snapshot.target_voxel_mm), scan_ids, executor
        )
        builder.run_remaining_iterations(lambda *_: None)
        if builder.state.digest == record.details["digest"]:
            _freeze_template(builder.state, builder.sample, snapshot.method_version)
            return
    raise MegamorphError(
        "The template is damaged, and this study's scans do not reproduce it. Restore it by passing a model or study "
        "that has it as `template`, or replace it and register every scan again with `Study.run(rebuild=True)`."
    )


def _suggest_rebuild(snapshot: Snapshot, sample_size: int) -> None:
    participant_count = len({status.entry.participant_id for status in list_template_candidates(snapshot)})
    if 0 < sample_size < _SMALL_SAMPLE_SIZE and participant_count >= _REBUILD_GROWTH_FACTOR * sample_size:
        _logger.warning(
            "The frozen template was built from %d of %d participants. `Study.template(rebuild=True)` uses more.",
            sample_size,
            participant_count,
        )


def _check_can_build(snapshot: Snapshot, *, rebuild: bool) -> None:
    record, stale_reason = snapshot.template_record, snapshot.template_stale_reason
    if any(entry.is_merged for entry in snapshot.manifest.entries.values()):
        raise MegamorphError("The study has features merged from other studies, so its template cannot be rebuilt.")
    if record and record.details["borrowed"] and stale_reason and not (rebuild or snapshot.pending_template_record):
        raise MegamorphError(
            f"The template was imported from another study or a model, and {stale_reason}. "
            "Import it again with `template`, or build one from this study with `Study.template(rebuild=True)`."
        )
    statuses = snapshot.scan_statuses.values()
    if pending_ids := [status.entry.scan_id for status in statuses if status.pending_stage in ("ingest", "segment")]:
        raise MegamorphError(
            f"These scans are not segmented yet: {format_list(pending_ids)}. Run `Study.segment` first."
        )
    if stale_reason:
        _logger.warning("Rebuilding the template, because %s.", stale_reason)


def _make_record(state: TemplateState, sample: _Sample, method_version: int, *, is_frozen: bool) -> Record:
    details: RecordDetails = {
        "sample": list(sample),
        "borrowed": is_frozen and not sample,
        "voxel_mm": state.voxel_mm,
        "generation": state.generation,
        "round": state.iteration,
        "latest": state.digest,
        "digest": state.digest if is_frozen else None,
    }
    return Record(hash_template_inputs(state.voxel_mm, method_version), state.cpu_seconds, details)


def _write_pending_record(snapshot: Snapshot, state: TemplateState, sample: _Sample) -> None:
    record = _make_record(state, sample, snapshot.method_version, is_frozen=False)
    write_record(snapshot.store, "template", PENDING_TEMPLATE_KEY, record)


def _freeze_template(state: TemplateState, sample: _Sample, method_version: int) -> None:
    """Put a complete template into use, and then delete the one that it replaces."""
    store, record = state.store, _make_record(state, sample, method_version, is_frozen=True)
    update_metadata(store, replace(read_settings(store), voxel_mm=state.voxel_mm))
    write_record(store, "template", TEMPLATE_KEY, record)
    delete_record(store, "template", PENDING_TEMPLATE_KEY)
    delete_other_template_data(store, state.path)
