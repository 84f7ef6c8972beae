"""The options of `fit`, `compare`, `harmonise`, `predict` and `calibrate`.

The command line imports this module at start-up, so it must import no third-party library.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Literal, Protocol, get_args, runtime_checkable

from megamorph._utils.options import Option, coerce_to_tuples
from megamorph._utils.types import ImageLike, InputSource, Location
from megamorph.exceptions import MegamorphError
from megamorph.workflows.cohort.options import CohortOptions, ControlsOption
from megamorph.workflows.options import (
    FeaturesOption,
    IdColumnOption,
    OrientationOption,
    OverwriteOption,
    SchedulerOption,
    SiteOption,
    TableOption,
    WhereOption,
    WorkersOption,
)

if TYPE_CHECKING:
    from megamorph.workflows.context import StudyContext

DEFAULT_MODEL = "gp"
DEFAULT_KEEP = 0.1
DEFAULT_COMPONENTS = 20

# Each option on the left has an effect only together with the one on the right.
_PREREQUISITES = {
    "keep": "select",
    "components": "reduce",
    "protect": "harmonise",
    "regions": "atlas",
    "visits": "outcome",
    "time": "outcome",
    "horizon": "outcome",
}


@runtime_checkable
class StudyLike(Protocol):
    """An open study, such as a `megamorph.Study`."""

    @property
    def context(self) -> StudyContext: ...


type SelectionMethod = Literal["univariate", "margin"]
type ReductionMethod = Literal["pca", "ica"]

type TargetOption = Annotated[str, Option("The column to predict.", metavar="COL")]
type TestSetOption = Annotated[
    str | None, Option("An expression that selects the rows to hold out as a test set.", metavar="EXPR")
]
type FoldsOption = Annotated[
    int | None, Option("The number of folds. By default 10, or the size of the smallest class.", metavar="N")
]
type MaskOption = Annotated[
    ImageLike | None,
    Option("Use only the voxels in this mask, which is in MNI space or in the space of added maps.", metavar="FILE"),
]
type ProtectOption = Annotated[Sequence[str], Option("Columns whose effects ComBat preserves.", metavar="COL")]
type SourceOption = Annotated[
    InputSource | StudyLike,
    Option(
        "Scans, their directory or their table; a table of measures or maps; or a study.",
        metavar="INPUT...",
        is_argument=True,
        cli_type=list[str],
    ),
]


@dataclass(frozen=True, kw_only=True)
class ValidationOptions(CohortOptions):
    """The options that `fit` and `compare` share. docs/models.md and docs/validation.md describe them.

    Their names, order and values are hashed into each stored result, so that `run` can reuse it.
    """

    # The target
    task: Annotated[
        str | None, Option("regression, classification or probability, if the target is ambiguous.", metavar="KIND")
    ] = None
    outcome: Annotated[
        str | None, Option("Predict an outcome from the baseline scan: later, rate or conversion.", metavar="KIND")
    ] = None
    visits: Annotated[
        Location | None, Option("A table with one row per visit. By default, the study's rows.", metavar="FILE")
    ] = None
    time: Annotated[
        str | None, Option("The column with each visit's date, age or time since baseline.", metavar="COL")
    ] = None
    horizon: Annotated[float | None, Option("The time from the scan to the outcome.", metavar="YEARS")] = None

    # The features, and their preprocessing inside each fold
    features: FeaturesOption = ()
    mask: MaskOption = None
    atlas: Annotated[
        ImageLike | None, Option("Give each region of this atlas its own kernel and relevance.", metavar="FILE")
    ] = None
    regions: Annotated[
        Sequence[int], Option("Use only the atlas regions with these labels.", flag="--region", metavar="N")
    ] = ()
    harmonise: Annotated[bool, Option("Fit ComBat inside each fold, on `controls` if given.")] = False
    protect: ProtectOption = ()
    select: Annotated[
        SelectionMethod | None, Option("Select columns inside each fold: univariate or margin.", metavar="METHOD")
    ] = None
    keep: Annotated[
        float | None,
        Option(f"The number of columns to select, or a fraction if below 1. By default {DEFAULT_KEEP}.", metavar="N"),
    ] = None
    reduce: Annotated[
        ReductionMethod | None, Option("Reduce the features inside each fold: pca or ica.", metavar="METHOD")
    ] = None
    components: Annotated[
        int | None, Option(f"The number of components. By default {DEFAULT_COMPONENTS}.", metavar="N")
    ] = None

    # Cross-validation
    cv: Annotated[str, Option("kfold, loo, split-half, bootstrap or site.", metavar="SCHEME")] = "kfold"
    folds: FoldsOption = None
    repeats: Annotated[
        int | None,
        Option("The number of repeats. By default 1 for kfold, 10 for split-half and 25 for bootstrap.", metavar="N"),
    ] = None
    test: TestSetOption = None
    seed: Annotated[int, Option("The random seed of the folds and the permutations.", metavar="N")] = 0

    # Decision thresholds and intervals
    prevalence: Annotated[
        float | None, Option("The prevalence for the predictive values. By default, the cohort's.", metavar="FRACTION")
    ] = None
    sensitivity: Annotated[
        float | None, Option("Set the decision threshold to reach this sensitivity.", metavar="FRACTION")
    ] = None
    specificity: Annotated[
        float | None, Option("Set the decision threshold to reach this specificity.", metavar="FRACTION")
    ] = None
    coverage: Annotated[float, Option("The coverage of the conformal intervals and sets.", metavar="FRACTION")] = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        coerce_to_tuples(self, "features", "protect", "regions")
        for name in ("prevalence", "sensitivity", "specificity", "coverage"):
            if (fraction := getattr(self, name)) is not None and not 0 < fraction < 1:
                raise MegamorphError(f"`{name}` must be between 0 and 1, not {fraction:g}.")
        for name, method_type in (("select", SelectionMethod), ("reduce", ReductionMethod)):
            methods = get_args(method_type.__value__)
            if (method := getattr(self, name)) not in (None, *methods):
                raise MegamorphError(f"`{name}` must be {' or '.join(methods)}, not {method!r}.")
        for name in ("keep", "components"):
            if (count := getattr(self, name)) is not None and not 0 < count < math.inf:
                raise MegamorphError(f"`{name}` must be a finite number above 0, not {count:g}.")
        if self.seed < 0:
            raise MegamorphError(f"`seed` must not be negative, but is {self.seed}.")
        if self.sensitivity and self.specificity:
            raise MegamorphError("One threshold can reach a `sensitivity` or a `specificity`, but not both.")
        for name, prerequisite in _PREREQUISITES.items():
            if getattr(self, name) and not getattr(self, prerequisite):
                raise MegamorphError(f"`{name}` has no effect without `{prerequisite}`.")


@dataclass(frozen=True)
class FitOptions(ValidationOptions):
    """The options of `fit`."""

    target: TargetOption
    _: KW_ONLY
    model: Annotated[str, Option("The model. An unknown name, such as 'list', lists them all.", metavar="NAME")] = (
        DEFAULT_MODEL
    )
    permutations: Annotated[int, Option("The number of permutations of the target within sites.", metavar="N")] = 0
    learning_curve: Annotated[bool, Option("Also train on smaller fractions of the participants.")] = False
    save: Annotated[Location | None, Option("Write the final model to this file.", metavar="MODEL")] = None
    keep_rows: Annotated[bool, Option("Save the model even if it contains the training rows.")] = False
    overwrite: OverwriteOption = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.permutations < 0:
            raise MegamorphError(f"`permutations` must not be negative, but is {self.permutations}.")


@dataclass(frozen=True)
class CompareOptions(ValidationOptions):
    """The options of `compare`."""

    target: TargetOption
    models: Annotated[
        Sequence[str], Option("The models to compare. The first is the reference.", flag="--model", metavar="NAME")
    ] = (DEFAULT_MODEL, "svm", "ridge", "pls", "bagging")

    def __post_init__(self) -> None:
        super().__post_init__()
        coerce_to_tuples(self, "models")
        if not self.models:
            raise MegamorphError("`models` must name at least one model.")


@dataclass(frozen=True)
class HarmonizeOptions:
    """The options of `harmonise`."""

    out: Annotated[Location, Option("The output directory.", metavar="PATH")]
    _: KW_ONLY
    features: FeaturesOption = ()
    site: SiteOption = None
    protect: ProtectOption = ()
    default_confounds: Annotated[bool, Option("Protect the effects of age and sex.")] = True
    controls: ControlsOption = None
    where: WhereOption = None
    table: TableOption = None
    overwrite: OverwriteOption = False

    def __post_init__(self) -> None:
        coerce_to_tuples(self, "features", "protect")


@dataclass(frozen=True)
class NewScanOptions:
    """The options with which `predict` and `calibrate` read their input."""

    source: SourceOption
    _: KW_ONLY
    table: TableOption = None
    id: IdColumnOption = None
    orientation: OrientationOption = None
    workers: WorkersOption = None
    scheduler: SchedulerOption = None


@dataclass(frozen=True, kw_only=True)
class PredictOptions(NewScanOptions):
    """The options of `predict`."""

    where: WhereOption = None
    prevalence: Annotated[
        float | None, Option("Give a two-class model's probabilities for this prevalence.", metavar="FRACTION")
    ] = None
    report: Annotated[Location | None, Option("A directory for a one-page report on each scan.", metavar="DIR")] = None
    maps: Annotated[Location | None, Option("A directory for a normative model's z-maps.", metavar="DIR")] = None
    overwrite: OverwriteOption = False


@dataclass(frozen=True, kw_only=True)
class CalibrateOptions(NewScanOptions):
    """The options of `calibrate`."""

    controls: ControlsOption = None
    name: Annotated[
        str | None, Option("The name of the new site. By default, the value of the site column.", metavar="SITE")
    ] = None
