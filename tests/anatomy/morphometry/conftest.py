import pytest

from megamorph.anatomy.registration.transforms import register_atlas


@pytest.fixture(scope="session")
def mni_registration(template):
    return register_atlas(template)
