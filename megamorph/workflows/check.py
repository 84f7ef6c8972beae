"""Validation of scans and their table before a run. It reads only headers, and writes nothing."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph._utils.options import expand_options
from megamorph.anatomy import METHOD_VERSION
from megamorph.io.datasets.discovery import discover_scans
from megamorph.io.images.header import parse_orientation
from megamorph.io.images.validation import ScanInspection, check_file_access, inspect_scan
from megamorph.io.tables.columns import (
    ID_COLUMNS,
    SITE_ALIASES,
    check_column,
    find_column,
    find_column_by_alias,
    find_demographic_columns,
)
from megamorph.parallel.cluster import get_default_worker_count
from megamorph.pipeline.manifest_update import get_scan_files
from megamorph.pipeline.resource_estimate import ResourceEstimate, estimate_resources
from megamorph.storage.metadata import StudySettings
from megamorph.workflows.options import CheckOptions
from megamorph.workflows.prediction.task import check_target

_MAX_LEVELS = 8
_MAX_LISTED = 20
# Warn if site explains more than this fraction of a column's variance.
_MAX_SITE_VARIANCE_FRACTION = 0.3


@dataclass(frozen=True, repr=False)
class CheckResult:
    """The result of `check`. It prints as a summary, and its attributes are the keys of `check --json`.

    Attributes
    ----------
    layout
        The dataset layout that was detected.
    scans
        Each scan's path, voxel size, state (ok, duplicate or refused) and message.
    columns
        The phenotype columns.
    notes
        Warnings about the scans and the table.
    balance
        A summary of the phenotypes, with one row for each site and one for all sites.
    needs
        The estimated seconds, and bytes of memory and disk, of a run.
    """

    layout: str
    scans: pd.DataFrame
    columns: list[str]
    notes: list[str]
    balance: pd.DataFrame
    needs: ResourceEstimate

    def to_json(self) -> dict[str, object]:
        """Return the document that `check --json` prints."""
        return {
            "layout": self.layout,
            "scans": self.scans.reset_index().to_dict("records"),
            "columns": self.columns,
            "notes": self.notes,
            "balance": self.balance.reset_index().to_dict("records"),
            "needs": self.needs,
        }

    def __repr__(self) -> str:
        scans, estimate = self.scans, self.needs
        voxel_sizes = Counter(scans["voxel_mm"].dropna()).most_common()
        lines = [
            f"Found {len(scans)} scans of {scans['participant_id'].nunique()} participants ({self.layout}).",
            f"Voxels in mm: {format_list((f'{size} ({count})' for size, count in voxel_sizes), 5) or 'not read'}",
            f"Columns: {format_list(self.columns, _MAX_LISTED) or 'none'}",
        ]
        for title, state in (("Will be refused", "refused"), ("Will be excluded", "duplicate")):
            if len(messages := scans.loc[scans["state"] == state, "message"]):
                lines += ["", f"{title} ({len(messages)}):"]
                lines += [f"  {scan_id}: {message}" for scan_id, message in messages.head(_MAX_LISTED).items()]
                if len(messages) > _MAX_LISTED:
                    lines.append(f"  and {len(messages) - _MAX_LISTED} more; the JSON output lists them all")
        if self.notes:
            lines += ["", "Notes:", *(f"  {note}" for note in self.notes)]
        lines += [
            "",
            self.balance.reset_index().to_string(index=False, na_rep="", float_format="{:.1f}".format),
            "",
            f"A run on {estimate['workers']} workers needs about {_format_duration(estimate['wall_seconds'])}, "
            f"{estimate['memory_bytes'] / 1e9:.1f} GB of memory and {estimate['disk_bytes'] / 1e9:.1f} GB of disk. "
            "The first run after installing also compiles for a minute.",
        ]
        return "\n".join(lines)


@expand_options(CheckOptions)
def check(options: CheckOptions) -> CheckResult:
    """Report what `Study.run` would find, match and reject, how the sites are balanced, and what the run would need.

    Returns
    -------
    CheckResult
        The findings, which print as a summary.
    """
    return check_inputs(options)


def check_inputs(options: CheckOptions) -> CheckResult:
    """Validate the columns, inspect each scan's header, and estimate the resources of a run."""
    voxel_mm = StudySettings.voxel_mm if options.voxel is None else options.voxel
    settings = StudySettings(voxel_mm=voxel_mm, defaults_version=METHOD_VERSION)
    if options.orientation is not None:
        parse_orientation(options.orientation)
    discovered = discover_scans(options.source, options.table)
    table = discovered.frame
    user_columns = [check_column(table, name) for name in (*options.targets, *options.confounds)]
    for target in options.targets:
        check_target(table, target, options.site, options.confounds)
    site_column = find_column(table, options.site) if options.site else find_column_by_alias(table, SITE_ALIASES)
    inspections = {
        str(scan_id): _inspect_row(row, options.orientation)
        for scan_id, row in table.loc[:, table.dtypes == "str"].to_dict("index").items()
    }
    scans = table[[*ID_COLUMNS, "path"]].join(_classify_scans(inspections))
    usable_table = table[scans["state"] == "ok"]
    summary_columns = [
        name for name in dict.fromkeys([*user_columns, *find_demographic_columns(table)]) if name != site_column
    ]
    grids = [inspection.grid for inspection in inspections.values() if not inspection.error]
    return CheckResult(
        layout=discovered.layout,
        scans=scans,
        columns=[str(name) for name in table.columns if name not in scans],
        notes=[
            *discovered.warnings,
            *_group_scan_warnings(inspections),
            *_find_phenotype_warnings(usable_table, summary_columns, site_column, is_site_given=bool(options.site)),
        ],
        balance=_summarize_by_site(usable_table, summary_columns, site_column),
        needs=estimate_resources(grids, settings, len(options.targets), options.workers or get_default_worker_count()),
    )


