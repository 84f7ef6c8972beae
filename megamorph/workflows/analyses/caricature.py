"""`caricature`: the template deformed along a model's discriminative direction, or along principal modes of shape."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit, logit

from megamorph._utils.linalg import residualize
from megamorph.anatomy import TISSUES
from megamorph.anatomy.features.caricature import deform_template
from megamorph.anatomy.registration.template import Template
from megamorph.exceptions import MegamorphError
from megamorph.geometry import Volume
from megamorph.learn.data.sources import ArraySource
from megamorph.learn.inference.calibration import RowUncertainty
from megamorph.report.plotting.maps import plot_brain_rows, render_brain_animation
from megamorph.stats.pca import compute_principal_components
from megamorph.stats.residualization import compute_orthonormal_basis
from megamorph.workflows.analyses.activation_patterns import compute_patterns, get_training_maps
from megamorph.workflows.analyses.cohort_maps import open_cohort_maps
from megamorph.workflows.analyses.options import CaricatureOptions, Direction
from megamorph.workflows.analyses.results import AnalysisResult, ResultBuilder, check_destinations
from megamorph.workflows.cohort.naming import append_where_clause
from megamorph.workflows.cohort.persistence import retry_on_study_conflict
from megamorph.workflows.cohort.rules import SIZE_INVARIANT_RULES
from megamorph.workflows.cohort.selection import select_cohort
from megamorph.workflows.context import StudyContext
from megamorph.workflows.prediction.fit import validate_model
from megamorph.workflows.prediction.options import FitOptions
from megamorph.workflows.prediction.results import Fit

_SHAPE_FEATURE = "shape"
_T1_CHANNEL = len(TISSUES)
_DEFAULT_PROBABILITY = 0.9999999
_FRAME_COUNT = 9
_MAX_DISTANCE_SDS = 200
_MODE_EXTENT_SDS = 3
_MAX_MODES = 20
# The volume overlay shows the voxels whose change is above this quantile.
_DISPLAYED_CHANGE_QUANTILE = 0.8


@dataclass(frozen=True)
class _Frame:
    """A shape feature vector, and the caption of the brain that it generates."""

    caption: str
    shape: np.ndarray


class _ShapeAxis:
    """The line through the mean shape along a model's weights or pattern, with distance in SDs of the scores."""

    def __init__(self, fit: Fit, direction: Direction) -> None:
        predictor, row_indices, task = fit.evaluation.predictor, fit.evaluation.training_indices, fit.experiment.task
        patterns = compute_patterns(fit.experiment, predictor, row_indices)
        vector = (patterns.weights if direction == "weights" else patterns.patterns)[_SHAPE_FEATURE][:, 0].astype(float)
        score_slope = vector @ patterns.weights[_SHAPE_FEATURE][:, 0]
        self._conclusion = fit.summary["verdict"]
        if not score_slope > 0:
            raise MegamorphError(f"The model gives shape no weight, so there is no direction. {self._conclusion}")
        self._step = vector * patterns.score_stds[0] / score_slope
        self._mean = patterns.means[_SHAPE_FEATURE]
        self._target, self._calibrator = predictor.target, predictor.calibrator
        self._scorer = predictor.scorer.to_serializable(fit.experiment.source)
        self._covariates = predictor.design.transform(task.phenotypes.iloc[row_indices]).mean(axis=0, keepdims=True)

    def get_shape(self, distance: float) -> np.ndarray:
        shape: np.ndarray = self._mean + distance * self._step
        return shape

    def predict_value(self, distance: float) -> float:
        """Return the predicted value, or the probability of the positive class, at the mean covariates."""
        prediction = self._predict_unbounded(distance)
        return float(expit(prediction)) if self._target.classes else prediction

    def find_distance(self, value: float) -> float:
        """Return the distance at which `predict_value` gives `value`."""
        expected = logit(value) if self._target.classes else value
        if not self._predict_unbounded(-_MAX_DISTANCE_SDS) < expected < self._predict_unbounded(_MAX_DISTANCE_SDS):
            raise MegamorphError(f"No shape along this direction gives {self.format_value(value)}. {self._conclusion}")

        def compute_error(distance: float) -> float:
            return float(self._predict_unbounded(distance) - expected)

        return float(brentq(compute_error, -_MAX_DISTANCE_SDS, _MAX_DISTANCE_SDS, xtol=1e-6))

    def format_value(self, value: float) -> str:
        if not self._target.classes:
            return f"{self._target.name} {value:.4g}"
        likelier_class, probability = self._target.classes[int(value > 0.5)], max(value, 1 - value)
        decimals = max(2, int(np.ceil(-np.log10(1 - probability) - 1e-6)))  # Enough that it does not round to 1.
        return f"P({likelier_class}) = {probability:.{decimals}f}"

    def _predict_unbounded(self, distance: float) -> float:
        """Return the predicted value, or the log odds of the positive class."""
        source = ArraySource({_SHAPE_FEATURE: self.get_shape(distance)[None]})
        scores = self._scorer.compute_scores(source, np.arange(1), self._covariates)
        predictions = self._calibrator.predict(scores, self._covariates, RowUncertainty())
        if not self._target.classes:
            return float(predictions["prediction"][0])
        return float(np.diff(np.log(predictions["probabilities"][0].clip(1e-300)))[0])


