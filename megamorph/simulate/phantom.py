"""The phantom that every simulated head is deformed from: the ICBM152 atlas with sharp tissue boundaries."""

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
from scipy import fft, ndimage

from megamorph._utils.jit import jit, jit_inline
from megamorph.anatomy.atlas import compute_brain_distance, load_atlas_map, make_atlas_grid
from megamorph.exceptions import MegamorphError
from megamorph.geometry import Grid, Volume
from megamorph.geometry.interpolation import interpolate_voxel, resample_scalar_volume, resample_volume, sample_points
from megamorph.geometry.simd import (
    Float4,
    apply_affine,
    apply_linear,
    load_float4,
    make_float4,
    pack_affine,
    pad_to_float4,
    store_float4,
)
from megamorph.geometry.smoothing import smooth_volume

PIAL_DEPTH = 0.62  # In a brain without grey matter loss, points at a smaller depth are CSF.
LESION_DEPTH = 2.0  # Where the pial depth exceeds this, white matter becomes CSF too.

_SKULL_MARGIN_MM = 1.0  # The distance from the atlas's brain mask to the skull
_MAX_SUBVOXEL_MM = 1.7


@dataclass(frozen=True)
class Region:
    """A solid sphere in MNI space.

    Parameters
    ----------
    centre : tuple of three floats
        The MNI coordinates of the centre, in mm.
    radius_mm : float
        The radius.
    """

    centre: tuple[float, float, float]
    radius_mm: float

    def compute_signed_distance(self, points: np.ndarray) -> np.ndarray:
        """Return the distance in mm of each MNI point, of shape (..., 3), from the surface. It is negative inside."""
        offsets = points[..., :3] - np.array(self.centre, np.float32)
        distances: np.ndarray = np.sqrt(np.einsum("...i,...i", offsets, offsets)) - np.float32(self.radius_mm)
        return distances

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Return whether each MNI point, of shape (..., 3), is inside the sphere."""
        return self.compute_signed_distance(points) < 0


@cache
def _make_phantom() -> Volume:
    """Return four smooth maps, whose level sets define the tissue boundaries at any resolution.

    The channels are the white minus the grey matter probability (positive in white matter), the depth below the CSF,
    the signed distance from the inner surface of the skull, and the intensity of the skull and scalp.
    """
    t1 = load_atlas_map("T1w")
    gray, white = load_atlas_map("gm").values, load_atlas_map("wm").values
    skull_distance = resample_scalar_volume(compute_brain_distance(), t1.grid).values - _SKULL_MARGIN_MM
    sharpened = t1.values + 1.5 * (t1.values - smooth_volume(t1, 8).values)
    scalp = np.interp(sharpened, [0.17, 0.3, 0.5, 0.8], [0, 0.12, 0.65, 1.15]) * load_atlas_map("head_mask").values
    bone = np.interp(skull_distance, [3.5, 6.5], [1, 0])
    extracranial = 0.1 * bone + scalp * (1 - bone)
    extracranial[:, :, :3] = extracranial[:, :, 3:4]  # The atlas fades at its lower edge, where a neck continues.
    extracranial[[0, -1]] = extracranial[:, [0, -1]] = extracranial[:, :, -1] = 0
    channels = [white - gray, gray + 1.3 * white, skull_distance, extracranial]
    return Volume(np.stack(channels, -1, dtype=np.float32), t1.grid)


@cache
def make_ventricle_velocity() -> Volume:
    """Return a velocity field that adds the lateral ventricles' volume to them per unit time, compressing the brain.

    It is the gradient of the solution of Poisson's equation with a source in the ventricles and a sink in the tissue.
    """
    grid = make_atlas_grid(2).with_shape((90, 108, 90))
    _, depth, skull_distance, _ = np.moveaxis(resample_volume(_make_phantom(), grid).values, -1, 0)
    ventricles = ndimage.binary_dilation(make_ventricle_mask(grid)) * np.clip(0.5 + (PIAL_DEPTH - depth) * 2, 0, 1)
    tissue_mask = (depth > PIAL_DEPTH) & (skull_distance < -4)
    divergence = fft.rfftn(ventricles - tissue_mask * np.float32(ventricles.sum() / tissue_mask.sum()))
    x_axis, y_axis, z_axis = zip(grid.shape, grid.voxel_mm, strict=True)
    frequencies = np.meshgrid(
        fft.fftfreq(*x_axis), fft.fftfreq(*y_axis), fft.rfftfreq(*z_axis), indexing="ij", sparse=True
    )
    potential = fft.irfftn(-divergence / (4 * np.pi**2 * sum(axis**2 for axis in frequencies) + 1e-12), grid.shape)
    velocity = np.stack(np.gradient(potential, *grid.voxel_mm), -1)
    return Volume(pad_to_float4(velocity * np.clip(-skull_distance / 4, 0, 1)[..., None]), grid)


def make_ventricle_mask(grid: Grid) -> np.ndarray:
    """Return the mask of the bodies and horns of the phantom's lateral ventricles, on a grid in MNI space."""
    _, depth, skull_distance, _ = np.moveaxis(resample_volume(_make_phantom(), grid).values, -1, 0)
    x, y, z = np.moveaxis(grid.compute_coordinates(), -1, 0)
    bounding_box = (abs(x) < 33) & (y > -58) & (y < 32) & (z > 2) & (z < 32)
    cistern = (abs(x) < 13) & (y < -12) & (z < 16)
    fissure = (abs(x) < 4) & ((y < -35) | (y > 24) | (z > 25))
    mask: np.ndarray = (depth < PIAL_DEPTH) & (skull_distance < -15) & bounding_box & ~cistern & ~fissure
    return mask


