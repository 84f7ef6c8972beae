"""What a finished model or analysis stores in its study, which may be read-only or lose participants meanwhile."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.io.object_store import StorageError
from megamorph.storage.lease import Lease, StudyBusyError
from megamorph.storage.manifest import ScanManifest
from megamorph.storage.phenotypes import merge_phenotypes, read_phenotypes, write_phenotypes
from megamorph.storage.results import save_result
from megamorph.storage.scratch import create_scratch_copy, is_read_only
from megamorph.workflows.cohort.record import Cohort
from megamorph.workflows.context import StudyContext

logger = logging.getLogger("megamorph")


def store_result(cohort: Cohort, kind: str, name: str, content: Any) -> None:
    """Store a result for the report, and the new columns of the `table`. A storage failure is only a warning."""
    try:
        save_result(cohort.snapshot, kind, name, content, cohort.referenced_scan_ids)
    except StorageError as error:
        logger.warning("The result was not stored in the study, so its report will not show it. %s", error)
    else:
        store_new_columns(cohort)


def store_new_columns(cohort: Cohort) -> None:
    """Add the columns of the `table` that the study lacks. A storage failure is only a warning."""
    if not cohort.new_columns:
        return
    snapshot, store = cohort.snapshot, cohort.snapshot.store
    try:
        with Lease(store, "ingest --table"):
            stored = read_phenotypes(store)
            update = snapshot.phenotypes[[column for column in cohort.new_columns if column not in stored]]
            update = update.set_axis([snapshot.manifest.entries[scan_id].row_index for scan_id in update.index])
            is_present = update.index.isin(ScanManifest.read(store).row_indices)
            write_phenotypes(store, merge_phenotypes(stored, update[is_present]))
    except (StorageError, StudyBusyError) as error:
        logger.warning("The columns %s of `table` were not stored. %s", format_list(cohort.new_columns), error)


def retry_on_study_conflict[O, R](analyze: Callable[[StudyContext, O], R]) -> Callable[[StudyContext, O], R]:
    """Decorate an analysis, so that it restarts if scans were removed meanwhile or it must write to a read-only study.

    In the second case it runs on a temporary copy, which receives the features or kernels that the study lacks.
    """

    @wraps(analyze)
    def analyze_with_retries(context: StudyContext, options: O) -> R:
        while True:
            initial_rows = context.read_snapshot().manifest.row_indices
            try:
                return analyze(context, options)
            except (MegamorphError, KeyError) as error:  # A later snapshot raises KeyError for a removed scan.
                if not initial_rows <= ScanManifest.read(context.store).row_indices:
                    logger.warning("Scans were removed from the study meanwhile. Restarting without them.")
                elif isinstance(error, StorageError) and context.store.directory and is_read_only(context.store):
                    logger.warning("%s is read-only. The data that it lacks are computed, but not kept.", context.store)
                    store = create_scratch_copy(context.store)
                    context = StudyContext(store.location, workers=context.workers, scheduler=context.scheduler)
                    context.store = store  # The copy is deleted when the last reference to this object is.
                else:
                    raise

    return analyze_with_retries
