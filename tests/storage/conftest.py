import tarfile
from pathlib import Path

import pytest

from megamorph import Study
from megamorph.storage.store import StudyStore


@pytest.fixture
def store(tmp_path):
    return StudyStore(tmp_path)


@pytest.fixture
def small_study(tmp_path):
    """The format-1 study: two processed scans, and the external feature set "markers" for twelve participants."""
    with tarfile.open(Path(__file__).parents[1] / "formats/study-1.tar.gz") as archive:
        archive.extractall(tmp_path / "study.zarr", filter="data")
    return Study(tmp_path / "study.zarr")
