"""The stored results of label fusion, and the registered atlases that they were computed from."""

from collections.abc import Container
from dataclasses import dataclass
from typing import TypedDict

from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.geometry import Volume
from megamorph.storage.arrays.images import ScanHandle
from megamorph.storage.arrays.values import read_value
from megamorph.storage.records import Record, hash_values, refresh_record_index
from megamorph.storage.snapshot import Snapshot
from megamorph.storage.store import StudyStore

_GROUP = "parcellations"
_ATLAS_GROUP = "atlases"


class ParcellationEntry(TypedDict):
    """The definition of a parcellation."""

    atlases: list[str]  # The paths of the registered atlases, which depend only on their content and the template
    labels: list[tuple[int, str]]  # The number and name of each label other than 0


@dataclass(frozen=True)
class ParcellationHandle:
    """A picklable reference to a parcellation. `atlas_hash` identifies its atlases."""

    name: str
    atlas_hash: str

    @property
    def stage(self) -> str:
        return get_parcellation_stage(self.name)

    def get_path(self, row_index: int) -> str:
        return get_parcellation_path(self.name, row_index)

    def compute_input_hash(self, scan: ScanHandle) -> str:
        return hash_values(self.atlas_hash, scan.registration_hash)

    def read_labels(self, scan: ScanHandle) -> Volume:
        labels: Volume = read_value(scan.store, self.get_path(scan.row_index), self.compute_input_hash(scan))
        return labels

    def get_current_records(self, snapshot: Snapshot) -> dict[str, Record]:
        """Return the records of the present atlases and registrations by scan ID, including those of failures."""
        records, current_records = snapshot.get_records(self.stage), {}
        for scan_id in snapshot.list_completed_scans("register"):
            scan = snapshot.get_scan_handle(scan_id)
            if (record := records.get(str(scan.row_index))) and record.input_hash == self.compute_input_hash(scan):
                current_records[scan_id] = record
        return current_records

    def get_completed_records(self, snapshot: Snapshot, scan_ids: Container[str]) -> dict[str, Record]:
        """Return the records of those `scan_ids` that have current labels. Raise MegamorphError if none has."""
        records = self.get_current_records(snapshot)
        completed = {scan_id: record for scan_id, record in records.items() if scan_id in scan_ids and not record.error}
        if not completed:
            raise MegamorphError(
                f"No selected scan has current labels of `parcellation={self.name!r}`. Run `Study.parcellate`."
            )
        return completed


def get_parcellation_stage(name: str) -> str:
    return f"parcellate-{name}"


def get_parcellation_path(name: str, row_index: int) -> str:
    return f"{_GROUP}/{name}/{row_index}"


def get_atlas_path(image_digest: str, input_hash: str) -> str:
    """Return the path of a registered atlas. It starts with the scan's digest, so that `remove` can find it."""
    return f"{_ATLAS_GROUP}/{image_digest}/{input_hash}"


def read_parcellation_entries(store: StudyStore) -> dict[str, ParcellationEntry]:
    return dict((store.read_attributes(_GROUP) or {}).get("sets", {}))


def open_parcellation(store: StudyStore, name: str) -> tuple[ParcellationHandle, dict[int, str]]:
    """Return a handle to the parcellation `name`, and its label names. Raise MegamorphError if there is none."""
    entries = read_parcellation_entries(store)
    if name not in entries:
        raise MegamorphError(
            f"The study has no `parcellation={name!r}`; it has {format_list(entries) or 'none'}. "
            "`Study.parcellate` creates one."
        )
    return ParcellationHandle(name, hash_values(entries[name]["atlases"])), dict(entries[name]["labels"])


def write_parcellation_entry(store: StudyStore, name: str, entry: ParcellationEntry) -> None:
    """Add or replace the entry of a parcellation, and delete the atlases that no parcellation uses."""
    _write_entries(store, read_parcellation_entries(store) | {name: entry})
    store.create_groups(f"{_GROUP}/{name}")


def delete_parcellation(store: StudyStore, name: str) -> None:
    """Delete a parcellation. Its entry goes last, so an interrupted deletion can be repeated."""
    stage = get_parcellation_stage(name)
    store.delete_prefix(f"records/{stage}")
    refresh_record_index(store, stage)
    store.delete_prefix(f"{_GROUP}/{name}")
    _write_entries(store, {other: entry for other, entry in read_parcellation_entries(store).items() if other != name})


def delete_atlases_of_image(store: StudyStore, image_digest: str) -> None:
    store.delete_prefix(f"{_ATLAS_GROUP}/{image_digest}")


def _write_entries(store: StudyStore, entries: dict[str, ParcellationEntry]) -> None:
    store.write_attributes(_GROUP, {"sets": entries})
    stored_paths = {"/".join([_ATLAS_GROUP, *path.split("/")[:2]]) for path in store.list_objects(_ATLAS_GROUP)}
    for path in stored_paths - {path for entry in entries.values() for path in entry["atlases"]}:
        store.delete_prefix(path)
