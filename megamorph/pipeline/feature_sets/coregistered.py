"""Feature sets of images in each participant's own space, such as PET or FA."""

from typing import TYPE_CHECKING, override

import numpy as np

from megamorph.exceptions import ScanError
from megamorph.geometry import Volume
from megamorph.io.images.read import read_volume
from megamorph.pipeline.feature_sets.base import FileFeatureSet, TemplateMapFeatureSet
from megamorph.storage.feature_sets import FeatureSetDescription

if TYPE_CHECKING:  # Loads Numba.
    from megamorph.pipeline.scan_processing import RegisteredScan

DEFAULT_FWHM_MM = 8.0


class CoregisteredFeatureSet(FileFeatureSet, TemplateMapFeatureSet):
    """Images that are aligned to the row's T1 scan and warped to the template with it.

    The description has `width_mm`, the FWHM of the smoothing, and `quantitative`, which keeps the intensity scale.
    """

    kind = "images"
    requires_registration = True

    @classmethod
    def describe_settings(cls, *, fwhm_mm: float | None, quantitative: bool) -> FeatureSetDescription:
        return {"kind": cls.kind, "width_mm": fwhm_mm or DEFAULT_FWHM_MM, "quantitative": quantitative}

    @override
    def compute_vector(self, value: str, orientation: str | None, scan: RegisteredScan | None = None) -> np.ndarray:
        if scan is None:
            raise ScanError("there is no registered T1 scan to align the image to")
        from megamorph.anatomy.registration.coregistration import compute_coregistered_vector  # Loads Numba.

        image = read_volume(value, orientation)
        image = Volume(image.values.astype(np.float32), image.grid)
        fwhm_mm, is_quantitative = self.description["width_mm"], self.description["quantitative"]
        try:
            return compute_coregistered_vector(
                image, scan.segmentation, scan.registration, scan.template, fwhm_mm, quantitative=is_quantitative
            )
        except ScanError as error:
            raise ScanError(f"{value}: {error}") from None
