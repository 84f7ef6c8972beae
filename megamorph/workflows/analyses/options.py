"""The options of the analyses. Those that select the cohort are inherited from `CohortOptions`.

The command line imports this module at start-up, so it must import no third-party library.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from megamorph._utils.options import Option, coerce_to_tuples
from megamorph._utils.types import ImageLike, Location
from megamorph.workflows.cohort.options import CohortOptions
from megamorph.workflows.options import FeaturesOption, OverwriteOption
from megamorph.workflows.prediction.options import DEFAULT_MODEL, FoldsOption, MaskOption, TargetOption, TestSetOption

_OUTPUT_HELP = "The directory for the maps, tables and figures."

type Direction = Literal["weights", "pattern"]

type OutputOption = Annotated[Location | None, Option(_OUTPUT_HELP, metavar="DIR", is_required=True)]
type DiagnosisOption = Annotated[
    str | None, Option("A diagnosis column, whose control class is the reference group.", metavar="COL")
]
type AtlasOption = Annotated[
    ImageLike | None,
    Option(
        "Labels in MNI space, in place of the built-in ones. A .tsv or .csv file of the same stem names them.",
        metavar="FILE",
    ),
]
type SaveOption = Annotated[Location | None, Option("Write the model to this file, for prediction.", metavar="MODEL")]
type PermutationsOption = Annotated[int, Option("The number of permutations.", metavar="N")]


@dataclass(frozen=True, kw_only=True)
class AnalysisOptions(CohortOptions):
    """The options that every analysis has."""

    overwrite: OverwriteOption = False


@dataclass(frozen=True, kw_only=True)
class MapOptions(AnalysisOptions):
    """The options that select the columns of one feature set, for `vbm`, `network`, `cluster` and `normative`."""

    features: Annotated[
        str | None, Option("One feature or added feature set. By default modulated_8mm.", metavar="NAME")
    ] = None
    tissues: Annotated[Sequence[str], Option("Use only gm, wm or csf.", flag="--tissue", metavar="NAME")] = ()
    icv: Annotated[bool, Option("Adjust for intracranial volume.")] = True
    mask: MaskOption = None

    def __post_init__(self) -> None:
        super().__post_init__()
        coerce_to_tuples(self, "tissues")


@dataclass(frozen=True)
class VbmOptions(MapOptions):
    """The options of `vbm`."""

    target: Annotated[str | None, Option("The column whose effect is mapped.", metavar="COL")] = None
    out: OutputOption = None
    _: KW_ONLY
    formula: Annotated[str | None, Option("Further terms, such as 'diagnosis * sex + age^2'.", metavar="TERMS")] = None
    contrast: Annotated[
        str | None, Option("A term, or a contrast such as 'diagnosis[AD] - diagnosis[MCI]'.", metavar="TEXT")
    ] = None
    permutations: PermutationsOption = 5000
    cluster_p: Annotated[float, Option("The uncorrected p-value threshold that forms clusters.", metavar="P")] = 0.001
    tfce: Annotated[bool, Option("Also correct by threshold-free cluster enhancement.")] = True
    atlas: AtlasOption = None


@dataclass(frozen=True)
class WeightMapOptions(AnalysisOptions):
    """The options of `weights`."""

    target: TargetOption
    out: OutputOption = None
    _: KW_ONLY
    model: Annotated[str, Option("A linear model, or compare or pattern.", metavar="NAME")] = DEFAULT_MODEL
    folds: FoldsOption = None
    test: TestSetOption = None
    features: FeaturesOption = ()
    mask: MaskOption = None
    atlas: AtlasOption = None


@dataclass(frozen=True)
class CaricatureOptions(AnalysisOptions):
    """The options of `caricature`."""

    target: Annotated[str | None, Option("The column whose effect is exaggerated.", metavar="COL")] = None
    out: OutputOption = None
    _: KW_ONLY
    at: Annotated[
        float | Sequence[float], Option("A value of the target, or a probability of the positive class.", metavar="X")
    ] = ()
    direction: Annotated[
        Direction, Option("Follow the model's weights, or its activation pattern.", metavar="NAME")
    ] = "weights"
    modes: Annotated[int | None, Option("Show this many principal modes of shape instead.", metavar="N")] = None
    test: TestSetOption = None


@dataclass(frozen=True)
class NetworkOptions(MapOptions):
    """The options of `network`."""

    target: Annotated[Sequence[str], Option("The clinical variables.", metavar="COL")]
    out: OutputOption = None
    _: KW_ONLY
    states: Annotated[int, Option("2 for contracted and dilated; 3 adds unchanged.", metavar="N")] = 2
    grouping: Annotated[str, Option("Form regions by clustering or thresholding.", metavar="NAME")] = "clustering"
    threshold: Annotated[
        float, Option("For thresholding, the minimum similarity of a voxel to its region.", metavar="FRACTION")
    ] = 0.6
    permutations: PermutationsOption = 1000
    atlas: AtlasOption = None

    def __post_init__(self) -> None:
        super().__post_init__()
        coerce_to_tuples(self, "target")


@dataclass(frozen=True)
class ClusterOptions(MapOptions):
    """The options of `cluster`."""

    target: DiagnosisOption = None
    out: OutputOption = None
    _: KW_ONLY
    method: Annotated[str, Option("kmeans, spectral, mixture, hierarchical or hydra.", metavar="NAME")] = "kmeans"
    clusters: Annotated[int | None, Option("Impose this number of clusters.", metavar="N")] = None
    most: Annotated[int, Option("The maximum number of clusters to try.", metavar="N")] = 5
    components: Annotated[int, Option("The number of principal components to cluster.", metavar="N")] = 10
    save: SaveOption = None


@dataclass(frozen=True)
class NormativeOptions(MapOptions):
    """The options of `normative`."""

    target: DiagnosisOption = None
    out: OutputOption = None
    _: KW_ONLY
    save: SaveOption = None
    atlas: AtlasOption = None


@dataclass(frozen=True)
class ChangeOptions(AnalysisOptions):
    """The options of `change`."""

    target: DiagnosisOption = None
    out: Annotated[Location | None, Option(_OUTPUT_HELP, metavar="DIR")] = None
    _: KW_ONLY
    time: Annotated[str | None, Option("The column with each visit's date, age or year.", metavar="COL")] = None
    features: Annotated[str, Option("A regional or vertexwise measure whose yearly change to add.", metavar="NAME")] = (
        "regional_thickness"
    )
    atlas: AtlasOption = None
