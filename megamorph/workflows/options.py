"""Options that several commands share, and the options of the data, pipeline and export commands.

The command line imports this module at start-up, so it must import no third-party library.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from megamorph._utils.options import Option
from megamorph._utils.types import ImageLike, InputSource, Location
from megamorph.exceptions import MegamorphError

type WorkersOption = Annotated[
    int | None, Option("The number of local worker processes. By default, as many as fit.", metavar="N", minimum=1)
]
type SchedulerOption = Annotated[
    str | None, Option("The address or scheduler file of a running Dask scheduler.", metavar="ADDRESS")
]
type TableOption = Annotated[Location | None, Option("A table of phenotypes to join.", metavar="FILE")]
type OrientationOption = Annotated[
    str | None, Option("The direction of the voxel axes, such as LAS, for files with no orientation.", metavar="AXES")
]
type IdColumnOption = Annotated[str | None, Option("The ID column, if it is not participant_id.", metavar="COL")]
type SiteOption = Annotated[str | None, Option("The column that identifies each scan's site.", metavar="COL")]
type ConfoundsOption = Annotated[Sequence[str], Option("Columns to adjust for.", flag="--confound", metavar="COL")]
type FeaturesOption = Annotated[Sequence[str], Option("Features or added feature sets to use.", metavar="NAME")]
type WhereOption = Annotated[
    str | None, Option("An expression that selects the rows to use, such as 'age >= 60'.", metavar="EXPR")
]
type OverwriteOption = Annotated[bool, Option("Replace existing files that are not this command's own output.")]
type _ShardOption = Annotated[
    str | None, Option("Process only shard I of N of the scans, without a scheduler.", metavar="I/N")
]
type _TemplateOption = Annotated[
    Location | None, Option("A study or a saved model whose template to use.", metavar="STUDY|MODEL")
]
type _UpgradeOption = Annotated[bool, Option("Reprocess a study that an earlier method version processed.")]
type _TargetsOption = Annotated[Sequence[str], Option("Columns to predict.", flag="--target", metavar="COL")]

_SOURCE = Option(
    "A table with participant_id and path, a BIDS directory, or images or their directory.",
    metavar="INPUT...",
    is_argument=True,
)
_SPACES = "a scan ID, template or mni"


@dataclass(frozen=True, kw_only=True)
class ExecutorOptions:
    """Where the computation runs."""

    workers: WorkersOption = None
    scheduler: SchedulerOption = None


@dataclass(frozen=True, kw_only=True)
class _InputOptions:
    """How to interpret the input scans and phenotypes."""

    table: TableOption = None
    site: SiteOption = None
    voxel: Annotated[
        float | None, Option("The template's voxel size in mm, from 1 to 8. A new study uses 1.5.", metavar="MM")
    ] = None
    orientation: OrientationOption = None


@dataclass(frozen=True, kw_only=True)
class StudyInputOptions(_InputOptions):
    """The inputs and settings that `ingest` and `run` store in a study."""

    widths: Annotated[
        Sequence[float], Option("Smoothing widths of the features (FWHM in mm).", flag="--width", metavar="MM")
    ] = ()
    template: _TemplateOption = None
    rebuild: Annotated[
        bool, Option("Allow the frozen template to be replaced, and reprocess a study of an earlier method version.")
    ] = False


@dataclass(frozen=True)
class CheckOptions(_InputOptions):
    source: Annotated[InputSource, _SOURCE]
    _: KW_ONLY
    targets: _TargetsOption = ()
    confounds: ConfoundsOption = ()
    workers: WorkersOption = None


@dataclass(frozen=True)
class IngestOptions(StudyInputOptions):
    source: Annotated[InputSource, _SOURCE]
    _: KW_ONLY
    shard: _ShardOption = None


@dataclass(frozen=True)
class RunOptions(StudyInputOptions):
    source: Annotated[InputSource | None, _SOURCE] = None
    _: KW_ONLY
    rebuild: Annotated[
        bool, Option("Replace the frozen template, and reprocess a study that an earlier method version processed.")
    ] = False
    targets: _TargetsOption = ()
    confounds: ConfoundsOption = ()


@dataclass(frozen=True)
class DemoOptions(ExecutorOptions):
    directory: Annotated[
        Location, Option("The directory for the scans, the study and the report.", metavar="DIR", is_argument=True)
    ]
    _: KW_ONLY
    overwrite: OverwriteOption = False


@dataclass(frozen=True, kw_only=True)
class ShardOptions:
    shard: _ShardOption = None


@dataclass(frozen=True, kw_only=True)
class SegmentOptions(ShardOptions):
    rebuild: _UpgradeOption = False


@dataclass(frozen=True, kw_only=True)
class TemplateOptions:
    template: _TemplateOption = None
    rebuild: Annotated[
        bool,
        Option(
            "Replace the frozen template, by default with one built from the current scans. Scans of an earlier "
            "method version are segmented again first."
        ),
    ] = False


@dataclass(frozen=True)
class AddOptions:
    table: Annotated[
        InputSource,
        Option(
            "A table, a directory of maps, or the output of SPM or CAT12.",
            metavar="TABLE",
            is_argument=True,
            cli_type=str,
        ),
    ]
    _: KW_ONLY
    name: Annotated[str, Option("The feature set's name, by which `features` selects it.", metavar="NAME")]
    measures: Annotated[
        str | Sequence[str], Option("Patterns that match numeric columns, such as '*_thickness'.", metavar="GLOB")
    ] = ()
    maps: Annotated[
        str | None, Option("The column of volumes, slices or surfaces that share one space.", metavar="COL")
    ] = None
    images: Annotated[
        str | None, Option("The column of images, such as PET, to align and warp with the T1 scan.", metavar="COL")
    ] = None
    id: IdColumnOption = None
    width: Annotated[
        float | None, Option("The smoothing FWHM in mm. By default, 0 for maps and 8 for images.", metavar="MM")
    ] = None
    quantitative: Annotated[
        bool, Option("Keep the images' units. By default, each image is divided by its mean over the brain.")
    ] = False
    orientation: OrientationOption = None


@dataclass(frozen=True)
class ParcellateOptions:
    atlases: Annotated[
        Location, Option("A table of labelled T1 scans, with participant_id, path and labels.", metavar="TABLE")
    ]
    _: KW_ONLY
    name: Annotated[str, Option("The result's name, by which `parcellation` selects it.", metavar="NAME")]
    label_names: Annotated[
        Location | None, Option("A table that names the labels, in the columns index and name.", metavar="FILE")
    ] = None
    where: WhereOption = None


@dataclass(frozen=True)
class ExportOptions:
    what: Annotated[
        str,
        Option(
            "volumes, thickness, area, curvature, quality, labels, surfaces, tissues, deformation, transforms, "
            "template, kernel, features (for `Study.merge`), or a feature's maps, such as jacobian or modulated.",
            metavar="WHAT",
            is_argument=True,
        ),
    ]
    folder: Annotated[Location, Option("The directory or URL to write to.", metavar="DIR", is_argument=True)]
    _: KW_ONLY
    where: WhereOption = None
    phenotypes: Annotated[bool, Option("For a table of scans: add the phenotype columns.")] = False
    width: Annotated[float | None, Option("For maps and surfaces: the smoothing FWHM in mm.", metavar="MM")] = None
    atlas: Annotated[
        ImageLike | None, Option("For volumes: a label image in MNI space, whose regions to use.", metavar="IMAGE")
    ] = None
    parcellation: Annotated[
        str | None, Option("For labels and volumes: a result of `Study.parcellate` to use.", metavar="NAME")
    ] = None
    features: Annotated[Sequence[str], Option("For kernel: the feature whose kernel to write.", metavar="NAME")] = ()
    overwrite: OverwriteOption = False


@dataclass(frozen=True, kw_only=True)
class _ResamplingOptions:
    labels: Annotated[bool, Option("Use nearest-neighbour interpolation, as label images require.")] = False
    modulate: Annotated[bool, Option("Multiply by the Jacobian determinant, to preserve the integral.")] = False


@dataclass(frozen=True)
class WarpOptions(_ResamplingOptions):
    image: Annotated[ImageLike, Option("The image to warp.", metavar="IMAGE", is_argument=True)]
    source: Annotated[str, Option(f"The image's space: {_SPACES}.", flag="--from", metavar="SPACE")]
    target: Annotated[str, Option(f"The result's space: {_SPACES}.", flag="--to", metavar="SPACE")]
    _: KW_ONLY
    like: Annotated[ImageLike | None, Option("An image whose grid the result takes.", metavar="IMAGE")] = None


@dataclass(frozen=True)
class PairWarpOptions(_ResamplingOptions):
    image: Annotated[ImageLike, Option("An image in the moving scan's space.")]


@dataclass(frozen=True)
class ReportOptions:
    out: Annotated[
        Location | None, Option("The HTML file to write. By default, report.html in the study.", metavar="FILE")
    ] = None
    _: KW_ONLY
    shareable: Annotated[bool, Option("Omit IDs, and every image or value of an individual participant.")] = False
    figures: Annotated[
        Location | None, Option("A directory for each figure as SVG, PDF and 300 dpi PNG.", metavar="DIR")
    ] = None
    overwrite: OverwriteOption = False

    def __post_init__(self) -> None:
        if self.out and not str(self.out).lower().endswith((".html", ".htm")):
            raise MegamorphError(f"`out` must end in .html, because the report is an HTML file; got {str(self.out)!r}.")
