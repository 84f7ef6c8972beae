"""Start-up cost, measured by the libraries that a command imports."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from megamorph import Study

SLOW_LIBRARIES = {"matplotlib", "numba", "xarray", "zarr"}
SCRIPT = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import megamorph.__main__"


def list_imported_modules(*arguments):
    return set(subprocess.check_output([sys.executable, "-c", SCRIPT, *map(str, arguments)], text=True).split())


@pytest.mark.parametrize("arguments", [["--help"], ["fit", "--help"]])
def test_help_imports_no_numerical_library(arguments):
    assert list_imported_modules(*arguments) & {"nibabel", "numpy", "pandas", "rich"} == set()


def test_status_imports_no_slow_library(finished_small_study):
    modules = list_imported_modules("status", finished_small_study.store.location)
    assert modules & {*SLOW_LIBRARIES, "dask", "distributed", "sklearn"} == set()


def test_check_imports_no_slow_library(cohort_table):
    assert list_imported_modules("check", cohort_table, "--target", "age") & SLOW_LIBRARIES == set()


@pytest.mark.slow
def test_predict_from_measures_imports_no_plotting_or_array_store_library(client, write_tsv, tmp_path):
    ages = np.arange(20, 50)
    table = write_tsv(pd.DataFrame({"participant_id": [f"p{age}" for age in ages], "age": ages, "size": np.sqrt(ages)}))
    study = Study(tmp_path / "study")
    study.add(table, name="measures", measures="size")
    study.fit("age", save=tmp_path / "age.model")
    modules = list_imported_modules("predict", tmp_path / "age.model", table, "--out", tmp_path / "predictions.tsv")
    # Loading a model registers every stored class, and the regional models' modules import Numba.
    assert modules & SLOW_LIBRARIES <= {"numba"}
