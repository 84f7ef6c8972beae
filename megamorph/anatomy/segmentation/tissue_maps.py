"""The segmentation of a raw scan into tissue maps, an intracranial mask and an affine transform from the atlas."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from megamorph._utils.serialization import serializable
from megamorph.anatomy import TISSUES
from megamorph.anatomy.artifacts import measure_artifacts
from megamorph.anatomy.atlas import load_tissue_priors, make_atlas_grid, make_brain_mask
from megamorph.anatomy.segmentation.affine_alignment import align_to_atlas
from megamorph.anatomy.segmentation.atlas_fit import (
    NO_BRAIN_MESSAGE,
    SAMPLE_SPACING_MM,
    compute_affine_coordinates,
    fit_atlas,
    fit_initial_model,
)
from megamorph.anatomy.segmentation.cavities import compute_cavity_map
from megamorph.anatomy.segmentation.denoising import denoise_image, estimate_noise_std
from megamorph.anatomy.segmentation.intracranial import estimate_intracranial_distance
from megamorph.anatomy.segmentation.partial_volume import INTRACRANIAL_MARGIN_MM, estimate_partial_volumes
from megamorph.anatomy.segmentation.preprocessing import preprocess_scan
from megamorph.anatomy.segmentation.user_maps import resample_user_mask, substitute_user_tissues
from megamorph.exceptions import ScanError
from megamorph.geometry import Grid, Volume
from megamorph.geometry.grid import transform_points
from megamorph.geometry.interpolation import sample_points
from megamorph.geometry.smoothing import interpolate_along_axes


@serializable(
    maps="maps",
    field_of_view="field_of_view",
    affine="affine",
    quality="quality",
    hypointensities="hypointensities",
    cavities="cavities",
    user_lesions="user_lesions",
    artifact_locations="artifact_locations",
)
@dataclass(frozen=True, eq=False)
class Segmentation:
    """The tissue maps of one scan, in the scan's world space."""

    maps: Volume  # grey matter, white matter, CSF and corrected intensity, as uint8, cropped around the brain
    field_of_view: Grid
    affine: np.ndarray  # from template to scan world coordinates
    quality: dict[str, float]  # see `quality_control`
    # Fractions of each voxel, as uint8 on the grid of `maps`. Both are None in a segmentation by method version 1.
    hypointensities: Volume | None = None  # the part of the white matter that is abnormally dark
    cavities: Volume | None = None  # the part of the CSF that is where the atlas has brain tissue
    user_lesions: Volume | None = None  # the user's lesion mask, in the same format; None without one
    artifact_locations: dict[str, str] = field(default_factory=dict)  # by the name of the metric in `quality`

    def get_tissue_map(self, name: str) -> Volume:
        """Return the fraction of "gm", "wm" or "csf" in each voxel, or the binary intracranial "mask"."""
        if name == "mask":
            is_inside = sum(self.get_tissue_map(tissue).values for tissue in TISSUES) >= 0.5
            return Volume(np.asarray(is_inside, np.float32), self.maps.grid)
        return Volume(self.maps.values[..., TISSUES.index(name)] / np.float32(255), self.maps.grid)

    def compute_volumes(self) -> dict[str, float]:
        """Return the volume of each tissue and their sum, "icv", in millilitres."""
        values = self.maps.values
        totals = values.reshape(len(values), -1).sum(axis=0, dtype=np.uint32).reshape(-1, 4).sum(axis=0)[:3]
        volumes_ml = (totals * self.maps.grid.voxel_mm3 / 255_000).tolist()
        return {**dict(zip(TISSUES, volumes_ml, strict=True)), "icv": sum(volumes_ml)}


