import numpy as np
import pytest

from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.pca import compute_principal_components


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("max_exact_rows", [10, 1000], ids=["randomized", "exact"])
def test_components_match_svd(monkeypatch, max_exact_rows):
    monkeypatch.setattr("megamorph.stats.pca._MAX_ROWS_FOR_EXACT_SOLVER", max_exact_rows)
    values = (np.random.default_rng(0).standard_normal((90, 400)) / np.arange(1, 401) + 3).astype(np.float32)
    _, singular_values, right_vectors = np.linalg.svd(values - values.mean(axis=0))
    components = compute_principal_components(ChunkedMatrix.from_array(values), 4)
    np.testing.assert_allclose(np.abs(right_vectors[:4] @ components.loadings), np.eye(4), atol=1e-3)
    expected_ratios = singular_values[:4] ** 2 / np.sum(singular_values**2)
    np.testing.assert_allclose(components.explained_variance_ratio, expected_ratios, rtol=1e-3)
