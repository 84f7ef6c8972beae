"""The tails of the z-scores of held-out controls, for fcon1000's volumes, optionally compared with PCNtoolkit.

Each tail beyond 1.96 should hold 2.5% of the controls, and 0.13% should lie above 3.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from measurement import print_table

from megamorph import Study

FOLD_COUNT = 5
HEAD_SIZE = "EstimatedTotalIntraCranialVol"
VENTRICLES = ["Left-Lateral-Ventricle", "Right-Lateral-Ventricle", "3rd-Ventricle"]
HIPPOCAMPI = ["Left-Hippocampus", "Right-Hippocampus"]
NUCLEI = ["Left-Thalamus-Proper", "Left-Putamen", "Left-Amygdala"]
MEASURES = [*VENTRICLES, *HIPPOCAMPI, *NUCLEI]


def read_controls(data_directory: Path) -> pd.DataFrame:
    table = pd.read_csv(data_directory / "tables/fcon1000.csv", usecols=["age", "sex", "site", HEAD_SIZE, *MEASURES])
    table = table.assign(participant_id=[f"p{index}" for index in range(len(table))])
    shuffled = table.sample(frac=1, random_state=0).sort_values("site", kind="stable")
    table["fold"] = pd.Series(np.arange(len(table)) % FOLD_COUNT, shuffled.index)
    return table


def compute_held_out_z_scores(table_path: Path, table: pd.DataFrame) -> pd.DataFrame:
    study = Study(table_path.with_name("study.zarr"), workers=1)
    study.add(table_path, name="volumes_table", measures=MEASURES)
    folds = []
    for fold in range(FOLD_COUNT):
        z_scores = study.normative(controls=f"fold != {fold}").tables["regional_z"].set_index("participant_id")
        folds.append(z_scores.reindex(table["participant_id"][table["fold"] == fold]))
    return pd.concat(folds)


def tabulate_tails(method: str, z_scores: pd.DataFrame, table: pd.DataFrame) -> list[dict[str, object]]:
    z_scores, head_size = z_scores.reindex(table["participant_id"]), table[HEAD_SIZE].to_numpy()
    is_small_head, is_older = head_size < np.quantile(head_size, 0.2), table["age"].to_numpy() > 45
    site_sizes = table.groupby("site")["site"].transform("size").to_numpy()
    subsets = {
        "all measures": z_scores[MEASURES],
        "ventricles": z_scores[VENTRICLES],
        "ventricles, over 45": z_scores[VENTRICLES][is_older],
        "hippocampi": z_scores[HIPPOCAMPI],
        "hippocampi, smallest fifth of heads": z_scores[HIPPOCAMPI][is_small_head],
        "all measures, smallest fifth of heads": z_scores[MEASURES][is_small_head],
        "all measures, sites under 15": z_scores[MEASURES][site_sizes < 15],
    }
    rows: list[dict[str, object]] = []
    for name, subset in subsets.items():
        z = subset.dropna().to_numpy()
        masks = {"% < -1.96": z < -1.96, "% > 1.96": z > 1.96, "% > 3": z > 3, "% < 5th centile": z < -1.645}
        percentages = {key: 100 * mask.mean() for key, mask in masks.items()}
        rows.append({"method": method, "values": name, "n": z.size, **percentages})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("MEGAMORPH_DATA"))
    parser.add_argument("--peer-python", type=Path, help="An interpreter that has pcntoolkit.")
    options = parser.parse_args()
    table = read_controls(options.data)
    with tempfile.TemporaryDirectory() as directory:
        table_path, peer_path = Path(directory, "controls.csv"), Path(directory, "peer.csv")
        table.to_csv(table_path, index=False)
        start_time = time.process_time()
        rows = tabulate_tails("megamorph", compute_held_out_z_scores(table_path, table), table)
        print(f"megamorph: {time.process_time() - start_time:.1f} CPU seconds")
        if options.peer_python:
            script = Path(__file__).with_name("peer_normative.py")
            subprocess.run([options.peer_python, script, table_path, peer_path, HEAD_SIZE, *MEASURES], check=True)
            rows += tabulate_tails("PCNtoolkit", pd.read_csv(peer_path, index_col=0), table)
    print_table("fcon1000: z-scores of held-out controls", rows)


if __name__ == "__main__":
    main()
