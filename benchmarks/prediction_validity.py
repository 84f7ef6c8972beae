"""Calibration to a site, prediction intervals, brain-age gaps and conversion risks, against known truth.

All use cortical thickness from the fcon1000 table. The conversion times and the patients are simulated.
"""

import argparse
import logging
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measurement import print_table
from sklearn.metrics import roc_auc_score

from megamorph import Study
from megamorph.learn.data.sources import ArraySource

SET_NAME = "thickness"
MEASURES = "*_thickness"
MIN_CALIBRATED_SITE_SIZE = 15
MIN_REPORTED_SITE_SIZE = 30
HORIZON_YEARS = 3
PLANTED_GAP_YEARS = 10


def create_study(table: pd.DataFrame, directory: Path) -> Study:
    directory.mkdir()
    table.to_csv(directory / "table.csv")
    study = Study(directory / "study.zarr", workers=1)
    study.add(directory / "table.csv", name=SET_NAME, measures=MEASURES)
    return study


def make_source(table: pd.DataFrame) -> ArraySource:
    return ArraySource({SET_NAME: table.filter(regex="_thickness$").to_numpy(np.float32)}, tabular_names=[SET_NAME])


def summarize_coverage(setting: str, predictions: pd.DataFrame, table: pd.DataFrame) -> dict[str, str | float]:
    """Summarize the intervals of `predictions`, which is indexed by the scan IDs of `table`."""
    age, site = (table.loc[predictions.index, column].to_numpy() for column in ("age", "site"))
    is_covered = ((predictions["lower"] <= age) & (age <= predictions["upper"])).reset_index(drop=True)
    site_sizes = table["site"].value_counts()
    return {
        "setting": setting,
        "error": float(np.abs(predictions["prediction"] - age).mean()),
        "coverage": is_covered.mean(),
        "worst site": is_covered.groupby(site)
        .mean()
        .filter(site_sizes.index[site_sizes >= MIN_REPORTED_SITE_SIZE])
        .min(),
        "worst fifth": is_covered.groupby(pd.qcut(predictions["prediction"].to_numpy(), 5)).mean().min(),
        "over 45": is_covered[age > 45].mean(),
        "width": (predictions["upper"] - predictions["lower"]).mean(),
        "lowest bound": predictions["lower"].min(),
    }


