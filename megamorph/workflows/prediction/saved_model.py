"""Saved models, which take a new scan to a prediction without the study that they were trained on.

`predict` imports this module and must start quickly, so only its reports import Matplotlib.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd
from scipy.special import expit, logit

# Importing these registers their classes for deserialization.
import megamorph.stats.clustering.model
import megamorph.stats.learners  # noqa: F401
from megamorph._utils.options import expand_method_options
from megamorph._utils.serialization import from_document
from megamorph._utils.types import Location
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import ID_COLUMNS
from megamorph.io.tables.identifiers import to_file_stem
from megamorph.learn.data.sources import ArraySource
from megamorph.learn.inference.predictor import Predictor
from megamorph.learn.models.registry import check_model_can_be_saved, register_serializable_classes
from megamorph.parallel.executor import DaskExecutor
from megamorph.pipeline.feature_sets import requires_template
from megamorph.pipeline.prediction_inputs import InputSpec
from megamorph.stats.normative.model import NormativeModel
from megamorph.storage.model_file import (
    check_model_destination,
    read_model_file,
    translate_model_errors,
    write_model_file,
)
from megamorph.storage.snapshot import Snapshot
from megamorph.workflows.files import OutputGuard
from megamorph.workflows.prediction.calibration import check_control_class, resolve_site_name
from megamorph.workflows.prediction.method_compatibility import get_input_method
from megamorph.workflows.prediction.model_content import ModelContent, ModelMetadata
from megamorph.workflows.prediction.new_scans import read_new_scans
from megamorph.workflows.prediction.options import CalibrateOptions, PredictOptions
from megamorph.workflows.prediction.participant_maps import write_z_maps

if TYPE_CHECKING:
    from megamorph.anatomy.registration.template import Template

logger = logging.getLogger("megamorph")


@dataclass(frozen=True, repr=False)
class Model:
    """A fitted predictor, normative model or cluster model, with all that it needs to process new scans.

    `load_model` returns one, and so do the `model` attributes of the results of `Study.fit`, `Study.normative` and
    `Study.cluster`.

    Attributes
    ----------
    content : ModelContent
        The fitted parameters.
    input_spec : InputSpec
        The feature sets that the model reads, and the template on which they are computed.
    about : dict
        What the model was trained on, and its validation metrics. It identifies no participant.
    """

    content: ModelContent
    input_spec: InputSpec
    about: ModelMetadata

    def __repr__(self) -> str:
        metadata: Mapping[str, object] = self.about
        arguments = (f"{key}={metadata[key]!r}" for key in ("target", "model", "n") if key in metadata)
        return f"Model({', '.join(arguments)})"

    @property
    def template(self) -> Template | None:
        """The template that new scans are registered to, or None if the model's features need none."""
        return self.input_spec.template

    def save(self, location: Location, *, keep_rows: bool = False, overwrite: bool = False) -> None:
        """Write the model to a file that `load_model` reads.

        Parameters
        ----------
        location : str or path-like
            The path or URL of the file.
        keep_rows : bool, default False
            Whether to save a model that contains the features of the training scans.
        overwrite : bool, default False
            Whether to replace a file other than a model of the same target and kind.
        """
        check_model_can_be_saved(self.about.get("model", ""), keep_rows=keep_rows)
        parts = {"content": self.content, "sets": self.input_spec.descriptions, "template": self.template}
        if self.input_spec.mni_registration is not None:
            parts["mni"] = self.input_spec.mni_registration
        write_model_file(location, dict(self.about), parts, overwrite=overwrite)

    @expand_method_options(PredictOptions)
    def predict(self, options: PredictOptions) -> pd.DataFrame:
        """Apply the model to the scans of a study, a table, a directory or a list of files.

        Returns
        -------
        pandas.DataFrame
            One row for each scan, indexed by scan ID. `outlier` is 1 where the prediction is unreliable, and `note`
            gives the reason. An image that fails quality control has no prediction. Neither has a scan that could not
            be processed, and `attrs["failed"]` lists its ID.
        """
        predictions = predict_scans(self, options)
        predictions.table.attrs["failed"] = predictions.failed_scans
        return predictions.table

    @expand_method_options(CalibrateOptions)
    def calibrate(self, options: CalibrateOptions) -> Model:
        """Adapt the model to one new site, from that site's controls.

        The controls are the rows of `source` that match `controls`, or else all of its rows.

        Returns
        -------
        Model
            The adapted model. This one is unchanged.
        """
        return calibrate_model(self, options)


