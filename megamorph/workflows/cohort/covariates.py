"""Resolution of the site, confound and protected columns from the options and the phenotype table."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import pandas as pd

from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import SITE_ALIASES, check_column, find_column, find_columns_by_alias
from megamorph.workflows.cohort.options import CohortOptions

_MAX_CATEGORIES = 50
# A column may have this many sites however few scans there are.
_ALWAYS_ALLOWED_SITE_COUNT = 5


@dataclass(frozen=True)
class Covariates:
    """The columns that a model or analysis adjusts for, as the table spells them.

    `protected` columns are those whose effects ComBat preserves. `is_site_inferred` is true if the site column was
    found by its name, and neither the options nor the study's settings specify it. `default_confounds` are the
    `confounds` that the user did not name, and `head_size` is the one of those that holds intracranial volume.
    `family` is the column that identifies relatives.
    """

    site: str | None = None
    confounds: list[str] = field(default_factory=list)
    protected: list[str] = field(default_factory=list)
    is_site_inferred: bool = False
    default_confounds: list[str] = field(default_factory=list)
    head_size: str | None = None
    family: str | None = None

    @property
    def site_columns(self) -> list[str]:
        """The site column as a list of one, or an empty list."""
        return [self.site] if self.site else []

    @property
    def columns(self) -> list[str]:
        return [*self.site_columns, *self.confounds, *self.protected]

    def with_default_confounds(self, columns: Sequence[str]) -> Self:
        """Return a copy with further confounds. ComBat preserves confounds, so they cease to be `protected`."""
        return replace(
            self,
            confounds=[*self.confounds, *columns],
            default_confounds=[*self.default_confounds, *columns],
            protected=[column for column in self.protected if column not in columns],
        )


def resolve_covariates(
    table: pd.DataFrame,
    options: CohortOptions,
    *,
    default_site: str | None = None,
    targets: Sequence[str] = (),
    protect: Sequence[str] = (),
) -> Covariates:
    """Return the site column of `table`, and the covariate columns that the user named.

    The site is `options.site`, else `default_site`, else a column that is named like a site. Unless `options.site`
    names it, none of the `targets` columns is the site.
    """
    site = _resolve_site(table, options, default_site)
    if options.site is None and site in targets:
        site = None
    confounds = _resolve_columns(table, options.confounds, site)
    protected = [column for column in _resolve_columns(table, protect, site) if column not in confounds]
    is_site_inferred = site is not None and options.site is None and default_site is None
    return Covariates(site, confounds, protected, is_site_inferred)


def get_max_category_count(table: pd.DataFrame) -> int:
    """Return the largest number of levels that a categorical covariate of `table` may have."""
    return min(_MAX_CATEGORIES, max(len(table) // 2, 2))


def _resolve_site(table: pd.DataFrame, options: CohortOptions, default_site: str | None) -> str | None:
    """Return the site column. One that `options.site` does not name must have at least two sites."""
    if options.ignores_site:
        return None
    if (name := default_site if options.site is None else options.site) is not None:
        column = find_column(table, name)
    else:
        # Scans without a site are excluded, so a column that is mostly empty is not chosen by its name.
        columns = [
            column
            for column in find_columns_by_alias(table, SITE_ALIASES)
            if table[column].nunique() > 1 and table[column].count() >= len(table) / 2
        ]
        if not columns:
            return None
        column = columns[0]
    site_count, scan_count = table[column].nunique(), table[column].count()
    if site_count > max(scan_count / 2, _ALWAYS_ALLOWED_SITE_COUNT):
        raise MegamorphError(
            f"The column {column!r} has {site_count} distinct values in {scan_count} scans, so it does not identify "
            "sites. Adjust for a continuous variable with `confounds`, or set `site='none'`."
        )
    return column if options.site is not None or site_count > 1 else None


def _resolve_columns(table: pd.DataFrame, names: Sequence[str], site: str | None) -> list[str]:
    """Return the distinct columns that `names` refer to, without the site column."""
    columns = [column for column in dict.fromkeys(check_column(table, name) for name in names) if column != site]
    max_categories = get_max_category_count(table)
    for column in columns:
        if not pd.api.types.is_numeric_dtype(table[column]) and (count := table[column].nunique()) > max_categories:
            raise MegamorphError(
                f"The column {column!r} has {count} distinct text values, too many to be categories "
                f"(at most {max_categories})."
            )
    return columns
