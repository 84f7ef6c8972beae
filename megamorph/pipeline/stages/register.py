"""The register stage, which stores each scan's registration to the template and its feature vectors."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from megamorph.anatomy.features.extraction import compute_feature_vectors
from megamorph.anatomy.quality_control import find_registration_warnings
from megamorph.anatomy.registration.nonlinear import register_to_template
from megamorph.pipeline.jobs import Job, make_scan_job
from megamorph.storage.arrays.features import write_feature_vector
from megamorph.storage.arrays.images import ScanHandle, TemplateHandle
from megamorph.storage.arrays.values import write_value
from megamorph.storage.layout import get_registration_path
from megamorph.storage.records import RecordDetails
from megamorph.storage.scan_status import ScanStatus
from megamorph.storage.snapshot import Snapshot


def make_register_jobs(snapshot: Snapshot, statuses: Iterable[ScanStatus]) -> list[Job]:
    """Return the pending jobs. A registered scan that only lacks some features reuses its stored registration."""
    template, feature_names = snapshot.get_template_handle(), snapshot.settings.feature_names
    jobs = []
    for status in statuses:
        if status.needs_stage("register") or (status.pending_stage == "register" and not status.entry.is_merged):
            is_reusable = status.has_completed("register") and not status.records["register"].is_damaged
            stored_details = status.records["register"].details if is_reusable else None
            scan = snapshot.get_scan_handle(status.entry.scan_id)
            task = partial(_register_stored_scan, scan, template, feature_names, stored_details)
            jobs.append(make_scan_job(snapshot, "register", status, task, needs_compiled_kernels=True))
    return jobs


def _register_stored_scan(
    scan: ScanHandle, template_handle: TemplateHandle, feature_names: list[str], stored_details: RecordDetails | None
) -> RecordDetails:
    segmentation, template = scan.read_segmentation(), template_handle.read()
    if stored_details:
        registration, details = scan.read_registration(), stored_details.copy()
    else:
        registration = register_to_template(segmentation, template)
        write_value(scan.store, get_registration_path(scan.row_index), registration, scan.registration_hash)
        details = {
            "quality": registration.quality,
            "notes": find_registration_warnings(registration.quality),
            "features": {},
        }
    missing_names = [name for name in feature_names if name not in details["features"]]
    vectors = compute_feature_vectors(segmentation, registration, template, missing_names)
    if "shape" in vectors:
        details["distance"] = float(np.linalg.norm(vectors["shape"]))
    details["features"] = details["features"] | {
        name: write_feature_vector(scan.store, name, scan.row_index, vectors[name]) for name in missing_names
    }
    return details
