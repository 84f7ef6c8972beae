"""The version of the image processing whose features a saved model accepts."""

import pandas as pd

from megamorph.anatomy import METHOD_VERSION
from megamorph.exceptions import MegamorphError
from megamorph.learn.data.categorical import encode_levels
from megamorph.storage.snapshot import Snapshot
from megamorph.workflows.prediction.model_content import ModelMetadata


def get_input_method(snapshot: Snapshot | None) -> int:
    """Return the method version of a study's features, or of raw scans' features if `snapshot` is None."""
    return METHOD_VERSION if snapshot is None else snapshot.method_version


def check_input_method(metadata: ModelMetadata, snapshot: Snapshot | None, *, is_calibration: bool) -> None:
    """Raise MegamorphError unless the model accepts the input. Calibration adapts a model to the current method."""
    model_method, input_method = metadata.get("calibration_method", metadata["method"]), get_input_method(snapshot)
    if input_method == model_method or (is_calibration and input_method == METHOD_VERSION):
        return
    subject = "raw scans are" if snapshot is None else "this study was"
    step = (
        "Adapt the model to the site's controls with `Model.calibrate`, or upgrade the training study with "
        "`Study.run(rebuild=True)` and refit the model."
        if input_method == METHOD_VERSION
        else "Upgrade the study with `Study.run(rebuild=True)`, or give its raw scans."
    )
    raise MegamorphError(
        f"The model needs features of method version {model_method}, and {subject} processed by version "
        f"{input_method}, which would bias its predictions. {step}"
    )


def find_uncalibrated_scans(metadata: ModelMetadata, phenotypes: pd.DataFrame) -> dict[str, str]:
    """Return an error message for each scan of a site that a calibration to another method does not cover."""
    if "calibration_method" not in metadata or (site_column := metadata.get("site")) not in phenotypes:
        return {}
    sites, calibrated_site = phenotypes[site_column].dropna(), metadata["calibration"]["site"]
    message = (
        f"the model was trained with method version {metadata['method']}, and is calibrated to version "
        f"{metadata['calibration_method']} only for the site {calibrated_site!r}; calibrate it on this site's controls"
    )
    return dict.fromkeys(sites.index[encode_levels(sites, [calibrated_site]) < 0], message)
