import numpy as np
import pandas as pd
import pytest

from megamorph.learn.preprocessing.design_matrix import DesignEncoder


@pytest.mark.parametrize(("group_size", "is_fitted_exactly"), [(1, False), (4, False), (5, True)])
def test_crossed_covariates_do_not_isolate_small_group(group_size, is_fitted_exactly):
    phenotypes = pd.DataFrame({"site": np.repeat(["a", "b", "c"], 20), "age": np.linspace(20, 80, 60)})
    is_in_group = np.arange(60) < group_size
    phenotypes["coil"] = np.where(is_in_group, "b", phenotypes["site"])
    matrix = DesignEncoder.fit(phenotypes, "site", ["coil", "age"], pool_small_groups=True).transform(phenotypes)
    fitted = matrix @ np.linalg.lstsq(matrix, is_in_group.astype(float))[0]
    assert np.allclose(fitted, is_in_group) == is_fitted_exactly
