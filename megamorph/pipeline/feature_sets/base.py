"""The base classes of feature sets. Other code asks a set for its behaviour, and never tests its kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, override

import numpy as np
import pandas as pd

from megamorph.exceptions import MegamorphError
from megamorph.geometry import Volume
from megamorph.io.images.source import get_image_signature
from megamorph.io.tables.columns import find_column
from megamorph.storage.feature_sets import FeatureSetDescription
from megamorph.storage.snapshot import Snapshot

if TYPE_CHECKING:  # These modules load SciPy or Numba.
    from megamorph.anatomy.morphometry.vertex_values import VertexLayout
    from megamorph.anatomy.registration.template import Template
    from megamorph.pipeline.scan_processing import RegisteredScan

# A function of the phenotypes and the name of their date column, which returns each scan's time in years.
type VisitYearsFunction = Callable[[pd.DataFrame, str], pd.Series]


@dataclass(frozen=True)
class FeatureSet:
    """A named family of feature vectors of equal length, one for each scan.

    Attributes
    ----------
    kind
        The name of the kind, as stored and as shown to users.
    is_external
        Whether the set has a stored description, unlike the built-in features of T1 scans.
    is_tabular
        Whether the values are in mixed units and may be missing. Such a set has no stored kernel.
    is_on_template
        Whether the values depend on the study's template.
    is_from_measure_stage
        Whether the values come from the built-in parcellation and meshes. Such a set has no stored kernel.
    is_default
        Whether a model uses this external set when the user names no features.
    """

    name: str

    kind: ClassVar[str]
    is_external: ClassVar[bool] = False
    is_tabular: ClassVar[bool] = False
    is_on_template: ClassVar[bool] = False
    is_from_measure_stage: ClassVar[bool] = False
    is_default: ClassVar[bool] = True

    @property
    def is_image(self) -> bool:
        """Whether `to_image` can place the values on a voxel grid."""
        return False

    @property
    def is_volume_like(self) -> bool:
        """Whether the values of a built-in set vary with head size, as volumes do and cortical thickness does not."""
        return False

    @property
    def measure_columns(self) -> list[str]:
        """The table columns whose cells are the feature values themselves."""
        return []

    def get_value_names(self) -> list[str]:
        """Return the name of each element of a vector, or an empty list if the elements have no names."""
        return []

    def to_image(self, vector: np.ndarray, template: Template | None) -> Volume:
        """Arrange a vector, such as a model's weights, as an image whose last axis is channels."""
        raise self._make_not_image_error()

    def get_voxel_layout(self, n_features: int, template: Template | None) -> Volume:
        """Return an image of each voxel's index in a vector, with -1 for voxels that are not stored."""
        image = self.to_image(np.arange(1, n_features + 1, dtype=np.float32), template)
        return Volume(image.values.astype(np.int64) - 1, image.grid)

    def get_vertex_layout(self) -> VertexLayout | None:
        """Return the meshes on whose vertices the values lie, or None if they are not on the built-in meshes."""
        return None

    def find_stale_scans(
        self, snapshot: Snapshot, scan_ids: Sequence[str], get_visit_years: VisitYearsFunction
    ) -> list[str]:
        """Return the scans whose stored vector depends on other visits that have since changed."""
        return []

    def _make_not_image_error(self) -> MegamorphError:
        return MegamorphError(f"The feature set {self.name!r} is not an image.")


@dataclass(frozen=True)
class ExternalFeatureSet(FeatureSet, ABC):
    """A feature set with a stored description.

    The description is kept as it was read, because studies and models compare descriptions for equality.
    """

    description: FeatureSetDescription

    is_external = True

    @property
    def input_columns(self) -> list[str]:
        """The columns of an input table that the set consumes, which are therefore not phenotypes."""
        return []

    @abstractmethod
    def require_table_input(self) -> TableFeatureSet:
        """Return this set if an input table can supply its values, and raise MegamorphError otherwise."""


class TableFeatureSet[Value = Any](ExternalFeatureSet):
    """An external set to which each row of an input table supplies one `Value`, from which its vector is computed.

    Attributes
    ----------
    requires_registration
        Whether `compute_vector` needs the row's T1 scan, registered to the template.
    """

    requires_registration: ClassVar[bool] = False

    @property
    def id_column(self) -> str | None:
        """The ID column that the user named when adding the set, which `predict` tries first in a new table."""
        return self.description.get("id")

    @property
    def file_column(self) -> str | None:
        """The column of file names, if the values are files."""
        return self.description.get("column")

    @property
    def input_value_count(self) -> int:
        """The number of values in each input file if known, and otherwise 0. It estimates the work for each scan."""
        return 0

    @override
    def require_table_input(self) -> Self:
        return self

    @abstractmethod
    def extract_values(self, table: pd.DataFrame) -> pd.Series:
        """Return the value of each row of `table` that has one."""

    @abstractmethod
    def get_hash_inputs(self, value: Value, orientation: str | None) -> tuple[str | None, ...]:
        """Return the values whose hash decides whether a stored vector is current."""

    def is_input_missing(self, value: Value) -> bool:
        """Return whether `value` can no longer be read, in which case a stored vector is kept."""
        return False

    @abstractmethod
    def compute_vector(self, value: Value, orientation: str | None, scan: RegisteredScan | None = None) -> np.ndarray:
        """Return the feature vector of one row. Raise ScanError if its input is unusable."""


class FileFeatureSet(TableFeatureSet[str]):
    """A set whose value in each row is the path or URL of a file."""

    @property
    @override
    def input_columns(self) -> list[str]:
        return [self.file_column] if self.file_column else []

    @override
    def extract_values(self, table: pd.DataFrame) -> pd.Series:
        return table[find_column(table, self.description["column"])].dropna()

    @override
    def get_hash_inputs(self, value: str, orientation: str | None) -> tuple[str | None, ...]:
        return value, get_image_signature(value), orientation

    @override
    def is_input_missing(self, value: str) -> bool:
        return get_image_signature(value) is None


class TemplateMapFeatureSet(ExternalFeatureSet):
    """An external set that is a single-channel map, stored at a subset of the template's voxels."""

    is_on_template = True

    @property
    @override
    def is_image(self) -> bool:
        return True

    @override
    def to_image(self, vector: np.ndarray, template: Template | None) -> Volume:
        if template is None:
            raise self._make_not_image_error()
        from megamorph.anatomy.registration.coregistration import get_coregistered_mask  # Loads Numba.

        voxel_mask = get_coregistered_mask(template.grid)
        values = np.zeros((*voxel_mask.grid.shape, 1), np.float32)
        values[voxel_mask.values, 0] = vector
        return Volume(values, voxel_mask.grid)
