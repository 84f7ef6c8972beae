"""Derive the bundled label atlas in megamorph/anatomy/cerebra from CerebrA and ICBM152.

    python scripts/build_label_atlas.py

CerebrA was drawn on the symmetric ICBM152, of which nilearn ships the T1 image and tissue maps at 1 mm. The labels are
completed there, and then warped to the asymmetric ICBM152 that defines MNI space in megamorph. No other data is used.
"""

from pathlib import Path

import nibabel as nib
import numpy as np
from nilearn import datasets
from scipy import ndimage

from megamorph.anatomy.atlas import load_atlas_map, make_atlas_grid
from megamorph.anatomy.morphometry.labels import CORTICAL_REGIONS, RIGHT_LABELS, Structure
from megamorph.anatomy.multiresolution import ResolutionLevel, get_registration_mask
from megamorph.geometry import Grid, Volume
from megamorph.geometry.displacement import displace_points
from megamorph.geometry.grid import transform_points
from megamorph.geometry.interpolation import resample_scalar_volume
from megamorph.geometry.lddmm.data_term import DataTerm, MovingImage
from megamorph.geometry.lddmm.fold_correction import correct_folds
from megamorph.geometry.lddmm.regularizer import Regularizer
from megamorph.geometry.simd import pad_to_float4
from megamorph.geometry.smoothing import smooth_volume

DIRECTORY = Path(__file__).parents[1] / "megamorph" / "anatomy" / "cerebra"
OUTPUT_GRID = Grid.from_center((159, 195, 171), 1, (0, -17, 7))
SUBCORTICAL_GRID = Grid.from_center((100, 130, 88), 1, (0.5, -20.5, -2.5))

# FreeSurfer's left label for each of CerebrA's labels 1 to 51. As in FreeSurfer, the vermis is cerebellar cortex.
LEFT_LABELS = (
    *(1027, 8, 1009, 26, 5, 1021, 1012, 1026, 1029, 1008, 16, 1013, 1022, 1034, 1014, 1017, 85),
    *(1016, 18, 8, 12, 1020, 1035, 1007, 865, 28, 13, 1015, 14, 1002, 1025, 1018, 1010, 1011),
    *(1024, 1006, 15, 1028, 7, 10, 4, 1003, 1005, 1019, 1030, 8, 1023, 17, 11, 8, 1031),
)
CEREBELLUM = (Structure.CEREBELLAR_WHITE_MATTER, Structure.CEREBELLAR_CORTEX)
VENTRICLES = (
    Structure.LATERAL_VENTRICLE,
    Structure.INFERIOR_LATERAL_VENTRICLE,
    Structure.THIRD_VENTRICLE,
    Structure.FOURTH_VENTRICLE,
)
PERIVENTRICULAR_NUCLEI = (Structure.CAUDATE, Structure.ACCUMBENS, Structure.THALAMUS, Structure.VENTRAL_DIENCEPHALON)
MIN_FRAGMENT_VOXEL_COUNT = 30
MAX_EXTENSION_MM = 4  # grey matter that is further from any label is the pituitary or pineal gland, or a sinus
# The intensities of CSF, grey and white matter, and the maximum, in a segmentation's intensity channel.
TISSUE_INTENSITIES = (0, 0.467, 0.8, 1)
LEVELS = (
    ResolutionLevel(image_mm=3, mesh_mm=6, regularization=(4, 1), time_step_count=4, iteration_count=8),
    ResolutionLevel(image_mm=2, mesh_mm=3, regularization=(1, 0.5), time_step_count=4, iteration_count=12),
)
REGULARIZER = Regularizer(absolute=1e-4, membrane=0.01, bending=0.05, volume=0)


def standardize_intensities(t1: np.ndarray, gm: np.ndarray, wm: np.ndarray, is_csf: np.ndarray) -> np.ndarray:
    csf_level, gm_level, wm_level = (np.median(t1[mask]) for mask in (is_csf, gm > 0.9, wm > 0.9))
    knots = [csf_level, gm_level, wm_level, wm_level + 0.6 * (wm_level - gm_level)]
    return np.asarray(np.interp(t1, knots, TISSUE_INTENSITIES), np.float32)


