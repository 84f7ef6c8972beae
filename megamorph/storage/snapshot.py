"""A read-only view of a study's contents at one point in time."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import numpy as np
import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph._utils.serialization import from_document, to_document
from megamorph.anatomy import METHOD_VERSION
from megamorph.anatomy.morphometry.measure_specs import is_measure_name
from megamorph.exceptions import MegamorphError
from megamorph.geometry import Grid
from megamorph.storage.arrays.features import FeatureRows
from megamorph.storage.arrays.images import ScanHandle, TemplateHandle
from megamorph.storage.arrays.kernels import read_kernel, read_reference
from megamorph.storage.arrays.measures import open_measure_rows
from megamorph.storage.feature_sets import FeatureSetDescription, FeatureSetEntry, read_feature_set_entries
from megamorph.storage.layout import (
    PENDING_TEMPLATE_KEY,
    STAGES,
    TEMPLATE_KEY,
    get_feature_set_stage,
    get_template_path,
)
from megamorph.storage.manifest import ScanManifest
from megamorph.storage.metadata import SoftwareVersions, StudySettings, get_method_version, read_metadata
from megamorph.storage.phenotypes import index_by_scan_id, read_phenotypes
from megamorph.storage.records import Record, hash_values, read_records
from megamorph.storage.scan_status import (
    ScanStatus,
    assign_distance_z_scores,
    resolve_measures,
    resolve_registration,
    resolve_through_segmentation,
)
from megamorph.storage.store import StudyStore

if TYPE_CHECKING:
    from megamorph.anatomy.registration.template import Template

type ScanState = Literal["pending", "done", "flagged", "failed"]


class ScanSummary(TypedDict):
    """A scan's state, with the cause of a failure or flag and any warnings."""

    id: str
    state: ScanState
    message: str


class StudyStatus(TypedDict):
    """The state of each scan and of the template, the CPU time of each stage, and the study's method version.

    `unmeasured` counts the registered scans whose regional measures are yet to be computed.
    """

    scans: list[ScanSummary]
    cpu_seconds: dict[str, float]
    template: str
    method: int
    unmeasured: int


class Provenance(TypedDict):
    """How a study was produced, without any participant's data. `template` and `inputs` are content hashes."""

    study_format: int
    settings: dict[str, Any]
    software: list[SoftwareVersions]
    template: str | None
    inputs: str


def hash_template_inputs(voxel_mm: float, method_version: int) -> str:
    return hash_values(voxel_mm, method_version)


def get_recorded_template_path(record: Record) -> str:
    return get_template_path(record.details["round"], record.details.get("generation", 0))


