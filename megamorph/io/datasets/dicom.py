"""A tree of DICOM files in any arrangement. Participants and sessions come from the DICOM tags."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from megamorph.io.datasets.candidate import LayoutItem, ScanCandidate, SkippedData
from megamorph.io.datasets.directory import DatasetDirectory
from megamorph.io.images.dicom import DicomSeries, find_series
from megamorph.io.paths import get_parent, get_top_directory

_PLACEHOLDER_PATIENT_ID = re.compile(r"|anon\w*|unknown|none|patient|id|n/?a|x+|0+", re.IGNORECASE)


def find_dicom_scans(directory: DatasetDirectory) -> Iterator[LayoutItem]:
    """Yield each series that is a T1 scan, or is the only one of its DICOM study and could be the requested image.

    An anonymizer may give everyone the same PatientID. The name of the top directory then replaces it.
    """
    files_by_parent = defaultdict(list)
    for file in directory.all_files:
        files_by_parent[get_parent(file)].append(directory / file)
    top_directories = {
        series: get_top_directory(parent) for parent, files in files_by_parent.items() for series in find_series(files)
    }
    series_counts = Counter(series.study_uid for series in top_directories)
    has_t1 = any(series.type.is_t1 for series in top_directories)
    # A DICOM study without a T1 scan, in a directory of its own, is no evidence that an ID is shared.
    t1_study_uids = {series.study_uid for series in top_directories if series.type.is_t1}
    shared_ids = _find_shared_patient_ids(
        {
            series: name
            for series, name in top_directories.items()
            if series.study_uid in t1_study_uids or series_counts[series.study_uid] == 1
        }
    )
    for series, top_directory in top_directories.items():
        participant_id = series.patient_id
        if participant_id in shared_ids or _PLACEHOLDER_PATIENT_ID.fullmatch(participant_id):
            participant_id = top_directory if top_directory and len(series_counts) > 1 else directory.name
        is_only_series = series_counts[series.study_uid] == 1
        if not (series.type.is_t1 or (is_only_series and not (has_t1 and series.type.exclusion_reason))):
            reason = series.type.exclusion_reason or "has neither the name nor the parameters of a T1 scan"
            yield SkippedData(participant_id, f"{series.label} {reason}")
            continue
        yield ScanCandidate(
            file=series.file.removeprefix(directory / ""),
            label=series.label,
            participant_id=participant_id,
            session_id=series.date or None,
            rank=(not series.type.is_t1, *series.rank),
            columns={"scan_date": series.date} if series.date else {},
        )


def _find_shared_patient_ids(top_directories: dict[DicomSeries, str]) -> set[str]:
    """Return the patient IDs that have DICOM studies in different top directories on one date."""
    studies_by_visit, directories_by_study = defaultdict(set), defaultdict(set)
    for series, top_directory in top_directories.items():
        studies_by_visit[series.patient_id, series.date].add(series.study_uid)
        directories_by_study[series.study_uid].add(top_directory)
    return {
        patient_id
        for (patient_id, _), study_uids in studies_by_visit.items()
        if len({min(directories_by_study[study_uid]) for study_uid in study_uids}) > 1
    }
