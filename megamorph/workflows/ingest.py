"""Adding scans, phenotypes and settings to a study."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd

from megamorph._utils.types import InputSource, Location
from megamorph.anatomy import METHOD_VERSION
from megamorph.anatomy.registration.template import Template
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import find_column
from megamorph.io.tables.records import ScanTable
from megamorph.pipeline.manifest_update import ManifestUpdate, resolve_scans_and_tables
from megamorph.pipeline.phenotype_changes import check_same_participants, describe_changed_values
from megamorph.pipeline.stages.template import set_voxel_size
from megamorph.storage.arrays.values import hash_content
from megamorph.storage.lease import LEASE_TIMEOUT_SECONDS, MANIFEST_SCOPE, STUDY_SCOPE, StudyBusyError
from megamorph.storage.manifest import ManifestEntry
from megamorph.storage.metadata import StudySettings, contains_study, read_metadata, read_settings, update_metadata
from megamorph.workflows.context import StudyContext
from megamorph.workflows.curation import parse_shard
from megamorph.workflows.options import IngestOptions, StudyInputOptions
from megamorph.workflows.preprocess import (
    check_no_merged_scans,
    check_template_is_kept,
    import_images,
    load_external_template,
    use_external_template,
)
from megamorph.workflows.upgrade import check_can_ingest, upgrade_method

type PhenotypeValidator = Callable[[pd.DataFrame], None]


def ingest_scans(context: StudyContext, options: IngestOptions) -> None:
    """Store the input's rows, phenotypes and settings, and then its images."""
    parse_shard(options.shard)  # Validate before anything is written.
    with context.open_executor():
        store_inputs(context, options.source, options, is_sharded=bool(options.shard))
        import_images(context, detect_changes=True, shard=options.shard)


def add_manifest_rows(
    context: StudyContext,
    table: pd.DataFrame,
    warnings: Sequence[str] = (),
    has_new_data: Callable[[str, str], bool] = lambda *_: False,
) -> dict[str, ManifestEntry]:
    """Store the rows of `table`, log `warnings`, and return the entry for each ID that is not withdrawn.

    `has_new_data` receives a row's ID in `table` and its scan ID, and returns whether the study lacks its features.
    """
    with context.acquire_lease("add", create=True):
        update = ManifestUpdate(context.store)
        update.warnings += warnings
        entries = update.add_scans(table)
        check_can_ingest(context.read_snapshot(), entries.values())
        updated_ids = [entry.scan_id for table_id, entry in entries.items() if has_new_data(table_id, entry.scan_id)]
        _review_changes(context, update, updated_ids)
        update.commit()
    return entries


def store_inputs(
    context: StudyContext,
    source: InputSource | None,
    options: StudyInputOptions,
    *,
    is_sharded: bool = False,
    validate_phenotypes: PhenotypeValidator | None = None,
) -> None:
    """Validate the rows, phenotypes, settings and template, and then store them. Settings that are not set stay."""
    if source is None:
        read_metadata(context.store)  # Raises if there is no study.
    scans, tables = resolve_scans_and_tables(source, options.table, options.orientation, contains_study(context.store))
    keeps_method = contains_study(context.store) and not options.rebuild
    method_version = context.read_snapshot().method_version if keeps_method else METHOD_VERSION
    template = None if options.template is None else load_external_template(options.template, method_version)
    if template and options.voxel not in (None, template.voxel_mm):
        raise MegamorphError(
            f"The template of {str(options.template)!r} has {template.voxel_mm:g} mm voxels, "
            f"which conflicts with `voxel={options.voxel:g}`."
        )
    inputs = _PendingInputs(context, options, scans, tables, template, method_version, validate_phenotypes)
    if is_sharded:
        _write_unless_stored(partial(inputs.write, MANIFEST_SCOPE), inputs.is_stored)
        return
    if not contains_study(context.store):
        inputs.prepare_update()  # Validate first, so that an error leaves no empty study behind.
    inputs.write(STUDY_SCOPE)


