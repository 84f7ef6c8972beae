"""A Gaussian process whose prior favors the principal directions of all scans, labeled or not.

The evidence weights the linear kernel against its second and third powers (cluster kernels, Chapelle et al. 2002), so
unlabeled scans have little influence where they do not help. The model remains linear in the features.
"""

import numpy as np

from megamorph._utils.linalg import center_kernel, residualize, residualize_kernel
from megamorph.learn.data.training_set import TrainingSet
from megamorph.learn.estimators.posterior import KernelStack
from megamorph.learn.models.base import FitDetails, FitResult
from megamorph.learn.models.linear import DualProjection, ProjectionScorer, compute_equal_variance_weights
from megamorph.learn.models.multiple_kernel import fit_kernel_stack


def fit_semi_supervised_process(training_set: TrainingSet) -> FitResult:
    labeled_count = len(training_set)
    unlabeled_indices, unlabeled_covariates = training_set.unlabeled or (
        training_set.row_indices[:0],
        training_set.covariates[:0],
    )
    row_indices = np.append(training_set.row_indices, unlabeled_indices)
    covariates = np.vstack([training_set.covariates, unlabeled_covariates])
    set_weights = compute_equal_variance_weights(training_set.source, row_indices)
    kernel = training_set.source.compute_kernel(set_weights, row_indices)
    kernel_means = center_kernel(kernel)
    covariate_effects = residualize_kernel(kernel, covariates)
    # The labeled columns of K^0, K^1 and K^2. One more multiplication by K gives the kernels of the process.
    powers = [np.eye(len(row_indices), labeled_count), kernel[:, :labeled_count], kernel @ kernel[:, :labeled_count]]
    stack = KernelStack(np.array([kernel[:labeled_count] @ power for power in powers]))
    process = fit_kernel_stack(stack, training_set)
    weighted_powers = np.tensordot(process.weights_[: len(powers)], powers, axes=1)
    coefficients = residualize(covariates, weighted_powers @ process.dual_coef_)
    projection = DualProjection(row_indices, set_weights, kernel_means, coefficients)
    details = FitDetails(log_evidence=process.log_evidence_, unlabelled=len(unlabeled_indices))
    return FitResult(ProjectionScorer(projection, covariate_effects @ coefficients), details=details)
