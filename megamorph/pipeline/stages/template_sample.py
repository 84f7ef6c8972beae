"""The selection of the scans that the template is built from."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import find_column
from megamorph.storage.records import Record
from megamorph.storage.scan_status import ScanStatus
from megamorph.storage.snapshot import Snapshot

MAX_TEMPLATE_SAMPLE_SIZE = 200


def list_template_candidates(snapshot: Snapshot) -> list[ScanStatus]:
    """Return the scans that are segmented and not excluded."""
    return [
        status
        for status in snapshot.scan_statuses.values()
        if status.has_completed("segment") and not status.get_exclusion_reasons(["segment"])
    ]


def select_template_sample(
    candidates: Sequence[ScanStatus], sites: Mapping[Hashable, str], size: int = MAX_TEMPLATE_SAMPLE_SIZE
) -> list[str]:
    """Return the IDs of up to `size` scans, at most one for each participant, taken from each site in turn.

    Scans are ordered by their image digests, so the sample depends on neither the targets nor the order of the rows.
    """
    ordered_statuses = sorted(candidates, key=lambda status: status.records["ingest"].details["image"])
    participant_ids: set[str] = set()
    site_counts: Counter[str | None] = Counter()
    ranked_indices = []  # Each scan's rank within its site, and its index in `ordered_statuses`.
    for index, status in enumerate(ordered_statuses):
        if status.entry.participant_id not in participant_ids:
            participant_ids.add(status.entry.participant_id)
            site = sites.get(status.entry.scan_id)
            site_counts[site] += 1
            ranked_indices.append((site_counts[site], index))
    selected_indices = sorted(index for _, index in sorted(ranked_indices)[:size])
    return [ordered_statuses[index].entry.scan_id for index in selected_indices]


def select_study_sample(snapshot: Snapshot, excluded_ids: Collection[str]) -> list[str]:
    """Return a new sample of the study's scans. Raise MegamorphError if no scan is usable."""
    site_column, phenotypes = snapshot.settings.site_column, snapshot.phenotypes
    sites = phenotypes[find_column(phenotypes, site_column)].dropna().astype(str).to_dict() if site_column else {}
    candidates = [status for status in list_template_candidates(snapshot) if status.entry.scan_id not in excluded_ids]
    if sample_ids := select_template_sample(candidates, sites):
        return sample_ids
    messages = (
        f"{scan_id} ({snapshot.get_scan_state(status)[1]})" for scan_id, status in snapshot.scan_statuses.items()
    )
    causes = format_list(messages, max_items=3) or "the study is empty"
    raise MegamorphError(f"There is no usable scan to build a template from: {causes}.")


def get_recorded_sample(candidates: Iterable[ScanStatus], record: Record) -> list[str]:
    """Return the IDs of a template's sample, or an empty list unless `candidates` has all of its scans, unchanged."""
    scan_ids = {(status.entry.row_index, status.input_hashes["segment"]): status.entry.scan_id for status in candidates}
    keys = [(row_index, segmentation_hash) for row_index, segmentation_hash in record.details["sample"]]
    return [scan_ids[key] for key in keys] if scan_ids.keys() >= {*keys} else []
