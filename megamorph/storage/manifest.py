"""The manifest of a study's scans.

Entries are appended or deleted but never renumbered, so a row index permanently identifies one scan's stored data.
"""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from megamorph._utils.formatting import format_list
from megamorph._utils.serialization import from_document, serializable, to_document
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.identifiers import normalize_participant_id
from megamorph.io.tables.visit_ids import split_visit_ids
from megamorph.storage.records import hash_values
from megamorph.storage.store import CorruptDataError, StudyStore, get_metadata_path

type QCOverride = Literal["include", "exclude"]

_GROUP = "rows"


@serializable(
    row_index="number",
    scan_id="id",
    participant_id="participant_id",
    session_id="session_id",
    files="files",
    orientation="orientation",
    qc_override="verdict",
    is_merged="merged",
)
@dataclass(frozen=True)
class ManifestEntry:
    """The identity and source files of one scan.

    `files` maps "path" to the T1 scan, and other roles to the user's mask and tissue maps. It is empty for a row that
    has only external features. `orientation` applies to files whose header states none. `qc_override` is the user's
    decision, which takes precedence over quality control. `is_merged` marks a row that was copied from another study,
    with features but without images.
    """

    row_index: int
    scan_id: str
    participant_id: str
    session_id: str = ""
    files: dict[str, str] = field(default_factory=dict)
    orientation: str | None = None
    qc_override: QCOverride | None = None
    is_merged: bool = False

    @property
    def has_t1(self) -> bool:
        return self.is_merged or "path" in self.files


