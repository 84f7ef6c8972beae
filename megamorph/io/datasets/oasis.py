"""The layouts of the OASIS-1 to OASIS-4 downloads."""

import re
from collections.abc import Iterator

from megamorph.io.datasets.bids import rank_bids_name
from megamorph.io.datasets.candidate import LayoutItem, ScanCandidate, SkippedData
from megamorph.io.datasets.directory import DatasetDirectory
from megamorph.io.paths import get_file_name

_OASIS_1_OR_2_PATH = re.compile(r"/(OAS[12]_\d{4})_(MR\d+)/(?:RAW/[^/]*?mpr-(\d+)|PROCESSED/MPRAGE/SUBJ_111/)[^/]*$")
_OASIS_3_OR_4_PATH = re.compile(r"/(OAS[34]\d{4})_MR_(d\d+)/.*_T1w\.[^/]+$")
_SESSION_DIRECTORY = re.compile(r"/(OAS[12]_\d{4}|OAS[34]\d{4})_MR(?:\d+|_d\d+)/")


def find_oasis_scans(directory: DatasetDirectory) -> Iterator[LayoutItem]:
    """Yield each T1 image. OASIS-1 and 2 prefer the average of a session's runs, then the last run."""
    for file in directory.find_images():
        name = get_file_name(file)
        if match := _OASIS_1_OR_2_PATH.search(directory / file):
            participant_id, session_id, run = match.groups()
            yield ScanCandidate(file, name, participant_id, session_id, (run is not None, -int(run or 0)))
        elif match := _OASIS_3_OR_4_PATH.search(directory / file):
            yield ScanCandidate(file, name, match[1], match[2], rank_bids_name(name))
    matches = (_SESSION_DIRECTORY.search(directory / file) for file in directory.all_files)
    for participant_id in sorted({match[1] for match in matches if match}):
        yield SkippedData(participant_id, "no session has a T1w, RAW/*mpr-* or SUBJ_111 image")
