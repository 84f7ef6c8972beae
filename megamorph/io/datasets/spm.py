"""Directories of images, in which the outputs of SPM or CAT12 may lie beside their source scans."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from megamorph.io.datasets.candidate import LayoutItem, ScanCandidate, SkippedData
from megamorph.io.datasets.directory import DatasetDirectory
from megamorph.io.images.formats import get_image_stem
from megamorph.io.paths import get_file_name, get_top_directory

_OUTPUT_PREFIX = re.compile(r"(s\d*)?(m0?)?w?r?[cp][0-6]|[ujvy]_r[cp]1|i?y_|wj_|w?mi?|w|ws?anlm_|sanlm_|BiasField_")
_MAX_PREFIX_LENGTH = 10
# DARTEL and Shoot append the template's name to their fields, and CAT12 appends the alignment to its imports.
_OUTPUT_SUFFIX = re.compile(r"_(Template|affine|rigid)$")
_NON_SCAN_STEM = re.compile(r"Template_\d(_2mni)?|[ujvy]_r[cp]1.+|BiasField_.+")
_WARPED_GRAY_MATTER_STEM = re.compile(r"(?:s\d*)?(?:mw[cp]|m0wp)1(.+)")
_NATIVE_TISSUE_STEM = re.compile(r"(r?[cp])[01](.+)")
_NON_SESSION_DIRECTORIES = ("anat", "t1", "struct")
_CAT12_DIRECTORIES = {"mri", "surf", "label", "report", "err"}


def find_flat_scans(directory: DatasetDirectory) -> Iterator[LayoutItem]:
    """Yield each image directly in `directory` that SPM or CAT12 did not derive from another."""
    if scans := list(_group_outputs_by_source(directory.find_images("*", "mri/*"))):
        yield from scans
        for name in sorted(set(map(get_top_directory, directory.find_images("*/*", "*/*/*"))) - _CAT12_DIRECTORIES):
            yield SkippedData(name, "a subdirectory is not searched if there are images beside it")


def find_nested_spm_scans(directory: DatasetDirectory) -> Iterator[LayoutItem]:
    """Yield each scan in a subdirectory that has SPM or CAT12 outputs.

    If the file names are not unique, the directory names provide the participant and session IDs.
    """
    files_by_parent = defaultdict(list)
    for file in directory.find_images():
        files_by_parent[re.sub(r"(/mri)?/[^/]*$", "", file)].append(file)
    scans = [
        (parent, scan)
        for parent, files in files_by_parent.items()
        for scan in _group_outputs_by_source(files)
        if scan.columns
    ]
    has_unique_labels = len({scan.label for _, scan in scans}) == len(scans)
    for parent, scan in scans:
        participant_id, *subdirectories = parent.split("/")
        session_id = "_".join(name for name in subdirectories if name.casefold() not in _NON_SESSION_DIRECTORIES)
        yield scan if has_unique_labels else replace(scan, participant_id=participant_id, session_id=session_id or None)
    if scans:
        unprocessed_names = set(map(get_top_directory, files_by_parent)) - {
            get_top_directory(path) for path, _ in scans
        }
        for name in sorted(unprocessed_names):
            yield SkippedData(name, "no image has SPM or CAT12 outputs, as the others do")


def _group_outputs_by_source(files: list[str]) -> Iterator[ScanCandidate]:
    """Yield the source scans of one directory, each with its outputs as columns that are named by their prefix."""
    file_by_stem = {str(get_image_stem(get_file_name(file))): file for file in files}
    sources = _find_source_stems(file_by_stem)
    outputs: dict[str, dict[str, str]] = {source: {} for source in sources}
    for stem, file in file_by_stem.items():
        if stem in sources:
            continue
        base_stem = stem if _find_output_prefix(stem, sources) else _OUTPUT_SUFFIX.sub("", stem)
        if prefix := _find_output_prefix(base_stem, sources):
            outputs[base_stem.removeprefix(prefix)][prefix] = file
        elif not (_is_in_mri_directory(file) or _NON_SCAN_STEM.fullmatch(stem)):
            yield ScanCandidate(file, stem)
    for source in sorted(sources):
        # The bias-corrected image, with the prefix "m", substitutes for an absent source.
        yield ScanCandidate(file_by_stem.get(source) or outputs[source].get("m"), source, columns=outputs[source])


def _find_source_stems(file_by_stem: dict[str, str]) -> set[str]:
    """Return the stems of the scans that SPM or CAT12 has processed."""
    sources = {match[1] for stem in file_by_stem if (match := _WARPED_GRAY_MATTER_STEM.fullmatch(stem))}
    # Names such as p01 and c12 may be patients and controls, so one native tissue prefix is not enough evidence.
    for stem, file in file_by_stem.items():
        if match := _NATIVE_TISSUE_STEM.fullmatch(stem):
            letter, source = match.groups()
            if source in file_by_stem and (f"{letter}2{source}" in file_by_stem or _is_in_mri_directory(file)):
                sources.add(source)
    return sources


def _find_output_prefix(stem: str, sources: set[str]) -> str | None:
    for length in range(1, _MAX_PREFIX_LENGTH + 1):
        if stem[length:] in sources and _OUTPUT_PREFIX.fullmatch(stem[:length]):
            return stem[:length]
    return None


def _is_in_mri_directory(file: str) -> bool:
    """Return whether `file` is below a directory named mri, where CAT12 writes its outputs."""
    return "/mri/" in f"/{file}"
