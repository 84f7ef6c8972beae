import numpy as np
import pandas as pd
import pytest

from megamorph.learn.data.sources import ArraySource
from megamorph.learn.data.targets import encode_target
from megamorph.learn.data.task import PredictionTask
from megamorph.learn.experiment import Experiment
from megamorph.learn.models.registry import load_learner


@pytest.fixture(scope="session")
def make_experiment():
    """Return a factory of experiments on arrays. Its extra keywords are phenotype columns, the target first."""

    def build_experiment(
        features,
        learner=None,
        *,
        participant_ids=None,
        confounds=(),
        protected_columns=None,
        control_mask=None,
        test_mask=None,
        **columns,
    ):
        phenotypes = pd.DataFrame(columns)
        labeled_values = phenotypes.iloc[:, 0].dropna()
        target, labeled_targets = encode_target(labeled_values)
        targets = np.full((len(phenotypes), labeled_targets.shape[1]), np.nan)
        targets[labeled_values.index] = labeled_targets
        task = PredictionTask(
            phenotypes,
            target,
            targets,
            participant_ids=np.arange(len(phenotypes)) if participant_ids is None else participant_ids,
            site_column="site" if "site" in phenotypes else None,
            confounds=confounds,
            control_mask=control_mask,
            test_mask=test_mask,
        )
        source = ArraySource(features if isinstance(features, dict) else {"x": features})
        return Experiment(task, source, learner or load_learner("gp"), protected_columns)

    return build_experiment
