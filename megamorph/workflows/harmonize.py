"""`harmonise`: exporting features with the site effects removed by ComBat."""

import logging
from collections.abc import Callable

import numpy as np
import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph._utils.types import Location
from megamorph.exceptions import MegamorphError
from megamorph.geometry import Volume
from megamorph.io.files import open_output_file
from megamorph.io.images.write import save_image, to_nifti_image
from megamorph.io.paths import join_location
from megamorph.io.tables.columns import ID_COLUMNS
from megamorph.io.tables.identifiers import to_file_stem
from megamorph.io.tables.write import write_table
from megamorph.learn.data.sources import ArraySource, FeatureSource
from megamorph.learn.preprocessing.preprocessor import Preprocessor
from megamorph.pipeline.feature_sets import get_feature_set
from megamorph.pipeline.feature_source import StudyFeatureSource
from megamorph.stats.masker import VertexMasker
from megamorph.storage.snapshot import Snapshot
from megamorph.workflows.cohort.options import CohortOptions
from megamorph.workflows.cohort.persistence import retry_on_study_conflict, store_new_columns
from megamorph.workflows.cohort.rows import select_optional_rows
from megamorph.workflows.cohort.rules import PREDICTION_RULES
from megamorph.workflows.cohort.selection import select_cohort
from megamorph.workflows.context import StudyContext
from megamorph.workflows.files import OutputGuard, identify_study
from megamorph.workflows.prediction.features import get_single_map_features
from megamorph.workflows.prediction.options import HarmonizeOptions
from megamorph.workflows.prediction.participant_maps import write_participant_maps

logger = logging.getLogger("megamorph")

_LOG_SCALE_FRACTION = 0.05  # of a measure's median positive value
_ROUND_OFF_FRACTION = 1e-5


@retry_on_study_conflict
def harmonize_features(context: StudyContext, options: HarmonizeOptions) -> list[str]:
    """Write NIfTI files for images, GIFTI files for vertex values and `<set>.tsv` for the rest, and return the paths.

    ComBat is fitted on the controls, or else on all scans. The values are in their original units, and
    features that are never negative stay so.
    """
    cohort = select_cohort(
        context,
        CohortOptions(
            site=options.site, where=options.where, table=options.table, default_confounds=options.default_confounds
        ),
        features=options.features or _get_default_features(context.read_snapshot()),
        rules=PREDICTION_RULES,
        protect=options.protect,
    )
    table, site = cohort.table, cohort.covariates.site
    if site is None:
        raise MegamorphError("Harmonisation requires a `site` column with at least two sites.")
    is_control = select_optional_rows(table, options.controls, "controls")
    training_rows = np.arange(len(table)) if is_control is None else np.flatnonzero(is_control)
    source = StudyFeatureSource(cohort.snapshot, cohort.features, cohort.scan_ids)
    protected_columns = [*cohort.covariates.confounds, *cohort.covariates.protected]
    for message in cohort.messages:
        logger.warning(message)

    def fit_preprocessor(source: FeatureSource) -> Preprocessor:
        return Preprocessor.fit(source, training_rows).fit_combat(
            source, training_rows, table, site, protected_columns, use_splines=False
        )

    def harmonize_table(values: np.ndarray) -> np.ndarray:
        table_source = ArraySource({"table": values}, tabular_names=["table"])
        return _read_harmonized_table(table_source, "table", fit_preprocessor(table_source), table)

    preprocessor = fit_preprocessor(source)
    assert preprocessor.design is not None
    is_harmonized = preprocessor.design.encode_sites(table) >= 0
    if excluded := cohort.excluded | dict.fromkeys(table.index[~is_harmonized], "its site is too small"):
        reasons = (f"{scan_id} ({reason})" for scan_id, reason in excluded.items())
        logger.warning(f"{len(excluded)} excluded: {format_list(reasons)}")

    harmonized, row_indices = preprocessor.transform(source, table), np.flatnonzero(is_harmonized)
    scan_ids = table.index[row_indices]
    file_names = [file_name for name in source.names for file_name in _list_file_names(source, name, scan_ids)]
    command = ["harmonise", identify_study(context.store, options.out)]
    with OutputGuard(options.out, command, file_names, overwrite=options.overwrite).protect():
        paths = []
        for name in source.names:
            if (layout := source.get_layout(name)) is not None:
                min_value = 0 if _is_non_negative(source, name) else -np.inf
                for index in row_indices.tolist():
                    paths.append(join_location(options.out, f"{to_file_stem(table.index[index])}_{name}.nii.gz"))
                    _write_image(np.maximum(harmonized.read(name, np.array([index])), min_value), layout, paths[-1])
                continue
            values = _read_harmonized_table(source, name, preprocessor, table)
            original = source.read(name, np.arange(len(source)))
            values = _keep_non_negative(values, original, harmonize_table)[row_indices]
            feature_set = get_feature_set(name, source.descriptions)
            if vertex_layout := feature_set.get_vertex_layout():
                masker = VertexMasker.from_layout(vertex_layout)
                paths += write_participant_maps(masker, scan_ids.to_numpy(), values, options.out, f"_{name}")
                continue
            columns = feature_set.measure_columns
            if len(columns) != values.shape[1]:
                columns = [f"{name}_{index + 1}" for index in range(values.shape[1])]
            paths.append(join_location(options.out, f"{name}.tsv"))
            frame = pd.DataFrame(values.astype(np.float32), scan_ids, columns)
            with open_output_file(paths[-1]) as temporary_path:
                write_table(pd.concat([table[ID_COLUMNS].iloc[row_indices], frame], axis=1), temporary_path)
    store_new_columns(cohort)
    return paths


