"""The per-scan tables that the sections of a study report share."""

from dataclasses import dataclass
from typing import Self

import pandas as pd

from megamorph.anatomy.quality_control import QC_METRIC_DESCRIPTIONS
from megamorph.storage.snapshot import Snapshot

UNKNOWN_SITE = "(no site)"


@dataclass(frozen=True)
class ScanTables:
    """Tables that are indexed by scan ID.

    `status` has the columns participant_id, site, state and message. The site is "" if the study has no site column.
    """

    status: pd.DataFrame
    qc_metrics: pd.DataFrame
    volumes: pd.DataFrame
    phenotypes: pd.DataFrame

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot, site_column: str | None) -> Self:
        qc_table = snapshot.qc_table
        phenotypes = snapshot.phenotypes.loc[qc_table.index]
        sites = phenotypes[site_column].map(_format_site_name) if site_column else ""
        status = qc_table[["state", "message"]].assign(participant_id=phenotypes["participant_id"], site=sites)
        qc_metrics = qc_table.filter([*QC_METRIC_DESCRIPTIONS, "distance_z"]).astype(float).dropna(axis=1, how="all")
        return cls(status, qc_metrics, snapshot.volumes.reindex(qc_table.index), phenotypes)

    @property
    def is_usable(self) -> pd.Series[bool]:
        return self.status["state"] == "done"

    @property
    def has_multiple_sites(self) -> bool:
        return len(set(self.status["site"]) - {""}) > 1


def _format_site_name(site: str | float) -> str:
    if pd.isna(site):
        return UNKNOWN_SITE
    # A column of site numbers has a float dtype if any value is missing.
    return f"{site:.15g}" if isinstance(site, float) else str(site)
