"""Writing one NIfTI or GIFTI map for each scan."""

from collections.abc import Sequence
from itertools import batched

import numpy as np
import pandas as pd

from megamorph._utils.types import Location
from megamorph.exceptions import MegamorphError
from megamorph.io.files import get_file_signature, write_file
from megamorph.io.images.gifti import to_gifti_values
from megamorph.io.images.write import save_image, to_nifti_image
from megamorph.io.paths import join_location
from megamorph.io.tables.identifiers import to_file_stem
from megamorph.learn.data.sources import ArraySource, FeatureSource
from megamorph.pipeline.feature_sets import get_feature_set
from megamorph.pipeline.prediction_inputs import InputSpec
from megamorph.stats.masker import Masker, VertexMap, VertexMasker
from megamorph.stats.normative.model import BATCH_SIZE, NormativeModel

Z_MAP_SUFFIX = "_z"


def write_participant_maps(
    masker: Masker, ids: np.ndarray, values: np.ndarray, directory: Location, suffix: str = ""
) -> list[str]:
    """Write `<ID>_<channel><suffix>.nii.gz` or `.func.gii` for each row of `values`, and return the paths.

    Workers call this, so that no process holds the maps of the whole cohort.
    """
    paths = []
    for identifier, row in zip(ids, values, strict=True):
        for channel, image in masker.to_images(row).items():
            stem = join_location(directory, to_file_stem(f"{identifier}_{channel}") + suffix)
            if isinstance(image, VertexMap):
                paths.append(f"{stem}.func.gii")
                write_file(paths[-1], to_gifti_values(image.mesh_name, image.values).to_bytes())
            else:
                paths.append(f"{stem}.nii.gz")
                save_image(to_nifti_image(image), paths[-1])
    return paths


def check_worker_files_exist(paths: Sequence[str]) -> None:
    """Raise if this process cannot see the files that a worker wrote."""
    if paths and get_file_signature(paths[0]) is None:
        raise MegamorphError(
            f"The workers wrote {paths[0]} to their own file system. Set `out` to a shared directory or a URL."
        )


def write_z_maps(
    model: NormativeModel,
    input_spec: InputSpec,
    source: FeatureSource,
    phenotypes: pd.DataFrame,
    is_usable: np.ndarray,
    directory: Location,
) -> None:
    """Write the z-maps of the usable rows of `source` that the model can score."""
    name, column_count = model.feature_name, source.count_features(model.feature_name)
    feature_set = get_feature_set(name, input_spec.descriptions)
    masker: Masker
    if vertex_layout := feature_set.get_vertex_layout():
        masker = VertexMasker.from_layout(vertex_layout)
    else:
        layout = feature_set.get_voxel_layout(column_count, input_spec.template)
        masker = Masker.from_source(ArraySource({name: np.zeros((1, column_count))}, {name: layout}), name)
    masker = masker.select_columns(model.column_indices)
    id_batches = batched(phenotypes.index, BATCH_SIZE, strict=False)
    for scan_ids, (z_scores, _) in zip(id_batches, model.iter_z_scores(source, phenotypes), strict=True):
        is_scored = ~np.isnan(z_scores).any(axis=1) & is_usable[phenotypes.index.get_indexer(pd.Index(scan_ids))]
        write_participant_maps(masker, np.array(scan_ids)[is_scored], z_scores[is_scored], directory, Z_MAP_SUFFIX)
