"""How often `cluster` finds planted subtypes, and false subgroups, in random samples of real tables of thickness."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from measurement import print_table
from sklearn.metrics import adjusted_rand_score

from megamorph.learn.preprocessing.design_matrix import DesignEncoder
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.clustering.search import ClusterSearch

SUBTYPE_MEASURE_COUNT = 15

# Takes a generator and the numbers of patients and measures. Returns the loss in SDs, and each patient's subtype.
type Design = Callable[[np.random.Generator, int, int], tuple[np.ndarray, np.ndarray]]


def plant_subtypes(rng: np.random.Generator, patient_count: int, measure_count: int) -> tuple[np.ndarray, np.ndarray]:
    subtypes = rng.integers(2, size=patient_count)
    return 1.5 * (rng.permutation(measure_count) // SUBTYPE_MEASURE_COUNT == subtypes[:, None]), subtypes


def plant_regional_severity(
    rng: np.random.Generator, patient_count: int, measure_count: int
) -> tuple[np.ndarray, np.ndarray]:
    is_affected = rng.permutation(measure_count) < SUBTYPE_MEASURE_COUNT
    return np.outer(rng.exponential(1.5, patient_count), is_affected), np.zeros(patient_count)


def plant_global_severity(
    rng: np.random.Generator, patient_count: int, measure_count: int
) -> tuple[np.ndarray, np.ndarray]:
    return np.outer(rng.lognormal(0, 0.7, patient_count), np.ones(measure_count)), np.zeros(patient_count)


DESIGNS: dict[str, Design] = {
    "two subtypes": plant_subtypes,
    "null: exponential regional loss": plant_regional_severity,
    "null: lognormal global loss": plant_global_severity,
}


def simulate_cohort(table: pd.DataFrame, design: Design, patient_count: int, control_count: int, seed: int) -> bool:
    """Return whether there are subgroups, which must match the subtypes if any were planted."""
    rng = np.random.default_rng(seed)
    sample = table.sample(patient_count + control_count, random_state=rng)
    values = sample.filter(like="_thickness").to_numpy(float, copy=True)
    loss, subtypes = design(rng, patient_count, values.shape[1])
    site = "site" if "site" in sample else None
    covariates = DesignEncoder.fit(sample, site, ["age", "sex"], pool_small_groups=True).transform(sample)
    residuals = values - covariates @ np.linalg.lstsq(covariates, values)[0]
    values[:patient_count] -= loss * residuals.std(axis=0, ddof=covariates.shape[1])
    groups = {site: pd.factorize(sample[site])[0]} if site else {}
    is_control = np.arange(len(sample)) >= patient_count
    result = ClusterSearch().fit(ChunkedMatrix.from_array(values), covariates, is_control, groups)
    agreement = adjusted_rand_score(subtypes, result.scores[:patient_count].argmax(axis=1))
    return result.n_clusters > 1 and (not subtypes.any() or agreement > 0.8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("MEGAMORPH_DATA"))
    parser.add_argument("--repeats", type=int, default=10, help="for each table and cohort size")
    options = parser.parse_args()
    tables = [
        pd.read_csv(options.data / "tables/fcon1000.csv"),
        pd.read_csv(options.data / "tables/oasis_thickness.csv").drop_duplicates("participant_id"),
    ]
    rows = []
    for name, design in DESIGNS.items():
        for patient_count, control_count in ((60, 60), (150, 150), (150, 0)):
            outcomes = [
                simulate_cohort(table, design, patient_count, control_count, seed)
                for table in tables
                for seed in range(options.repeats)
            ]
            cohort = {"design": name, "patients": patient_count, "controls": control_count}
            rows.append({**cohort, "cohorts": len(outcomes), "found": sum(outcomes)})
    print_table("Subgroups in samples of fcon1000 and OASIS", rows)


if __name__ == "__main__":
    main()
