"""How well each method recovers the effects that were planted in simulated heads, starting from the raw scans."""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
import pandas as pd
from measurement import print_table
from sklearn.metrics import adjusted_rand_score
from study_utils import get_statistic, run_image_stages

from megamorph import Study
from megamorph.anatomy.atlas import make_atlas_grid
from megamorph.geometry import Grid
from megamorph.simulate import REGIONS, Region, SimulatedCohort, simulate_cohort


class Score(NamedTuple):
    method: str
    metric: str
    value: float


@dataclass(frozen=True)
class CaseSettings:
    """The settings of one case. `template` is a study whose template is reused."""

    directory: Path
    participant_count: int
    voxel_mm: float
    template: Path | None

    def process_cohort(self, cohort: SimulatedCohort) -> Study:
        """Write and process the scans, or reuse those of an earlier run."""
        study, table_path = Study(self.directory / "study.zarr"), self.directory / "participants.tsv"
        if not table_path.exists():
            cohort.write(self.directory)
        with study.computing():
            study.ingest(table_path, site="site", voxel=self.voxel_mm, template=self.template)
            run_image_stages(study)
        return study


class GroundTruth:
    """The planted regions on the grid of a statistical map, restricted to the voxels that were analysed."""

    def __init__(self, study: Study, statistic_map: nib.Nifti1Image) -> None:
        self.analysis_mask = statistic_map.get_fdata() != 0
        points = Grid(self.analysis_mask.shape, statistic_map.affine).compute_coordinates()
        self.mni_points = study.mni_coordinates(points.reshape(-1, 3)).reshape(points.shape)

    def compute_dice(self, detected_mask: np.ndarray, region: Region) -> float:
        true_mask = region.contains(self.mni_points) & self.analysis_mask
        return 2 * np.sum(detected_mask & true_mask) / (np.sum(detected_mask & self.analysis_mask) + true_mask.sum())


def score_atrophy(settings: CaseSettings) -> list[Score]:
    cohort = simulate_cohort(settings.participant_count, voxel_mm=settings.voxel_mm, seed=1)
    study, severity = settings.process_cohort(cohort), cohort.table["severity"].to_numpy()
    is_patient, region = severity > 0, REGIONS[0]

    maps = study.vbm("diagnosis", confounds=["age"], tissues=["gm"], permutations=500).maps
    truth = GroundTruth(study, maps["gm_t"])
    scores = [
        Score("vbm", f"Dice, {level}", truth.compute_dice(maps[f"gm_t_{level}"].get_fdata() < 0, region))
        for level in ("fwe", "cluster", "tfce")
    ]

    weights = study.weights("diagnosis", model="compare", confounds=["age"], folds=5)
    scores.append(Score("compare", "Dice", truth.compute_dice(weights.maps["gm_regions"].get_fdata() > 0, region)))
    correlation = np.corrcoef(weights.tables["scores"]["score"][is_patient], severity[is_patient])[0, 1]
    scores.append(Score("compare", "r of score and severity, in patients", correlation))

    fit = study.fit("severity", model="pattern", confounds=["age"], folds=5)
    scores.append(Score("pattern", "r of severity", fit.metrics["r"]))

    for grouping in ("clustering", "thresholding"):
        network = study.network("diagnosis", confounds=["age"], grouping=grouping, permutations=199)
        dice = truth.compute_dice(network.maps["gm_regions"].get_fdata() > 0, region)
        scores.append(Score("network", f"Dice, {grouping}", dice))

    clusters = study.cluster("diagnosis", method="hierarchical")
    scores.append(Score("cluster", "clusters, where the truth is one", get_statistic(clusters, "clusters")))
    correlation = np.corrcoef(clusters.tables["clusters"]["level_of_pathology"], severity)[0, 1]
    return [*scores, Score("cluster", "r of level of pathology and severity", correlation)]


