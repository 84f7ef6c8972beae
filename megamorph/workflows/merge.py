"""Pooling the features and phenotypes of studies that share one template."""

from collections.abc import Sequence

from megamorph._utils.types import Location
from megamorph.exceptions import MegamorphError
from megamorph.pipeline.merge import MergeSource, check_mergeable, get_common_settings, merge_sources
from megamorph.storage.metadata import contains_study, update_metadata
from megamorph.storage.snapshot import Snapshot
from megamorph.storage.store import StudyStore
from megamorph.workflows.context import StudyContext
from megamorph.workflows.preprocess import update_all_kernels, use_external_template


def merge_studies(context: StudyContext, locations: Sequence[Location]) -> None:
    """Add the features and phenotypes of the studies at `locations`, and update the kernels."""
    if not locations:
        raise MegamorphError("`Study.merge` needs at least one study to merge.")
    with context.open_executor():
        copy_features(context, [MergeSource.from_snapshot(Snapshot(StudyStore(location))) for location in locations])
        update_all_kernels(context)


def copy_features(context: StudyContext, sources: Sequence[MergeSource]) -> None:
    """Copy the features and phenotypes of `sources` into the study, creating it if necessary."""
    if not contains_study(context.store):  # Validate first, so that an error leaves no empty study behind.
        get_common_settings(sources, None)
        check_mergeable(sources, None)
    with context.open_executor() as executor, context.acquire_lease("merge", create=True):
        destination = context.read_snapshot()
        settings = get_common_settings(sources, destination)
        check_mergeable(sources, destination)
        update_metadata(context.store, settings)
        if t1_studies := [source.snapshot for source in sources if source.snapshot.has_t1]:
            use_external_template(context, t1_studies[0].read_template(), t1_studies[0].method_version)
        merge_sources(sources, context.read_snapshot(), executor)
