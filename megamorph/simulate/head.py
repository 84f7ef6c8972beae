"""Simulation of one head: a participant's anatomy, imaged by a scanner."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce

import nibabel as nib
import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from megamorph.anatomy import TISSUES
from megamorph.exceptions import MegamorphError
from megamorph.geometry import Grid, Volume
from megamorph.geometry.displacement import displace_points, inverse_displace_points
from megamorph.geometry.grid import transform_points
from megamorph.geometry.interpolation import sample_points
from megamorph.geometry.simd import pad_to_float4
from megamorph.geometry.smoothing import FWHM_PER_SIGMA, smooth_volume
from megamorph.simulate.phantom import (
    LESION_DEPTH,
    PIAL_DEPTH,
    Region,
    compute_thinned_depth,
    make_ventricle_velocity,
    render_phantom,
)

_ATLAS_CENTER = np.array([0, -18, 8])
_ATLAS_EXTENT_MM = np.array([194, 230, 194])
_AVERAGE_HEAD_SCALE = 0.92  # The atlas is larger than most heads.
_MIN_MESH_SPACING_MM = 2.5
_SHAPE_GRID = Grid.from_center((42, 48, 42), 5, _ATLAS_CENTER)
# The FWHM and standard deviation, in mm, of the random displacements that are composed to give an individual shape.
_SHAPE_SCALES = ((45, 1.6), (18, 0.5))
_BIAS_FWHM_MM = 130


@dataclass(frozen=True)
class Anatomy:
    """The anatomy of one participant at one time.

    Parameters
    ----------
    seed : int, default=0
        The random seed of the individual shape.
    size : float, default=1.0
        The linear scale relative to an average adult.
    variation : float, default=1.0
        The scale of the random deviation from the atlas's shape. At 0, the shape is that of the atlas.
    ventricles : float, default=1.0
        The volume of the lateral ventricles relative to the atlas's.
    grey_loss : float, default=0.0
        The fraction of all grey matter that is replaced by CSF, from the pial surface inward.
    thinning : mapping of Region to float, optional
        The fraction of the remaining grey matter in each region that is replaced in the same way.
    shrinkage : mapping of Region to float, optional
        The fraction of each region's volume that is lost by contraction.
    lesions : tuple of Region, optional
        The regions in which all tissue is replaced by CSF.
    """

    seed: int = 0
    size: float = 1.0
    variation: float = 1.0
    ventricles: float = 1.0
    grey_loss: float = 0.0
    thinning: Mapping[Region, float] = field(default_factory=dict)
    shrinkage: Mapping[Region, float] = field(default_factory=dict)
    lesions: tuple[Region, ...] = ()

    def __post_init__(self) -> None:
        fractions = {
            "grey_loss": [self.grey_loss],
            "thinning": [*self.thinning.values()],
            "shrinkage": [*self.shrinkage.values()],
        }
        for name, values in fractions.items():
            if invalid := [value for value in values if not 0 <= value < 1]:
                raise MegamorphError(f"`{name}` must be a fraction of at least 0 and below 1, not {invalid[0]:g}.")


@dataclass(frozen=True)
class Scanner:
    """The imaging properties of a scanner.

    Parameters
    ----------
    grey : float, default=0.68
        The intensity of grey matter relative to white matter.
    csf : float, default=0.22
        The intensity of CSF relative to white matter.
    noise : float, default=0.025
        The standard deviation of the Rician noise, relative to the intensity of white matter.
    bias : float, default=0.08
        The standard deviation of the logarithm of the smooth multiplicative bias field.
    gain : float, default=600.0
        The value of white matter in the image.
    stretch : tuple of three floats, default=(1, 1, 1)
        The scanner's scaling error along each axis.
    tilt_degrees : float, default=3.0
        The standard deviation of the head's rotation about each axis.
    shift_mm : float, default=3.0
        The standard deviation of the head's position along each axis.
    """

    grey: float = 0.68
    csf: float = 0.22
    noise: float = 0.025
    bias: float = 0.08
    gain: float = 600.0
    stretch: tuple[float, float, float] = (1, 1, 1)
    tilt_degrees: float = 3.0
    shift_mm: float = 3.0


@dataclass(frozen=True, eq=False)
class SimulatedHead:
    """A simulated scan and its ground truth.

    Attributes
    ----------
    scan : Volume
        The T1-weighted image.
    fractions : Volume
        The fractions of grey matter, white matter and CSF in each voxel.
    bias : Volume
        The multiplicative bias field.
    pose : numpy.ndarray of shape (4, 4)
        The affine map from the scan's world coordinates to MNI space.
    displacement : Volume
        The displacement that is added after `pose` to reach the corresponding point of the atlas.
    """

    scan: Volume
    fractions: Volume
    bias: Volume
    pose: np.ndarray
    displacement: Volume

    def tissue(self, name: str) -> Volume:
        """Return the true map of one tissue.

        Parameters
        ----------
        name : {"gm", "wm", "csf", "mask"}
            A tissue, or the intracranial mask.

        Returns
        -------
        Volume
            The fraction of the tissue in each voxel. The mask is binary.
        """
        if name == "mask":
            return Volume((self.fractions.values.sum(axis=-1) >= 0.5).astype(np.float32), self.scan.grid)
        return self.fractions.get_channel(TISSUES.index(name))

    def volumes(self) -> dict[str, float]:
        """Return the true tissue and intracranial volumes.

        Returns
        -------
        dict of str to float
            The volumes in millilitres, with the keys "gm", "wm", "csf" and "icv".
        """
        totals = self.fractions.values.sum(axis=0).sum(axis=(0, 1), dtype=float) * self.scan.grid.voxel_mm3 / 1000
        return {**dict(zip(TISSUES, totals.tolist(), strict=True)), "icv": float(totals.sum())}

    def to_atlas(self, points: np.ndarray) -> np.ndarray:
        """Map points of the brain from the scan to MNI space.

        Parameters
        ----------
        points : numpy.ndarray of shape (..., 3)
            World coordinates in the scan, in mm.

        Returns
        -------
        numpy.ndarray of shape (..., 3)
            The corresponding MNI coordinates.
        """
        return displace_points(self.displacement, pad_to_float4(transform_points(self.pose, points)))[..., :3]

    def from_atlas(self, points: np.ndarray) -> np.ndarray:
        """Map points of the brain from MNI space to the scan.

        Parameters
        ----------
        points : numpy.ndarray of shape (..., 3)
            MNI coordinates, in mm.

        Returns
        -------
        numpy.ndarray of shape (..., 3)
            The corresponding world coordinates in the scan.
        """
        aligned_points = inverse_displace_points(self.displacement, pad_to_float4(points))[..., :3]
        return transform_points(np.linalg.inv(self.pose), aligned_points)

    def to_nifti(self) -> nib.Nifti1Image:
        """Convert the scan to a NIfTI image.

        Returns
        -------
        nibabel.Nifti1Image
            The scan in 16-bit integers, as a scanner would store it.
        """
        image = nib.Nifti1Image(np.rint(self.scan.values).clip(0, 32767).astype(np.int16), self.scan.grid.affine)
        image.set_qform(self.scan.grid.affine, "scanner")
        image.set_sform(self.scan.grid.affine, "scanner")
        image.header.set_xyzt_units("mm")
        return image


def simulate_head(
    anatomy: Anatomy | None = None, scanner: Scanner | None = None, *, voxel_mm: ArrayLike = 2.0, seed: int = 0
) -> SimulatedHead:
    """Render a T1-weighted scan of a whole head.

    Parameters
    ----------
    anatomy : Anatomy, optional
        The participant. The default is `Anatomy()`.
    scanner : Scanner, optional
        The scanner. The default is `Scanner()`.
    voxel_mm : float or array-like of three floats, default=2.0
        The voxel size, from 0.5 to 12 mm.
    seed : int, default=0
        The random seed of what differs between two scans of one participant: the pose, bias field and noise.

    Returns
    -------
    SimulatedHead
        The scan and its ground truth.
    """
    anatomy, scanner = anatomy or Anatomy(), scanner or Scanner()
    spacing = np.broadcast_to(voxel_mm, 3).astype(float)
    if not (spacing.min() >= 0.5 and spacing.max() <= 12):
        raise MegamorphError(f"`voxel_mm` must be between 0.5 and 12 mm, not {voxel_mm!r}.")
    anatomy_rng, session_rng = np.random.default_rng([0, anatomy.seed]), np.random.default_rng([1, anatomy.seed, seed])
    axis_scales = _AVERAGE_HEAD_SCALE * anatomy.size * np.exp(0.02 * anatomy.variation * anatomy_rng.standard_normal(3))
    grid = Grid.from_center(np.ceil((_ATLAS_EXTENT_MM * axis_scales + 10) / spacing).astype(int), spacing)
    pose = _draw_pose(axis_scales, scanner, session_rng)

    # Map each mesh point back to the phantom. Atrophy moves the brain but not the skull, so each has its own map.
    mesh = grid.with_spacing(np.maximum(spacing, _MIN_MESH_SPACING_MM)).apply_affine(pose)
    mesh_points = skull_points = pad_to_float4(mesh.compute_coordinates())
    for fwhm_mm, std_mm in _SHAPE_SCALES:
        random_displacement = _draw_smooth_field(anatomy_rng, _SHAPE_GRID, fwhm_mm, std_mm * anatomy.variation, (4,))
        skull_points = displace_points(random_displacement, skull_points)
    brain_points = reduce(invert_shrinkage, anatomy.shrinkage.items(), skull_points)
    brain_points = _invert_ventricle_growth(brain_points, anatomy.ventricles)
    pial_depth = _compute_pial_depth(anatomy, brain_points, mesh)
    brain_map = np.concatenate([brain_points[..., :3], pial_depth[..., None]], axis=-1)
    voxels = render_phantom(grid.apply_affine(pose), Volume(brain_map, mesh), Volume(skull_points, mesh))

    bias = np.exp(_draw_smooth_field(session_rng, grid, _BIAS_FWHM_MM, scanner.bias).values)
    signal = (voxels.reshape(-1, 4) @ np.array([scanner.grey, 1, scanner.csf, 1], np.float32)).reshape(grid.shape)
    real_noise, imaginary_noise = session_rng.standard_normal((2, *grid.shape), np.float32) * np.float32(scanner.noise)
    scan = np.sqrt((signal * bias + real_noise) ** 2 + imaginary_noise**2) * np.float32(scanner.gain)
    displacement = Volume(pad_to_float4((brain_map - mesh_points)[..., :3]), mesh)
    return SimulatedHead(Volume(scan, grid), Volume(voxels[..., :3], grid), Volume(bias, grid), pose, displacement)


def _draw_pose(axis_scales: np.ndarray, scanner: Scanner, rng: np.random.Generator) -> np.ndarray:
    """Return the affine map from the scan to MNI space, with a random rotation and translation."""
    rotation_z, translation_z = rng.standard_normal((2, 3)).clip(-2, 2)
    rotation = Rotation.from_rotvec(rotation_z * scanner.tilt_degrees, degrees=True).as_matrix()
    pose = np.eye(4)
    pose[:3, :3] = rotation / axis_scales[:, None] / scanner.stretch
    pose[:3, 3] = _ATLAS_CENTER + translation_z * scanner.shift_mm
    return pose


def _draw_smooth_field(
    rng: np.random.Generator, grid: Grid, fwhm_mm: float, std: float, channel_shape: tuple[int, ...] = ()
) -> Volume:
    """Return smoothed Gaussian noise on `grid`, with the standard deviation `std` after smoothing."""
    spacing = fwhm_mm / 2
    coarse_grid = Grid.from_center(np.ceil(grid.voxel_mm * grid.shape / spacing).astype(int) + 4, spacing, grid.center)
    gain = (2 * np.sqrt(np.pi) * fwhm_mm / FWHM_PER_SIGMA / spacing) ** 1.5  # Offsets the variance lost by smoothing.
    noise = rng.standard_normal((*coarse_grid.shape, *channel_shape), np.float32) * np.float32(std * gain)
    return smooth_volume(Volume(noise, coarse_grid), fwhm_mm, grid)


def invert_shrinkage(points: np.ndarray, shrinkage: tuple[Region, float]) -> np.ndarray:
    """Return where `points`, of shape (..., 4), were before a region lost a fraction of its volume.

    The contraction has a Jacobian determinant of 1 - fraction inside the region, and of exactly 1 outside it.
    """
    region, fraction = shrinkage
    radius_cubed = np.maximum(region.compute_signed_distance(points) + region.radius_mm, 1e-3) ** 3
    scale = np.cbrt(1 + np.minimum(fraction / (1 - fraction), fraction * region.radius_mm**3 / radius_cubed))
    center = pad_to_float4(np.array(region.centre))
    original_points: np.ndarray = center + (points - center) * scale[..., None]
    return original_points


def _invert_ventricle_growth(points: np.ndarray, factor: float) -> np.ndarray:
    """Return where `points` were before the ventricles' volume grew by `factor`, using Euler steps."""
    step_count = int(np.ceil(abs(factor - 1) * 3))
    for _ in range(step_count):
        points = points - sample_points(make_ventricle_velocity(), points) * np.float32((factor - 1) / step_count)
    return points


def _compute_pial_depth(anatomy: Anatomy, points: np.ndarray, mesh: Grid) -> np.ndarray:
    """Return, at each mesh point, the depth in the phantom down to which tissue is replaced by CSF."""
    global_depth = compute_thinned_depth(PIAL_DEPTH, anatomy.grey_loss)
    region_depths = [
        *((region, compute_thinned_depth(global_depth, loss, region)) for region, loss in anatomy.thinning.items()),
        # This reaches LESION_DEPTH on the lesion's surface, where the weight below is one half.
        *((region, 2 * LESION_DEPTH - global_depth) for region in anatomy.lesions),
    ]
    depth = np.full(mesh.shape, global_depth, np.float32)
    for region, region_depth in region_depths:
        weight = np.clip(0.5 - region.compute_signed_distance(points) / np.float32(mesh.voxel_mm.mean()), 0, 1)
        np.maximum(depth, global_depth + weight * (region_depth - global_depth), out=depth)
    return depth
