"""The registry of T1 features. To add a feature, add its function and its spec to this file.

Commands that only validate feature names import this module, so it must not import Numba. The functions reach the
compiled code through their `RegisteredScan` argument.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from megamorph.anatomy import METHOD_VERSION, TISSUES
from megamorph.exceptions import MegamorphError
from megamorph.geometry import Volume

if TYPE_CHECKING:
    from megamorph.anatomy.features.extraction import RegisteredScan

DEFAULT_FWHMS_MM = (4.0, 8.0, 12.0)
FWHM_RANGE_MM = (1, 40)


@dataclass(frozen=True, kw_only=True)
class FeatureSpec[ResultT]:
    """The declaration of one T1 feature. The registry holds instances of the two subclasses."""

    name: str
    title: str  # a noun phrase for the methods section of a report
    description: str
    citation: str | None = None  # authors and year, as in the report's bibliography
    channels: tuple[str, ...]
    compute: Callable[[RegisteredScan], ResultT]
    is_on_mesh: bool = False  # whether the values are on the velocity mesh instead of the template's grid
    is_vector_field: bool = False  # whether the channels are the components of a spatial vector
    is_tissue_fraction: bool = False  # whether the channels are amounts of tissue, which are near 0 elsewhere
    measures_volume: bool = False  # whether larger values mean a larger local volume
    default_since: int = 1  # the first method version in which the feature may be a default


@dataclass(frozen=True, kw_only=True)
class MapFeatureSpec(FeatureSpec[Volume]):
    """A feature that is smoothed, and whose feature sets are named for the FWHM, as in "momentum_8mm".

    `compute` returns the unsmoothed four-channel map, of which the first `len(channels)` channels are used.
    """

    default_fwhms: Literal["all", "largest", "none"] = "none"  # the study's widths at which it is stored by default
    variance_index: int | None = None  # standardizes the smoothed map by this item of `Template.variances`


@dataclass(frozen=True, kw_only=True)
class UnsmoothedFeatureSpec(FeatureSpec[np.ndarray]):
    """A feature whose `compute` returns the final vector: one value for each channel, at each point if `is_on_mesh`."""

    is_default: bool = False


def _compute_momentum(scan: RegisteredScan) -> Volume:
    return scan.warped_maps.compute_momentum()


def _compute_modulated_tissue(scan: RegisteredScan) -> Volume:
    warped = scan.warped_maps
    return warped.mask.unpack_values(warped.values * warped.jacobians)


def _compute_warped_tissue(scan: RegisteredScan) -> Volume:
    return scan.warped_maps.to_volume()


def _compute_intensity_residual(scan: RegisteredScan) -> Volume:
    return scan.warped_maps.compute_intensity_residual()


def _compute_aligned_tissue(scan: RegisteredScan) -> Volume:
    return scan.compute_aligned_maps().to_volume()


def _compute_jacobian(scan: RegisteredScan) -> Volume:
    return scan.make_map(scan.compute_jacobians())


def _compute_log_jacobian(scan: RegisteredScan) -> Volume:
    return scan.make_map(np.log(scan.compute_jacobians()))


def _get_velocity(scan: RegisteredScan) -> Volume:
    return scan.registration.get_velocity_field(scan.template)


def _compute_shape(scan: RegisteredScan) -> np.ndarray:
    velocity = _get_velocity(scan)
    return scan.template.regularizer.apply_power(velocity.values, velocity.grid, power=0.5)[..., :3].ravel()


def _compute_log_volumes(scan: RegisteredScan) -> np.ndarray:
    affine = scan.registration.affine
    squared_stretches, axes = np.linalg.eigh(affine[:3, :3].T @ affine[:3, :3])
    log_stretch = (axes * np.log(squared_stretches) / 2) @ axes.T
    log_volumes = np.log(np.maximum(list(scan.segmentation.compute_volumes().values()), 1))
    return np.concatenate([log_volumes, log_stretch[np.triu_indices(3)]]).astype(np.float32)


_MOMENTUM_CHANNELS = ("momentum1", "momentum2", "momentum3")
_AXES = ("x", "y", "z")

# The order of the specs determines the order of the default feature sets, which stored results depend on.
_SPECS = (
    MapFeatureSpec(
        name="momentum",
        title="scalar momentum",
        description="scalar momentum: the Jacobian times the difference from the template, as three class contrasts",
        citation="Ashburner and Klöppel 2011",
        channels=_MOMENTUM_CHANNELS,
        compute=_compute_momentum,
        default_fwhms="all",
    ),
    MapFeatureSpec(
        name="modulated",
        title="modulated tissue maps",
        description="grey matter, white matter and CSF, warped so that each region keeps its volume (RAVENS maps)",
        citation="Davatzikos et al. 2001",
        channels=TISSUES,
        compute=_compute_modulated_tissue,
        default_fwhms="all",
        is_tissue_fraction=True,
        measures_volume=True,
    ),
    MapFeatureSpec(
        name="tissue",
        title="warped tissue maps",
        description="grey matter, white matter and CSF, warped without modulation",
        channels=TISSUES,
        compute=_compute_warped_tissue,
        is_tissue_fraction=True,
    ),
    MapFeatureSpec(
        name="momentum_z",
        title="standardised scalar momentum",
        description="scalar momentum divided by its standard deviation in the template's sample",
        channels=_MOMENTUM_CHANNELS,
        compute=_compute_momentum,
        default_fwhms="largest",
        variance_index=0,
    ),
    MapFeatureSpec(
        name="tissue_z",
        title="standardised warped tissue maps",
        description="the warped tissue maps divided by their standard deviation in the template's sample",
        channels=TISSUES,
        compute=_compute_warped_tissue,
        default_fwhms="largest",
        variance_index=1,
    ),
    MapFeatureSpec(
        name="intensity_residual",
        title="the intensity that the tissue fractions do not explain",
        description="the corrected intensity minus that of the tissue fractions: negative in dark white matter",
        channels=("intensity",),
        compute=_compute_intensity_residual,
        default_fwhms="largest",
        default_since=2,
    ),
    MapFeatureSpec(
        name="aligned",
        title="affinely aligned tissue maps",
        description="grey matter, white matter and CSF after affine alignment only",
        channels=TISSUES,
        compute=_compute_aligned_tissue,
        is_tissue_fraction=True,
    ),
    MapFeatureSpec(
        name="jacobian",
        title="Jacobian determinants",
        description="the scan's volume per unit of template volume, including head size",
        channels=("jacobian",),
        compute=_compute_jacobian,
        measures_volume=True,
    ),
    MapFeatureSpec(
        name="log_jacobian",
        title="log-Jacobians",
        description="the logarithm of the Jacobian determinant",
        channels=("log_jacobian",),
        compute=_compute_log_jacobian,
        measures_volume=True,
    ),
    MapFeatureSpec(
        name="velocity",
        title="initial velocities",
        description="the geodesic's initial velocity, in mm",
        channels=_AXES,
        compute=_get_velocity,
        is_on_mesh=True,
        is_vector_field=True,
    ),
    UnsmoothedFeatureSpec(
        name="shape",
        title="the initial velocity under the geodesic metric",
        description="the initial velocity times the square root of the regularizer, so that distances are geodesic",
        channels=_AXES,
        compute=_compute_shape,
        is_default=True,
        is_on_mesh=True,
        is_vector_field=True,
    ),
    UnsmoothedFeatureSpec(
        name="volumes",
        title="tissue and intracranial volumes",
        description="the logarithms of the tissue and intracranial volumes, and of the affine transform's stretch",
        channels=(
            *(f"log {volume}" for volume in (*TISSUES, "icv")),
            *(f"log stretch {axes}" for axes in ("xx", "xy", "xz", "yy", "yz", "zz")),
        ),
        compute=_compute_log_volumes,
        is_default=True,
    ),
)
FEATURE_SPECS: dict[str, MapFeatureSpec | UnsmoothedFeatureSpec] = {spec.name: spec for spec in _SPECS}
MAP_FEATURE_SPECS = {name: spec for name, spec in FEATURE_SPECS.items() if isinstance(spec, MapFeatureSpec)}


def list_default_feature_sets(
    fwhms_mm: Sequence[float] = DEFAULT_FWHMS_MM, method_version: int = METHOD_VERSION
) -> list[str]:
    """Return the feature sets whose kernels the default model combines, for a study's smoothing widths."""
    names = []
    for spec in FEATURE_SPECS.values():
        if spec.default_since > method_version:
            continue
        if isinstance(spec, MapFeatureSpec):
            selected_fwhms_mm = {"all": sorted(set(fwhms_mm)), "largest": [max(fwhms_mm)], "none": []}
            names += [f"{spec.name}_{fwhm_mm:g}mm" for fwhm_mm in selected_fwhms_mm[spec.default_fwhms]]
        elif spec.is_default:
            names.append(spec.name)
    for name in names:
        parse_feature_name(name)  # validates the width
    return names


