"""The false positive rate of `vbm` and `fit` with default options on real tables and maps, and the power of `vbm`.

Each design draws people from real data and gives them labels that the anatomy does not explain beyond some nuisance.
Every analysis goes through the same cohort selection as a command, but in this process and without storing results.
"""

import argparse
import copy
import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import override

import numpy as np
import pandas as pd
from measurement import TableRow, print_table
from nilearn.mass_univariate import permuted_ols
from scipy import ndimage, special, stats
from threadpoolctl import threadpool_limits

from megamorph import Study
from megamorph.geometry import Grid, Volume
from megamorph.io.images.read import read_volume
from megamorph.io.images.write import save_image, to_nifti_image
from megamorph.pipeline.feature_source import StudyFeatureSource
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.glm.inference import PermutationTestResult, run_permutation_test
from megamorph.stats.masker import Masker, compute_informative_mask
from megamorph.storage.snapshot import Snapshot
from megamorph.workflows.analyses.options import VbmOptions
from megamorph.workflows.analyses.vbm_design import build_vbm_design, parse_hypothesis
from megamorph.workflows.cohort.rules import VOXELWISE_RULES
from megamorph.workflows.cohort.selection import select_cohort
from megamorph.workflows.context import StudyContext
from megamorph.workflows.prediction.fit import validate_model
from megamorph.workflows.prediction.options import FitOptions
from megamorph.workflows.prediction.results import build_comparison

ALPHA = 0.05
RESAMPLE_COUNT = 99
SLICE_STEP = 4  # in voxels of 1 mm
SLICE_FWHM_MM = 6
HEAD_SIZE = "EstimatedTotalIntraCranialVol"

# Whether each test of one cohort is positive, or the fraction of a planted effect that it detects.
type Outcomes = dict[str, float]
type Design = Callable[[Datasets, np.random.Generator], Outcomes]


class SampleContext(StudyContext):
    """A study that has only the rows and columns of `table`."""

    def __init__(self, snapshot: Snapshot, table: pd.DataFrame) -> None:
        super().__init__(snapshot.store.location, workers=1)
        self.snapshot = copy.copy(snapshot)
        self.snapshot.phenotypes = table.sort_index()

    @override
    def read_snapshot(self) -> Snapshot:
        return self.snapshot


@dataclass(frozen=True)
class Dataset:
    """A study with the one feature set "features", whose `values` are also in memory."""

    snapshot: Snapshot
    values: pd.DataFrame
    masker: Masker

    @classmethod
    def create(cls, table: pd.DataFrame, path: Path, *, measures: str = "", maps: str | None = None) -> Dataset:
        table.to_csv(path.with_suffix(".csv"), index=False)
        study = Study(path.with_suffix(".zarr"), workers=1)
        study.add(path.with_suffix(".csv"), name="features", measures=[measures] if measures else [], maps=maps)
        snapshot = study.context.read_snapshot()
        scan_ids = snapshot.list_usable_scans(["features"])
        values = pd.DataFrame(snapshot.get_feature_rows("features", scan_ids).read(), scan_ids)
        return cls(
            snapshot, values, Masker.from_source(StudyFeatureSource(snapshot, ["features"], scan_ids), "features")
        )

    @property
    def table(self) -> pd.DataFrame:
        return self.snapshot.phenotypes.loc[self.values.index]

    def test_voxels(
        self, table: pd.DataFrame, values: pd.DataFrame | None = None
    ) -> tuple[PermutationTestResult, np.ndarray]:
        """Return the result of `vbm --target label`, and the mask of the columns that it tested."""
        options = VbmOptions("label")
        cohort = select_cohort(
            SampleContext(self.snapshot, table), options, rules=VOXELWISE_RULES, required_columns=["label"]
        )
        design = build_vbm_design(cohort, parse_hypothesis(table, options), options)
        matrix = ChunkedMatrix.from_array((self.values if values is None else values).loc[cohort.scan_ids].to_numpy())
        mask = compute_informative_mask(matrix, self.masker)
        neighbor_indices = self.masker.select_columns(mask).neighbor_indices if self.masker.is_spatial else None
        test = design.make_test(cohort.group_indices)
        return run_permutation_test(
            matrix.select_columns(mask), test, neighbor_indices, permutations=RESAMPLE_COUNT
        ), mask

    def run_vbm(self, table: pd.DataFrame, values: pd.DataFrame | None = None) -> Outcomes:
        p_values = self.test_voxels(table, values)[0].p_values
        return {name: p.min() <= ALPHA for name, p in p_values.items() if name != "uncorrected"}

    def run_fit(self, table: pd.DataFrame) -> Outcomes:
        summary = validate_model(SampleContext(self.snapshot, table), FitOptions("label", folds=5)).summary
        return {"signal": summary["signal"], "mean AUC": summary["metrics"]["auc"]}


