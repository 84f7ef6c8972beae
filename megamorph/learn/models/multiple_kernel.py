"""The default model: a Gaussian process with one kernel for each feature set, and a term for the covariates.

A model of tables also has an RBF kernel for each table, if the evidence clearly favors it.

Classes are fitted by regression on their memberships (Rasmussen and Williams 2006, section 6.5), and calibration turns
the held-out scores into probabilities. The probit variant uses expectation propagation instead.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from megamorph._utils.linalg import center_kernel, residualize
from megamorph.learn.data.sources import ArraySource, FeatureSource, has_few_features
from megamorph.learn.data.training_set import TrainingSet
from megamorph.learn.estimators.gaussian_process import (
    BaseGaussianProcess,
    GaussianProcessClassifier,
    GaussianProcessRegressor,
)
from megamorph.learn.estimators.posterior import KernelStack
from megamorph.learn.model_selection.search import EstimatorSpec
from megamorph.learn.model_selection.splitters import sample_groups
from megamorph.learn.models.base import FitDetails, FitResult, Scores
from megamorph.learn.models.linear import (
    DualProjection,
    PrimalProjection,
    ProjectionScorer,
    compute_unit_variance_weight,
)
from megamorph.learn.models.nystroem import RbfExpansion, RbfTerm
from megamorph.learn.preprocessing.decomposition import Reduction

# The size of the sample on which kernel weights are optimized, by the value of `probit`. The weights hardly change with
# more rows, and the cost is cubic.
_MAX_SEARCH_ROWS = {False: 2000, True: 1200}
_MAX_STACK_VALUES = 2**26
_EVIDENCE_TOLERANCE = 0.01
_EXTRA_NOISE_FACTORS = (1, 10)  # Multiples of the kernels' prior variance.
_MAX_TABLE_FEATURES = 3000
_MIN_RBF_PARTICIPANTS = 40
_INDUCING_POINT_COUNT = 300  # divided among the tables
_MIN_INDUCING_POINT_COUNT = 100
_MIN_RBF_SCORE_STATISTIC = 1.5
_MIN_RBF_EVIDENCE_GAIN = 3.0  # nats, a Bayes factor of 20


class _ProcessFit(NamedTuple):
    process: BaseGaussianProcess
    projection: PrimalProjection | DualProjection  # The kernels' contribution to the latent mean.
    set_variances: np.ndarray  # The prior variance of each feature set.
    squared_distances: np.ndarray  # The weighted squared distance of each training row from the training mean.
    rbf_terms: dict[str, RbfTerm] | None = None


def fit_gaussian_process(training_set: TrainingSet, reduction: Reduction | None = None) -> FitResult:
    """Fit Gaussian process regression. With a `reduction`, use a single kernel of the components."""
    if reduction:
        return EstimatorSpec(_fit_single_kernel).fit(training_set, reduction)
    linear_fit = _fit_process(training_set, probit=False)
    if training_set.must_extrapolate:  # RBF terms recognize the training sites, and saturate far from the rows.
        return _build_result(linear_fit, training_set)
    if not _is_tabular(training_set.source) or len(set(training_set.participant_ids)) < _MIN_RBF_PARTICIPANTS:
        return _build_result(linear_fit, training_set)
    expansions = _expand_tables(training_set)
    # The score test takes a fraction of the time of a second fit, and rules out most linear problems.
    statistics = (linear_fit.process.compute_score_statistic(item.nonlinear_features) for item in expansions.values())
    if max(statistics) > _MIN_RBF_SCORE_STATISTIC:
        rbf_fit = _fit_with_rbf_terms(training_set, expansions)
        if rbf_fit.process.log_evidence_ > linear_fit.process.log_evidence_ + _MIN_RBF_EVIDENCE_GAIN:
            return _build_result(rbf_fit, training_set)
    return _build_result(linear_fit, training_set)


def fit_linear_process(training_set: TrainingSet) -> FitResult:
    """Fit Gaussian process regression on the kernels of the source, without adding RBF terms."""
    return _build_result(_fit_process(training_set, probit=False), training_set)


def fit_probit_process(training_set: TrainingSet) -> FitResult:
    return _build_result(_fit_process(training_set, probit=True), training_set)


def fit_kernel_stack(
    stack: KernelStack, training_set: TrainingSet, *, probit: bool = False, weights: np.ndarray | None = None
) -> BaseGaussianProcess:
    """Fit a Gaussian process on kernels of the training rows. If `weights` is None, optimize them."""
    # In a small cohort, the evidence alone puts all weight on two or three of many similar kernels.
    prior_strength = min(0.5, 5 / len(stack))
    covariates, groups = training_set.covariates[:, 1:], training_set.participant_ids
    if probit:
        classifier = GaussianProcessClassifier(weights, tol=_EVIDENCE_TOLERANCE, prior_strength=prior_strength)
        return classifier.fit(stack, training_set.labels, covariates, groups, probabilities=training_set.targets)
    regressor = GaussianProcessRegressor(weights, tol=_EVIDENCE_TOLERANCE, prior_strength=prior_strength)
    regressor.fit(stack, training_set.targets, covariates, groups)
    return regressor if weights is not None else _tune_noise(regressor, stack, training_set)


def _tune_noise(
    regressor: GaussianProcessRegressor, stack: KernelStack, training_set: TrainingSet
) -> GaussianProcessRegressor:
    """Increase the noise variance as long as the held-out error falls by more than its standard error.

    If the target has a small effect on every feature, the evidence mistakes the features' noise for signal and chooses
    too little shrinkage.
    """
    covariates, groups = training_set.covariates[:, 1:], training_set.participant_ids
    best, signal_variance = regressor, regressor.weights_[: len(stack)] @ stack.diagonals.mean(axis=1)
    for factor in _EXTRA_NOISE_FACTORS:
        weights = np.append(regressor.weights_[:-1], regressor.weights_[-1] + factor * signal_variance)
        candidate = GaussianProcessRegressor(weights).fit(stack, training_set.targets, covariates, groups)
        gains = _compute_held_out_errors(best, training_set) - _compute_held_out_errors(candidate, training_set)
        if gains.mean() <= gains.std() / np.sqrt(len(gains)):
            break
        best = candidate
    best.log_evidence_ = regressor.log_evidence_
    return best


def _compute_held_out_errors(process: BaseGaussianProcess, training_set: TrainingSet) -> np.ndarray:
    """Return each participant's squared error, after scaling the scores by their least-squares slope."""
    scores = residualize(training_set.covariates, process.held_out_scores_)
    targets = residualize(training_set.covariates, training_set.targets)
    slope = max(np.vdot(scores, targets), 0) / (np.vdot(scores, scores) + 1e-100)
    squared_errors = np.square(targets - slope * scores).sum(axis=1)
    participant_indices = np.unique(training_set.participant_ids, return_inverse=True)[1]
    return np.bincount(participant_indices, training_set.sample_weights * squared_errors)


