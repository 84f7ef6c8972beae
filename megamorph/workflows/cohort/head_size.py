"""Head size as a confound of the features that scale with it."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from megamorph.io.tables.columns import find_columns_by_alias, normalize_column_name, split_column_name
from megamorph.learn.preprocessing.design_matrix import DesignEncoder
from megamorph.pipeline.feature_sets import FeatureSet, get_feature_set
from megamorph.pipeline.feature_sets.spatial_maps import SpatialMapFeatureSet
from megamorph.stats.covariates import ICV_COLUMN, TermExclusion
from megamorph.workflows.cohort.record import Cohort

_HEAD_SIZE_ALIASES = ("icv", "tiv", "etiv", "ticv", "intracranialvolume", "estimatedtotalintracranialvol", "headsize")
_HEAD_SIZE_SUFFIX = re.compile(r"(intracranialvol(ume)?|etiv|(?<![a-z])[ei]?(icv|tiv))(ml|mm3|cm3|cc)?$")
# Words that name a quantity which does not scale with head size, and prefixes of such words.
_INTENSIVE_WORDS = {"ct", "ta", "thk", "fa", "md", "rd", "suv", "suvr", "pet", "cbf", "lgi", "to", "mtr", "sulc"}
_INTENSIVE_PREFIXES = ("thick", "curv", "gyrif", "ratio", "contrast", "diffusiv", "unmodulated", "percent", "holes")
_EXTENSIVE_PREFIXES = ("vol", "area", "modulated")
_MIN_KNOWN_FRACTION = 0.5


def add_head_size_confound(cohort: Cohort, named_columns: Sequence[str], *, only_volumes: bool = True) -> Cohort:
    """Make head size a confound if any feature is volume-like, unless one of `named_columns` already holds it."""
    feature_sets = [get_feature_set(name, cohort.snapshot.feature_set_descriptions) for name in cohort.features]
    masks = {feature_set.name: find_volume_like_values(feature_set) for feature_set in feature_sets}
    if not any(mask.any() for mask in masks.values()) or any(map(_is_head_size_name, named_columns)):
        return cohort
    volumes = _find_head_sizes(cohort, feature_sets)
    if volumes is None:
        message = "There is no adjustment for head size, because the study has no column such as eTIV or ICV."
        return replace(cohort, messages=[*cohort.messages, message])
    column, complete_measures = str(volumes.name), dict(cohort.complete_measures)
    for feature_set in feature_sets:
        if column in (names := feature_set.get_value_names()):  # A confound is not also analyzed.
            is_other = np.array(names) != column
            complete_measures[feature_set.name] = is_other & complete_measures.get(feature_set.name, True)
    partial_masks = {name: mask for name, mask in masks.items() if only_volumes and not mask.all()}
    messages = [
        f"Of the {len(mask)} measures of {name}, {np.sum(~mask)} are not volumes, and are not adjusted for head size."
        for name, mask in partial_masks.items()
    ]
    return replace(
        cohort,
        messages=[*cohort.messages, *messages],
        table=cohort.table.assign(**{column: volumes}),
        covariates=replace(cohort.covariates.with_default_confounds([column]), head_size=column),
        complete_measures=complete_measures,
        volume_like_masks=partial_masks,
    )


def find_head_size_exclusion(cohort: Cohort, design: DesignEncoder, column_indices: np.ndarray) -> TermExclusion | None:
    """Return the terms of head size and the columns that are not volumes, if the cohort's one set has both kinds."""
    table, head_size = cohort.table, cohort.covariates.head_size
    if head_size is None or (is_volume := cohort.volume_like_masks.get(cohort.features[0])) is None:
        return None
    changes = design.transform(table) - design.transform(table.assign(**{head_size: table[head_size].iloc[0]}))
    return TermExclusion(changes.any(axis=0), ~is_volume[column_indices])


def find_volume_like_values(feature_set: FeatureSet) -> np.ndarray:
    """Return whether each measure scales with head size, or one such value for a set that is not an added table.

    Added measures and maps count as volumes unless their names say otherwise: a needless adjustment costs little, and
    a missing one gives false findings.
    """
    if isinstance(feature_set, SpatialMapFeatureSet):
        return np.array([_is_volume_name([feature_set.name, feature_set.file_column or ""], feature_set.is_image)])
    if columns := set(feature_set.measure_columns):
        # The values of a genotype are named for its alleles, and so are not among the columns.
        names = feature_set.get_value_names()
        return np.array([name in columns and _is_volume_name([name, feature_set.name], True) for name in names])
    # The global volumes include the intracranial volume itself.
    return np.array([feature_set.is_volume_like and feature_set.name != "volumes"])


def _is_volume_name(names: Sequence[str], default: bool) -> bool:
    """Return what the first informative one of `names` says about the quantity, or else `default`."""
    for words in map(split_column_name, names):
        if any(
            word in _INTENSIVE_WORDS or word.startswith(_INTENSIVE_PREFIXES) or "thickness" in word for word in words
        ):
            return False
        if any(word.startswith(_EXTENSIVE_PREFIXES) for word in words):
            return True
    return default


def _is_head_size_name(name: str) -> bool:
    words = split_column_name(name)
    is_ratio = any(word in ("to", "ratio", "per", "norm") for word in words) or "/" in name
    return not is_ratio and (
        normalize_column_name(name) in _HEAD_SIZE_ALIASES
        or any(_HEAD_SIZE_SUFFIX.search(text) for text in ("".join(words), *words[:1]))
    )


def _find_head_sizes(cohort: Cohort, feature_sets: Sequence[FeatureSet]) -> pd.Series | None:
    """Return the first source of head size that most scans have.

    For an added set, the user's values come before the measured ones, because new rows may come without a T1 scan.
    """
    table, snapshot = cohort.table, cohort.snapshot
    columns = [*find_columns_by_alias(table, _HEAD_SIZE_ALIASES), *filter(_is_head_size_name, table.columns)]
    candidates = [table[column] for column in columns if pd.api.types.is_numeric_dtype(table[column])]
    if ICV_COLUMN not in table:
        is_builtin = not all(feature_set.is_external for feature_set in feature_sets)
        candidates.insert(0 if is_builtin else len(candidates), get_measured_volumes(cohort))
    for name in dict.fromkeys([*cohort.features, *snapshot.feature_set_descriptions]):
        feature_set = get_feature_set(name, snapshot.feature_set_descriptions)
        for column in filter(_is_head_size_name, feature_set.measure_columns):
            scan_ids = table.index.intersection(snapshot.list_scans_with_feature(name)).tolist()
            if scan_ids:
                values = snapshot.get_feature_rows(name, scan_ids).read()[
                    :, feature_set.get_value_names().index(column)
                ]
                candidates.append(pd.Series(values, scan_ids, float, column).reindex(table.index))
    return next(
        (
            values
            for values in candidates
            if values.count() >= _MIN_KNOWN_FRACTION * len(table) and values.nunique() > 1
        ),
        None,
    )


def get_measured_volumes(cohort: Cohort) -> pd.Series:
    """Return the intracranial volume of each scan's segmentation, or NaN if it has none."""
    return cohort.snapshot.volumes.reindex(index=cohort.table.index, columns=["icv"])["icv"].rename(ICV_COLUMN)