@dataclass(frozen=True)
class Predictions:
    """One row of predictions for each scan, and the IDs of the scans whose features could not be computed."""

    table: pd.DataFrame
    failed_scans: list[str]


def build_model(snapshot: Snapshot, content: ModelContent, metadata: Mapping[str, object]) -> Model:
    """Bundle `content` with the study's template and provenance. `metadata` must identify no participant."""
    descriptions = {
        name: snapshot.feature_set_descriptions[name]
        for name in content.feature_set_names
        if name in snapshot.feature_set_descriptions
    }
    template = snapshot.read_template() if requires_template(content.feature_set_names, descriptions) else None
    mni_registration = None
    if any(map(snapshot.is_builtin_measure, content.feature_set_names)):
        from megamorph.pipeline.stages.measure import load_mni_registration  # Loads Numba.

        mni_registration = load_mni_registration(snapshot.get_template_handle())
    document = {**metadata, "provenance": snapshot.get_provenance(), "method": snapshot.method_version}
    # The round trip converts NumPy values to Python values, and NaN to None.
    about = json.loads(json.dumps(document, default=lambda value: value.tolist()), parse_constant=lambda _: None)
    return Model(content, InputSpec(content.feature_set_names, descriptions, template, mni_registration), about)


def load_model(location: Location) -> Model:
    """Read a model file. Reading runs no code from the file.

    Parameters
    ----------
    location : str or path-like
        The path or URL of a file that `Model.save`, or the `save` option of a `Study` method, wrote.

    Returns
    -------
    Model
        The model, ready for `Model.predict` and `Model.calibrate`.
    """
    register_serializable_classes()
    about, parts = read_model_file(location)
    with translate_model_errors(location):
        content, template, mni_registration = parts["content"], parts["template"], parts.get("mni")
        if template is not None:
            # These import Numba, which a model of added measures or maps does not need.
            from megamorph.anatomy.registration.nonlinear import Registration
            from megamorph.anatomy.registration.template import Template

            template = from_document(Template, template)
            mni_registration = from_document(Registration, mni_registration) if mni_registration else None
        input_spec = InputSpec(content.feature_set_names, parts["sets"], template, mni_registration)
    return Model(content, input_spec, cast("ModelMetadata", about))


def predict_scans(model: Model, options: PredictOptions) -> Predictions:
    """Apply `model` to new scans, and write any z-maps and reports."""
    content = model.content
    classes = content.target.classes if isinstance(content, Predictor) else []
    if options.prevalence is not None and not (len(classes) == 2 and 0 < options.prevalence < 1):
        raise MegamorphError(
            f"`prevalence` requires a two-class model and a value between 0 and 1, but is {options.prevalence:g} for a "
            f"model with {len(classes)} classes."
        )
    if options.maps is not None and not isinstance(content, NormativeModel):
        raise MegamorphError("`maps` requires a normative model.")

    batch_tables: list[pd.DataFrame] = []
    errors: dict[str, str] = {}
    qc_failures: dict[str, str] = {}
    with DaskExecutor(options.workers, options.scheduler) as executor, ExitStack() as output_guards:
        scans = read_new_scans(content, model.input_spec, model.about, options, options.where, executor)
        command = ["predict", identify_model(model)]
        report_names = [f"{to_file_stem(scan_id)}.html" for scan_id in scans.phenotypes.index]
        report_guard = OutputGuard(options.report or "", command, report_names, overwrite=options.overwrite)
        if options.report is not None:
            report_guard.check()
        if options.maps is not None:
            maps_guard = OutputGuard(
                options.maps, command, patterns=["*_z.nii.gz", "*_z.func.gii"], overwrite=options.overwrite
            )
            output_guards.enter_context(maps_guard.protect())
        for batch in scans.batches:
            errors |= batch.errors
            qc_failures |= batch.qc_failures
            if batch.source is None:
                continue
            phenotypes = scans.phenotypes.loc[batch.scan_ids]
            is_usable = scans.find_usable_scans(batch)
            batch_tables.append(content.predict(batch.source, phenotypes).set_axis(batch.scan_ids)[is_usable])
            if options.maps is not None and isinstance(content, NormativeModel):
                write_z_maps(content, model.input_spec, batch.source, phenotypes, is_usable, options.maps)

    table = _combine_batches(batch_tables, scans.phenotypes.index, classes, options.prevalence)
    table = pd.concat([scans.phenotypes[ID_COLUMNS], _flag_unreliable_scans(table, qc_failures | errors)], axis=1)
    if options.report is not None:
        # This imports Matplotlib, which `predict` does not otherwise need.
        from megamorph.workflows.prediction.participant_reports import write_participant_reports

        with report_guard.protect():
            write_participant_reports(
                options.report,
                table,
                model.about,
                prevalence=options.prevalence,
                image_source=None if model.template is None else scans.snapshot or scans.phenotypes,
                orientation=options.orientation,
            )
    return Predictions(table, list(errors))


