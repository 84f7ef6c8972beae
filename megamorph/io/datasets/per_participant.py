"""The layout with one directory for each participant, which contains one image that is named like a T1 scan."""

import re
from collections import defaultdict
from collections.abc import Iterator

from megamorph.io.datasets.candidate import LayoutItem, ScanCandidate, SkippedData
from megamorph.io.datasets.directory import DatasetDirectory
from megamorph.io.images.formats import get_image_stem
from megamorph.io.images.series_type import is_t1_description
from megamorph.io.paths import get_file_name, get_top_directory

_DERIVED_SUFFIX = re.compile(r"_(brain|bet|unbiased|biascorr|restore|seg|pve|to_|orig_defaced).*", re.IGNORECASE)


def find_per_participant_scans(directory: DatasetDirectory) -> Iterator[LayoutItem]:
    """Yield the T1 image of each subdirectory, or nothing if any has two: it could then be a site's directory."""
    t1_files = [file for file in directory.find_images("*/*", "*/*/*") if is_t1_description(get_file_name(file))]
    stems = {str(get_image_stem(file)) for file in t1_files}
    files_by_participant = defaultdict(list)
    for file in t1_files:
        parent, _, name = str(get_image_stem(file)).rpartition("/")
        source_name = _DERIVED_SUFFIX.sub("", name)
        if source_name == name or f"{parent}/{source_name}" not in stems:  # Skip T1_brain beside T1.
            files_by_participant[get_top_directory(file)].append(file)
    if not files_by_participant or any(len(files) > 1 for files in files_by_participant.values()):
        return
    for participant_id, (file,) in files_by_participant.items():
        yield ScanCandidate(file, participant_id)
    for participant_id in sorted(set(map(get_top_directory, directory.find_files("*/*")))):
        yield SkippedData(participant_id, "no image is named like a T1 scan")
