"""Write a small study and a model in the current formats, with the values that reading them must give.

Run this script when a format version is incremented. The fixtures of a released version are never regenerated.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from megamorph import Study, load_model
from megamorph.simulate import simulate_cohort
from megamorph.storage.metadata import FORMAT_VERSION
from megamorph.storage.model_file import MODEL_FORMAT_VERSION

FIXTURE_DIRECTORY = Path(__file__).parent


def write_model_fixture(scan_table, measure_table, directory):
    study = Study(directory / "training", workers=1)
    study.run(scan_table, voxel=8, widths=[40])
    study.add(measure_table, name="markers", measures=["marker"])
    stem = FIXTURE_DIRECTORY / f"model-{MODEL_FORMAT_VERSION}"
    model_path, scan_path = stem.with_suffix(".model"), stem.with_suffix(".nii.gz")
    study.fit("age", features=["momentum", "volumes"], save=model_path)
    shutil.copy(directory / pd.read_csv(scan_table, sep="\t")["path"][0], scan_path)
    expected = load_model(model_path).predict(scan_path, workers=1)[["prediction", "sd"]].iloc[0].to_dict()
    stem.with_suffix(".json").write_text(json.dumps(expected) + "\n")


def write_study_fixture(scan_table, measure_table, directory):
    # Two scans show the layout of the images as well as twelve would.
    scans = pd.read_csv(scan_table, sep="\t")[:2]
    scans.to_csv(directory / "two_scans.tsv", sep="\t", index=False)
    scan_ids = scans["participant_id"].tolist()
    study = Study(directory / "study", workers=1)
    study.add(measure_table, name="markers", measures=["marker"])
    study.run(directory / "two_scans.tsv", site="site", voxel=8, widths=[40])
    findings = [
        study.fit("age", features="markers", site="none").summary["verdict"],
        study.vbm("age", features="markers", site="none", permutations=99).summary[1],
    ]
    study.store.delete_object("report.html")
    stem = FIXTURE_DIRECTORY / f"study-{FORMAT_VERSION}"
    shutil.make_archive(stem, "gztar", study.store.directory, owner="root", group="root")

    snapshot = study.context.read_snapshot()
    expected = {
        "findings": findings,
        "ages": snapshot.phenotypes["age"].to_dict(),
        "scan_sums": {scan_id: float(np.sum(study.scan(scan_id).dataobj, dtype=float)) for scan_id in scan_ids},
        "grey_ml": snapshot.volumes["gm"].to_dict(),
        "kernels": {name: snapshot.read_kernel(name, scan_ids).tolist() for name in snapshot.kernel_names},
        "markers": snapshot.get_feature_rows("markers", scan_ids).read().tolist(),
        "mean_jacobians": study.dataset["jacobian"].mean(["x", "y", "z"]).values.tolist(),
    }
    stem.with_suffix(".json").write_text(json.dumps(expected, indent=1) + "\n")


def main():
    with tempfile.TemporaryDirectory(prefix="fixture-") as directory_name:
        directory = Path(directory_name)
        cohort = simulate_cohort(12, voxel_mm=6, sites=2)
        scan_table, measure_table = cohort.write(directory), directory / "measures.tsv"
        measures = cohort.table[["participant_id", "age"]].assign(marker=cohort.table["age"] ** 0.5)
        measures.to_csv(measure_table, sep="\t", index=False)
        write_model_fixture(scan_table, measure_table, directory)
        write_study_fixture(scan_table, measure_table, directory)


if __name__ == "__main__":
    main()
