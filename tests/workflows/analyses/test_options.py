"""Invalid options of the analyses."""

import pytest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("vbm --target age --confound months", "are collinear"),
        ("vbm --target diagnosis --contrast diagnosis[AD]", "cannot be estimated"),
        ("vbm --target diagnoses", "did you mean diagnosis"),
        ("vbm --target site", "set `--site none`"),
        ("vbm --target age --controls subtype==0", "compares groups"),
        ("vbm --target sex --controls subtype==0", "compares groups of 'sex'"),
        ("network --target age --controls subtype==0", "compares groups of 'age'"),
        ("network --target subtype --controls subtype==0 --positive 1", "not both"),
        ("vbm", "Specify the test"),
        ("vbm --target age --permutations 3", "`--permutations` must be between"),
        ("vbm --target age --tissue wm", "names wm, but 'gm' has only"),
        ("network --target site", "site is collinear with"),
        ("network --target age --states 4", "`--states` must be 2 or 3"),
        ("cluster --controls age>79.5", "too few controls"),
        ("cluster --method magic", "`--method` must be one of"),
        ("normative --controls age>78", "too few controls"),
        ("weights --target age --model tree --folds 2", "linear model"),
        ("caricature --modes 2", "T1"),
        ("change", "T1"),
    ],
)
def test_invalid_options_are_rejected_before_writing(planted, cli, tmp_path, arguments, message):
    command, *options = arguments.split()
    result = cli(command, planted.study, *options, "--out", tmp_path / "out")
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (tmp_path / "out").exists()
