"""One class for each kind of feature set. Importing this package loads neither Dask nor Numba."""

from megamorph.pipeline.feature_sets.base import ExternalFeatureSet, FeatureSet, TableFeatureSet
from megamorph.pipeline.feature_sets.registry import (
    get_default_feature_names,
    get_external_feature_sets,
    get_feature_set,
    parse_feature_set,
    parse_table_feature_set,
    requires_template,
)

__all__ = [
    "ExternalFeatureSet",
    "FeatureSet",
    "TableFeatureSet",
    "get_default_feature_names",
    "get_external_feature_sets",
    "get_feature_set",
    "parse_feature_set",
    "parse_table_feature_set",
    "requires_template",
]
