"""The complete specification of a model fit: a task, its features, and how to learn from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from megamorph.learn.data.sources import FeatureSource
from megamorph.learn.data.task import PredictionTask
from megamorph.learn.inference.calibration import DecisionOptions
from megamorph.learn.models.base import Learner


@dataclass(frozen=True)
class Experiment:
    """Everything that a worker needs in order to fit and evaluate a model on any split.

    `source` has the same rows as `task`. `protected_columns` are the phenotype columns whose effects ComBat preserves,
    in addition to the confounds and the target; None disables ComBat. With `pool_small_groups`, a small site or level
    of a covariate gets no parameters of its own.
    """

    task: PredictionTask
    source: FeatureSource
    learner: Learner
    protected_columns: Sequence[str] | None = None
    decision_options: DecisionOptions = field(default_factory=DecisionOptions)
    pool_small_groups: bool = False
