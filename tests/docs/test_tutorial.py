import re
import shlex
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from megamorph.simulate import REGIONS

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"


@pytest.mark.manual
def test_tutorial_runs_and_matches_ground_truth(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, code in re.findall(r"```(\w*)\n(.*?)```", TUTORIAL.read_text("utf-8"), re.DOTALL):
        if language == "python":
            exec(code, namespace)
            continue
        for line in code.splitlines():
            result = cli(*shlex.split(line.removeprefix("megamorph ")))
            assert result.exit_code == 0, f"{line}\n{result.stderr}"

    truth, predictions = (pd.read_csv(name, sep="\t") for name in ("clinic/participants.tsv", "predictions.tsv"))
    is_patient = truth["diagnosis"] == "patient"
    probabilities = predictions["probability_patient"]
    assert probabilities[is_patient].min() > probabilities[~is_patient].max()
    assert np.abs(namespace["ages"]["prediction"].to_numpy() - truth["age"]).mean() < 10
    t_map = nib.load("maps/gm_t.nii.gz")
    peak = nib.affines.apply_affine(t_map.affine, np.unravel_index(np.nanargmin(t_map.get_fdata()), t_map.shape))
    assert REGIONS[0].contains(namespace["study"].mni_coordinates([peak]))
    assert "diagnosis" in Path("report.html").read_text("utf-8")
