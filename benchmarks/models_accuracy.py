"""The accuracy of the default model on real tables and slices, compared with tuned scikit-learn models.

Both use the same folds.
"""

import argparse
import os
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from measurement import print_table
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from megamorph import Fit, Study


def read_features_and_target(fit: Fit) -> tuple[np.ndarray, np.ndarray]:
    source = fit.experiment.source
    return source.read(source.names[0], np.arange(len(source))).astype(float), fit.experiment.task.targets[:, 0]


def benchmark_age_from_thickness(study: Study) -> None:
    rows = []
    for cv, site in (("kfold", "none"), ("kfold", "site"), ("site", "site")):
        fit = study.fit("age", cv=cv, site=site)
        features, target = read_features_and_target(fit)
        if (cv, site) == ("kfold", "site"):  # megamorph uses each participant's site here, so the peer gets it too.
            site_codes = fit.experiment.task.site_codes
            features = np.hstack([features, np.eye(site_codes.max() + 1)[site_codes]])
        ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 5, 29)))
        errors = [
            ridge.fit(features[train], target[train]).predict(features[test]) - target[test]
            for train, test in fit.evaluation.splits
        ]
        rows.append(
            {
                "--cv": cv,
                "--site": site,
                "megamorph": fit.metrics["mae"],
                "ridge": np.abs(np.concatenate(errors)).mean(),
                "site alone": fit.summary["baseline"]["mae"],
            }
        )
    print_table("fcon1000: mean absolute error of age from cortical thickness, in years", rows)


def benchmark_rbf_terms(study: Study) -> None:
    rows = []
    for model in ("gp", "gp-rbf"):
        start_time = time.process_time()
        error = study.fit("age", model=model, site="site").metrics["mae"]
        rows.append({"--model": model, "error": error, "CPU seconds": time.process_time() - start_time})
    print_table("fcon1000: mean absolute error of age from all measures, in years", rows)


def benchmark_dementia_from_thickness(study: Study, shuffle_count: int) -> None:
    """Report the pooled AUC and the mean AUC of the folds. No method uses age or sex."""
    svm_grid = [{"kernel": ["linear"], "C": [0.001, 0.01, 0.1, 1]}, {"C": [0.3, 1, 10], "gamma": [0.002, 0.016]}]
    boosting = HistGradientBoostingClassifier(max_iter=60, max_bins=32, learning_rate=0.05)
    peers = {
        "SVM": make_pipeline(StandardScaler(), GridSearchCV(SVC(), svm_grid, scoring="roc_auc", cv=3)),
        "gradient boosting": GridSearchCV(boosting, {"max_depth": [1, 3]}, scoring="roc_auc", cv=3),
    }
    rows = []
    for seed in range(shuffle_count):
        fit = study.fit("dementia", where="age >= 60", default_confounds=False, seed=seed)
        features, target = read_features_and_target(fit)
        labeled_indices, splits = fit.experiment.task.labeled_indices, fit.evaluation.splits
        scores = {method: np.zeros(len(target)) for method in ("megamorph", *peers)}
        scores["megamorph"][labeled_indices] = fit.predictions["score"]
        for (method, peer), (train, test) in product(peers.items(), splits):
            scores[method][test] = peer.fit(features[train], target[train]).decision_function(features[test])
        for method, values in scores.items():
            pooled_auc = roc_auc_score(target[labeled_indices], values[labeled_indices])
            fold_auc = np.mean([roc_auc_score(target[test], values[test]) for _, test in splits])
            rows.append({"method": method, "pooled folds": pooled_auc, "mean of the folds": fold_auc})
    means = pd.DataFrame(rows).groupby("method", sort=False, as_index=False).mean()
    print_table(f"OASIS thickness: AUC for dementia at 60 or over, {shuffle_count} shuffles", means.to_dict("records"))


