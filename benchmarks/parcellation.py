"""Accuracy and speed of the built-in parcellation and of label fusion, against the expert labels of MICCAI 2012.

    megamorph run DATA/miccai/labelled.tsv miccai.zarr
    python benchmarks/parcellation.py builtin miccai.zarr DATA/miccai/labelled.tsv
    python benchmarks/parcellation.py fusion miccai.zarr DATA/miccai/labelled.tsv

The methods' constants were chosen on the even-numbered rows of the table, and the odd-numbered rows confirm them.
"""

import argparse
import json
import sys
import time
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd

from megamorph import Study
from megamorph.anatomy.morphometry.label_fusion.atlases import fuse_labels, make_registered_atlas, select_atlases
from megamorph.anatomy.morphometry.label_sampling import resample_labels
from megamorph.anatomy.morphometry.labels import STRUCTURE_NAMES
from megamorph.anatomy.morphometry.parcellation import parcellate_scan
from megamorph.geometry import Volume
from megamorph.io.images.read import read_label_image
from megamorph.pipeline.stages.measure import load_mni_registration
from megamorph.storage.snapshot import Snapshot

# The experts' label for each of FreeSurfer's, left and right.
EXPERT_LABELS = {
    "hippocampus": {17: 48, 53: 47},
    "amygdala": {18: 32, 54: 31},
    "thalamus": {10: 60, 49: 59},
    "caudate": {11: 37, 50: 36},
    "putamen": {12: 58, 51: 57},
    "pallidum": {13: 56, 52: 55},
    "lateral ventricle": {4: 52, 43: 51},
}
MIN_LABEL_MM3 = 100  # in every scan, for a label to be scored in fusion
HALVES = {"tuning": slice(1, None, 2), "confirmation": slice(0, None, 2), "all": slice(None)}


def compute_dice(actual: np.ndarray, expected: np.ndarray, label_pairs: dict[int, int]) -> float:
    """Return the mean Dice overlap of pairs of labels in the two images."""
    size = max(int(actual.max()), *label_pairs) + 1, max(int(expected.max()), *label_pairs.values()) + 1
    counts = np.bincount(np.ravel_multi_index((actual, expected), size).ravel(), minlength=np.prod(size)).reshape(size)
    return float(np.mean([2 * counts[a, b] / (counts[a].sum() + counts[:, b].sum()) for a, b in label_pairs.items()]))


def score_builtin(snapshot: Snapshot, truths: dict[str, Volume]) -> dict[str, object]:
    template, mni_registration = snapshot.read_template(), load_mni_registration(snapshot.get_template_handle())
    rows, seconds = [], []
    for scan_id, truth in truths.items():
        scan = snapshot.get_scan_handle(scan_id)
        segmentation, registration = scan.read_segmentation(), scan.read_registration()
        start = time.process_time()
        parcellation = parcellate_scan(segmentation, registration, template, mni_registration)
        seconds.append(time.process_time() - start)
        actual, expected = parcellation.labels.values, resample_labels(truth, parcellation.labels.grid).values
        volumes = dict(zip(STRUCTURE_NAMES, parcellation.volumes_ml, strict=True))
        expected_volumes = np.bincount(truth.values.ravel()) * truth.grid.voxel_mm3 / 1000
        rows.append([
            (
                compute_dice(np.minimum(actual, 255), expected, pairs),
                sum(volumes[label] for label in pairs),
                expected_volumes[list(pairs.values())].sum(),
            )
            for pairs in EXPERT_LABELS.values()
        ])  # fmt: skip
    result: dict[str, object] = {"cpu_seconds": round(float(np.median(seconds)), 2)}
    for half, selection in HALVES.items():
        dice, actual, expected = np.array(rows)[selection].T
        metrics = {
            "dice": dice.mean(axis=1),
            "volume_correlation": np.array([np.corrcoef(a, b)[0, 1] for a, b in zip(actual, expected, strict=True)]),
            "volume_ratio": (actual / expected).mean(axis=1),
        }
        by_structure = {
            name: dict(zip(EXPERT_LABELS, values.round(3), strict=True)) for name, values in metrics.items()
        }
        result[half] = {"mean_dice": dice.mean().round(4), **by_structure}
    return result


def score_fusion(snapshot: Snapshot, truths: dict[str, Volume], half: str) -> dict[str, object]:
    """Label each scan of one half from all the other scans."""
    template, scans = snapshot.read_template(), list(map(snapshot.get_scan_handle, truths))
    atlases = [
        make_registered_atlas(truth, scan.read_segmentation(), scan.read_registration(), template)
        for scan, truth in zip(scans, truths.values(), strict=True)
    ]
    label_values = reduce(np.union1d, (atlas.summary.label_values for atlas in atlases))
    label_sizes = [np.bincount(truth.values.ravel()) * truth.grid.voxel_mm3 for truth in truths.values()]
    scored_labels = reduce(np.intersect1d, (np.flatnonzero(sizes >= MIN_LABEL_MM3) for sizes in label_sizes))[1:]
    scores, seconds, pairs = {}, [], {int(label): int(label) for label in scored_labels}
    for index, scan_id in list(enumerate(truths))[HALVES[half]]:
        segmentation, registration = scans[index].read_segmentation(), scans[index].read_registration()
        others = atlases[:index] + atlases[index + 1 :]
        start = time.process_time()
        order = select_atlases([atlas.summary for atlas in others], registration, template)
        labels = fuse_labels([others[i] for i in order], label_values, segmentation, registration, template)
        seconds.append(time.process_time() - start)
        expected = resample_labels(truths[scan_id], labels.grid).values
        scores[scan_id] = round(compute_dice(labels.values, expected, pairs), 4)
        print(f"{scan_id}: Dice {scores[scan_id]} over {len(pairs)} labels in {seconds[-1]:.1f} s", file=sys.stderr)
    mean_dice, cpu_seconds = np.mean(list(scores.values())).round(4), np.median(seconds).round(1)
    return {"labels": len(pairs), "cpu_seconds": cpu_seconds, "mean_dice": mean_dice, "scans": scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("method", choices=["builtin", "fusion"])
    parser.add_argument("study", help="a study in which the scans of the table are registered")
    parser.add_argument("table", type=Path, help="a table with participant_id and labels")
    parser.add_argument("--half", choices=HALVES, default="all", help="the scans that fusion labels")
    arguments = parser.parse_args()
    table = pd.read_csv(arguments.table, sep="\t", dtype=str)
    truths = {}
    for scan_id, file in zip(table["participant_id"], table["labels"], strict=True):
        labels = read_label_image(arguments.table.parent / file)
        truths[scan_id] = Volume(labels.values.astype(np.uint8), labels.grid)
    snapshot = Study(arguments.study).context.read_snapshot()
    is_builtin = arguments.method == "builtin"
    print(json.dumps(score_builtin(snapshot, truths) if is_builtin else score_fusion(snapshot, truths, arguments.half)))


if __name__ == "__main__":
    main()
