"""Writing a one-page report for each scan that a model has predicted."""

from contextlib import suppress
from datetime import date

import pandas as pd

from megamorph._utils.types import Location
from megamorph.anatomy.quality_control import find_qc_failures
from megamorph.anatomy.segmentation.tissue_maps import Segmentation
from megamorph.exceptions import ScanError
from megamorph.geometry import Volume
from megamorph.io.files import write_file
from megamorph.io.paths import join_location
from megamorph.io.tables.identifiers import to_file_stem
from megamorph.pipeline.manifest_update import get_scan_files
from megamorph.pipeline.scan_processing import segment_images
from megamorph.pipeline.stages.ingest import read_scan_images
from megamorph.report.html import render_page
from megamorph.report.participant_report import build_participant_sections
from megamorph.report.plotting.slices import render_scan_slices
from megamorph.report.schema import ModelDescription
from megamorph.storage.snapshot import Snapshot

_PIXEL_SIZE_MM = 1.0


def write_participant_reports(
    directory: Location,
    predictions: pd.DataFrame,
    metadata: ModelDescription,
    *,
    prevalence: float | None,
    image_source: Snapshot | pd.DataFrame | None,
    orientation: str | None,
) -> None:
    """Write `<directory>/<ID>.html`. The slices come from `image_source`: a study, or a table of files by scan ID."""
    subtitle = f"Report for one person, {date.today().isoformat()}."
    for scan_id, record in zip(predictions.index, predictions.to_dict("records"), strict=True):
        slices, volumes = None, {}
        with suppress(ScanError):  # The note of the prediction gives the cause.
            if scan := _load_segmented_scan(image_source, scan_id, orientation):
                t1, segmentation = scan
                slices = render_scan_slices(t1, segmentation, _PIXEL_SIZE_MM)
                volumes = {} if find_qc_failures(segmentation.quality) else segmentation.compute_volumes()
        row = {str(column): value for column, value in record.items()}
        html = render_page(
            scan_id,
            subtitle,
            build_participant_sections(row, metadata, prevalence, slices, volumes),
            show_contents=False,
        )
        write_file(join_location(directory, f"{to_file_stem(scan_id)}.html"), html.encode())


def _load_segmented_scan(
    image_source: Snapshot | pd.DataFrame | None, scan_id: str, orientation: str | None
) -> tuple[Volume, Segmentation] | None:
    """Return a scan's T1 image and segmentation, or None if the source has no image of it."""
    if isinstance(image_source, Snapshot):
        status = image_source.scan_statuses[scan_id]
        if not status.has_completed("segment") or status.entry.is_merged:
            return None
        stored_scan = image_source.get_scan_handle(scan_id)
        return stored_scan.read_images().t1, stored_scan.read_segmentation()
    if image_source is None or not isinstance(image_source.loc[scan_id].get("path"), str):
        return None
    images = read_scan_images(get_scan_files(image_source.loc[scan_id].to_dict()), orientation)[0]
    return images.t1, segment_images(images)
