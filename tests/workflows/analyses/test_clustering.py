"""`cluster`, on planted maps and measures."""

import subprocess
import sys

import pytest
from sklearn.metrics import adjusted_rand_score

from megamorph import load_model


@pytest.mark.slow
def test_cluster_finds_subtypes_and_its_model_assigns_new_scans(planted, cli, tmp_path, read_tsv):
    options = ["--method", "mixture", "--most", 3, "--save", tmp_path / "model", "--out", tmp_path]
    assert "form 2 clusters" in cli("cluster", planted.study, "--target", "diagnosis", *options).stdout
    labels = read_tsv(tmp_path / "clusters.tsv")["cluster"]
    assert adjusted_rand_score(planted.table["subtype"], labels) > 0.9
    assert set(read_tsv(tmp_path / "comparison.tsv").query("q < 0.01")["column"]) == {"subtype", "left"}

    # Only a new process shows whether loading registers the model's class.
    script = "import sys, megamorph; megamorph.load_model(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path / "model"], check=True)
    model = load_model(tmp_path / "model")
    assert model.predict(planted.study)["prediction"].array[labels > 0].tolist() == labels[labels > 0].tolist()
    predictions, subtypes = model.predict(planted.directory / "new.tsv"), planted.new_table["subtype"].to_numpy()
    assert adjusted_rand_score(subtypes[subtypes > 0], predictions["prediction"][subtypes > 0]) == 1
    assert not predictions["outlier"].any()
    ages_in_months = planted.new_table[["participant_id"]].assign(age=planted.new_table["months"])
    ages_in_months.to_csv(tmp_path / "months.csv", index=False)
    assert model.predict(planted.directory / "new.tsv", table=tmp_path / "months.csv")["outlier"].all()


def test_cluster_excludes_participants_of_unknown_group(grouped_study):
    result = grouped_study.cluster(controls="dx == CN", most=2)
    assert (result.statistics["controls"], sum(result.statistics["sizes"]), len(result.excluded)) == (24, 30, 6)
