"""Classification of an MR series by its acquisition parameters and its description."""

import re
from dataclasses import dataclass

# What may directly precede T1 or T2, as in Sag3DT1, sT1W or brainT1, but not in patient1 or iPAT2.
_WEIGHTING_PREFIX = r"(?:(?<![a-z])(?:[emsv]|sag|cor|ax|axial|tra|anat)?|[23]d|(?-i:(?<=[a-z])(?=T)))"
_T1_DESCRIPTION = re.compile(
    rf"{_WEIGHTING_PREFIX}t1(?!\d)|t1w|mp[-_ ]?2?rage|(?<![a-z])mpr|spgr|bravo|tfl3d", re.IGNORECASE
)
_NON_T1_DESCRIPTION = re.compile(
    rf"locali[sz]|scout|survey|calib|mask|flair|map(?:s|ping)?(?![a-z])|setter|t1[-_ ]?rho"
    rf"|{_WEIGHTING_PREFIX}t2(?!\d)|t2w"
    r"|[_ ]inv[-_]?[12]|_t1_images|mp2rage.*_(?:t1|div)$"  # MP2RAGE's inversions and T1 map.
    r"|phase(?![-_ ]*(?:enc|(?:a-?p|p-?a|r-?l|l-?r)(?![a-z])))",  # Phase_A-P is a direction of encoding.
    re.IGNORECASE,
)
# These have the parameters of a spoiled gradient echo, and are not anatomical scans.
_OTHER_GRADIENT_ECHO = re.compile(
    r"tof|angio|smartbrain|(?<![a-z])(mr[av]|swi|b[01]|loc|ref|mt|pd)(?![a-z])", re.IGNORECASE
)
_REFORMAT_DESCRIPTION = re.compile(r"(?<=.{3})[_ ]MPR[_ ]+(?i:tra|cor|sag|ax|range)[a-zA-Z]*[_>]?$|(?i:reformat|rfmt)")
_AGENT = r"(?:contrast[eo]?|gad(?:o[a-z]*)?|gd|km|dotarem)"
_CONTRAST_DESCRIPTION = re.compile(
    rf"(?<![a-z])(?:(?:post)?{_AGENT}|post|ce)(?![a-z])|post{_AGENT}"
    r"|\+ ?c(?![a-z])|(?<![a-z])c ?\+|t1w?(?:ce|gd|km)(?![a-z])",
    re.IGNORECASE,
)
_NEGATED_CONTRAST = re.compile(rf"(?<![a-z])(?:pre|non?|without|w/?o|ohne|vor|sans|sin)[-_ ]*{_AGENT}", re.IGNORECASE)
_NO_AGENT_VALUES = ("", "none", "no", "n/a", "0")
_NON_MAGNITUDE_TYPES = frozenset({"P", "PHASE", "PHASE MAP", "R", "REAL", "I", "IMAGINARY"})
_NON_ANATOMICAL_TYPES = frozenset(
    {"T1 MAP", "T1_MAP", "T1MAP", "LOCALIZER", "DIFFUSION", "PERFUSION", "PROJECTION IMAGE", "MIP", "ANGIO"}
)
_NON_T1_CONTRASTS = ("T2", "T2_STAR", "PROTON_DENSITY", "FLUID_ATTENUATED", "DIFFUSION", "PERFUSION", "STIR", "TOF")
_MAX_T1_ECHO_TIME_MS = 40
_MAX_GRADIENT_ECHO_TIME_MS = 10


@dataclass(frozen=True)
class Acquisition:
    """The DICOM attributes that determine a series' type. An absent attribute is empty, or zero.

    `image_types` has the values of ImageType and ComplexImageComponent, and `techniques` those of ScanningSequence
    and SequenceVariant.
    """

    description: str
    modality: str
    dimensions: str
    image_types: frozenset[str]
    techniques: frozenset[str]
    contrast: str
    contrast_agent: str
    repetition_time_ms: float
    echo_time_ms: float
    inversion_time_ms: float
    flip_angle_degrees: float