@retry_on_study_conflict
def make_caricature(context: StudyContext, options: CaricatureOptions) -> AnalysisResult:
    """Deform the template until a model of shape predicts each value in `options.at`, or along modes of shape."""
    check_destinations(context, options)
    if not context.read_snapshot().has_t1:
        raise MegamorphError("A caricature requires T1 scans, and the study has none.")
    values = list(options.at) if isinstance(options.at, Iterable) else [options.at]
    if options.target is not None and options.modes is None:
        return _make_target_caricature(context, options.target, values, options)
    has_model_options = values or options.test or options.positive or options.controls
    if options.modes is not None and options.target is None and not has_model_options:
        return _make_mode_caricatures(context, options.modes, options)
    raise MegamorphError("Give either `target`, with any of `at`, `test`, `positive` and `controls`, or else `modes`.")


def _make_target_caricature(
    context: StudyContext, target: str, values: Sequence[float], options: CaricatureOptions
) -> AnalysisResult:
    if options.direction not in (directions := get_args(Direction.__value__)):
        raise MegamorphError(f"`direction` must be {' or '.join(directions)}, not {options.direction!r}.")
    if not np.isfinite(values).all():
        raise MegamorphError(f"`at` must be a probability or a value of the target, not {list(values)}.")
    fit = validate_model(
        context, FitOptions(target, features=[_SHAPE_FEATURE], test=options.test).with_cohort_options(options)
    )
    values = _resolve_target_values(fit, values)
    axis = _ShapeAxis(fit, options.direction)
    distances = [axis.find_distance(value) for value in values]
    keyframes = {
        f"{value:.10g}": _Frame(axis.format_value(value), axis.get_shape(distance))
        for value, distance in zip(values, distances, strict=True)
    }
    frames = [
        _Frame(axis.format_value(axis.predict_value(distance)), axis.get_shape(distance))
        for distance in np.linspace(distances[0] if len(values) > 1 else 0, distances[-1], _FRAME_COUNT)
    ]

    target_name = fit.summary["target"]
    title = append_where_clause(f"Caricature of {target_name}", options)
    builder = ResultBuilder(get_training_maps(context, fit, _SHAPE_FEATURE), "caricature", title)
    _add_deformed_templates(builder, fit.cohort.snapshot.read_template(), "caricature", keyframes, frames)
    captions = [frame.caption for frame in keyframes.values()]
    builder.add_table(
        "caricatures",
        pd.DataFrame({"brain": captions, "sds_from_the_mean": distances}),
        "How far each brain lies along the direction, in SDs of the cohort's scores.",
    )
    builder.add_summary(
        f"The template was shot to {' and to '.join(captions)}, by a model of shape without head size.",
        fit.summary["verdict"] + ("" if fit.summary["signal"] else " So these pictures may show only noise."),
    )
    direction = "its weights" if options.direction == "weights" else "its activation pattern (Haufe et al. 2014)"
    method = (
        f"A Gaussian process predicted {target_name} from initial velocities. From the mean shape, the template was "
        f"shot along {direction} until the model gave the chosen answer (Ashburner and Klöppel 2011)."
    )
    statistics = {"at": values, "sds_from_the_mean": distances, "metrics": fit.metrics}
    return builder.finish(options, method=method, statistics=statistics)


def _resolve_target_values(fit: Fit, values: Sequence[float]) -> list[float]:
    """Return `values` sorted, or else near-certainty of each class, or the rounded range of a continuous target."""
    task = fit.experiment.task
    name, classes = task.target.name, task.target.classes
    if len(classes) > 2:
        raise MegamorphError(
            f"The `target` {name!r} has {len(classes)} classes, and a direction separates two. "
            "Name one with `positive`."
        )
    if classes and not all(0 < 1 - value < 1 for value in values):
        raise MegamorphError(
            f"`at` is the probability that {name} is {classes[1]!r}, so it must be between 0 and 1 and not within "
            f"1e-16 of either, unlike {list(values)}."
        )
    if values:
        return sorted(values)
    if classes:
        return [1 - _DEFAULT_PROBABILITY, _DEFAULT_PROBABILITY]
    targets = task.targets[task.labeled_indices, 0]
    return [float(f"{bound:.2g}") for bound in (targets.min(), targets.max())]


