"""Held-out z-scores from PCNtoolkit's warped, heteroscedastic Bayesian linear regression, for `normative_tails.py`.

It runs in an environment of its own. The arguments are the table, the output file, head size and the measures.
"""

import contextlib
import io
import sys
import time
from pathlib import Path

import pandas as pd
from pcntoolkit import BLR, BsplineBasisFunction, NormativeModel, NormData


def score_fold(table: pd.DataFrame, fold: int, head_size: str, measures: list[str], directory: Path) -> pd.DataFrame:
    train, test = (
        NormData.from_dataframe(name, rows, ["age", head_size], ["sex", "site"], measures)
        for name, rows in (("train", table[table["fold"] != fold]), ("test", table[table["fold"] == fold]))
    )
    regression = BLR(
        fixed_effect=True,
        heteroskedastic=True,
        warp_name="WarpSinhArcsinh",
        warp_reparam=True,
        basis_function_mean=BsplineBasisFunction(basis_column=0, degree=3, nknots=5),
    )
    model = NormativeModel(
        regression, savemodel=False, evaluate_model=False, saveresults=False, saveplots=False, save_dir=str(directory)
    )
    model.fit(train)
    z_scores = model.compute_zscores(test)["Z"].sel(response_vars=measures).to_numpy()
    return pd.DataFrame(z_scores, table["participant_id"][table["fold"] == fold], measures)


def main() -> None:
    table_path, output_path, head_size, *measures = sys.argv[1:]
    table, directory, start_time = pd.read_csv(table_path), Path(output_path).parent, time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        folds = [score_fold(table, fold, head_size, measures, directory) for fold in table["fold"].unique()]
    pd.concat(folds).to_csv(output_path)
    print(f"PCNtoolkit: {time.process_time() - start_time:.1f} CPU seconds")


if __name__ == "__main__":
    main()
