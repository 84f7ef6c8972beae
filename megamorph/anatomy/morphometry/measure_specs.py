"""The registry of the regional and vertexwise measures of a T1 scan. It must not import Numba."""

import re
from dataclasses import dataclass
from typing import Literal

from megamorph.anatomy.morphometry.labels import CORTICAL_REGIONS, STRUCTURE_NAMES

type SurfaceName = Literal["cortex", "structures"]

# Increment this whenever a change alters the measures, the atlas or the meshes, so that studies measure again.
MEASURE_VERSION = 1

_MAX_FWHM_MM = 40


@dataclass(frozen=True, kw_only=True)
class RegionalMeasureSpec:
    """A measure with one named value for each region."""

    name: str
    value_names: tuple[str, ...]
    length_exponent: int  # of the unit: 3 for a volume, and 1 for a length

    @property
    def is_volume_like(self) -> bool:
        return self.length_exponent > 1


@dataclass(frozen=True, kw_only=True)
class VertexMeasureSpec:
    """A measure in millimetres at each labelled vertex of `surface`.

    The feature set `name` is smoothed along the mesh by `default_fwhm_mm`, and a name such as "thickness_20mm" selects
    another width.
    """

    name: str
    surface: SurfaceName
    default_fwhm_mm: float
    length_exponent: int  # the power of the scanner's scale to which the values are proportional

    @property
    def unsmoothed_name(self) -> str:
        return f"{self.name}_0mm"


def _make_cortical_spec(name: str, suffix: str, *, length_exponent: int) -> RegionalMeasureSpec:
    """Name the values as FreeSurfer's `aparcstats2table` does, as in "lh_entorhinal_thickness"."""
    regions = (STRUCTURE_NAMES[label].removeprefix("ctx-").replace("-", "_") for label in CORTICAL_REGIONS)
    value_names = tuple(f"{region}_{suffix}" for region in regions)
    return RegionalMeasureSpec(name=name, value_names=value_names, length_exponent=length_exponent)


REGIONAL_MEASURE_SPECS = {
    spec.name: spec
    for spec in (
        RegionalMeasureSpec(
            name="regional_volumes",
            value_names=tuple(STRUCTURE_NAMES.values()),
            length_exponent=3,
        ),
        _make_cortical_spec("regional_thickness", "thickness", length_exponent=1),
        _make_cortical_spec("regional_area", "area", length_exponent=2),
        _make_cortical_spec("regional_curvature", "meancurv", length_exponent=-1),
    )
}
VERTEX_MEASURE_SPECS = {
    spec.name: spec
    for spec in (
        VertexMeasureSpec(name="thickness", surface="cortex", default_fwhm_mm=15, length_exponent=1),
        VertexMeasureSpec(name="structure_shape", surface="structures", default_fwhm_mm=4, length_exponent=0),
    )
}
MEASURE_NAMES = (*REGIONAL_MEASURE_SPECS, *VERTEX_MEASURE_SPECS)


def parse_vertex_measure_name(name: str) -> tuple[VertexMeasureSpec, float] | None:
    """Return the spec and the FWHM for a name such as "thickness" or "thickness_20mm", and None for any other."""
    if spec := VERTEX_MEASURE_SPECS.get(name):
        return spec, spec.default_fwhm_mm
    match = re.fullmatch(r"(\w+?)_(\d+(?:\.\d+)?)mm", name)
    if match and match[1] in VERTEX_MEASURE_SPECS and float(match[2]) <= _MAX_FWHM_MM:
        return VERTEX_MEASURE_SPECS[match[1]], float(match[2])
    return None


def find_measure_spec(name: str) -> RegionalMeasureSpec | VertexMeasureSpec | None:
    parsed_name = parse_vertex_measure_name(name)
    return parsed_name[0] if parsed_name else REGIONAL_MEASURE_SPECS.get(name)


def is_measure_name(name: str) -> bool:
    return find_measure_spec(name) is not None
