"""The models that are a scikit-learn estimator with at most one hyperparameter to tune.

Each function fits inputs whose total variance is about one, and returns either their coefficients or a nonlinear model.
Intercepts and class prevalences are discarded, because calibration is fitted afterwards.
"""

import numpy as np
from sklearn.cross_decomposition import PLSRegression
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import AdaBoostClassifier, AdaBoostRegressor, RandomForestClassifier, RandomForestRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Lasso, LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC, SVR
from sklearn.tree import BaseDecisionTree, DecisionTreeClassifier, DecisionTreeRegressor

from megamorph.learn.data.training_set import TrainingSet
from megamorph.learn.estimators.rvm import RelevanceVectorClassifier, RelevanceVectorRegressor
from megamorph.learn.model_selection.search import EstimatorSpec
from megamorph.learn.models.nonlinear import NaiveBayes, NearestNeighbors, TreeEnsemble, collapse_binary_scores

_MIN_SAMPLES_LEAF = 5


def _get_estimator_target(training_set: TrainingSet) -> np.ndarray:
    """Return the class indices, or the continuous target adjusted for the covariates."""
    return training_set.labels if training_set.is_classification else training_set.compute_adjusted_targets()[:, 0]


def _compute_balanced_weights(training_set: TrainingSet) -> np.ndarray:
    """Return sample weights under which each participant counts once, and all classes count equally."""
    weights = training_set.sample_weights
    if training_set.is_classification:
        class_sizes = np.bincount(training_set.labels, weights)
        weights = weights * (class_sizes.mean() / class_sizes)[training_set.labels]
    return weights


def _get_node_values(estimator: BaseDecisionTree) -> np.ndarray:
    return collapse_binary_scores(estimator.tree_.value[:, 0])


def fit_svm(kernel: np.ndarray, training_set: TrainingSet, inverse_regularization: float) -> np.ndarray:
    """Return the dual coefficients of a support vector machine for each column of the target."""
    estimator_class = SVC if training_set.is_classification else SVR
    estimator = estimator_class(kernel="precomputed", C=inverse_regularization, tol=1e-2)
    targets = training_set.targets > 0.5 if training_set.is_classification else training_set.compute_adjusted_targets()
    dual_coefficients = np.zeros(targets.shape)
    for column, target in enumerate(targets.T):
        estimator.fit(kernel, target, sample_weight=_compute_balanced_weights(training_set))
        dual_coefficients[estimator.support_, column] = estimator.dual_coef_[0]
    return dual_coefficients


def _fit_ridge(kernel: np.ndarray, training_set: TrainingSet, alpha: float) -> np.ndarray:
    estimator = KernelRidge(alpha=alpha, kernel="precomputed")
    estimator.fit(kernel, training_set.compute_adjusted_targets(), training_set.sample_weights)
    return np.asarray(estimator.dual_coef_)


def _fit_rvm(kernel: np.ndarray, training_set: TrainingSet, _: None) -> np.ndarray:
    estimator_class = RelevanceVectorClassifier if training_set.is_classification else RelevanceVectorRegressor
    estimator = estimator_class(max_iter=100, tol=1e-2).fit(kernel, _get_estimator_target(training_set))
    return np.asarray(estimator.dual_coef_)


def _fit_nearest_neighbors(kernel: np.ndarray, training_set: TrainingSet, n_neighbors: int) -> NearestNeighbors:
    n_neighbors = min(n_neighbors, (len(kernel) + 1) // 2)
    return NearestNeighbors(kernel.diagonal().copy(), training_set.compute_adjusted_targets(), n_neighbors)


def _fit_logistic(inputs: np.ndarray, training_set: TrainingSet, inverse_regularization: float) -> np.ndarray:
    estimator = LogisticRegression(alpha=1 / inverse_regularization, max_iter=300)
    estimator.fit(inputs, training_set.labels, _compute_balanced_weights(training_set))
    return np.asarray(estimator.coef_.T)


def _fit_sparse(inputs: np.ndarray, training_set: TrainingSet, penalty_fraction: float) -> np.ndarray:
    """Fit with an L1 penalty that is `penalty_fraction` of the smallest one that makes every coefficient zero."""
    scale, weights = np.sqrt(inputs.shape[1]), _compute_balanced_weights(training_set)
    if training_set.is_classification:
        targets = training_set.targets - np.average(training_set.targets, 0, weights)
    else:
        targets = training_set.compute_adjusted_targets()
    penalty = penalty_fraction * np.abs((inputs.T * weights) @ targets).max() * scale + 1e-12
    if training_set.is_classification:
        estimator = LogisticRegression(alpha=penalty, l1_ratio=1, solver="saga", tol=1e-2, random_state=0)
    else:
        estimator = Lasso(penalty / weights.sum(), tol=1e-3)
    estimator.fit(inputs * scale, _get_estimator_target(training_set), weights)
    coefficients: np.ndarray = np.atleast_2d(estimator.coef_).T * scale
    return coefficients


def _fit_lda(inputs: np.ndarray, training_set: TrainingSet, shrinkage: float) -> np.ndarray:
    estimator = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage).fit(inputs, training_set.labels)
    return np.asarray(estimator.coef_.T)


