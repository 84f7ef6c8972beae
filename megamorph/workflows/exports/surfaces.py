"""The template's meshes and each scan's vertex values, as GIFTI files."""

from dataclasses import replace
from functools import partial

import pandas as pd

from megamorph._utils.linalg import make_block_slices
from megamorph.anatomy.morphometry.labels import STRUCTURE_NAMES
from megamorph.anatomy.morphometry.measure_specs import VERTEX_MEASURE_SPECS, is_measure_name
from megamorph.anatomy.morphometry.vertex_values import load_vertex_layout
from megamorph.exceptions import MegamorphError
from megamorph.io.files import write_file
from megamorph.io.images.gifti import to_gifti_labels, to_gifti_surface, to_gifti_values
from megamorph.io.paths import join_location
from megamorph.io.tables.identifiers import to_file_stem
from megamorph.pipeline.stages.measure import load_labelled_template
from megamorph.storage.arrays.features import FeatureRows
from megamorph.storage.snapshot import Snapshot
from megamorph.workflows.context import StudyContext
from megamorph.workflows.exports.scan_images import check_shared_directory
from megamorph.workflows.exports.tables import warn_of_missing_or_flagged
from megamorph.workflows.files import OutputGuard
from megamorph.workflows.preprocess import ensure_measures

_SCANS_PER_TASK = 64
_FILE_SUFFIXES = {"thickness": "thickness", "structure_shape": "displacement"}


def export_surfaces(
    context: StudyContext, snapshot: Snapshot, guard: OutputGuard, selected_ids: pd.Index, fwhm_mm: float | None
) -> list[str]:
    """Write the meshes in the template's space, and the vertex values smoothed along them by any `fwhm_mm`."""
    set_names = {name: f"{name}_{fwhm_mm or 0:g}mm" for name in VERTEX_MEASURE_SPECS}
    if not all(map(is_measure_name, set_names.values())):
        raise MegamorphError(f"`width` must be between 0 and 40 mm FWHM, not {fwhm_mm:g}.")
    directory, template = str(guard.directory), snapshot.get_template_handle()
    with context.open_executor() as executor:
        snapshot = ensure_measures(context, snapshot, selected_ids)
        scan_ids = [scan_id for scan_id in selected_ids if snapshot.scan_statuses[scan_id].measure_checksums]
        if not scan_ids:
            raise MegamorphError("No scan has surfaces yet. Run `Study.register`, or see `Study.status`.")
        warn_of_missing_or_flagged(snapshot, "surfaces", selected_ids, scan_ids)
        surfaces = load_labelled_template(template).surfaces
        meshes = surfaces.cortex | surfaces.structures
        images = {f"template_{name}.surf.gii": to_gifti_surface(name, mesh) for name, mesh in meshes.items()}
        for name, mesh in surfaces.cortex.items():
            images[f"template_{name}.label.gii"] = to_gifti_labels(name, mesh.labels, STRUCTURE_NAMES)
        file_names = [
            *images,
            *(file for scan_id in scan_ids for name in set_names for file in _list_file_names(scan_id, name)),
        ]
        tasks = [
            (name, scan_ids[rows], snapshot.get_measure_rows(set_name, scan_ids[rows]))
            for name, set_name in set_names.items()
            for rows in make_block_slices(len(scan_ids), _SCANS_PER_TASK)
        ]
        locations = [join_location(directory, name) for name in file_names]
        with replace(guard, names=file_names).protect():
            for name, image in images.items():
                write_file(join_location(directory, name), image.to_bytes())
            executor.map(partial(_write_vertex_values, directory), tasks, "export")
            check_shared_directory(directory, locations[-1])
    return locations


def _list_file_names(scan_id: str, measure_name: str) -> list[str]:
    layout, suffix = load_vertex_layout(VERTEX_MEASURE_SPECS[measure_name].surface), _FILE_SUFFIXES[measure_name]
    return [f"{to_file_stem(scan_id)}_{mesh_name}_{suffix}.shape.gii" for mesh_name in layout.meshes]


def _write_vertex_values(directory: str, task: tuple[str, list[str], FeatureRows]) -> None:
    measure_name, scan_ids, rows = task
    layout = load_vertex_layout(VERTEX_MEASURE_SPECS[measure_name].surface)
    for scan_id, values in zip(scan_ids, layout.expand_values(rows.read()), strict=True):
        file_names = _list_file_names(scan_id, measure_name)
        for file_name, (mesh_name, vertices) in zip(file_names, layout.mesh_slices.items(), strict=True):
            write_file(join_location(directory, file_name), to_gifti_values(mesh_name, values[vertices]).to_bytes())
