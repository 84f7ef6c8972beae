"""The `export` command, which validates its options and chooses what to write."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph.anatomy import TISSUES
from megamorph.anatomy.features.registry import MAP_FEATURE_SPECS
from megamorph.exceptions import MegamorphError
from megamorph.io.images.write import save_image, to_nifti_image
from megamorph.io.object_store import ObjectStore
from megamorph.io.paths import join_location
from megamorph.io.tables.query import select_rows
from megamorph.pipeline.feature_sets import get_default_feature_names, get_feature_set
from megamorph.pipeline.feature_source import StudyFeatureSource
from megamorph.pipeline.merge import MergeSource
from megamorph.storage.metadata import contains_study
from megamorph.storage.snapshot import Snapshot
from megamorph.workflows.cohort.persistence import retry_on_study_conflict
from megamorph.workflows.cohort.selection import select_cohort
from megamorph.workflows.context import StudyContext
from megamorph.workflows.exports.scan_images import export_scan_images
from megamorph.workflows.exports.surfaces import export_surfaces
from megamorph.workflows.exports.tables import (
    append_phenotypes,
    build_cortex_table,
    build_parcellation_table,
    build_volume_table,
    warn_of_missing_or_flagged,
)
from megamorph.workflows.files import OutputGuard, identify_study, write_table_output
from megamorph.workflows.merge import copy_features
from megamorph.workflows.options import ExportOptions
from megamorph.workflows.preprocess import ensure_measures, update_kernels

_SCAN_IMAGE_EXPORTS = ("tissues", "labels", "deformation", "transforms", *MAP_FEATURE_SPECS)
_CORTEX_EXPORTS = ("thickness", "area", "curvature")
_SCAN_TABLE_EXPORTS = ("volumes", *_CORTEX_EXPORTS, "quality")
_EXPORTS = (*_SCAN_IMAGE_EXPORTS, "surfaces", "template", *_SCAN_TABLE_EXPORTS, "kernel", "features")


@retry_on_study_conflict
def export_data(context: StudyContext, options: ExportOptions) -> list[str]:
    """Write images or a table to a directory, and return the files' locations."""
    _validate_options(options)
    snapshot, directory = context.read_snapshot(), ObjectStore(options.folder).location
    selected_ids = snapshot.phenotypes.index
    if options.where is not None:
        selected_ids = selected_ids[select_rows(snapshot.phenotypes, options.where)]
        if selected_ids.empty:
            raise MegamorphError(f"No scan matches `where={options.where!r}`.")
    command = ["export", identify_study(context.store, directory), options.what, options.width, [*options.features]]
    command += [options.parcellation] if options.parcellation else []
    guard = OutputGuard(directory, command, [f"{options.what}.tsv"], overwrite=options.overwrite)
    if options.what in ("kernel", *_SCAN_TABLE_EXPORTS):
        guard.check()
    match options.what:
        case "template":
            return _export_template(snapshot, guard)
        case "features":
            return _export_features(context, snapshot, directory, selected_ids)
        case "kernel":
            table = _read_kernel_table(context, snapshot, options.features, selected_ids)
        case "surfaces":
            return export_surfaces(context, snapshot, guard, selected_ids, options.width)
        case "quality":
            table = snapshot.qc_table[snapshot.qc_table.index.isin(selected_ids)]
        case "volumes" if options.parcellation is not None:
            table = build_parcellation_table(snapshot, selected_ids, options.parcellation)
        case "volumes":
            table = build_volume_table(context, snapshot, selected_ids, options.atlas)
        case kind if kind in _CORTEX_EXPORTS:
            table = build_cortex_table(context, snapshot, selected_ids, f"regional_{kind}")
        case _:
            return export_scan_images(context, snapshot, options, guard, selected_ids)
    if options.phenotypes:
        table = append_phenotypes(snapshot, table)
    location = join_location(directory, f"{options.what}.tsv")
    with guard.protect():
        write_table_output(table.rename_axis("id").reset_index(allow_duplicates=True), location, missing_value="NA")
    return [location]


