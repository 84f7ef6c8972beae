"""The training set of a cross-validation fold as a chunked matrix, for the models that work on voxels."""

import numpy as np

from megamorph.exceptions import MegamorphError
from megamorph.learn.data.training_set import TrainingSet
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.masker import Masker, compute_informative_mask


def build_training_matrix(training_set: TrainingSet, model_name: str) -> tuple[ChunkedMatrix, Masker]:
    """Return the informative columns of the only feature set, chosen from the training rows, and their masker."""
    source = training_set.source
    if len(source.names) != 1:
        raise MegamorphError(
            f"`model={model_name!r}` takes one feature set, but `features` has {', '.join(source.names)}."
        )
    (feature_name,) = source.names
    matrix = ChunkedMatrix(
        source, feature_name, training_set.row_indices, np.arange(source.count_features(feature_name))
    )
    masker = Masker.from_source(source, feature_name)
    mask = compute_informative_mask(matrix, masker)
    return matrix.select_columns(mask), masker.select_columns(mask)
