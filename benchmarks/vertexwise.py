"""Vertexwise `vbm`: whether it finds a dent in the left hippocampus, and its false positive rate."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from measurement import print_table
from scipy import stats
from study_utils import run_image_stages

from megamorph import Study
from megamorph.anatomy.morphometry.meshes import load_atlas_surfaces
from megamorph.anatomy.morphometry.vertex_values import load_vertex_layout
from megamorph.simulate import Region, simulate_cohort
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.glm.inference import run_permutation_test
from megamorph.stats.glm.linear_test import ContrastTest
from megamorph.stats.masker import VertexMasker

DENT_RADIUS_MM = 5
LEVELS = ("voxel", "cluster", "tfce")


def find_dent(directory: Path, participant_count: int, voxel_mm: float) -> None:
    """Replace the tissue by CSF in a sphere that cuts 2.5 mm into the top of each patient's left hippocampus."""
    mesh = load_atlas_surfaces().structures["Left-Hippocampus"]
    index = np.linalg.norm(mesh.vertices - (-28, -22, -8), axis=1).argmin()
    center = mesh.vertices[index] + (DENT_RADIUS_MM - 2.5) * mesh.compute_normals()[index]
    cohort = simulate_cohort(participant_count, sites=1, voxel_mm=voxel_mm, atrophy=0)
    for row in np.flatnonzero(cohort.table["diagnosis"] != "control"):
        cohort.anatomies[row] = replace(cohort.anatomies[row], lesions=(Region(tuple(center), DENT_RADIUS_MM),))
    study = Study(directory / "dent.zarr", workers=1)
    with study.computing():
        if not (directory / "participants.tsv").exists():
            study.ingest(cohort.write(directory), voxel=3)
        run_image_stages(study)
        result = study.vbm("diagnosis", directory / "maps", features="structure_shape", permutations=999)
    peaks = result.tables["peaks"]
    peaks["mm from the dent"] = np.linalg.norm(peaks[["x", "y", "z"]] - mesh.vertices[index], axis=1).round(1)
    print(*result.summary, peaks.round(3).to_string(), sep="\n")


def count_false_positives(study: Study, cohort_count: int, participant_count: int) -> None:
    """Compare random groups of unequal size, drawn from the scans of `study`."""
    snapshot, rows = study.context.read_snapshot(), []
    for name, surface in (("structure_shape", "structures"), ("thickness", "cortex")):
        values = snapshot.get_feature_rows(name, snapshot.list_usable_scans([name])).read()
        neighbor_indices = VertexMasker.from_layout(load_vertex_layout(surface)).neighbor_indices
        design = np.c_[np.arange(participant_count) % 3 == 0, np.ones(participant_count)]
        test, counts = ContrastTest.from_design(design, np.eye(2)[:1]), np.zeros(len(LEVELS), int)
        for seed in range(cohort_count):
            maps = ChunkedMatrix.from_array(np.random.default_rng(seed).permutation(values)[:participant_count])
            p_values = run_permutation_test(maps, test, neighbor_indices, permutations=39).p_values
            counts += [p_values[level].min() <= 0.05 for level in LEVELS]
        for level, count in zip(LEVELS, counts.tolist(), strict=True):
            low, high = stats.binomtest(count, cohort_count).proportion_ci()
            rate, interval = f"{count / cohort_count:.1%}", f"{low:.1%} to {high:.1%}"
            rows.append({"features": name, "level": level, "false positives": rate, "95% interval": interval})
    print_table(f"{cohort_count} null cohorts of {participant_count} participants", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dent", type=Path, metavar="DIR", help="a directory for the simulated study")
    parser.add_argument("--null", metavar="STUDY", help="a registered study of real scans")
    parser.add_argument("--people", type=int, default=24)
    parser.add_argument("--voxel", type=float, default=2, help="of the simulated scans")
    parser.add_argument("--cohorts", type=int, default=400)
    options = parser.parse_args()
    if options.dent:
        find_dent(options.dent, options.people, options.voxel)
    if options.null:
        count_false_positives(Study(options.null), options.cohorts, options.people)


if __name__ == "__main__":
    main()
