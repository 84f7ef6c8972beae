"""The time of `megamorph check` on a large BIDS dataset, compared with nibabel opening only the headers."""

import argparse
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from measurement import measure_cpu_time, print_table, run_megamorph

from megamorph.geometry import Grid, Volume
from megamorph.io.images.write import save_image, to_nifti_image


def write_bids_dataset(root: Path, scan_count: int) -> list[Path]:
    """Write two sessions per participant. The images are small, since the cost of a header does not depend on size."""
    rng = np.random.default_rng(0)
    table_lines, scan_paths = ["participant_id\tage\tsex\tsite"], []
    for index in range(scan_count // 2):
        participant_id = f"sub-{index:05d}"
        table_lines.append(f"{participant_id}\t{rng.uniform(20, 80):.1f}\t{rng.choice(['F', 'M'])}\tsite{index % 20}")
        directory = root / participant_id
        for session_id in ("ses-1", "ses-2"):
            scan_paths.append(directory / session_id / "anat" / f"{participant_id}_{session_id}_T1w.nii.gz")
            values = rng.integers(0, 255, (16, 16, 16), np.uint8)
            save_image(to_nifti_image(Volume(values, Grid.from_center(16, 12))), scan_paths[-1])
        (directory / f"{participant_id}_sessions.tsv").write_text("session_id\tmmse\nses-1\t29\nses-2\t27\n")
    (root / "participants.tsv").write_text("\n".join(table_lines))
    return scan_paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=10_000)
    scan_count = parser.parse_args().scans
    with tempfile.TemporaryDirectory() as directory:
        scan_paths = write_bids_dataset(Path(directory), scan_count)
        result = run_megamorph("check", directory, "--site", "site", "--target", "age")
        _, peer_seconds = measure_cpu_time(lambda: [nib.load(path).affine for path in scan_paths])
    row = {
        "scans": scan_count,
        "wall s": result.wall_seconds,
        "CPU s": result.cpu_seconds,
        "peak MB": result.peak_mb,
        "nibabel.load CPU s": peer_seconds,
        "ratio": result.cpu_seconds / peer_seconds,
    }
    print_table("check", [row])


if __name__ == "__main__":
    main()