def parse_feature_name(name: str) -> tuple[str, float]:
    """Split a name such as "momentum_8mm" into the feature and the FWHM, which is 0 for an unsmoothed feature."""
    if isinstance(FEATURE_SPECS.get(name), UnsmoothedFeatureSpec):
        return name, 0.0
    match = re.fullmatch(r"(\w+?)_(-?\d+(?:\.\d+)?)mm", name)
    if not match or match[1] not in MAP_FEATURE_SPECS:
        valid_names = (f"{each}_<width>mm" if each in MAP_FEATURE_SPECS else each for each in FEATURE_SPECS)
        raise MegamorphError(f"There is no feature {name!r}. The features are {', '.join(valid_names)}.")
    min_mm, max_mm = FWHM_RANGE_MM
    if not min_mm <= float(match[2]) <= max_mm:
        raise MegamorphError(f"The smoothing widths must be between {min_mm} and {max_mm} mm FWHM, not {match[2]}.")
    return match[1], float(match[2])


def strip_fwhm_suffix(name: str) -> str:
    """Return a feature set's name without a suffix such as "_8mm"."""
    return re.sub(r"_[\d.]+mm$", "", name)


def find_feature_spec(name: str) -> MapFeatureSpec | UnsmoothedFeatureSpec | None:
    """Return the spec for a name such as "momentum" or "momentum_8mm", or None if it is not a T1 feature."""
    return FEATURE_SPECS.get(strip_fwhm_suffix(name))