def _fit_single_kernel(kernel: np.ndarray, training_set: TrainingSet, _: None) -> np.ndarray:
    process = fit_kernel_stack(KernelStack(kernel[None]), training_set)
    dual_coefficients: np.ndarray = process.weights_[0] * process.dual_coef_
    return dual_coefficients


def _fit_process(training_set: TrainingSet, *, probit: bool) -> _ProcessFit:
    fit_process = _fit_primal if has_few_features(training_set.source, len(training_set)) else _fit_dual
    return fit_process(training_set, probit=probit)


def _is_tabular(source: FeatureSource) -> bool:
    is_narrow = source.count_all_features() <= _MAX_TABLE_FEATURES
    return is_narrow and all(source.get_layout(name) is None for name in source.names)


def _expand_tables(training_set: TrainingSet) -> dict[str, RbfExpansion]:
    source, participant_count = training_set.source, len(set(training_set.participant_ids))
    point_count = max(_INDUCING_POINT_COUNT // len(source.names), _MIN_INDUCING_POINT_COUNT)
    point_count = min(point_count, participant_count * 3 // 4)  # More points than rows only cost time.
    return {
        name: RbfExpansion.fit(
            source.read(name, training_set.row_indices).astype(float),
            point_count=point_count,
            participant_count=participant_count,
        )
        for name in source.names
    }


def _fit_with_rbf_terms(training_set: TrainingSet, expansions: dict[str, RbfExpansion]) -> _ProcessFit:
    """Fit a linear and an RBF kernel for each feature set. A set's variance is that of both."""
    source, row_indices = training_set.source, training_set.row_indices
    arrays = {f"linear {name}": expansion.values for name, expansion in expansions.items()}
    arrays |= {f"rbf {name}": expansion.features for name, expansion in expansions.items()}
    expanded = replace(training_set, source=ArraySource(arrays), row_indices=np.arange(len(training_set)))
    fit_process = _fit_primal if expanded.source.count_all_features() <= len(expanded) else _fit_dual
    fit = fit_process(expanded, probit=False)
    primal = fit.projection.to_primal(expanded.source)
    terms = {name: expansion.build_term(primal.coefficients[f"rbf {name}"]) for name, expansion in expansions.items()}
    set_variances = fit.set_variances.reshape(2, -1).sum(axis=0)
    projection = PrimalProjection(
        {name: term.basis.mean for name, term in terms.items()},
        {
            name: float(variance / (expansion.values.var(axis=0).sum() or 1.0))
            for (name, expansion), variance in zip(expansions.items(), set_variances, strict=True)
        },
        {name: primal.coefficients[f"linear {name}"] + term.mean_slopes for name, term in terms.items()},
    )
    return _ProcessFit(fit.process, projection, set_variances, projection.transform(source, row_indices)[1], terms)


def _build_result(fit: _ProcessFit, training_set: TrainingSet) -> FitResult:
    process, projection, set_variances, squared_distances, rbf_terms = fit
    intercept, slope = _fit_variance_coefficients(process, squared_distances)
    covariate_coefficients = np.zeros((training_set.covariates.shape[1], training_set.targets.shape[1]))
    variance_fractions = set_variances / (set_variances.sum() or 1.0)
    return FitResult(
        ProjectionScorer(
            projection, covariate_coefficients, variance_coefficients=(intercept, slope), rbf_terms=rbf_terms or {}
        ),
        Scores(process.held_out_scores_, np.sqrt(intercept + slope * squared_distances)),
        FitDetails(
            log_evidence=process.log_evidence_,
            relevance=dict(zip(training_set.source.names, variance_fractions.tolist(), strict=True)),
        ),
    )


def _fit_primal(training_set: TrainingSet, *, probit: bool) -> _ProcessFit:
    """Fit on the features themselves, in time that is linear in the number of rows."""
    source, feature_means, factors = training_set.source, {}, []
    for name in source.names:
        values = source.read(name, training_set.row_indices).astype(float)
        feature_means[name] = values.mean(axis=0)
        factors.append(values - feature_means[name])
    stack = KernelStack.from_factors(factors)
    process = fit_kernel_stack(stack, training_set, probit=probit)
    diagonals = stack.diagonals
    weights = process.weights_[: len(stack)] * (diagonals.mean(axis=1) > 1e-20)
    coefficients = {
        name: weight * factor.T @ process.dual_coef_
        for name, weight, factor in zip(source.names, weights, factors, strict=True)
    }
    projection = PrimalProjection(feature_means, dict(zip(source.names, weights.tolist(), strict=True)), coefficients)
    return _ProcessFit(process, projection, weights * diagonals.mean(axis=1), weights @ diagonals)


def _fit_dual(training_set: TrainingSet, *, probit: bool) -> _ProcessFit:
    """Optimize the kernel weights on a sample of the participants, then fit all rows on the weighted sum."""
    source, set_count = training_set.source, len(training_set.source.names)
    max_rows = min(_MAX_SEARCH_ROWS[probit], np.sqrt(_MAX_STACK_VALUES / set_count))
    fraction = min(max_rows / len(training_set), 1)
    sample = training_set.select_rows(sample_groups(training_set.participant_ids, training_set.strata, fraction))
    kernels, unit_weights, set_kernel_means = np.empty((set_count, len(sample), len(sample))), np.empty(set_count), []
    for index, name in enumerate(source.names):
        kernels[index] = source.compute_set_kernel(name, sample.row_indices, sample.row_indices)
        unit_weights[index] = compute_unit_variance_weight(kernels[index])
        set_kernel_means.append(center_kernel(kernels[index]))
        kernels[index] *= unit_weights[index]
    process = fit_kernel_stack(KernelStack(kernels), sample, probit=probit)
    set_variances = process.weights_[:set_count] * (unit_weights > 0)
    set_weights = dict(zip(source.names, (set_variances * unit_weights).tolist(), strict=True))
    if len(sample) < len(training_set):
        kernels = source.compute_kernel(set_weights, training_set.row_indices)[None]
        kernel_means = center_kernel(kernels[0])
        squared_distances = kernels[0].diagonal().copy()
        fixed_weights = np.append(1.0, process.weights_[set_count:])
        process = fit_kernel_stack(KernelStack(kernels), training_set, probit=probit, weights=fixed_weights)
    else:
        kernel_means = (set_variances * unit_weights) @ set_kernel_means
        squared_distances = set_variances @ KernelStack(kernels).diagonals
    coefficients = process.dual_coef_ - process.dual_coef_.mean(axis=0)
    projection = DualProjection(training_set.row_indices, set_weights, kernel_means, coefficients)
    return _ProcessFit(process, projection, set_variances, squared_distances)


def _fit_variance_coefficients(process: BaseGaussianProcess, squared_distances: np.ndarray) -> tuple[float, float]:
    """Return the intercept and slope of the relative held-out variance, regressed on `squared_distances`.

    Unlike the exact predictive variance, this line can be evaluated without the training rows.
    """
    noise_variance = process.weights_[-1] if isinstance(process, GaussianProcessRegressor) else 1.0
    variances = process.held_out_variance_.mean(axis=1) + noise_variance
    covariance = np.cov(squared_distances, variances, bias=True)[0, 1]
    slope = covariance / (squared_distances.var() + 1e-100) / variances.mean()
    slope = float(np.clip(slope, 0, 0.9 / (squared_distances.mean() + 1e-100)))
    return float(1 - slope * squared_distances.mean()), slope