def _list_file_names(source: StudyFeatureSource, name: str, scan_ids: pd.Index) -> list[str]:
    stems = list(map(to_file_stem, scan_ids))
    if layout := get_feature_set(name, source.descriptions).get_vertex_layout():
        return [f"{stem}_{mesh_name}_{name}.func.gii" for stem in stems for mesh_name in layout.meshes]
    return [f"{name}.tsv"] if source.get_layout(name) is None else [f"{stem}_{name}.nii.gz" for stem in stems]


def _read_harmonized_table(
    source: FeatureSource, name: str, preprocessor: Preprocessor, phenotypes: pd.DataFrame
) -> np.ndarray:
    """Return all rows of a set that is not an image, in their original units."""
    row_indices = np.arange(len(source))
    values, scaler = preprocessor.transform(source, phenotypes).read(name, row_indices), preprocessor.scalers.get(name)
    return scaler.inverse_transform(values, source.read(name, row_indices)) if scaler else values


def _keep_non_negative(
    harmonized: np.ndarray, original: np.ndarray, harmonize: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Harmonize again, on a logarithmic scale, the non-negative measures that ComBat made negative.

    Near zero a site's effect is a factor. Clipping would leave a different fraction of zeros at each site.
    """
    is_non_negative = ~(original < 0).any(axis=0)
    is_out_of_range = is_non_negative & (harmonized < 0).any(axis=0)
    if not is_out_of_range.any():
        return harmonized
    positive = np.ma.masked_where(~(original > 0), original.astype(float))
    # The inverse hyperbolic sine is logarithmic above this scale, and is defined at zero.
    scales = _LOG_SCALE_FRACTION * np.ma.median(positive, axis=0).filled(1)
    transformed = np.arcsinh(original / scales)
    # At a site where a measure hardly varies, the exponential could turn one value into a huge one.
    max_values = np.fmax.reduce(np.arcsinh(np.fmax(original, harmonized) / scales), axis=0)
    values = np.sinh(harmonize(transformed).clip(0, max_values)) * scales
    return np.where(is_out_of_range, np.where(original == 0, 0, values), harmonized)


def _is_non_negative(source: FeatureSource, name: str) -> bool:
    """Return whether no value of an image set is negative, beyond the round-off of smoothing."""
    blocks = (source.read(name, np.arange(len(source)), block) for block in source.get_column_blocks(name))
    minima, maxima = zip(*((values.min(), values.max()) for values in blocks), strict=True)
    return bool(min(minima) >= -_ROUND_OFF_FRACTION * max(maxima))


def _get_default_features(snapshot: Snapshot) -> list[str]:
    return [*(get_single_map_features(snapshot) if snapshot.has_t1 else []), *snapshot.feature_set_descriptions]


def _write_image(vector: np.ndarray, layout: Volume, location: Location) -> None:
    # Voxels without a column have the index -1, and so take the appended zero.
    values = np.append(vector, 0).astype(np.float32)[layout.values]
    save_image(to_nifti_image(Volume(values[..., 0] if values.shape[3] == 1 else values, layout.grid)), location)
