"""Completion records: one small JSON file for each completed unit of work, written after its results."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

from megamorph._utils.serialization import from_document, serializable, to_document
from megamorph.storage.store import StudyStore


def hash_values(*values: object) -> str:
    """Return a 96-bit hash of JSON-serializable values, in hexadecimal."""
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=12).hexdigest()


class GridDocument(TypedDict):
    """The shape and voxel-to-world affine of an image grid."""

    shape: Sequence[int]
    affine: list[list[float]]


class RecordDetails(TypedDict, total=False):
    """The JSON outputs of a unit of work. The keys are part of the study format; each stage writes its own."""

    # ingest
    image: str  # SHA-256 of the T1 scan's voxels and grid
    digest: str | None  # Hash of the scan with the user's maps. For a template, its content hash once it is frozen.
    original: GridDocument  # Grid of the source file
    itk_correction: list[list[float]] | None  # Affine to the coordinates that ITK reads from the file, if they differ
    stamps: dict[str, str | None]  # Signature of each source file, by role

    # ingest, segment, register and external feature sets
    notes: list[str]  # Warnings, which do not exclude the scan
    faults: list[str]  # Quality control failures, which do
    quality: dict[str, float]  # Quality control metrics
    volumes: dict[str, float]  # Tissue and intracranial volumes in ml
    features: dict[str, str]  # Checksum record of each stored feature vector
    distance: float  # Geodesic distance from the template
    registration: str  # Input hash of the registration that an external feature set depends on
    visits: list[str]  # IDs of the scans that longitudinal features were computed from
    drift: float  # Apparent change in the skull's volume that they exclude, in percent a year; absent without a skull

    # measure, with `notes`
    measures: dict[str, str]  # Checksum record of each vector, in the order of the scan's file
    incomplete: list[str]  # The vertexwise measures that have missing values

    # parcellate
    label_volumes: list[float]  # In ml, in the order of the parcellation's labels

    # template and kernel
    sample: list[tuple[int, Any]]  # Row index and hash of each scan in the template or in a kernel's reference vector
    borrowed: bool  # Whether the template was imported from another study or a model
    voxel_mm: float  # Voxel size of the template
    generation: int  # Number of frozen templates before this one
    round: int  # Last completed template iteration
    latest: str  # Content hash of that iteration
    reference: str  # Input hash of the reference vector that a kernel tile was computed with

    # result
    kind: str
    name: str
    rows: list[int]  # Row indices of the analysed scans
    basis: dict[str, str]  # Hashes of the data that the result depends on


@serializable(input_hash="inputs", cpu_seconds="cpu_seconds", details="details", error="error", is_retryable="retry")
@dataclass(frozen=True)
class Record:
    """The outcome of a unit of work. It is current while `input_hash` equals the hash of the work's present inputs.

    `is_retryable` marks a failure that may be transient, such as a crash, or a success whose arrays are damaged.
    """

    input_hash: str
    cpu_seconds: float = 0.0
    details: RecordDetails = field(default_factory=RecordDetails)
    error: str | None = None
    is_retryable: bool = False

    @property
    def is_damaged(self) -> bool:
        """Whether the stored arrays must be recomputed. The details, and later stages' results, remain valid."""
        return self.is_retryable and self.error is None


class _IndexEntry(NamedTuple):
    """A serialized record, with the e-tag that its file had when it was read."""

    e_tag: str | None
    document: dict[str, Any]


def write_record(store: StudyStore, stage: str, key: int | str, record: Record) -> None:
    store.write_object(_get_record_path(stage, key), json.dumps(to_document(record), default=float).encode())


def delete_record(store: StudyStore, stage: str, key: int | str) -> None:
    store.delete_object(_get_record_path(stage, key))


def read_records(store: StudyStore, stage: str) -> dict[str, Record]:
    """Return every record of `stage` by key."""
    entries, _ = _read_index_entries(store, stage)
    return {key: from_document(Record, entry.document) for key, entry in entries.items()}


def refresh_record_index(store: StudyStore, stage: str) -> None:
    """Copy the records of `stage` into one file, so that the next reader needs one request instead of thousands."""
    entries, is_index_stale = _read_index_entries(store, stage)
    if is_index_stale:
        store.write_object(_get_index_path(stage), json.dumps(entries).encode())


def _get_record_path(stage: str, key: int | str) -> str:
    return f"records/{stage}/{key}"


def _get_index_path(stage: str) -> str:
    return f"records/{stage}.index"


def _read_index_entries(store: StudyStore, stage: str) -> tuple[dict[str, _IndexEntry], bool]:
    """Return an up-to-date entry for every record of `stage`, and whether the stored index differs.

    The index is only a cache: an entry is used while the store lists the same e-tag for the record's file.
    """
    index = _parse_json(store.read_object(_get_index_path(stage)))
    e_tags = {key: metadata["e_tag"] for key, metadata in store.list_objects(f"records/{stage}").items()}
    entries = {
        key: _IndexEntry(e_tag, document) for key, (e_tag, document) in index.items() if e_tags.get(key) == e_tag
    }
    uncached_keys = [key for key in e_tags if key not in entries]
    is_index_stale = bool(uncached_keys) or len(entries) != len(index)
    contents = store.read_objects([_get_record_path(stage, key) for key in uncached_keys])
    for key, content in zip(uncached_keys, contents, strict=True):
        if document := _parse_json(content):
            entries[key] = _IndexEntry(e_tags[key], document)
    return entries, is_index_stale


def _parse_json(content: bytes | None) -> dict[str, Any]:
    """Parse a JSON object. A file that was truncated by a power failure counts as missing, and gives an empty dict."""
    try:
        return json.loads(content) if content else {}
    except ValueError:
        return {}
