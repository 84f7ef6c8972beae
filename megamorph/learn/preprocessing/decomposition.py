"""The inputs of a scikit-learn estimator: a kernel, features or components, with the covariates regressed out.

All three are linear in the features, so the estimator's coefficients can be converted to a projection of the features.
"""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.linalg import eigh
from sklearn.decomposition import FastICA
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.extmath import randomized_svd

from megamorph._utils.linalg import center_kernel, compute_pseudoinverse, residualize_kernel
from megamorph.learn.data.training_set import TrainingSet
from megamorph.learn.models.linear import DualProjection, PrimalProjection, compute_equal_variance_weights

_MAX_ROWS_FOR_EXACT_PCA = 1500


@dataclass(frozen=True)
class Reduction:
    """A dimensionality reduction that is fitted inside each fold."""

    method: Literal["pca", "ica"]
    n_components: int


class CenteredData:
    """All rows of a training set, as centered features if `is_primal` and otherwise as a centered kernel.

    Every feature set contributes the same fraction of the variance.
    """

    def __init__(self, training_set: TrainingSet, *, is_primal: bool) -> None:
        source = training_set.source
        self.row_indices = training_set.row_indices
        self.covariates = training_set.covariates
        self.is_primal = is_primal
        self.set_weights = compute_equal_variance_weights(source, self.row_indices)
        if is_primal:
            features = {name: source.read(name, self.row_indices).astype(float) for name in source.names}
            self.feature_means = {name: values.mean(axis=0) for name, values in features.items()}
            self.values = np.hstack(
                [(features[name] - self.feature_means[name]) * self.set_weights[name] ** 0.5 for name in source.names]
            )
        else:
            self.values = source.compute_kernel(self.set_weights, self.row_indices)
            self.kernel_means = center_kernel(self.values)

    def make_projection(self, coefficients: np.ndarray) -> PrimalProjection | DualProjection:
        """Return the projection that multiplies the columns of `values` by `coefficients`."""
        if not self.is_primal:
            return DualProjection(self.row_indices, self.set_weights, self.kernel_means, coefficients)
        boundaries = np.cumsum([len(means) for means in self.feature_means.values()])[:-1]
        set_coefficients = {
            name: block * self.set_weights[name] ** 0.5
            for name, block in zip(self.feature_means, np.split(coefficients, boundaries), strict=True)
        }
        return PrimalProjection(self.feature_means, self.set_weights, set_coefficients)


class FoldTransform:
    """Covariate removal and an optional reduction, fitted on the rows `train_indices` of `data`.

    `inputs` is what the estimator is fitted on: a kernel if `as_kernel`, and otherwise one vector for each row.
    """

    def __init__(
        self, data: CenteredData, train_indices: np.ndarray, *, as_kernel: bool, reduction: Reduction | None = None
    ) -> None:
        self._data = data
        self._train_indices = train_indices
        self._covariates = data.covariates[train_indices]
        self._pseudoinverse = compute_pseudoinverse(self._covariates)
        self._loadings: np.ndarray | None = None
        self.inputs = self._read_rows(train_indices)
        if data.is_primal:
            self._covariate_effects = self._pseudoinverse @ self.inputs
            self.inputs -= self._covariates @ self._covariate_effects
        else:
            self._covariate_effects = residualize_kernel(self.inputs, self._covariates)
        if reduction:
            self.inputs, self._loadings = _compute_components(self.inputs, reduction)
            if as_kernel:
                self.inputs, self._loadings = self.inputs @ self.inputs.T, self._loadings @ self.inputs.T

    def back_project(self, coefficients: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Convert coefficients of `inputs` to those of the centered data, and those of the covariates to subtract.

        None stands for the identity matrix, whose outputs are the inputs themselves.
        """
        coefficients = np.eye(self.inputs.shape[1]) if coefficients is None else coefficients
        if self._loadings is not None:
            coefficients = self._loadings @ coefficients
        if not self._data.is_primal:
            coefficients = coefficients - self._covariates @ (self._pseudoinverse @ coefficients)
        return coefficients, self._covariate_effects @ coefficients

    def project_held_out_rows(self, coefficients: np.ndarray | None) -> np.ndarray:
        """Return the outputs of `coefficients` for the rows that are not in `train_indices`, in ascending order."""
        data_coefficients, covariate_coefficients = self.back_project(coefficients)
        covariates = self._data.covariates[self._held_out_indices]
        outputs: np.ndarray = self._held_out_values @ data_coefficients - covariates @ covariate_coefficients
        return outputs

    @cached_property
    def _held_out_indices(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self._data.row_indices)), self._train_indices)

    @cached_property
    def _held_out_values(self) -> np.ndarray:
        return self._read_rows(self._held_out_indices)

    def _read_rows(self, indices: np.ndarray) -> np.ndarray:
        values = self._data.values.take(indices, axis=0)
        return values if self._data.is_primal else values.take(self._train_indices, axis=1)


def _compute_components(kernel: np.ndarray, reduction: Reduction) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' components, with a total variance of one, and the loadings that map the kernel to them."""
    n_components = min(reduction.n_components, len(kernel) - 1)
    if len(kernel) <= _MAX_ROWS_FOR_EXACT_PCA:
        eigenvalues, eigenvectors = eigh(kernel, driver="evd")
        eigenvalues, eigenvectors = eigenvalues[::-1][:n_components], eigenvectors[:, ::-1][:, :n_components]
    else:
        eigenvectors, eigenvalues, _ = randomized_svd(kernel, n_components, n_iter=7, random_state=0)
    nonzero_mask = eigenvalues > 1e-6 * eigenvalues[0] + 1e-9
    if not nonzero_mask.any():
        return np.zeros((len(kernel), 1)), np.zeros((len(kernel), 1))
    loadings = eigenvectors[:, nonzero_mask] / np.sqrt(eigenvalues[nonzero_mask])
    if reduction.method == "ica":
        # Convergence is not required, because any rotation spans the same subspace.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            loadings = loadings @ FastICA(random_state=0).fit(kernel @ loadings).components_.T
    components = kernel @ loadings
    total_std = np.sqrt(components.var(axis=0).sum())
    return components / total_std, loadings / total_std