def _make_mode_caricatures(context: StudyContext, mode_count: int, options: CaricatureOptions) -> AnalysisResult:
    if not 1 <= mode_count <= _MAX_MODES:
        raise MegamorphError(f"`modes` must be between 1 and {_MAX_MODES}, not {mode_count}.")
    with context.open_executor() as executor:
        cohort = select_cohort(context, options, features=[_SHAPE_FEATURE], rules=SIZE_INVARIANT_RULES)
        maps = open_cohort_maps(context, executor, cohort, pass_count=50)
        covariate_basis = compute_orthonormal_basis(cohort.build_design_matrix())
        if len(cohort) <= covariate_basis.shape[1] + 1:
            raise MegamorphError(
                f"{len(cohort)} participants are too few for modes of shape with {covariate_basis.shape[1]} covariate "
                "terms."
            )
        adjusted = replace(
            maps.matrix, transform=lambda values: residualize(covariate_basis, values).astype(np.float32)
        )
        modes, mean_shape = compute_principal_components(adjusted, mode_count), maps.matrix.compute_moments()[0]

    builder = ResultBuilder(maps, "caricature", append_where_clause("Modes of shape", options))
    score_stds, template = modes.scores.std(axis=0), cohort.snapshot.read_template()
    mode_names = [f"mode {index + 1}" for index in range(len(score_stds))]
    for mode_name, step in zip(mode_names, (modes.loadings * score_stds).T, strict=True):
        frames = [
            _Frame(f"{mode_name}, {distance:+.1f} SD", mean_shape + distance * step)
            for distance in np.linspace(-_MODE_EXTENT_SDS, _MODE_EXTENT_SDS, _FRAME_COUNT)
        ]
        stem = mode_name.replace(" ", "")
        _add_deformed_templates(
            builder, template, stem, {f"{stem}_minus": frames[0], f"{stem}_plus": frames[-1]}, frames
        )
    variance_table = pd.DataFrame({"mode": mode_names, "percent": 100 * modes.explained_variance_ratio})
    builder.add_table("modes", variance_table, "Each mode's share of the variance in shape.")
    builder.add_table("scores", cohort.prepend_ids(pd.DataFrame(modes.scores / score_stds, columns=mode_names)))
    builder.add_summary(
        f"The first {len(mode_names)} modes hold {modes.explained_variance_ratio.sum():.0%} of the variance in shape "
        f"among {len(cohort)} people, adjusting for {cohort.format_adjustments()}."
    )
    method = (
        "Modes of shape were the principal components of the initial velocities under the registration's metric. "
        f"The template was shot {_MODE_EXTENT_SDS} SDs each way along each."
    )
    return builder.finish(options, method=method, statistics={"shares": modes.explained_variance_ratio})


def _add_deformed_templates(
    builder: ResultBuilder, template: Template, name: str, keyframes: Mapping[str, _Frame], frames: Sequence[_Frame]
) -> None:
    """Add the maps and a figure of `keyframes`, which are keyed by file suffix, and an animation of `frames`."""
    t1_images, log_jacobians = {}, []
    for suffix, frame in keyframes.items():
        deformed, jacobian = deform_template(template, frame.shape)
        if jacobian.values.min() <= 0:
            raise MegamorphError(
                f"The deformation of the template folds before it reaches {frame.caption}. Choose a value closer to "
                "the cohort's."
            )
        t1_images[frame.caption] = deformed.get_channel(_T1_CHANNEL)
        log_jacobians.append(np.log2(jacobian.values))
        images = {channel: deformed.get_channel(index) for index, channel in enumerate((*TISSUES, "t1"))}
        builder.add_maps(suffix, images | {"jacobian": jacobian})
    captions = list(t1_images)
    builder.add_figure(f"{name}.png", plot_brain_rows(t1_images), f"The template at {' and at '.join(captions)}.")
    frame_images = [deform_template(template, frame.shape)[0].get_channel(_T1_CHANNEL) for frame in frames]
    gif = render_brain_animation(frame_images, [frame.caption for frame in frames])
    builder.add_figure(f"{name}.gif", gif, "The way between them.")

    start_caption, start_log_jacobian = (captions[0], log_jacobians[0]) if len(keyframes) > 1 else ("the template", 0)
    is_intracranial = template.maps.values[..., : len(TISSUES)].sum(axis=-1) > 0.5
    change = (log_jacobians[-1] - start_log_jacobian) * is_intracranial
    threshold = np.quantile(np.abs(change[change != 0]), _DISPLAYED_CHANGE_QUANTILE)
    builder.add_overlay(
        f"{name}_volume",
        {"volume": Volume(change * (np.abs(change) > threshold), template.grid)},
        f"Where volume changes most from {start_caption} to {captions[-1]}.",
        unit="doublings",
    )
