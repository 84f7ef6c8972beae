"""Transforming images, points and masks between scans, the template and MNI space."""

import os
from pathlib import PurePath

import nibabel as nib
import numpy as np
from numpy.typing import ArrayLike

from megamorph._utils.types import ImageLike, Location
from megamorph.anatomy.registration.nonlinear import Registration
from megamorph.anatomy.registration.transforms import apply_transform
from megamorph.exceptions import MegamorphError
from megamorph.geometry import Grid, Volume
from megamorph.geometry.displacement import displace_points
from megamorph.geometry.grid import transform_points
from megamorph.geometry.simd import pad_to_float4
from megamorph.io.files import check_not_an_input
from megamorph.io.images.read import read_image_grid, read_label_image, read_volume
from megamorph.io.images.write import check_nifti_name, save_image, to_nifti_image
from megamorph.pipeline.feature_sets import get_feature_set
from megamorph.pipeline.stages.measure import load_mni_registration
from megamorph.storage.snapshot import Snapshot
from megamorph.workflows.context import StudyContext
from megamorph.workflows.files import OutputGuard, identify_study
from megamorph.workflows.options import WarpOptions

_OVERLAP_TEST_SPACING_MM = 10


def get_mni_registration(context: StudyContext) -> Registration:
    """Return the registration of MNI space to the template, which is computed at first use and stored with it."""
    return load_mni_registration(context.read_snapshot().get_template_handle())


def transform_to_mni(context: StudyContext, points: ArrayLike) -> np.ndarray:
    """Convert (N, 3) coordinates in mm from the template's space to MNI space."""
    registration = get_mni_registration(context)
    displacement = registration.get_displacement(context.read_snapshot().read_template())
    displaced_points = displace_points(displacement, pad_to_float4(np.asarray(points, np.float32)))
    return transform_points(registration.affine, displaced_points[..., :3])


def resample_atlas(context: StudyContext, atlas: ImageLike, grid: Grid | None = None) -> Volume:
    """Read a label image in MNI space, and warp it as `resample_labels` does."""
    return resample_labels(context, read_label_image(atlas), grid)


def resample_labels(context: StudyContext, labels: Volume, grid: Grid | None = None) -> Volume:
    """Warp labels from MNI space to `grid`, which is in the template's space and defaults to its grid."""
    template = context.read_snapshot().read_template()
    return apply_transform(
        labels, template, get_mni_registration(context), None, grid or template.grid, is_label_image=True
    )


def warp_image(context: StudyContext, options: WarpOptions) -> nib.Nifti1Image:
    """Warp an image between two spaces, each of which is a scan ID, "template" or "mni"."""
    snapshot, volume = context.read_snapshot(), read_volume(options.image)
    source, source_grid = _resolve_space(context, snapshot, options.source)
    target, target_grid = _resolve_space(context, snapshot, options.target)
    if not volume.grid.contains_points(source_grid.with_spacing(_OVERLAP_TEST_SPACING_MM).compute_coordinates()).any():
        raise MegamorphError(
            f"The image lies entirely outside the field of view of `source={options.source!r}`, "
            "so it is not in that space."
        )
    grid = target_grid if options.like is None else read_image_grid(options.like)
    warped = apply_transform(
        volume, snapshot.read_template(), source, target, grid, is_label_image=options.labels, modulate=options.modulate
    )
    return to_nifti_image(warped)


def write_warped_image(
    context: StudyContext, options: WarpOptions, location: Location, *, overwrite: bool = False
) -> None:
    """Warp an image, and write it to a NIfTI file that must not be one of the inputs."""
    check_nifti_name(location)
    check_not_an_input(location, *(image for image in (options.image, options.like) if isinstance(image, str)))
    image_name = PurePath(options.image).name if isinstance(options.image, str | os.PathLike) else None
    command = ["warp", identify_study(context.store, location), image_name, options.source, options.target]
    guard = OutputGuard.for_file(location, command, overwrite=overwrite)
    guard.check()
    image = warp_image(context, options)
    with guard.protect():
        save_image(image, location)


def read_scan_image(context: StudyContext, name: str) -> nib.Nifti1Image:
    """Read the study's copy of a T1 scan."""
    snapshot = context.read_snapshot()
    return to_nifti_image(snapshot.get_scan_handle(snapshot.manifest.find_entry(name).scan_id).read_images().t1)


def compute_column_mask(context: StudyContext, feature_name: str, mask: ImageLike) -> np.ndarray | None:
    """Return which columns of a feature lie inside `mask`, or None if the feature is a table.

    `mask` is in MNI space, except for added maps, where it is in their space.
    """
    snapshot = context.read_snapshot()
    feature_set = get_feature_set(feature_name, snapshot.feature_set_descriptions)
    binary_mask = _read_binary_mask(mask)
    if layout := feature_set.get_vertex_layout():
        return _check_mask_overlaps(
            _sample_mask(binary_mask, layout.mesh.vertices[layout.vertex_indices]), feature_name
        )
    if not feature_set.is_image:
        return None
    scan_ids = snapshot.list_scans_with_feature(feature_name)
    column_count = snapshot.get_feature_rows(feature_name, scan_ids[:1]).n_features
    template = snapshot.read_template() if feature_set.is_on_template else None
    column_indices = feature_set.get_voxel_layout(column_count, template)
    points = column_indices.grid.compute_coordinates()
    if template is None:  # Maps in their own space have one column for each voxel.
        column_mask = _sample_mask(binary_mask, points).ravel()
    else:
        is_inside = _sample_mask(binary_mask, transform_to_mni(context, points.reshape(-1, 3)).reshape(points.shape))
        column_mask = np.isin(np.arange(column_count), column_indices.values[is_inside])
    return _check_mask_overlaps(column_mask, feature_name)


def _check_mask_overlaps(column_mask: np.ndarray, feature_name: str) -> np.ndarray:
    if not column_mask.any():
        raise MegamorphError(f"`mask` contains no voxel of {feature_name!r}. It may be too small, or in another space.")
    return column_mask


def _resolve_space(context: StudyContext, snapshot: Snapshot, name: str) -> tuple[Registration | None, Grid]:
    """Return a space's registration to the template (None for the template itself) and its grid."""
    match name.lower():
        case "template":
            return None, snapshot.read_template().grid
        case "mni":
            return get_mni_registration(context), snapshot.read_template().grid
    scan_id = snapshot.manifest.find_entry(name).scan_id
    if scan_id not in snapshot.list_completed_scans("register"):
        raise MegamorphError(f"The study has no current registration of scan {scan_id!r}. See `Study.status`.")
    return snapshot.get_scan_handle(scan_id).read_registration(), snapshot.get_original_grid(scan_id)


def _read_binary_mask(mask: ImageLike) -> Volume:
    """Threshold a probability map at 0.5, and any other image at 0."""
    image = read_volume(mask)
    is_probability = image.values.max() <= 1
    return Volume(image.values >= 0.5 if is_probability else image.values > 0, image.grid)


def _sample_mask(mask: Volume, points: np.ndarray) -> np.ndarray:
    """Return the nearest mask value at each point, and False outside the mask's field of view."""
    voxel_coordinates = transform_points(mask.grid.inverse_affine, points)
    indices = np.rint(voxel_coordinates).astype(int).clip(0, np.array(mask.grid.shape) - 1)
    is_inside: np.ndarray = mask.values[tuple(np.moveaxis(indices, -1, 0))] & mask.grid.contains_points(points)
    return is_inside
