"""The uncertainty that missing measures and missing confounds add to a prediction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from megamorph._utils.serialization import serializable
from megamorph.learn.data.categorical import encode_levels
from megamorph.learn.data.sources import FeatureSource
from megamorph.learn.models.base import Scorer
from megamorph.learn.preprocessing.design_matrix import CategoricalCovariate, ContinuousCovariate
from megamorph.learn.preprocessing.imputation import PerturbedSource
from megamorph.learn.preprocessing.preprocessor import PreprocessedSource

type Covariate = CategoricalCovariate | ContinuousCovariate

_UNKNOWN_LEVEL = ""  # A design matrix encodes a level that it has not seen as the average level.


@serializable("optional-confounds", confounds="confounds", error_moments="error_moments")
@dataclass(frozen=True)
class OptionalConfounds:
    """The confounds that a new scan may lack, because the user did not ask for them.

    `error_moments` holds the mean products of the changes in the training rows' outputs when each confound is unknown.
    """

    confounds: list[Covariate]
    error_moments: np.ndarray

    @classmethod
    def fit(
        cls,
        confounds: Sequence[Covariate],
        phenotypes: pd.DataFrame,
        compute_outputs: Callable[[pd.DataFrame], np.ndarray],
    ) -> Self:
        """Measure how the outputs for the training rows depend on each confound's column of `phenotypes`."""
        outputs = compute_outputs(phenotypes).ravel()
        variants = [phenotypes.assign(**{confound.column: _get_average(confound)}) for confound in confounds]
        changes = np.array([compute_outputs(variant).ravel() - outputs for variant in variants])
        return cls(list(confounds), changes @ changes.T / len(outputs))

    def fill_unknown(self, phenotypes: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return `phenotypes` with the average in place of each unknown value, and a mask of those values.

        A value is unknown if it or its column is missing, or if it is coded differently than in training.
        """
        filled, is_unknown = phenotypes.copy(), pd.DataFrame(index=phenotypes.index)
        for confound in self.confounds:
            values = phenotypes.get(confound.column, pd.Series(np.nan, phenotypes.index))
            if isinstance(confound, ContinuousCovariate):
                values = pd.to_numeric(values, errors="coerce").astype(float)
                is_known = np.isfinite(values.to_numpy())
            else:
                values = values.astype(object)
                is_known = encode_levels(values, [*confound.levels, *confound.pooled_levels]) >= 0
            filled[confound.column] = values.where(is_known, _get_average(confound))
            is_unknown[confound.column] = ~is_known
        return filled, is_unknown

    def compute_variance(self, is_unknown: pd.DataFrame) -> np.ndarray:
        """Return the variance that each row's unknown confounds add to its outputs."""
        mask = is_unknown.to_numpy(float)
        variance: np.ndarray = np.einsum("ij,jk,ik->i", mask, self.error_moments, mask).clip(0)
        return variance


def compute_imputation_variance(
    scorer: Scorer, source: FeatureSource, row_indices: np.ndarray, covariates: np.ndarray
) -> np.ndarray:
    """Return the variance of each row's scores over multiple imputations of its missing measures."""
    variance = np.zeros(len(row_indices))
    if not isinstance(source, PreprocessedSource):
        return variance
    is_incomplete, draws = source.draw_imputation_errors(row_indices)
    if is_incomplete.any():
        copy_indices = len(source) + np.arange(is_incomplete.sum())
        sources = (PerturbedSource(source, row_indices[is_incomplete], errors) for errors in draws)
        scores = [scorer.compute_scores(item, copy_indices, covariates[is_incomplete]).values for item in sources]
        variance[is_incomplete] = np.var(scores, axis=0, ddof=1).mean(axis=1)
    return variance


def _get_average(confound: Covariate) -> float | str:
    return confound.mean if isinstance(confound, ContinuousCovariate) else _UNKNOWN_LEVEL
