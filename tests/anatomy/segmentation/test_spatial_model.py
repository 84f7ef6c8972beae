import numpy as np
import pytest

from megamorph.anatomy.atlas import load_tissue_priors
from megamorph.anatomy.segmentation.atlas_regions import compute_nucleus_priors
from megamorph.anatomy.segmentation.mixture_model import TissueMixture
from megamorph.anatomy.segmentation.spatial_model import VoxelClass, classify_voxels
from megamorph.geometry import Volume
from megamorph.geometry.simd import pad_to_float4

MIXTURE = TissueMixture(np.array([0.25, 0.65, 1]), np.full(3, 0.04), np.full(5, 0.2))


@pytest.mark.parametrize("threshold", [0.25, 0.75], ids=["larger", "smaller"])
def test_nucleus_edges_follow_image_where_it_differs_from_atlas(threshold):
    grid = load_tissue_priors().grid
    priors = compute_nucleus_priors().values.sum(axis=-1)
    is_nucleus = priors > threshold
    image = Volume(np.where(is_nucleus, np.float32(0.85), np.float32(1)), grid)
    weights = classify_voxels(image, MIXTURE, Volume(pad_to_float4(grid.compute_coordinates()), grid))
    error_count = np.sum((weights.values[..., VoxelClass.BRIGHT_NUCLEUS] > 0.5) != is_nucleus)
    assert error_count < 0.1 * np.sum((priors > 0.5) != is_nucleus)
