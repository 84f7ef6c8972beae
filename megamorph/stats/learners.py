"""The learners of the voxel-based models, which the registry in `megamorph.learn` declares but cannot import."""

from megamorph.learn.models.base import Learner
from megamorph.stats.bayesian_network.classifier import fit_network_classifier
from megamorph.stats.regional.learner import fit_regional_model

REGIONAL_LEARNERS: dict[str, Learner] = {
    "compare": fit_regional_model,
    "pattern": fit_regional_model,
    "network": fit_network_classifier,
}
