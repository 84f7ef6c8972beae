"""The atlas of an analysis, by default the built-in parcellation, at its voxels or vertices."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from megamorph._utils.types import ImageLike, Location
from megamorph.anatomy import TISSUES
from megamorph.anatomy.morphometry.label_atlas import load_label_atlas
from megamorph.anatomy.morphometry.labels import STRUCTURE_NAMES
from megamorph.anatomy.morphometry.structure_types import get_structure_tissues, is_cortex
from megamorph.exceptions import MegamorphError
from megamorph.geometry import Volume
from megamorph.geometry.grid import transform_points
from megamorph.io.files import get_file_signature
from megamorph.io.images.read import read_label_image
from megamorph.io.tables.columns import normalize_column_name
from megamorph.io.tables.read import read_table
from megamorph.stats.masker import Masker, VertexMasker
from megamorph.workflows.context import StudyContext
from megamorph.workflows.spaces import resample_labels

_MAX_LABEL_DISTANCE_MM = 8


@dataclass(frozen=True)
class NamedAtlas:
    """The label of each voxel or vertex, and the region names that are known for the labels."""

    labels: np.ndarray
    names: dict[int, str]
    is_builtin: bool = False

    def get_region_names(self, labels: Iterable[int]) -> list[str]:
        """Return the name of each label. That of the background, 0, is empty."""
        return [self.names.get(label, f"region {label}") if label else "" for label in labels]

    def contains_channel(self, label: int, channel: str) -> bool:
        """Return False for a pair that means nothing, such as the CSF of the putamen or a structure's own mesh."""
        if not self.is_builtin:
            return True
        if channel in TISSUES:
            return channel in get_structure_tissues(label)
        return channel != self.names[label]


def load_named_atlas(
    context: StudyContext, image: ImageLike | None, masker: Masker, *, is_on_template: bool
) -> NamedAtlas | None:
    """Resample a user's atlas, or the built-in one. There is none for maps that are not on the template."""
    if image is None:
        return _load_builtin_atlas(context, masker) if is_on_template and masker.is_spatial else None
    if isinstance(masker, VertexMasker):
        labels = _sample_labels(read_label_image(image), masker.layout.mesh.vertices)
    elif masker.grid is not None and is_on_template:
        labels = resample_labels(context, read_label_image(image), masker.grid).values
    else:
        assert masker.grid is not None
        labels = _sample_labels(read_label_image(image), masker.grid.compute_coordinates())
    if not labels.any():
        raise MegamorphError("`atlas` has no region in the field of view of the maps. It may be in another space.")
    return NamedAtlas(labels, read_region_names(image))


def find_nearest_labels(atlas: NamedAtlas, masker: Masker) -> np.ndarray:
    """Return the label of each column.

    A smoothed map of a tissue also peaks beside the structure that changes, so the built-in atlas gives the nearest
    structure that has the column's tissue. Sulcal CSF is named for its cortex.
    """
    column_labels = masker.extract_values(atlas.labels)
    if not atlas.is_builtin or masker.grid is None:
        return column_labels
    for channel, channel_mask in masker.get_channel_masks().items():
        candidates = [
            label
            for label in atlas.names
            if atlas.contains_channel(label, channel) or (channel == "csf" and is_cortex(label))
        ]
        is_other = ~np.isin(atlas.labels, candidates)
        distances, indices = ndimage.distance_transform_edt(is_other, masker.grid.voxel_mm, return_indices=True)
        nearest = np.where(distances <= _MAX_LABEL_DISTANCE_MM, atlas.labels[tuple(indices)], atlas.labels)
        column_labels[channel_mask] = masker.extract_values(nearest)[channel_mask]
    return column_labels


def _load_builtin_atlas(context: StudyContext, masker: Masker) -> NamedAtlas:
    if isinstance(masker, VertexMasker):
        return NamedAtlas(masker.layout.mesh.labels, STRUCTURE_NAMES, is_builtin=True)
    return NamedAtlas(
        resample_labels(context, load_label_atlas(), masker.grid).values, STRUCTURE_NAMES, is_builtin=True
    )


def _sample_labels(labels: Volume, points: np.ndarray) -> np.ndarray:
    coordinates = np.moveaxis(transform_points(labels.grid.inverse_affine, points), -1, 0)
    return np.asarray(ndimage.map_coordinates(labels.values, coordinates, order=0, mode="grid-constant"))


def read_region_names(image: ImageLike) -> dict[int, str]:
    """Read the names from a table with the same stem as the image, as in BIDS, if there is one."""
    if not isinstance(image, str | os.PathLike):
        return {}
    stem = re.sub(r"\.\w+(\.gz)?$", "", os.fspath(image))
    location = next((stem + extension for extension in (".tsv", ".csv") if get_file_signature(stem + extension)), None)
    return {} if location is None else read_label_names(location)


def read_label_names(location: Location) -> dict[int, str]:
    """Read the name of each label from a table, preferably from the columns "index" and "name"."""
    table = read_table(location).frame
    numeric_columns, text_columns = table.select_dtypes("number").columns, table.select_dtypes(exclude="number").columns
    if numeric_columns.empty or text_columns.empty:
        raise MegamorphError(f"{location} must name the atlas's regions, in columns such as 'index' and 'name'.")
    label_column = min(numeric_columns, key=lambda column: normalize_column_name(str(column)) != "index")
    name_column = min(text_columns, key=lambda column: normalize_column_name(str(column)) != "name")
    return {int(label): str(name) for label, name in table[[label_column, name_column]].dropna().to_numpy()}
