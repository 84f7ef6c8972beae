"""Removal of withdrawn IDs from stored text.

A result can name a scan that it does not include: in an expression such as `where`, or as the original of a duplicate.
"""

import re
from collections.abc import Callable
from typing import Any

from megamorph.io.tables.columns import normalize_column_name

ID_PLACEHOLDER = "[ID]"

_QUOTED_TEXT_PATTERN = re.compile(r"(?<=['\"])[^'\"]+(?=['\"])")
WORD_PATTERN = re.compile(r"[\w.+-]*\w")
_DUPLICATE_PATTERN = re.compile(r"(?:(?<=the same image as )|(?<=the same map as ))[^;]+")


def redact_ids(value: Any, is_withdrawn: Callable[[str], bool]) -> Any:
    """Return a copy of a string, or of nested lists and dicts, with a placeholder for each withdrawn ID."""
    if isinstance(value, dict):
        return {key: redact_ids(item, is_withdrawn) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_ids(item, is_withdrawn) for item in value]
    if not isinstance(value, str):
        return value
    # Other text is not searched, because a numeric ID would match its counts.
    is_expression = "participantid" in normalize_column_name(value)
    for pattern in (_DUPLICATE_PATTERN, *((_QUOTED_TEXT_PATTERN, WORD_PATTERN) if is_expression else ())):
        value = pattern.sub(lambda match: ID_PLACEHOLDER if is_withdrawn(match[0]) else match[0], value)
    return value
