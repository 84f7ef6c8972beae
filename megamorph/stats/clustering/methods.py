"""Clustering methods. Each returns a linear assignment rule, so that new points are assigned without the training data.

Resampling makes many small fits, which use scikit-learn because dask-ml takes ten times as long at that size. The
final fit to all points uses dask-ml where it has the method.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import dask
import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.mixture import GaussianMixture
from sklearn.svm import LinearSVC

# Takes the points to cluster, the points of the controls, the number of clusters and a seed.
type ClusteringMethod = Callable[[np.ndarray, np.ndarray, int, int], AssignmentRule]

_MAX_SUBSAMPLE_SIZE = 4000  # Ward's method holds all pairwise distances in memory
_EMPTY_CLUSTER_OFFSET = -1e9
_HYDRA_C = 0.1
_MAX_HYDRA_ITERATIONS = 10


@dataclass(frozen=True)
class AssignmentRule:
    """A linear score for each cluster. A point belongs to the cluster with the highest score."""

    weights: np.ndarray  # (n_dimensions, n_clusters)
    offsets: np.ndarray

    @classmethod
    def from_centers(cls, centers: np.ndarray, precision: np.ndarray | None = None) -> Self:
        """Return the nearest-center rule, with Mahalanobis distances if there is a `precision` matrix."""
        weights = centers.T if precision is None else precision @ centers.T
        return cls(weights, -np.einsum("kd,dk->k", centers, weights) / 2)

    @classmethod
    def from_labels(cls, points: np.ndarray, labels: np.ndarray, n_clusters: int) -> Self:
        """Fit Fisher's discriminant, for methods that label only their training points. Empty clusters stay empty."""
        sizes = np.bincount(labels, minlength=n_clusters)
        centers = (labels == np.arange(n_clusters)[:, None]) @ points / np.maximum(sizes, 1)[:, None]
        covariance = np.atleast_2d(np.cov((points - centers[labels]).T))
        ridge = 0.01 * points.var(axis=0).mean() * np.eye(len(covariance))
        rule = cls.from_centers(centers, np.linalg.inv(covariance + ridge))
        return cls(rule.weights, np.where(sizes > 0, rule.offsets, _EMPTY_CLUSTER_OFFSET))

    def compute_scores(self, points: np.ndarray) -> np.ndarray:
        scores: np.ndarray = points @ self.weights + self.offsets
        return scores

    def predict(self, points: np.ndarray) -> np.ndarray:
        labels: np.ndarray = self.compute_scores(points).argmax(axis=1)
        return labels


def fit_kmeans(points: np.ndarray, _controls: np.ndarray, n_clusters: int, seed: int) -> AssignmentRule:
    return AssignmentRule.from_centers(KMeans(n_clusters, n_init=4, random_state=seed).fit(points).cluster_centers_)


def fit_dask_kmeans(points: np.ndarray, _controls: np.ndarray, n_clusters: int, seed: int) -> AssignmentRule:
    """Fit dask-ml's k-means, which has no restarts, from the best of several scikit-learn fits to a subsample."""
    from dask_ml.cluster import KMeans as DaskKMeans  # takes seconds to import, and only the final fit needs it

    initial_fit = KMeans(n_clusters, n_init=20, random_state=seed).fit(_draw_subsample(points, seed))
    with dask.config.set(scheduler="synchronous"):
        estimator = DaskKMeans(n_clusters, init=initial_fit.cluster_centers_).fit(points)
        return AssignmentRule.from_centers(estimator.cluster_centers_)


def fit_spectral(points: np.ndarray, _controls: np.ndarray, n_clusters: int, seed: int) -> AssignmentRule:
    estimator = SpectralClustering(n_clusters, gamma=_estimate_rbf_gamma(points), n_init=4, random_state=seed)
    return AssignmentRule.from_labels(points, estimator.fit_predict(points), n_clusters)


