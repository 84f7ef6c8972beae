"""The stages from image files to kernels. Each one computes only what is missing or stale."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from megamorph._utils.executor import Executor
from megamorph._utils.formatting import format_list
from megamorph._utils.types import Location
from megamorph.anatomy import METHOD_VERSION
from megamorph.anatomy.features.registry import MAP_FEATURE_SPECS, parse_feature_name
from megamorph.anatomy.morphometry.measure_specs import MEASURE_NAMES
from megamorph.anatomy.registration.template import Template
from megamorph.exceptions import MegamorphError
from megamorph.parallel.executor import DaskExecutor
from megamorph.parallel.sharding import Shard
from megamorph.parallel.subprocess_executor import SubprocessExecutor
from megamorph.pipeline.jobs import Job, run_jobs
from megamorph.pipeline.stages.ingest import make_ingest_jobs
from megamorph.pipeline.stages.kernel import KernelPlan
from megamorph.pipeline.stages.measure import measure_scans
from megamorph.pipeline.stages.register import make_register_jobs
from megamorph.pipeline.stages.segment import make_segment_jobs
from megamorph.pipeline.stages.template import build_template, import_template, set_voxel_size
from megamorph.storage.arrays.values import hash_content
from megamorph.storage.lease import Lease, get_shard_scope
from megamorph.storage.metadata import contains_study, update_metadata, write_method_version
from megamorph.storage.records import refresh_record_index
from megamorph.storage.removal import delete_unused_features, list_unused_features
from megamorph.storage.scan_status import ScanStatus
from megamorph.storage.snapshot import Snapshot
from megamorph.storage.store import StudyStore
from megamorph.workflows.context import StudyContext
from megamorph.workflows.curation import describe_rebuild_cost, parse_shard
from megamorph.workflows.options import TemplateOptions
from megamorph.workflows.prediction.saved_model import load_model
from megamorph.workflows.upgrade import check_can_segment, check_template_method, upgrade_method

logger = logging.getLogger("megamorph")

_PREREQUISITE_STAGES = {"ingest": (), "segment": ("ingest",), "register": ("ingest", "segment")}


def import_images(context: StudyContext, *, detect_changes: bool, shard: str | None = None) -> None:
    """Copy the image files that are not stored yet into the study, and with `detect_changes` those that changed."""
    _run_scan_stage(context, "ingest", partial(make_ingest_jobs, check_for_changes=detect_changes), shard)


def segment_scans(context: StudyContext, *, shard: str | None = None, rebuild: bool = False) -> None:
    """Segment each scan's tissues and intracranial space. `rebuild` replaces the results of an earlier method."""
    with context.open_executor():
        if rebuild:
            with _acquire_stage_lease(context, "segment", shard):
                upgrade_method(context)
        if not shard:
            import_images(context, detect_changes=False)
        _run_scan_stage(context, "segment", _prepare_segment_jobs, shard)


def update_template(context: StudyContext, options: TemplateOptions) -> None:
    """Build the template from a sample of scans and freeze it, or use that of another study or a model."""
    with context.open_executor() as executor, context.acquire_lease("template"):
        snapshot = context.read_snapshot()
        method_version = METHOD_VERSION if options.rebuild else snapshot.method_version
        template = None if options.template is None else load_external_template(options.template, method_version)
        if not options.rebuild:
            check_template_is_kept(snapshot, template)
        if snapshot.method_version != method_version:
            segment_scans(context, rebuild=True)
        if template is None:
            build_template(context.read_snapshot(), executor, rebuild=options.rebuild)
        else:
            use_external_template(context, template, method_version)


def register_scans(context: StudyContext, *, shard: str | None = None) -> None:
    """Register each scan to the frozen template, and store its features and its regional measures."""
    selected_shard = parse_shard(shard)
    with context.open_executor() as executor, _acquire_stage_lease(context, "register", shard):
        _run_scan_stage(context, "register", make_register_jobs, shard)
        snapshot = context.read_snapshot()
        statuses = [status for status in _select_shard(snapshot, selected_shard) if status.needs_measures(retry=True)]
        measure_scans(snapshot, statuses, _choose_executor(executor, shard))


def ensure_measures(context: StudyContext, snapshot: Snapshot, scan_ids: Collection[str] | None = None) -> Snapshot:
    """Measure the registered scans among `scan_ids` that have no record of that stage, as in an earlier study.

    Return a current snapshot with the phenotypes of `snapshot`.
    """

    def list_pending_scans(snapshot: Snapshot) -> list[ScanStatus]:
        statuses = snapshot.scan_statuses.items()
        return [status for key, status in statuses if status.needs_measures() and (scan_ids is None or key in scan_ids)]

    if not list_pending_scans(snapshot):
        return snapshot
    with context.open_executor() as executor, context.acquire_lease("measure"):
        locked_snapshot = context.read_snapshot()
        measure_scans(locked_snapshot, list_pending_scans(locked_snapshot), executor)
    return _refresh_snapshot(context, snapshot)