def benchmark_tables(data_directory: Path, directory: Path, shuffle_count: int) -> None:
    fcon, oasis = (Study(directory / name, workers=1) for name in ("fcon_measures", "oasis_thickness"))
    fcon_path = data_directory / "tables/fcon1000.csv"
    fcon.add(fcon_path, name="measures", measures=pd.read_csv(fcon_path).loc[:, "sex":"avg_en"].columns[1:-1].tolist())
    benchmark_rbf_terms(fcon)
    table = pd.read_csv(data_directory / "tables/oasis_thickness.csv").dropna(subset="cdr")
    table.assign(dementia=np.where(table["cdr"] > 0, "dementia", "control")).to_csv(
        directory / "oasis.csv", index=False
    )
    oasis.add(directory / "oasis.csv", name="cortex", measures="*_thickness")
    benchmark_dementia_from_thickness(oasis, shuffle_count)


def benchmark_dementia_from_slices(study: Study, shuffle_count: int) -> None:
    """Report the pooled AUC and the mean AUC of the folds, because the SVM's scores have a scale for each fold."""
    aucs: dict[str, list[tuple[float, float]]] = {"megamorph": [], "linear SVM": []}
    for seed in range(shuffle_count):
        fit = study.fit("diagnosis", seed=seed)
        features, target = read_features_and_target(fit)
        features -= features.mean(axis=0)
        kernel = features @ features.T / features.var(axis=0).sum()
        labeled_indices, splits = fit.experiment.task.labeled_indices, fit.evaluation.splits
        megamorph_scores, svm_scores = np.zeros((2, len(target)))
        megamorph_scores[labeled_indices] = fit.predictions["score"]
        search = GridSearchCV(SVC(kernel="precomputed"), {"C": np.logspace(-2, 2, 9)}, scoring="roc_auc")
        for train, test in splits:
            search.fit(kernel[np.ix_(train, train)], target[train])
            svm_scores[test] = search.decision_function(kernel[np.ix_(test, train)])
        for method, scores in zip(aucs, (megamorph_scores, svm_scores), strict=True):
            fold_aucs = [roc_auc_score(target[test], scores[test]) for _, test in splits]
            aucs[method].append((roc_auc_score(target[labeled_indices], scores[labeled_indices]), np.mean(fold_aucs)))
    rows = []
    for method, values in aucs.items():
        pooled_auc, mean_fold_auc = np.mean(values, axis=0)
        rows.append({"method": method, "pooled folds": pooled_auc, "mean of the folds": mean_fold_auc})
    print_table(f"OASIS slices: AUC for dementia, averaged over {shuffle_count} shuffles", rows)


def benchmark_site_confounding(study: Study) -> None:
    rows = []
    for site, confounds in (("none", ()), ("site", ()), ("site", ("age", "gender"))):
        fit = study.fit("diagnosis", site=site, confounds=confounds)
        rows.append(
            {
                "--site": site,
                "--confound": " ".join(confounds),
                "AUC of the features": fit.metrics["auc"],
                "of the covariates alone": fit.summary["baseline"]["auc"],
            }
        )
    print_table("Pardoe: four diagnoses from FreeSurfer measures", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("MEGAMORPH_DATA"))
    parser.add_argument("--shuffles", type=int, default=10)
    parser.add_argument("--tables-only", action="store_true", help="Run only the RBF and thickness comparisons.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmark_tables(options.data, Path(directory), options.shuffles)
        if options.tables_only:
            return
        fcon, oasis, pardoe = (Study(Path(directory, name)) for name in ("fcon", "oasis", "pardoe"))
        fcon.add(options.data / "tables/fcon1000.csv", name="thickness", measures="*_thickness")
        benchmark_age_from_thickness(fcon)
        oasis.add(options.data / "oasis-slices/participants.tsv", name="gm", maps="gm_map")
        benchmark_dementia_from_slices(oasis, options.shuffles)
        pardoe.add(options.data / "tables/pardoe.csv", name="freesurfer", measures="freesurfer.*")
        benchmark_site_confounding(pardoe)


if __name__ == "__main__":
    main()