@dataclass(frozen=True)
class SeriesType:
    """Whether a series is a T1 scan. One that is not has an `exclusion_reason` only if there is evidence against it.

    Among T1 series, the lowest `rank` is preferred: no contrast agent, 3D, not derived, and named like a T1 scan.
    """

    is_t1: bool
    exclusion_reason: str | None
    rank: tuple[bool, ...]


def is_t1_description(description: str) -> bool:
    """Return whether a series description or a file name indicates a T1-weighted scan."""
    return bool(_T1_DESCRIPTION.search(description)) and not _NON_T1_DESCRIPTION.search(description)


def is_reformat_description(description: str) -> bool:
    """Return whether a description has the suffix of a series that the scanner resliced, such as _MPR_Tra."""
    return bool(_REFORMAT_DESCRIPTION.search(description))


def classify_series(acquisition: Acquisition) -> SeriesType:
    description = acquisition.description
    exclusion_reason = _find_exclusion_reason(acquisition)
    has_t1_name = is_t1_description(description)
    has_contrast = acquisition.contrast_agent.casefold() not in _NO_AGENT_VALUES or bool(
        _CONTRAST_DESCRIPTION.search(_NEGATED_CONTRAST.sub("", description))
    )
    is_derived = "DERIVED" in acquisition.image_types or is_reformat_description(description)
    return SeriesType(
        is_t1=not exclusion_reason and (has_t1_name or _has_t1_parameters(acquisition)),
        exclusion_reason=exclusion_reason,
        rank=(has_contrast, acquisition.dimensions == "2D", is_derived, not has_t1_name),
    )


def _find_exclusion_reason(acquisition: Acquisition) -> str | None:
    if acquisition.modality not in ("", "MR", "OT"):
        return f"has the modality {acquisition.modality}"
    if acquisition.image_types & _NON_MAGNITUDE_TYPES:
        return "is not a magnitude image"
    if image_types := acquisition.image_types & _NON_ANATOMICAL_TYPES:
        return f"has the image type {min(image_types)}"
    if acquisition.echo_time_ms > _MAX_T1_ECHO_TIME_MS:
        return f"has an echo time of {acquisition.echo_time_ms:g} ms"
    if "EP" in acquisition.techniques and acquisition.dimensions != "3D":
        return "is an echo-planar image"
    if acquisition.contrast in _NON_T1_CONTRASTS and not is_t1_description(acquisition.description):
        return f"has the contrast {acquisition.contrast}"
    if _NON_T1_DESCRIPTION.search(acquisition.description):
        return "is named like another kind of image"
    return None


def _has_t1_parameters(acquisition: Acquisition) -> bool:
    """Return whether the parameters are those of MPRAGE, of a spoiled gradient echo, or of a short-TR spin echo."""
    repetition_time_ms, techniques = acquisition.repetition_time_ms, acquisition.techniques
    if _OTHER_GRADIENT_ECHO.search(acquisition.description):
        return False
    if acquisition.contrast == "T1" or "UNI" in acquisition.image_types:
        return True
    if "SE" in techniques:
        return "IR" not in techniques and 300 <= repetition_time_ms <= 900 and acquisition.echo_time_ms > 0
    if acquisition.dimensions != "3D" or not 0 < acquisition.echo_time_ms <= _MAX_GRADIENT_ECHO_TIME_MS:
        return False
    if acquisition.inversion_time_ms:
        # GE and Philips give the TR of one readout. With the TR of a whole cycle, a short TI nulls white matter.
        return (300 if repetition_time_ms < 100 else 600) <= acquisition.inversion_time_ms <= 1600
    is_spoiled = "SP" in techniques and 5 <= repetition_time_ms <= 50 and 10 <= acquisition.flip_angle_degrees <= 45
    return is_spoiled or not techniques.isdisjoint({"IR", "MP"})
