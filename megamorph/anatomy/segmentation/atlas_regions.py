"""Maps in MNI space of what the atlas expects where the intensity of a voxel is ambiguous."""

from functools import cache
from importlib.resources import files

import nibabel as nib
import numpy as np
from scipy import ndimage

from megamorph.anatomy.atlas import load_tissue_priors
from megamorph.geometry import Grid, Volume
from megamorph.geometry.smoothing import smooth_volume

# CerebrA's labels in the right hemisphere. Those of the left are larger by `_LABELS_PER_HEMISPHERE`.
_STRUCTURE_LABELS = {
    "ventricles": (41, 5, 29, 37),
    "brainstem": (11, 17),  # with the optic chiasm
    "ventral_diencephalon": (26,),
    "cerebellar_wm": (39,),
    "thalamus": (40,),
    "putamen": (21,),
    "pallidum": (27,),
    "caudate": (49,),
    "other_nuclei": (4, 48, 19, 25),  # accumbens, hippocampus, amygdala and basal forebrain
}
_LABELS_PER_HEMISPHERE = 51
# Grey matter that is nearly as bright as white matter. FreeSurfer too counts the ventral diencephalon as grey.
_BRIGHT_NUCLEI = ("thalamus", "putamen", "pallidum", "ventral_diencephalon")
# The distances from the atlas's grey matter over which its absence becomes certain. Cortex is registered less exactly.
_CORTEX_UNCERTAINTY_MM, _NUCLEUS_UNCERTAINTY_MM = (1.5, 5.0), (0.0, 2.0)
_CAUDATE_MARGIN_MM = (3.0, 0.0)


def apply_ramp(values: np.ndarray, zero_at: float, one_at: float) -> np.ndarray:
    """Map `values` linearly from `zero_at` and `one_at` to 0 and 1, and clip to that range."""
    return np.asarray(np.clip((values - float(zero_at)) / float(one_at - zero_at), 0, 1))


@cache
def _load_structures() -> dict[str, np.ndarray]:
    """Return the fraction of each structure in each voxel of the tissue priors."""
    image = nib.Nifti1Image.from_filename(str(files("megamorph.anatomy") / "cerebra" / "cerebra_dseg.nii.gz"))
    labels = np.asarray(image.dataobj).astype(np.uint8)
    structure_indices = np.zeros(256, np.uint8)
    for index, right_labels in enumerate(_STRUCTURE_LABELS.values(), start=1):
        structure_indices[np.add.outer(right_labels, [0, _LABELS_PER_HEMISPHERE])] = index
    structures, grid = structure_indices[labels], Grid(labels.shape, image.affine)
    fractions = {}
    for index, box in enumerate(ndimage.find_objects(structures), start=1):
        box_grid = grid.select_box([axis.start for axis in box], [axis.stop for axis in box]).add_border(3)
        mask = Volume(np.pad(structures[box] == index, 3).astype(np.float32), box_grid)
        fractions[list(_STRUCTURE_LABELS)[index - 1]] = smooth_volume(mask, 2.5, load_tissue_priors().grid).values
    return fractions


def _sum_structures(*names: str) -> np.ndarray:
    return np.asarray(np.sum([_load_structures()[name] for name in names], axis=0))


def _compute_distance(mask: np.ndarray) -> np.ndarray:
    """Return the distance in mm from the surface of `mask`, on the grid of the tissue priors, and 0 inside it."""
    spacing = load_tissue_priors().grid.voxel_mm
    (box,) = ndimage.find_objects(ndimage.maximum_filter(mask, 13).astype(np.uint8))
    distance = np.full(mask.shape, 12, np.float32)
    distance[box] = ndimage.distance_transform_edt(~mask[box], spacing)
    return np.asarray((distance - spacing[0] / 2).clip(0), np.float32)


@cache
def compute_tissue_evidence() -> Volume:
    """Return the weights with which the atlas assigns a voxel of grey-matter intensity to CSF, grey or white matter.

    All three are small where registration is too inexact to decide. The fourth channel is the ventricles.
    """
    priors, structures = load_tissue_priors(), _load_structures()
    csf, gm, _, _ = np.moveaxis(priors.values, -1, 0)
    ventricles = structures["ventricles"]
    nuclei = _sum_structures(*_BRIGHT_NUCLEI, "caudate", "other_nuclei")
    # The atlas's own grey-matter map includes partial volume around the ventricles, and much of the brainstem.
    ventricle_distance = _compute_distance(ventricles > 0.5)
    brainstem_distance = _compute_distance(structures["brainstem"] > 0.5)
    nucleus_distance = _compute_distance(nuclei > 0.5)
    is_cortex = (gm > 0.5) & (ventricle_distance > 4) & (brainstem_distance > 1.5) & (nucleus_distance > 2)
    cortex_distance = _compute_distance(is_cortex)
    # The body of the caudate is thinner than the registration's error, and would be outvoted by its surroundings.
    near_caudate = apply_ramp(_compute_distance(structures["caudate"] > 0.3), *_CAUDATE_MARGIN_MM)
    gm_weight = np.maximum.reduce([apply_ramp(cortex_distance, 3, 0), nuclei, near_caudate * (1 - ventricles)])
    other_weight = apply_ramp(cortex_distance, *_CORTEX_UNCERTAINTY_MM)
    other_weight *= apply_ramp(nucleus_distance, *_NUCLEUS_UNCERTAINTY_MM)
    other_weight = np.maximum(other_weight, np.maximum(structures["brainstem"], ventricles))
    csf_share = apply_ramp(csf, 0.3, 0.7) * (1 - structures["brainstem"])
    channels = [other_weight * csf_share, gm_weight, other_weight * (1 - csf_share) * (1 - near_caudate), ventricles]
    return Volume(np.stack(channels, -1, dtype=np.float32), priors.grid)


@cache
def compute_nucleus_priors() -> Volume:
    """Return the smoothed masks of `_BRIGHT_NUCLEI` as four channels."""
    grid = load_tissue_priors().grid
    masks = [smooth_volume(Volume(_load_structures()[name], grid), 4).values for name in _BRIGHT_NUCLEI]
    return Volume(np.stack(masks, -1, dtype=np.float32), grid)


@cache
def compute_special_regions() -> Volume:
    """Return three soft masks and a distance map.

    0. The subarachnoid space, where a voxel as bright as white matter is fat, marrow or a vessel.
    1. The cerebrum away from the thalamus and the pallidum, where dark white matter is abnormal.
    2. Brain tissue that is far enough from CSF for any normal brain to have tissue there.
    3. The signed distance to the brain.
    """
    priors, structures = load_tissue_priors(), _load_structures()
    csf, _, wm, brain_distance = np.moveaxis(priors.values, -1, 0)
    cisterns = apply_ramp(csf, 0.3, 0.5) * apply_ramp(_compute_distance(structures["ventricles"] > 0.5), 2, 4)
    rim = np.maximum(apply_ramp(brain_distance, -2.5, -1), cisterns) * apply_ramp(_compute_distance(wm > 0.5), 1, 3)
    is_excluded = _sum_structures("brainstem", "ventral_diencephalon", "cerebellar_wm", "thalamus", "pallidum") > 0.3
    cerebrum = apply_ramp(_compute_distance(is_excluded), 3, 5)
    firm_tissue = apply_ramp(smooth_volume(Volume(csf, priors.grid), 6).values, 0.3, 0.15)
    return Volume(np.stack([rim, cerebrum, firm_tissue, brain_distance], -1, dtype=np.float32), priors.grid)
