"""`weights`, on planted maps."""

import numpy as np
import pytest


@pytest.mark.parametrize(("model", "target"), [("compare", "diagnosis"), ("pattern", "left"), ("gp", "diagnosis")])
def test_pattern_recovers_the_planted_regions(planted, read_voxels, model, target):
    result = planted.study.weights(target, model=model, folds=3, atlas=planted.atlas_path, default_confounds=False)
    effects = ["left"] if target == "left" else ["left", "right"]
    pattern, weights = read_voxels(result.maps["gm_pattern"]), read_voxels(result.maps["gm_weights"])
    assert planted.compute_dice(pattern < pattern.min() / 2, *effects) > 0.8
    assert pattern @ weights == pytest.approx(1, abs=1e-3)
    is_affected = np.any([planted.masks[effect] for effect in effects], axis=0)
    assert np.median(read_voxels(result.maps["gm_pattern_stability"])[is_affected]) < -3
    relevance = result.tables["regional_relevance"].set_index("region")["percent"]
    assert relevance["Left side"] == pytest.approx(100 / len(effects), abs=25)
    if model != "gp":
        assert planted.compute_dice(read_voxels(result.maps["gm_regions"]) > 0, *effects) > 0.7


def test_weights_ignore_the_test_set(planted, cli, tmp_path, read_voxels):
    options = ["--target", "left", "--controls", "subtype == 0", "--site", "none"]
    cli("weights", planted.study, *options, "--test", "site == 3", "--out", tmp_path)
    expected = planted.study.weights("left", controls="subtype == 0", site="none", where="site < 3", folds=2)
    np.testing.assert_allclose(
        read_voxels(tmp_path / "gm_pattern.nii.gz"), read_voxels(expected.maps["gm_pattern"]), atol=1e-2
    )
    assert np.median(read_voxels(tmp_path / "gm_pattern_stability.nii.gz")[planted.masks["left"]]) < -3
