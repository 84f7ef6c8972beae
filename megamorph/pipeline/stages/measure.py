"""The measure stage, which stores each registered scan's regional volumes, cortical thickness and shape."""

from contextlib import suppress
from functools import lru_cache, partial

import numpy as np

from megamorph._utils.executor import Executor
from megamorph._utils.formatting import format_list
from megamorph.anatomy.morphometry.measure_specs import REGIONAL_MEASURE_SPECS, VERTEX_MEASURE_SPECS
from megamorph.anatomy.morphometry.measures import LabelledTemplate
from megamorph.anatomy.registration.nonlinear import Registration
from megamorph.anatomy.registration.transforms import register_atlas
from megamorph.io.object_store import StorageError
from megamorph.parallel.compilation import load_compiled_kernels, precompile_kernels
from megamorph.pipeline.jobs import Job, make_scan_job, run_jobs
from megamorph.storage.arrays.images import ScanHandle, TemplateHandle
from megamorph.storage.arrays.measures import write_measures
from megamorph.storage.arrays.values import read_value, write_value
from megamorph.storage.layout import MNI_PATH
from megamorph.storage.records import RecordDetails, refresh_record_index
from megamorph.storage.scan_status import ScanStatus
from megamorph.storage.snapshot import Snapshot
from megamorph.storage.store import CorruptDataError


def load_mni_registration(template: TemplateHandle) -> Registration:
    """Return the registration of MNI space to the template, which is computed at first use and stored with it."""
    with suppress(CorruptDataError):
        return read_value(template.store, MNI_PATH, template.digest, Registration)
    registration = register_atlas(template.read())
    # The study may be read-only. No lease is needed, because every writer writes the same bytes.
    with suppress(StorageError):
        write_value(template.store, MNI_PATH, registration, template.digest)
    return registration


@lru_cache(maxsize=1)
def load_labelled_template(template: TemplateHandle) -> LabelledTemplate:
    """Return the template with the built-in parcellation. A process prepares it once."""
    return LabelledTemplate(template.read(), load_mni_registration(template))


def measure_scans(snapshot: Snapshot, statuses: list[ScanStatus], executor: Executor) -> None:
    """Measure these scans. The caller must hold the lease."""
    if not statuses:
        return
    template = snapshot.get_template_handle()
    # The atlas is registered in one task, so that the workers do not all repeat that work.
    if (snapshot.store.read_attributes(MNI_PATH) or {}).get("inputs") != template.digest:
        precompile_kernels(executor)
        executor.map(_store_mni_registration, [template], "atlas")
    run_jobs(executor, [_make_measure_job(snapshot, status, template) for status in statuses], "measure")
    refresh_record_index(snapshot.store, "measure")


def _store_mni_registration(template: TemplateHandle) -> None:
    load_compiled_kernels()
    load_mni_registration(template)


def _make_measure_job(snapshot: Snapshot, status: ScanStatus, template: TemplateHandle) -> Job:
    task = partial(_measure_stored_scan, snapshot.get_scan_handle(status.entry.scan_id), template)
    return make_scan_job(snapshot, "measure", status, task, needs_compiled_kernels=True)


def _measure_stored_scan(scan: ScanHandle, template: TemplateHandle) -> RecordDetails:
    vectors = load_labelled_template(template).measure_scan(scan.read_segmentation(), scan.read_registration())
    missing_names = [
        value_name
        for name in ("regional_volumes", "regional_thickness")
        for value_name, value in zip(REGIONAL_MEASURE_SPECS[name].value_names, vectors[name], strict=True)
        if np.isnan(value)
    ]
    return {
        "measures": write_measures(scan.store, scan.row_index, vectors),
        "incomplete": [name for name in VERTEX_MEASURE_SPECS if np.isnan(vectors[name]).any()],
        "notes": [f"not measurable: {format_list(missing_names, 4)}"] if missing_names else [],
    }
