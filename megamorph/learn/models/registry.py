"""The registry of the models that `Study.fit` accepts.

To add a model, implement a `Learner` in a module of this package and add a `ModelSpec` to `MODELS`. Commands that fit
nothing import this module, so it must not import NumPy or scikit-learn. Each spec therefore refers to its learner
through a function, and `megamorph.learn.models` imports a submodule when it is first accessed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from megamorph.exceptions import MegamorphError
from megamorph.learn import models

if TYPE_CHECKING:
    # These let a type checker verify the references in `MODELS`.
    from megamorph.learn.models import (  # noqa: F401
        incremental,
        multiple_kernel,
        rbf,
        semi_supervised,
        sklearn_models,
        stacking,
    )
    from megamorph.learn.models.base import FitResult, Learner
    from megamorph.learn.preprocessing.decomposition import Reduction

_GAUSSIAN_PROCESS_CLAUSE = " (Rasmussen and Williams 2006), with the weights of its kernels chosen by the evidence"


class DefaultFeatures(Enum):
    """The feature sets that a model uses when `features` is not given."""

    ALL = auto()
    SINGLE_MAP = auto()
    SHAPE = auto()


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model's description, capabilities and learner.

    Attributes
    ----------
    description : str
        A noun phrase for help texts and reports.
    import_learner : callable or None
        Imports and returns the learner. None if a higher layer implements the model; see `load_learner`.
    default_features : DefaultFeatures
        All default feature sets, one set of tissue maps, or the shape features.
    supports_classification, supports_regression : bool
        Whether the target may be categorical, and whether it may be continuous.
    supports_probability_labels : bool
        Whether class labels may be given as probabilities.
    supports_reduction : bool
        Whether the learner has a `reduction` parameter.
    stores_training_rows : bool
        Whether a saved model contains the features of the training scans.
    needs_kernel : bool
        Whether the learner holds a matrix of scans by scans in memory.
    has_closed_form_loo : bool
        Whether the learner's held-out scores are leave-one-participant-out scores.
    weights_alternative : str or None
        For a model that has regions but no weights, the method that shows the regions.
    region_method : str or None
        For a model that finds its own regions, the name and citation of the method.
    methods_clause : str
        Text that follows `description` in the methods section of a report.
    """

    description: str
    import_learner: Callable[[], Callable[..., FitResult]] | None
    default_features: DefaultFeatures = DefaultFeatures.ALL
    supports_classification: bool = True
    supports_regression: bool = True
    supports_probability_labels: bool = False
    supports_reduction: bool = False
    stores_training_rows: bool = False
    needs_kernel: bool = True
    has_closed_form_loo: bool = False
    weights_alternative: str | None = None
    region_method: str | None = None
    methods_clause: str = ""

    @property
    def is_external(self) -> bool:
        """Whether a higher layer implements the model."""
        return self.import_learner is None


