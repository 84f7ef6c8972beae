"""Numeric encoding of the column to predict.

An encoded target is a float matrix with one row for each scan. A continuous target has one column. Two classes have one
column, the membership of the positive class, from 0 to 1. More classes have one membership column each.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from megamorph._utils.serialization import serializable
from megamorph.exceptions import MegamorphError
from megamorph.learn.data.categorical import encode_levels, format_levels

TASKS = ("regression", "classification", "probability")
MAX_CLASSES = 30

_NEGATIVE_CLASS_NAMES = frozenset(
    {"control", "controls", "ctrl", "cn", "hc", "nc", "nl", "td", "tdc", "healthy", "normal"}
    | {"no", "false", "negative", "stable", "nondemented"}
)


@serializable("target", name="name", classes="classes")
@dataclass(frozen=True)
class TargetSpec:
    """A target's column name and classes. `classes` is empty for regression; of two, the second is the positive one."""

    name: str
    classes: list[str]


def is_control_name(level: str) -> bool:
    """Return whether a level is named like a control group or a negative class."""
    return level.casefold() in _NEGATIVE_CLASS_NAMES


def to_class_memberships(targets: np.ndarray) -> np.ndarray:
    """Return an encoded categorical target with one column for each class, also when there are two."""
    return np.hstack([1 - targets, targets]) if targets.shape[1] == 1 else targets


def encode_target(
    values: pd.Series, positive: str | None = None, task: str | None = None
) -> tuple[TargetSpec, np.ndarray]:
    """Return the spec and the encoding of a column that has no missing values.

    Unless `task` says otherwise, text and numbers with two levels are classes. `positive` defaults to the level that is
    not named like a control group, or else to the later level in sorted order.
    """
    name, is_numeric = str(values.name), pd.api.types.is_numeric_dtype(values)
    if task not in (None, *TASKS):
        raise MegamorphError(f"`task` must be one of {', '.join(TASKS)}, not {task!r}.")
    if values.nunique() < 2:
        cause = f"is {format_levels(values)[0]} in every row" if len(values) else "has no values"
        raise MegamorphError(f"The target {name!r} {cause}, so there is nothing to predict.")
    if task in ("regression", "probability") and not is_numeric:
        raise MegamorphError(f"The target {name!r} contains text, but `task={task!r}` needs numbers.")
    if is_numeric and not np.isfinite(values.to_numpy(float)).all():
        raise MegamorphError(f"The target {name!r} contains an infinite value.")
    looks_categorical = not is_numeric or values.nunique() <= (2 if positive is None else MAX_CLASSES)
    if task == "classification" or (task is None and looks_categorical):
        return _encode_classes(values, positive)
    if task == "probability" and not values.between(0, 1).all():
        raise MegamorphError(
            f"`task='probability'` needs values between 0 and 1, but the target {name!r} ranges from "
            f"{values.min():g} to {values.max():g}."
        )
    if positive is not None:
        kind = "a probability" if task == "probability" else "continuous"
        raise MegamorphError(f"`positive` names a class ({positive!r}), but the target {name!r} is treated as {kind}.")
    return TargetSpec(name, ["0", "1"] if task == "probability" else []), values.to_numpy(float)[:, None]


def _encode_classes(values: pd.Series, positive: str | None) -> tuple[TargetSpec, np.ndarray]:
    name, levels = str(values.name), list(format_levels(values.drop_duplicates().sort_values()))
    if len(levels) > MAX_CLASSES:
        raise MegamorphError(
            f"The target {name!r} has {len(levels)} distinct values, but at most {MAX_CLASSES} classes are supported."
        )
    levels.sort(key=lambda level: not is_control_name(level))
    codes = encode_levels(values, levels)
    if positive is not None:
        positive_code = encode_levels(pd.Series([positive]), levels)[0]
        if positive_code < 0:
            raise MegamorphError(
                f"The target {name!r} has no level {positive!r} for `positive`. Its levels are {', '.join(levels)}."
            )
        negative_level = levels[1 - positive_code] if len(levels) == 2 else f"not {levels[positive_code]}"
        levels, codes = [negative_level, levels[positive_code]], (codes == positive_code).astype(int)
    one_hot = np.eye(len(levels))[codes]
    return TargetSpec(name, levels), one_hot[:, 1:] if len(levels) == 2 else one_hot
