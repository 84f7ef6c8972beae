"""The control group of an analysis."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import check_column, normalize_column_name
from megamorph.io.tables.query import select_rows
from megamorph.learn.data.categorical import encode_levels
from megamorph.learn.data.targets import encode_target, is_control_name
from megamorph.workflows.cohort.options import CohortOptions
from megamorph.workflows.cohort.record import Cohort

# A column with more distinct values than this does not define groups.
MAX_GROUPS = 10


@dataclass(frozen=True)
class ControlGroup:
    """A mask of the control rows, or None if there are none, and sentences that say how they were chosen."""

    mask: np.ndarray | None
    messages: tuple[str, ...] = ()


def find_control_group(cohort: Cohort, options: CohortOptions, target: str | None) -> ControlGroup:
    """Return the rows that `options.controls` selects, or else the control class of a categorical `target`."""
    if options.controls is not None:
        return ControlGroup(select_rows(cohort.table, options.controls))
    if target is None or (column := check_column(cohort.table, target)) in cohort.covariates.confounds:
        return ControlGroup(None)
    values = cohort.table[column]
    classes = encode_target(values.dropna(), options.positive)[0].classes
    if not classes:
        return ControlGroup(None, (f"{column} is taken as a quantity, so it names no controls.",))
    # `read_target` puts a class that is named like a control first.
    levels = encode_target(values.dropna(), task="classification")[0].classes
    if options.positive is not None:
        levels = [level for level in levels if level != classes[1]]
    max_unambiguous_levels = 2 if options.positive is None else 1
    if len(levels) > max_unambiguous_levels and sum(map(is_control_name, levels)) != 1:
        raise MegamorphError(
            f"The control class of {column!r} is ambiguous. Select one of {format_list(levels)} with `controls`."
        )
    return ControlGroup(
        encode_levels(values, levels[:1]) == 0, (f"The controls are those whose {column} is {levels[0]}.",)
    )


def select_target_controls(table: pd.DataFrame, target: str, controls: str) -> np.ndarray:
    """Return a mask of the rows that match `controls`, which must be a group of the `target` column.

    The test is reported under the name of `target`, so a group defined by another column would be mislabeled.
    """
    is_control, values = select_rows(table, controls), table[target]
    splits_target = values.nunique() <= MAX_GROUPS and not values[is_control].isin(values[~is_control]).any()
    if not splits_target and normalize_column_name(target) not in normalize_column_name(controls):
        raise MegamorphError(
            f"`controls` compares groups of {target!r}, and {controls!r} is not one. To test {target!r} in a subset "
            "of the rows, use `where`."
        )
    return is_control


def list_group_columns(options: CohortOptions, target: str | None) -> list[str]:
    """Return `target` as a list if the groups are read from it, which is when `options.controls` is not given."""
    return [target] if target is not None and options.controls is None else []
