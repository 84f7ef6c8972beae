"""The `table` of a model or analysis, whose values apply to that analysis and never replace stored ones."""

from dataclasses import dataclass

import pandas as pd

from megamorph._utils.types import Location
from megamorph.pipeline.manifest_update import ManifestUpdate
from megamorph.pipeline.phenotype_changes import describe_changed_values
from megamorph.storage.phenotypes import merge_phenotypes
from megamorph.storage.snapshot import Snapshot


@dataclass(frozen=True)
class JoinedPhenotypes:
    """A study's phenotypes with the values of a table. `new_columns` are those that the study lacks."""

    frame: pd.DataFrame
    new_columns: list[str]
    warnings: list[str]


def join_user_table(snapshot: Snapshot, table: Location | None) -> JoinedPhenotypes:
    """Overlay the non-empty cells of `table` on the study's phenotypes, in memory."""
    stored = snapshot.phenotypes
    if table is None:
        return JoinedPhenotypes(stored, [], [])
    update = ManifestUpdate(snapshot.store)
    update.add_phenotypes(table)
    frame = update.phenotypes.reindex(stored.index)
    for column in stored:
        if (is_emptied := frame[column].isna() & stored[column].notna()).any():
            frame[column] = merge_phenotypes(frame[[column]], stored.loc[is_emptied, [column]])[column]
    if changes := describe_changed_values(stored, frame):
        update.warnings.append(
            f"`table` differs from {changes}. Its values apply to this analysis only; `Study.ingest` stores them."
        )
    return JoinedPhenotypes(frame, [str(column) for column in frame if column not in stored], update.warnings)
