"""The covariates of saved clustering and normative models, where intracranial volume comes from the scan itself."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from megamorph.anatomy.features.registry import FEATURE_SPECS
from megamorph.learn.data.sources import FeatureSource
from megamorph.learn.preprocessing.design_matrix import DesignEncoder

ICV_COLUMN = "intracranial_volume"
# The spelling of a user's column of that name in a design. A saved model reads it from the table, not from the scan.
USER_ICV_COLUMN = "intracranial volume"
_VOLUMES_FEATURE = "volumes"
_LOG_ICV_INDEX = FEATURE_SPECS[_VOLUMES_FEATURE].channels.index("log icv")


@dataclass(frozen=True)
class TermExclusion:
    """Terms of a design that some feature columns are not regressed on, as thickness is not on head size."""

    term_mask: np.ndarray
    column_mask: np.ndarray

    def restrict_coefficients(self, coefficients: np.ndarray, inverse_gram: np.ndarray, column_slice: slice) -> None:
        """Turn least-squares `coefficients`, in place, into those without the terms, for the columns concerned."""
        term_mask, column_mask = self.term_mask, self.column_mask[column_slice]
        projection = inverse_gram[:, term_mask] @ np.linalg.pinv(inverse_gram[np.ix_(term_mask, term_mask)])
        coefficients[:, column_mask] -= projection @ coefficients[np.ix_(term_mask, column_mask)]


def get_required_features(feature_name: str, design: DesignEncoder) -> list[str]:
    """Return the names of the feature sets that a model of `feature_name` with this design reads."""
    needs_volumes = ICV_COLUMN in design.columns and feature_name != _VOLUMES_FEATURE
    return [feature_name, _VOLUMES_FEATURE] if needs_volumes else [feature_name]


def build_covariate_matrix(design: DesignEncoder, source: FeatureSource, phenotypes: pd.DataFrame) -> np.ndarray:
    """Return the design matrix of new scans, reading their intracranial volume from `source` if it is a covariate."""
    if ICV_COLUMN in design.columns:
        log_icv = source.read(_VOLUMES_FEATURE, np.arange(len(source)))[:, _LOG_ICV_INDEX]
        phenotypes = phenotypes.assign(**{ICV_COLUMN: np.exp(log_icv.astype(float))})
    return design.transform(phenotypes)
