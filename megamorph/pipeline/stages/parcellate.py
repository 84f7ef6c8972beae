"""Registering a user's labelled scans to the template, and storing each scan's fused labels."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce

import numpy as np

from megamorph._utils.executor import Executor
from megamorph._utils.formatting import format_list
from megamorph.anatomy.morphometry.label_fusion.atlases import (
    MAX_LABEL_COUNT,
    AtlasSummary,
    RegisteredAtlas,
    fuse_labels,
    make_registered_atlas,
    select_atlases,
)
from megamorph.anatomy.quality_control import find_qc_failures
from megamorph.anatomy.registration.nonlinear import register_to_template
from megamorph.exceptions import MegamorphError, ScanError
from megamorph.io.images.read import read_label_image
from megamorph.io.object_store import StorageError
from megamorph.parallel.compilation import load_compiled_kernels, precompile_kernels
from megamorph.pipeline.jobs import CRASH_MESSAGE, Job, run_jobs
from megamorph.pipeline.scan_processing import segment_images
from megamorph.pipeline.stages.ingest import read_scan_images
from megamorph.storage.arrays.images import ScanHandle, TemplateHandle
from megamorph.storage.arrays.values import hash_content, read_value, write_value
from megamorph.storage.parcellations import ParcellationHandle, get_atlas_path
from megamorph.storage.records import RecordDetails, hash_values, refresh_record_index
from megamorph.storage.snapshot import Snapshot
from megamorph.storage.store import CorruptDataError, StudyStore

type AtlasFiles = tuple[Mapping[str, str], str]  # The files of the scan by role, and the file of its labels


def register_atlases(
    snapshot: Snapshot, files_by_id: Mapping[str, AtlasFiles], executor: Executor
) -> tuple[list[str], np.ndarray]:
    """Store each atlas that is not stored yet, and return their sorted paths and the labels that any of them has."""
    scans_by_digest = {
        (scan := snapshot.get_scan_handle(scan_id)).images_digest: scan
        for scan_id in snapshot.list_completed_scans("register")
    }
    template = snapshot.get_template_handle()
    precompile_kernels(executor)
    results = executor.map(
        partial(_try_to_register_atlas, template, scans_by_digest),
        list(files_by_id.values()),
        "atlases",
        on_crash=lambda _: ScanError(CRASH_MESSAGE),
    )
    if errors := [
        f"{id_}: {result}" for id_, result in zip(files_by_id, results, strict=True) if not isinstance(result, str)
    ]:
        raise MegamorphError(f"{len(errors)} of the `atlases` cannot be used. {format_list(errors, 5)}")
    paths = sorted({result for result in results if isinstance(result, str)})
    label_values = _combine_labels([_read_summary(snapshot.store, path) for path in paths])
    if len(label_values) > MAX_LABEL_COUNT:
        raise MegamorphError(
            f"The `atlases` have {len(label_values)} labels, but at most {MAX_LABEL_COUNT} can be fused."
        )
    return paths, label_values


def store_fused_labels(
    snapshot: Snapshot, parcellation: ParcellationHandle, paths: list[str], scan_ids: Sequence[str], executor: Executor
) -> None:
    """Label those of these registered scans whose labels are missing, failed or stale."""
    store, records, jobs = snapshot.store, parcellation.get_current_records(snapshot), []
    for scan_id in scan_ids:
        if scan_id not in records or records[scan_id].error:
            scan = snapshot.get_scan_handle(scan_id)
            task = partial(_label_stored_scan, scan, snapshot.get_template_handle(), parcellation, paths)
            previous_record = snapshot.get_records(parcellation.stage).get(str(scan.row_index))
            input_hash = parcellation.compute_input_hash(scan)
            jobs.append(
                Job(
                    store,
                    parcellation.stage,
                    scan.row_index,
                    input_hash,
                    task,
                    previous_record,
                    needs_compiled_kernels=True,
                )
            )
    run_jobs(executor, jobs, "parcellate")
    refresh_record_index(store, parcellation.stage)


def _try_to_register_atlas(
    template: TemplateHandle, scans_by_digest: Mapping[str, ScanHandle], files: AtlasFiles
) -> str | MegamorphError:
    try:
        return _register_atlas(template, scans_by_digest, files)
    except StorageError:
        raise
    except MegamorphError as error:
        return error


def _register_atlas(template: TemplateHandle, scans_by_digest: Mapping[str, ScanHandle], files: AtlasFiles) -> str:
    """Return the path of a registered atlas. One that is also a scan of the study is not registered again."""
    scan_files, label_file = files
    (images, details), labels = read_scan_images(scan_files, None), read_label_image(label_file, is_native=True)
    path = get_atlas_path(details["image"], hash_values(details["digest"], hash_content(labels), template.digest))
    with suppress(CorruptDataError):
        _read_atlas(template.store, path)
        _read_summary(template.store, path)
        return path
    load_compiled_kernels()
    scan = scans_by_digest.get(details["digest"] or "")
    segmentation = scan.read_segmentation() if scan else segment_images(images)
    if failures := find_qc_failures(segmentation.quality, segmentation.artifact_locations):
        raise ScanError("; ".join(failures))
    registration = scan.read_registration() if scan else register_to_template(segmentation, template.read())
    atlas = make_registered_atlas(labels, segmentation, registration, template.read())
    write_value(template.store, f"{path}/images", atlas, path)
    write_value(template.store, f"{path}/summary", atlas.summary, path)  # Selecting atlases reads only this.
    return path


def _read_atlas(store: StudyStore, path: str) -> RegisteredAtlas:
    return read_value(store, f"{path}/images", path, RegisteredAtlas)


def _read_summary(store: StudyStore, path: str) -> AtlasSummary:
    return read_value(store, f"{path}/summary", path, AtlasSummary)


def _combine_labels(summaries: Sequence[AtlasSummary]) -> np.ndarray:
    return np.asarray(reduce(np.union1d, (summary.label_values for summary in summaries)))


def _label_stored_scan(
    scan: ScanHandle, template_handle: TemplateHandle, parcellation: ParcellationHandle, paths: list[str]
) -> RecordDetails:
    segmentation, registration, template = scan.read_segmentation(), scan.read_registration(), template_handle.read()
    summaries = [_read_summary(scan.store, path) for path in paths]
    label_values = _combine_labels(summaries)
    atlases = (_read_atlas(scan.store, paths[index]) for index in select_atlases(summaries, registration, template))
    labels = fuse_labels(atlases, label_values, segmentation, registration, template)
    write_value(scan.store, parcellation.get_path(scan.row_index), labels, parcellation.compute_input_hash(scan))
    counts = np.bincount(np.searchsorted(label_values, labels.values[labels.values > 0]), minlength=len(label_values))
    return {"label_volumes": (counts[1:] * labels.grid.voxel_mm3 / 1000).round(6).tolist()}