@dataclass(frozen=True)
class _PendingInputs:
    """Parsed inputs. Each method compares them with the study afresh, because another shard may have changed it."""

    context: StudyContext
    options: StudyInputOptions
    scans: ScanTable | None
    tables: list[Location]
    template: Template | None
    method_version: int
    validate_phenotypes: PhenotypeValidator | None

    def prepare_update(self) -> tuple[ManifestUpdate, StudySettings]:
        """Return the validated rows and settings, without writing them."""
        store, options = self.context.store, self.options
        update = ManifestUpdate(store)
        if self.scans is not None:
            update.warnings += self.scans.warnings
            update.add_scans(self.scans.frame, options.orientation)
        for table in self.tables:
            update.add_phenotypes(table)
        if contains_study(store):
            _review_changes(self.context, update)
            if not options.rebuild:
                check_template_is_kept(self.context.read_snapshot(), self.template, options.voxel)
        if self.validate_phenotypes:
            self.validate_phenotypes(update.phenotypes)
        if self.method_version != METHOD_VERSION:
            check_can_ingest(self.context.read_snapshot(), update.manifest.entries.values())
        settings = read_settings(store) if contains_study(store) else StudySettings()
        return update, replace(
            settings,
            site_column=settings.site_column if options.site is None else find_column(update.phenotypes, options.site),
            voxel_mm=settings.voxel_mm if options.voxel is None else options.voxel,
            fwhms_mm=tuple(options.widths) or settings.fwhms_mm,
        )

    def is_stored(self) -> bool:
        store = self.context.store
        update, settings = self.prepare_update()
        if not contains_study(store) or not update.is_committed:
            return False
        snapshot = self.context.read_snapshot()
        return (
            replace(settings, voxel_mm=snapshot.settings.voxel_mm) == snapshot.settings
            and self.options.voxel in (None, snapshot.target_voxel_mm)
            and not (self.options.rebuild and snapshot.method_version != METHOD_VERSION)
            and (self.template is None or snapshot.template_digest == hash_content(self.template))
        )

    def write(self, lease_scope: str) -> None:
        context = self.context
        with context.acquire_lease("ingest", create=True, scope=lease_scope):
            update, settings = self.prepare_update()
            snapshot = context.read_snapshot()
            is_other_template = self.template and hash_content(self.template) != snapshot.template_digest
            if is_other_template or settings != replace(snapshot.settings, site_column=settings.site_column):
                check_no_merged_scans(context)
            if self.options.rebuild:
                upgrade_method(context)
            update_metadata(context.store, replace(settings, voxel_mm=snapshot.settings.voxel_mm))
            update.commit()
            if self.template:
                use_external_template(context, self.template, self.method_version)
            elif self.options.voxel is not None:
                set_voxel_size(context.read_snapshot(), settings.voxel_mm)


def _review_changes(context: StudyContext, update: ManifestUpdate, updated_ids: Sequence[str] = ()) -> None:
    """Raise if known IDs receive the data of other participants, and warn of the phenotypes that are replaced.

    `updated_ids` are the scans that receive new features. Those that receive new files are detected here.
    """
    snapshot, phenotypes = context.read_snapshot(), update.phenotypes
    replaced_ids = [
        scan_id
        for scan_id, entry in snapshot.manifest.entries.items()
        if scan_id in update.manifest.entries
        and entry.files.get("path") != update.manifest.entries[scan_id].files.get("path")
    ]
    stored = snapshot.phenotypes
    check_same_participants(stored, phenotypes, [*replaced_ids, *updated_ids], snapshot.settings.site_column)
    if changes := describe_changed_values(stored, phenotypes):
        update.warnings.append(f"the input replaces {changes}")


def _write_unless_stored(write: Callable[[], None], is_stored: Callable[[], bool]) -> None:
    """Retry `write` until it succeeds or another shard has written the same rows."""
    deadline = time.monotonic() + 1.5 * LEASE_TIMEOUT_SECONDS
    while not is_stored():
        try:
            write()
        except StudyBusyError:
            if time.monotonic() > deadline:
                raise
            time.sleep(random.uniform(0.1, 2))
        else:
            return