def run_image_stages(context: StudyContext, *, rebuild_template: bool = False) -> None:
    """Take every stored scan through segmentation, the template and registration."""
    with context.open_executor():
        segment_scans(context)
        update_template(context, TemplateOptions(rebuild=rebuild_template))
        register_scans(context)


def update_all_kernels(context: StudyContext) -> None:
    """Update the kernel of every stored feature, and then delete the features that the settings no longer list."""
    snapshot = context.read_snapshot()
    if not any(snapshot.list_scans_with_feature(name) for name in snapshot.feature_names):
        raise MegamorphError("No scan has features yet. Run `Study.register`, or see `Study.status`.")
    snapshot = update_kernels(context, snapshot.kernel_names)
    if list_unused_features(snapshot):
        with context.acquire_lease("kernel"):
            delete_unused_features(context.read_snapshot())


def update_kernels(context: StudyContext, feature_names: Sequence[str]) -> Snapshot:
    """Return a snapshot in which the kernels of `feature_names` are current. Nothing is written if they already are."""
    snapshot = context.read_snapshot()
    names = [name for name in feature_names if name in snapshot.kernel_names]
    if not KernelPlan(snapshot, names).has_work:
        return snapshot
    with context.open_executor() as executor, context.acquire_lease("kernel"):
        KernelPlan(context.read_snapshot(), names).execute(executor)
        refresh_record_index(context.store, "kernel")
    return context.read_snapshot()


def resolve_feature_names(snapshot: Snapshot, names: Sequence[str]) -> list[str]:
    """Return the canonical feature names. One without a width, such as "momentum", expands to each study width."""
    resolved_names = []
    for name in names:
        if name in snapshot.feature_names or snapshot.is_builtin_measure(name):
            resolved_names.append(name)
        elif not snapshot.has_t1:
            raise MegamorphError(
                f"The study has no features {name!r}; it has {format_list(snapshot.feature_names, 30)}."
            )
        elif name in MAP_FEATURE_SPECS:
            resolved_names += [f"{name}_{fwhm_mm:g}mm" for fwhm_mm in snapshot.settings.fwhms_mm]
        else:
            resolved_names.append(_normalize_feature_name(name, snapshot))
    return list(dict.fromkeys(resolved_names))


def ensure_features(context: StudyContext, snapshot: Snapshot, feature_names: Sequence[str]) -> Snapshot:
    """Return a snapshot with the phenotypes of `snapshot`, in which each registered scan has `feature_names`."""
    if any(map(snapshot.is_builtin_measure, feature_names)):
        snapshot = ensure_measures(context, snapshot)
    t1_names = [
        name
        for name in feature_names
        if name not in snapshot.external_feature_sets and not snapshot.is_builtin_measure(name)
    ]
    new_names = [name for name in t1_names if name not in snapshot.feature_names]
    names_by_scan = [
        snapshot.scan_statuses[scan_id].get_details("register").get("features", {})
        for scan_id in snapshot.list_completed_scans("register")
    ]
    if not new_names and all(name in stored_names for stored_names in names_by_scan for name in t1_names):
        return snapshot
    if new_names:
        check_no_merged_scans(context)
    snapshot.get_template_handle()  # Raises if there is no template.
    with context.acquire_lease("register"):
        settings = context.read_snapshot().settings
        update_metadata(context.store, replace(settings, extra_features=(*settings.extra_features, *new_names)))
        _run_scan_stage(context, "register", make_register_jobs, None)
    return _refresh_snapshot(context, snapshot)


def _refresh_snapshot(context: StudyContext, snapshot: Snapshot) -> Snapshot:
    """Return the study's current contents, with the phenotypes of `snapshot`, to which a table may be joined."""
    updated_snapshot = context.read_snapshot()
    updated_snapshot.phenotypes = snapshot.phenotypes
    return updated_snapshot


def load_external_template(location: Location, method_version: int) -> Template:
    """Read the frozen template of a study or a saved model, for scans that are processed by `method_version`."""
    store = StudyStore(location)
    if contains_study(store):
        snapshot = Snapshot(store)
        check_template_method(snapshot.method_version, method_version, location)
        return snapshot.read_template()
    if store.directory and not store.directory.is_file():
        raise MegamorphError(f"`template` must be a study or a model, but there is neither at {str(location)!r}.")
    model = load_model(location)
    if model.template is None:
        raise MegamorphError(f"The model {str(location)!r} has no template: it was not trained on T1 scans.")
    check_template_method(model.about["method"], method_version, location)
    return model.template


