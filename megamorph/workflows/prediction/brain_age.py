"""Models of age in a cohort with patients: the reference group, and each other group's gap relative to it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from megamorph._utils.linalg import compute_pseudoinverse, residualize
from megamorph.io.tables.columns import DIAGNOSIS_ALIASES, find_columns_by_alias
from megamorph.learn.data.categorical import format_levels
from megamorph.learn.data.targets import MAX_CLASSES, is_control_name
from megamorph.learn.data.task import MIN_PARTICIPANTS, PredictionTask
from megamorph.learn.model_selection.splitters import compute_participant_weights
from megamorph.report.schema import GroupGap

_CONTROL_GROUP = "controls"
_OTHER_GROUP = "others"
_MIN_CONTROLS_FOR_TRAINING = 20


@dataclass(frozen=True)
class ReferenceGroup:
    """The controls of an age model, each row's group, and a message that says how the controls are used.

    `is_trained_on` is false if the controls are too few for more than the correction of the gap.
    """

    mask: np.ndarray
    groups: np.ndarray
    is_trained_on: bool
    message: str


def find_reference_group(table: pd.DataFrame, task: PredictionTask) -> ReferenceGroup | None:
    """Return the task's controls, or else the rows that a diagnosis column does not name as patients.

    Return None if the labeled rows are all controls, or if hardly any is.
    """
    column, is_patient = _find_patients(table.drop(columns=list(task.confounds)))
    if task.control_mask is not None:
        mask, subject = task.control_mask, "controls"
    elif column is not None:
        mask, subject = ~is_patient, f"controls that the column {column} identifies"
    else:
        return None
    labeled_indices = task.labeled_indices
    is_trainable = mask if task.test_mask is None else mask & ~task.test_mask
    control_count = task.count_participants(labeled_indices[is_trainable[labeled_indices]])
    if mask[labeled_indices].all() or control_count < MIN_PARTICIPANTS:
        return None
    names = _OTHER_GROUP if column is None else np.where(is_patient, format_levels(table[column]), _OTHER_GROUP)
    if is_trained_on := control_count >= _MIN_CONTROLS_FOR_TRAINING:
        message = f"The model and its metrics are based on the {control_count} {subject}, and the others get a gap."
    else:
        message = f"The gap is corrected on the {control_count} {subject}. They are too few to train on."
    if task.control_mask is None:
        message += " `controls` selects other rows."
    return ReferenceGroup(mask, np.where(mask, _CONTROL_GROUP, names), is_trained_on, message)


def compare_gaps(
    task: PredictionTask, groups: np.ndarray, row_indices: np.ndarray, gaps: np.ndarray
) -> dict[str, GroupGap]:
    """Return each group's mean gap, and its difference from the controls' given site, confounds and age.

    `gaps` has one value for each of `row_indices`. The standard errors allow for unequal variances and for families.
    """
    groups, weights = groups[row_indices], compute_participant_weights(task.participant_ids[row_indices])
    names = sorted(set(groups), key=lambda name: (name != _CONTROL_GROUP, name))
    memberships, family_ids = groups[:, None] == np.array(names), task.group_ids[row_indices]
    family_counts = [len(set(family_ids[mask])) for mask in memberships.T]
    ages = task.targets[row_indices, 0]
    design = np.column_stack([memberships[:, 1:], task.build_nuisance_matrix(row_indices), ages - ages.mean()])
    sqrt_weights = np.sqrt(weights)
    weighted_design = design * sqrt_weights[:, None]
    solver = compute_pseudoinverse(weighted_design)
    leverage = np.einsum("ij,ji->i", weighted_design, solver)
    residuals = residualize(design, gaps, weights) * sqrt_weights / np.sqrt(np.maximum(1 - leverage, 1e-3))

    results: dict[str, GroupGap] = {}
    for index, (name, mask) in enumerate(zip(names, memberships.T, strict=True)):
        mean = float(np.average(gaps[mask], weights=weights[mask]))
        results[name] = GroupGap(n=task.count_participants(row_indices[mask]), mean=mean)
        degrees_of_freedom = min(family_counts[0], family_counts[index]) - 1
        if not index or names[0] != _CONTROL_GROUP or not degrees_of_freedom:
            continue
        contrast = solver[index - 1]
        if not np.isclose(contrast @ weighted_design[:, index - 1], 1):  # Site or a confound determines the group.
            continue
        difference = float(contrast @ (gaps * sqrt_weights))
        standard_error = float(np.linalg.norm(np.bincount(family_ids, contrast * residuals)))
        half_width = float(stdtrit(degrees_of_freedom, 0.975)) * standard_error
        results[name]["difference"] = difference
        results[name]["interval"] = [difference - half_width, difference + half_width]
        results[name]["p"] = float(2 * stdtr(degrees_of_freedom, -abs(difference) / (standard_error + 1e-300)))
    return results


def _find_patients(table: pd.DataFrame) -> tuple[str | None, np.ndarray]:
    """Return the first diagnosis column that has a control level, and a mask of the rows with another level."""
    for column in find_columns_by_alias(table, DIAGNOSIS_ALIASES):
        levels, is_known = format_levels(table[column]), table[column].notna().to_numpy()
        names = set(levels[is_known])
        # A group may be numbered from 0 for any reason, but a diagnosis of 0 or 1 says whether there is one.
        is_indicator = names == {"0", "1"} and "group" not in column.lower()
        control_names = ["0"] if is_indicator else [name for name in names if is_control_name(name)]
        if control_names and len(names) <= MAX_CLASSES:
            return column, is_known & ~np.isin(levels, control_names)
    return None, np.zeros(len(table), bool)
