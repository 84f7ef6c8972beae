"""Tables of volumes and of cortical measures, with one row for each scan."""

import logging
import math
from functools import partial
from itertools import batched

import numpy as np
import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph._utils.types import ImageLike
from megamorph.anatomy import TISSUES
from megamorph.anatomy.morphometry.measure_specs import REGIONAL_MEASURE_SPECS
from megamorph.anatomy.morphometry.user_atlas import UserAtlas
from megamorph.exceptions import MegamorphError
from megamorph.io.images.read import read_label_image
from megamorph.io.tables.columns import ID_COLUMNS
from megamorph.pipeline.scan_maps import measure_regions
from megamorph.storage.parcellations import open_parcellation
from megamorph.storage.snapshot import Snapshot
from megamorph.workflows.analyses.atlas import read_region_names
from megamorph.workflows.cohort.persistence import retry_on_study_conflict
from megamorph.workflows.context import StudyContext
from megamorph.workflows.preprocess import ensure_measures
from megamorph.workflows.spaces import get_mni_registration

logger = logging.getLogger("megamorph")

# Each batch of scans sends a copy of the atlas to a worker, so the batches must be neither small nor many.
_MIN_BATCH_SIZE = 8
_MAX_BATCH_COUNT = 64


@retry_on_study_conflict
def compute_volumes(context: StudyContext, atlas: ImageLike | None) -> pd.DataFrame:
    """Return the volumes in ml of the tissues, and of the built-in structures or the regions of `atlas`."""
    snapshot = context.read_snapshot()
    return build_volume_table(context, snapshot, snapshot.phenotypes.index, atlas)


def build_volume_table(
    context: StudyContext, snapshot: Snapshot, selected_ids: pd.Index, atlas: ImageLike | None
) -> pd.DataFrame:
    """Return `compute_volumes` for the segmented scans among `selected_ids`, and do no work for the others."""
    table = select_tissue_volumes(snapshot, selected_ids)
    if atlas is None:
        regional_volumes = read_regional_measures(context, snapshot, "regional_volumes", table.index)
    else:
        regional_volumes = _measure_user_atlas(context, snapshot, atlas, table.index)
    return append_columns(table, regional_volumes, "region_")


def build_parcellation_table(snapshot: Snapshot, selected_ids: pd.Index, name: str) -> pd.DataFrame:
    """Return the volumes of the tissues, and of the labels of the stored parcellation `name`."""
    table, (parcellation, label_names) = (
        select_tissue_volumes(snapshot, selected_ids),
        open_parcellation(snapshot.store, name),
    )
    records = parcellation.get_completed_records(snapshot, selected_ids)
    warn_of_missing_or_flagged(snapshot, f"current {name} labels", selected_ids, list(records))
    rows = {scan_id: record.details["label_volumes"] for scan_id, record in records.items()}
    # A table may give several labels one name, such as that of a structure in both hemispheres.
    volumes = pd.DataFrame(rows, list(label_names.values())).groupby(level=0, sort=False).sum().T
    return append_columns(table, volumes, "region_")


def select_tissue_volumes(snapshot: Snapshot, selected_ids: pd.Index) -> pd.DataFrame:
    volumes = snapshot.volumes
    if volumes.empty:
        raise MegamorphError("No scan is segmented yet. Run `Study.segment`, or see `Study.status`.")
    return _prepend_ids(snapshot, volumes[volumes.index.isin(selected_ids)])


def build_cortex_table(context: StudyContext, snapshot: Snapshot, selected_ids: pd.Index, name: str) -> pd.DataFrame:
    """Return the regional measure `name` of the measured scans among `selected_ids`."""
    values = read_regional_measures(context, snapshot, name, selected_ids)
    if values.empty:
        raise MegamorphError("No scan has regional measures yet. Run `Study.register`, or see `Study.status`.")
    warn_of_missing_or_flagged(snapshot, name, selected_ids, values.index.tolist())
    return _prepend_ids(snapshot, values)


