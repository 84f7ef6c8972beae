"""The feature sets that a model uses, and their restriction to a mask or to the regions of an atlas."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import affine_transform

from megamorph._utils.formatting import format_list, join_with_and
from megamorph._utils.types import ImageLike
from megamorph.anatomy.features.registry import FEATURE_SPECS, MAP_FEATURE_SPECS
from megamorph.exceptions import MegamorphError
from megamorph.io.images.read import read_label_image
from megamorph.learn.data.subsets import FeatureSubsets
from megamorph.learn.models.registry import DefaultFeatures, get_model_spec
from megamorph.pipeline.feature_sets import (
    get_default_feature_names,
    get_external_feature_sets,
    get_feature_set,
    requires_template,
)
from megamorph.pipeline.feature_source import StudyFeatureSource
from megamorph.storage.snapshot import Snapshot
from megamorph.workflows.context import StudyContext
from megamorph.workflows.prediction.options import ValidationOptions
from megamorph.workflows.spaces import compute_column_mask, resample_atlas

_MAX_KERNELS = 600


def choose_features(snapshot: Snapshot, model: str, options: ValidationOptions) -> list[str]:
    """Return `options.features`, or else the model's default features that suit any mask or atlas."""
    default_names = _get_model_default_features(snapshot, model)
    if options.features:
        return list(options.features)
    if options.atlas is not None:
        return get_single_map_features(snapshot)
    if options.mask is None:
        return default_names
    # A feature without a smoothing width describes the whole brain, so it would restore what the mask removes.
    return [name for name in default_names if name not in FEATURE_SPECS] or get_single_map_features(snapshot)


def list_model_inputs(snapshot: Snapshot, feature_names: Sequence[str]) -> list[str]:
    """Return a phrase for each input from which a saved model computes these features for a new scan."""
    descriptions = {name: item for name, item in snapshot.feature_set_descriptions.items() if name in feature_names}
    added_inputs = [f"the {item.kind} of {item.name!r}" for item in get_external_feature_sets(descriptions)]
    return ["a T1 scan", *added_inputs] if requires_template(feature_names, descriptions) else added_inputs


def format_raw_scan_advice(snapshot: Snapshot, feature_names: Sequence[str]) -> str | None:
    """Return how to leave out the added sets of a model that would otherwise need only a T1 scan, if it has any."""
    added_names = [name for name in feature_names if name in snapshot.feature_set_descriptions]
    builtin_names = [name for name in feature_names if name not in added_names]
    if not added_names or not builtin_names:
        return None
    short_names = {name: name for name in builtin_names}
    for stem in MAP_FEATURE_SPECS:  # A name without a width stands for all of its widths.
        names = [f"{stem}_{fwhm_mm:g}mm" for fwhm_mm in snapshot.settings.fwhms_mm]
        if short_names.keys() >= set(names):
            short_names |= dict.fromkeys(names, stem)
    features = list(dict.fromkeys(short_names.values()))
    return (
        f"The saved model needs {join_with_and(list_model_inputs(snapshot, feature_names))}, so it refuses a raw scan "
        f"alone. To leave out {format_list(added_names)}, fit with `features={features!r}`."
    )


def get_single_map_features(snapshot: Snapshot) -> list[str]:
    """Return the modulated tissue maps at the median width, else the first added image set, else all defaults."""
    if snapshot.has_t1:
        widths = snapshot.settings.fwhms_mm
        return [f"modulated_{widths[len(widths) // 2]:g}mm"]
    image_names = [
        feature_set.name
        for feature_set in get_external_feature_sets(snapshot.feature_set_descriptions)
        if feature_set.is_image and feature_set.is_default
    ]
    return image_names[:1] or get_default_feature_names(snapshot)


def _get_model_default_features(snapshot: Snapshot, model: str) -> list[str]:
    match get_model_spec(model).default_features:
        case DefaultFeatures.SINGLE_MAP:
            return get_single_map_features(snapshot)
        case DefaultFeatures.SHAPE if snapshot.has_t1:
            return ["shape"]
        case _:
            return get_default_feature_names(snapshot)


def build_column_subsets(
    context: StudyContext, source: StudyFeatureSource, options: ValidationOptions
) -> FeatureSubsets:
    """Restrict each image set to `options.mask`, and split it into one subset for each region of `options.atlas`.

    Sets that are not images are left whole.
    """
    image_names = [name for name in source.names if source.get_layout(name) is not None]
    if not image_names:
        raise MegamorphError(
            f"`mask` and `atlas` require features that are images, unlike {format_list(source.names)}."
        )
    subsets: FeatureSubsets = {name: (name, None) for name in source.names if name not in image_names}
    for name in image_names:
        column_mask = None if options.mask is None else compute_column_mask(context, name, options.mask)
        if column_mask is None:
            column_mask = np.ones(source.count_features(name), bool)
        if options.atlas is None:
            subsets[name] = name, np.flatnonzero(column_mask)
            continue
        labels = _label_columns(context, source, name, options.atlas) * column_mask
        if empty_regions := [region for region in options.regions if region not in labels]:
            raise MegamorphError(f"No voxel of {name!r} is in the `regions` {format_list(empty_regions)} of the atlas.")
        for region in options.regions or np.unique(labels[labels != 0]).tolist():
            subsets[f"{name} region {region}"] = name, np.flatnonzero(labels == region)
    if not 0 < len(subsets) <= _MAX_KERNELS:
        raise MegamorphError(f"`atlas` gives {len(subsets)} kernels, but a model can combine 1 to {_MAX_KERNELS}.")
    return subsets


def _label_columns(context: StudyContext, source: StudyFeatureSource, name: str, atlas: ImageLike) -> np.ndarray:
    """Return the atlas label of each column of an image set."""
    layout = source.get_layout(name)
    assert layout is not None
    if get_feature_set(name, source.descriptions).is_on_template:
        voxel_labels = resample_atlas(context, atlas, layout.grid).values
    else:
        image = read_label_image(atlas)
        voxel_labels = affine_transform(
            image.values,
            image.grid.inverse_affine @ layout.grid.affine,
            output_shape=layout.grid.shape,
            order=0,
            mode="grid-constant",
        )
    # Voxels without a column have the index -1, and so are written to the extra last element.
    labels = np.zeros(source.count_features(name) + 1, int)
    labels[layout.values] = voxel_labels[..., None]
    return labels[:-1]