MODELS: dict[str, ModelSpec] = {
    "gp": ModelSpec(
        description="Gaussian process over the kernels",
        import_learner=lambda: models.multiple_kernel.fit_gaussian_process,
        supports_probability_labels=True,
        supports_reduction=True,
        has_closed_form_loo=True,
        methods_clause=_GAUSSIAN_PROCESS_CLAUSE,
    ),
    "gp-ep": ModelSpec(
        description="probit Gaussian process, by expectation propagation",
        import_learner=lambda: models.multiple_kernel.fit_probit_process,
        supports_regression=False,
        supports_probability_labels=True,
        has_closed_form_loo=True,
        methods_clause=_GAUSSIAN_PROCESS_CLAUSE,
    ),
    "gp-rbf": ModelSpec(
        description="Gaussian process with RBF kernels",
        import_learner=lambda: models.rbf.fit_rbf_process,
        supports_probability_labels=True,
        stores_training_rows=True,
        has_closed_form_loo=True,
        methods_clause=_GAUSSIAN_PROCESS_CLAUSE,
    ),
    "svm": ModelSpec(
        description="linear support vector machine or regression",
        import_learner=lambda: models.sklearn_models.SVM.fit,
        supports_reduction=True,
    ),
    "svm-rbf": ModelSpec(
        description="support vectors with an RBF kernel",
        import_learner=lambda: models.rbf.fit_rbf_svm,
        stores_training_rows=True,
    ),
    "ridge": ModelSpec(
        description="ridge regression",
        import_learner=lambda: models.sklearn_models.RIDGE.fit,
        supports_reduction=True,
    ),
    "rvm": ModelSpec(
        description="relevance vector machine",
        import_learner=lambda: models.sklearn_models.RVM.fit,
        supports_reduction=True,
    ),
    "logistic": ModelSpec(
        description="multinomial logistic regression",
        import_learner=lambda: models.sklearn_models.LOGISTIC.fit,
        supports_regression=False,
        supports_reduction=True,
    ),
    "sparse": ModelSpec(
        description="sparse multinomial logistic regression, or the lasso",
        import_learner=lambda: models.sklearn_models.SPARSE.fit,
        supports_reduction=True,
    ),
    "lda": ModelSpec(
        description="linear discriminant analysis with shrinkage",
        import_learner=lambda: models.sklearn_models.LDA.fit,
        supports_regression=False,
        supports_reduction=True,
    ),
    "pls": ModelSpec(
        description="partial least squares",
        import_learner=lambda: models.sklearn_models.PLS.fit,
        supports_reduction=True,
    ),
    "knn": ModelSpec(
        description="nearest neighbours",
        import_learner=lambda: models.sklearn_models.NEAREST_NEIGHBORS.fit,
        default_features=DefaultFeatures.SHAPE,
        supports_reduction=True,
        stores_training_rows=True,
    ),
    "naive-bayes": ModelSpec(
        description="Gaussian naive Bayes",
        import_learner=lambda: models.sklearn_models.NAIVE_BAYES.fit,
        supports_regression=False,
        supports_reduction=True,
    ),
    "tree": ModelSpec(
        description="a decision tree",
        import_learner=lambda: models.sklearn_models.DECISION_TREE.fit,
        supports_reduction=True,
    ),
    "adaboost": ModelSpec(
        description="boosted trees",
        import_learner=lambda: models.sklearn_models.ADABOOST.fit,
        supports_reduction=True,
    ),
    "bagging": ModelSpec(
        description="bagged trees (a random forest)",
        import_learner=lambda: models.sklearn_models.RANDOM_FOREST.fit,
        supports_reduction=True,
    ),
    "stack": ModelSpec(
        description="a blend of gp, svm and bagging",
        import_learner=lambda: models.stacking.fit_stacked_models,
    ),
    "semi-supervised": ModelSpec(
        description="gp, helped by the unlabelled scans",
        import_learner=lambda: models.semi_supervised.fit_semi_supervised_process,
    ),
    "sgd": ModelSpec(
        description="least squares, streamed, for cohorts beyond memory",
        import_learner=lambda: models.incremental.fit_sgd,
        needs_kernel=False,
    ),
    "compare": ModelSpec(
        description="an SVM on adaptive regions",
        import_learner=None,
        default_features=DefaultFeatures.SINGLE_MAP,
        supports_regression=False,
        region_method="COMPARE (Fan et al. 2007)",
    ),
    "pattern": ModelSpec(
        description="bagged RVMs on adaptive regions",
        import_learner=None,
        default_features=DefaultFeatures.SINGLE_MAP,
        supports_classification=False,
        region_method="Pattern regression (Wang et al. 2010)",
    ),
    "network": ModelSpec(
        description="a Bayesian network of regions",
        import_learner=None,
        default_features=DefaultFeatures.SINGLE_MAP,
        supports_regression=False,
        weights_alternative="Study.network",
    ),
}


def get_model_spec(name: str) -> ModelSpec:
    """Return the spec of the model `name`, or raise an error that lists the models."""
    if name not in MODELS:
        listing = "".join(f"\n  {key:<16} {spec.description}" for key, spec in MODELS.items())
        raise MegamorphError(f"There is no model {name!r}. The models are:{listing}")
    return MODELS[name]


def load_learner(
    name: str, external_learners: Mapping[str, Learner] | None = None, *, reduction: Reduction | None = None
) -> Learner:
    """Return the learner of the model `name`, which applies any `reduction` to the features.

    The regional models are implemented in `megamorph.stats`, which this package cannot import. The caller supplies
    their learners, by model name, in `external_learners`.
    """
    spec = get_model_spec(name)
    if spec.import_learner is not None:
        learner = spec.import_learner()
        return learner if reduction is None else partial(learner, reduction=reduction)
    if external_learners is None or name not in external_learners:
        raise LookupError(f"external_learners has no entry for the model {name!r}")
    return external_learners[name]


def register_serializable_classes() -> None:
    """Import every module of `megamorph.learn` that defines a class which a model file can contain."""
    import_module("megamorph.learn.inference.predictor")
    for spec in MODELS.values():
        if spec.import_learner is not None:
            spec.import_learner()


def check_model_capabilities(
    name: str, *, target_name: str, is_classification: bool, probability_labels: bool, reduce: bool
) -> None:
    """Raise an error, listing the alternatives, if the model `name` does not support the target or the options."""
    requirements: list[tuple[bool, str, Callable[[ModelSpec], bool]]] = [
        (is_classification, f"a categorical target such as {target_name!r}", lambda spec: spec.supports_classification),
        (not is_classification, f"a continuous target such as {target_name!r}", lambda spec: spec.supports_regression),
        (probability_labels, "labels given as probabilities", lambda spec: spec.supports_probability_labels),
        (reduce, "`reduce`", lambda spec: spec.supports_reduction),
    ]
    for is_required, requirement, is_supported_by in requirements:
        if is_required and not is_supported_by(get_model_spec(name)):
            alternatives = ", ".join(key for key, spec in MODELS.items() if is_supported_by(spec))
            raise MegamorphError(f"The model {name!r} does not support {requirement}. These do: {alternatives}.")


def check_model_can_be_saved(name: str, *, keep_rows: bool) -> None:
    """Raise an error if saving the model `name` would export training features without `keep_rows`."""
    if not keep_rows and name in MODELS and MODELS[name].stores_training_rows:
        raise MegamorphError(
            f"A saved {name!r} model contains the features of every training scan. "
            "Pass `keep_rows=True` if they may leave the study."
        )
