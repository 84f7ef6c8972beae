"""The object store of a study, with access to the attributes of its Zarr groups."""

import json
from typing import Any, Self

from megamorph.io.object_store import ObjectStore, StorageError


class CorruptDataError(StorageError):
    """Stored data that is missing, or differs from what its record describes."""

    @classmethod
    def from_path(cls, store: ObjectStore, path: str) -> Self:
        """Create the error for the object `path` in `store`."""
        return cls(f"{path} in {store} is missing or damaged. Run `Study.verify`, then run the stages again.")


class StudyStore(ObjectStore):
    """An object store that contains a hierarchy of Zarr groups."""

    def read_attributes(self, group: str) -> dict[str, Any] | None:
        """Return the attributes of a Zarr group, or None if the group does not exist."""
        path = get_metadata_path(group)
        if (data := self.read_object(path)) is None:
            return None
        try:
            return dict(json.loads(data).get("attributes", {}))
        except ValueError, AttributeError:
            raise CorruptDataError(f"{path} in {self} is damaged: it is not valid Zarr metadata.") from None

    def write_attributes(self, group: str, attributes: dict[str, Any]) -> None:
        """Replace the attributes of a Zarr group, creating the group if it does not exist."""
        self.write_object(get_metadata_path(group), encode_group_metadata(attributes))

    def create_groups(self, *groups: str) -> None:
        """Create each Zarr group that does not exist."""
        for group in groups:
            self.create_object(get_metadata_path(group), encode_group_metadata({}))


def get_metadata_path(node: str) -> str:
    """Return the path of the metadata document of a Zarr group or array."""
    return f"{node}/zarr.json".lstrip("/")


def encode_group_metadata(attributes: dict[str, Any]) -> bytes:
    """Encode the Zarr v3 metadata document of a group."""
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}, allow_nan=False).encode()
