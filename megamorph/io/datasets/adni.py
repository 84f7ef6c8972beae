"""The layout of an ADNI download: <PTID>/<description>/<date>/<image ID>/, with NIfTI or DICOM files."""

import re
from collections.abc import Iterator

from megamorph.io.datasets.candidate import LayoutItem, ScanCandidate, SkippedData
from megamorph.io.datasets.directory import DatasetDirectory
from megamorph.io.images.formats import get_image_stem
from megamorph.io.images.series_type import is_reformat_description, is_t1_description
from megamorph.io.paths import get_parent

_ADNI_PATH = re.compile(r"/(\d{3}_S_\d{4,5})/([^/]+)/(\d{4}-\d\d-\d\d)[^/]*/[IS](\d+)/[^/]+$")
_CORRECTION = re.compile(r"gradwarp|b1|n3|scaled", re.IGNORECASE)
_ACCELERATION = re.compile(r"accel|grappa|sense", re.IGNORECASE)


def find_adni_scans(directory: DatasetDirectory) -> Iterator[LayoutItem]:
    """Yield one file of each T1 series.

    Prefer no reformatting, the most corrections, no acceleration, and the latest image, in that order.
    """
    visited_series = set()
    for file in directory.all_files:
        match = _ADNI_PATH.search(directory / file)
        if not match or get_parent(file) in visited_series:
            continue
        participant_id, description, date, image_id = match.groups()
        if not (get_image_stem(file) or file.lower().endswith(".dcm")):
            yield SkippedData(participant_id, f"{description} has no image or .dcm file")
            continue
        visited_series.add(get_parent(file))
        if not is_t1_description(description):
            yield SkippedData(participant_id, f"{description} is not named like a T1 scan")
            continue
        correction_count, is_accelerated = (
            len(_CORRECTION.findall(description)),
            bool(_ACCELERATION.search(description)),
        )
        rank = (is_reformat_description(description), -correction_count, is_accelerated, -int(image_id))
        yield ScanCandidate(file, f"{description} {image_id}", participant_id, date, rank, {"scan_date": date})
