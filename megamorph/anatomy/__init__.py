"""Image processing of individual scans, in memory: segmentation, registration, features and quality control."""

from megamorph.exceptions import MegamorphError

# Increment this whenever a change alters segmentations, so that the features of two versions are never mixed.
METHOD_VERSION = 2
TISSUES = ("gm", "wm", "csf")
_VOXEL_RANGE_MM = (1, 8)


def check_voxel_size(voxel_mm: float) -> None:
    """Raise MegamorphError unless `voxel_mm` is a supported voxel size for a template."""
    min_mm, max_mm = _VOXEL_RANGE_MM
    if not min_mm <= voxel_mm <= max_mm:
        raise MegamorphError(f"The voxel size must be {min_mm} to {max_mm} mm, but `voxel` is {voxel_mm:g}.")


def warm_up() -> None:
    """Compile the Numba kernels of every stage, or load them from the cache, by processing a low-resolution atlas."""
    # Imported here, because commands that only read this module's constants must not load Numba.
    import numpy as np

    from megamorph.anatomy.atlas import load_atlas_map
    from megamorph.anatomy.morphometry.measures import LabelledTemplate
    from megamorph.anatomy.registration.nonlinear import Registration
    from megamorph.anatomy.registration.template import (
        compute_template_contribution,
        initialize_template,
        update_template,
    )
    from megamorph.anatomy.segmentation.tissue_maps import segment_scan

    segmentation = segment_scan(load_atlas_map("T1w").subsample_to_spacing(4))
    # Both signatures are needed: at 4 mm the kernels read uint8 maps, and at 8 mm float32 block averages.
    for voxel_mm in (4, 8):
        template = initialize_template(voxel_mm)
        _, sums = compute_template_contribution(segmentation, template, None)
        compute_template_contribution(segmentation, update_template(template, sums), None)
    registration = Registration(np.zeros((8, 8, 8, 3), np.float32), segmentation.affine, {})
    LabelledTemplate(template, registration).measure_scan(segmentation, registration)
