"""Age and sex as the default confounds of every analysis."""

import re
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from megamorph._utils.formatting import join_with_and
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import (
    AGE_ALIASES,
    SEX_ALIASES,
    check_column,
    find_column_by_alias,
    find_columns_by_alias,
    split_column_name,
)
from megamorph.workflows.cohort.covariates import get_max_category_count
from megamorph.workflows.cohort.record import Cohort
from megamorph.workflows.cohort.visits import get_participant_keys

# With fewer participants, the terms of the default confounds would leave too few degrees of freedom.
_MIN_PARTICIPANTS = 8
_MIN_KNOWN_FRACTION = 0.5
_MIN_MEAN_CLASS_SIZE = 4
# A numeric target with at least this rank correlation with age is age on another scale, such as the year of birth.
_MIN_AGE_CORRELATION = 0.98
_AGE_WORDS = {"age", "aged", "agegroup", "old", "older", "elderly", "young", "younger", "decade"}
_SEX_WORDS = {"sex", "gender", "male", "female", "man", "woman", "men", "women"}
_NUMBER_PATTERN = re.compile(r"(\d+(?:\.\d+)?)")
_OPT_OUT = "`default_confounds=False` turns that off."


def add_demographic_confounds(cohort: Cohort, targets: Sequence[str]) -> Cohort:
    """Add age and sex to the confounds, unless one of the `targets` columns is age or sex in any encoding."""
    table = cohort.table
    age, sex = (find_column_by_alias(table.dropna(axis=1, how="all"), names) for names in (AGE_ALIASES, SEX_ALIASES))
    if age:
        table = table.assign(**{age: _parse_ages(table, age)})
    if any(_is_demographic(table, target, age, sex) for target in targets):
        return cohort
    named_columns = [*cohort.covariates.site_columns, *cohort.covariates.confounds]
    has_named_age = bool(find_columns_by_alias(table[named_columns], AGE_ALIASES))
    has_named_sex = bool(find_columns_by_alias(table[named_columns], SEX_ALIASES))
    columns, messages = [], []
    for column in filter(None, (None if has_named_age else age, None if has_named_sex else sex)):
        if table[column].nunique() < 2:
            continue
        if reason := _find_obstacle(table, column):
            messages.append(f"There is no adjustment for {column}, because {reason}.")
        else:
            columns.append(column)
            messages += filter(None, (_check_overlap(table, target, column) for target in targets))
    if columns:
        messages.insert(0, f"The analysis allows for {join_with_and(columns)} by default. {_OPT_OUT}")
    return replace(
        cohort,
        table=table,
        covariates=cohort.covariates.with_default_confounds(columns),
        messages=[*cohort.messages, *messages],
    )


def _parse_ages(table: pd.DataFrame, column: str) -> pd.Series:
    """Return the ages. If text such as "90+" is among the numbers, each cell counts as its first number."""
    try:
        return table[check_column(table, column)]
    except MegamorphError:
        return table[column].str.replace(",", ".").str.extract(_NUMBER_PATTERN)[0].astype(float)


def _is_demographic(table: pd.DataFrame, target: str, age: str | None, sex: str | None) -> bool:
    """Return whether `target` is age or sex, or a recoding of one.

    Classes that merely coincide with age or sex are confounded with it, so they count only if their name agrees.
    """
    if find_column_by_alias(table[[target]], (*AGE_ALIASES, *SEX_ALIASES)):
        return True
    words = set(split_column_name(target))
    if sex and words & _SEX_WORDS and _is_determined_by(table, target, sex):
        return True
    if age is None:
        return False
    if words & _AGE_WORDS and _is_determined_by(table, target, age):
        return True
    pairs = table[[target, age]].dropna()
    if not all(map(pd.api.types.is_numeric_dtype, pairs.dtypes)) or pairs.nunique().min() < _MIN_PARTICIPANTS:
        return False
    return bool(abs(pairs[target].rank().corr(pairs[age].rank())) >= _MIN_AGE_CORRELATION)


def _is_determined_by(table: pd.DataFrame, target: str, column: str) -> bool:
    """Return whether the classes of `target` are disjoint intervals, or disjoint sets of levels, of `column`."""
    pairs = table[[target, column]].dropna()
    if not 1 < pairs[target].nunique() <= len(pairs) / _MIN_MEAN_CLASS_SIZE:
        return False
    if pd.api.types.is_numeric_dtype(pairs[column]) and pairs[column].nunique() > 2:
        ranges = pairs.groupby(target)[column].agg(["min", "max"]).sort_values(["min", "max"]).to_numpy()
        return bool((ranges[:-1, 1] <= ranges[1:, 0]).all())
    return bool(pairs.groupby(column)[target].nunique().max() == 1)


def _find_obstacle(table: pd.DataFrame, column: str) -> str | None:
    """Return the reason why `column` cannot be a default confound, if there is one."""
    values = table[column]
    if get_participant_keys(table).nunique() < _MIN_PARTICIPANTS:
        return f"there are fewer than {_MIN_PARTICIPANTS} participants"
    if values.count() < _MIN_KNOWN_FRACTION * len(values):
        return f"only {values.count()} of {len(values)} scans have a value. `confounds` restricts the analysis to those"
    if not pd.api.types.is_numeric_dtype(values) and values.nunique() > get_max_category_count(table):
        return f"it has {values.nunique()} distinct text values"
    return None


def _check_overlap(table: pd.DataFrame, target: str, column: str) -> str | None:
    """Raise if the levels of `column` determine `target`, and return a warning if its intervals do."""
    if not _is_determined_by(table, target, column):
        return None
    if pd.api.types.is_numeric_dtype(table[column]) and table[column].nunique() > 2:
        return f"The groups of {target} do not overlap in {column}, so the two effects can hardly be told apart."
    raise MegamorphError(
        f"{target!r} cannot be told apart from {column!r}, which determines it and is adjusted for by default. "
        f"{_OPT_OUT}"
    )
