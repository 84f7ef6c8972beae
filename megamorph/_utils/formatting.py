"""Formatting of lists and counts for messages and reports."""

from collections.abc import Iterable


def format_list(items: Iterable[object], max_items: int = 10) -> str:
    """Join the first `max_items` items with commas, and append the number of remaining items."""
    texts = [str(item) for item in items]
    remaining_count = len(texts) - max_items
    return ", ".join(texts[:max_items]) + (f" and {remaining_count:,} more" if remaining_count > 0 else "")


def join_with_and(items: Iterable[object]) -> str:
    """Join the items that are not None as in "site, age and sex"."""
    texts = [str(item) for item in items if item is not None]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Format a count with the singular or plural noun, as in "1 scan" or "1,200 scans"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
