"""The layout of UK Biobank's unpacked T1 archives: <eid>_20252_<instance>_0/T1/T1.nii.gz."""

import re
from collections.abc import Iterator

from megamorph.io.datasets.candidate import LayoutItem, ScanCandidate, SkippedData
from megamorph.io.datasets.directory import DatasetDirectory

_ARCHIVE_PATH = re.compile(r"/(\d{7})_20252_(\d)_\d(/.+|\.zip)$")
# Both are whole heads in native space, and only the first is corrected for gradient distortion.
_T1_STEMS = ("T1", "T1_orig_defaced")
_T1_PATH = re.compile(rf"(?:/T1)?/({'|'.join(_T1_STEMS)})\.nii(?:\.gz)?")


def find_uk_biobank_scans(directory: DatasetDirectory) -> Iterator[LayoutItem]:
    """Yield the whole-head T1 images of each imaging visit. The session is the instance: 2, or 3 for the repeat."""
    for file in directory.all_files:
        if match := _ARCHIVE_PATH.search(directory / file):
            participant_id, instance, member = match.groups()
            if t1_match := _T1_PATH.fullmatch(member):
                yield ScanCandidate(file, t1_match[1], participant_id, instance, (_T1_STEMS.index(t1_match[1]),))
            elif member == ".zip":
                yield SkippedData(participant_id, "the archive is not unpacked")
            elif "/unusable/" in member:
                yield SkippedData(participant_id, "UK Biobank marks the scan as unusable")
            else:
                yield SkippedData(participant_id, "there is no T1/T1.nii.gz")