def read_regional_measures(context: StudyContext, snapshot: Snapshot, name: str, scan_ids: pd.Index) -> pd.DataFrame:
    """Return a regional measure of those scans that have it, after computing any that the study lacks."""
    snapshot = ensure_measures(context, snapshot, scan_ids)
    measured_ids = [scan_id for scan_id in scan_ids if snapshot.scan_statuses[scan_id].measure_checksums]
    if not measured_ids:
        return pd.DataFrame()
    values = snapshot.get_measure_rows(name, measured_ids).read()
    return pd.DataFrame(values, pd.Index(measured_ids, name="scan"), list(REGIONAL_MEASURE_SPECS[name].value_names))


def append_phenotypes(snapshot: Snapshot, table: pd.DataFrame) -> pd.DataFrame:
    """Add the phenotypes to a table that is indexed by scan ID."""
    return append_columns(table, snapshot.phenotypes.drop(columns=table.columns.intersection(ID_COLUMNS)), "phenotype_")


def append_columns(table: pd.DataFrame, columns: pd.DataFrame, prefix: str) -> pd.DataFrame:
    """Join `columns` to the rows of `table`, with `prefix` before each name that is already in use."""
    used_names = {"id", *table.columns}
    columns = columns.rename(columns=lambda name: f"{prefix}{name}" if name in used_names else name)
    return pd.concat([table, columns.reindex(table.index)], axis=1)


def warn_of_missing_or_flagged(snapshot: Snapshot, kind: str, selected_ids: pd.Index, exported_ids: list[str]) -> None:
    if missing_ids := selected_ids.difference(exported_ids).tolist():
        logger.warning("These scans have no %s: %s", kind, format_list(missing_ids))
    if flagged_ids := [scan_id for scan_id in exported_ids if snapshot.scan_statuses[scan_id].get_exclusion_reasons()]:
        logger.warning("These exported scans are flagged, and excluded from models: %s", format_list(flagged_ids))


def _prepend_ids(snapshot: Snapshot, values: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([snapshot.phenotypes[ID_COLUMNS], snapshot.qc_table["state"], values], axis=1).loc[values.index]


def _measure_user_atlas(
    context: StudyContext, snapshot: Snapshot, image: ImageLike, selected_ids: pd.Index
) -> pd.DataFrame:
    """Return each tissue's volume in each region by number, and then each whole structure's volume by name."""
    atlas, names = UserAtlas.from_labels(read_label_image(image)), read_region_names(image)
    measure_batch = partial(measure_regions, atlas, get_mni_registration(context), snapshot.get_template_handle())
    scan_ids = [scan_id for scan_id in snapshot.list_completed_scans("register") if scan_id in selected_ids]
    if not scan_ids:
        raise MegamorphError("The study has no registered scan with its images. See `Study.status`.")
    batch_size = max(_MIN_BATCH_SIZE, math.ceil(len(scan_ids) / _MAX_BATCH_COUNT))
    batches = [list(batch) for batch in batched(map(snapshot.get_scan_handle, scan_ids), batch_size, strict=False)]
    with context.open_executor() as executor:
        volumes = np.concatenate(executor.map(measure_batch, batches, "regions"))
    labels, index = atlas.labels.tolist(), pd.Index(scan_ids, name="scan")
    tissue_columns = [f"{tissue}_{label}" for label in labels for tissue in TISSUES]
    tissue_volumes = pd.DataFrame(volumes[..., : len(TISSUES)].reshape(len(scan_ids), -1), index, tissue_columns)
    structure_names = [names.get(label, f"region_{label}") for label in labels]
    # A table may give several labels one name, such as that of a structure in both hemispheres.
    structure_volumes = pd.DataFrame(volumes[..., -1].T, structure_names, index).groupby(level=0, sort=False).sum().T
    return append_columns(tissue_volumes, structure_volumes, "region_")
