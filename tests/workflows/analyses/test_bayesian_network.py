"""`network`, on planted maps."""


def test_network_writes_regions_probabilities_and_diagram(planted, cli, tmp_path, read_voxels, read_tsv):
    cli("network", planted.study, "--target", "diagnosis", "--target", "sex", "--permutations", 199, "--out", tmp_path)
    assert planted.compute_dice(read_voxels(tmp_path / "gm_regions.nii.gz") > 0, "left", "right") > 0.8
    table = read_tsv(tmp_path / "probabilities_diagnosis.tsv")
    probabilities = table.set_index(["region 1", "region 2"])["probability_AD"]
    assert probabilities["high", "high"] < 0.1
    assert min(probabilities["low", "high"], probabilities["high", "low"]) > 0.9
    assert len(read_tsv(tmp_path / "probabilities_sex.tsv")) == 1
    assert (tmp_path / "network.png").read_bytes().startswith(b"\x89PNG")
