"""An RBF kernel as explicit features, by the Nystroem method, so that a model needs no training row to evaluate it.

The inducing points are synthetic: seeded draws from a normal distribution on the leading principal components.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.utils.extmath import randomized_svd

from megamorph._utils.disclosure import MIN_GROUP_SIZE
from megamorph._utils.linalg import residualize
from megamorph._utils.serialization import serializable

_MAX_COMPONENTS = 18
_BANDWIDTH = 1.5  # in units of the root mean square distance from the training mean
_MAX_DEVIATION_STDS = 3.5
_MIN_RELATIVE_EIGENVALUE = 1e-9


@serializable("rbf-basis", mean="mean", limits="limits", components="components", inducing_points="points")
@dataclass(frozen=True)
class RbfBasis:
    """One Gaussian basis function for each inducing point, in the space of the leading principal components.

    Each feature's deviation from `mean` is clipped at its entry of `limits`, so that one extreme measure does not move
    a row away from all others. `components`, of shape (features, components), gives coordinates in bandwidths.
    """

    mean: np.ndarray
    limits: np.ndarray
    components: np.ndarray
    inducing_points: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, *, point_count: int, participant_count: int) -> Self:
        """Fit on the training rows. There are far fewer components than participants, so they span no one's row."""
        mean, limits = values.mean(axis=0), _MAX_DEVIATION_STDS * values.std(axis=0)
        deviations = (values - mean).clip(-limits, limits)
        bandwidth = _BANDWIDTH * float(np.sqrt(deviations.var(axis=0).sum())) or 1.0
        component_count = min(_MAX_COMPONENTS, participant_count // MIN_GROUP_SIZE, values.shape[1])
        _, singular_values, components = randomized_svd(deviations, component_count, n_iter=3, random_state=0)
        draws = np.random.default_rng(0).standard_normal((point_count, component_count))
        return cls(mean, limits, components.T / bandwidth, draws * singular_values / np.sqrt(len(values)) / bandwidth)

    def compute_coordinates(self, values: np.ndarray) -> np.ndarray:
        coordinates: np.ndarray = (values - self.mean).clip(-self.limits, self.limits) @ self.components
        return coordinates

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Return the kernel between the rows of `values` and the inducing points."""
        return self._compute_kernel(self.compute_coordinates(values))

    def compute_whitening_matrix(self) -> np.ndarray:
        """Return W such that the dot products of the rows of `transform(values) @ W` approximate their RBF kernel."""
        eigenvalues, eigenvectors = np.linalg.eigh(self._compute_kernel(self.inducing_points))
        rank_mask = eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
        whitening_matrix: np.ndarray = eigenvectors[:, rank_mask] / np.sqrt(eigenvalues[rank_mask])
        return whitening_matrix

    def compute_mean_gradient(self, values: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Return the mean over the rows of the gradient of `transform(values) @ coefficients`, for one output."""
        coordinates = self.compute_coordinates(values)
        terms = self._compute_kernel(coordinates) * coefficients
        # The gradient of the basis function k at the point z is k (z - x).
        coordinate_gradients = terms @ self.inducing_points - terms.sum(axis=1, keepdims=True) * coordinates
        is_unclipped = np.abs(values - self.mean) < self.limits
        gradient: np.ndarray = (coordinate_gradients @ self.components.T * is_unclipped).mean(axis=0)
        return gradient

    def _compute_kernel(self, coordinates: np.ndarray) -> np.ndarray:
        points = self.inducing_points
        squared_norms = np.square(coordinates).sum(axis=1)[:, None] + np.square(points).sum(axis=1)
        kernel: np.ndarray = np.exp(coordinates @ points.T - squared_norms / 2)
        return kernel


@serializable("rbf-term", basis="basis", coefficients="coefficients", mean_slopes="slopes", offset="offset")
@dataclass(frozen=True)
class RbfTerm:
    """A weighted sum of basis functions, minus `offset` and minus its mean gradient over the training rows.

    The scorer's linear coefficients include `mean_slopes`, so they are the mean gradient of the whole score.
    """

    basis: RbfBasis
    coefficients: np.ndarray  # (inducing points, outputs)
    mean_slopes: np.ndarray  # (features, outputs)
    offset: np.ndarray

    def predict(self, values: np.ndarray) -> np.ndarray:
        linear_part = (values - self.basis.mean) @ self.mean_slopes + self.offset
        outputs: np.ndarray = self.basis.transform(values) @ self.coefficients - linear_part
        return outputs


@dataclass(frozen=True)
class RbfExpansion:
    """The training rows of one table, and `features` whose dot products approximate their RBF kernel."""

    values: np.ndarray
    basis: RbfBasis
    whitening_matrix: np.ndarray
    features: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, *, point_count: int, participant_count: int) -> Self:
        basis = RbfBasis.fit(values, point_count=point_count, participant_count=participant_count)
        whitening_matrix = basis.compute_whitening_matrix()
        return cls(values, basis, whitening_matrix, basis.transform(values) @ whitening_matrix)

    @property
    def nonlinear_features(self) -> np.ndarray:
        """The residuals of `features` on the principal components."""
        coordinates = self.basis.compute_coordinates(self.values)
        return residualize(np.c_[np.ones(len(coordinates)), coordinates], self.features)

    def build_term(self, feature_coefficients: np.ndarray) -> RbfTerm:
        basis, coefficients = self.basis, self.whitening_matrix @ feature_coefficients
        mean_slopes = np.column_stack([basis.compute_mean_gradient(self.values, column) for column in coefficients.T])
        return RbfTerm(basis, coefficients, mean_slopes, self.features.mean(axis=0) @ feature_coefficients)
