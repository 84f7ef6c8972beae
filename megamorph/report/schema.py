"""Schemas of the stored results and the model metadata that the reports read.

The keys are part of the study and model formats, and of the JSON output of `fit`.
"""

from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd

from megamorph.geometry import Volume


class MetricEstimates(TypedDict):
    """Out-of-sample metrics of `n` scans with their 95% intervals, for the model and for the covariate baseline."""

    n: int
    metrics: dict[str, float]
    intervals: dict[str, list[float]]
    baseline: dict[str, float]
    baseline_intervals: dict[str, list[float]]


class OutcomeStep(TypedDict):
    """The derivation of a prognostic target. `horizon` is in years."""

    kind: str
    horizon: float | None


class SelectionStep(TypedDict):
    """The feature selection settings."""

    method: str
    keep: float


class ReductionStep(TypedDict):
    """The dimensionality reduction settings."""

    method: str
    components: int


class ModelSteps(TypedDict, total=False):
    """The optional preprocessing and thresholding steps that the methods text describes."""

    outcome: OutcomeStep
    mask: bool
    atlas: bool
    regions: list[int]
    harmonise: bool
    protect: list[str]
    select: SelectionStep
    reduce: ReductionStep
    sensitivity: float
    specificity: float


class PermutationSummary(TypedDict):
    """The permutation test of one metric."""

    metric: str
    observed: float
    null: list[float]
    p: float


class SurvivalSummary(TypedDict):
    """The estimated risk of conversion within `horizon` years, and the number whose state at that time is unknown."""

    horizon: float
    risk: float
    censored: int


class GroupGap(TypedDict):
    """The mean brain-age gap of `n` participants, and its adjusted difference from the controls', if estimable."""

    n: int
    mean: float
    difference: NotRequired[float]
    interval: NotRequired[list[float]]
    p: NotRequired[float]


class StoredModelResult(MetricEstimates):
    """The keys of a stored `fit` result that the report reads. Only classifiers have `classes`."""

    target: str
    model: str
    participants: int
    features: list[str]
    site: str | None
    confounds: list[str]
    steps: ModelSteps
    cv: str
    folds: int
    coverage: float
    by_site: dict[str, MetricEstimates]
    by_sex: dict[str, MetricEstimates]
    left_out: dict[str, str]  # exclusion reason by scan ID
    notes: list[str]
    verdict: str
    predictions: pd.DataFrame
    where: NotRequired[str | None]
    test: NotRequired[str | None]
    classes: NotRequired[list[str]]
    class_sizes: NotRequired[dict[str, int]]
    confusion: NotRequired[np.ndarray]
    prevalence: NotRequired[float]
    survival: NotRequired[SurvivalSummary]
    gap: NotRequired[dict[str, GroupGap]]
    relevance: NotRequired[dict[str, float]]
    permutation: NotRequired[PermutationSummary]
    learning_curve: NotRequired[list[dict[str, float]]]


class StoredComparison(TypedDict):
    """The keys of a stored `compare` result that the report reads. `table` has one row for each model."""

    target: str
    n: int
    cv: str
    folds: int
    left_out: dict[str, str]
    table: pd.DataFrame


class StoredTable(TypedDict):
    """A table of an analysis. It is `individual` if it describes single participants or a small group."""

    name: str
    caption: str
    frame: pd.DataFrame
    individual: bool


class StoredMap(TypedDict):
    """An overlay for the slice viewer. `labels` is true for a label image."""

    name: str
    caption: str
    volume: Volume
    labels: bool


class StoredFigure(TypedDict):
    """An encoded image, with its bytes as a uint8 array and its file extension as `format`."""

    name: str
    caption: str
    format: str
    data: np.ndarray


class StoredAnalysis(TypedDict):
    """The stored result of any analysis. `background` is None if its maps are in template space."""

    title: str
    summary: list[str]
    method: str
    left_out: dict[str, str]
    smallest_group: int  # the fewest participants behind any of the maps or figures
    tables: list[StoredTable]
    maps: list[StoredMap]
    figures: list[StoredFigure]
    background: Volume | None


class CalibrationSummary(TypedDict):
    """The site that a saved model was calibrated to, and the number of controls used."""

    site: str
    controls: int


class ModelDescription(TypedDict, total=False):
    """The keys of `Model.about` that the participant report reads. Only models from `fit` have `metrics`."""

    n: int
    sites: list[str]
    calibration: CalibrationSummary
    target: str
    cv: str
    folds: int
    metrics: dict[str, float]
    intervals: dict[str, list[float]]
    coverage: float
    verdict: str
    classes: list[str]
    class_sizes: dict[str, int]
    survival: SurvivalSummary
    target_mean: float
    target_sd: float
