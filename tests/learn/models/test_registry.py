"""The model registry: what it imports, and whether its specs describe their learners."""

import inspect
import subprocess
import sys
import warnings

import numpy as np
import pytest

from megamorph import MegamorphError
from megamorph.learn.inference.training import fit_predictor
from megamorph.learn.models.registry import MODELS, check_model_capabilities, load_learner

INTERNAL_MODELS = [name for name, spec in MODELS.items() if not spec.is_external]
MODEL_TASKS = [
    *((name, "classification") for name in INTERNAL_MODELS if MODELS[name].supports_classification),
    *((name, "regression") for name in INTERNAL_MODELS if MODELS[name].supports_regression),
]


def run_python(script):
    """Return the standard output of a script that runs in a new interpreter."""
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.strip()


def test_registry_imports_no_numerical_library():
    script = """
import sys
import megamorph.learn.models.registry
print(sorted({"numpy", "pandas", "scipy", "sklearn"} & sys.modules.keys()))
"""
    assert run_python(script) == "[]"


def test_registration_covers_every_serializable_class():
    script = """
import importlib, pkgutil
import megamorph.learn
from megamorph._utils.serialization import _SCHEMAS
from megamorph.learn.models.registry import register_serializable_classes

register_serializable_classes()
registered = set(_SCHEMAS)
for module in pkgutil.walk_packages(megamorph.learn.__path__, "megamorph.learn."):
    importlib.import_module(module.name)
print(sorted(cls.__name__ for cls in _SCHEMAS.keys() - registered))
"""
    assert run_python(script) == "[]"


@pytest.mark.parametrize("name", INTERNAL_MODELS)
def test_supports_reduction_matches_learner_signature(name):
    assert MODELS[name].supports_reduction == ("reduction" in inspect.signature(load_learner(name)).parameters)


@pytest.mark.parametrize(("name", "task"), MODEL_TASKS)
def test_model_fits_without_warnings(make_experiment, name, task):
    rng = np.random.default_rng(0)
    y, site = rng.normal(size=60), np.arange(60) % 2
    x = rng.normal(size=(60, 6)) + y[:, None]
    experiment = make_experiment(x, load_learner(name), y=y > 0 if task == "classification" else y, site=site)
    with warnings.catch_warnings(record=True, action="always") as caught:
        fitted = fit_predictor(experiment, np.arange(60))
    assert [str(warning.message) for warning in caught] == []
    assert np.corrcoef(fitted.held_out_scores.values[:, 0], y)[0, 1] > 0.5


def test_external_model_requires_its_learner():
    learner = load_learner("gp")
    assert load_learner("compare", {"compare": learner}) is learner
    with pytest.raises(LookupError, match="'compare'"):
        load_learner("compare")


def test_unsupported_option_lists_alternatives():
    with pytest.raises(MegamorphError, match=r"'svm' does not support .* probabilities. These do: gp, gp-ep, gp-rbf\."):
        check_model_capabilities("svm", target_name="y", is_classification=True, probability_labels=True, reduce=False)
