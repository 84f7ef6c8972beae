"""The qualifiers in the names of stored results.

A result replaces the stored one of the same name, so its name lists each option that makes it a different analysis.
The names are storage keys: rewording one would keep an old result beside its replacement.
"""

from collections.abc import Sequence

from megamorph._utils.formatting import join_with_and
from megamorph.workflows.cohort.options import CohortOptions

_WHERE_PREFIX = "where "


def list_qualifiers(
    options: CohortOptions,
    *,
    has_mask: bool,
    ignores_site: bool,
    is_by_region: bool = False,
    ignores_head_size: bool = False,
    methods: Sequence[str | None] = (),
) -> list[str]:
    """Return a phrase for each choice that is not the default. `methods` are the command's own phrases, if not None."""
    phrases = [
        "in a mask" if has_mask else None,
        "by region" if is_by_region else None,
        f"given {join_with_and(options.confounds)}" if options.confounds else None,
        None if options.default_confounds else "no default confounds",
        "not adjusted for head size" if ignores_head_size else None,
        "sites ignored" if ignores_site else None,
        f"families by {options.family}" if options.family else None,
        *methods,
        _WHERE_PREFIX + options.where if options.where else None,
    ]
    return [phrase for phrase in phrases if phrase]


def append_where_clause(title: str, options: CohortOptions) -> str:
    return f"{title}, {_WHERE_PREFIX}{options.where}" if options.where else title


def remove_where_clause(title: str) -> str:
    return title.partition(f", {_WHERE_PREFIX}")[0]
