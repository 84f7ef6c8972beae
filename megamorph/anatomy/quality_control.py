"""Quality metrics of a scan, and their thresholds.

A failure means that the image is not a usable T1 scan. Unusual anatomy causes at most a warning.
"""

from collections.abc import Iterator, Mapping

QC_METRIC_DESCRIPTIONS = {
    "noise": "noise SD as a fraction of the white matter intensity",
    "contrast": "white minus grey matter intensity, as a fraction of the white matter intensity",
    "coverage": "fraction of the brain that is inside the field of view and was not zeroed",
    "alignment": "correlation with the affinely aligned atlas around the skull",
    "fit": "correlation with the warped atlas inside the brain",
    "ghosting": "signal that motion has spread into the air along one axis, relative to white matter",
    "slice_mm": "largest voxel dimension",
    "in_plane_mm": "smallest voxel dimension",
    "sharpness_ratio": "sharpness along the most blurred voxel axis, relative to the sharpest",
    "enhancement_ml": "volume inside the brain that is much brighter than white matter",
    "signal_loss": "loss of signal in the darkest 1% of the brain, relative to the median of the bias field",
    "asymmetry_ml": "volume of the brain that is much darker than the other side after bias correction",
    "dropout_ml": "volume of tissue with little signal that is still dark after bias correction",
    "mask_leak_ml": "volume of the intracranial mask that is fat or marrow, or far outside the atlas's skull",
    "defaced_ml": "volume of the brain that defacing or padding has zeroed",
    "residual": "root mean square difference from the template after registration",
    "jacobian_min": "minimum Jacobian determinant (strongest local contraction), excluding head size",
    "jacobian_max": "maximum Jacobian determinant (strongest local expansion), excluding head size",
}

_MIN_FIT = 0.55
_MIN_ALIGNMENT = 0.4
_MIN_COVERAGE = 0.97
_MIN_CONTRAST = 0.08
_MAX_NOISE_TO_CONTRAST = 0.7
_MAX_DEFACED_ML = 15
_MAX_DROPOUT_ML = 8
_MAX_MASK_LEAK_ML = 100

_WARNING_COVERAGE = 0.995
_WARNING_NOISE_TO_CONTRAST = 0.35
_WARNING_GHOSTING = 0.025
_WARNING_SLICE_MM, _WARNING_SLICE_RATIO = 2.4, 1.4
_WARNING_SHARPNESS_RATIO = 0.7
_WARNING_ENHANCEMENT_ML = 4
_WARNING_SIGNAL_LOSS = 0.45
_WARNING_ASYMMETRY_ML = 20  # healthy heads reach 17
_WARNING_MASK_LEAK_ML = 12
_WARNING_JACOBIAN = 12


def find_qc_failures(quality: Mapping[str, float], locations: Mapping[str, str] | None = None) -> list[str]:
    """Return the reasons why a scan is unusable, given its segmentation's metrics and the locations of their evidence.

    A NaN metric fails. A segmentation by method version 1 has only noise, contrast, coverage and fit.
    """
    if not (fit := quality["fit"]) >= _MIN_FIT:
        return [f"the image does not resemble a T1-weighted brain (fit to the atlas {fit:.2f}, minimum {_MIN_FIT})"]
    if not (alignment := quality.get("alignment", 1)) >= _MIN_ALIGNMENT:
        return [
            "the image could not be aligned to the T1-weighted atlas "
            f"(correlation {alignment:.2f}, minimum {_MIN_ALIGNMENT})"
        ]
    return list(_iter_failures(quality, locations or {}))


