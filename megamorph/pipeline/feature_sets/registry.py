"""The lookup of a feature set's class from its stored description. A new kind is one more entry in `_CLASSES`."""

from collections.abc import Iterable, Mapping

from megamorph.anatomy.morphometry.measure_specs import REGIONAL_MEASURE_SPECS, parse_vertex_measure_name
from megamorph.exceptions import MegamorphError
from megamorph.pipeline.feature_sets.base import ExternalFeatureSet, FeatureSet, TableFeatureSet
from megamorph.pipeline.feature_sets.builtin import BuiltinFeatureSet
from megamorph.pipeline.feature_sets.coregistered import CoregisteredFeatureSet
from megamorph.pipeline.feature_sets.longitudinal import LongitudinalFeatureSet
from megamorph.pipeline.feature_sets.measures import RegionalMeasureSet, VertexMeasureSet
from megamorph.pipeline.feature_sets.spatial_maps import SurfaceMapFeatureSet, VolumeMapFeatureSet
from megamorph.pipeline.feature_sets.tabular import TabularFeatureSet
from megamorph.storage.feature_sets import FeatureSetDescription
from megamorph.storage.snapshot import Snapshot

_CLASSES: tuple[type[ExternalFeatureSet], ...] = (
    TabularFeatureSet,
    VolumeMapFeatureSet,
    SurfaceMapFeatureSet,
    CoregisteredFeatureSet,
    LongitudinalFeatureSet,
)
_CLASSES_BY_KIND = {cls.kind: cls for cls in _CLASSES}


def parse_feature_set(name: str, description: FeatureSetDescription) -> ExternalFeatureSet:
    """Return the external set that a stored description describes."""
    if (kind := description["kind"]) not in _CLASSES_BY_KIND:
        raise MegamorphError(f"The feature set {name!r} is of the unknown kind {kind!r}. Upgrade megamorph.")
    return _CLASSES_BY_KIND[kind](name, description)


def parse_table_feature_set(name: str, description: FeatureSetDescription) -> TableFeatureSet:
    """Return a set whose values an input table can supply. Raise MegamorphError for any other kind."""
    return parse_feature_set(name, description).require_table_input()


def get_feature_set(name: str, descriptions: Mapping[str, FeatureSetDescription]) -> FeatureSet:
    """Return the external set `name` if `descriptions` has it, and otherwise the built-in feature of that name."""
    if name in descriptions:
        return parse_feature_set(name, descriptions[name])
    if name in REGIONAL_MEASURE_SPECS:
        return RegionalMeasureSet(name, REGIONAL_MEASURE_SPECS[name])
    if parsed_name := parse_vertex_measure_name(name):
        return VertexMeasureSet(name, parsed_name[0])
    return BuiltinFeatureSet(name)


def get_external_feature_sets(descriptions: Mapping[str, FeatureSetDescription]) -> list[ExternalFeatureSet]:
    return [parse_feature_set(name, description) for name, description in descriptions.items()]


def get_default_feature_names(snapshot: Snapshot) -> list[str]:
    """Return the feature sets that a model uses when the user names none."""
    builtin_names = snapshot.settings.default_feature_names if snapshot.has_t1 else []
    external_sets = get_external_feature_sets(snapshot.feature_set_descriptions)
    return [*builtin_names, *(feature_set.name for feature_set in external_sets if feature_set.is_default)]


def requires_template(names: Iterable[str], descriptions: Mapping[str, FeatureSetDescription]) -> bool:
    """Return whether any of the named sets is computed on the study's template."""
    return any(get_feature_set(name, descriptions).is_on_template for name in names)
