"""Feature sets of maps that other software has already put in a common space."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, override

import numpy as np

from megamorph.exceptions import MegamorphError
from megamorph.geometry import Grid, Volume
from megamorph.io.images.maps import MapSpace, SurfaceSpace, find_common_space, is_same_space, read_map_vector
from megamorph.pipeline.feature_sets.base import FileFeatureSet
from megamorph.storage.feature_sets import FeatureSetDescription

if TYPE_CHECKING:  # These modules load Numba.
    from megamorph.anatomy.registration.template import Template
    from megamorph.pipeline.scan_processing import RegisteredScan


class SpatialMapFeatureSet(FileFeatureSet):
    """Maps in one space. The description has that space, and `width_mm`, the FWHM of any smoothing."""

    @property
    @abstractmethod
    def space(self) -> MapSpace: ...

    @override
    def compute_vector(self, value: str, orientation: str | None, scan: RegisteredScan | None = None) -> np.ndarray:
        return read_map_vector(value, self.space, orientation=orientation, fwhm_mm=self.description["width_mm"])


class VolumeMapFeatureSet(SpatialMapFeatureSet):
    """Volumes or slices on the grid that the description's `shape` and `affine` give."""

    kind = "maps"

    @property
    @override
    def space(self) -> Grid:
        return Grid(self.description["shape"], self.description["affine"])

    @property
    @override
    def is_image(self) -> bool:
        return True

    @property
    @override
    def input_value_count(self) -> int:
        return math.prod(self.space.shape)

    @override
    def to_image(self, vector: np.ndarray, template: Template | None) -> Volume:
        grid = self.space
        return Volume(vector.astype(np.float32).reshape(*grid.shape, 1), grid)


class SurfaceMapFeatureSet(SpatialMapFeatureSet):
    """Values at the vertices of a mesh. The description's `vertices` is their number."""

    kind = "surfaces"

    @property
    @override
    def space(self) -> SurfaceSpace:
        return SurfaceSpace(self.description["vertices"])

    @property
    @override
    def input_value_count(self) -> int:
        return self.space.n_vertices


def describe_spatial_maps(
    files: Sequence[str],
    *,
    orientation: str | None,
    fwhm_mm: float | None,
    stored_description: FeatureSetDescription | None,
) -> FeatureSetDescription:
    """Return the description of the maps in `files`. A stored grid that equals theirs within round-off is reused."""
    space = find_common_space(files, orientation)
    if isinstance(space, SurfaceSpace):
        if fwhm_mm:
            raise MegamorphError(f"`width={fwhm_mm:g}` cannot smooth surfaces. Smooth them on their mesh first.")
        return {"kind": SurfaceMapFeatureSet.kind, "vertices": space.n_vertices, "width_mm": fwhm_mm}
    if stored_description and "affine" in stored_description:
        stored_grid = Grid(stored_description["shape"], stored_description["affine"])
        space = stored_grid if is_same_space(stored_grid, space) else space
    shape, affine = list(space.shape), space.affine.tolist()
    return {"kind": VolumeMapFeatureSet.kind, "shape": shape, "affine": affine, "width_mm": fwhm_mm}
