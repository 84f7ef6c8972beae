import pandas as pd
import pytest

from megamorph.report.redaction import IdRedactor


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("12 scans, without sub-A1 or Jo Li.", "12 scans, without [ID] or [ID]."),
        ("participant_id not in (12, 'A1')", "participant_id not in ([ID], '[ID]')"),
        ("ParticipantID not in (SUB-a1, 'jo li')", "ParticipantID not in ([ID], '[ID]')"),
        ("where id is 0010001", "where id is [ID]"),
    ],
)
def test_redact_text_replaces_ids_and_keeps_counts(text, expected):
    ids = ["12", "sub-A1", "Jo Li", "0010001"]
    assert IdRedactor(pd.DataFrame({"participant_id": ids}, index=ids)).redact_text(text) == expected
