"""The minimum size of a group that a shareable report or a saved model may describe."""

MIN_GROUP_SIZE = 5  # A smaller group is counted, but not described.


def is_small_group(size: int) -> bool:
    """Return whether a group of `size` participants is too small to describe outside the study."""
    return bool(size < MIN_GROUP_SIZE)