@dataclass(frozen=True)
class Datasets:
    """The studies of the designs, each of which is built in `directory` on first use."""

    data: Path
    directory: Path

    @cached_property
    def slices(self) -> Dataset:
        return self._create_slices("slices", SLICE_FWHM_MM)

    @cached_property
    def unsmoothed_slices(self) -> Dataset:
        return self._create_slices("unsmoothed", 0)

    def _create_slices(self, name: str, fwhm_mm: float) -> Dataset:
        """Return the grey-matter slices of the OASIS participants without dementia."""
        table = pd.read_csv(self.data / "oasis-slices/participants.tsv", sep="\t")
        table = table[~(table["cdr"] > 0)].drop_duplicates("participant_id")
        paths = [self.directory / f"{name}-{participant_id}.nii" for participant_id in table["participant_id"]]
        for source, path in zip(table["gm_map"], paths, strict=True):
            image = read_volume(self.data / "oasis-slices" / source, None)
            values = ndimage.gaussian_filter(image.values.astype(np.float32), fwhm_mm / 2.355)
            values = values[::SLICE_STEP, ::SLICE_STEP, ::SLICE_STEP]
            save_image(to_nifti_image(Volume(values, Grid.from_center(values.shape, SLICE_STEP))), path)
        table = table[["participant_id", "age", "sex"]].assign(map=paths)
        return Dataset.create(table, self.directory / name, maps="map")

    @cached_property
    def thickness(self) -> Dataset:
        """The thickness of the same people. Each has a twin, who shares 80% of the variance, and a duplicate."""
        table = pd.read_csv(self.data / "tables/oasis_thickness.csv")
        table = table[~(table["cdr"] > 0)].drop_duplicates("participant_id")
        measures = table.filter(like="_thickness")
        table = pd.concat([table[["participant_id", "age", "sex"]], measures], axis=1)
        residuals = measures - pd.DataFrame(
            fit_age_curve(table["age"], measures.to_numpy()), table.index, measures.columns
        )
        others = residuals.sample(frac=1, random_state=0).to_numpy()
        twins = table.assign(**(measures - 0.2 * residuals + 0.6 * others))
        rows = [
            frame.assign(participant_id=table["participant_id"] + kind, kind=kind, person=np.arange(len(table)))
            for kind, frame in (("original", table), ("twin", twins), ("duplicate", table))
        ]
        return Dataset.create(pd.concat(rows), self.directory / "thickness", measures="*_thickness")

    @cached_property
    def volumes(self) -> Dataset:
        """The subcortical volumes of fcon1000, at its sites of 30 or more people."""
        table = pd.read_csv(self.data / "tables/fcon1000.csv").rename(columns={"sub_id": "participant_id"})
        table = table[table.groupby("site")["site"].transform("size") >= 30]
        volumes = table.loc[:, "Left-Lateral-Ventricle":"CC_Anterior"]  # type: ignore[misc]
        volumes = volumes.loc[:, (volumes > 0).all()].add_prefix("volume ")
        table = pd.concat([table[["participant_id", "age", "sex", "site", HEAD_SIZE]], volumes], axis=1)
        return Dataset.create(table, self.directory / "volumes", measures="volume *")

    def draw_people(self, name: str, count: int, rng: np.random.Generator) -> tuple[Dataset, pd.DataFrame]:
        """Return a dataset and a sample of its unrelated people."""
        dataset: Dataset = getattr(self, name)
        table = dataset.table
        if "kind" in table:
            table = table[table["kind"] == "original"].drop(columns=["kind", "person"])
        return dataset, table.sample(count, random_state=rng)


def fit_age_curve(ages: pd.Series, values: np.ndarray) -> np.ndarray:
    powers = np.vander(stats.zscore(ages), 4)
    return np.asarray(powers @ np.linalg.lstsq(powers, values)[0])


