"""A pipeline of other tools from file to deformation at 2 mm: N4, Atropos, and greedy's affine and deformable steps.

usage: peer_pipeline.py PARTICIPANTS YARDSTICKS

This script runs in the peers' environment. The peers are given the intracranial mask at no cost, from
labels/<id>.nii.gz next to the table. It prints the CPU seconds per scan inside the peers' own calls, as JSON.
"""

import json
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd


def run_peers(table_path: Path, work_directory: Path) -> None:
    # These modules are in YARDSTICKS, which is added to the path at run time.
    from peer_segment import segment
    from peer_template import build

    table = pd.read_csv(table_path, sep="\t", dtype=str)
    for scan_id, path in zip(table.participant_id, table.path, strict=True):
        scan, labels = (nib.load(table_path.parent / file) for file in (path, f"labels/{scan_id}.nii.gz"))
        brain = scan.get_fdata(dtype=np.float32) * (np.asarray(labels.dataobj) > 0)
        nib.save(nib.Nifti1Image(brain, scan.affine), work_directory / f"{scan_id}_brain.nii")
    stripped_table_path = work_directory / "stripped.tsv"
    table.assign(path=table.participant_id + "_brain.nii").to_csv(stripped_table_path, sep="\t", index=False)
    segment(stripped_table_path, work_directory / "ants")
    build(stripped_table_path, work_directory / "greedy", 1, 2.0, work_directory)
    ants, greedy = (json.loads((work_directory / peer / "seconds.json").read_text()) for peer in ("ants", "greedy"))
    print(json.dumps({"segment": ants["segment"], "affine": greedy["affine"], "deformable": greedy["rounds"][0]}))


if __name__ == "__main__":
    sys.path.append(sys.argv[2])
    with tempfile.TemporaryDirectory() as directory:
        run_peers(Path(sys.argv[1]), Path(directory))
