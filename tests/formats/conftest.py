import tarfile
from pathlib import Path

import pytest

from megamorph import Study


@pytest.fixture(scope="session")
def extract_study(client):
    """A function that extracts the study fixture of a format version to a directory."""

    def extract_archive(version, directory):
        with tarfile.open(Path(__file__).parent / f"study-{version}.tar.gz") as archive:
            archive.extractall(directory, filter="data")
        return Study(directory)

    return extract_archive
