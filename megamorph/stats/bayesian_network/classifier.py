"""The Bayesian network as a model of `fit`. The network is searched for inside each fold."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from megamorph._utils.linalg import solve_least_squares
from megamorph._utils.serialization import serializable
from megamorph.learn.data.sources import FeatureSource
from megamorph.learn.data.training_set import TrainingSet
from megamorph.learn.models.base import FitResult, Scores
from megamorph.stats.bayesian_network.discretization import assign_states, fit_state_thresholds
from megamorph.stats.bayesian_network.search import NetworkSearch
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.training_data import build_training_matrix

_PERMUTATIONS_PER_FOLD = 199


@serializable(
    "network",
    feature_name="name",
    column_indices="columns",
    region_indices="regions",
    covariate_coefficients="coefficients",
    state_thresholds="cuts",
    probabilities="probabilities",
)
@dataclass(frozen=True)
class NetworkScorer:
    """A scorer of log odds. Each region's voxels vote on its state, and `probabilities` is averaged over the votes."""

    feature_name: str
    column_indices: np.ndarray
    region_indices: np.ndarray  # of each column
    covariate_coefficients: np.ndarray
    state_thresholds: np.ndarray
    probabilities: np.ndarray  # one axis for the state of each region, then one for the classes

    def compute_scores(self, source: FeatureSource, row_indices: np.ndarray, covariates: np.ndarray) -> Scores:
        posterior = np.broadcast_to(self.probabilities, (len(row_indices), *self.probabilities.shape))
        if len(self.column_indices):
            one_hot = self.region_indices[:, None] == np.arange(self.probabilities.ndim - 1)
            vote_weights = one_hot / one_hot.sum(axis=0)
            n_states = len(self.state_thresholds) + 1

            def count_votes(values: np.ndarray, column_slice: slice) -> np.ndarray:
                residuals = values - covariates @ self.covariate_coefficients[:, column_slice]
                states = assign_states(residuals, self.state_thresholds[:, column_slice])
                return np.stack([(states == state) @ vote_weights[column_slice] for state in range(n_states)])

            matrix = ChunkedMatrix(source, self.feature_name, row_indices, self.column_indices)
            for region_votes in matrix.sum_chunks(count_votes, "vote").T:
                posterior = np.einsum("ns,ns...->n...", region_votes, posterior)
        log_odds = np.log(posterior / (1 - posterior))
        return Scores(log_odds[:, 1:] if log_odds.shape[1] == 2 else log_odds)

    def to_serializable(self, source: FeatureSource) -> Self:
        return self


def fit_network_classifier(training_set: TrainingSet) -> FitResult:
    """Fit a network to each participant's first row, using only the grey matter of tissue maps.

    If no region is significant, the scorer predicts the class prevalences.
    """
    training_set = training_set.select_rows(np.unique(training_set.participant_ids, return_index=True)[1])
    labels, covariates = training_set.labels, training_set.covariates
    matrix, masker = build_training_matrix(training_set, "network")
    if (gm_mask := masker.get_channel_masks().get("gm")) is not None:
        matrix, masker = matrix.select_columns(gm_mask), masker.select_columns(gm_mask)
    sites = np.unique(training_set.site_codes, return_inverse=True)[1]
    network = NetworkSearch(permutations=_PERMUTATIONS_PER_FOLD).fit(matrix, masker, [labels], covariates, sites)
    column_labels = network.get_column_labels(matrix.n_columns)
    is_used = column_labels > 0

    def fit_column_parameters(values: np.ndarray, _: slice) -> np.ndarray:
        coefficients = solve_least_squares(covariates, values.astype(float))
        residuals = (values - covariates @ coefficients).astype(np.float32)
        return np.vstack([fit_state_thresholds(residuals, network.n_states)[0], coefficients])

    n_thresholds = network.n_states - 1
    if is_used.any():
        parameters = matrix.select_columns(is_used).map_chunks(fit_column_parameters, "fit states")
    else:
        parameters = np.zeros((n_thresholds + covariates.shape[1], 0))
    state_thresholds, covariate_coefficients = np.split(parameters, [n_thresholds])
    smoothed_counts = network.build_contingency_table(0, labels, max(training_set.targets.shape[1], 2)) + 1
    scorer = NetworkScorer(
        feature_name=matrix.feature_name,
        column_indices=matrix.column_indices[is_used],
        region_indices=column_labels[is_used] - 1,
        covariate_coefficients=covariate_coefficients,
        state_thresholds=state_thresholds,
        probabilities=smoothed_counts / smoothed_counts.sum(axis=-1, keepdims=True),
    )
    return FitResult(scorer)
