"""Label fusion from a user's own labelled scans."""

import logging
from typing import TypedDict

from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.io.datasets.discovery import read_source_rows
from megamorph.io.tables.query import select_rows
from megamorph.pipeline.feature_sets.request import check_set_name
from megamorph.pipeline.manifest_update import get_scan_files
from megamorph.pipeline.stages.parcellate import AtlasFiles, register_atlases, store_fused_labels
from megamorph.storage.parcellations import open_parcellation, read_parcellation_entries, write_parcellation_entry
from megamorph.storage.snapshot import ScanSummary, Snapshot
from megamorph.workflows.analyses.atlas import read_label_names
from megamorph.workflows.context import StudyContext
from megamorph.workflows.options import ParcellateOptions

logger = logging.getLogger("megamorph")


class ParcellateResult(TypedDict):
    """The document that `parcellate --json` prints. `atlases` and `labels` are counts."""

    name: str
    atlases: int
    labels: int
    scans: list[ScanSummary]
    cpu_seconds: float


def parcellate_scans(context: StudyContext, options: ParcellateOptions) -> ParcellateResult:
    """Store the fused labels of each selected scan that lacks them."""
    name = options.name
    check_set_name(name)
    files_by_id = _read_atlas_table(options)
    label_names = {} if options.label_names is None else read_label_names(options.label_names)
    with context.open_executor() as executor, context.acquire_lease("parcellate"):
        snapshot, entries = context.read_snapshot(), read_parcellation_entries(context.store)
        if name in snapshot.external_feature_sets:
            raise MegamorphError(f"`name={name!r}` is in use for an added feature set. Choose another.")
        if conflicts := [other for other in entries if other != name and other.lower() == name.lower()]:
            raise MegamorphError(
                f"`name={name!r}` differs only in letter case from the study's parcellation {conflicts[0]!r}."
            )
        selected_ids, scan_ids = _select_scans(snapshot, options.where)
        paths, label_values = register_atlases(snapshot, files_by_id, executor)
        if name in entries and entries[name]["atlases"] != paths:
            logger.warning("The atlases or the template of %r have changed, so its earlier labels are replaced.", name)
        if name in entries and options.label_names is None:
            label_names = dict(entries[name]["labels"])
        labels = [(label, label_names.get(label, f"region_{label}")) for label in label_values[1:].tolist()]
        write_parcellation_entry(context.store, name, {"atlases": paths, "labels": labels})
        parcellation, _ = open_parcellation(context.store, name)
        store_fused_labels(snapshot, parcellation, paths, scan_ids, executor)
        records = parcellation.get_current_records(context.read_snapshot())
    scans: list[ScanSummary] = []
    for scan_id in selected_ids:
        state, message = snapshot.get_scan_state(snapshot.scan_statuses[scan_id])
        if scan_id not in scan_ids:
            state, message = state if state == "failed" else "pending", message or "it has no registered image"
        elif error := records[scan_id].error:
            state, message = "failed", error
        elif state != "flagged":
            state, message = "done", ""
        scans.append({"id": scan_id, "state": state, "message": message})
    cpu_seconds = sum(records[scan_id].cpu_seconds for scan_id in scan_ids)
    return {"name": name, "atlases": len(paths), "labels": len(labels), "scans": scans, "cpu_seconds": cpu_seconds}


def _read_atlas_table(options: ParcellateOptions) -> dict[str, AtlasFiles]:
    """Return the files of each atlas, by a description of its row for messages."""
    frame = read_source_rows(options.atlases, file_columns=["labels"]).frame
    if missing_columns := [column for column in ("path", "labels") if column not in frame]:
        raise MegamorphError(
            f"`atlases` needs the columns participant_id, path and labels, but has no {format_list(missing_columns)}."
        )
    if frame.empty:
        raise MegamorphError("`atlases` has no rows.")
    if len(incomplete_ids := frame["participant_id"][frame[["path", "labels"]].isna().any(axis=1)]):
        raise MegamorphError(f"These `atlases` have no path or no labels: {format_list(incomplete_ids)}.")
    return {
        f"{row['participant_id']} (row {row_number})": (get_scan_files(row), str(row["labels"]))
        for row_number, row in enumerate(frame.to_dict("records"), start=1)
    }


def _select_scans(snapshot: Snapshot, where: str | None) -> tuple[list[str], list[str]]:
    """Return the IDs of the scans that match `where`, and of those among them that can be labelled."""
    selected_ids = snapshot.phenotypes.index
    if where is not None:
        selected_ids = selected_ids[select_rows(snapshot.phenotypes, where)]
        if selected_ids.empty:
            raise MegamorphError(f"No scan matches `where={where!r}`.")
    scan_ids = [scan_id for scan_id in snapshot.list_completed_scans("register") if scan_id in selected_ids]
    if not scan_ids:
        raise MegamorphError("No selected scan is registered yet. Run `Study.run`, or see `Study.status`.")
    return selected_ids.tolist(), scan_ids
