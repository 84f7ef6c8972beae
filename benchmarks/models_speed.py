"""The speed of the models: compared with scikit-learn's Gaussian process and nilearn's Decoder, and at scale."""

import argparse
import json
import tempfile
import warnings
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from measurement import measure_cpu_time, print_table, run_megamorph
from nilearn.decoding import Decoder
from scipy.ndimage import gaussian_filter
from sklearn import gaussian_process
from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct, WhiteKernel
from sklearn.metrics import roc_auc_score
from study_utils import write_synthetic_features
from threadpoolctl import threadpool_limits

from megamorph import Study
from megamorph.anatomy.features.registry import list_default_feature_sets
from megamorph.learn.estimators.gaussian_process import GaussianProcessRegressor
from megamorph.workflows.ingest import add_manifest_rows


def benchmark_gaussian_process(scan_count: int, _directory: Path) -> None:
    """Time two implementations that each learn the scale of a linear kernel, a constant and the noise variance."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(scan_count, 2000)) / 2000**0.5
    target = features @ rng.normal(size=2000) + 0.7 * rng.normal(size=scan_count)
    target = (target - target.mean()) / target.std()
    peer_kernel = ConstantKernel() * DotProduct(0, "fixed") + ConstantKernel(1, (1, 1e3)) + WhiteKernel()
    model, peer = GaussianProcessRegressor(tol=1e-6), gaussian_process.GaussianProcessRegressor(peer_kernel, alpha=0)
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        _, megamorph_seconds = measure_cpu_time(lambda: model.fit(features @ features.T, target))
        _, peer_seconds = measure_cpu_time(lambda: peer.fit(features, target))
    rows = [
        {
            "method": method,
            "CPU s": seconds,
            "log evidence": f"{log_evidence:.4f}",
            "time / megamorph's": seconds / megamorph_seconds,
        }
        for method, seconds, log_evidence in (
            ("megamorph", megamorph_seconds, model.log_evidence_),
            ("scikit-learn", peer_seconds, peer.log_marginal_likelihood_value_),
        )
    ]
    print_table(f"Gaussian process regression on {scan_count:,} scans", rows)


def benchmark_decoder(scan_count: int, directory: Path) -> None:
    """Time a linear SVM from files, with C tuned inside each of ten folds.

    The time of megamorph includes `add`, process start-up and the kernel.
    """
    rng, shape, affine = np.random.default_rng(0), (40, 48, 40), np.diag([4.0, 4, 4, 1])
    participant_ids = [f"p{index:05}" for index in range(scan_count)]
    table = pd.DataFrame({"participant_id": participant_ids, "patient": np.arange(scan_count) % 2})
    table["map"] = [str(directory / f"{participant_id}.nii") for participant_id in participant_ids]
    for is_patient, path in zip(table["patient"], table["map"], strict=True):
        values = gaussian_filter(rng.normal(size=shape), 1) * 6
        values[10:18, 10:18, 10:18] += 0.6 * is_patient
        nib.save(nib.Nifti1Image(values.astype(np.float32), affine), path)
    table_path, study_path, output_path = directory / "table.csv", directory / "study", directory / "out.tsv"
    table.to_csv(table_path, index=False)
    add_result = run_megamorph("add", table_path, study_path, "--name", "gm", "--maps", "map")
    fit_result = run_megamorph("fit", study_path, "--target=patient", "--model=svm", "--out", output_path, "--json")
    folds, mask = pd.read_csv(output_path, sep="\t")["fold"], nib.Nifti1Image(np.ones(shape, np.uint8), affine)

    def cross_validate_peer() -> float:
        fold_aucs = []
        for fold in set(folds):
            train, test = table[folds != fold], table[folds == fold]
            peer = Decoder("svc", mask=mask, cv=5, screening_percentile=100, scoring="roc_auc")
            peer.fit(list(train["map"]), train["patient"].to_numpy())
            fold_aucs.append(roc_auc_score(test["patient"], peer.decision_function(list(test["map"]))))
        return float(np.mean(fold_aucs))

    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        peer_auc, peer_seconds = measure_cpu_time(cross_validate_peer)
    megamorph_seconds = add_result.cpu_seconds + fit_result.cpu_seconds
    rows = [
        {"method": method, "CPU s": seconds, "AUC": auc, "time / megamorph's": seconds / megamorph_seconds}
        for method, seconds, auc in (
            ("megamorph", megamorph_seconds, json.loads(fit_result.stdout)["metrics"]["auc"]),
            ("nilearn", peer_seconds, peer_auc),
        )
    ]
    print_table(f"Ten-fold linear SVM on {scan_count:,} maps of {np.prod(shape):,} voxels", rows)


def create_synthetic_study(scan_count: int, study_path: Path) -> None:
    """Create a study of 20 sites with the default number of feature sets.

    The sets have only 1,000 features each, because the time of `fit` on stored kernels does not depend on that number.
    """
    rng, study = np.random.default_rng(0), Study(study_path)
    scan_ids = [f"p{index:05}" for index in range(scan_count)]
    sites, ages = rng.integers(20, size=scan_count), rng.uniform(20, 80, scan_count)
    is_patient = (rng.random(scan_count) < 0.3).astype(int)
    columns = {"participant_id": scan_ids, "session_id": "", "site": sites, "age": ages, "patient": is_patient}
    entries = add_manifest_rows(study.context, pd.DataFrame(columns, scan_ids))
    factors = np.column_stack([ages / 6, 2 * is_patient, rng.normal(size=(20, 3))[sites], np.zeros((scan_count, 100))])
    factors += rng.normal(size=factors.shape)
    for index in range(len(list_default_feature_sets())):
        values = factors @ rng.normal(size=(factors.shape[1], 1000)) + 30 * rng.normal(size=(scan_count, 1000))
        write_synthetic_features(study, f"set{index}", entries.values(), values)
    run_megamorph("kernel", study_path)


def benchmark_large_cohort(scan_count: int, directory: Path) -> None:
    study_path = directory / "cohort.zarr"
    if not study_path.exists():
        create_synthetic_study(scan_count, study_path)
    rows = []
    for target, metric in (("age", "r"), ("patient", "auc")):
        result = run_megamorph("fit", study_path, "--target", target, "--workers", 2, "--json")
        score = f"{metric} {json.loads(result.stdout)['metrics'][metric]:.3f}"
        rows.append(
            {"target": target, "minutes": result.wall_seconds / 60, "GB": result.total_peak_mb / 1000, "score": score}
        )
    print_table(f"The default ten-fold validation of {scan_count:,} scans on two workers", rows)


# The function and default number of scans of each benchmark.
BENCHMARKS = {
    "process": (benchmark_gaussian_process, 2000),
    "decoder": (benchmark_decoder, 1000),
    "cohort": (benchmark_large_cohort, 10_000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("--scans", type=int)
    parser.add_argument("--folder", dest="directory", type=Path, help="a directory in which to keep the simulated data")
    options = parser.parse_args()
    run_benchmark, default_scan_count = BENCHMARKS[options.benchmark]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.directory or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        run_benchmark(options.scans or default_scan_count, directory.resolve())


if __name__ == "__main__":
    main()
