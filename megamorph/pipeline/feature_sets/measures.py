"""The regional and vertexwise measures of T1 scans."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, override

from megamorph.anatomy.morphometry.measure_specs import RegionalMeasureSpec, VertexMeasureSpec
from megamorph.pipeline.feature_sets.base import FeatureSet

if TYPE_CHECKING:  # Loads SciPy.
    from megamorph.anatomy.morphometry.vertex_values import VertexLayout


@dataclass(frozen=True)
class RegionalMeasureSet(FeatureSet):
    """One named value for each region of the built-in parcellation, such as "regional_volumes"."""

    spec: RegionalMeasureSpec

    kind = "regional"
    is_tabular = True
    is_on_template = True
    is_from_measure_stage = True

    @property
    @override
    def is_volume_like(self) -> bool:
        return self.spec.is_volume_like

    @property
    @override
    def measure_columns(self) -> list[str]:
        return list(self.spec.value_names)

    @override
    def get_value_names(self) -> list[str]:
        return self.measure_columns


@dataclass(frozen=True)
class VertexMeasureSet(FeatureSet):
    """One value for each labelled vertex of the built-in meshes, such as "thickness" or "thickness_20mm"."""

    spec: VertexMeasureSpec

    kind = "vertexwise"
    is_on_template = True
    is_from_measure_stage = True

    @override
    def get_vertex_layout(self) -> VertexLayout:
        from megamorph.anatomy.morphometry.vertex_values import load_vertex_layout

        return load_vertex_layout(self.spec.surface)
