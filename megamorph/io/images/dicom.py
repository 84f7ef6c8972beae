"""DICOM input: pydicom groups files into series, and dcm2niix converts a series to NIfTI. Both are optional."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from megamorph._utils.formatting import format_list
from megamorph.exceptions import ScanError
from megamorph.io.files import download_file, is_directory, open_local_copy, read_file_prefix
from megamorph.io.images.formats import get_image_stem, is_gifti
from megamorph.io.images.series_type import Acquisition, SeriesType, classify_series
from megamorph.io.object_store import MAX_CONCURRENT_REQUESTS, ObjectStore
from megamorph.io.paths import get_parent, is_url

_SLICE_SPACING_WARNING = re.compile(
    r"Interslice distance varies|Missing images|Slice positions repeated", re.IGNORECASE
)
_MAX_FILES_PER_SERIES = 520
_TAG_NAMES = (
    *("SeriesInstanceUID", "StudyInstanceUID", "PatientID", "StudyDate", "SeriesNumber", "SeriesDescription"),
    *("ProtocolName", "SequenceName", "ImageType", "MRAcquisitionType", "ContrastBolusAgent", "Rows", "Modality"),
    *("ComplexImageComponent", "AcquisitionContrast", "ScanningSequence", "SequenceVariant", "RepetitionTime"),
    *("EchoTime", "InversionTime", "FlipAngle", "ContrastBolusAgentSequence"),
)
_PYDICOM_CONFIG_LOCK = threading.Lock()  # pydicom's validation setting is global.


@dataclass(frozen=True)
class DicomSeries:
    """A series, represented by one of its files. Among T1 series, the lowest `rank` is preferred."""

    file: str
    series_uid: str
    study_uid: str
    patient_id: str
    date: str
    label: str
    type: SeriesType
    rank: tuple[int, ...]


def is_dicom(location: str) -> bool:
    """Return whether a file has the DICOM signature after its 128-byte preamble."""
    return (read_file_prefix(location, 132) or b"")[128:] == b"DICM"


def require_dicom_extra() -> None:
    if not (find_spec("dcm2niix") and find_spec("pydicom")):
        raise ScanError("reading DICOM requires the dicom extra: pip install dcm2niix pydicom")


def find_series(files: Sequence[str]) -> list[DicomSeries]:
    """Return the series in the files of one directory.

    Most directories contain one series, so all files are read only if a sample suggests otherwise.
    """
    sample = _map_files(_read_series, list(dict.fromkeys([*files[:: len(files) // 4 + 1], files[-1]])))
    sample_uids = {series.series_uid for series in sample if series}
    is_single_series = len(files) <= _MAX_FILES_PER_SERIES and all(sample) and len(sample_uids) == 1
    series_by_file = sample if is_single_series else _map_files(_read_series, files)
    series_by_uid: dict[str, DicomSeries] = {}
    for series in filter(None, series_by_file):
        # The first file represents a series, but Philips stores magnitude and phase images in one.
        if series.type.is_t1 > series_by_uid.setdefault(series.series_uid, series).type.is_t1:
            series_by_uid[series.series_uid] = series
    return list(series_by_uid.values())


def select_series(location: str, warnings: list[str], *, choose_t1: bool) -> DicomSeries | None:
    """Return the series of a DICOM file or directory, or None if `location` is not DICOM.

    Several series are an error, unless `choose_t1` is set and the T1 series belong to one patient and date. The
    choice is then appended to `warnings`.
    """
    has_image_suffix = get_image_stem(location) or is_gifti(location)
    if has_image_suffix and is_url(location):  # Reading such a URL must not require permission to list.
        return None
    if not is_directory(location):
        return None if has_image_suffix else _read_series(location)
    all_series = [series for files in _list_files_by_directory(location) if files for series in find_series(files)]
    if len(all_series) < 2:
        return next(iter(all_series), None)
    t1_series = [series for series in all_series if series.type.is_t1]
    if not (choose_t1 and t1_series) or len({(series.patient_id, series.date) for series in t1_series}) > 1:
        raise ScanError(
            f"the directory contains several series ({_format_labels(all_series)}); "
            "specify the directory of one series, or a file in it"
        )
    selected = min(t1_series, key=lambda series: series.rank)
    warnings.append(f"{selected.label} was selected from {_format_labels(all_series)}")
    return selected


def convert_series(series: DicomSeries, output_directory: Path, warnings: list[str]) -> Path:
    """Convert a series to a NIfTI file in the empty `output_directory`, and return the file."""
    import dcm2niix  # An optional dependency.

    # dcm2niix converts whole directories, so it gets one that contains only this series.
    input_directory = output_directory / "series"
    _stage_series(series, input_directory)
    arguments = ["-g", "i", "-b", "n", "-z", "n", "-f", "converted", "-o", str(output_directory), str(input_directory)]
    process = dcm2niix.main(arguments, capture_output=True, text=True, errors="replace")
    log = process.stdout + process.stderr
    images = sorted(output_directory.glob("converted*.nii"), key=lambda image: (len(image.name), image.name))
    if _SLICE_SPACING_WARNING.search(log):
        raise ScanError(f"{series.label} has missing, repeated or unevenly spaced slices")
    if process.returncode or not images:
        cause = next((line for line in log.splitlines() if "Error" in line), f"exit status {process.returncode}")
        raise ScanError(f"dcm2niix could not convert {series.label}: {cause}")
    if len(images) > 1:
        warnings.append(f"{series.label} contains {len(images)} images, such as echoes; the first was used")
    return images[0]


def _stage_series(series: DicomSeries, directory: Path) -> None:
    """Create `directory` with a link to each local file of `series`, or a copy of each remote one."""
    directory.mkdir()
    siblings = _list_sibling_files(series.file)
    targets = {file: directory / f"{index}.dcm" for index, file in enumerate(siblings)}

    def stage_file(file: str) -> None:
        if (other := _read_series(file)) and other.series_uid == series.series_uid:
            if is_url(file):
                download_file(file, targets[file])
            else:
                targets[file].symlink_to(Path(file).absolute())

    _map_files(stage_file, siblings)


def _list_sibling_files(file: str) -> list[str]:
    if not is_url(file):
        return [str(path) for path in sorted(Path(file).parent.iterdir())]
    parent = get_parent(file)
    return [f"{parent}/{name}" for name in sorted(ObjectStore(parent).list_objects()) if "/" not in name]


def _list_files_by_directory(root: str) -> list[list[str]]:
    """Return the sorted files of `root` and of each directory below it."""
    if not is_url(root):
        directories = [Path(root), *Path(root).rglob("*/")]
        return [[str(path) for path in sorted(directory.iterdir()) if path.is_file()] for directory in directories]
    store = ObjectStore(root)
    files_by_directory = defaultdict(list)
    for path in sorted(store.list_objects()):
        files_by_directory[get_parent(path)].append(f"{store}/{path}")
    return list(files_by_directory.values())


def _map_files[T](function: Callable[[str], T], files: Sequence[str]) -> list[T]:
    """Apply `function` to each file, concurrently if the files are remote."""
    if not any(map(is_url, files)):
        return [function(file) for file in files]
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        return list(pool.map(function, files))


def _format_labels(all_series: Iterable[DicomSeries]) -> str:
    return format_list(sorted(series.label for series in all_series))


def _read_series(file: str) -> DicomSeries | None:
    """Return the series that `file` belongs to, or None if it is not a DICOM image."""
    if not is_dicom(file):
        return None
    require_dicom_extra()
    import pydicom  # An optional dependency.

    # A file that cannot be parsed is skipped here, and is later reported as a missing slice.
    with (
        open_local_copy(file) as path,
        _PYDICOM_CONFIG_LOCK,
        suppress(Exception),
        pydicom.config.disable_value_validation(),
    ):
        dataset = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=list(_TAG_NAMES))
        if dataset.get("Rows") and dataset.get("SeriesInstanceUID"):
            return _build_series(file, dataset)
    return None


def _build_series(file: str, dataset: Any) -> DicomSeries:
    def get_text(name: str) -> str:
        return str(dataset.get(name) or "").strip()

    def get_values(*names: str) -> frozenset[str]:
        values = (dataset.get(name) or () for name in names)
        return frozenset(item.strip() for value in values for item in ([value] if isinstance(value, str) else value))

    def get_number(name: str) -> float:
        with suppress(TypeError, ValueError):  # An anonymizer may leave text in a numeric attribute.
            return float(dataset.get(name))
        return 0

    description = get_text("SeriesDescription") or get_text("ProtocolName") or get_text("SequenceName")
    series_number = int(get_number("SeriesNumber"))
    agents = [agent.get("CodeMeaning", "") for agent in dataset.get("ContrastBolusAgentSequence") or ()]
    series_type = classify_series(
        Acquisition(
            description=description,
            modality=get_text("Modality"),
            dimensions=get_text("MRAcquisitionType"),
            image_types=get_values("ImageType", "ComplexImageComponent"),
            techniques=get_values("ScanningSequence", "SequenceVariant"),
            contrast=get_text("AcquisitionContrast"),
            contrast_agent=get_text("ContrastBolusAgent") or "".join(filter(None, agents)),
            repetition_time_ms=get_number("RepetitionTime"),
            echo_time_ms=get_number("EchoTime"),
            inversion_time_ms=get_number("InversionTime"),
            flip_angle_degrees=get_number("FlipAngle"),
        )
    )
    return DicomSeries(
        file=file,
        series_uid=get_text("SeriesInstanceUID"),
        study_uid=get_text("StudyInstanceUID"),
        patient_id=get_text("PatientID"),
        date=re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", get_text("StudyDate")),
        label=f"series {series_number} {description}".strip(),
        type=series_type,
        rank=(*series_type.rank, -series_number),
    )
