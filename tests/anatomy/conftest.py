import pytest

from megamorph.anatomy.registration.nonlinear import register_to_template
from megamorph.anatomy.registration.pairwise import build_template_serially
from megamorph.anatomy.segmentation.tissue_maps import segment_scan
from megamorph.simulate import Anatomy, simulate_head


@pytest.fixture(scope="session")
def heads():
    return [simulate_head(Anatomy(seed), voxel_mm=2.5) for seed in range(3)]


@pytest.fixture(scope="session")
def segmentations(heads):
    return [segment_scan(head.scan) for head in heads]


@pytest.fixture(scope="session")
def template(segmentations):
    return build_template_serially(segmentations, 3)


@pytest.fixture(scope="session")
def registrations(segmentations, template):
    return [register_to_template(segmentation, template) for segmentation in segmentations]


@pytest.fixture(scope="session")
def template_brain_mask(template):
    return template.maps.values[..., :2].sum(axis=-1) > 0.5
