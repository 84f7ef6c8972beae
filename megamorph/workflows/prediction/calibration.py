"""Validation of the controls on which a saved model is calibrated."""

import logging

import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.learn.data.categorical import encode_levels, format_levels
from megamorph.learn.data.targets import to_class_memberships
from megamorph.learn.inference.calibration import ProbabilityCalibrator
from megamorph.learn.inference.predictor import Predictor
from megamorph.workflows.prediction.model_content import ModelContent

logger = logging.getLogger("megamorph")

_DEFAULT_SITE_NAME = "new site"


def resolve_site_name(phenotypes: pd.DataFrame, site_column: str | None, name: str | None) -> str:
    """Return the name of the controls' one site: `name`, or else their value in `site_column`."""
    sites = sorted(set(format_levels(phenotypes[site_column].dropna()))) if site_column in phenotypes else []
    if len(sites) > 1:
        raise MegamorphError(f"The controls come from several sites: {format_list(sites)}. Select one with `controls`.")
    if name and sites and name.casefold() != sites[0].casefold():
        raise MegamorphError(
            f"The controls' {site_column} is {sites[0]!r}, so a calibration to {name!r} would not apply to scans from "
            "their site. Omit `name`."
        )
    return name or next(iter(sites), _DEFAULT_SITE_NAME)


def check_control_class(content: ModelContent, phenotypes: pd.DataFrame, *, is_filtered: bool) -> None:
    """Raise unless the rows are in the class of a classifier's training controls.

    Rows of another class would shift every later score by the difference between the classes. `is_filtered` is whether
    the user selected the rows.
    """
    if not isinstance(content, Predictor) or not isinstance(content.calibrator, ProbabilityCalibrator):
        return
    target, classes = content.target.name, content.target.classes
    labels = phenotypes[target].dropna() if target in phenotypes else pd.Series(dtype=str)
    if not is_filtered and labels.nunique() > 1:
        raise MegamorphError(f"The rows differ in {target!r}. Select the controls with `controls`.")
    class_fractions = to_class_memberships(content.calibrator.control_targets[None])[0]
    if class_fractions.max() < 1:  # The training controls were of several classes.
        return
    control_index, class_indices = class_fractions.argmax(), encode_levels(labels, classes)
    expected = f"{target} {classes[control_index]!r}"
    mismatched_ids = labels.index[(class_indices >= 0) & (class_indices != control_index)]
    if len(mismatched_ids):
        raise MegamorphError(
            f"The model's controls all had {expected}, unlike {format_list(mismatched_ids, 5)}. Calibrate on "
            "participants of that class, or refit the model with other `controls`."
        )
    if labels.empty:
        logger.warning(f"The controls are assumed to have {expected}, as the model's did.")
