"""NIfTI images of each scan, which the workers write."""

from dataclasses import replace

import pandas as pd

from megamorph.anatomy.features.registry import parse_feature_name
from megamorph.anatomy.morphometry.labels import STRUCTURE_NAMES
from megamorph.exceptions import MegamorphError
from megamorph.io.files import get_file_signature
from megamorph.io.images.write import save_image
from megamorph.io.object_store import ObjectStore
from megamorph.io.paths import join_location
from megamorph.pipeline.scan_maps import ImageExporter, find_itk_correction, make_itk_transforms
from megamorph.storage.parcellations import open_parcellation
from megamorph.storage.snapshot import Snapshot
from megamorph.workflows.context import StudyContext
from megamorph.workflows.exports.tables import warn_of_missing_or_flagged
from megamorph.workflows.files import OutputGuard, write_table_output
from megamorph.workflows.options import ExportOptions
from megamorph.workflows.spaces import get_mni_registration

_MNI_TRANSFORM_FILES = {"to_template": "template_from_mni.nii.gz", "from_template": "template_to_mni.nii.gz"}
_LABEL_TABLE_FILE = "labels.tsv"


def export_scan_images(
    context: StudyContext, snapshot: Snapshot, options: ExportOptions, guard: OutputGuard, selected_ids: pd.Index
) -> list[str]:
    """Write one kind of image for each selected scan that has it, and any files that they share."""
    kind, fwhm_mm, directory = options.what, options.width or 0, str(guard.directory)
    if fwhm_mm:
        parse_feature_name(f"{kind}_{fwhm_mm:g}mm")  # Raises if the width is out of range.
    stage = "segment" if kind == "tissues" else "register"
    template_handle = None if kind == "tissues" else snapshot.get_template_handle()
    parcellation, label_names = None, STRUCTURE_NAMES
    scan_ids = [scan_id for scan_id in snapshot.list_completed_scans(stage) if scan_id in selected_ids]
    if options.parcellation is not None:
        parcellation, label_names = open_parcellation(snapshot.store, options.parcellation)
        scan_ids = list(parcellation.get_completed_records(snapshot, selected_ids))
    elif kind == "labels":  # What failed in the measure stage would fail again, and stop the export.
        scan_ids = [scan_id for scan_id in scan_ids if not snapshot.scan_statuses[scan_id].measure_error]
    if not scan_ids:
        raise MegamorphError(f"No scan has {kind} yet. Run `Study.{stage}`, or see `Study.status`.")
    warn_of_missing_or_flagged(snapshot, kind, selected_ids, scan_ids)
    write_images = ImageExporter(kind, directory, template_handle, fwhm_mm, parcellation)
    with (store := ObjectStore(directory)).translate_errors():
        store.create_directory()
    file_names = [name for scan_id in scan_ids for name in write_images.list_file_names(scan_id)]
    file_names += {"transforms": list(_MNI_TRANSFORM_FILES.values()), "labels": [_LABEL_TABLE_FILE]}.get(kind, [])
    with replace(guard, names=file_names).protect(), context.open_executor() as executor:
        scans = [
            (
                scan_id,
                snapshot.get_scan_handle(scan_id),
                snapshot.get_original_grid(scan_id),
                find_itk_correction(snapshot, scan_id),
            )
            for scan_id in scan_ids
        ]
        locations = [location for written in executor.map(write_images, scans, "export") for location in written]
        check_shared_directory(directory, locations[0])
        if kind == "transforms":
            locations += _export_mni_transforms(context, snapshot, directory)
        elif kind == "labels":
            locations.append(join_location(directory, _LABEL_TABLE_FILE))
            write_table_output(pd.DataFrame(label_names.items(), columns=["index", "name"]), locations[-1])
    return locations


def check_shared_directory(directory: str, location: str) -> None:
    """Raise if this process cannot see the file that a worker wrote to `location`."""
    if get_file_signature(location) is None:
        raise MegamorphError(
            f"The workers wrote to {directory!r} on their own file system. Use a directory or URL that they share."
        )


def _export_mni_transforms(context: StudyContext, snapshot: Snapshot, directory: str) -> list[str]:
    template = snapshot.read_template()
    fields = make_itk_transforms(template, get_mni_registration(context), template.grid)
    images = {join_location(directory, name): fields[direction] for direction, name in _MNI_TRANSFORM_FILES.items()}
    for location, image in images.items():
        save_image(image, location)
    return list(images)
