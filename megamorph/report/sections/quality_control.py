"""The section on quality control: a table of all scans, and the distribution of metrics at each site."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd

from megamorph._utils.disclosure import is_small_group
from megamorph._utils.resources import get_cpu_count
from megamorph.anatomy.quality_control import QC_METRIC_DESCRIPTIONS
from megamorph.report.components import (
    Block,
    ImageBlock,
    Paragraph,
    ScanTable,
    ScanTableColumn,
    ScanTableData,
    ScanTableRow,
    Section,
)
from megamorph.report.html import encode_data_uri
from megamorph.report.plotting.style import (
    GRAY,
    PALETTE,
    build_figure_block,
    compute_figure_height,
    create_figure,
    set_row_labels,
)
from megamorph.report.redaction import DisclosurePolicy
from megamorph.report.scan_tables import ScanTables
from megamorph.storage.snapshot import Snapshot

_MAX_THUMBNAILS = 300
_MAX_THUMBNAIL_THREADS = 4
_MAX_PLOTTED_SITES = 60
_OUTLIER_Z_SCORE = 3.5
_STATE_ORDER = ("failed", "flagged", "pending", "done")
_COLUMN_TITLES = {"id": "Scan", "icv": "ICV, ml", "rank": "#", "distance_z": "Distance"}
_COLUMN_DECIMALS = {"rank": 0, "icv": 0, "distance_z": 1, "noise": 3, "residual": 3, "ghosting": 3} | {
    name: 1 for name in QC_METRIC_DESCRIPTIONS if name.endswith(("_ml", "_mm"))
}
_COLUMN_DESCRIPTIONS = QC_METRIC_DESCRIPTIONS | {
    "distance_z": "geodesic distance from the template, as a robust z-score in the cohort"
}
# For each metric, the sign of a worse value and a floor for its SD, since in most cohorts every coverage is exactly 1.
_METRIC_SIGNS_AND_MIN_STDS = {
    "noise": (1, 0.002),
    "contrast": (-1, 0.01),
    "coverage": (-1, 0.002),
    "fit": (-1, 0.01),
    "residual": (1, 0.002),
    "alignment": (-1, 0.03),
    "ghosting": (1, 0.004),
    "slice_mm": (1, 0.3),
    "sharpness_ratio": (-1, 0.05),
    "enhancement_ml": (1, 1),
    "signal_loss": (1, 0.05),
    "asymmetry_ml": (1, 2),
    "dropout_ml": (1, 2),
    "mask_leak_ml": (1, 3),
    "defaced_ml": (1, 2),
}


def build_quality_control_section(snapshot: Snapshot, scans: ScanTables, policy: DisclosurePolicy) -> Section:
    blocks: list[Block] = []
    if n_with_warnings := int((scans.is_usable & (scans.status["message"] != "")).sum()):
        blocks.append(Paragraph(f"Usable scans that have a warning and were not excluded: {n_with_warnings:,}."))
    if policy.allows_individuals and not scans.qc_metrics.empty:
        blocks.append(_build_scan_table(snapshot, scans))
    if not is_small_group(int(scans.is_usable.sum())) and not scans.volumes.empty:
        blocks.append(_plot_metrics_by_site(scans, policy))
    return Section("Quality control", blocks)


def compute_outlier_scores(qc_metrics: pd.DataFrame) -> pd.DataFrame:
    """Return robust z-scores of the metrics, signed so that higher is worse."""
    scores = qc_metrics.filter(["distance_z"]).copy()
    for metric in qc_metrics.columns.intersection(list(_METRIC_SIGNS_AND_MIN_STDS)):
        sign, min_std = _METRIC_SIGNS_AND_MIN_STDS[metric]
        deviations = qc_metrics[metric] - qc_metrics[metric].median()
        scores[metric] = sign * deviations / max(1.4826 * deviations.abs().median(), min_std)
    return scores


def _build_scan_table(snapshot: Snapshot, scans: ScanTables) -> ScanTable:
    scores = compute_outlier_scores(scans.qc_metrics)
    sort_keys = pd.DataFrame({"state": scans.status["state"].map(_STATE_ORDER.index), "score": -scores.max(axis=1)})
    scan_ids = list(sort_keys.sort_values(["state", "score"], kind="stable").index)
    text_columns = scans.status[["state", "site"] if scans.has_multiple_sites else ["state"]]
    table = pd.concat([text_columns, scans.qc_metrics, scans.volumes.filter(["icv"])], axis=1).loc[scan_ids]
    table = table.rename_axis("id").reset_index()
    table.insert(0, "rank", np.arange(1, len(table) + 1))

    ids_with_images = [scan_id for scan_id in scan_ids if _has_stored_image(snapshot, scan_id)]
    thumbnail_ids = _select_thumbnail_scans(ids_with_images, int(scans.is_usable[ids_with_images].sum()))
    with ThreadPoolExecutor(min(get_cpu_count(), _MAX_THUMBNAIL_THREADS)) as pool:
        thumbnails = list(pool.map(partial(_render_thumbnail, snapshot), thumbnail_ids))
    thumbnail_indices = {scan_id: index for index, scan_id in enumerate(thumbnail_ids)}

    is_outlier = (scores.loc[scan_ids] > _OUTLIER_Z_SCORE).reindex(columns=table.columns, fill_value=False).to_numpy()
    is_finite = table.notna() & ~table.isin([np.inf, -np.inf])  # JSON has no NaN or infinity
    cells = table.round(3).astype(object).where(is_finite, None).to_numpy().tolist()
    rows = [
        ScanTableRow(
            cells=cells[index],
            outlier_columns=np.flatnonzero(is_outlier[index]).tolist(),
            message=message,
            thumbnail_index=thumbnail_indices.get(scan_ids[index]),
        )
        for index, message in enumerate(scans.status.loc[scan_ids, "message"])
    ]
    columns = [_describe_column(key) for key in table.columns]
    caption = _build_table_caption(columns, is_truncated=len(ids_with_images) > _MAX_THUMBNAILS)
    return ScanTable(caption, ScanTableData(columns=columns, rows=rows, thumbnails=thumbnails))


def _has_stored_image(snapshot: Snapshot, scan_id: str) -> bool:
    status = snapshot.scan_statuses[scan_id]
    return status.has_completed("ingest") and not status.entry.is_merged


def _select_thumbnail_scans(scan_ids: list[str], n_usable: int) -> list[str]:
    """Select the worst scans from `scan_ids`, which has the excluded scans first and then the usable ones.

    Excluded scans get at most half of the thumbnails if usable scans need the rest, because only those affect results.
    """
    n_excluded = len(scan_ids) - n_usable
    n_excluded_shown = min(n_excluded, max(_MAX_THUMBNAILS // 2, _MAX_THUMBNAILS - n_usable))
    return [*scan_ids[:n_excluded_shown], *scan_ids[n_excluded:]][:_MAX_THUMBNAILS]


def _render_thumbnail(snapshot: Snapshot, scan_id: str) -> str:
    # Importing this loads Numba, which a study of tabular features does not need.
    from megamorph.report.plotting.slices import render_scan_slices

    handle = snapshot.get_scan_handle(scan_id)
    segmentation = handle.read_segmentation() if snapshot.scan_statuses[scan_id].has_completed("segment") else None
    return encode_data_uri(render_scan_slices(handle.read_images().t1, segmentation), "webp")


def _describe_column(key: str) -> ScanTableColumn:
    return ScanTableColumn(
        key=key,
        title=_COLUMN_TITLES.get(key, re.sub(r"_(m[lm])$", r", \1", key).replace("_", " ").capitalize()),
        description=_COLUMN_DESCRIPTIONS.get(key, ""),
        decimals=_COLUMN_DECIMALS.get(key, 2),
    )


def _build_table_caption(columns: Sequence[ScanTableColumn], *, is_truncated: bool) -> str:
    sentences = [
        "The worst scans come first. Click a heading to sort, or an image to enlarge it.",
        f"Shaded values are over {_OUTLIER_Z_SCORE} robust SDs worse than the cohort's median.",
        "The green line is the intracranial mask, and the last slice shows grey matter in orange, white matter in "
        "white and CSF in blue. Left is on the left.",
        "If a scan could not be aligned, only its centre is shown.",
    ]
    if is_truncated:
        sentences.append(f"Only {_MAX_THUMBNAILS} scans have images: the worst usable and the worst excluded ones.")
    sentences += [f"{column['title']}: {column['description']}." for column in columns if column["description"]]
    return " ".join(sentences)


def _plot_metrics_by_site(scans: ScanTables, policy: DisclosurePolicy) -> ImageBlock:
    metrics = pd.DataFrame(
        {
            "Noise": scans.qc_metrics["noise"],
            "Grey-white contrast": scans.qc_metrics["contrast"],
            "Grey matter, % of ICV": 100 * scans.volumes["gm"] / scans.volumes["icv"],
        }
    )
    metrics = metrics[scans.is_usable].dropna()
    groups = {str(site) or "All": group for site, group in metrics.groupby(scans.status["site"])}
    allowed_sites = [site for site, group in groups.items() if policy.allows_group(len(group))]
    sites = sorted(sorted(allowed_sites, key=lambda site: -len(groups[site]))[:_MAX_PLOTTED_SITES])
    positions = range(len(sites))
    with create_figure(len(metrics.columns), height=compute_figure_height(len(sites)), sharey=True) as (figure, panels):
        for axes, name in zip(panels, metrics.columns, strict=True):
            quantiles = np.array([groups[site][name].quantile([0.1, 0.25, 0.5, 0.75, 0.9]) for site in sites])
            p10, p25, median, p75, p90 = quantiles.reshape(-1, 5).T
            axes.hlines(positions, p10, p90, color=GRAY, linewidth=1)
            axes.hlines(positions, p25, p75, color=PALETTE[0], linewidth=6)
            axes.plot(median, positions, "|", color="white", markersize=6, markeredgewidth=1.5)
            axes.set_title(name)
            set_row_labels(axes, sites)
    caption = "The usable scans at each site: median, quartiles, and the 10th to the 90th percentile."
    if len(sites) < len(groups):
        caption += " Smaller sites are not shown."
    return build_figure_block("quality by site", caption, figure)
