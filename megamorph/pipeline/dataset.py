"""A study as a lazy xarray Dataset. Every read verifies its checksums, and a missing value is NaN."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr

from megamorph.anatomy import TISSUES
from megamorph.anatomy.features.registry import FEATURE_SPECS
from megamorph.anatomy.morphometry.labels import STRUCTURE_NAMES
from megamorph.anatomy.morphometry.measure_specs import MEASURE_NAMES
from megamorph.pipeline.feature_sets import get_feature_set
from megamorph.storage.arrays.features import FeatureRows
from megamorph.storage.arrays.images import ScanHandle, TemplateHandle
from megamorph.storage.arrays.kernels import TILE_SIZE, get_kernel_key, read_kernel
from megamorph.storage.records import Record
from megamorph.storage.snapshot import Snapshot

# Reads the chunk that has one slice for each dimension.
type _ChunkReader = Callable[[list[slice]], np.ndarray]


class _Variable(NamedTuple):
    """A variable in the tuple form that `xarray.Dataset` accepts."""

    dimensions: str | tuple[str, ...]
    values: np.ndarray | da.Array
    attributes: dict[str, str] | None = None


class _MapSpec(NamedTuple):
    """A map on the template's grid. `channel_dimension` names its axis of three channels, if it has one."""

    channel_dimension: str | None
    long_name: str


_VALUES_PER_CHUNK = 2**24
_MAP_SPECS = {
    "deformation": _MapSpec("axis", "each template voxel's position in the scan's world, in mm"),
    "jacobian": _MapSpec(None, FEATURE_SPECS["jacobian"].description),
    "modulated": _MapSpec("tissue", FEATURE_SPECS["modulated"].description),
    "momentum": _MapSpec("class_contrast", FEATURE_SPECS["momentum"].description),
}


def make_lazy_dataset(snapshot: Snapshot) -> xr.Dataset:
    """Return the phenotypes, quality metrics, volumes, features, kernels and maps along the dimension "scan"."""
    scan_ids = list(snapshot.scan_statuses)
    metrics = snapshot.qc_table.join(snapshot.volumes.rename(columns=lambda name: f"{name.removesuffix('_ml')}_ml"))
    variables = {str(name): _Variable("scan", column.to_numpy()) for name, column in metrics.items()}
    coordinates: dict[str, list[str] | np.ndarray | _Variable] = {"scan": scan_ids, "other_scan": scan_ids}
    for name in snapshot.feature_names:
        variables |= _make_feature_variables(snapshot, name, scan_ids)
    for name in filter(snapshot.is_builtin_measure, MEASURE_NAMES):
        if measure_variables := _make_feature_variables(snapshot, name, scan_ids):
            variables |= measure_variables
            coordinates |= _describe_measure_columns(name)
    if snapshot.template_digest and snapshot.list_completed_scans("register"):
        variables |= _make_map_variables(snapshot, scan_ids)
        grid = snapshot.read_template().grid
        coordinates |= {"axis": ["x", "y", "z"], "tissue": list(TISSUES)}
        for axis, name in enumerate("xyz"):
            coordinates[name] = np.arange(grid.shape[axis]) * grid.affine[axis, axis] + grid.affine[axis, 3]
    reserved_names = {*variables, *coordinates, "class_contrast"}
    phenotypes = {
        f"phenotype_{name}" if name in reserved_names else str(name): _Variable("scan", column.to_numpy())
        for name, column in snapshot.phenotypes.items()
    }
    return xr.Dataset(phenotypes | variables, coordinates, {"voxel_mm": snapshot.settings.voxel_mm})