def _validate_options(options: ExportOptions) -> None:
    kind = options.what
    if kind not in _EXPORTS:
        raise MegamorphError(f"There is no {kind!r} to export; choose one of {format_list(_EXPORTS, 30)}.")
    if options.atlas is not None and options.parcellation is not None:
        raise MegamorphError("Pass either `atlas` or `parcellation`, not both.")
    is_inapplicable_by_option = {
        "width": options.width is not None and kind not in (*MAP_FEATURE_SPECS, "surfaces"),
        "phenotypes": options.phenotypes and kind not in _SCAN_TABLE_EXPORTS,
        "atlas": options.atlas is not None and kind != "volumes",
        "parcellation": options.parcellation is not None and kind not in ("labels", "volumes"),
        "features": bool(options.features) and kind != "kernel",
        "where": options.where is not None and kind == "template",
    }
    for name, is_inapplicable in is_inapplicable_by_option.items():
        if is_inapplicable:
            raise MegamorphError(f"`{name}` does not apply to an export of {kind!r}.")


def _export_template(snapshot: Snapshot, guard: OutputGuard) -> list[str]:
    template = snapshot.read_template()
    channels = {f"template_{channel}.nii.gz": channel for channel in (*TISSUES, "t1")}
    with replace(guard, names=list(channels)).protect():
        for name, channel in channels.items():
            save_image(to_nifti_image(template.get_tissue_map(channel)), join_location(guard.directory, name))
    return [join_location(guard.directory, name) for name in channels]


def _export_features(context: StudyContext, snapshot: Snapshot, directory: str, selected_ids: pd.Index) -> list[str]:
    """Write a study that has features but no images, as an input for `merge`."""
    destination = StudyContext(directory, workers=context.workers, scheduler=context.scheduler)
    if contains_study(destination.store) and (
        other_ids := destination.read_snapshot().manifest.entries.keys() - set(selected_ids)
    ):
        raise MegamorphError(
            f"{directory!r} already holds other scans, such as {min(other_ids)!r}. Export to a new directory."
        )
    snapshot = ensure_measures(context, snapshot, selected_ids)
    copy_features(destination, [MergeSource.from_snapshot(snapshot, selected_ids)])
    return [directory]


def _read_kernel_table(
    context: StudyContext, snapshot: Snapshot, features: Sequence[str], selected_ids: pd.Index
) -> pd.DataFrame:
    """Return one feature's kernel, by default that of momentum at the middle smoothing width."""
    if snapshot.has_t1:
        fwhms_mm = snapshot.settings.fwhms_mm
        default_features = [f"momentum_{fwhms_mm[len(fwhms_mm) // 2]:g}mm"]
    else:
        default_features = get_default_feature_names(snapshot)
    with context.open_executor():
        names = select_cohort(context, features=features or default_features).features
        if len(names) > 1:
            raise MegamorphError(f"One kernel is exported at a time; set `features` to one of {format_list(names)}.")
        snapshot = update_kernels(context, names)
    name = names[0]
    if get_feature_set(name, snapshot.feature_set_descriptions).is_tabular:
        raise MegamorphError(f"{name!r} has no stored kernel, because measures are scaled inside each fold.")
    scan_ids = selected_ids[selected_ids.isin(snapshot.list_scans_with_feature(name))].tolist()
    warn_of_missing_or_flagged(snapshot, name, selected_ids, scan_ids)
    if name in snapshot.kernel_names:
        return pd.DataFrame(snapshot.read_kernel(name, scan_ids), scan_ids, scan_ids)
    kernel = StudyFeatureSource(snapshot, [name], scan_ids).compute_kernel({name: 1}, np.arange(len(scan_ids)))
    return pd.DataFrame(kernel, scan_ids, scan_ids)