def score_subtypes(settings: CaseSettings) -> list[Score]:
    cohort = simulate_cohort(
        settings.participant_count, voxel_mm=settings.voxel_mm, atrophy=0.35, subtypes=2, patients=0.6, lesions=0.06
    )
    study, subtypes = settings.process_cohort(cohort), cohort.table["subtype"].to_numpy()
    is_patient, scores = subtypes > 0, []
    for method in ("kmeans", "spectral", "mixture", "hierarchical", "hydra"):
        labels = study.cluster("diagnosis", method=method).tables["clusters"]["cluster"]
        rand_index = adjusted_rand_score(subtypes[is_patient], labels[is_patient])
        scores.append(Score("cluster", f"adjusted Rand index, {method}", rand_index))

    output_directory = settings.directory / "normative"
    normative = study.normative("diagnosis", output_directory)
    scores.append(Score("normative", "mean z of controls", get_statistic(normative, "control_mean")))
    scores.append(Score("normative", "SD of z", get_statistic(normative, "control_sd")))
    for row in np.flatnonzero(cohort.table["lesion"]):
        participant_id, lesion = cohort.table["participant_id"][row], cohort.anatomies[row].lesions[0]
        gray, white = (nib.load(output_directory / f"z/{participant_id}_{tissue}_z.nii.gz") for tissue in ("gm", "wm"))
        lesion_mask = lesion.contains(GroundTruth(study, gray).mni_points)
        z_scores = np.minimum(gray.get_fdata(), white.get_fdata())[lesion_mask]
        scores.append(Score("normative", "lowest z of grey or white matter in a lesion", z_scores.min()))
        scores.append(Score("normative", "fraction of the lesion with z below -3", np.mean(z_scores < -3)))
    return scores


def score_nonlinear(settings: CaseSettings) -> list[Score]:
    """Plant a deficit that accompanies atrophy of exactly one of two regions."""
    cohort = simulate_cohort(settings.participant_count, voxel_mm=settings.voxel_mm, patients=0, seed=2)
    regions = REGIONS[:2]
    has_atrophy = np.random.default_rng(0).permutation(settings.participant_count)[:, None] // [1, 2] % 2 == 1
    for row, flags in enumerate(has_atrophy):
        thinning = {region: 0.35 for region, is_affected in zip(regions, flags, strict=True) if is_affected}
        cohort.anatomies[row] = replace(cohort.anatomies[row], thinning=thinning)
    cohort.table["deficit"] = (has_atrophy[:, 0] ^ has_atrophy[:, 1]).astype(int)
    study = settings.process_cohort(cohort)

    vbm = study.vbm("deficit", confounds=["age"], tissues=["gm"], permutations=500, tfce=False)
    truth = GroundTruth(study, vbm.maps["gm_t"])
    labels = study.network("deficit", confounds=["age"], permutations=199).maps["gm_regions"].get_fdata()
    scores = [Score("vbm", "significant voxels", get_statistic(vbm, "significant", "fwe"))]
    for number, region in enumerate(regions, 1):
        best_dice = max(truth.compute_dice(labels == label, region) for label in range(1, 5))
        scores.append(Score("network", f"Dice, region {number}", best_dice))
    return scores


def score_change(settings: CaseSettings) -> list[Score]:
    participant_count = max(settings.participant_count // 6, 4)
    cohort = simulate_cohort(
        participant_count, sites=1, voxel_mm=settings.voxel_mm, visits=2, interval_years=2, yearly_rate=0.02
    )
    study, grid = settings.process_cohort(cohort), make_atlas_grid(2)
    distance_mm = REGIONS[0].compute_signed_distance(grid.compute_coordinates())
    scores = [Score("change", "planted rate in the region, % per year", 100 * np.log(0.98))]
    for name, margin_mm in (("the whole region", 0), ("its core, 5 mm inside", 5)):
        atlas = nib.Nifti1Image((distance_mm < -margin_mm).astype(np.int16), grid.affine)
        result = study.change("diagnosis", atlas=atlas)
        rates = result.tables["regions"].set_index("region").loc["region 1"].to_dict()
        scores.append(Score("change", f"patients minus controls, in {name}", rates["others"] - rates["controls"]))
    log_volumes = np.log(pd.read_csv(settings.directory / "truth.tsv", sep="\t")["gm"].to_numpy())
    scores.append(Score("change", "true rate of all grey matter", 50 * np.mean(log_volumes[1::2] - log_volumes[::2])))
    return [*scores, Score("change", "measured rate of all grey matter", get_statistic(result, "rates", "gm"))]


CASES = {"subtypes": score_subtypes, "atrophy": score_atrophy, "nonlinear": score_nonlinear, "change": score_change}
TEMPLATE_CASE = "subtypes"  # The other cases reuse this one's template if it has run.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a directory for the scans and studies, which a second run reuses")
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--people", type=int, default=90)
    parser.add_argument("--voxel", type=float, default=3)
    options = parser.parse_args()
    template_study = options.directory / TEMPLATE_CASE / "study.zarr"
    for case in options.case or CASES:
        template = template_study if case != TEMPLATE_CASE and template_study.exists() else None
        scores = CASES[case](CaseSettings(options.directory / case, options.people, options.voxel, template))
        print_table(case, [score._asdict() for score in scores])


if __name__ == "__main__":
    main()
