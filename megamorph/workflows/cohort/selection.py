"""The one function that selects the scans and covariates of a model or analysis."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import check_column, find_column
from megamorph.io.tables.query import select_rows
from megamorph.pipeline.feature_sets import get_default_feature_names, get_feature_set
from megamorph.stats.covariates import ICV_COLUMN, USER_ICV_COLUMN
from megamorph.storage.snapshot import Snapshot
from megamorph.workflows.cohort.confounding import describe_informative_sites, describe_unused_predictors
from megamorph.workflows.cohort.covariates import Covariates, resolve_covariates
from megamorph.workflows.cohort.demographics import add_demographic_confounds
from megamorph.workflows.cohort.families import assign_families
from megamorph.workflows.cohort.head_size import add_head_size_confound, get_measured_volumes
from megamorph.workflows.cohort.imputation import impute_default_confounds
from megamorph.workflows.cohort.options import NO_SITE, CohortOptions
from megamorph.workflows.cohort.record import LATER_VISIT_REASON, Cohort
from megamorph.workflows.cohort.rows import drop_incomplete_rows, find_undecidable_rows
from megamorph.workflows.cohort.rules import PREDICTION_RULES, CohortRules
from megamorph.workflows.cohort.user_table import join_user_table
from megamorph.workflows.cohort.visits import find_first_visits, parse_visit_years
from megamorph.workflows.context import StudyContext
from megamorph.workflows.preprocess import ensure_features, resolve_feature_names

logger = logging.getLogger("megamorph")

NO_COVARIATES = CohortOptions(site=NO_SITE, default_confounds=False, family=NO_SITE)
_MAX_MISSING_FRACTION = 0.1


def select_cohort(
    context: StudyContext,
    options: CohortOptions = NO_COVARIATES,
    *,
    features: Sequence[str] = (),
    rules: CohortRules = PREDICTION_RULES,
    targets: Sequence[str] | None = None,
    protect: Sequence[str] = (),
    required_columns: Sequence[str] = (),
    scan_ids: Collection[str] | None = None,
) -> Cohort:
    """Select the scans that an analysis can use, and the covariates that it adjusts for.

    This joins `options.table` in memory, and computes and stores any of `features` that registered scans lack.

    Parameters
    ----------
    context
        The study.
    options
        The user's choice of rows and covariates. By default, all rows and no covariates.
    features
        The feature sets that each scan must have; by default, those of the default model. A name without a smoothing
        width, such as "momentum", stands for each of the study's widths.
    rules
        The steps in which commands differ.
    targets
        The columns to predict or test, on which the default confounds depend. By default,
        `required_columns`. Scans that lack any other target are included, as unlabeled rows.
    protect
        Further covariates, whose effects ComBat preserves.
    required_columns
        Other columns in which each scan must have a value.
    scan_ids
        If given, only these scans are considered.
    """
    snapshot = context.read_snapshot()
    joined = join_user_table(snapshot, options.table)
    snapshot.phenotypes = table = joined.frame
    for warning in joined.warnings:
        logger.warning("%s", warning)
    if options.where is not None:
        table = table[select_rows(table, options.where)]
    if table.empty:
        raise MegamorphError(
            "The study has no scans." if options.where is None else f"No scan matches `where` {options.where!r}."
        )

    # The columns are resolved first, so that a mistake is refused before any features are stored.
    named_columns = [*options.confounds, *required_columns]
    needs_measured_icv = ICV_COLUMN in named_columns and ICV_COLUMN not in table and snapshot.has_t1
    if needs_measured_icv:
        table = table.assign(**{ICV_COLUMN: np.nan})
    required = [check_column(table, name) for name in required_columns]
    targets = required if targets is None else [check_column(table, name) for name in targets]
    if options.family and not options.ignores_family:
        find_column(table, options.family)
    # A model may predict the site. A test of it needs `site='none'`, because its codes could be taken for a quantity.
    predicted = [column for column in targets if column not in required]
    covariates = resolve_covariates(
        table, options, default_site=snapshot.settings.site_column, targets=predicted, protect=protect
    )

    cohort = _select_usable_scans(context, snapshot, features, table)
    cohort = replace(cohort, covariates=covariates, new_columns=joined.new_columns)
    if needs_measured_icv:
        cohort = replace(cohort, table=cohort.table.assign(**{ICV_COLUMN: get_measured_volumes(cohort)}))
    if scan_ids is not None:
        cohort = _restrict_to_scans(cohort, scan_ids)
    cohort = _exclude_incomplete_rows(cohort, [*required, *covariates.columns])
    if rules.exclude_undecidable_controls and options.controls is not None:
        cohort = _exclude_undecidable_controls(cohort, options.controls)
    if rules.exclude_missing_measures:
        cohort = _exclude_missing_measures(cohort)
    if rules.first_visit_only:
        cohort = _exclude_later_visits(cohort)

    if options.default_confounds:
        cohort = add_demographic_confounds(cohort, targets)
    if rules.head_size == "confound":
        cohort = add_head_size_confound(
            cohort, [*required, *covariates.columns], only_volumes=rules.adjust_only_volumes
        )
    if rules.impute_default_confounds:
        cohort = impute_default_confounds(cohort)
    else:
        cohort = _exclude_incomplete_rows(cohort, cohort.covariates.default_confounds)
    is_single_site = covariates.site is not None and cohort.table[covariates.site].nunique() < 2
    if is_single_site and not (rules.keep_single_site and options.site):
        cohort = replace(cohort, covariates=replace(cohort.covariates, site=None, is_site_inferred=False))
    if ICV_COLUMN in joined.frame and rules.head_size == "confound":
        cohort = _rename_user_head_size(cohort)
    cohort = assign_families(cohort, options)
    messages = list(cohort.messages)
    for target in cohort.table.columns.intersection(targets):
        messages += describe_informative_sites(cohort, target)
        messages += describe_unused_predictors(cohort, target, [*targets, *required])
    return replace(cohort, messages=messages)


def _select_usable_scans(
    context: StudyContext, snapshot: Snapshot, features: Sequence[str], table: pd.DataFrame
) -> Cohort:
    """Return the scans of `table` that passed quality control and have `features`, with no covariates."""
    names = resolve_feature_names(snapshot, features or get_default_feature_names(snapshot))
    snapshot = ensure_features(context, snapshot, names)
    excluded = {
        scan_id: reason for scan_id, reason in snapshot.get_exclusion_reasons(names).items() if scan_id in table.index
    }
    if len(excluded) == len(table):
        scan_id, reason = next(iter(excluded.items()))
        raise MegamorphError(
            f"None of the {len(table)} scans is usable (scan {scan_id}: {reason}). See `Study.status`."
        )
    table = table.drop(index=list(excluded))
    _check_change_is_current(snapshot, names, table)
    return Cohort(
        snapshot=snapshot, features=names, table=table, candidates=table, covariates=Covariates(), excluded=excluded
    )


def _check_change_is_current(snapshot: Snapshot, feature_names: Sequence[str], table: pd.DataFrame) -> None:
    """Raise if a stored yearly change was measured from visits or dates that have changed since."""
    for name in feature_names:
        feature_set = get_feature_set(name, snapshot.feature_set_descriptions)
        if stale_ids := feature_set.find_stale_scans(snapshot, table.index.tolist(), parse_visit_years):
            raise MegamorphError(f"The visits of {format_list(stale_ids)} have changed. Run `Study.change` again.")


def _restrict_to_scans(cohort: Cohort, scan_ids: Collection[str]) -> Cohort:
    excluded = {scan_id: cohort.excluded[scan_id] for scan_id in scan_ids if scan_id in cohort.excluded}
    return replace(cohort, table=cohort.table[cohort.table.index.isin(scan_ids)], excluded=excluded)


def _rename_user_head_size(cohort: Cohort) -> Cohort:
    """Respell a confound of the user's that is named `ICV_COLUMN`, which a saved model would measure on each scan."""
    covariates = cohort.covariates
    if ICV_COLUMN not in covariates.confounds:
        return cohort

    def rename_columns(columns: list[str]) -> list[str]:
        return [USER_ICV_COLUMN if column == ICV_COLUMN else column for column in columns]

    covariates = replace(
        covariates,
        confounds=rename_columns(covariates.confounds),
        default_confounds=rename_columns(covariates.default_confounds),
        head_size=USER_ICV_COLUMN if covariates.head_size else None,
    )
    return replace(cohort, table=cohort.table.rename(columns={ICV_COLUMN: USER_ICV_COLUMN}), covariates=covariates)


