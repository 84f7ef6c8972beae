import numpy as np
import pandas as pd

from megamorph.report.redaction import DisclosurePolicy
from megamorph.report.scan_tables import ScanTables
from megamorph.report.sections.cohort import build_cohort_section


def test_cohort_table_uses_earliest_scan():
    status = pd.DataFrame({"participant_id": "a", "site": "", "state": "done"}, ["a_post", "a_pre", "a_undated"])
    scans = ScanTables(status, None, None, pd.DataFrame({"Age": [72, 70, np.nan]}, status.index))
    (table,) = build_cohort_section(scans, [], DisclosurePolicy(shareable=False)).blocks
    assert table.rows == [["All", "1", "3", "70: 1"]]