def read_symmetric_atlas() -> tuple[Volume, Volume]:
    """Return CerebrA with left labels on both sides, and the grey matter, white matter and intensity on its grid."""
    image = nib.Nifti1Image.from_filename(str(DIRECTORY / "cerebra_dseg.nii.gz"))
    labels = np.array([0, *LEFT_LABELS, *LEFT_LABELS], np.uint16)[np.asarray(image.dataobj)]
    grid, channels = Grid(labels.shape, image.affine), []
    for load in (datasets.load_mni152_gm_template, datasets.load_mni152_wm_template, datasets.load_mni152_template):
        image = load(resolution=1)
        values = np.ascontiguousarray(image.get_fdata(dtype=np.float32))
        channels.append(resample_scalar_volume(Volume(values, Grid(values.shape, image.affine)), grid).values)
    gm, wm, t1 = channels
    is_csf = ndimage.binary_erosion(labels == Structure.LATERAL_VENTRICLE, iterations=2)
    maps = np.stack([gm, wm, standardize_intensities(t1, gm, wm, is_csf)], axis=-1)
    return Volume(labels, grid), Volume(pad_to_float4(maps), grid)


def find_nearest_labels(labels: np.ndarray, is_source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the label of the nearest voxel in `is_source`, and the distance to it in voxels."""
    distances, indices = ndimage.distance_transform_edt(~is_source, return_indices=True)
    return labels[tuple(indices)], distances


def remove_fragments(labels: np.ndarray) -> np.ndarray:
    labels = labels.copy()
    for label, box in enumerate(ndimage.find_objects(labels), start=1):
        if box is not None and label not in VENTRICLES:
            components, _ = ndimage.label(labels[box] == label)
            is_small = np.bincount(components.ravel())[components] < MIN_FRAGMENT_VOXEL_COUNT
            labels[box][is_small & (components > 0)] = 0
    return labels


def complete_labels(labels: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Label the grey matter, white matter and ventricles that CerebrA leaves out."""
    labels, (gm, wm, intensities, _) = remove_fragments(labels), np.moveaxis(maps, -1, 0)
    is_tissue, middle = gm + wm > 0.5, len(labels) // 2
    # CerebrA was mirrored, and has almost no labels in the mid-sagittal plane.
    labels[middle] = np.where((labels[middle] == 0) & is_tissue[middle], labels[middle + 1], labels[middle])
    nearest, distances = find_nearest_labels(labels, labels > 0)
    ventricles, ventricle_distances = find_nearest_labels(labels, np.isin(labels, VENTRICLES))
    nuclei, nucleus_distances = find_nearest_labels(labels, np.isin(labels, PERIVENTRICULAR_NUCLEI))
    cortex, cortex_distances = find_nearest_labels(labels, np.isin(labels, CORTICAL_REGIONS))
    is_hindbrain = np.isin(nearest, (*CEREBELLUM, Structure.BRAINSTEM))
    is_cortical = np.isin(nearest, (*CORTICAL_REGIONS, Structure.HIPPOCAMPUS, Structure.AMYGDALA))
    is_gm, is_ventricle_wall = is_tissue & (gm > wm), ventricle_distances <= 1.5
    # The first rule that applies labels a voxel. The rest of the tissue is the claustrum, the septum and cell bridges.
    rules = [
        (labels > 0, labels),
        (is_ventricle_wall & (intensities < TISSUE_INTENSITIES[1] / 2), ventricles),
        (is_ventricle_wall & (nucleus_distances <= 1) & (intensities < np.mean(TISSUE_INTENSITIES[1:3])), nuclei),
        (is_tissue & is_hindbrain & (distances <= MAX_EXTENSION_MM), nearest),
        (is_gm & is_cortical & (cortex_distances <= MAX_EXTENSION_MM) & (ventricle_distances > 3), cortex),
        (is_gm & (nearest == Structure.BASAL_FOREBRAIN) & (distances <= MAX_EXTENSION_MM), nearest),
        (is_tissue & (ndimage.distance_transform_edt(wm < 0.5) <= 2), Structure.CEREBRAL_WHITE_MATTER),
        (is_gm & is_cortical & (cortex_distances <= 2 * MAX_EXTENSION_MM), cortex),
        (is_tissue & (distances <= MAX_EXTENSION_MM), Structure.CEREBRAL_WHITE_MATTER),
    ]
    return np.select(*zip(*rules, strict=True)).astype(np.uint16)


def extend_labels(labels: np.ndarray) -> np.ndarray:
    """Return the territories: the labels of the cortex and the hindbrain, extended into everything around them."""
    is_wm = labels == Structure.CEREBRAL_WHITE_MATTER
    nearest, distances = find_nearest_labels(labels, (labels > 0) & ~is_wm)
    cortex, _ = find_nearest_labels(labels, np.isin(labels, CORTICAL_REGIONS))
    is_cortical, is_near = np.isin(nearest, CORTICAL_REGIONS), distances <= MAX_EXTENSION_MM
    rules = [
        (is_wm & ~is_cortical, labels),
        (is_cortical | np.isin(nearest, CEREBELLUM), nearest),
        (is_near & np.isin(nearest, (Structure.BRAINSTEM, Structure.FOURTH_VENTRICLE)), nearest),
        (is_near, cortex),
    ]
    return np.select(*zip(*rules, strict=True)).astype(np.uint16)


def assign_sides(labels: np.ndarray, grid: Grid) -> np.ndarray:
    to_right = np.arange(max(RIGHT_LABELS) + 1, dtype=np.uint16)
    to_right[list(RIGHT_LABELS)] = list(RIGHT_LABELS.values())
    x = grid.compute_coordinates()[..., 0]
    # The voxels of the mid-sagittal plane alternate, so that neither side is larger.
    is_right = (x > 0) | (x == 0) & (np.indices(grid.shape).sum(axis=0) % 2 == 0)
    return np.where(is_right, to_right[labels], labels)


def register_symmetric_maps(maps: Volume) -> Volume:
    """Return the displacement field from the asymmetric atlas to the symmetric one."""
    gm, wm, csf, t1, mask = (load_atlas_map(name) for name in ("gm", "wm", "csf", "T1w", "brain_mask"))
    intensities = standardize_intensities(t1.values, gm.values, wm.values, csf.values > 0.95)
    channels = np.stack([gm.values, wm.values, intensities], axis=-1) * mask.values[..., None]
    fixed = Volume(pad_to_float4(channels), t1.grid)
    # The smoothing gives both images the resolution of the 2 mm one.
    moving, velocity = MovingImage(smooth_volume(maps, 2.2), make_atlas_grid(2)), None
    for level in LEVELS:
        grid = level.make_image_grid(2)
        fixed_image, weights = smooth_volume(fixed, level.image_mm, grid), np.array([0.5, 0.5, 2, 0])
        data_term = DataTerm(fixed_image, get_registration_mask(grid), weights, level.make_velocity_mesh(2))
        velocity = level.refine_velocity(data_term, moving, REGULARIZER, velocity)
    assert velocity is not None
    return correct_folds(velocity, REGULARIZER, LEVELS[-1].time_step_count)[1]


def compute_source_voxels(displacement: Volume, source_grid: Grid, grid: Grid) -> np.ndarray:
    """Return the coordinates in `source_grid` of each voxel of `grid`, with shape (3, X, Y, Z)."""
    points = displace_points(displacement, pad_to_float4(grid.compute_coordinates()))[..., :3]
    return np.moveaxis(transform_points(source_grid.inverse_affine, points), -1, 0)


def interpolate_labels(labels: np.ndarray, voxels: np.ndarray) -> np.ndarray:
    """Return the label with the greatest trilinear weight at each of `voxels`, which preserves smooth outlines."""
    origins = np.floor(voxels).astype(np.int16)
    corner_labels, corner_weights = [], []
    for offset in np.ndindex(2, 2, 2):
        corners = origins + np.reshape(offset, (3, 1, 1, 1)).astype(np.int16)
        corner_labels.append(
            labels[tuple(axis.clip(0, size - 1) for axis, size in zip(corners, labels.shape, strict=True))]
        )
        corner_weights.append((1 - np.abs(voxels - corners)).prod(axis=0))
    candidates, weights = np.stack(corner_labels), np.stack(corner_weights)
    scores = np.stack([(weights * (candidates == candidate)).sum(axis=0) for candidate in candidates])
    return np.asarray(np.take_along_axis(candidates, scores.argmax(axis=0)[None], axis=0)[0])


def write_image(name: str, values: np.ndarray, grid: Grid) -> None:
    image = nib.Nifti1Image(values, grid.affine)
    image.set_sform(grid.affine, "mni")
    image.header.set_xyzt_units("mm")
    image.to_filename(DIRECTORY / f"{name}.nii.gz")


def main() -> None:
    cerebra, maps = read_symmetric_atlas()
    labels = complete_labels(cerebra.values, maps.values)
    displacement = register_symmetric_maps(maps)
    voxels = compute_source_voxels(displacement, cerebra.grid, OUTPUT_GRID)
    for name, values in (("labels", labels), ("territories", extend_labels(labels))):
        write_image(name, interpolate_labels(assign_sides(values, cerebra.grid), voxels), OUTPUT_GRID)
    voxels = compute_source_voxels(displacement, cerebra.grid, SUBCORTICAL_GRID)
    intensities = ndimage.map_coordinates(maps.values[..., 2], voxels, order=3)
    write_image("subcortical_T1w", np.rint(255 * intensities.clip(0, 1)).astype(np.uint8), SUBCORTICAL_GRID)


if __name__ == "__main__":
    main()
