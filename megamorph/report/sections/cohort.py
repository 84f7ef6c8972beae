"""The sections on the participants of a study, and on its excluded scans."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from megamorph._utils.disclosure import MIN_GROUP_SIZE
from megamorph._utils.formatting import format_count, format_list, join_with_and
from megamorph.io.tables.columns import AGE_ALIASES, find_column_by_alias, find_demographic_columns
from megamorph.report.components import MISSING_VALUE, Block, Paragraph, Section, Table, format_cell
from megamorph.report.redaction import DisclosurePolicy
from megamorph.report.scan_tables import UNKNOWN_SITE, ScanTables

_MAX_COLUMNS = 6
_MAX_LEVELS = 6
_MAX_LISTED_SCANS = 40
_MAX_LISTED_REASONS = 20
_EXCLUDED_STATE_LABELS = {"failed": "failed", "flagged": "flagged", "pending": "not processed yet"}


def build_cohort_section(scans: ScanTables, analyzed_columns: Sequence[str], policy: DisclosurePolicy) -> Section:
    """Describe the usual demographic columns and `analyzed_columns`, for the whole cohort and for each site."""
    phenotypes, usable = scans.phenotypes, scans.status[scans.is_usable]
    age_column = find_column_by_alias(phenotypes, AGE_ALIASES)
    has_ages = age_column is not None and pd.api.types.is_numeric_dtype(phenotypes[age_column])
    if has_ages:
        usable = usable.sort_index(key=lambda scan_ids: pd.Index(phenotypes[age_column].loc[scan_ids]), kind="stable")
    candidates = dict.fromkeys([*find_demographic_columns(phenotypes), *analyzed_columns])
    columns = [column for column in candidates if column in phenotypes][:_MAX_COLUMNS]
    level_counts = {column: phenotypes[column].nunique() for column in columns}
    has_repeat_scans = usable["participant_id"].duplicated().any()

    def build_row(name: str, group: pd.DataFrame) -> list[str]:
        first_scans = phenotypes.loc[group.index[~group["participant_id"].duplicated()]]
        counts = [len(first_scans), len(group)] if has_repeat_scans else [len(first_scans)]
        summaries = [_summarize_values(first_scans[column], level_counts[column], policy) for column in columns]
        return [name, *map(format_cell, counts), *summaries]

    header = ["Site", "Participants", *(["Scans"] if has_repeat_scans else []), *columns]
    rows = [build_row("All", usable)]
    if scans.has_multiple_sites:
        rows += [build_row(str(site), group) for site, group in usable.groupby("site")]
    caption = "The participants with usable data. Numbers are mean \N{PLUS-MINUS SIGN} SD"
    if policy.allows_individuals:
        caption += " (range)."
    else:
        caption += f". Groups of fewer than {MIN_GROUP_SIZE} are not described."
    if has_repeat_scans:
        first_scan = "earliest scan, by age" if has_ages else "first session, by name"
        caption += f" Each participant is described by their {first_scan}."
    return Section("Cohort", [Table(caption, header, rows)], [Paragraph(_describe_cohort_size(scans))])


def build_exclusions_section(scans: ScanTables, policy: DisclosurePolicy) -> Section:
    """Count the scans that no analysis may use, and list their exclusion reasons."""
    title, excluded = "Excluded scans", scans.status[~scans.is_usable]
    if excluded.empty:
        return Section(title, [Paragraph("No scan failed or was flagged.")])
    counts = pd.crosstab(excluded["site"].replace("", "All"), excluded["state"].map(_EXCLUDED_STATE_LABELS))
    caption = (
        "A scan fails if it cannot be read or processed. It is flagged if it is not a usable T1 scan, duplicates "
        "another scan or was excluded manually; never for unusual anatomy."
    )
    blocks: list[Block] = [Table.from_frame(caption, counts.rename_axis("Site").reset_index())]
    if policy.allows_individuals:
        reasons = excluded.sort_values("state", kind="stable")[["state", "message"]].reset_index()
        blocks.append(Table.from_frame("Exclusion reasons.", reasons.set_axis(["Scan", "State", "Reason"], axis=1)))
    return Section(title, blocks)


def build_result_exclusion_blocks(
    exclusion_reasons: Mapping[str, str], scans: ScanTables, policy: DisclosurePolicy
) -> list[Block]:
    """Report the usable scans that one model or analysis excluded, such as those with a missing covariate."""
    is_usable = scans.is_usable.to_dict()
    reasons = {scan_id: reason for scan_id, reason in exclusion_reasons.items() if is_usable.get(scan_id)}
    if not reasons:
        return []
    text = f"Excluded from this analysis only: {format_count(len(reasons), 'scan')}."
    if not policy.allows_individuals:
        return [Paragraph(text, "note")]
    groups = pd.Series(list(reasons)).groupby(pd.Series(list(reasons.values())))
    rows = [(reason, len(scan_ids), format_list(scan_ids, _MAX_LISTED_SCANS)) for reason, scan_ids in groups]
    table = pd.DataFrame(rows, columns=["Reason", "Scans", "Scan IDs"])
    return [Table.from_frame(text, table, max_rows=_MAX_LISTED_REASONS)]


def _describe_cohort_size(scans: ScanTables) -> str:
    usable = scans.status[scans.is_usable]
    source = format_count(usable["participant_id"].nunique(), "participant")
    if scans.has_multiple_sites and len(usable):
        source += f" at {len(set(usable['site']) - {UNKNOWN_SITE})} sites"
    total = f"The study has {format_count(len(scans.status), 'scan')}."
    if len(usable) == len(scans.status):
        return f"{total} All are usable, from {source}."
    counts = scans.status["state"].value_counts()
    excluded = join_with_and(
        f"{counts[state]:,} {label}" for state, label in _EXCLUDED_STATE_LABELS.items() if state in counts
    )
    return f"{total} Usable: {len(usable):,}, from {source}. Excluded: {excluded}."


def _summarize_values(values: pd.Series[Any], n_cohort_levels: int, policy: DisclosurePolicy) -> str:
    """Summarize one column for a group. The format depends on the whole cohort, so that all sites have the same."""
    present = values.dropna()
    if present.empty or not policy.allows_group(len(present)):
        return MISSING_VALUE
    if pd.api.types.is_numeric_dtype(values) and n_cohort_levels > 2:
        text = format_cell(present.mean())
        if len(present) > 1:
            text += f" \N{PLUS-MINUS SIGN} {format_cell(present.std())}"
            if policy.allows_individuals:
                text += f" ({format_cell(present.min())} to {format_cell(present.max())})"
    elif n_cohort_levels <= _MAX_LEVELS:
        counts = present.value_counts().sort_index()
        text = ", ".join(f"{format_cell(level)}: {count:,}" for level, count in counts.items())
    else:
        text = format_count(present.nunique(), "value")
    n_missing = len(values) - len(present)
    return f"{text}; {n_missing:,} missing" if n_missing else text
