"""The search for subgroups: standardize the maps, reduce them by PCA, and select the number of clusters, possibly 1."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from megamorph.exceptions import MegamorphError
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.clustering.methods import (
    CLUSTERING_METHODS,
    FINAL_FIT_METHODS,
    AssignmentRule,
    compute_pathology_level,
)
from megamorph.stats.clustering.spaces import ClusteringSpace, list_candidate_spaces
from megamorph.stats.clustering.validation import MIN_CLUSTER_SIZE, ClusterValidator
from megamorph.stats.pca import compute_principal_components

MIN_CLUSTERING_CONTROLS = 10
MAX_CLUSTERS = 10
_MAX_COMPONENTS = 100
_MIN_PARTICIPANTS_PER_CLUSTER = 2 * MIN_CLUSTER_SIZE  # resampling halves the cohort
_MAX_VALIDATION_POINTS = 1000
_OUTLIER_DISTANCE_RATIO = 2.0
_STABILITY_TOLERANCE = 0.1


@dataclass(frozen=True)
class ClusteringResult:
    """The clusters, in decreasing order of size. `n_clusters` is 1 if there are no subgroups.

    `scores` equals the raw maps times `voxel_weights` plus the covariates times `covariate_weights`.
    """

    validation_table: pd.DataFrame
    n_clusters: int
    scores: np.ndarray  # (n_rows, n_clusters), including the controls
    component_scores: np.ndarray  # in `space`
    space: ClusteringSpace
    profiles: np.ndarray  # (n_clusters, n_columns): the cluster means, as z-scores of the reference group
    pathology_level: np.ndarray | None  # only for the method "hierarchical"
    voxel_weights: np.ndarray
    covariate_weights: np.ndarray


@dataclass(frozen=True)
class ClusterSearch:
    """The settings of a search. `n_clusters` imposes a number of clusters, whether or not it passes validation."""

    method: str = "kmeans"
    max_clusters: int = 5
    n_clusters: int | None = None
    n_components: int = 10
    n_resamples: int = 10

    def fit(
        self,
        matrix: ChunkedMatrix,
        covariates: np.ndarray,
        is_control: np.ndarray,
        covariate_groups: Mapping[str, np.ndarray],
    ) -> ClusteringResult:
        """Cluster the rows that are not controls. The first column of `covariates` is the intercept.

        `covariate_groups` codes every row by site, age band and so on. Clusters that one of them explains are rejected.
        """
        is_patient = ~is_control
        n_patients = int(is_patient.sum())
        self._validate_settings(int(is_control.sum()))
        cluster_counts = self._get_cluster_counts(n_patients)
        standardizer = _Standardizer.from_covariates(covariates, is_control)
        standardized = replace(matrix, transform=standardizer.transform)
        components = compute_principal_components(standardized, min(self.n_components, n_patients // 4))

        spaces = list_candidate_spaces(components, is_control)
        validators = [
            self._build_validator(components.scores @ space.matrix, is_control, covariate_groups, len(spaces))
            for space in spaces
        ]
        screen_validator = partial(ClusterValidator.compute_best_separation, cluster_counts=cluster_counts)
        space_index = np.argmax(matrix.executor.map(screen_validator, validators, "compare spaces"))
        space, validator = spaces[space_index], validators[space_index]
        points = components.scores @ space.matrix
        validation_table = validator.validate_cluster_counts(cluster_counts, matrix.executor)
        n_clusters = self.n_clusters or _select_cluster_count(validation_table)
        rule = self._fit_final_rule(points[_find_inliers(points, is_patient)], points[is_control], n_clusters)

        one_hot = (rule.predict(points)[:, None] == np.arange(n_clusters)) & is_patient[:, None]
        averaging_matrix = (one_hot / np.maximum(one_hot.sum(axis=0), 1)).T.astype(np.float32)
        profiles = standardized.map_chunks(lambda values, _: averaging_matrix @ values, "average clusters")
        convert_weights = partial(standardizer.convert_weights, components.loadings @ (space.matrix @ rule.weights))
        raw_weights = matrix.map_chunks(convert_weights, "compute weights")
        covariate_weights = raw_weights[1:].sum(axis=2)
        covariate_weights[0] += rule.offsets
        return ClusteringResult(
            validation_table=validation_table,
            n_clusters=n_clusters,
            scores=rule.compute_scores(points),
            component_scores=points,
            space=space,
            profiles=profiles,
            pathology_level=compute_pathology_level(components.scores, is_patient)
            if self.method == "hierarchical"
            else None,
            voxel_weights=raw_weights[0].T,
            covariate_weights=covariate_weights,
        )

    def _validate_settings(self, n_controls: int) -> None:
        if self.method not in CLUSTERING_METHODS:
            raise MegamorphError(f"`method` must be one of {', '.join(CLUSTERING_METHODS)}, not {self.method!r}.")
        if (n_controls or self.method == "hydra") and n_controls < MIN_CLUSTERING_CONTROLS:
            raise MegamorphError(
                f"There are too few controls: `method={self.method!r}` needs {MIN_CLUSTERING_CONTROLS}, "
                f"not {n_controls}."
            )
        name, value = ("most", self.max_clusters) if self.n_clusters is None else ("clusters", self.n_clusters)
        if not 2 <= value <= MAX_CLUSTERS:
            raise MegamorphError(f"`{name}` must be between 2 and {MAX_CLUSTERS}, not {value}.")
        if not 1 <= self.n_components <= _MAX_COMPONENTS:
            raise MegamorphError(f"`components` must be between 1 and {_MAX_COMPONENTS}, not {self.n_components}.")

    def _get_cluster_counts(self, n_patients: int) -> list[int]:
        """Return the numbers of clusters to try that the cohort is large enough for."""
        counts = [self.n_clusters] if self.n_clusters else list(range(2, self.max_clusters + 1))
        if n_patients < _MIN_PARTICIPANTS_PER_CLUSTER * counts[0]:
            raise MegamorphError(
                f"{n_patients} participants are too few for {counts[0]} clusters: each needs "
                f"{_MIN_PARTICIPANTS_PER_CLUSTER}."
            )
        return [count for count in counts if _MIN_PARTICIPANTS_PER_CLUSTER * count <= n_patients]

    def _build_validator(
        self,
        points: np.ndarray,
        is_control: np.ndarray,
        covariate_groups: Mapping[str, np.ndarray],
        n_spaces: int,
    ) -> ClusterValidator:
        """Return a validator of a random subsample of the inlying patients and of the controls."""
        order, is_inlier = np.random.default_rng(0).permutation(len(points)), _find_inliers(points, ~is_control)
        patients, controls = (np.sort(order[mask[order]][:_MAX_VALIDATION_POINTS]) for mask in (is_inlier, is_control))
        patient_groups = {name: groups[patients] for name, groups in covariate_groups.items()}
        method = CLUSTERING_METHODS[self.method]
        return ClusterValidator(method, points[patients], points[controls], patient_groups, self.n_resamples, n_spaces)

    def _fit_final_rule(self, points: np.ndarray, controls: np.ndarray, n_clusters: int) -> AssignmentRule:
        """Fit the rule to all `points`, and sort its clusters by decreasing size."""
        if n_clusters == 1:
            return AssignmentRule(np.zeros((points.shape[1], 1)), np.zeros(1))
        rule = FINAL_FIT_METHODS[self.method](points, controls, n_clusters, 0)
        order = np.argsort(-np.bincount(rule.predict(points), minlength=n_clusters), kind="stable")
        return AssignmentRule(rule.weights[:, order], rule.offsets[order])


@dataclass(frozen=True)
class _Standardizer:
    """Regresses the covariates out of a chunk, and converts it to z-scores of the reference group.

    The reference group is the controls, or all rows if there are none.
    """

    covariates: np.ndarray
    estimator: np.ndarray  # maps values to the coefficients of `covariates`
    is_reference: np.ndarray

    @classmethod
    def from_covariates(cls, covariates: np.ndarray, is_control: np.ndarray) -> Self:
        if not is_control.any():
            return cls(covariates, np.linalg.pinv(covariates), ~is_control)
        # The fit uses all rows, with a term for being a patient. In a fit to the controls alone, the patients of a
        # site would share the error of its site effect, and appear to be a cluster.
        return cls(covariates, np.linalg.pinv(np.c_[covariates, ~is_control])[: covariates.shape[1]], is_control)

    def transform(self, values: np.ndarray) -> np.ndarray:
        return self._fit_chunk(values)[0]

    def convert_weights(self, weights: np.ndarray, values: np.ndarray, column_slice: slice) -> np.ndarray:
        """Convert `weights` on standardized columns into weights on the raw chunk and on the covariates.

        The result has shape (1 + n_covariates, n_clusters, n_columns). Index 0 has the weights of the raw columns,
        and the others have each column's contribution to the weight of a covariate.
        """
        _, coefficients, inverse_std = self._fit_chunk(values)
        raw_weights = weights[column_slice].T * inverse_std
        return np.concatenate([raw_weights[None], -coefficients[:, None] * raw_weights])

    def _fit_chunk(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the z-scores, the coefficients of the covariates, and the factor that scales the residuals."""
        mean = values.mean(axis=0)
        residuals = values - mean
        coefficients = self.estimator.astype(np.float32) @ residuals
        residuals -= self.covariates.astype(np.float32) @ coefficients
        coefficients[0] += mean
        std = np.sqrt(np.square(residuals[self.is_reference]).mean(axis=0))
        # A voxel that is nearly constant among the controls must not dominate the others.
        std = np.maximum(std, residuals.std(axis=0) / 5)
        inverse_std = np.where(std > 1e-5 * np.abs(mean) + 1e-30, 1 / np.maximum(std, 1e-30), 0)
        return residuals * inverse_std, coefficients, inverse_std


def _find_inliers(points: np.ndarray, is_patient: np.ndarray) -> np.ndarray:
    """Return a mask of the patients who have enough near neighbors to form a cluster.

    Each of the others would use up a cluster, so they are excluded from the fit and only assigned afterwards.
    """
    distances = KDTree(points[is_patient]).query(points[is_patient], [MIN_CLUSTER_SIZE])[0][:, 0]
    is_inlier = is_patient.copy()
    is_inlier[is_patient] = distances <= max(
        _OUTLIER_DISTANCE_RATIO * np.median(distances), np.quantile(distances, 0.9)
    )
    return is_inlier


def _select_cluster_count(validation_table: pd.DataFrame) -> int:
    """Return the most stable number of clusters that passed validation, or 1 if none did."""
    passed = validation_table[validation_table["objection"] == ""]
    # Merging two true clusters is as stable as keeping them apart, so near-ties go to the larger number.
    is_near_best = passed["stability"] >= passed["stability"].max() - _STABILITY_TOLERANCE
    return int(passed["clusters"][is_near_best].to_numpy().max(initial=1))