def _make_feature_variables(snapshot: Snapshot, name: str, scan_ids: list[str]) -> dict[str, _Variable]:
    """Return the vectors of one feature set, and its kernel if one is stored."""
    if not (available_ids := snapshot.list_scans_with_feature(name)):
        return {}
    rows = snapshot.get_feature_rows(name, available_ids)
    indices_by_id = {scan_id: index for index, scan_id in enumerate(available_ids)}
    indices = np.array([indices_by_id.get(scan_id, -1) for scan_id in scan_ids])  # Into `rows`; -1 if missing.
    vectors = _make_lazy_array(
        partial(_read_feature_chunk, rows, indices),
        shape=(len(scan_ids), rows.n_features),
        chunk_shape=(max(_VALUES_PER_CHUNK // rows.n_features, 1), rows.n_features),
    )
    variables = {f"features_{name}": _Variable(("scan", f"{name}_index"), vectors)}
    key_prefix = get_kernel_key(name, "")
    if records := {key: record for key, record in snapshot.get_records("kernel").items() if key.startswith(key_prefix)}:
        kernel = _make_lazy_array(
            partial(_read_kernel_chunk, rows, indices, records),
            shape=(len(scan_ids), len(scan_ids)),
            chunk_shape=(TILE_SIZE, TILE_SIZE),
        )
        variables[f"kernel_{name}"] = _Variable(("scan", "other_scan"), kernel)
    return variables


def _describe_measure_columns(name: str) -> dict[str, list[str] | _Variable]:
    """Return the coordinates of a measure's columns: their names, or else each one's mesh, vertex and region."""
    feature_set, dimension = get_feature_set(name, {}), f"{name}_index"
    if (layout := feature_set.get_vertex_layout()) is None:
        return {dimension: feature_set.get_value_names()}
    vertex_counts = [len(mesh.vertices) for mesh in layout.meshes.values()]
    values_by_vertex = {
        "mesh": np.repeat(list(layout.meshes), vertex_counts),
        "vertex": np.concatenate(list(map(np.arange, vertex_counts))),
        "region": np.array([STRUCTURE_NAMES.get(label, "") for label in layout.mesh.labels.tolist()]),
    }
    return {
        f"{name}_{key}": _Variable(dimension, values[layout.vertex_indices]) for key, values in values_by_vertex.items()
    }


def _make_map_variables(snapshot: Snapshot, scan_ids: list[str]) -> dict[str, _Variable]:
    registered_ids = set(snapshot.list_completed_scans("register"))
    scans = [snapshot.get_scan_handle(scan_id) if scan_id in registered_ids else None for scan_id in scan_ids]
    template, grid = snapshot.get_template_handle(), snapshot.read_template().grid
    variables = {}
    for name, spec in _MAP_SPECS.items():
        sizes = dict(zip("xyz", grid.shape, strict=True))
        if spec.channel_dimension:
            sizes[spec.channel_dimension] = 3
        maps = _make_lazy_array(
            partial(_read_map_chunk, name, scans, template),
            shape=(len(scan_ids), *sizes.values()),
            chunk_shape=(1, *sizes.values()),
        )
        variables[name] = _Variable(("scan", *sizes), maps, {"long_name": spec.long_name})
    return variables


def _make_lazy_array(read_chunk: _ChunkReader, *, shape: tuple[int, ...], chunk_shape: tuple[int, ...]) -> da.Array:
    chunks = da.core.normalize_chunks(chunk_shape, shape)
    meta = np.empty((0,) * len(shape), np.float32)
    array: da.Array = da.map_blocks(partial(_read_block, read_chunk), chunks=chunks, meta=meta)
    return array


def _read_block(read_chunk: _ChunkReader, block_info: Any = None) -> np.ndarray:
    """Adapt `read_chunk` to `map_blocks`, which passes the chunk's position as `block_info`."""
    return read_chunk([slice(*bounds) for bounds in block_info[None]["array-location"]])


def _read_feature_chunk(rows: FeatureRows, indices: np.ndarray, slices: list[slice]) -> np.ndarray:
    chunk_indices = indices[slices[0]]
    row_mask = chunk_indices >= 0
    values = np.full((len(chunk_indices), rows.n_features), np.nan, np.float32)
    values[row_mask] = rows.select_rows(chunk_indices[row_mask]).read()
    return values


def _read_kernel_chunk(
    rows: FeatureRows, indices: np.ndarray, records: Mapping[str, Record], slices: list[slice]
) -> np.ndarray:
    row_indices, column_indices = indices[slices[0]], indices[slices[1]]
    row_mask, column_mask = row_indices >= 0, column_indices >= 0
    values = np.full((len(row_indices), len(column_indices)), np.nan, np.float32)
    values[np.ix_(row_mask, column_mask)] = read_kernel(
        rows.select_rows(row_indices[row_mask]), records, rows.select_rows(column_indices[column_mask])
    )
    return values


def _read_map_chunk(
    name: str, scans: list[ScanHandle | None], template: TemplateHandle, slices: list[slice]
) -> np.ndarray:
    # This loads Numba, which reading features and kernels does not need.
    from megamorph.pipeline.scan_maps import compute_template_map

    if (scan := scans[slices[0].start]) is None:
        return np.full([axis_slice.stop - axis_slice.start for axis_slice in slices], np.nan, np.float32)
    return compute_template_map(name, scan, template).values[None]
