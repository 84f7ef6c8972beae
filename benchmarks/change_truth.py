"""The fraction of a planted annual shrinkage that `change` recovers in real brains, which have realistic texture.

Each MICCAI scan is resampled into two visits with independent poses and noise. At the second visit, a sphere in the
left temporal lobe has contracted. The mirrored sphere on the right has not, and measures the noise.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
import pandas as pd
from measurement import print_table
from scipy import ndimage
from scipy.spatial.transform import Rotation
from study_utils import run_image_stages

from megamorph import Study
from megamorph.anatomy.registration.transforms import compute_coordinate_map
from megamorph.anatomy.segmentation.tissue_maps import segment_scan
from megamorph.geometry import Grid, Volume
from megamorph.geometry.grid import transform_points
from megamorph.geometry.interpolation import resample_scalar_volume
from megamorph.geometry.simd import pad_to_float4
from megamorph.io.datasets.discovery import discover_scans
from megamorph.io.images.read import read_scan
from megamorph.io.images.write import to_nifti_image
from megamorph.simulate import Region
from megamorph.simulate.head import invert_shrinkage

INTERVAL_YEARS = 2
ANNUAL_LOSS = 0.02
RADIUS_MM = 22
MNI_CENTERS = np.array([[-46.0, -14, -16], [46, -14, -16]])


class PlantedRegions(NamedTuple):
    """Two regions in the world coordinates of the source scan, and the affine map to those from the baseline visit."""

    baseline_pose: np.ndarray
    atrophy: Region
    control: Region


def simulate_visit(scan: Volume, region: Region, years: float, rng: np.random.Generator) -> tuple[Volume, np.ndarray]:
    """Return the scan after `years` of shrinkage in `region`, and the affine map from its world to that of `scan`."""
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_rotvec(rng.normal(0, 2, 3), degrees=True).as_matrix()
    pose[:3, 3] = scan.grid.center - pose[:3, :3] @ scan.grid.center + rng.normal(0, 1, 3)
    points = pad_to_float4(scan.grid.apply_affine(pose).compute_coordinates())
    points = invert_shrinkage(points, (region, 1 - (1 - ANNUAL_LOSS) ** years))
    voxel_coordinates = np.moveaxis(transform_points(scan.grid.inverse_affine, points[..., :3]), -1, 0)
    values = ndimage.map_coordinates(scan.values, voxel_coordinates)
    white_intensity = np.percentile(scan.values[scan.values > 0], 80)
    values += (values > 0.05 * white_intensity) * rng.normal(0, 0.02 * white_intensity, values.shape)
    return Volume(values.clip(0), scan.grid), pose


def measure_rates(study: Study, directory: Path, participant_id: str, regions: PlantedRegions) -> dict[str, float]:
    """Return the participant's mean rate of change in the brain tissue of each region."""
    rate_image = nib.load(directory / f"people/{participant_id}_change.nii.gz")
    snapshot, grid = study.context.read_snapshot(), Grid(rate_image.shape, rate_image.affine)
    template = snapshot.read_template()
    registration = snapshot.get_scan_handle(f"{participant_id}_0").read_registration()
    points = transform_points(regions.baseline_pose, compute_coordinate_map(template, registration, None, grid).values)
    gray, white = (resample_scalar_volume(template.get_tissue_map(name), grid).values for name in ("gm", "wm"))
    atrophy_distance_mm = regions.atrophy.compute_signed_distance(points)
    masks = {
        "the sphere's tissue": atrophy_distance_mm < 0,
        "its core, 5 mm inside": atrophy_distance_mm < -5,
        "the opposite hemisphere": regions.control.contains(points),
    }
    return {name: rate_image.get_fdata()[mask & (gray + white > 0.5)].mean() for name, mask in masks.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, default=12)
    options = parser.parse_args()

    rng, rows, regions_by_participant = np.random.default_rng(0), [], {}
    scans = discover_scans(Path(os.environ["MEGAMORPH_DATA"], "miccai/participants.tsv")).frame[: options.people]
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for participant_id, path in zip(scans.index, scans["path"], strict=True):
            scan = read_scan(path).volume
            centers = transform_points(segment_scan(scan).affine, MNI_CENTERS)
            atrophy_region, control_region = (Region(tuple(center), RADIUS_MM) for center in centers)
            poses = {}
            for years in (INTERVAL_YEARS, 0):
                image, poses[years] = simulate_visit(scan, atrophy_region, years, rng)
                file_name = f"{participant_id}_{years}.nii"
                to_nifti_image(image).to_filename(directory / file_name)
                rows.append({"participant_id": participant_id, "session_id": years, "t": years, "path": file_name})
            regions_by_participant[participant_id] = PlantedRegions(poses[0], atrophy_region, control_region)
        pd.DataFrame(rows).to_csv(directory / "visits.csv", index=False)
        study = Study(directory / "study.zarr")
        with study.computing():
            study.ingest(directory / "visits.csv")
            run_image_stages(study)
            study.change(out=directory, time="t")
        rates = pd.DataFrame(measure_rates(study, directory, *item) for item in regions_by_participant.items())
    print_table(
        f"Percent per year, where {100 * np.log(1 - ANNUAL_LOSS):.2f} was planted",
        [{"region": name, "mean": values.mean(), "std": values.std()} for name, values in rates.items()],
    )


if __name__ == "__main__":
    main()
