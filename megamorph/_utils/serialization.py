"""The stored names of serializable dataclasses, which keep the file formats independent of Python identifiers."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from megamorph.exceptions import MegamorphError


@dataclasses.dataclass(frozen=True)
class Schema:
    """How a dataclass is stored.

    `stored_names` maps each field to its name in a file, in the order of storage. `tag` identifies the class in a
    file, and is None where the reader knows which class to expect.
    """

    tag: str | None
    stored_names: Mapping[str, str]


_SCHEMAS: dict[type, Schema] = {}
_CLASSES_BY_TAG: dict[str, type] = {}


def serializable[T: type](tag: str | None = None, /, **stored_names: str) -> Callable[[T], T]:
    """Register a dataclass for storage, with the stored name of each field.

    The tag, the stored names and their order are part of the file formats and of content hashes. A field that is added
    to a released class needs a default.
    """

    def register_class(cls: T) -> T:
        field_names = {field.name for field in dataclasses.fields(cls) if field.init}
        if mismatched := field_names ^ stored_names.keys():
            raise TypeError(f"The fields and stored names of {cls.__name__} differ in {sorted(mismatched)}.")
        _SCHEMAS[cls] = Schema(tag, stored_names)
        if tag is not None:
            _CLASSES_BY_TAG[tag] = cls
        return cls

    return register_class


def get_schema(cls: type) -> Schema:
    if cls not in _SCHEMAS:
        raise TypeError(f"{cls.__name__} cannot be stored, because it is not declared @serializable.")
    return _SCHEMAS[cls]


def get_tagged_class(tag: str) -> type:
    """Return the registered class with this tag. A file never names a module or a class, so reading it runs no code."""
    if tag not in _CLASSES_BY_TAG:
        raise MegamorphError(f"The model has a component of the unknown type {tag!r}. Upgrade megamorph.")
    return _CLASSES_BY_TAG[tag]


def to_document(instance: object) -> dict[str, Any]:
    """Return the field values of a serializable instance by stored name, without converting them."""
    stored_names = get_schema(type(instance)).stored_names
    return {stored_name: getattr(instance, field_name) for field_name, stored_name in stored_names.items()}


def from_document[T](cls: type[T], document: Mapping[str, Any]) -> T:
    """Invert `to_document`. Raise KeyError for a stored name that `cls` does not have."""
    field_names = {stored_name: field_name for field_name, stored_name in get_schema(cls).stored_names.items()}
    return cls(**{field_names[stored_name]: value for stored_name, value in document.items()})
