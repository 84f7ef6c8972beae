"""The linear maps of the principal components in which subgroups are sought.

People differ most in a global component, such as mean thickness. A distance-based method splits a cohort along it, and
misses subtypes that differ in their regional pattern. A subgroup may also differ only globally, so several are tried.
"""

from dataclasses import dataclass

import numpy as np

from megamorph.stats.pca import PrincipalComponents

_MIN_CONTROLS_PER_DIMENSION = 2


@dataclass(frozen=True)
class ClusteringSpace:
    """A matrix of shape (components, dimensions), and a phrase for the methods text, empty for the identity."""

    matrix: np.ndarray
    description: str = ""


def list_candidate_spaces(components: PrincipalComponents, is_control: np.ndarray) -> list[ClusteringSpace]:
    """Return the identity, the residuals on the global mean, and the whitening by the controls if there are enough."""
    scores = components.scores - components.scores.mean(axis=0)
    dimension_count, patients, controls = scores.shape[1], scores[~is_control], scores[is_control]
    identity = np.eye(dimension_count)
    spaces = [ClusteringSpace(identity)]
    if dimension_count < 2:
        return spaces
    mean_weights = components.loadings.sum(axis=0, dtype=float)
    covariances = np.cov(patients.T) @ mean_weights
    residual_maker = identity - np.outer(mean_weights, covariances) / (mean_weights @ covariances + 1e-300)
    matrix = _rotate_to_principal_axes(residual_maker, patients)[:, :-1]
    spaces.append(ClusteringSpace(matrix, "adjusted for each participant's global mean"))
    if len(controls) >= _MIN_CONTROLS_PER_DIMENSION * dimension_count:
        # Shrinking towards the last component's variance keeps a direction that hardly varies in the controls in scale.
        prior = dimension_count * scores[:, -1].var() * identity
        covariance = (len(controls) * np.cov(controls.T) + prior) / (len(controls) + dimension_count)
        matrix = _rotate_to_principal_axes(np.linalg.inv(np.linalg.cholesky(covariance)).T, patients)
        spaces.append(ClusteringSpace(matrix, "whitened by the controls' covariance"))
    return spaces


def _rotate_to_principal_axes(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return `matrix` times the rotation that sorts the dimensions of `points @ matrix` by decreasing variance."""
    rotated: np.ndarray = matrix @ np.linalg.eigh(np.cov((points @ matrix).T))[1][:, ::-1]
    return rotated