def segment_scan(scan: Volume, *, mask: Volume | None = None, tissues: Sequence[Volume] | None = None) -> Segmentation:
    """Segment a T1-weighted scan of a whole head or a skull-stripped brain.

    `mask` replaces the estimated intracranial mask, and `tissues` (grey matter, white matter and optionally CSF)
    replace the estimated tissue maps. Both are in the scan's world space, on any grid.
    """
    image = preprocess_scan(scan)
    if mask is not None:
        image = Volume(image.values * resample_user_mask(mask, image.grid).values, image.grid)
    alignment = align_to_atlas(image)
    head = _crop_around_brain(image, alignment.affine)
    noise_std, wm_intensity = _measure_white_matter(head, alignment.affine)
    head = denoise_image(head, noise_std)
    model = fit_initial_model(head, alignment.affine)
    skull_distance = estimate_intracranial_distance(image, head, alignment, model.bias_field) if mask is None else None
    fit = fit_atlas(head, image.grid, alignment.affine, model, skull_distance)
    brain_distance = sample_points(load_tissue_priors(), fit.atlas_coordinates.values)[..., 3]
    if mask is None:
        # A stripped scan has no skull, so its intracranial space is inferred from the brain's outline.
        distance = skull_distance or Volume(brain_distance - INTRACRANIAL_MARGIN_MM, fit.atlas_coordinates.grid)
        intracranial_fraction = _compute_intracranial_fraction(distance, head.grid)
    else:
        intracranial_fraction = resample_user_mask(mask, head.grid)
    maps, hypointensities = estimate_partial_volumes(head, fit, intracranial_fraction)
    if tissues is not None:
        maps = substitute_user_tissues(maps, tissues, has_user_mask=mask is not None)
        hypointensities = Volume(np.minimum(hypointensities.values, maps.values[..., 1]), maps.grid)
    affine = _fit_affine(fit.atlas_coordinates, brain_distance < 0)
    sample_grid = fit.atlas_coordinates.grid
    log_bias = Volume(fit.intensity_model.bias_field.evaluate_log(sample_grid), sample_grid)
    artifacts = measure_artifacts(
        image,
        maps,
        hypointensities,
        log_bias,
        alignment.affine,
        brain_affine=affine,
        is_skull_stripped=alignment.is_skull_stripped,
    )
    quality = {
        "noise": noise_std / wm_intensity,
        "contrast": float(1 - fit.intensity_model.mixture.means[1]),
        "alignment": alignment.correlation,
        "fit": fit.intensity_model.prior_correlation,
        **artifacts.metrics,
    }
    box = _find_content_box(maps)
    maps, hypointensities = maps.crop_to_box(*box), hypointensities.crop_to_box(*box)
    cavities = compute_cavity_map(fit.cavity_regions, maps.get_channel(TISSUES.index("csf")))
    return Segmentation(
        maps, image.grid, affine, quality, hypointensities, cavities, artifact_locations=artifacts.locations
    )


def _crop_around_brain(image: Volume, affine: np.ndarray) -> Volume:
    grid = make_atlas_grid(8)
    atlas_points = grid.compute_coordinates()[make_brain_mask(grid, 18).values]
    voxels = transform_points(image.grid.inverse_affine @ affine, atlas_points)
    head = image.crop_to_box(np.floor(voxels.min(axis=0)).astype(int), np.ceil(voxels.max(axis=0)).astype(int) + 1)
    if min(head.grid.shape) < 4:
        raise ScanError(NO_BRAIN_MESSAGE)
    return head


def _measure_white_matter(head: Volume, affine: np.ndarray) -> tuple[float, float]:
    """Return the noise SD and the median intensity in deep white matter."""
    samples = head.subsample_to_spacing(SAMPLE_SPACING_MM)
    wm_prior = sample_points(load_tissue_priors(), compute_affine_coordinates(samples.grid, affine))[..., 2]
    is_wm = (wm_prior > 0.9) & (samples.values > 0)
    if is_wm.sum() < 20:
        raise ScanError(NO_BRAIN_MESSAGE)
    voxels = transform_points(head.grid.inverse_affine @ samples.grid.affine, np.argwhere(is_wm))
    return estimate_noise_std(head, np.rint(voxels).astype(int)), float(np.median(samples.values[is_wm]))


def _compute_intracranial_fraction(distance: Volume, grid: Grid) -> Volume:
    """Convert the signed `distance` to the fraction of each voxel of `grid` that is inside the skull."""
    depth_mm = -interpolate_along_axes(distance, grid).values
    return Volume((depth_mm / float(grid.voxel_mm.mean()) + 0.5).clip(0, 1), grid)


def _fit_affine(atlas_coordinates: Volume, mask: np.ndarray) -> np.ndarray:
    """Return the least-squares affine approximation of the atlas warp within `mask`, which excludes the scalp."""
    atlas_points = np.c_[atlas_coordinates.values[mask][:, :3], np.ones(mask.sum())]
    scan_points = atlas_coordinates.grid.compute_coordinates()[mask]
    return np.vstack([np.linalg.lstsq(atlas_points, scan_points)[0].T, [0, 0, 0, 1]])


def _find_content_box(maps: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Return the box of the non-zero voxels and a border of zeros, which interpolation extends beyond the grid."""
    is_nonzero = maps.values.view(np.uint32)[..., 0] != 0
    if not is_nonzero.any():
        raise ScanError(NO_BRAIN_MESSAGE)
    axis_indices = [np.flatnonzero(is_nonzero.any(axis=other_axes)) for other_axes in ((1, 2), (0, 2), (0, 1))]
    first, last = np.array([(indices[0], indices[-1]) for indices in axis_indices]).T
    border = np.ceil(6 / maps.grid.voxel_mm).astype(int)
    return first - border, last + 1 + border
