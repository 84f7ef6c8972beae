"""Recognition of IDs that name one visit of a participant, such as sub-01_ses-02 or OAS2_0001_MR2."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

_FREESURFER_LONGITUDINAL_ID = re.compile(r"(.+?)\.long\.(.+)")
_BASE_AFFIX = re.compile(r"^(base|template)[_.-]|[_.-](base|template)$", re.IGNORECASE)
# In each pattern, the first group is the participant, and the first other group that matches is the session.
_PUBLISHED_PATTERNS = (
    re.compile(r"(sub-.+?)_(ses-[^_]+)"),
    re.compile(r"(?:ADNI_)?(\d{3}_S_\d{4,5})(?!\d)(?:_(bl|sc|m\d+)(?![^_]))?"),
    re.compile(r"(OAS[12]_\d{4}|OAS[34]\d{4})(?!\d)(?:_(MR\d+)|_(?:\w*?_)?(d\d{4,}))?"),
    re.compile(r"(\d{7})_2\d{4}_([23])_\d(?!\d)"),  # UK Biobank: <eid>_<field>_<instance>_<array index>.
)
# These are evidence only if another ID has the same participant. In sub-A_001, the number may be the participant.
_SUFFIX_PATTERNS = (
    re.compile(r"(.+?)[_.-]((?:ses|session|visit|timepoint|tp|wave)[_-]?\d{1,2})$", re.IGNORECASE),
    re.compile(r"(.*\d)[_.-](v\d|mr\d|bl|baseline|(?:fu|follow[_-]?up)\d?)$", re.IGNORECASE),
    re.compile(r"(sub-[^_]+)_(?=[A-Za-z]+(?:-|_|$)|T1w)"),
)
_BIDS_FILE_NAME = re.compile(r"(sub-[^_]+)")


class VisitId(NamedTuple):
    participant_id: str
    session_id: str | None


def split_visit_ids(ids: Sequence[str], *, are_file_names: bool = False) -> list[VisitId]:
    """Return the participant and session of each ID. An ID that names no visit is its own participant.

    Scans of one participant must be linked, or cross-validation would put them on both sides of a split.
    """
    patterns = (*_SUFFIX_PATTERNS, _BIDS_FILE_NAME) if are_file_names else _SUFFIX_PATTERNS
    visits, possible_visits, ids_by_participant = {}, {}, defaultdict(set)
    for identifier in set(ids):
        visit = visits[identifier] = _parse_published_id(identifier) or VisitId(identifier, None)
        if visit.participant_id == identifier and (possible_visit := _match_patterns(patterns, identifier)):
            visit = possible_visits[identifier] = possible_visit
        ids_by_participant[visit.participant_id].add(identifier)
    for identifier, visit in possible_visits.items():
        if len(ids_by_participant[visit.participant_id]) > 1:
            visits[identifier] = visit
    return [visits[identifier] for identifier in ids]


def parse_visit_id(identifier: str) -> VisitId | None:
    """Return the participant and session that `identifier` could name, or None."""
    return _parse_published_id(identifier) or _match_patterns(_SUFFIX_PATTERNS, identifier)


def get_time_point(identifier: str) -> str:
    """Return <time point> for FreeSurfer's <time point>.long.<base>, and any other ID unchanged."""
    return identifier.partition(".long.")[0]


def link_time_point(time_point: str, base: str) -> VisitId:
    """Return the participant and session of a time point of FreeSurfer's longitudinal stream."""
    if visit := _match_patterns(_PUBLISHED_PATTERNS, time_point):
        return visit
    participant_id = _BASE_AFFIX.sub("", base) or base
    return VisitId(participant_id, re.sub(rf"^{re.escape(participant_id)}[_.-](?=.)", "", time_point))


def _parse_published_id(identifier: str) -> VisitId | None:
    if match := _FREESURFER_LONGITUDINAL_ID.fullmatch(identifier):
        return link_time_point(match[1], match[2])
    return _match_patterns(_PUBLISHED_PATTERNS, identifier)


def _match_patterns(patterns: Sequence[re.Pattern[str]], identifier: str) -> VisitId | None:
    for pattern in patterns:
        if match := pattern.match(identifier):
            return VisitId(match[1], next(filter(None, match.groups()[1:]), None))
    return None