def _fit_pls(inputs: np.ndarray, training_set: TrainingSet, n_components: int) -> np.ndarray:
    n_components = max(min(n_components, inputs.shape[1], len(inputs) - training_set.covariates.shape[1] - 1), 1)
    estimator = PLSRegression(n_components, scale=False).fit(inputs, training_set.compute_adjusted_targets())
    return np.asarray(estimator.coef_.T)


def _fit_naive_bayes(inputs: np.ndarray, training_set: TrainingSet, _: None) -> NaiveBayes:
    estimator = GaussianNB(var_smoothing=1e-3).fit(inputs, training_set.labels, training_set.sample_weights)
    return NaiveBayes(estimator.theta_, estimator.var_ + 1e-12)


def _fit_decision_tree(inputs: np.ndarray, training_set: TrainingSet, max_depth: int) -> TreeEnsemble:
    estimator_class = DecisionTreeClassifier if training_set.is_classification else DecisionTreeRegressor
    estimator = estimator_class(max_depth=max_depth, min_samples_leaf=_MIN_SAMPLES_LEAF, random_state=0)
    estimator.fit(inputs, _get_estimator_target(training_set), _compute_balanced_weights(training_set))
    return TreeEnsemble.from_estimators([estimator], [_get_node_values(estimator)])


def _fit_random_forest(inputs: np.ndarray, training_set: TrainingSet, _: None) -> TreeEnsemble:
    estimator_class = RandomForestClassifier if training_set.is_classification else RandomForestRegressor
    estimator = estimator_class(100, min_samples_leaf=_MIN_SAMPLES_LEAF, max_features="sqrt", random_state=0)
    estimator.fit(inputs, _get_estimator_target(training_set), _compute_balanced_weights(training_set))
    trees = estimator.estimators_
    return TreeEnsemble.from_estimators(trees, [_get_node_values(tree) / len(trees) for tree in trees])


def _fit_adaboost(inputs: np.ndarray, training_set: TrainingSet, _: None) -> TreeEnsemble:
    """Fit boosted trees whose score is the weighted mean of the trees' votes or values."""
    if training_set.is_classification:
        estimator = AdaBoostClassifier(learning_rate=0.5, random_state=0)
    else:
        base_estimator = DecisionTreeRegressor(max_depth=3, min_samples_leaf=_MIN_SAMPLES_LEAF)
        estimator = AdaBoostRegressor(base_estimator, random_state=0)
    estimator.fit(inputs, _get_estimator_target(training_set), _compute_balanced_weights(training_set))
    trees = estimator.estimators_
    node_values = [tree.tree_.value[:, 0] for tree in trees]
    if training_set.is_classification:
        node_values = [collapse_binary_scores(np.eye(values.shape[1])[values.argmax(axis=1)]) for values in node_values]
    tree_weights = estimator.estimator_weights_[: len(trees)] + 1e-12
    tree_weights /= tree_weights.sum()
    return TreeEnsemble.from_estimators(
        trees, [values * weight for values, weight in zip(node_values, tree_weights, strict=True)]
    )


SVM = EstimatorSpec(fit_svm, param_grid=(0.03, 0.3, 3.0, 30.0))
RIDGE = EstimatorSpec(_fit_ridge, param_grid=(100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.01))
RVM = EstimatorSpec(_fit_rvm)
NEAREST_NEIGHBORS = EstimatorSpec(_fit_nearest_neighbors, param_grid=(41, 21, 11, 5, 3))
LOGISTIC = EstimatorSpec(_fit_logistic, param_grid=(0.1, 1.0, 10.0, 100.0, 1000.0), max_components=500)
SPARSE = EstimatorSpec(_fit_sparse, param_grid=(0.7, 0.3, 0.1, 0.03), max_components=200)
LDA = EstimatorSpec(_fit_lda, param_grid=(0.99, 0.9, 0.5, 0.1, 0.01), max_components=500)
PLS = EstimatorSpec(_fit_pls, param_grid=(1, 2, 4, 8, 16), max_components=500)
NAIVE_BAYES = EstimatorSpec(_fit_naive_bayes, max_components=20, stores_components=True)
DECISION_TREE = EstimatorSpec(_fit_decision_tree, param_grid=(1, 2, 4, 6), max_components=20, stores_components=True)
RANDOM_FOREST = EstimatorSpec(_fit_random_forest, max_components=20, stores_components=True)
ADABOOST = EstimatorSpec(_fit_adaboost, max_components=20, stores_components=True)
