"""Tests of the kernel cache, on a small package that is upgraded between subprocess runs."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from megamorph._utils import jit

SOURCES = {
    "constants.py": "OFFSET = 0\n",
    "outer/inner/callee.py": """
from example._utils.jit import jit_inline

@jit_inline
def scale(x):
    return 2 * x
""",
    "caller.py": """
import numba

from example._utils.jit import jit
from example.constants import OFFSET
from example.outer.inner.callee import scale

def compute(x):
    return scale(x) + OFFSET

def compute_with_numba_cache(x):
    return scale(x) + OFFSET
""",
}
SCRIPT = """
import json, sys
from example import caller

if sys.argv[1] == "numba":
    function = caller.numba.njit(cache=True)(caller.compute_with_numba_cache)
else:
    function = caller.jit(caller.compute)
print(json.dumps([function(json.loads(sys.argv[2])), bool(function.stats.cache_hits)]))
"""


@dataclass(frozen=True)
class ExamplePackage:
    directory: Path
    home_directory: Path

    def call_kernel(self, argument=10, *, cache="megamorph", **environment):
        """Return the kernel's result in a new process, and whether its code came from the cache."""
        variables = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
        variables |= {"HOME": str(self.home_directory), "XDG_CACHE_HOME": str(self.home_directory), **environment}
        command = [sys.executable, "-B", "-W", "error", "-c", SCRIPT, cache, str(argument)]
        output = subprocess.check_output(command, cwd=self.directory.parent, env=variables)
        return tuple(json.loads(output))

    def edit_source(self, name, old, new):
        path = self.directory / name
        path.write_text(path.read_text().replace(old, new))

    def block_in_tree_cache(self):
        # A file in the directory's place is unwritable for root too, unlike a directory without write permission.
        (self.directory / "_utils" / "__pycache__").touch()


@pytest.fixture
def package(tmp_path):
    directory = tmp_path / "example"
    for name, source in SOURCES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source)
    (directory / "_utils").mkdir()
    shutil.copy(jit.__file__, directory / "_utils")
    return ExamplePackage(directory, tmp_path / "home")


def test_changed_callee_is_recompiled(package):
    assert package.call_kernel() == (20, False)
    assert package.call_kernel() == (20, True)
    assert package.call_kernel(cache="numba") == (20, False)
    package.edit_source("outer/inner/callee.py", "2 * x", "3 * x")
    assert package.call_kernel() == (30, False)
    assert len(list(package.directory.rglob("kernels-*"))) == 1
    # Numba's own cache is untouched, and reproduces the defect.
    assert package.call_kernel(cache="numba") == (20, True)


@pytest.mark.slow
def test_changed_constant_is_recompiled(package):
    assert package.call_kernel() == (20, False)
    package.edit_source("constants.py", "0", "1")
    assert package.call_kernel() == (21, False)


@pytest.mark.slow
def test_unrelated_change_keeps_cache(package):
    package.call_kernel()
    (package.directory / "report.py").write_text("TITLE = 'Report'\n")
    (package.directory / "caller.py").touch()
    assert package.call_kernel() == (20, True)


@pytest.mark.slow
def test_signatures_are_cached_separately(package):
    package.call_kernel(10)
    assert package.call_kernel(0.25) == (0.5, False)
    assert package.call_kernel(10) == (20, True)


@pytest.mark.slow
def test_truncated_entry_is_recompiled(package):
    package.call_kernel()
    (entry,) = package.directory.rglob("*.nbc")
    entry.write_bytes(entry.read_bytes()[:100])
    assert package.call_kernel() == (20, False)


def test_numba_cache_dir_is_used(package, tmp_path):
    package.call_kernel(NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.nbc")] == ["cache"]


@pytest.mark.slow
def test_read_only_install_uses_user_cache(package):
    package.block_in_tree_cache()
    assert package.call_kernel() == (20, False)
    assert package.call_kernel() == (20, True)
    assert list(package.home_directory.rglob("*.nbc"))


def test_kernel_runs_without_writable_location(package):
    package.block_in_tree_cache()
    package.home_directory.touch()
    assert package.call_kernel() == (20, False)
