"""Conversion of values to a JSON document with named arrays, and back.

Any value other than a JSON scalar is encoded as an object with a single key, which gives its type. A document never
names a module or a Python class, so reading one executes no code.
"""

import dataclasses
import math
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from megamorph._utils.serialization import from_document, get_schema, get_tagged_class, to_document
from megamorph.geometry import Grid, Volume

_MAX_INLINE_ARRAY_SIZE = 64
_MAX_TEXT_ARRAY_BYTES = 2**27
# An instance of a tagged class is stored as the dict {_TAG_KEY: (tag, fields)}.
_TAG_KEY = "@"


def serialize_value(value: object) -> tuple[Any, dict[str, np.ndarray]]:
    """Return a JSON document for `value`, and the arrays that the document refers to by name."""
    arrays: dict[str, np.ndarray] = {}
    return _encode_value(value, "", arrays), arrays


def _encode_value(value: object, array_name: str, arrays: dict[str, np.ndarray]) -> Any:
    """Encode `value`, adding its large arrays to `arrays` under unique names that are derived from `array_name`."""

    def encode_child(child: object) -> Any:
        return _encode_value(child, array_name, arrays)

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OU" or value.size <= _MAX_INLINE_ARRAY_SIZE:
            elements = [encode_child(element) for element in value.ravel().tolist()]
            return {"inline": {"dtype": value.dtype.str, "shape": list(value.shape), "values": elements}}
        is_name_free = array_name and array_name not in arrays
        unique_name = array_name if is_name_free else f"{array_name or 'array'}-{len(arrays)}"
        arrays[unique_name] = value
        return {"array": unique_name}
    if isinstance(value, Grid):
        return {"grid": {"shape": list(value.shape), "affine": value.affine.tolist()}}
    if isinstance(value, Volume):
        return {"volume": [encode_child(value.values), encode_child(value.grid)]}
    if isinstance(value, pd.DataFrame):
        columns = [_encode_column(column) for _, column in value.items()]
        return {"frame": {"index": _encode_column(value.index.to_series()), "columns": columns}}
    if dataclasses.is_dataclass(value):
        fields = to_document(value)
        if (tag := get_schema(type(value)).tag) is not None:
            return encode_child({_TAG_KEY: (tag, fields)})
        return {"fields": {name: _encode_value(item, name, arrays) for name, item in fields.items()}}
    if isinstance(value, Mapping):
        return {"dict": [[encode_child(key), encode_child(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [encode_child(item) for item in value]}
    raise TypeError(f"Cannot serialize a value of type {type(value).__name__}.")


def _encode_column(column: pd.Series) -> dict[str, Any]:
    """Encode a column with its name and dtype. Missing values become None."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iubf" and not np.isinf(column).any():
        values = column.astype(object).where(column.notna(), None).tolist()
    else:
        cells = column.astype(str) if column.dtype.kind in "Mm" else column
        values = [
            None if is_missing else _encode_value(cell, "", {})
            for cell, is_missing in zip(cells.tolist(), column.isna().tolist(), strict=True)
        ]
    return {"name": _encode_value(column.name, "", {}), "dtype": str(column.dtype), "values": values}


def deserialize_value(document: Any, arrays: Mapping[str, np.ndarray], cls: object = None) -> Any:
    """Invert `serialize_value`.

    An untagged dataclass is restored as `cls`, or as a dict of its fields by stored name if `cls` is not a dataclass.
    """
    if not isinstance(document, dict):
        return document
    ((kind, body),) = document.items()
    match kind:
        case "float":
            return float(body)
        case "array":
            return arrays[body]
        case "inline":
            elements = [deserialize_value(element, arrays) for element in body["values"]]
            return np.array(elements, dtype=_parse_dtype(body["dtype"], len(elements))).reshape(body["shape"])
        case "grid":
            return Grid(body["shape"], body["affine"])
        case "volume":
            return Volume(*(deserialize_value(part, arrays) for part in body))
        case "frame":
            index = pd.Index(_decode_column(body["index"]))
            columns = [_decode_column(column) for column in body["columns"]]
            return pd.DataFrame({column.name: column.array for column in columns}, index=index)
        case "fields" if isinstance(cls, type) and dataclasses.is_dataclass(cls):
            type_hints = typing.get_type_hints(cls)
            types = {stored_name: type_hints[name] for name, stored_name in get_schema(cls).stored_names.items()}
            fields = {name: deserialize_value(item, arrays, types[name]) for name, item in body.items()}
            return from_document(cls, fields)
        case "fields":
            return {name: deserialize_value(item, arrays) for name, item in body.items()}
        case "dict":
            mapping = {deserialize_value(key, arrays): deserialize_value(item, arrays) for key, item in body}
            if mapping.keys() == {_TAG_KEY} and isinstance(mapping[_TAG_KEY], tuple):
                tag, fields = mapping[_TAG_KEY]
                return from_document(get_tagged_class(tag), fields)
            return mapping
        case "list":
            return [deserialize_value(item, arrays) for item in body]
        case "tuple":
            return tuple(deserialize_value(item, arrays) for item in body)
    raise ValueError(f"unknown type of serialized value: {kind!r}")


def _decode_column(document: dict[str, Any]) -> pd.Series:
    values = [deserialize_value(cell, {}) if isinstance(cell, dict) else cell for cell in document["values"]]
    dtype = _parse_dtype(document["dtype"], len(values))
    return pd.Series(values, dtype=dtype, name=deserialize_value(document["name"], {}))


def _parse_dtype(name: str, element_count: int) -> Any:
    """Return a NumPy or pandas dtype. Raise ValueError for one so wide that a short document would fill the memory."""
    dtype = pd.api.types.pandas_dtype(name)
    if isinstance(dtype, np.dtype) and dtype.kind in "SUV" and dtype.itemsize * element_count > _MAX_TEXT_ARRAY_BYTES:
        raise ValueError(f"an array of the dtype {name!r} exceeds the limit of {_MAX_TEXT_ARRAY_BYTES:,} bytes")
    return dtype
