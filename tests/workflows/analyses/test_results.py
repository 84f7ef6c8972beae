"""The output directories of analyses, and their stored results in the report."""

import pytest

from megamorph import MegamorphError


def test_rerun_deletes_only_its_own_stale_files(planted, tmp_path):
    (tmp_path / "user.tsv").write_text("original")
    planted.study.vbm("diagnosis", tmp_path, permutations=19)
    planted.study.vbm("diagnosis", tmp_path, permutations=19, tfce=False)
    assert not list(tmp_path.glob("*tfce*"))
    planted.study.vbm(out=tmp_path, formula="C(subtype)", contrast="subtype", permutations=19, overwrite=True)
    assert {path.name for path in tmp_path.glob("gm_[tF].nii.gz")} == {"gm_F.nii.gz"}
    planted.study.normative("diagnosis", tmp_path, overwrite=True)
    planted.study.normative("diagnosis", tmp_path, where="site == 1", overwrite=True)
    assert len(list((tmp_path / "z").iterdir())) == len(planted.table) // 3
    assert (tmp_path / "user.tsv").read_text() == "original"
    with pytest.raises(MegamorphError, match="not a writable directory"):
        planted.study.vbm("diagnosis", tmp_path / "user.tsv")


def test_report_keeps_variants_and_shareable_report_omits_small_groups(grouped_study):
    grouped_study.vbm("dx", where="dx != MCI", permutations=19)
    grouped_study.vbm("dx", where="dx != MCI", confounds=["age"], permutations=19)
    three_patients = "dx == CN or " + " or ".join(f"participant_id == p05{digit}" for digit in range(3))
    grouped_study.vbm("dx", where=three_patients, permutations=19)
    grouped_study.network("dx", where=three_patients, permutations=99)
    full_html, shareable_html = grouped_study.report().html, grouped_study.report(shareable=True).html
    assert "in m, where dx != MCI" in shareable_html
    assert "in m, given age, where dx != MCI" in shareable_html
    assert shareable_html.count("describes a group of fewer than 5") == 2
    assert "27 people" in full_html
    assert "27 people" not in shareable_html


def test_shareable_report_omits_scatter_plots_and_single_participant_groups(grouped_study):
    grouped_study.normative(controls="participant_id != p007")
    grouped_study.cluster(controls="dx == CN", most=2)
    full_html, shareable_html = grouped_study.report().html, grouped_study.report(shareable=True).html
    for private_caption in ("z-scores, and the band", "first components", "not controls, by region"):
        assert private_caption in full_html
        assert private_caption not in shareable_html
    assert "In the 1 other scans" not in shareable_html
