"""Out-of-sample prediction, and the splits of the cross-validation schemes."""

import numpy as np
import pytest

from megamorph import MegamorphError
from megamorph.learn.model_selection.evaluation import evaluate_model
from megamorph.learn.model_selection.schemes import CrossValidationScheme


def test_closed_form_loo_approximates_refitting(make_experiment):
    rng = np.random.default_rng(0)
    y = rng.normal(size=60)
    experiment, scheme = make_experiment(rng.normal(size=(60, 8)) + y[:, None], y=y), CrossValidationScheme("loo")
    refitted = evaluate_model(experiment, scheme).predictions["prediction"]
    closed_form = evaluate_model(experiment, scheme, closed_form=True).predictions["prediction"]
    assert np.abs(closed_form - refitted).mean() < 0.02


@pytest.mark.parametrize("options", [{"name": "loo"}, {"n_splits": 3}, {"n_repeats": 2}])
def test_test_set_conflicts_with_cross_validation_options(make_experiment, options):
    task = make_experiment(np.eye(20), y=np.arange(20.0), test_mask=np.arange(20) >= 15).task
    [(train_indices, test_indices)] = CrossValidationScheme().make_splits(task)
    assert (train_indices.tolist(), test_indices.tolist()) == (list(range(15)), list(range(15, 20)))
    with pytest.raises(MegamorphError, match="not both"):
        CrossValidationScheme(**options).make_splits(task)
