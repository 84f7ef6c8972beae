"""The FreeSurfer layout: <subject>/mri/*.mgz, for a SUBJECTS_DIR or for one subject."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from megamorph.io.datasets.candidate import LayoutItem, ScanCandidate, SkippedData
from megamorph.io.datasets.directory import DatasetDirectory
from megamorph.io.files import open_local_copy
from megamorph.io.paths import get_file_name, get_parent, get_top_directory
from megamorph.io.tables.visit_ids import link_time_point

_T1_FILE_NAMES = ("rawavg.mgz", "orig.mgz", "nu.mgz", "T1.mgz", "norm.mgz", "brain.mgz")  # Least processed first.
_TEMPLATE_OR_LONGITUDINAL_COPY = re.compile(r"^(fsaverage|cvs_avg35)|\.long\.")


def find_freesurfer_scans(directory: DatasetDirectory) -> Iterator[LayoutItem]:
    """Yield the least processed image of each subject, skipping templates and longitudinal bases and copies.

    The time points of one base belong to one participant.
    """
    files_by_subject: dict[str, dict[str, str]] = defaultdict(dict)
    for file in directory.find_files("mri/*.mgz", "*/mri/*.mgz"):
        subject = get_top_directory(file) if file.count("/") == 2 else directory.name
        files_by_subject[subject][get_file_name(file)] = file
    if not files_by_subject:
        return
    subjects = sorted({*files_by_subject, *map(get_top_directory, directory.find_files("*/mri/*", "*/scripts/*"))})
    base_by_time_point = dict(subject.split(".long.", 1) for subject in subjects if ".long." in subject)
    for file in directory.find_files("*/base-tps"):
        with open_local_copy(directory / file) as path, suppress(OSError):
            base_by_time_point |= dict.fromkeys(path.read_text(errors="replace").split(), get_parent(file))
    bases = {*base_by_time_point.values(), *map(get_parent, directory.find_files("*/base-tps"))}
    for subject in subjects:
        if subject in bases or _TEMPLATE_OR_LONGITUDINAL_COPY.search(subject):
            continue
        files, base = files_by_subject[subject], base_by_time_point.get(subject)
        if t1_file := next((files[name] for name in _T1_FILE_NAMES if name in files), None):
            yield ScanCandidate(t1_file, subject, visit=link_time_point(subject, base) if base else None)
        else:
            yield SkippedData(subject, f"mri has none of {', '.join(_T1_FILE_NAMES)}")