def benchmark_sites(study: Study, table: pd.DataFrame, split_count: int) -> None:
    """Leave out each site, calibrate on a random half of it, and predict the other half."""
    rng, unseen, calibrated, error_rows = np.random.default_rng(0), [], [], []
    for site, rows in table.groupby("site"):
        if len(rows) < MIN_CALIBRATED_SITE_SIZE:
            continue
        predictor = study.fit("age", test=f"site == {site!r}").model.content
        unseen.append(predictor.predict(make_source(rows), rows))
        for split_index in range(split_count):
            order = rng.permutation(len(rows))
            controls, others = rows.iloc[order[: len(rows) // 2]], rows.iloc[order[len(rows) // 2 :]]
            adapted = predictor.calibrate(make_source(controls), controls, str(site))
            calibrated.append(adapted.predict(make_source(others), others))
            before, after = ((item["prediction"] - others["age"]).abs().mean() for item in (unseen[-1], calibrated[-1]))
            error_rows.append({"site": site, "split": split_index, "before": before, "after": after})
    errors = pd.DataFrame(error_rows)
    by_site = errors.groupby("site")[["before", "after"]].mean()
    by_site.loc["mean of the sites"] = by_site.mean()
    print_table(
        f"Mean absolute error of age before and after calibration, over {split_count} splits of each site",
        [
            {"site": str(site), **row.to_dict(), "ratio": row["after"] / row["before"]}
            for site, row in by_site.iterrows()
        ],
    )
    print(f"Single splits in which the error rose by over 10%: {(errors['after'] > 1.1 * errors['before']).mean():.1%}")
    coverage_rows = [
        summarize_coverage("training sites, ten folds", study.fit("age").predictions, table),
        summarize_coverage("unseen site", pd.concat(unseen), table),
        summarize_coverage("calibrated site", pd.concat(calibrated), table),
    ]
    print_table("Coverage of 95% intervals", coverage_rows)


def benchmark_missing_measures(study: Study, table: pd.DataFrame) -> None:
    rng, columns, rows = np.random.default_rng(0), table.filter(regex="_thickness$").columns, []
    test_rows = table[table["half"] == 1]
    masks = {
        "complete": np.zeros((len(test_rows), len(columns)), bool),
        "a random half missing": rng.random((len(test_rows), len(columns))) < 0.5,
        "one hemisphere missing": np.tile(columns.str.startswith("lh"), (len(test_rows), 1)),
    }
    for site in ("site", "none"):
        predictor = study.fit("age", site=site, test="half == 1").model.content
        for name, mask in masks.items():
            predictions = predictor.predict(make_source(test_rows[columns].mask(mask)), test_rows)
            rows.append(summarize_coverage(f"--site {site}, {name}", predictions, table))
    print_table("Coverage with missing measures, trained on half of the table", rows)


def benchmark_gap(table: pd.DataFrame, directory: Path) -> None:
    """Label a third of the rows as patients, whose recorded age is lower than that of their brain."""
    is_patient = np.random.default_rng(0).random(len(table)) < 1 / 3
    age_slopes = table.filter(regex="_thickness$").apply(lambda values: compute_within_site_slope(values, table))
    designs = {
        "recorded age lowered": table.assign(age=table["age"] - PLANTED_GAP_YEARS * is_patient + PLANTED_GAP_YEARS),
        "cortex thinned": table.assign(
            **table[age_slopes.index] + PLANTED_GAP_YEARS * np.outer(is_patient, age_slopes)
        ),
    }
    rows = []
    for name, design in designs.items():
        study = create_study(
            design.copy().assign(diagnosis=np.where(is_patient, "patient", "control")), directory / name
        )
        gaps = study.fit("age").summary["gap"]
        rows.append({"design": name, **{group: gap["mean"] for group, gap in gaps.items()}})
    print_table(f"Mean brain-age gap, with {PLANTED_GAP_YEARS} years planted in the patients", rows)


def compute_within_site_slope(values: pd.Series, table: pd.DataFrame) -> float:
    centered_age = table["age"] - table.groupby("site")["age"].transform("mean")
    return float(centered_age @ values / (centered_age @ centered_age))


def benchmark_conversion(study: Study, table: pd.DataFrame, directory: Path, repeat_count: int) -> None:
    """Simulate yearly visits that vary by a month, with a hazard that rises as the cortex thins."""
    thickness = table.filter(regex="_thickness$").mean(axis=1)
    thickness -= thickness.groupby(table["site"]).transform("mean")
    risk_score, rows = -(thickness / thickness.std()).to_numpy(), []
    for name, dropout_slope in (("at random", 0.0), ("higher with the risk", 0.5)):
        results = []
        for seed in range(repeat_count):
            rng = np.random.default_rng(seed)
            onset = rng.exponential(1 / (0.09 * np.exp(0.8 * risk_score)))
            dropout = rng.exponential(1 / (0.2 * np.exp(dropout_slope * risk_score)))
            years = np.arange(6) + np.c_[np.zeros(len(table)), rng.normal(0, 1 / 12, (len(table), 5))]
            indices, visit_numbers = np.nonzero(years < dropout[:, None])
            times = years[indices, visit_numbers]
            states = np.where(times >= onset[indices], "AD", "MCI")
            visits = pd.DataFrame({"participant_id": table.index[indices], "years": times, "dx": states})
            visits.to_csv(directory / "visits.csv", index=False)
            fit = study.fit(
                "dx",
                outcome="conversion",
                positive="AD",
                horizon=HORIZON_YEARS,
                time="years",
                visits=directory / "visits.csv",
            )
            has_converted = pd.Series(onset <= HORIZON_YEARS, table.index)
            results.append(
                {
                    "true risk": has_converted.mean(),
                    "stated risk": fit.summary["prevalence"],
                    "mean probability": fit.predictions["probability_converted"].mean(),
                    "fraction kept": fit.summary["n"] / len(table),
                    "concordance": fit.metrics["concordance"],
                    "AUC": fit.metrics["auc"],
                    "AUC without censoring": roc_auc_score(
                        has_converted[fit.predictions.index], fit.predictions["score"]
                    ),
                }
            )
        rows.append({"drop-out": name, **pd.DataFrame(results).mean().to_dict()})
    print_table(f"Conversion within {HORIZON_YEARS} years, over {repeat_count} simulations", rows)


def main() -> None:
    parts = ("sites", "missing", "gap", "conversion")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("MEGAMORPH_DATA"))
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--splits", type=int, default=20, help="random halves of each calibrated site")
    parser.add_argument("--repeats", type=int, default=5, help="simulations of the conversion times")
    options = parser.parse_args()
    logging.getLogger("megamorph").setLevel(logging.ERROR)
    table = pd.read_csv(options.data / "tables/fcon1000.csv", index_col="sub_id").rename_axis("participant_id")
    table = table.filter(regex="^(age|sex|site|.*_thickness)$").copy().assign(half=np.arange(len(table)) % 2)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        study = create_study(table, directory / "fcon")
        if "sites" in options.parts:
            benchmark_sites(study, table, options.splits)
        if "missing" in options.parts:
            benchmark_missing_measures(study, table)
        if "gap" in options.parts:
            benchmark_gap(table, directory)
        if "conversion" in options.parts:
            benchmark_conversion(study, table, directory, options.repeats)


if __name__ == "__main__":
    main()