def draw_labels(log_odds: np.ndarray | pd.Series, rng: np.random.Generator) -> np.ndarray:
    return np.where(rng.random(len(log_odds)) < special.expit(log_odds), "patient", "control")


def run_analysis(dataset: Dataset, table: pd.DataFrame, command: str) -> Outcomes:
    return dataset.run_fit(table) if command == "fit" else dataset.run_vbm(table)


def run_unequal_variances(name: str, std_ratio: float, datasets: Datasets, rng: np.random.Generator) -> Outcomes:
    """Scale the deviations of 20 patients from the population's norms, and leave those of 100 controls."""
    dataset, table = datasets.draw_people(name, 120, rng)
    table = table.assign(label=["patient"] * 20 + ["control"] * 100)
    deviations = dataset.values - fit_age_curve(dataset.table["age"], dataset.values.to_numpy())
    values = dataset.values.loc[table.index].copy()
    values.iloc[:20] += (std_ratio - 1) * deviations.loc[table.index[:20]].astype(np.float32)
    return dataset.run_vbm(table, values)


def run_age_labels(
    name: str, command: str, datasets: Datasets, rng: np.random.Generator, *, missing_fraction: float = 0
) -> Outcomes:
    """Make patients of most people over 65 and of few others, as dementia does."""
    dataset, table = datasets.draw_people(name, 160 if command == "vbm" else 100, rng)
    table = table.assign(label=draw_labels((table["age"] - 65) / 6, rng))
    table["age"] = table["age"].mask(rng.random(len(table)) < missing_fraction)
    return run_analysis(dataset, table, command)


def run_site_labels(command: str, datasets: Datasets, rng: np.random.Generator) -> Outcomes:
    """Give each site its own prevalence, of 15% or 85%, and call the column "scanner"."""
    dataset, table = datasets.draw_people("volumes", 120, rng)
    site_indices = pd.factorize(table["site"])[0]
    log_odds = 1.75 * rng.permutation(np.resize([-1, 1], site_indices.max() + 1))[site_indices]
    return run_analysis(
        dataset, table.assign(label=draw_labels(log_odds, rng)).rename(columns={"site": "scanner"}), command
    )


def run_related_rows(kind: str, command: str, datasets: Datasets, rng: np.random.Generator) -> Outcomes:
    """Label 60 pairs of twins with a `family_id`, or 100 people of whom 30 are entered twice, at random."""
    table = datasets.thickness.table
    people = rng.permutation(table["person"].max() + 1)
    person_count, pair_count = (60, 60) if kind == "twin" else (100, 30)
    is_original = (table["kind"] == "original") & table["person"].isin(people[:person_count])
    table = table[is_original | ((table["kind"] == kind) & table["person"].isin(people[:pair_count]))]
    table = table.assign(label=draw_labels(np.zeros(len(people)), rng)[table["person"].astype(int)])
    if kind == "twin":
        table["family_id"] = table["person"]
    return run_analysis(datasets.thickness, table.drop(columns=["kind", "person"]), command)


def run_head_size_labels(datasets: Datasets, rng: np.random.Generator) -> Outcomes:
    dataset, table = datasets.draw_people("volumes", 200, rng)
    return dataset.run_vbm(table.assign(label=draw_labels(2 * stats.zscore(table[HEAD_SIZE]), rng)))


def run_model_comparison(datasets: Datasets, rng: np.random.Generator) -> Outcomes:
    """Return whether the 95% intervals of `compare` exclude chance, for two models of random labels."""
    dataset, table = datasets.draw_people("thickness", 100, rng)
    context = SampleContext(dataset.snapshot, table.assign(label=draw_labels(np.zeros(len(table)), rng)))
    fits = {
        model: validate_model(context, FitOptions("label", model=model, folds=5)) for model in ("gp", "naive-bayes")
    }
    first, second = build_comparison(fits).table.to_dict("records")
    return {
        "AUC interval": not first["auc_low"] <= 0.5 <= first["auc_high"],
        "difference interval": not second["difference_low"] <= 0 <= second["difference_high"],
    }


