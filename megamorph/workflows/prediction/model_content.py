"""The two parts of a model file that differ between predictors, normative models and cluster models."""

from typing import Protocol, TypedDict

import pandas as pd

from megamorph.learn.data.sources import FeatureSource
from megamorph.report.schema import ModelDescription


class ModelContent(Protocol):
    """The fitted, serializable parameters of a model."""

    @property
    def feature_set_names(self) -> list[str]:
        """The feature sets that the model reads."""

    @property
    def phenotype_columns(self) -> list[str]:
        """The phenotype columns that the model reads."""

    def predict(self, source: FeatureSource, phenotypes: pd.DataFrame) -> pd.DataFrame:
        """Return one row of predictions for each row of `source`."""

    def calibrate(self, source: FeatureSource, phenotypes: pd.DataFrame, site: str) -> ModelContent:
        """Return a copy that is adapted to `site`, whose controls are the rows of `source`."""


class TrainingProvenance(TypedDict):
    """The hashes that identify the training study: that of its template, and that of all its input data."""

    template: str | None
    inputs: str


class ModelMetadata(ModelDescription, total=False):
    """The keys of `Model.about` that the package reads.

    `method` is the version of the image processing in training, and `calibration_method` that of the controls of a
    calibration, if it is another.
    """

    model: str
    site: str | None
    provenance: TrainingProvenance
    method: int
    calibration_method: int
