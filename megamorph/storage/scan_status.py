"""The progress and usability of each scan, derived from the completion records alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from megamorph.anatomy.morphometry.measure_specs import MEASURE_VERSION, parse_vertex_measure_name
from megamorph.storage.manifest import ManifestEntry
from megamorph.storage.records import Record, RecordDetails, hash_values

OUTLIER_Z_SCORE = 4.0

_MIN_SCANS_FOR_Z_SCORES = 20
_STD_PER_MAD = 1.4826  # For a normal distribution


@dataclass
class ScanStatus:
    """The progress of one scan through the per-scan stages.

    `input_hashes` covers each stage whose inputs are available, and `records` each stage whose record is current.
    `duplicate_of` is the ID of an earlier scan with the same image. `distance_z` is the robust z-score of the scan's
    geodesic distance from the template. `measure_record` is the current record of the measure stage, which is kept
    apart because the scan is usable without it.
    """

    entry: ManifestEntry
    input_hashes: dict[str, str] = field(default_factory=dict)
    records: dict[str, Record] = field(default_factory=dict)
    pending_stage: str | None = None
    duplicate_of: str | None = None
    distance_z: float | None = None
    measure_record: Record | None = None

    def advance_stage(self, stage: str, input_hash: str, stage_records: Mapping[str, Record]) -> bool:
        """Look up the scan's record of `stage`, and return whether it is current and successful."""
        self.input_hashes[stage] = input_hash
        record = stage_records.get(str(self.entry.row_index))
        if record is None or record.input_hash != input_hash:
            self.pending_stage = stage
            return False
        self.records[stage] = record
        return record.error is None

    def has_completed(self, stage: str) -> bool:
        """Return whether `stage` has a current record without an error."""
        return stage in self.records and self.records[stage].error is None

    def needs_stage(self, stage: str) -> bool:
        """Return whether `stage` can run for this scan and has no current record, or only a retryable failure."""
        can_run = stage in self.input_hashes and not self.entry.is_merged
        return can_run and (stage not in self.records or self.records[stage].is_retryable)

    def needs_measures(self, *, retry: bool = False) -> bool:
        """Return whether the measure stage can run and has no current record, or with `retry` a retryable failure."""
        can_run = "measure" in self.input_hashes and not self.entry.is_merged
        return can_run and (self.measure_record is None or (retry and self.measure_record.is_retryable))

    def get_details(self, stage: str) -> RecordDetails:
        """Return the details of the current record of `stage`, which are empty if there is none."""
        return self.records[stage].details if stage in self.records else {}

    @property
    def images_digest(self) -> str:
        """The content hash of the ingested images, or an empty string if there are none."""
        return self.get_details("ingest").get("digest") or ""

    @property
    def error(self) -> str | None:
        return next((record.error for record in self.records.values() if record.error), None)

    @property
    def qc_metrics(self) -> dict[str, float]:
        return self.get_details("segment").get("quality", {}) | self.get_details("register").get("quality", {})

    @property
    def qc_failures(self) -> list[str]:
        """The quality checks that the scan failed, whatever the user has decided about it."""
        return self._collect_messages("faults", self.records)

    @property
    def distance_metrics(self) -> dict[str, float]:
        """The geodesic distance from the template and, in a large enough cohort, its robust z-score."""
        metrics = {"distance": self.get_details("register").get("distance"), "distance_z": self.distance_z}
        return {name: value for name, value in metrics.items() if value is not None}

    def get_exclusion_reasons(self, stages: Iterable[str] = ("segment", "register")) -> list[str]:
        """Return why the scan is excluded from templates and models, given the quality control of `stages`."""
        # Stored results include a hash of these texts: rewording one would mark such results as out of date.
        if self.entry.qc_override == "exclude":
            return ["excluded by the user"]
        if self.duplicate_of:
            return [f"a duplicate: the same image as {self.duplicate_of}"]
        return [] if self.entry.qc_override == "include" else self._collect_messages("faults", stages)

    @property
    def measure_checksums(self) -> dict[str, str]:
        """The checksum records of the current regional and vertexwise measures; empty if there are none."""
        return self.measure_record.details.get("measures", {}) if self.measure_record else {}

    @property
    def measure_error(self) -> str | None:
        return self.measure_record.error if self.measure_record else None

    def explain_missing_measure(self, name: str) -> str | None:
        """Return why a registered scan lacks the regional or vertexwise measure `name`, or None if it has it."""
        if self.measure_record is None and self.entry.is_merged:
            return "no regional measures: register it in its own study, and merge it again"
        if self.measure_record is None:
            return "waiting for measure"
        if self.measure_record.error:
            return f"no regional measures: {self.measure_record.error}"
        parsed_name = parse_vertex_measure_name(name)
        if parsed_name and parsed_name[0].name in self.measure_record.details["incomplete"]:
            return f"{name} is not measurable in part of the mesh"
        return None

    @property
    def warnings(self) -> list[str]:
        """The findings that do not exclude the scan."""
        warnings = self._collect_messages("notes", self.records)
        if self.entry.qc_override == "include" and self.qc_failures:
            warnings.insert(0, f"included by the user, despite: {'; '.join(self.qc_failures)}")
        if self.distance_z is not None and self.distance_z > OUTLIER_Z_SCORE:
            warnings.append(f"unusually far from the cohort's mean shape (z = {self.distance_z:.1f})")
        if record := self.measure_record:
            warnings += [f"no regional measures: {record.error}"] if record.error else record.details["notes"]
        return warnings

    def _collect_messages(self, key: Literal["faults", "notes"], stages: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(message for stage in stages for message in self.get_details(stage).get(key, [])))


