"""The matrix that the analyses read: its missing values, and its use of workers."""

import numpy as np
import pytest

from megamorph import Study
from megamorph.workflows.analyses import cohort_maps


def test_missing_measures_exclude_a_column_or_a_scan(planted, tmp_path):
    table = planted.table.drop(columns="map")
    affected_voxel = np.flatnonzero(planted.masks["left"])[20]
    table[["m_affected", "m_unaffected", "m_sparse"]] = planted.values[:, [affected_voxel, 0, 5]]
    table.loc[3, "m_unaffected"] = table.loc[:50, "m_sparse"] = np.nan
    table.to_csv(tmp_path / "table.csv", index=False)
    study = Study(tmp_path / "study.zarr")
    study.add(tmp_path / "table.csv", name="m", measures="m_*")
    result = study.vbm("left", tmp_path / "out", permutations=99)
    assert result.tables["measures"]["measure"].tolist() == ["m_affected", "m_unaffected"]
    assert result.excluded == {"p003": "gaps in m"}
    assert study.normative("diagnosis").tables["regions"]["region"].iloc[0] == "m_affected"


@pytest.mark.slow
def test_workers_and_serial_execution_agree(planted, monkeypatch):
    def run_analyses(min_work_to_start_workers):
        monkeypatch.setattr(cohort_maps, "_MIN_WORK_TO_START_WORKERS", min_work_to_start_workers)
        return (
            planted.study.vbm("diagnosis", permutations=260).maps["gm_p_tfce"].get_fdata(),
            planted.study.network("diagnosis", permutations=99).maps["gm_regions"].get_fdata(),
            planted.study.normative("diagnosis").tables["centiles"]["deviation"],
        )

    for serial, parallel in zip(run_analyses(np.inf), run_analyses(0), strict=True):
        np.testing.assert_allclose(serial, parallel, atol=1e-6)
