"""Accuracy, repeatability and speed of cortical thickness.

    python benchmarks/thickness.py phantoms
    python benchmarks/thickness.py agreement STUDY DATA/thickness/freesurfer.tsv [--rescans DATA/miccai/rescans.tsv]
    python benchmarks/thickness.py resolution STUDY ID [ID ...]
    python benchmarks/thickness.py speed STUDY ID [--peer PEERS/bin/python]

A study needs its `register` stage, and the IDs of a rescan are the names of its files. The peer's environment needs
`cat-surf`. The method's constants were chosen on the odd rows of the reference, counting from 1 within each study.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measurement import measure_cpu_time, print_table, run_command

from megamorph import Study
from megamorph.anatomy.morphometry.labels import CORTICAL_REGIONS, STRUCTURE_NAMES
from megamorph.anatomy.morphometry.parcellation import Parcellation, parcellate_scan
from megamorph.anatomy.morphometry.surfaces import SurfaceMeasures, make_template_surfaces, measure_surfaces
from megamorph.anatomy.morphometry.thickness import measure_cortex
from megamorph.anatomy.registration.nonlinear import Registration, register_to_template
from megamorph.anatomy.segmentation.tissue_maps import Segmentation, segment_scan
from megamorph.geometry import Volume
from megamorph.simulate import Scanner
from megamorph.simulate.folded_cortex import estimate_fractions, measure_phantom_thickness, simulate_folded_cortex
from megamorph.workflows.spaces import get_mni_registration

COLUMNS = [f"{STRUCTURE_NAMES[label].removeprefix('ctx-').replace('-', '_')}_thickness" for label in CORTICAL_REGIONS]
PHANTOM_BLUR_FWHM_MM = 1.2
THINNING_MM = 0.2
PEER_CODE = """
import sys, time, cat_surf, numpy as np
arrays = np.load(sys.argv[1])
start = time.process_time()
cat_surf.vol_thickness_pbt(arrays["labels"], arrays["voxel_mm"])
print(time.process_time() - start)
"""


class ScanMeasurer:
    """The steps from a registered scan to its measures, with the template of one study."""

    def __init__(self, study_path: Path) -> None:
        context = Study(study_path).context
        self.snapshot, self.mni_registration = context.read_snapshot(), get_mni_registration(context)
        self.template = self.snapshot.read_template()
        self.surfaces = make_template_surfaces(self.template, self.mni_registration)

    def read_scan(self, scan_id: str) -> tuple[Segmentation, Registration]:
        scan = self.snapshot.get_scan_handle(scan_id)
        return scan.read_segmentation(), scan.read_registration()

    def parcellate_scan(self, segmentation: Segmentation, registration: Registration) -> Parcellation:
        return parcellate_scan(segmentation, registration, self.template, self.mni_registration)

    def measure_scan(self, segmentation: Segmentation, registration: Registration) -> SurfaceMeasures:
        parcellation = self.parcellate_scan(segmentation, registration)
        return measure_surfaces(segmentation, registration, self.template, parcellation, self.surfaces)


def measure_phantom_error(thickness_mm: float, gap_mm: float, voxel_mm: float = 1) -> tuple[float, float]:
    """Return the bias and the mean absolute error."""
    truth = simulate_folded_cortex(thickness_mm, gap_mm=gap_mm, voxel_mm=voxel_mm, blur_fwhm_mm=PHANTOM_BLUR_FWHM_MM)
    thickness, weights = measure_phantom_thickness(estimate_fractions(truth, Scanner()))
    errors = thickness - thickness_mm
    return float(np.average(errors, weights=weights)), float(np.average(np.abs(errors), weights=weights))


def score_phantoms() -> None:
    rows = []
    for thickness_mm in (1.5, 2.5, 4):
        thinned_mm, opening_mm = thickness_mm - THINNING_MM, 2 * THINNING_MM
        bias, error = measure_phantom_error(thickness_mm, 0)
        open_bias, open_error = measure_phantom_error(thickness_mm, 1)
        bias_changes = {
            "touching": bias - measure_phantom_error(thinned_mm, 0)[0],
            "open": open_bias - measure_phantom_error(thinned_mm, 1 + opening_mm)[0],
            "opening": bias - measure_phantom_error(thinned_mm, opening_mm)[0],
        }
        rows.append(
            {"thickness": thickness_mm, "bias": bias, "error": error, "error, open": open_error}
            | {"bias at 2 mm": measure_phantom_error(thickness_mm, 0, 2)[0]}
            | {f"thinning, {name}": THINNING_MM + change for name, change in bias_changes.items()}
        )
    print_table(f"Folded phantoms whose banks touch or are 1 mm apart, and a thinning of {THINNING_MM} (mm)", rows)


def score_agreement(measurer: ScanMeasurer, reference_path: Path, rescans_path: Path | None) -> None:
    scan_ids = measurer.snapshot.list_completed_scans("register")
    values = [measurer.measure_scan(*measurer.read_scan(scan_id)).regional_thickness for scan_id in scan_ids]
    actual = pd.DataFrame(values, scan_ids, COLUMNS)
    reference = pd.read_csv(reference_path, sep="\t", index_col=0, dtype={"participant_id": str})[COLUMNS]
    reference = reference[reference.index.isin(scan_ids)]
    rows = []
    for name, expected in {"tuning": reference[::2], "confirmation": reference[1::2], "all": reference}.items():
        subset = actual.loc[expected.index]
        rows.append(
            {
                "half": name,
                "scans": len(subset),
                "missing values": subset.isna().sum(axis=None),
                "r of the mean": subset.mean(axis=1).corr(expected.mean(axis=1)),
                "median regional r": subset.corrwith(expected).median(),
                "r across regions": subset.mean().corr(expected.mean()),
                "difference (mm)": (subset - expected).mean(axis=None),
            }
        )
    print_table(f"Agreement with {reference_path.name}", rows)
    if rescans_path:
        rows = []
        for participant_id, paths in pd.read_csv(rescans_path, sep="\t").groupby("participant_id")["path"]:
            first, second = (actual.loc[Path(path).name.split(".")[0]] for path in paths)
            difference = (200 * (first - second).abs() / (first + second)).mean()
            rows.append({"participant": participant_id, "mean absolute regional difference (%)": difference})
        print_table("Rescans", rows)


def average_voxel_pairs(scan: Volume) -> Volume:
    shape = np.array(scan.grid.shape) // 2
    even = scan.crop_to_box(0 * shape, 2 * shape)
    return Volume(
        even.values.reshape(shape[0], 2, shape[1], 2, shape[2], 2).mean((1, 3, 5)), even.grid.with_shape(shape)
    )


def score_resolution(measurer: ScanMeasurer, scan_ids: list[str]) -> None:
    rows = []
    for scan_id in scan_ids:
        scan = measurer.snapshot.get_scan_handle(scan_id).read_images().t1
        row: dict[str, object] = {"scan": scan_id}
        row["1 mm"] = expected = measurer.measure_scan(*measurer.read_scan(scan_id)).regional_thickness.mean()
        for name, reduced in {
            "averaged": average_voxel_pairs(scan),
            "subsampled": scan.subsample_to_spacing(2),
        }.items():
            segmentation = segment_scan(reduced)
            measures = measurer.measure_scan(segmentation, register_to_template(segmentation, measurer.template))
            row[f"change, {name} to 2 mm"] = measures.regional_thickness.mean() - expected
        rows.append(row)
    print_table("Mean thickness (mm)", rows)


def measure_speed(measurer: ScanMeasurer, scan_id: str, peer_python: Path | None) -> None:
    segmentation, registration = measurer.read_scan(scan_id)
    measurer.measure_scan(segmentation, registration)  # Loads the kernels and the atlas.
    maps, labels = segmentation.maps, measurer.parcellate_scan(segmentation, registration).labels.values
    seconds = {
        "parcellation and all measures": measure_cpu_time(lambda: measurer.measure_scan(segmentation, registration))[1],
        "thickness": measure_cpu_time(lambda: measure_cortex(maps, labels))[1],
    }
    if peer_python:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "maps.npz")
            # The peer's encoding is 1 for CSF, 2 for grey matter and 3 for white matter.
            np.savez(path, labels=maps.values[..., :3] @ np.float32([2, 3, 1]) / 255, voxel_mm=maps.grid.voxel_mm)
            seconds["vol_thickness_pbt"] = float(run_command(peer_python, "-c", PEER_CODE, path).stdout.split()[-1])
    print_table(f"CPU seconds for scan {scan_id}", [seconds])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("phantoms")
    agreement, resolution, speed = (parts.add_parser(name) for name in ("agreement", "resolution", "speed"))
    for part in (agreement, resolution, speed):
        part.add_argument("study", type=Path)
    agreement.add_argument("reference", type=Path)
    agreement.add_argument("--rescans", type=Path)
    resolution.add_argument("scan_ids", nargs="+")
    speed.add_argument("scan_id")
    speed.add_argument("--peer", type=Path)
    arguments = parser.parse_args()
    match arguments.part:
        case "phantoms":
            score_phantoms()
        case "agreement":
            score_agreement(ScanMeasurer(arguments.study), arguments.reference, arguments.rescans)
        case "resolution":
            score_resolution(ScanMeasurer(arguments.study), arguments.scan_ids)
        case "speed":
            measure_speed(ScanMeasurer(arguments.study), arguments.scan_id, arguments.peer)


if __name__ == "__main__":
    main()
