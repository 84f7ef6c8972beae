"""The bundled label atlas: CerebrA, completed and registered to the asymmetric ICBM152, with 1 mm voxels.

`scripts/build_label_atlas.py` derives the files.
"""

from functools import cache
from importlib.resources import files

import nibabel as nib
import numpy as np

from megamorph.geometry import Grid, Volume


def load_label_atlas() -> Volume:
    """Return the labels of `STRUCTURE_NAMES` in MNI space. Only the CSF outside the ventricles has none."""
    return _load_image("labels")


def load_territory_atlas() -> Volume:
    """Return the labels of the cortex and the hindbrain, extended to wherever a scan's grey matter may reach."""
    return _load_image("territories")


def load_subcortical_image() -> Volume:
    """Return the T1 image around the nuclei and ventricles, encoded like the intensity channel of a segmentation."""
    return _load_image("subcortical_T1w")


@cache
def _load_image(name: str) -> Volume:
    image = nib.Nifti1Image.from_filename(str(files("megamorph.anatomy") / "cerebra" / f"{name}.nii.gz"))
    values = np.ascontiguousarray(image.dataobj)
    values.setflags(write=False)
    return Volume(values, Grid(values.shape, image.affine))