@lru_cache(maxsize=16)
def _sample_gray_matter_depths(region: Region | None) -> np.ndarray:
    """Return the sorted depths of regularly spaced points in the grey matter of `region`, or of the whole brain."""
    if region is None:
        points = make_atlas_grid(2.9).compute_coordinates()
    else:
        points = Grid.from_center(41, region.radius_mm / 20, region.centre).compute_coordinates()
        points = points[region.contains(points)]
    white_level, depth, skull_distance, _ = sample_points(_make_phantom(), pad_to_float4(points)).reshape(-1, 4).T
    depths: np.ndarray = np.sort(depth[(white_level <= 0) & (depth > PIAL_DEPTH) & (skull_distance < 0)])
    if not len(depths):
        raise MegamorphError(f"`thinning` has {region}, which contains no grey matter.")
    return depths


def compute_thinned_depth(pial_depth: float, loss: float, region: Region | None = None) -> float:
    """Return the pial depth that removes the fraction `loss` of the grey matter that is deeper than `pial_depth`."""
    depths = _sample_gray_matter_depths(region)
    removed_count = np.searchsorted(depths, pial_depth)
    index = min(round(removed_count + loss * (len(depths) - removed_count)), len(depths) - 1)
    return float(depths[index]) if loss else pial_depth


def render_phantom(grid: Grid, brain_map: Volume, skull_map: Volume) -> np.ndarray:
    """Return each voxel's fractions of grey matter, white matter and CSF, and the intensity of its skull and scalp.

    `brain_map` and `skull_map` give the phantom coordinates of the points of one mesh. They differ because a brain
    shrinks inside its skull. The fourth channel of `brain_map` is the pial depth.
    """
    subvoxel_counts = np.maximum(np.ceil(grid.voxel_mm / _MAX_SUBVOXEL_MM - 1e-6), 2).astype(int)
    subvoxel_offsets = np.moveaxis(np.indices(subvoxel_counts) + 0.5, 0, -1).reshape(-1, 3) / subvoxel_counts - 0.5
    phantom = _make_phantom()
    out = np.empty((*grid.shape, 4), np.float32)
    _render_voxels(
        phantom.values,
        pack_affine(phantom.grid.inverse_affine),
        brain_map.values,
        skull_map.values,
        pack_affine(brain_map.grid.inverse_affine @ grid.affine),
        pad_to_float4(subvoxel_offsets),
        np.float32(np.linalg.norm(grid.voxel_mm)),
        out,
    )
    return out


@jit_inline
def _apply_ramp(value: float, slope: float) -> np.float32:
    """Return a step function with a linear edge about 0.3 mm wide, so that voxels vary continuously with anatomy."""
    return min(max(np.float32(0.5) + value * np.float32(slope), np.float32(0)), np.float32(1))


@jit_inline
def _classify_tissue(phantom_values: Float4, pial_depth: float) -> Float4:
    """Return the fractions of grey matter, white matter and CSF at one intracranial point."""
    white_weight = _apply_ramp(phantom_values[0], 8)
    is_outside_lesion = np.float32(pial_depth < LESION_DEPTH)
    white = white_weight * _apply_ramp(phantom_values[1] - np.float32(PIAL_DEPTH), 20) * is_outside_lesion
    gray = (np.float32(1) - white_weight) * _apply_ramp(phantom_values[1] - pial_depth, 40)
    return make_float4(gray, white, np.float32(1) - gray - white, 0)


@jit
def _render_voxels(
    phantom: np.ndarray,
    world_to_phantom: np.ndarray,
    brain_map: np.ndarray,
    skull_map: np.ndarray,
    voxel_to_mesh: np.ndarray,
    subvoxel_offsets: np.ndarray,
    voxel_diagonal_mm: np.float32,
    out: np.ndarray,
) -> None:
    """Fill `out` with the mean over each voxel's subvoxels. Voxels far outside the skull are sampled only once."""
    voxel_index = 0
    for x in range(out.shape[0]):
        for y in range(out.shape[1]):
            for z in range(out.shape[2]):
                center = apply_affine(voxel_to_mesh, make_float4(x, y, z, 0))
                skull_point = interpolate_voxel(skull_map, center)
                skull_values = interpolate_voxel(phantom, apply_affine(world_to_phantom, skull_point))
                is_fully_inside = skull_values[2] < -voxel_diagonal_mm
                is_supersampled = skull_values[2] < (voxel_diagonal_mm if voxel_diagonal_mm < 6 else 22)
                total = make_float4(0, 0, 0, 0)
                for subvoxel in range(len(subvoxel_offsets) * is_supersampled):
                    point = center + apply_linear(voxel_to_mesh, load_float4(subvoxel_offsets, subvoxel))
                    if not is_fully_inside:
                        skull_point = interpolate_voxel(skull_map, point)
                        skull_values = interpolate_voxel(phantom, apply_affine(world_to_phantom, skull_point))
                    intracranial = _apply_ramp(skull_values[2], -2)
                    total = total + make_float4(0, 0, 0, skull_values[3]) * (np.float32(1) - intracranial)
                    if intracranial > 0:
                        brain_point = interpolate_voxel(brain_map, point)
                        brain_values = interpolate_voxel(phantom, apply_affine(world_to_phantom, brain_point))
                        total = total + _classify_tissue(brain_values, brain_point[3]) * intracranial
                mean = total * (1 / len(subvoxel_offsets)) if is_supersampled else make_float4(0, 0, 0, skull_values[3])
                store_float4(out, voxel_index, mean)
                voxel_index += 1