def hash_ingest_inputs(entry: ManifestEntry) -> str:
    return hash_values(entry.files, entry.orientation)


def resolve_through_segmentation(
    entries: Iterable[ManifestEntry],
    ingest_records: Mapping[str, Record],
    segment_records: Mapping[str, Record],
    method_version: int,
) -> dict[str, ScanStatus]:
    """Return the status of each scan up to the segment stage, by scan ID.

    Of several scans with the same image, the first that is neither excluded nor failed is the original, and later ones
    are marked as its duplicates.
    """
    statuses = {}
    original_ids: dict[str, str] = {}
    for entry in entries:
        statuses[entry.scan_id] = status = ScanStatus(entry)
        if not (entry.has_t1 and status.advance_stage("ingest", hash_ingest_inputs(entry), ingest_records)):
            continue
        status.advance_stage("segment", hash_values(status.images_digest, method_version), segment_records)
        t1_hash = status.get_details("ingest")["image"]
        is_eligible = entry.qc_override != "exclude" and not status.error
        if is_eligible and (original_id := original_ids.setdefault(t1_hash, entry.scan_id)) != entry.scan_id:
            status.duplicate_of = original_id
    return statuses


def resolve_registration(
    statuses: Iterable[ScanStatus],
    template_digest: str | None,
    register_records: Mapping[str, Record],
    feature_names: list[str],
) -> None:
    """Extend the status of each segmented scan with the register stage, which is pending until it has every feature."""
    for status in statuses:
        if not status.has_completed("segment"):
            continue
        if template_digest is None:
            status.pending_stage = "template"
            continue
        input_hash = hash_values(status.input_hashes["segment"], template_digest)
        if status.advance_stage("register", input_hash, register_records):
            stored_features = status.get_details("register").get("features", {})
            if not all(name in stored_features for name in feature_names):
                status.pending_stage = "register"


def resolve_measures(statuses: Iterable[ScanStatus], measure_records: Mapping[str, Record]) -> None:
    """Extend the status of each registered scan with the measure stage."""
    for status in statuses:
        if status.has_completed("register"):
            input_hash = status.input_hashes["measure"] = hash_values(status.input_hashes["register"], MEASURE_VERSION)
            record = measure_records.get(str(status.entry.row_index))
            status.measure_record = record if record and record.input_hash == input_hash else None


def assign_distance_z_scores(statuses: Iterable[ScanStatus]) -> None:
    """Set `distance_z` of each registered scan, from the median and median absolute deviation of the distances."""
    registered = [status for status in statuses if status.has_completed("register")]
    if len(registered) < _MIN_SCANS_FOR_Z_SCORES:
        return
    distances = np.array([status.get_details("register")["distance"] for status in registered])
    deviations = distances - np.median(distances)
    scale = _STD_PER_MAD * np.median(np.abs(deviations))
    if scale > 0:
        for status, z_score in zip(registered, (deviations / scale).tolist(), strict=True):
            status.distance_z = z_score
