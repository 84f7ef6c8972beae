"""The records that each dataset layout returns: possible T1 scans, and what was skipped."""

from dataclasses import dataclass, field

from megamorph.io.tables.visit_ids import VisitId


@dataclass(frozen=True)
class ScanCandidate:
    """A file that could be the T1 scan of a session. Of a session's candidates, the lowest `rank` is selected.

    `file` is relative to the dataset directory, and is None if only derived maps exist. If `participant_id` is None,
    the IDs are parsed from `label`, as from a bare file name, unless `visit` gives them. `columns` become columns of
    the scan table.
    """

    file: str | None
    label: str
    participant_id: str | None = None
    session_id: str | None = None
    rank: tuple[int, ...] = ()
    columns: dict[str, str] = field(default_factory=dict)
    visit: VisitId | None = None


@dataclass(frozen=True)
class SkippedData:
    """Data of a participant that is not a T1 scan. `reason` is reported if the participant has no candidate."""

    participant_id: str
    reason: str


type LayoutItem = ScanCandidate | SkippedData