def use_external_template(context: StudyContext, template: Template, method_version: int) -> None:
    """Make `template`, which `method_version` built, the study's frozen template. The caller holds the lease."""
    snapshot, digest = context.read_snapshot(), hash_content(template)
    record = snapshot.template_record
    if record and snapshot.template_digest == digest and not record.is_damaged:
        set_voxel_size(snapshot, template.voxel_mm)  # Cancels a pending replacement.
        return
    if not record or record.details["latest"] != digest:
        check_no_merged_scans(context)
    write_method_version(context.store, method_version)
    import_template(snapshot, template, method_version)


def check_template_is_kept(snapshot: Snapshot, template: Template | None, voxel_mm: float | None = None) -> None:
    """Raise if using `template`, or the voxel size `voxel_mm`, would replace the study's frozen template."""
    if snapshot.template_digest is None:
        return
    if template and hash_content(template) != snapshot.template_digest:
        conflict = "differs from that of `template`"
    elif voxel_mm is not None and voxel_mm not in (snapshot.settings.voxel_mm, snapshot.target_voxel_mm):
        conflict = f"has {snapshot.settings.voxel_mm:g} mm voxels, which conflicts with `voxel={voxel_mm:g}`"
    else:
        return
    raise MegamorphError(
        f"The study's frozen template {conflict}. Replacing it needs `rebuild=True`. {describe_rebuild_cost(snapshot)}"
    )


def check_no_merged_scans(context: StudyContext) -> None:
    """Raise if the study has merged scans, whose features cannot be recomputed after a change of settings."""
    if any(entry.is_merged for entry in context.read_snapshot().manifest.entries.values()):
        raise MegamorphError(
            "The study has features that were merged from other studies without their images, so its template, "
            "voxel size and features cannot change."
        )


def _normalize_feature_name(name: str, snapshot: Snapshot) -> str:
    try:
        feature, fwhm_mm = parse_feature_name(name)
    except MegamorphError as error:
        added_names = format_list(snapshot.external_feature_sets)
        hint = f"; the added feature sets are {added_names}" if added_names else ""
        raise MegamorphError(f"{error} The regional measures are {', '.join(MEASURE_NAMES)}{hint}.") from None
    return f"{feature}_{fwhm_mm:g}mm" if fwhm_mm else feature


def _prepare_segment_jobs(snapshot: Snapshot, statuses: list[ScanStatus]) -> list[Job]:
    """Return the pending jobs, after recording the method that they use. A study of an earlier method has none."""
    scan_ids = [
        status.entry.scan_id
        for status in statuses
        if status.pending_stage == "segment" or ("segment" in status.records and status.records["segment"].is_damaged)
    ]
    check_can_segment(snapshot, scan_ids)
    if snapshot.method_version != METHOD_VERSION:
        return []  # Not even a failed scan is retried.
    if jobs := make_segment_jobs(snapshot, statuses):
        write_method_version(snapshot.store, METHOD_VERSION)
    return jobs


def _acquire_stage_lease(context: StudyContext, stage: str, shard: str | None) -> AbstractContextManager[Lease]:
    if not shard:
        return context.acquire_lease(stage)
    selected_shard = parse_shard(shard)
    scope = get_shard_scope(stage, selected_shard.index, selected_shard.count)
    return context.acquire_lease(f"{stage} --shard {shard}", scope=scope)


def _select_shard(snapshot: Snapshot, shard: Shard) -> list[ScanStatus]:
    return [status for status in snapshot.scan_statuses.values() if shard.contains_row(status.entry.row_index)]


def _choose_executor(executor: DaskExecutor, shard: str | None) -> Executor:
    return SubprocessExecutor() if shard and not executor.is_user_specified else executor


def _run_scan_stage(
    context: StudyContext, stage: str, make_jobs: Callable[[Snapshot, list[ScanStatus]], list[Job]], shard: str | None
) -> None:
    """Run a per-scan stage on all scans, or on one shard under a lease that covers only that shard."""
    selected_shard = parse_shard(shard)
    with context.open_executor() as executor, _acquire_stage_lease(context, stage, shard):
        snapshot = context.read_snapshot()
        statuses = _select_shard(snapshot, selected_shard)
        jobs = make_jobs(snapshot, statuses)
        prerequisites = _PREREQUISITE_STAGES[stage]
        if blocked_ids := [status.entry.scan_id for status in statuses if status.pending_stage in prerequisites]:
            logger.warning("These scans wait for an earlier stage than %s: %s", stage, format_list(blocked_ids))
        run_jobs(_choose_executor(executor, shard), jobs, stage)
        refresh_record_index(context.store, stage)