def _inspect_row(row: Mapping[Hashable, object], orientation: str | None) -> ScanInspection:
    """Inspect a scan's header, after checking that any mask and tissue maps in its row can be read."""
    files = get_scan_files(row)
    for role, file in files.items():
        if role != "path" and (error := check_file_access(file)):
            return ScanInspection(f"its {role}: {error}")
    return inspect_scan(files["path"], orientation)


def _classify_scans(inspections: Mapping[str, ScanInspection]) -> pd.DataFrame:
    """Return each scan's voxel size, state and message. Of identical images, the first ID is the original."""
    first_id_by_content: dict[object, str] = {}
    rows = {}
    for scan_id, inspection in sorted(inspections.items()):
        voxel_size = " x ".join(f"{mm:.2g}" for mm in sorted(inspection.grid.voxel_mm)) if inspection.grid else None
        if inspection.error:
            rows[scan_id] = (voxel_size, "refused", inspection.error)
        elif (original_id := first_id_by_content.setdefault(inspection.content_key, scan_id)) != scan_id:
            rows[scan_id] = (voxel_size, "duplicate", f"the same image as {original_id}")
        else:
            rows[scan_id] = (voxel_size, "ok", "; ".join(inspection.warnings))
    return pd.DataFrame.from_dict(rows, orient="index", columns=["voxel_mm", "state", "message"])


def _group_scan_warnings(inspections: Mapping[str, ScanInspection]) -> list[str]:
    ids_by_warning = defaultdict(list)
    for scan_id, inspection in inspections.items():
        for warning in inspection.warnings:
            ids_by_warning[warning].append(scan_id)
        if inspection.grid is None and not inspection.error:
            ids_by_warning["DICOM series and remote files are not opened until they are ingested"].append(scan_id)
    return [f"{warning}: {format_list(scan_ids, 5)}" for warning, scan_ids in ids_by_warning.items()]


def _encode_column(values: pd.Series) -> pd.DataFrame:
    """Keep a continuous column as it is, and one-hot encode the most frequent levels of any other."""
    values = values.dropna()
    if pd.api.types.is_numeric_dtype(values) and values.nunique() > _MAX_LEVELS:
        return values.to_frame()
    levels = sorted(values.value_counts().index[:_MAX_LEVELS])
    return pd.DataFrame({f"{values.name}={_format_level(level)}": values == level for level in levels}, values.index)


def _format_level(level: object) -> str:
    return f"{level:g}" if isinstance(level, float) else str(level)


def _summarize_by_site(table: pd.DataFrame, columns: list[str], site_column: str | None) -> pd.DataFrame:
    """Count the levels of each categorical column, and give the mean and SD of each continuous one."""
    ids_by_site = {_format_level(site): rows.index for site, rows in table.groupby(site_column)} if site_column else {}
    ids_by_site["all sites" if "all" in ids_by_site else "all"] = table.index
    summary: dict[str, list[float]] = {"scans": [len(scan_ids) for scan_ids in ids_by_site.values()]}
    for column in columns:
        for name, values in _encode_column(table[column]).items():
            groups = [values[values.index.isin(scan_ids)] for scan_ids in ids_by_site.values()]
            if values.dtype == bool:
                summary[str(name)] = [group.sum() for group in groups]
            else:
                summary[f"{name} mean"] = [group.mean() for group in groups]
                summary[f"{name} SD"] = [group.std() for group in groups]
    return pd.DataFrame(summary, pd.Index(list(ids_by_site), name="site"))


def _find_phenotype_warnings(
    table: pd.DataFrame, columns: list[str], site_column: str | None, *, is_site_given: bool
) -> list[str]:
    """Warn of missing values, and of columns that are confounded with site."""
    warnings = []
    for column in [*columns, *([site_column] if site_column else [])]:
        if len(missing_ids := table.index[table[column].isna()]):
            warnings.append(f"{len(missing_ids)} scans have no {column}: {format_list(missing_ids, 5)}")
    if site_column is None or table[site_column].nunique() < 2:
        return warnings
    for column in columns:
        fraction = _compute_site_variance_fraction(_encode_column(table[column]).astype(float), table[site_column])
        if fraction > _MAX_SITE_VARIANCE_FRACTION:
            warnings.append(f"site explains {fraction:.0%} of {column}, so a model could learn the scanner instead")
    if not is_site_given:
        warnings.append(f"there are several sites; pass `site={site_column!r}` to `Study.run`")
    return warnings


def _compute_site_variance_fraction(values: pd.DataFrame, sites: pd.Series) -> float:
    """Return the adjusted R-squared of `values` on site, which is 0 in expectation if site has no effect."""
    values = values.loc[values.index.intersection(sites.dropna().index)]
    groups = values.groupby(sites)
    if len(values) <= groups.ngroups or not (total_variance := values.var().sum()):
        return 0.0
    within_variance = ((values - groups.transform("mean")) ** 2).sum().sum() / (len(values) - groups.ngroups)
    return float(1 - within_variance / total_variance)


def _format_duration(seconds: float) -> str:
    minutes = max(round(seconds / 60), 1)
    return f"{minutes} minute{'s' * (minutes > 1)}" if minutes < 120 else f"{minutes / 60:.1f} hours"