def _exclude_incomplete_rows(cohort: Cohort, columns: Sequence[str]) -> Cohort:
    table, reasons = drop_incomplete_rows(cohort.table, columns)
    return replace(cohort, table=table, excluded=cohort.excluded | reasons)


def _exclude_rows(cohort: Cohort, mask: np.ndarray, reason: str) -> Cohort:
    excluded = cohort.excluded | dict.fromkeys(cohort.table.index[mask], reason)
    return replace(cohort, table=cohort.table[~mask], excluded=excluded)


def _exclude_undecidable_controls(cohort: Cohort, controls: str) -> Cohort:
    is_undecidable = find_undecidable_rows(cohort.table, controls)
    if is_undecidable.all():
        raise MegamorphError(f"No selected scan has the values that `controls` {controls!r} needs.")
    return _exclude_rows(cohort, is_undecidable, "a value that --controls needs is missing")


def _exclude_missing_measures(cohort: Cohort) -> Cohort:
    """Keep the measures that nearly all scans have, and the scans that have all of those. Nothing is imputed."""
    for name in cohort.features:
        if not get_feature_set(name, cohort.snapshot.feature_set_descriptions).is_tabular:
            continue
        is_missing = np.isnan(cohort.snapshot.get_feature_rows(name, cohort.scan_ids).read())
        column_mask = is_missing.mean(axis=0) <= _MAX_MISSING_FRACTION
        is_incomplete = is_missing[:, column_mask].any(axis=1)
        if not column_mask.any() or is_incomplete.all():
            raise MegamorphError(
                f"Too many values of {name!r} are missing: no scan has all of the measures that at least "
                f"{1 - _MAX_MISSING_FRACTION:.0%} of the scans have, or there is no such measure."
            )
        cohort = _exclude_rows(cohort, is_incomplete, f"gaps in {name}")
        cohort = replace(cohort, complete_measures=cohort.complete_measures | {name: column_mask})
        if not column_mask.all():
            message = f"Measures that many people lack were not used: {np.sum(~column_mask)}."
            cohort = replace(cohort, messages=[*cohort.messages, message])
    return cohort


def _exclude_later_visits(cohort: Cohort) -> Cohort:
    is_later = ~find_first_visits(cohort.table)
    if not is_later.any():
        return cohort
    message = f"Each person counts once, by their first scan; {is_later.sum()} later scans were not used."
    return replace(_exclude_rows(cohort, is_later, LATER_VISIT_REASON), messages=[*cohort.messages, message])
