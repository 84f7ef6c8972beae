import inspect
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import megamorph
from megamorph import Study, workflows
from megamorph.pipeline.feature_sets import get_default_feature_names

USER_SCRIPT = """\
import megamorph

study = megamorph.Study("study.zarr")
reveal_type(study.fit("age", confounds=["sex"], folds=5))
reveal_type(study.vbm("age", "maps", icv=False))
reveal_type(megamorph.load_model("age.model").calibrate("controls.tsv", name="clinic"))
reveal_type(megamorph.check("scans.tsv", targets=["age"]))
study.fit("age", confonds=["sex"])
study.fit("age", folds="five")
study.fit()
megamorph.Studdy("study.zarr")
"""


def test_mypy_checks_user_script(tmp_path):
    (tmp_path / "script.py").write_text(USER_SCRIPT)
    # Skipping third-party packages saves a minute, and none of them takes part in the script's calls.
    options = ["--strict", "--follow-imports=silent", "--no-site-packages", "--ignore-missing-imports"]
    environment = os.environ | {"MYPYPATH": str(Path(megamorph.__file__).parents[1])}
    command = [sys.executable, "-m", "mypy", *options, "script.py"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    messages = {}
    for line in result.stdout.splitlines():
        if line.startswith("script.py:"):
            messages.setdefault(int(line.split(":")[1]), line)
    expected_messages = {
        4: '.Fit"',
        5: '.AnalysisResult"',
        6: '.Model"',
        7: '.CheckResult"',
        8: 'error: Unexpected keyword argument "confonds"',
        9: 'error: Argument "folds"',
        10: 'error: Missing positional argument "target"',
        11: 'error: Module has no attribute "Studdy"',
    }
    assert messages.keys() == expected_messages.keys(), result.stdout + result.stderr
    for line_number, expected in expected_messages.items():
        assert expected in messages[line_number]


@pytest.mark.parametrize("package", [megamorph, workflows])
def test_lazy_exports_resolve_to_definitions(package):
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__


def test_methods_document_their_options():
    signature = inspect.signature(Study("study.zarr").vbm)
    positional_names = [name for name, item in signature.parameters.items() if item.kind is not item.KEYWORD_ONLY]
    assert positional_names == ["target", "out"]
    assert signature.parameters["permutations"].default == 5000
    assert "confounds : Sequence[str], default ()\n    Columns to adjust for." in inspect.getdoc(Study.vbm)
    fit_docstring = inspect.getdoc(Study.fit)
    assert fit_docstring.index("Parameters\n") < fit_docstring.index("Returns\n")


def test_misspelled_option_raises_before_any_work(tmp_path):
    with pytest.raises(TypeError, match="confonds"):
        Study(tmp_path / "study").run("scans.tsv", confonds=["sex"])
    assert not (tmp_path / "study").exists()


def test_dataset_is_lazy_and_matches_zarr(finished_study, cohort_frame):
    dataset = finished_study.dataset
    name = get_default_feature_names(finished_study.context.read_snapshot())[0]
    scan_ids = cohort_frame["participant_id"].tolist()
    np.testing.assert_allclose(dataset["age"].sel(scan=scan_ids), cohort_frame["age"])
    for variable in (f"features_{name}", f"kernel_{name}", "jacobian", "deformation"):
        assert dataset[variable].chunks
    root = zarr.open_group(finished_study.store.location, mode="r")
    np.testing.assert_array_equal(dataset[f"features_{name}"], root[f"features/{name}"][:])
    np.testing.assert_array_equal(dataset[f"kernel_{name}"], root[f"kernels/{name}/0-0/products"][:])
    np.testing.assert_array_equal(root["images/0/t1"][:], finished_study.scan(scan_ids[0]).dataobj)
    gray_matter_ml = dataset["modulated"].sel(tissue="gm")[0].sum() * 4**3 / 1000
    assert float(gray_matter_ml) == pytest.approx(float(dataset["gm_ml"][0]), rel=0.03)
