import numpy as np
import pandas as pd

from megamorph.report.redaction import DisclosurePolicy
from megamorph.report.scan_tables import ScanTables
from megamorph.report.schema import StoredAnalysis, StoredFigure
from megamorph.report.sections.analyses import build_analysis_section


def test_shareable_section_omits_figures_on_withheld_template():
    analysis = StoredAnalysis(
        title="A",
        summary=[],
        method="",
        left_out={},
        smallest_group=9,
        tables=[],
        maps=[],
        figures=[StoredFigure(name=name, caption="", format="png", data=np.zeros(1)) for name in ("t", "network")],
        background=None,
    )
    scans = ScanTables(*[pd.DataFrame({"state": []})] * 4)
    section = build_analysis_section(analysis, None, scans, DisclosurePolicy(shareable=True))
    assert [block.name for block in section.blocks[1:]] == ["A network"]