class Snapshot:
    """The manifest, settings and completion records of a study, and the state that follows from them.

    Each stage's records are read once, on first use. Only the `read_*` methods read array data.
    """

    def __init__(self, store: StudyStore) -> None:
        self.store = store
        self.metadata = read_metadata(store)
        self.settings = from_document(StudySettings, self.metadata["settings"])
        self.manifest = ScanManifest.read(store)
        self._records_by_stage: dict[str, dict[str, Record]] = {}

    def get_records(self, stage: str) -> dict[str, Record]:
        """Return every record of `stage` by key, whether or not it is current."""
        if stage not in self._records_by_stage:
            self._records_by_stage[stage] = read_records(self.store, stage)
        return self._records_by_stage[stage]

    @cached_property
    def method_version(self) -> int:
        """The version of the image processing behind the study's results, or the current one if it has none yet."""
        has_image_results = self.get_records("template") or self.get_records("segment")
        return get_method_version(self.metadata) if has_image_results else METHOD_VERSION

    # Scans

    @cached_property
    def phenotypes(self) -> pd.DataFrame:
        """The ID columns and phenotypes of every scan, indexed and sorted by scan ID."""
        return index_by_scan_id(read_phenotypes(self.store), self.manifest)

    @cached_property
    def has_t1(self) -> bool:
        """Whether any row has a T1 scan. A study may consist of external feature sets alone."""
        return any(entry.has_t1 for entry in self.manifest.entries.values())

    @cached_property
    def scan_statuses(self) -> dict[str, ScanStatus]:
        """The status of every scan, sorted by scan ID."""
        statuses = resolve_through_segmentation(
            self.manifest.entries.values(), self.get_records("ingest"), self.get_records("segment"), self.method_version
        )
        register_records = self.get_records("register")
        resolve_registration(statuses.values(), self.template_digest, register_records, self.settings.feature_names)
        resolve_measures(statuses.values(), self.get_records("measure"))
        assign_distance_z_scores(statuses.values())
        return dict(sorted(statuses.items()))

    def get_scan_handle(self, scan_id: str) -> ScanHandle:
        status = self.scan_statuses[scan_id]
        if status.entry.is_merged or not status.has_completed("ingest"):
            raise MegamorphError(f"The study has no image of scan {scan_id!r}. See `Study.status`.")
        return ScanHandle(
            self.store,
            status.entry.row_index,
            images_digest=status.images_digest,
            segmentation_hash=status.input_hashes["segment"],
            registration_hash=status.input_hashes.get("register", ""),
        )

    def list_completed_scans(self, stage: str) -> list[str]:
        """Return the scans, including flagged ones, whose images from `stage` are stored in this study."""
        return [
            scan_id
            for scan_id, status in self.scan_statuses.items()
            if status.has_completed(stage) and not status.entry.is_merged
        ]

    def get_original_grid(self, scan_id: str) -> Grid:
        """Return the grid of the scan's source file."""
        grid = self.scan_statuses[scan_id].get_details("ingest")["original"]
        nx, ny, nz = grid["shape"]
        return Grid((nx, ny, nz), np.array(grid["affine"]))

    # Template

    @property
    def template_record(self) -> Record | None:
        """The record of the frozen template, whether or not it is current."""
        record = self.get_records("template").get(TEMPLATE_KEY)
        return record if record and record.details["digest"] else None

    @property
    def pending_template_record(self) -> Record | None:
        """The record of an unfinished build. Study format 1 stores it in place of the frozen template's."""
        records = self.get_records("template")
        return records.get(PENDING_TEMPLATE_KEY) or (None if self.template_record else records.get(TEMPLATE_KEY))

    @property
    def target_voxel_mm(self) -> float:
        """The voxel size of the next build. It differs from the settings while a replacement template is pending."""
        record = self.pending_template_record
        return record.details.get("voxel_mm", self.settings.voxel_mm) if record else self.settings.voxel_mm

    @cached_property
    def template_stale_reason(self) -> str | None:
        """Why the frozen template is out of date. New, changed and excluded scans never make it so."""
        record = self.template_record
        if record is None:
            return None
        if record.input_hash != hash_template_inputs(self.settings.voxel_mm, self.method_version):
            return "the voxel size or the method has changed"
        if not self.manifest.row_indices.issuperset(row_index for row_index, _ in record.details["sample"]):
            return "a scan that it was built from has been removed"
        return None

    @property
    def template_digest(self) -> str | None:
        """The content hash of the frozen template, or None if the template is missing, incomplete or out of date."""
        record = self.template_record
        return record.details["digest"] if record and not self.template_stale_reason else None

    def get_template_handle(self) -> TemplateHandle:
        """Return a handle to the frozen template. Raise MegamorphError if there is no current one."""
        if self.template_record is None or self.template_digest is None:
            state = f"out of date: {self.template_stale_reason}" if self.template_stale_reason else "not built yet"
            raise MegamorphError(f"The template is {state}. Run `Study.template`.")
        return TemplateHandle(self.store, get_recorded_template_path(self.template_record), self.template_digest)

    def read_template(self) -> Template:
        return self.get_template_handle().read()

    # Features and kernels

    @cached_property
    def external_feature_sets(self) -> dict[str, FeatureSetEntry]:
        """The feature sets other than the built-in features of the T1 scans, by name."""
        return read_feature_set_entries(self.store)

    @property
    def feature_set_descriptions(self) -> dict[str, FeatureSetDescription]:
        return {name: entry["description"] for name, entry in self.external_feature_sets.items()}

    @property
    def feature_names(self) -> list[str]:
        """The names of the stored built-in features, followed by those of the external feature sets."""
        return [*(self.settings.feature_names if self.has_t1 else []), *self.external_feature_sets]

    @property
    def kernel_names(self) -> list[str]:
        """The names of the features for which a kernel is stored."""
        external_sets = self.external_feature_sets
        return [name for name in self.feature_names if name not in external_sets or external_sets[name]["kernel"]]

    def is_builtin_measure(self, name: str) -> bool:
        """Return whether `name` is a result of the measure stage. An external set, such as "thickness", hides one."""
        return self.has_t1 and is_measure_name(name) and name not in self.external_feature_sets

    def get_feature_set_record(self, name: str, status: ScanStatus) -> Record | None:
        """Return a scan's record for the external feature set `name`, whether or not it is current."""
        return self.get_records(get_feature_set_stage(name)).get(str(status.entry.row_index))

    def _get_checksum_record(self, name: str, status: ScanStatus) -> str | None:
        """Return the checksum record of a scan's vector of the features `name`, or None if it has no current one."""
        if name not in self.external_feature_sets:
            return status.get_details("register").get("features", {}).get(name)
        record = self.get_feature_set_record(name, status)
        if record is None or record.details.get("registration") not in (None, status.input_hashes.get("register")):
            return None
        return record.details.get("features", {}).get(name)

    def list_scans_with_feature(self, name: str) -> list[str]:
        """Return the scans, including flagged ones, that have a current vector of the features `name`, in row order."""
        statuses = self.scan_statuses
        if self.is_builtin_measure(name):
            return [scan_id for scan_id in self.manifest.entries if not statuses[scan_id].explain_missing_measure(name)]
        return [scan_id for scan_id in self.manifest.entries if self._get_checksum_record(name, statuses[scan_id])]

    def get_feature_rows(self, name: str, scan_ids: Sequence[str]) -> FeatureRows:
        """Return a reference to these scans' vectors. Raise MegamorphError if one is missing or out of date."""
        if self.is_builtin_measure(name):
            return self.get_measure_rows(name, scan_ids)
        if name not in self.feature_names:
            available_names = format_list(self.feature_names, 30)
            raise MegamorphError(f"The study has no features {name!r}; it has {available_names}.")
        records = {scan_id: self._get_checksum_record(name, self.scan_statuses[scan_id]) or "" for scan_id in scan_ids}
        if missing_ids := [scan_id for scan_id, record in records.items() if not record]:
            raise MegamorphError(
                f"These scans have no current features {name!r}: {format_list(missing_ids)}. See `Study.status`."
            )
        row_indices = [self.manifest.entries[scan_id].row_index for scan_id in scan_ids]
        checksum_records = [records[scan_id] for scan_id in scan_ids]
        return FeatureRows.from_checksum_records(self.store, name, row_indices, checksum_records)

    def get_measure_rows(self, name: str, scan_ids: Sequence[str]) -> FeatureRows:
        """Return a reference to a built-in measure of these scans, which may have missing values."""
        statuses = [self.scan_statuses[scan_id] for scan_id in scan_ids]
        if missing_ids := [status.entry.scan_id for status in statuses if not status.measure_checksums]:
            raise MegamorphError(
                f"These scans have no current {name!r}: {format_list(missing_ids)}. See `Study.status`."
            )
        row_indices = [status.entry.row_index for status in statuses]
        return open_measure_rows(self.store, name, row_indices, [status.measure_checksums for status in statuses])

    def read_kernel(
        self, name: str, scan_ids: Sequence[str], column_scan_ids: Sequence[str] | None = None
    ) -> np.ndarray:
        """Return (X - reference) (Y - reference)^T for the scans `scan_ids` and `column_scan_ids` (by default, X)."""
        columns = None if column_scan_ids is None else self.get_feature_rows(name, column_scan_ids)
        return read_kernel(self.get_feature_rows(name, scan_ids), self.get_records("kernel"), columns)

    def read_kernel_reference(self, name: str) -> np.ndarray:
        """Return the vector that was subtracted from each scan's features before the kernel was computed."""
        return read_reference(self.store, name, self.get_records("kernel"))

    # Usability and summaries

    def get_exclusion_reasons(self, names: Iterable[str]) -> dict[str, str]:
        """Return the reason for each scan that an analysis of the features `names` cannot use."""
        requested_names = list(names)
        external_names = [name for name in requested_names if name in self.external_feature_sets]
        needs_t1 = len(external_names) < len(requested_names)
        measure_names = list(filter(self.is_builtin_measure, requested_names))
        return {
            scan_id: reason
            for scan_id, status in self.scan_statuses.items()
            if (
                reason := self._get_exclusion_reason(status, external_names, needs_t1=needs_t1)
                or next(filter(None, map(status.explain_missing_measure, measure_names)), None)
            )
        }

    def list_usable_scans(self, names: Iterable[str]) -> list[str]:
        """Return the scans that an analysis of the features `names` can use."""
        exclusion_reasons = self.get_exclusion_reasons(names)
        return [scan_id for scan_id in self.scan_statuses if scan_id not in exclusion_reasons]

    def _get_exclusion_reason(self, status: ScanStatus, external_names: list[str], *, needs_t1: bool) -> str | None:
        if reasons := status.get_exclusion_reasons(["segment", "register"] if needs_t1 else []):
            return "; ".join(reasons)
        if needs_t1 and not status.has_completed("register"):
            return status.error or (f"waiting for {status.pending_stage}" if status.entry.has_t1 else "no T1 scan")
        for name in external_names:
            if self._get_checksum_record(name, status):
                continue
            if (record := self.get_feature_set_record(name, status)) is None:
                return f"no {name}"
            return f"{name}: {record.error or '; '.join(record.details.get('faults', [])) or 'out of date'}"
        return None

    def get_scan_state(self, status: ScanStatus) -> tuple[ScanState, str]:
        """Return a scan's state, and a message with its cause and any warnings."""
        errors = [status.error] if status.error else []
        exclusion_reasons = status.get_exclusion_reasons()
        for name in self.external_feature_sets:
            if record := self.get_feature_set_record(name, status):
                errors += [f"{name}: {record.error}"] if record.error else []
                exclusion_reasons += [f"{name}: {failure}" for failure in record.details.get("faults", [])]
        if errors:
            return "failed", "; ".join(errors)
        if exclusion_reasons:
            return "flagged", "; ".join(exclusion_reasons)
        if status.pending_stage and status.entry.is_merged:
            return "pending", "its features came from another study, and must be merged again"
        if status.pending_stage:
            return "pending", "; ".join([f"waiting for {status.pending_stage}", *status.warnings])
        return "done", "; ".join(status.warnings)

    def get_status(self) -> StudyStatus:
        states = {scan_id: self.get_scan_state(status) for scan_id, status in self.scan_statuses.items()}
        return {
            "scans": [{"id": scan_id, "state": state, "message": text} for scan_id, (state, text) in states.items()],
            "cpu_seconds": {
                stage: float(sum(record.cpu_seconds for record in self.get_records(stage).values())) for stage in STAGES
            },
            "template": self._describe_template_state(),
            "method": self.method_version,
            "unmeasured": sum(status.needs_measures() for status in self.scan_statuses.values()),
        }

    def _describe_template_state(self) -> str:
        if self.template_digest:
            return "frozen"
        if record := self.pending_template_record:
            return f"stopped after round {record.details['round']}"
        return f"out of date: {self.template_stale_reason}" if self.template_stale_reason else "not built"

    @cached_property
    def qc_table(self) -> pd.DataFrame:
        """Each scan's state and message, its quality control metrics, and its distance from the template."""
        rows = {}
        for scan_id, status in self.scan_statuses.items():
            state, message = self.get_scan_state(status)
            rows[scan_id] = {"state": state, "message": message, **status.qc_metrics, **status.distance_metrics}
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("scan")

    @cached_property
    def volumes(self) -> pd.DataFrame:
        """The tissue and intracranial volumes of the segmented scans, in millilitres."""
        rows = {
            scan_id: status.get_details("segment").get("volumes", {})
            for scan_id, status in self.scan_statuses.items()
            if status.has_completed("segment")
        }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("scan")

    def get_provenance(self) -> Provenance:
        """Return the study's provenance. `inputs` hashes the scans, or the external feature sets if it has none."""
        statuses = self.scan_statuses.values()
        image_digests = sorted(status.images_digest for status in statuses if status.has_completed("ingest"))
        inputs = image_digests or {
            name: sorted(filter(None, (self._get_checksum_record(name, status) for status in statuses)))
            for name in self.external_feature_sets
        }
        return {
            "study_format": self.metadata["format"],
            "settings": to_document(self.settings),
            "software": self.metadata["software"],
            "template": self.template_digest,
            "inputs": hash_values(inputs),
        }
