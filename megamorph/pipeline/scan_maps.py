"""Images of one scan, computed on demand from its stored tissue maps and registration."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import nibabel as nib
import numpy as np

from megamorph._utils.types import Location
from megamorph.anatomy import TISSUES
from megamorph.anatomy.features.extraction import compute_feature_map
from megamorph.anatomy.morphometry.label_sampling import resample_labels
from megamorph.anatomy.morphometry.user_atlas import UserAtlas
from megamorph.anatomy.registration.nonlinear import Registration
from megamorph.anatomy.registration.template import Template
from megamorph.anatomy.registration.transforms import compute_coordinate_map, compute_deformation
from megamorph.exceptions import MegamorphError
from megamorph.geometry import Grid, Volume
from megamorph.geometry.interpolation import resample_scalar_volume, resample_volume
from megamorph.geometry.simd import pad_to_float4
from megamorph.io.images.header import DIFFERENT_FORMS_WARNING, compute_itk_correction, read_image_header
from megamorph.io.images.source import open_image
from megamorph.io.images.write import save_image, to_itk_displacement_field, to_nifti_image
from megamorph.io.paths import join_location
from megamorph.io.tables.identifiers import to_file_stem
from megamorph.pipeline.stages.measure import load_labelled_template
from megamorph.storage.arrays.images import ScanHandle, TemplateHandle
from megamorph.storage.parcellations import ParcellationHandle
from megamorph.storage.snapshot import Snapshot

_logger = logging.getLogger("megamorph")


def resample_tissue_maps(scan: ScanHandle, grid: Grid) -> dict[str, Volume]:
    """Return the tissue fractions, the intracranial mask and any hypointensities on a `grid` in the scan's world."""
    segmentation = scan.read_segmentation()
    channels = [segmentation.get_tissue_map(name).values for name in (*TISSUES, "mask")]
    values = resample_volume(Volume(pad_to_float4(np.stack(channels, axis=-1)), segmentation.maps.grid), grid).values
    tissue_maps = {name: Volume(values[..., channel], grid) for channel, name in enumerate(TISSUES)}
    tissue_maps["mask"] = Volume(values[..., len(TISSUES)] >= 0.5, grid)
    if (hypointensities := segmentation.hypointensities) is not None:
        fractions = Volume(hypointensities.values / np.float32(255), hypointensities.grid)
        tissue_maps["wmh"] = resample_scalar_volume(fractions, grid)
    return tissue_maps


def compute_template_map(name: str, scan: ScanHandle, template: TemplateHandle, fwhm_mm: float = 0) -> Volume:
    """Return the scan's "deformation", or its map of the feature `name`, on the template's grid."""
    if name == "deformation":
        return compute_deformation(scan.read_registration(), template.read())
    return compute_feature_map(name, scan.read_segmentation(), scan.read_registration(), template.read(), fwhm_mm)


def make_itk_transforms(
    template: Template, registration: Registration, grid: Grid, itk_correction: np.ndarray | None = None
) -> dict[str, nib.Nifti1Image]:
    """Return ITK displacement fields, named for the direction in which they resample images.

    `grid` and `itk_correction` are those of the image that was registered.
    """
    scan_positions = compute_coordinate_map(template, registration, None, template.grid)
    template_positions = compute_coordinate_map(template, None, registration, grid)
    return {
        "to_template": to_itk_displacement_field(scan_positions, input_correction=itk_correction),
        "from_template": to_itk_displacement_field(template_positions, output_correction=itk_correction),
    }


def find_itk_correction(snapshot: Snapshot, scan_id: str) -> np.ndarray | None:
    """Return the affine from a scan's world coordinates to those that ITK reads from its file, or None if equal."""
    status = snapshot.scan_statuses[scan_id]
    details = status.get_details("ingest")
    if "itk_correction" in details:
        return None if details["itk_correction"] is None else np.array(details["itk_correction"])
    if DIFFERENT_FORMS_WARNING not in details.get("notes", ()):
        return None
    try:  # A record of format 1 has no correction.
        with open_image(status.entry.files["path"]) as path:
            return compute_itk_correction(read_image_header(path), snapshot.get_original_grid(scan_id))
    except MegamorphError as error:
        _logger.warning("ITK may misplace the exports of %s, whose qform and sform differ: %s", scan_id, error)
        return None


def measure_regions(
    atlas: UserAtlas, mni_registration: Registration, template: TemplateHandle, scans: Sequence[ScanHandle]
) -> list[np.ndarray]:
    """Return, for each scan, the result of `UserAtlas.measure_scan`."""
    return [
        atlas.measure_scan(scan.read_segmentation(), scan.read_registration(), template.read(), mni_registration)
        for scan in scans
    ]


@dataclass(frozen=True)
class ImageExporter:
    """A picklable function that writes one kind of image for a scan. `template` is None for the tissue maps."""

    kind: str
    output_directory: Location
    template: TemplateHandle | None
    fwhm_mm: float
    parcellation: ParcellationHandle | None = None  # replaces the built-in labels

    def __call__(self, item: tuple[str, ScanHandle, Grid, np.ndarray | None]) -> list[str]:
        """Write the images of a scan, given its ID, its handle, and its file's grid and ITK correction."""
        scan_id, scan, original_grid, itk_correction = item
        paths = []
        for suffix, image in self._make_images(scan, original_grid, itk_correction).items():
            paths.append(join_location(self.output_directory, f"{to_file_stem(scan_id)}_{suffix}.nii.gz"))
            save_image(image, paths[-1])
        return paths

    def list_file_names(self, scan_id: str) -> list[str]:
        """Return the names of the files that a call writes for this scan."""
        suffixes = {"tissues": [*TISSUES, "mask"], "transforms": ["to_template", "from_template"]}
        return [f"{to_file_stem(scan_id)}_{suffix}.nii.gz" for suffix in suffixes.get(self.kind, [self.kind])]

    def _make_images(
        self, scan: ScanHandle, grid: Grid, itk_correction: np.ndarray | None
    ) -> dict[str, nib.Nifti1Image]:
        if self.template is None:
            return {
                name: to_nifti_image(volume, itk_correction)
                for name, volume in resample_tissue_maps(scan, grid).items()
            }
        if self.parcellation is not None:
            labels = self.parcellation.read_labels(scan)
            return {self.kind: to_nifti_image(resample_labels(labels, grid), itk_correction)}
        if self.kind == "labels":
            template = load_labelled_template(self.template)
            parcellation = template.parcellate_scan(scan.read_segmentation(), scan.read_registration())
            return {self.kind: to_nifti_image(resample_labels(parcellation.labels, grid), itk_correction)}
        if self.kind == "transforms":
            return make_itk_transforms(self.template.read(), scan.read_registration(), grid, itk_correction)
        return {self.kind: to_nifti_image(compute_template_map(self.kind, scan, self.template, self.fwhm_mm))}
