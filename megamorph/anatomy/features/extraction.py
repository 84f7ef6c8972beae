"""Computation of the features in `registry` for one registered scan, as maps or as flat vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from megamorph.anatomy.features.registry import FEATURE_SPECS, MAP_FEATURE_SPECS, MapFeatureSpec, parse_feature_name
from megamorph.anatomy.multiresolution import get_registration_mask
from megamorph.anatomy.registration.nonlinear import Registration
from megamorph.anatomy.registration.template import FINEST_LEVEL, Template
from megamorph.anatomy.registration.warped_maps import (
    MapSmoother,
    WarpedMaps,
    compute_volume_scale,
    get_feature_mask,
    make_moving_image,
)
from megamorph.anatomy.segmentation.tissue_maps import Segmentation
from megamorph.exceptions import MegamorphError
from megamorph.geometry import Volume
from megamorph.geometry.interpolation import resample_volume
from megamorph.geometry.lddmm.data_term import MovingImage
from megamorph.geometry.lddmm.shooting import make_identity_displacement
from megamorph.geometry.simd import pad_to_float4
from megamorph.geometry.smoothing import smooth_volume

# The volume of a typical head relative to the template, which has the size of ICBM152.
_TYPICAL_VOLUME_SCALE = 0.75


@dataclass(frozen=True, eq=False)
class RegisteredScan:
    """The argument of each feature's `compute` function. It caches the results that features share."""

    segmentation: Segmentation
    registration: Registration
    template: Template

    @cached_property
    def warped_maps(self) -> WarpedMaps:
        """The scan's maps after nonlinear registration."""
        return self._warp_maps(self._displacement)

    def compute_aligned_maps(self) -> WarpedMaps:
        """Return the scan's maps after affine alignment only."""
        return self._warp_maps(make_identity_displacement(self._displacement.grid))

    def compute_jacobians(self) -> np.ndarray:
        """Return the Jacobian determinant, including head size, on the template's grid with shape (X, Y, Z, 1)."""
        jacobians = resample_volume(self._displacement, self.template.maps.grid).values[..., 3:].clip(1e-3)
        return np.asarray(jacobians * np.float32(compute_volume_scale(self.segmentation)))

    def make_map(self, values: np.ndarray) -> Volume:
        """Pad `values` of shape (X, Y, Z, channels) on the template's grid to a four-channel map."""
        return Volume(pad_to_float4(values), self.template.maps.grid)

    @property
    def _displacement(self) -> Volume:
        return self.registration.get_displacement(self.template)

    @cached_property
    def _moving_image(self) -> MovingImage:
        return make_moving_image(self.segmentation)

    def _warp_maps(self, displacement: Volume) -> WarpedMaps:
        values, jacobians = self._moving_image.warp_to_mask(
            get_registration_mask(self.template.maps.grid), displacement
        )
        return WarpedMaps(values, jacobians, compute_volume_scale(self.segmentation), self.template.maps)


def compute_feature_vectors(
    segmentation: Segmentation, registration: Registration, template: Template, names: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return a flat vector for each of `names`, such as "momentum_8mm". The kernels are dot products of these."""
    scan = RegisteredScan(segmentation, registration, template)
    # Keyed by function, so that a feature and its standardized version share the presmoothed map.
    smoothers: dict[Callable[[RegisteredScan], Volume], MapSmoother] = {}

    def compute_vector(name: str) -> np.ndarray:
        feature, fwhm_mm = parse_feature_name(name)
        spec = FEATURE_SPECS[feature]
        if not isinstance(spec, MapFeatureSpec):
            return spec.compute(scan)
        mask = get_feature_mask(template.grid, fwhm_mm)
        if spec.is_on_mesh:
            smoothed = smooth_volume(spec.compute(scan), fwhm_mm, mask.grid)
        else:
            smoother = smoothers.setdefault(spec.compute, MapSmoother(partial(spec.compute, scan), template.maps.grid))
            smoothed = smoother.smooth_to(fwhm_mm)
        values = _standardize_map(spec, smoothed, template)
        return values.reshape(-1, 4).compress(mask.values.ravel(), axis=0)[:, : len(spec.channels)].ravel()

    return {name: compute_vector(name) for name in names}


def compute_reference_vectors(template: Template, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the features of the template itself at a typical head size: near every scan's, but not any one scan's."""
    affine = np.diag([*[np.cbrt(_TYPICAL_VOLUME_SCALE)] * 3, 1])
    maps = Volume(np.rint(template.maps.values.clip(0, 1) * 255).astype(np.uint8), template.grid.apply_affine(affine))
    zero_velocity = np.zeros((*FINEST_LEVEL.make_velocity_mesh(template.voxel_mm).shape, 3), np.float32)
    segmentation, registration = Segmentation(maps, maps.grid, affine, {}), Registration(zero_velocity, affine, {})
    return compute_feature_vectors(segmentation, registration, template, names)


def compute_feature_map(
    feature: str, segmentation: Segmentation, registration: Registration, template: Template, fwhm_mm: float = 0
) -> Volume:
    """Return a feature on the template's grid, with shape (X, Y, Z, channels), or (X, Y, Z) for one channel."""
    if feature not in MAP_FEATURE_SPECS:
        raise MegamorphError(f"There is no map {feature!r}. The maps are {', '.join(MAP_FEATURE_SPECS)}.")
    spec = MAP_FEATURE_SPECS[feature]
    image = spec.compute(RegisteredScan(segmentation, registration, template))
    if spec.is_on_mesh:
        image = resample_volume(image, template.grid)
    values = _standardize_map(spec, smooth_volume(image, fwhm_mm) if fwhm_mm else image, template)
    return Volume(values[..., 0] if len(spec.channels) == 1 else values[..., : len(spec.channels)], template.grid)


def unflatten_feature_vector(name: str, vector: np.ndarray, template: Template) -> Volume:
    """Convert a `vector` with the layout of feature set `name`, such as model weights, to (X, Y, Z, channels)."""
    feature, fwhm_mm = parse_feature_name(name)
    spec = FEATURE_SPECS[feature]
    channel_count = len(spec.channels)
    if isinstance(spec, MapFeatureSpec):
        mask = get_feature_mask(template.grid, fwhm_mm)
        values = np.zeros((*mask.grid.shape, channel_count), np.float32)
        values[mask.values] = vector.reshape(-1, channel_count)
        return Volume(values, mask.grid)
    if spec.is_on_mesh:
        mesh = FINEST_LEVEL.make_velocity_mesh(template.voxel_mm)
        return Volume(vector.reshape(*mesh.shape, channel_count), mesh)
    raise MegamorphError(f"The feature {name!r} is not an image.")


def _standardize_map(spec: MapFeatureSpec, image: Volume, template: Template) -> np.ndarray:
    """Return the values of `image`, divided by the template's standard deviation if `spec` is standardized."""
    if spec.variance_index is None:
        return image.values
    std_map = resample_volume(template.compute_std_map(spec.variance_index), image.grid)
    return np.asarray(image.values / std_map.values)
