"""The stored list of a study's external feature sets: those other than the built-in features of its T1 scans."""

from collections.abc import Mapping
from typing import Any, TypedDict

from megamorph.storage.store import StudyStore

# A JSON object that says what a set's values are. Only the classes in `pipeline.feature_sets` interpret its keys.
type FeatureSetDescription = Mapping[str, Any]

_GROUP = "features"


class FeatureSetEntry(TypedDict):
    """The stored entry of one set. `kernel` is False for a set that has no stored kernel."""

    description: FeatureSetDescription
    kernel: bool


def read_feature_set_entries(store: StudyStore) -> dict[str, FeatureSetEntry]:
    return dict((store.read_attributes(_GROUP) or {}).get("sets", {}))


def write_feature_set_entry(
    store: StudyStore, name: str, description: FeatureSetDescription, *, has_kernel: bool = True
) -> None:
    """Add or replace the entry of a set. A set with missing values cannot have a stored kernel."""
    entry = FeatureSetEntry(description=description, kernel=has_kernel)
    store.write_attributes(_GROUP, {"sets": read_feature_set_entries(store) | {name: entry}})


def delete_feature_set_entry(store: StudyStore, name: str) -> None:
    entries = read_feature_set_entries(store)
    entries.pop(name, None)
    store.write_attributes(_GROUP, {"sets": entries})