def identify_model(model: Model) -> list[object]:
    """Return a name for `model` in an OutputGuard's `command`, which is unchanged if the model is refitted."""
    about: Mapping[str, object] = model.about
    return [about.get(key) for key in ("target", "model", "analysis")]


def _combine_batches(
    batch_tables: Sequence[pd.DataFrame], scan_ids: pd.Index, classes: Sequence[str], prevalence: float | None
) -> pd.DataFrame:
    """Return a row for each of `scan_ids`, with any class probabilities converted to `prevalence`."""
    probability_columns = [f"probability_{name}" for name in classes]
    if not batch_tables:
        columns = ["prediction", *(["score", *probability_columns] if classes else ["sd"])]
        return pd.DataFrame(columns=columns).reindex(scan_ids)
    table = pd.concat(batch_tables).reindex(scan_ids)
    if prevalence is not None:
        positive_probability = expit(table["score"] + logit(prevalence))
        table[probability_columns] = np.column_stack([1 - positive_probability, positive_probability])
    return table


def _flag_unreliable_scans(table: pd.DataFrame, reasons: Mapping[str, str]) -> pd.DataFrame:
    """Mark the scans in `reasons` as outliers, and put each reason at the start of the scan's note."""
    reason = pd.Series(reasons, dtype=str).reindex(table.index).fillna("")
    outlier = table["outlier"].fillna(0) if "outlier" in table else 0
    note = reason + "; " + (table["note"].fillna("") if "note" in table else "")
    return table.assign(outlier=((reason != "") | (outlier > 0)).astype(int), note=note.str.strip("; "))


def calibrate_model_file(
    location: Location, options: CalibrateOptions, destination: Location, *, overwrite: bool
) -> Model:
    """Calibrate the model at `location`, and save it at `destination`, which is checked before any scan is read."""
    check_model_destination(destination, {}, overwrite=overwrite)
    model = calibrate_model(load_model(location), options)
    model.save(destination, keep_rows=True, overwrite=overwrite)  # Any training rows were in the original file.
    return model


def calibrate_model(model: Model, options: CalibrateOptions) -> Model:
    """Return `model` adapted to the site of the controls. Controls that fail quality control are excluded."""
    feature_names = model.input_spec.feature_set_names
    scan_ids: list[str] = []
    batch_features: list[dict[str, np.ndarray]] = []
    with DaskExecutor(options.workers, options.scheduler) as executor:
        scans = read_new_scans(model.content, model.input_spec, model.about, options, options.controls, executor)
        site = resolve_site_name(scans.phenotypes, model.about.get("site"), options.name)
        check_control_class(model.content, scans.phenotypes, is_filtered=options.controls is not None)
        for batch in scans.batches:
            for scan_id, reason in (batch.errors | batch.qc_failures).items():
                logger.warning(f"{scan_id} was excluded: {reason}")
            if batch.source is not None:
                row_indices = np.flatnonzero([scan_id not in batch.qc_failures for scan_id in batch.scan_ids])
                scan_ids += [batch.scan_ids[index] for index in row_indices]
                batch_features.append({name: batch.source.read(name, row_indices) for name in feature_names})
    if not scan_ids:
        raise MegamorphError(f"None of the {len(scans.phenotypes)} controls is usable.")
    arrays = {name: np.vstack([features[name] for features in batch_features]) for name in feature_names}
    source = ArraySource(arrays, tabular_names=model.input_spec.tabular_names)
    content = model.content.calibrate(source, scans.phenotypes.loc[scan_ids], site)
    about = model.about.copy()
    about["calibration"] = {"site": site, "controls": len(scan_ids)}
    if model.template is not None and (input_method := get_input_method(scans.snapshot)) != about["method"]:
        about["calibration_method"] = input_method
    return replace(model, content=content, about=about)
