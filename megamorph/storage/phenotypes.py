"""The phenotype table of a study, stored by row index."""

import pandas as pd

from megamorph.io.tables.columns import ID_COLUMNS, normalize_column_name
from megamorph.io.tables.type_inference import unify_sex_labels
from megamorph.storage.manifest import ScanManifest
from megamorph.storage.records import hash_values
from megamorph.storage.serializer import deserialize_value, serialize_value
from megamorph.storage.store import CorruptDataError, StudyStore

_GROUP = "phenotypes"


def read_phenotypes(store: StudyStore) -> pd.DataFrame:
    """Return the stored phenotypes, indexed by row index."""
    attributes = store.read_attributes(_GROUP)
    if not attributes:
        return pd.DataFrame(index=pd.Index([], dtype="int64"))
    if "checksum" in attributes and attributes["checksum"] != hash_values(attributes["value"]):
        raise CorruptDataError(
            f"The phenotypes in {store} are damaged. Delete {_GROUP}/ from the study, and ingest the tables again."
        )
    phenotypes: pd.DataFrame = deserialize_value(attributes["value"], {})
    return phenotypes


def write_phenotypes(store: StudyStore, phenotypes: pd.DataFrame) -> None:
    """Store a table that is indexed by row index, unless it is already stored."""
    document, _ = serialize_value(phenotypes)
    attributes = {"value": document, "checksum": hash_values(document)}
    if attributes != store.read_attributes(_GROUP):
        store.write_attributes(_GROUP, attributes)


def index_by_scan_id(phenotypes: pd.DataFrame, manifest: ScanManifest) -> pd.DataFrame:
    """Return the ID columns and phenotypes of every scan in `manifest`, indexed and sorted by scan ID."""
    entries = [manifest.entries[scan_id] for scan_id in sorted(manifest.entries)]
    index = pd.Index([entry.scan_id for entry in entries], name="scan", dtype=str)
    ids = pd.DataFrame([(entry.participant_id, entry.session_id) for entry in entries], index, ID_COLUMNS, dtype=str)
    return pd.concat([ids, phenotypes.reindex([entry.row_index for entry in entries]).set_axis(index)], axis=1)


def merge_phenotypes(existing: pd.DataFrame, update: pd.DataFrame) -> pd.DataFrame:
    """Overwrite the cells of `existing` with those of `update`, including missing values.

    Other rows and columns are retained. Column names are matched case-insensitively.
    """
    index = existing.index.union(update.index)
    existing_names = {normalize_column_name(str(name)): name for name in existing}
    columns = {name: column.reindex(index) for name, column in existing.items()}
    for update_name, column in update.items():
        name = existing_names.get(normalize_column_name(str(update_name)), update_name)
        retained = existing[name].drop(index=update.index, errors="ignore").dropna() if name in existing else column[:0]
        columns[name] = _concatenate_columns(
            retained, unify_sex_labels(column.dropna(), retained.unique().tolist())
        ).reindex(index)
    return pd.DataFrame(columns, index=index)


def _concatenate_columns(first: pd.Series, second: pd.Series) -> pd.Series:
    if first.empty or second.empty:
        return second if first.empty else first
    combined: pd.Series = pd.concat([first, second])
    # The number 1.0 from a numeric column and the text "1" from a mixed column must become the same level.
    return combined.map(_format_cell).astype(str) if combined.dtype == object else combined


def _format_cell(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)