def _iter_failures(quality: Mapping[str, float], locations: Mapping[str, str]) -> Iterator[str]:
    noise, contrast, coverage = quality["noise"], quality["contrast"], quality["coverage"]
    if not (defaced_ml := quality.get("defaced_ml", 0)) <= _MAX_DEFACED_ML:
        yield (
            f"defacing or padding has zeroed {defaced_ml:.0f} ml of the brain"
            f"{_format_location(locations, 'defaced_ml')} (maximum {_MAX_DEFACED_ML} ml)"
        )
    elif not coverage >= _MIN_COVERAGE:
        yield (
            f"{1 - coverage:.0%} of the brain is missing from the image{_format_location(locations, 'coverage')} "
            f"(maximum {1 - _MIN_COVERAGE:.0%})"
        )
    if not contrast >= _MIN_CONTRAST:
        yield f"the grey-white contrast is only {contrast:.0%} (minimum {_MIN_CONTRAST:.0%}), too low for a T1 scan"
    if not noise <= _MAX_NOISE_TO_CONTRAST * contrast:
        yield f"the noise ({noise:.0%}) exceeds {_MAX_NOISE_TO_CONTRAST} times the grey-white contrast ({contrast:.0%})"
    if not (dropout_ml := quality.get("dropout_ml", 0)) <= _MAX_DROPOUT_ML:
        yield (
            f"signal dropout could not be corrected in {dropout_ml:.0f} ml of tissue"
            f"{_format_location(locations, 'dropout_ml')} (maximum {_MAX_DROPOUT_ML} ml)"
        )
    if not (leak_ml := quality.get("mask_leak_ml", 0)) <= _MAX_MASK_LEAK_ML:
        yield f"{_describe_mask_leak(leak_ml, locations)} (maximum {_MAX_MASK_LEAK_ML} ml)"


def find_qc_warnings(quality: Mapping[str, float], locations: Mapping[str, str]) -> list[str]:
    """Return warnings about a usable scan, given its segmentation's metrics and the locations of their evidence."""
    warnings = []
    if (coverage := quality["coverage"]) < _WARNING_COVERAGE:
        location = _format_location(locations, "coverage")
        warnings.append(f"{1 - coverage:.1%} of the brain is missing from the image{location}")
    if quality["noise"] > _WARNING_NOISE_TO_CONTRAST * quality["contrast"]:
        warnings.append("the image is noisy")
    if (ghosting := quality["ghosting"]) > _WARNING_GHOSTING:
        warnings.append(
            f"motion has spread ghosts along the {locations['ghosting']} axis ({ghosting:.1%} of the white matter "
            "intensity)"
        )
    if (slice_mm := quality["slice_mm"]) > max(_WARNING_SLICE_MM, _WARNING_SLICE_RATIO * quality["in_plane_mm"]):
        warnings.append(f"thick slices ({slice_mm:.1f} mm) along the {locations['slice_mm']} axis blur the cortex")
    elif quality["sharpness_ratio"] < _WARNING_SHARPNESS_RATIO:
        warnings.append(
            f"the image is blurred along the {locations['sharpness_ratio']} axis, as by resampled thick slices"
        )
    if (enhancement_ml := quality["enhancement_ml"]) > _WARNING_ENHANCEMENT_ML:
        warnings.append(
            f"{enhancement_ml:.0f} ml are enhanced as by a contrast agent"
            f"{_format_location(locations, 'enhancement_ml')}, so vessels and dura may count as tissue"
        )
    if (signal_loss := quality["signal_loss"]) > _WARNING_SIGNAL_LOSS:
        warnings.append(f"signal dropout of {signal_loss:.0%}{_format_location(locations, 'signal_loss')}")
    if (asymmetry_ml := quality["asymmetry_ml"]) > _WARNING_ASYMMETRY_ML:
        warnings.append(
            f"{asymmetry_ml:.0f} ml are much darker than the other side{_format_location(locations, 'asymmetry_ml')}: "
            "a lesion, asymmetric anatomy or signal dropout"
        )
    if (leak_ml := quality["mask_leak_ml"]) > _WARNING_MASK_LEAK_ML:
        warnings.append(_describe_mask_leak(leak_ml, locations))
    return warnings


def find_registration_warnings(quality: Mapping[str, float]) -> list[str]:
    """Return warnings about a registration with these metrics."""
    is_enlarged = quality["jacobian_max"] > _WARNING_JACOBIAN
    return ["a region is much larger than in the template"] if is_enlarged else []


def _describe_mask_leak(leak_ml: float, locations: Mapping[str, str]) -> str:
    location = _format_location(locations, "mask_leak_ml", "near")
    return f"the intracranial mask leaks into {leak_ml:.0f} ml of skull or scalp{location}"


def _format_location(locations: Mapping[str, str], metric: str, preposition: str = "in") -> str:
    return f", mostly {preposition} the {locations[metric]}" if locations.get(metric) else ""