@dataclass
class ScanManifest:
    """The entries of a study by scan ID, in row order.

    `row_count` includes deleted rows. `withdrawn_hashes` identifies removed IDs, so that they are not ingested again.
    """

    entries: dict[str, ManifestEntry] = field(default_factory=dict)
    row_count: int = 0
    withdrawn_hashes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, store: StudyStore) -> Self:
        if (attributes := store.read_attributes(_GROUP)) is None:
            # The manifest is written before the phenotypes, so phenotypes without one mean that it was lost (the second
            # read rules out a concurrent writer). Renumbering would assign participants each other's data.
            if store.read_object(get_metadata_path("phenotypes")) is not None and store.read_attributes(_GROUP) is None:
                raise CorruptDataError(
                    f"The list of scans in {store} is missing. Restore {get_metadata_path(_GROUP)} from a backup."
                )
            return cls()
        entries = _link_visits([from_document(ManifestEntry, document) for document in attributes["rows"]])
        return cls({entry.scan_id: entry for entry in entries}, attributes["size"], attributes["withdrawn"])

    def write(self, store: StudyStore) -> None:
        documents = [to_document(entry) for entry in self.entries.values()]
        store.write_attributes(_GROUP, {"rows": documents, "size": self.row_count, "withdrawn": self.withdrawn_hashes})

    @property
    def row_indices(self) -> set[int]:
        return {entry.row_index for entry in self.entries.values()}

    def is_withdrawn(self, *ids: str) -> bool:
        """Return whether any of these scan or participant IDs has been removed from the study."""
        return bool(self.withdrawn_hashes) and any(self._hash_id(name) in self.withdrawn_hashes for name in ids)

    def withdraw_ids(self, ids: Iterable[str]) -> None:
        """Block these IDs. The first salt is drawn here, and is also applied to any unsalted hashes."""
        if not self._salt:
            salt = secrets.token_hex(16)
            unsalted_hashes = [*self.withdrawn_hashes, *map(self._hash_id, ids)]
            self.withdrawn_hashes = sorted({_add_salt(id_hash, salt) for id_hash in unsalted_hashes})
        else:
            self.withdrawn_hashes = sorted({*self.withdrawn_hashes, *map(self._hash_id, ids)})

    def readmit_ids(self, ids: Iterable[str]) -> None:
        """Allow these IDs to be ingested again."""
        self.withdrawn_hashes = sorted({*self.withdrawn_hashes} - {*map(self._hash_id, ids)})

    @property
    def _salt(self) -> str:
        """The prefix that all stored hashes share. Version 0.1 stored them without one."""
        return self.withdrawn_hashes[0].rpartition(":")[0] if self.withdrawn_hashes else ""

    def _hash_id(self, identifier: str) -> str:
        id_hash = hash_values(normalize_participant_id(identifier))
        return _add_salt(id_hash, self._salt) if self._salt else id_hash

    def add_entries(self, entries: Iterable[ManifestEntry]) -> list[ManifestEntry]:
        """Append unknown scans in ID order, update the files of known scans, and return the stored entries.

        "sub-01" and "01" are the same participant, so the returned IDs have the study's spelling.
        """
        stored_count = len(self.entries)
        linked_entries = _link_visits([*self.entries.values(), *entries])
        self.entries = {entry.scan_id: entry for entry in linked_entries[:stored_count]}
        requested_entries = linked_entries[stored_count:]
        entries_by_key = {normalize_participant_id(entry.scan_id): entry for entry in self.entries.values()}
        participant_ids_by_key = {
            normalize_participant_id(entry.participant_id): entry.participant_id for entry in self.entries.values()
        }
        for entry in sorted(requested_entries, key=lambda entry: entry.scan_id):
            participant_key = normalize_participant_id(entry.participant_id)
            participant_id = participant_ids_by_key.setdefault(participant_key, entry.participant_id)
            existing = entries_by_key.get(normalize_participant_id(entry.scan_id))
            if existing and entry.files and entry.files == existing.files and existing.participant_id == entry.scan_id:
                # The same file, whose participant is now known, as from the base of FreeSurfer's longitudinal stream.
                existing = replace(existing, participant_id=participant_id, session_id=entry.session_id)
            if existing is None:
                updated = replace(entry, row_index=self.row_count, participant_id=participant_id)
                self.row_count += 1
            elif existing.participant_id != participant_id:
                raise MegamorphError(
                    f"The scan ID {entry.scan_id!r} would belong to both participant {existing.participant_id!r} and "
                    f"participant {participant_id!r}."
                )
            elif entry.files:
                orientation = entry.orientation or existing.orientation
                updated = replace(existing, files=entry.files, orientation=orientation, is_merged=False)
            else:
                updated = existing
            entries_by_key[normalize_participant_id(updated.scan_id)] = self.entries[updated.scan_id] = updated
        return [entries_by_key[normalize_participant_id(entry.scan_id)] for entry in requested_entries]

    def find_entries(self, ids: Iterable[str]) -> list[ManifestEntry]:
        """Return the entries whose scan ID or participant ID is in `ids`. Raise MegamorphError for an unknown ID."""
        requested_ids = {normalize_participant_id(identifier): identifier for identifier in ids}
        keys_by_scan = {
            scan_id: {normalize_participant_id(scan_id), normalize_participant_id(entry.participant_id)}
            for scan_id, entry in self.entries.items()
        }
        if unknown_keys := requested_ids.keys() - set().union(*keys_by_scan.values()):
            unknown_ids = format_list(repr(requested_ids[key]) for key in sorted(unknown_keys))
            raise MegamorphError(f"The study has no scan or participant {unknown_ids}.")
        return [entry for scan_id, entry in self.entries.items() if not keys_by_scan[scan_id].isdisjoint(requested_ids)]

    def find_entry(self, identifier: str) -> ManifestEntry:
        """Return the scan with this ID, or the only scan of the participant with this ID."""
        entries = [self.entries[identifier]] if identifier in self.entries else self.find_entries([identifier])
        if len(entries) > 1:
            scan_ids = format_list(entry.scan_id for entry in entries)
            raise MegamorphError(f"The participant {identifier!r} has several scans. Specify one of {scan_ids}.")
        return entries[0]


def _link_visits(entries: list[ManifestEntry]) -> list[ManifestEntry]:
    """Split the participant IDs that name visits. The visits of one participant may be added at different times."""
    visits = split_visit_ids([entry.participant_id for entry in entries])
    return [
        entry
        if participant_id == entry.participant_id
        else replace(entry, participant_id=participant_id, session_id=entry.session_id or session_id or "")
        for entry, (participant_id, session_id) in zip(entries, visits, strict=True)
    ]


def _add_salt(id_hash: str, salt: str) -> str:
    """Return `<salt>:<hash>`. It takes the hash of an ID, so that unsalted hashes can be converted without the IDs."""
    return f"{salt}:{hash_values(salt, id_hash)}"
