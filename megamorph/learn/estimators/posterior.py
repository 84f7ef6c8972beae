"""Gaussian posteriors under a prior covariance that is a weighted sum of kernels.

If every kernel is given by a factor with few columns, no n x n matrix is formed, and the time is linear in n.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, override

import numpy as np
from scipy.linalg import blas, cholesky, lapack

from megamorph._utils.linalg import add_product_in_place


@dataclass(frozen=True)
class Posterior(ABC):
    """The posterior of a latent function, given `targets` that were observed with `noise_variances`.

    With C the prior covariance plus the noise, `dual_coefficients` is C^-1 targets. Each subclass states how `factor`
    represents the precision matrix C^-1.
    """

    targets: np.ndarray
    noise_variances: np.ndarray
    factor: np.ndarray
    dual_coefficients: np.ndarray
    log_evidence: float

    @abstractmethod
    def apply_precision(self, matrix: np.ndarray) -> np.ndarray:
        """Return C^-1 matrix."""

    @abstractmethod
    def compute_precision_block(self, indices: np.ndarray) -> np.ndarray:
        """Return the rows and columns `indices` of C^-1."""

    @abstractmethod
    def compute_factor_traces(self, factors: Sequence[np.ndarray]) -> np.ndarray:
        """Return tr(F' C^-1 F) for each F in `factors`, which are those of the prior."""

    @abstractmethod
    def compute_noise_trace(self) -> float:
        """Return tr(C^-1 diag(noise_variances))."""

    @cached_property
    @abstractmethod
    def precision_diagonal(self) -> np.ndarray:
        """The diagonal of C^-1."""

    def with_targets(self, targets: np.ndarray) -> Self:
        """Return the posterior for other targets, reusing the factorization."""
        dual = self.apply_precision(targets[:, None])[:, 0]
        log_evidence = self.log_evidence + 0.5 * (self.targets @ self.dual_coefficients - targets @ dual)
        return replace(self, targets=targets, dual_coefficients=dual, log_evidence=float(log_evidence))

    def predict_leave_one_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the latent mean and variance at each row, given all other rows."""
        variance = 1 / self.precision_diagonal
        return self.targets - self.dual_coefficients * variance, np.maximum(variance - self.noise_variances, 1e-12)

    def predict_leave_group_out(
        self, groups: np.ndarray, covariates: np.ndarray, covariate_weight: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the latent mean and variance at each row, given the rows of all other groups.

        The mean omits the contribution of the prior's term `covariate_weight * covariates @ covariates.T`.
        """
        mean, variance = self.predict_leave_one_out()
        influence = covariate_weight * self.apply_precision(covariates)
        coefficient_shifts = influence * (self.targets - mean)[:, None]
        group_labels, group_sizes = np.unique(groups, return_counts=True)
        for group in group_labels[group_sizes > 1]:
            indices = np.flatnonzero(groups == group)
            covariance = np.linalg.inv(self.compute_precision_block(indices))
            errors = covariance @ self.dual_coefficients[indices]
            mean[indices] = self.targets[indices] - errors
            variance[indices] = np.diag(covariance) - self.noise_variances[indices]
            coefficient_shifts[indices] = errors @ influence[indices]
        held_out_coefficients = covariate_weight * covariates.T @ self.dual_coefficients - coefficient_shifts
        return mean - np.einsum("ij,ij->i", covariates, held_out_coefficients), variance


class _DensePosterior(Posterior):
    """A posterior with C^-1 = factor' factor."""

    @override
    def apply_precision(self, matrix: np.ndarray) -> np.ndarray:
        product: np.ndarray = self.factor.T @ (self.factor @ matrix)
        return product

    @override
    def compute_precision_block(self, indices: np.ndarray) -> np.ndarray:
        block: np.ndarray = self.factor[:, indices].T @ self.factor[:, indices]
        return block

    @override
    def compute_factor_traces(self, factors: Sequence[np.ndarray]) -> np.ndarray:
        return np.array([np.square(self.factor @ factor).sum() for factor in factors])

    @override
    def compute_noise_trace(self) -> float:
        return float(self.noise_variances @ self.precision_diagonal)

    @cached_property
    @override
    def precision_diagonal(self) -> np.ndarray:
        diagonal: np.ndarray = np.einsum("ij,ij->j", self.factor, self.factor)
        return diagonal


@dataclass(frozen=True)
class _LowRankPosterior(Posterior):
    """A posterior with C^-1 = N^-1 - V V', where N is the noise and V = N^-1 features factor' (Woodbury identity).

    `feature_weights` is the prior variance of each feature's coefficient, and `factor' factor` is the coefficients'
    posterior covariance. The evidence and its derivatives do not need V, which is the most expensive product.
    """

    features: np.ndarray
    feature_weights: np.ndarray

    @override
    def apply_precision(self, matrix: np.ndarray) -> np.ndarray:
        return _apply_woodbury(self.features, self.factor, self.noise_variances, matrix)

    @override
    def compute_precision_block(self, indices: np.ndarray) -> np.ndarray:
        rows = self._row_factor[indices]
        block: np.ndarray = np.diag(1 / self.noise_variances[indices]) - rows @ rows.T
        return block

    @override
    def compute_factor_traces(self, factors: Sequence[np.ndarray]) -> np.ndarray:
        starts = np.cumsum([0, *(factor.shape[1] for factor in factors[:-1])])
        return np.add.reduceat(self._effective_parameters / self.feature_weights, starts)

    @override
    def compute_noise_trace(self) -> float:
        return float(len(self.targets) - self._effective_parameters.sum())

    @cached_property
    @override
    def precision_diagonal(self) -> np.ndarray:
        diagonal: np.ndarray = 1 / self.noise_variances - np.einsum("ij,ij->i", self._row_factor, self._row_factor)
        return diagonal

    @cached_property
    def _row_factor(self) -> np.ndarray:
        scaled = self.features / self.noise_variances[:, None]
        row_factor: np.ndarray = blas.dtrmm(1.0, self.factor, scaled.T, lower=True, overwrite_b=True).T
        return row_factor

    @cached_property
    def _effective_parameters(self) -> np.ndarray:
        """The fraction of each coefficient's prior variance that the data remove."""
        fractions: np.ndarray = 1 - np.einsum("ij,ij->j", self.factor, self.factor) / self.feature_weights
        return fractions


@dataclass(frozen=True)
class KernelStack:
    """A sequence of kernels: first the dense `kernels`, of shape (k, n, n), then F F' for each F in `factors`."""

    kernels: np.ndarray
    factors: Sequence[np.ndarray] = ()

    @classmethod
    def from_factors(cls, factors: Sequence[np.ndarray]) -> Self:
        row_count = len(factors[0])
        return cls(np.empty((0, row_count, row_count)), factors)

    def __len__(self) -> int:
        return len(self.kernels) + len(self.factors)

    @property
    def diagonals(self) -> np.ndarray:
        """The diagonal of each kernel, as one row."""
        factor_diagonals = (np.square(factor).sum(axis=1) for factor in self.factors)
        return np.vstack([np.einsum("kii->ki", self.kernels), *factor_diagonals])

    def compute_posterior(self, weights: np.ndarray, targets: np.ndarray, noise_variances: np.ndarray) -> Posterior:
        """Condition the prior with these kernel `weights` on noisy `targets`."""
        return self.bind_noise(noise_variances)(weights, targets, 1.0)

    def bind_noise(self, relative_noise: np.ndarray) -> Callable[[np.ndarray, np.ndarray, float], Posterior]:
        """Return a function from the weights, the targets and a multiple of `relative_noise` to the posterior.

        Its calls share the features' Gram matrix, so without dense kernels their time hardly depends on n.
        """
        features, column_counts = np.hstack(self.factors), [factor.shape[1] for factor in self.factors]

        def compute_dense_posterior(weights: np.ndarray, targets: np.ndarray, noise_scale: float) -> Posterior:
            dense_weights, factor_weights = np.split(weights, [len(self.kernels)])
            covariance = np.tensordot(dense_weights, self.kernels, axes=1)
            add_product_in_place(covariance, features * np.repeat(factor_weights, column_counts), features.T)
            covariance.flat[:: len(covariance) + 1] += noise_scale * relative_noise
            return _compute_dense_posterior(covariance, targets, noise_scale * relative_noise)

        if len(self.kernels):
            return compute_dense_posterior
        whitened = features / np.sqrt(relative_noise)[:, None]
        gram_matrix = whitened.T @ whitened
        return lambda weights, targets, noise_scale: _compute_low_rank_posterior(
            features,
            np.repeat(weights, column_counts),
            gram_matrix / noise_scale,
            targets,
            noise_scale * relative_noise,
        )

    def compute_evidence_derivatives(
        self, posterior: Posterior, relative_noise: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and the average information matrix of the log evidence.

        The parameters are the kernel weights and, if `relative_noise` is given, the factor that multiplies it.
        """
        dual, traces = posterior.dual_coefficients, []
        kernel_products = [*(self.kernels @ dual), *(factor @ (dual @ factor) for factor in self.factors)]
        if len(self.kernels):
            # tr(K C^-1) is twice the sum over one triangle of C^-1, if its diagonal is halved.
            triangle, _ = lapack.dlauum(posterior.factor, lower=True)
            triangle.flat[:: len(triangle) + 1] /= 2
            traces += list(2 * (self.kernels.reshape(len(self.kernels), -1) @ triangle.ravel(order="K")))
        traces += list(posterior.compute_factor_traces(self.factors))
        if relative_noise is not None:
            kernel_products.append(relative_noise * dual)
            traces.append(posterior.compute_noise_trace() * relative_noise[0] / posterior.noise_variances[0])
        products = np.array(kernel_products)
        return 0.5 * (products @ dual - traces), 0.5 * products @ posterior.apply_precision(products.T)


def _compute_dense_posterior(covariance: np.ndarray, targets: np.ndarray, noise_variances: np.ndarray) -> Posterior:
    """Compute the posterior from C, which is overwritten."""
    factor = _invert_cholesky_factor(covariance)
    whitened = factor @ targets
    log_evidence = np.log(np.diag(factor)).sum() - 0.5 * (whitened @ whitened + len(targets) * np.log(2 * np.pi))
    return _DensePosterior(targets, noise_variances, factor, whitened @ factor, float(log_evidence))


def _compute_low_rank_posterior(
    features: np.ndarray,
    feature_weights: np.ndarray,
    gram_matrix: np.ndarray,
    targets: np.ndarray,
    noise_variances: np.ndarray,
) -> Posterior:
    """Compute the posterior from `gram_matrix`, which is features' N^-1 features and is overwritten."""
    prior_stds = np.sqrt(feature_weights)
    gram_matrix *= np.outer(prior_stds, prior_stds)
    gram_matrix.flat[:: len(gram_matrix) + 1] += 1
    factor = _invert_cholesky_factor(gram_matrix)
    log_determinant = np.log(noise_variances).sum() - 2 * np.log(np.diag(factor)).sum()
    factor *= prior_stds
    dual = _apply_woodbury(features, factor, noise_variances, targets[:, None])[:, 0]
    log_evidence = -0.5 * (log_determinant + targets @ dual + len(targets) * np.log(2 * np.pi))
    return _LowRankPosterior(targets, noise_variances, factor, dual, float(log_evidence), features, feature_weights)


def _apply_woodbury(
    features: np.ndarray, factor: np.ndarray, noise_variances: np.ndarray, matrix: np.ndarray
) -> np.ndarray:
    coefficients = factor.T @ (factor @ (features.T @ (matrix / noise_variances[:, None])))
    product: np.ndarray = (matrix - features @ coefficients) / noise_variances[:, None]
    return product


def _invert_cholesky_factor(matrix: np.ndarray) -> np.ndarray:
    """Return the inverse of the lower Cholesky factor of a symmetric matrix, which is overwritten."""
    # The transpose is the same matrix in Fortran order, so both LAPACK calls work in place.
    factor = cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
    inverse: np.ndarray = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
    return inverse
