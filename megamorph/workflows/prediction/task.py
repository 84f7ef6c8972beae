"""The prediction task that a cohort, a target and the options define.

`check` validates targets through this module, so it must not import scikit-learn, Dask or Numba.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import (
    AGE_ALIASES,
    SEX_ALIASES,
    check_column,
    find_column_by_alias,
    find_columns_by_alias,
)
from megamorph.io.tables.identifiers import read_participant_table
from megamorph.learn.data.categorical import format_levels
from megamorph.learn.data.survival import CENSORED, CLASSES, FollowUp
from megamorph.learn.data.targets import encode_target
from megamorph.learn.data.task import PredictionTask
from megamorph.learn.preprocessing.design_matrix import MIN_SITE_SIZE
from megamorph.workflows.cohort.covariates import Covariates, resolve_covariates
from megamorph.workflows.cohort.rows import drop_incomplete_rows, find_missing_values, select_optional_rows
from megamorph.workflows.cohort.visits import get_participant_keys
from megamorph.workflows.prediction.brain_age import find_reference_group
from megamorph.workflows.prediction.options import ValidationOptions
from megamorph.workflows.prediction.outcomes import Labels, derive_outcomes

# A numeric target with at most this many distinct values may be class codes.
_MAX_CLASS_CODES = 5


@dataclass(frozen=True)
class TaskSetup:
    """A validated task, the sex column by which its metrics are also reported, and warnings about the task.

    `gap_groups` names each row's group, if the target is age and the cohort has controls and others.
    """

    task: PredictionTask
    sex_column: str | None
    warnings: list[str]
    gap_groups: np.ndarray | None = None


def check_target(table: pd.DataFrame, target: str, site: str | None = None, confounds: Sequence[str] = ()) -> None:
    """Raise the errors that `fit` would raise for these phenotypes, without a study."""
    options = ValidationOptions(site=site, confounds=confounds)
    labels = read_labels(table, table, target, options)
    covariates = resolve_covariates(table, options, targets=[str(labels.values.name)])
    complete_rows, _ = drop_incomplete_rows(table, covariates.columns)
    build_task(complete_rows, covariates, labels, options)


def read_labels(scans: pd.DataFrame, phenotypes: pd.DataFrame, target: str, options: ValidationOptions) -> Labels:
    """Return the target values of `scans`. An outcome is derived from `options.visits`, or else from `phenotypes`."""
    if not options.outcome:
        column = check_column(scans, target)
        return Labels(scans[column].dropna(), find_missing_values(scans, [column]))
    visits = phenotypes if options.visits is None else read_participant_table(options.visits).frame
    return derive_outcomes(
        scans,
        visits,
        target,
        outcome=options.outcome,
        time=options.time,
        horizon=options.horizon,
        positive=options.positive,
    )


def build_task(
    table: pd.DataFrame,
    covariates: Covariates,
    labels: Labels,
    options: ValidationOptions,
    *,
    family_ids: np.ndarray | None = None,
) -> TaskSetup:
    """Return the task of predicting `labels` in the rows of `table`. Rows that `labels` lacks are unlabeled."""
    target_name = str(labels.values.name)
    if target_name in covariates.columns:
        raise MegamorphError(f"The `target` {target_name!r} cannot also be the `site`, in `confounds` or in `protect`.")
    if options.harmonise and covariates.site is None:
        raise MegamorphError("`harmonise=True` requires a `site` column.")
    values = labels.values[labels.values.index.isin(table.index)]
    if labels.follow_up is None:
        target, encoded_labels = encode_target(values, options.positive, options.task)
    else:  # `positive` is a level of the visits' column, and the derived classes have their own names.
        target, encoded_labels = encode_target(values.replace(CENSORED, CLASSES[0]), None, options.task)
    targets = np.full((len(table), encoded_labels.shape[1]), np.nan)
    targets[table.index.get_indexer(values.index)] = encoded_labels

    sex_column = find_column_by_alias(table, SEX_ALIASES)
    columns = dict.fromkeys([*covariates.columns, *filter(None, [sex_column])])
    task = PredictionTask(
        table[list(columns)].assign(**{target_name: values}),
        target,
        targets,
        pd.factorize(get_participant_keys(table), sort=True)[0],
        covariates.site,
        covariates.confounds,
        select_optional_rows(table, options.controls, "controls"),
        select_optional_rows(table, options.test, "test"),
        family_ids,
        default_confounds=covariates.default_confounds,
        follow_up=_align_follow_up(labels, table.index),
        is_age=not target.classes and target_name in find_columns_by_alias(table, AGE_ALIASES),
    )

    warnings = []
    if reference := find_reference_group(table, task) if task.is_age else None:
        task = replace(
            task, control_mask=reference.mask, reference_mask=reference.mask if reference.is_trained_on else None
        )
        warnings.append(reference.message)
    if covariates.is_site_inferred:
        warnings.append(f"The column {covariates.site} is taken for the site. `site='none'` ignores it.")
    if not target.classes and not options.task and values.nunique() <= _MAX_CLASS_CODES:
        warnings.append(
            f"The {values.nunique()} values of {target_name} are treated as continuous. For classes, set "
            "`task='classification'`."
        )
    warnings += task.validate()
    if options.harmonise and (small_sites := _find_sites_too_small_for_combat(task)):
        unit = "scans" if task.control_mask is None else "controls"
        warnings.append(
            f"These sites have under {MIN_SITE_SIZE} {unit}, and are not harmonised: {format_list(small_sites)}."
        )
    return TaskSetup(task, sex_column, warnings, reference.groups if reference else None)


def _align_follow_up(labels: Labels, scan_ids: pd.Index) -> FollowUp | None:
    """Return any follow-up of `labels` with one row for each of `scan_ids`."""
    if (follow_up := labels.follow_up) is None:
        return None
    stable_until, converted_by = (
        pd.Series(years, labels.values.index).reindex(scan_ids).to_numpy()
        for years in (follow_up.stable_until, follow_up.converted_by)
    )
    return FollowUp(stable_until, converted_by, follow_up.horizon)


def _find_sites_too_small_for_combat(task: PredictionTask) -> list[str]:
    site_names, row_indices = format_levels(task.phenotypes[task.site_column]), task.labeled_indices
    if task.control_mask is not None:
        row_indices = row_indices[task.control_mask[row_indices]]
    return sorted(site for site in set(site_names) if np.count_nonzero(site_names[row_indices] == site) < MIN_SITE_SIZE)