def fit_dask_spectral(points: np.ndarray, _controls: np.ndarray, n_clusters: int, seed: int) -> AssignmentRule:
    """Fit dask-ml's spectral clustering, whose Nystrom approximation avoids the full affinity matrix."""
    # Takes seconds to import, and only the final fit needs it.
    from dask_ml.cluster import SpectralClustering as DaskSpectralClustering

    estimator = DaskSpectralClustering(
        n_clusters,
        assign_labels=KMeans(n_clusters, n_init=20, random_state=seed),
        gamma=_estimate_rbf_gamma(points),
        n_components=min(300, len(points) - 1),
        random_state=seed,
    )
    with dask.config.set(scheduler="synchronous"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The `numpy.may_share_memory`")  # scikit-learn's check of a Dask array
        return AssignmentRule.from_labels(points, np.asarray(estimator.fit(points).labels_), n_clusters)


def fit_gaussian_mixture(points: np.ndarray, _controls: np.ndarray, n_clusters: int, seed: int) -> AssignmentRule:
    """Fit Gaussians with a tied covariance, so that the softmax of a point's scores is its posterior membership."""
    regularization = 1e-3 * points.var(axis=0).mean()
    mixture = GaussianMixture(n_clusters, covariance_type="tied", reg_covar=regularization, n_init=2, random_state=seed)
    mixture.fit(points)
    rule = AssignmentRule.from_centers(mixture.means_, mixture.precisions_)
    return AssignmentRule(rule.weights, rule.offsets + np.log(mixture.weights_))


def fit_ward(points: np.ndarray, _controls: np.ndarray, n_clusters: int, seed: int) -> AssignmentRule:
    subsample = _draw_subsample(points, seed)
    labels = hierarchy.fcluster(hierarchy.ward(subsample), n_clusters, "maxclust") - 1
    return AssignmentRule.from_labels(subsample, labels, n_clusters)


def fit_hydra(points: np.ndarray, controls: np.ndarray, n_clusters: int, seed: int) -> AssignmentRule:
    """Fit HYDRA (Varol et al. 2017): a polytope around the controls, with one face for each subtype.

    A patient belongs to the face that they lie farthest outside of.
    """
    center, scale = controls.mean(axis=0), np.sqrt(points.var(axis=0).mean())
    patients, controls = (points - center) / scale, (controls - center) / scale
    directions = patients / np.linalg.norm(patients, axis=1, keepdims=True).clip(1e-9)

    def fit_face(subtype_points: np.ndarray) -> np.ndarray:
        """Return the weights, and then the offset, of the hyperplane between one subtype and the controls."""
        if not len(subtype_points):
            return np.append(np.zeros(patients.shape[1]), _EMPTY_CLUSTER_OFFSET)
        is_patient = np.arange(len(subtype_points) + len(controls)) < len(subtype_points)
        svm = LinearSVC(C=_HYDRA_C, dual=False, class_weight="balanced")
        svm.fit(np.vstack([subtype_points, controls]), is_patient)
        return np.append(svm.coef_, svm.intercept_)

    def fit_polytope(labels: np.ndarray) -> AssignmentRule:
        """Alternate between fitting the faces and reassigning the patients, starting from `labels`."""
        for _ in range(_MAX_HYDRA_ITERATIONS):
            faces = np.stack([fit_face(patients[labels == label]) for label in range(n_clusters)], axis=1)
            rule, previous_labels = AssignmentRule(faces[:-1], faces[-1]), labels
            labels = rule.predict(patients)
            if np.array_equal(labels, previous_labels):
                break
        return rule

    def compute_objective(rule: AssignmentRule) -> float:
        slack = np.append(1 - rule.compute_scores(patients).max(axis=1), 1 + rule.compute_scores(controls).max(axis=1))
        return float(np.square(rule.weights).sum() / 2 + _HYDRA_C * np.square(slack.clip(0)).sum())

    initial_labels = (fit_kmeans(data, controls, n_clusters, seed).predict(data) for data in (patients, directions))
    best_rule = min(map(fit_polytope, initial_labels), key=compute_objective)
    return AssignmentRule(best_rule.weights / scale, best_rule.offsets - center @ best_rule.weights / scale)


CLUSTERING_METHODS: dict[str, ClusteringMethod] = {
    "kmeans": fit_kmeans,
    "spectral": fit_spectral,
    "mixture": fit_gaussian_mixture,
    "hierarchical": fit_ward,
    "hydra": fit_hydra,
}
FINAL_FIT_METHODS = CLUSTERING_METHODS | {"kmeans": fit_dask_kmeans, "spectral": fit_dask_spectral}


def compute_pathology_level(points: np.ndarray, is_patient: np.ndarray) -> np.ndarray:
    """Return the level of pathology (Filipovych et al. 2011).

    It is the distance from a dense, normal cluster minus the distance from a dispersed, pathological one. If there are
    controls, each dimension is weighted by its correlation with `is_patient`.
    """
    if not is_patient.all():
        standardized = (points - points.mean(axis=0)) / points.std(axis=0)
        cross_products = np.abs(standardized.T @ (is_patient - is_patient.mean()))
        points = standardized * cross_products / len(is_patient) / is_patient.std()
    labels = fit_ward(points, points[:0], n_clusters=2, seed=0).predict(points)
    cluster_masks = [labels == label for label in np.unique(labels)]
    cluster_masks.sort(key=lambda mask: (is_patient[mask].mean(), points[mask].var(axis=0).sum()))
    normal_distance = np.linalg.norm(points - points[cluster_masks[0]].mean(axis=0), axis=1)
    pathological_distance = np.linalg.norm(points - points[cluster_masks[-1]].mean(axis=0), axis=1)
    pathology_level: np.ndarray = normal_distance - pathological_distance
    return pathology_level


def _draw_subsample(points: np.ndarray, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(points)[:_MAX_SUBSAMPLE_SIZE]


def _estimate_rbf_gamma(points: np.ndarray) -> float:
    gamma: float = 1 / np.quantile(pdist(points[:500], "sqeuclidean"), 0.25)
    return gamma
