"""One feature set of a cohort, as a matrix whose columns can be located in the brain."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np
import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph._utils.types import ImageLike
from megamorph.anatomy.features.registry import MAP_FEATURE_SPECS
from megamorph.exceptions import MegamorphError
from megamorph.learn.data.sources import FeatureSource
from megamorph.parallel.executor import DaskExecutor
from megamorph.pipeline.feature_sets import FeatureSet, get_feature_set
from megamorph.pipeline.feature_source import StudyFeatureSource
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.masker import Masker, VertexMasker, compute_dominance_mask, compute_informative_mask
from megamorph.storage.snapshot import Snapshot
from megamorph.workflows.analyses.atlas import NamedAtlas, find_nearest_labels, load_named_atlas
from megamorph.workflows.analyses.options import MapOptions
from megamorph.workflows.cohort.naming import list_qualifiers
from megamorph.workflows.cohort.record import Cohort
from megamorph.workflows.cohort.rules import CohortRules
from megamorph.workflows.cohort.selection import select_cohort
from megamorph.workflows.context import StudyContext
from megamorph.workflows.spaces import compute_column_mask, transform_to_mni

logger = logging.getLogger("megamorph")

DEFAULT_FWHM_SUFFIX = "_8mm"
_DEFAULT_FEATURE = "modulated"
# Workers are started if the number of values, times the number of passes over them, is larger than this.
_MIN_WORK_TO_START_WORKERS = 6e8
# Workers that are already running are used for this fraction of that work.
_RUNNING_WORKERS_FACTOR = 0.1


@dataclass(frozen=True)
class CohortMaps:
    """`matrix` has one row for each scan of `cohort`, and `masker` maps its columns to voxels."""

    context: StudyContext
    cohort: Cohort
    matrix: ChunkedMatrix
    masker: Masker
    atlas: NamedAtlas | None = None

    @property
    def feature_name(self) -> str:
        return self.matrix.feature_name

    @property
    def feature_set(self) -> FeatureSet:
        return get_feature_set(self.feature_name, self.cohort.snapshot.feature_set_descriptions)

    def select_columns(self, column_mask: np.ndarray) -> Self:
        return replace(
            self, matrix=self.matrix.select_columns(column_mask), masker=self.masker.select_columns(column_mask)
        )

    def with_atlas(self, image: ImageLike | None) -> Self:
        """Return a copy that names locations by the regions of `image`, or else of the built-in parcellation."""
        if image is not None and not self.masker.is_spatial:
            raise MegamorphError(f"`atlas` requires features that are images, unlike {self.feature_name!r}.")
        is_on_template = self.feature_set.is_on_template
        return replace(self, atlas=load_named_atlas(self.context, image, self.masker, is_on_template=is_on_template))

    def get_region_columns(self) -> dict[tuple[str, str], np.ndarray]:
        """Return the column indices of each channel in each region of the atlas, by channel and region name."""
        if self.atlas is None:
            return {}
        column_labels = self.masker.extract_values(self.atlas.labels)
        regions: dict[tuple[str, str], np.ndarray] = {}
        for channel, channel_mask in self.masker.get_channel_masks().items():
            labels = np.unique(column_labels[channel_mask & (column_labels != 0)]).tolist()
            for label, name in zip(labels, self.atlas.get_region_names(labels), strict=True):
                if self.atlas.contains_channel(label, channel):
                    column_indices = np.flatnonzero(channel_mask & (column_labels == label))
                    # Several labels may have one name.
                    regions[channel, name] = np.union1d(regions.get((channel, name), column_indices), column_indices)
        return regions

    def get_measure_names(self, column_indices: np.ndarray) -> list[str]:
        """Return the names of some columns of a feature set that is not an image."""
        names = self.feature_set.get_value_names()
        return [
            names[index] if names else f"{self.feature_name} {index}"
            for index in self.masker.voxel_indices[column_indices]
        ]

    def locate_columns(self, column_indices: np.ndarray) -> pd.DataFrame:
        """Return the channel, coordinates and atlas region of each column, or else the name of each measure.

        The coordinates are in MNI space, or in the space of added maps.
        """
        masker = self.masker.select_columns(column_indices)
        if not masker.is_spatial:
            return pd.DataFrame({"measure": self.get_measure_names(column_indices)})
        coordinates = masker.get_world_coordinates()
        if self.feature_set.is_on_template and masker.grid is not None and len(coordinates):
            coordinates = transform_to_mni(self.context, coordinates)
        table = pd.DataFrame(coordinates.astype(float).round(1), columns=["x", "y", "z"])
        table.insert(0, "map", np.array(masker.channel_names)[masker.channel_indices])
        if self.atlas:
            table["atlas"] = self.atlas.get_region_names(find_nearest_labels(self.atlas, masker))
        return table

    def format_title(self, subject: str, options: MapOptions) -> str:
        """Return `subject`, followed by the options in which the analysis differs from the default."""
        if self.feature_name != _DEFAULT_FEATURE + DEFAULT_FWHM_SUFFIX:
            subject += f" in {self.feature_name}"
        if options.tissues:
            subject += f" ({', '.join(options.tissues).lower()})"
        qualifiers = list_qualifiers(
            options,
            has_mask=options.mask is not None,
            ignores_site=bool(options.site) and self.cohort.covariates.site is None,
            ignores_head_size=not options.icv,
        )
        return ", ".join([subject, *qualifiers])


class _UncachedStudySource(StudyFeatureSource):
    """A source for workers. Each reads a few columns once, so caching the whole matrix would waste its memory."""

    @override
    def read(self, name: str, row_indices: np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        return self.features[name].select_rows(row_indices).read(columns)


def select_cohort_maps(
    context: StudyContext,
    executor: DaskExecutor,
    options: MapOptions,
    rules: CohortRules,
    *,
    required_columns: Sequence[str] = (),
    targets: Sequence[str] | None = None,
    pass_count: float,
    dominant_tissue_only: bool = False,
) -> CohortMaps:
    """Select a cohort, and the informative columns of its feature set that are in `options.tissues` and `options.mask`.

    `pass_count` is as in `open_cohort_maps`. `dominant_tissue_only` keeps each tissue only where it dominates.
    """
    cohort = select_cohort(
        context,
        options,
        features=[_choose_feature(context.read_snapshot(), options.features)],
        rules=rules if options.icv else replace(rules, head_size="on_request"),
        required_columns=required_columns,
        targets=targets,
    )
    maps = open_cohort_maps(context, executor, cohort, pass_count=pass_count)
    column_mask = _build_column_mask(maps, options)
    if dominant_tissue_only:
        column_mask &= compute_dominance_mask(maps.matrix, maps.masker)
        if not column_mask.any():
            raise MegamorphError(
                f"No tissue that `tissues` and `mask` select is more than half of a voxel of {maps.feature_name!r}. "
                "Select another tissue, or `features` with less smoothing."
            )
    maps = maps.select_columns(column_mask)
    return maps.select_columns(compute_informative_mask(maps.matrix, maps.masker))


def open_cohort_maps(context: StudyContext, executor: DaskExecutor, cohort: Cohort, *, pass_count: float) -> CohortMaps:
    """Return all columns of the cohort's one feature set.

    `pass_count` estimates how many times the analysis reads the matrix, which decides whether it uses the workers.
    """
    if cohort.excluded:
        scan_list = format_list(cohort.excluded, 5)
        logger.warning(f"{len(cohort.excluded)} scans are excluded, for the reasons in left_out.tsv: {scan_list}")
    (name,) = cohort.features
    source = StudyFeatureSource(cohort.snapshot, [name], cohort.scan_ids)
    masker = make_masker(cohort.snapshot, source, name)
    matrix = ChunkedMatrix(source, name, np.arange(len(cohort)), np.arange(len(masker)))
    min_work = _MIN_WORK_TO_START_WORKERS * (_RUNNING_WORKERS_FACTOR if executor.has_cluster else 1)
    if len(cohort) * matrix.n_columns * pass_count > min_work:
        matrix = replace(
            matrix, source=_UncachedStudySource(cohort.snapshot, [name], cohort.scan_ids), executor=executor
        )
    return CohortMaps(context, cohort, matrix, masker)


def make_masker(snapshot: Snapshot, source: FeatureSource, name: str) -> Masker:
    """Return the masker of a feature set of the study. `source` must have all columns of a vertexwise one."""
    layout = get_feature_set(name, snapshot.feature_set_descriptions).get_vertex_layout()
    return VertexMasker.from_layout(layout) if layout else Masker.from_source(source, name)


def _choose_feature(snapshot: Snapshot, name: str | None) -> str:
    """Return `name`, or else the default T1 feature or the only added set, with the default width if it needs one."""
    if name is None and snapshot.has_t1:
        name = _DEFAULT_FEATURE
    if name is None:
        if len(snapshot.feature_set_descriptions) != 1:
            available = format_list(snapshot.feature_set_descriptions) or "none"
            raise MegamorphError(f"`features` must name one feature set; the study has {available}.")
        (name,) = snapshot.feature_set_descriptions
    return name + DEFAULT_FWHM_SUFFIX if name in MAP_FEATURE_SPECS else name


def _build_column_mask(maps: CohortMaps, options: MapOptions) -> np.ndarray:
    name, masker = maps.feature_name, maps.masker
    column_mask = np.ones(len(masker), bool)
    if tissues := [tissue.lower() for tissue in options.tissues]:
        channel_names = [channel.lower() for channel in masker.channel_names]
        if unknown := [tissue for tissue in tissues if tissue not in channel_names]:
            available = format_list(masker.channel_names)
            raise MegamorphError(f"`tissues` names {format_list(unknown)}, but {name!r} has only the maps {available}.")
        column_mask &= np.isin(channel_names, tissues)[masker.channel_indices]
    if options.mask is not None:
        if (is_inside := compute_column_mask(maps.context, name, options.mask)) is None:
            raise MegamorphError(f"`mask` requires features that are images, unlike {name!r}.")
        column_mask &= is_inside
    if name in maps.cohort.complete_measures:
        column_mask &= maps.cohort.complete_measures[name]
    return column_mask