def run_planted_effect(
    name: str, patient_count: int, effect_size: float, datasets: Datasets, rng: np.random.Generator
) -> Outcomes:
    """Return the fraction of a planted loss that is significant, beside that of a permutation test of Student's t."""
    dataset, table = datasets.draw_people(name, 120, rng)
    table = table.assign(label=np.where(np.arange(120) < patient_count, "patient", "control"))
    values = dataset.values.loc[table.index].to_numpy(copy=True)
    stds = (values - fit_age_curve(table["age"], values)).std(axis=0)
    is_candidate = values.mean(axis=0) > values.mean()
    positions = dataset.masker.get_world_coordinates() if dataset.masker.is_spatial else np.arange(len(stds))[:, None]
    distances = np.linalg.norm(positions - rng.choice(positions[is_candidate]), axis=1)
    is_planted = is_candidate & (distances <= np.quantile(distances[is_candidate], 0.05))
    values[:patient_count] -= effect_size * stds * is_planted
    result, mask = dataset.test_voxels(table, pd.DataFrame(values, table.index))
    peer = permuted_ols(
        (table[["label"]] == "patient").to_numpy(float),
        values[:, mask].astype(float),
        np.c_[table["age"], table["sex"] == "M"],
        n_perm=RESAMPLE_COUNT,
        random_state=0,
        verbose=0,
    )
    return {
        "power": np.mean(result.p_values["voxel"][is_planted[mask]] <= ALPHA),
        "power of Student's t": np.mean(10 ** -peer["logp_max_t"][0, is_planted[mask]] <= ALPHA + 1e-9),
    }


DESIGNS: dict[str, Design] = {
    "vbm, slices, SD 1.5 times": partial(run_unequal_variances, "slices", 1.5),
    "vbm, slices, SD 1.2 times": partial(run_unequal_variances, "slices", 1.2),
    "vbm, unsmoothed slices, equal SDs": partial(run_unequal_variances, "unsmoothed_slices", 1.0),
    "vbm, unsmoothed slices, SD 1.5 times": partial(run_unequal_variances, "unsmoothed_slices", 1.5),
    "vbm, unsmoothed slices, labels from age": partial(run_age_labels, "unsmoothed_slices", "vbm"),
    "vbm, thickness, SD 1.5 times": partial(run_unequal_variances, "thickness", 1.5),
    "vbm, slices, labels from age": partial(run_age_labels, "slices", "vbm"),
    "vbm, slices, labels from age, 20% of ages missing": partial(run_age_labels, "slices", "vbm", missing_fraction=0.2),
    "vbm, volumes, labels from scanner": partial(run_site_labels, "vbm"),
    "vbm, volumes, labels from head size": run_head_size_labels,
    "vbm, thickness, twins": partial(run_related_rows, "twin", "vbm"),
    "vbm, thickness, duplicates": partial(run_related_rows, "duplicate", "vbm"),
    "fit, slices, labels from age": partial(run_age_labels, "slices", "fit"),
    "fit, volumes, labels from scanner": partial(run_site_labels, "fit"),
    "fit, thickness, twins": partial(run_related_rows, "twin", "fit"),
    "fit, thickness, duplicates": partial(run_related_rows, "duplicate", "fit"),
    "compare, thickness, random labels": run_model_comparison,
    "power, slices, 20 against 100, d = 1": partial(run_planted_effect, "slices", 20, 1.0),
    "power, slices, 60 against 60, d = 0.75": partial(run_planted_effect, "slices", 60, 0.75),
    "power, thickness, 20 against 100, d = 0.85": partial(run_planted_effect, "thickness", 20, 0.85),
}


def summarize_design(name: str, datasets: Datasets, repeat_count: int) -> TableRow:
    outcomes = defaultdict(list)
    for seed in range(repeat_count):
        for test, outcome in DESIGNS[name](datasets, np.random.default_rng(seed)).items():
            outcomes[test].append(outcome)
    return {"design": name, **{test: f"{np.mean(values):.1%}" for test, values in outcomes.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("MEGAMORPH_DATA"))
    parser.add_argument("--repeats", type=int, default=300)
    parser.add_argument("--only", default="", help="run only the designs whose name contains this text")
    options = parser.parse_args()
    if options.data is None:
        parser.error("give --data, or set MEGAMORPH_DATA")
    logging.getLogger("megamorph").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        datasets = Datasets(options.data, Path(directory))
        rows = [summarize_design(name, datasets, options.repeats) for name in DESIGNS if options.only in name]
    print_table(f"Positive results in {options.repeats} cohorts of each design", rows)


if __name__ == "__main__":
    main()
