"""The model that `cluster` saves, which assigns new scans to clusters. It holds no data of any participant."""

from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import pandas as pd
from scipy.special import softmax

from megamorph._utils.serialization import serializable
from megamorph.exceptions import MegamorphError
from megamorph.learn.data.sources import FeatureSource
from megamorph.learn.preprocessing.design_matrix import DesignEncoder
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.covariates import ICV_COLUMN, build_covariate_matrix, get_required_features


def build_assignment_table(scores: np.ndarray, method: str) -> pd.DataFrame:
    """Return each row's cluster, numbered from 1.

    A mixture adds the posterior memberships, and HYDRA adds the largest signed distance outside a face.
    """
    n_clusters = scores.shape[1]
    table = pd.DataFrame({"cluster": scores.argmax(axis=1) + 1})
    if method == "mixture":
        table[[f"membership_{index + 1}" for index in range(n_clusters)]] = softmax(scores, axis=1)
    if method == "hydra" and n_clusters > 1:
        table["score"] = scores.max(axis=1)
    return table


@serializable(
    "clusters",
    feature_name="name",
    method="method",
    design="design",
    column_indices="voxels",
    voxel_weights="voxel_weights",
    covariate_weights="covariate_weights",
)
@dataclass(frozen=True)
class ClusterModel:
    """Cluster scores that are linear in some columns of one feature set and in the covariates."""

    feature_name: str
    method: str
    design: DesignEncoder
    column_indices: np.ndarray
    voxel_weights: np.ndarray
    covariate_weights: np.ndarray

    @property
    def feature_set_names(self) -> list[str]:
        return get_required_features(self.feature_name, self.design)

    @property
    def phenotype_columns(self) -> list[str]:
        return [column for column in self.design.columns if column != ICV_COLUMN]

    def predict(self, source: FeatureSource, phenotypes: pd.DataFrame) -> pd.DataFrame:
        """Assign each scan to a cluster. Missing features or an extreme covariate make a scan an outlier."""
        matrix = ChunkedMatrix(source, self.feature_name, np.arange(len(source)), self.column_indices)
        scores = matrix.multiply_by(self.voxel_weights, "assign")
        scores += build_covariate_matrix(self.design, source, phenotypes) @ self.covariate_weights
        table = build_assignment_table(scores, self.method).set_axis(phenotypes.index)
        table = table.rename(columns={"cluster": "prediction"}).astype({"prediction": "Int64"})

        messages = self._describe_extreme_covariates(phenotypes)
        has_missing = pd.Series(np.isnan(scores).any(axis=1), table.index)
        messages[has_missing] += f"missing values in {self.feature_name}; "
        is_outlier = messages != ""
        messages[self.design.encode_sites(phenotypes) < 0] += "unseen site: taken as the average site; "
        return table.mask(has_missing, axis=0).assign(
            outlier=is_outlier.astype(int), note=messages.str.removesuffix("; ")
        )

    def calibrate(self, source: FeatureSource, phenotypes: pd.DataFrame, site: str) -> NoReturn:
        raise MegamorphError(
            f"A clustering model cannot be calibrated. Add the site {site!r} to the study and run `Study.cluster`."
        )

    def _describe_extreme_covariates(self, phenotypes: pd.DataFrame) -> pd.Series[str]:
        messages = pd.Series("", phenotypes.index)
        user_confounds = [confound for confound in self.design.confounds if confound.column != ICV_COLUMN]
        for column, is_extreme in replace(self.design, confounds=user_confounds).find_out_of_range(phenotypes).items():
            messages[is_extreme] += f"{column} is far from its range in training; "
        return messages
