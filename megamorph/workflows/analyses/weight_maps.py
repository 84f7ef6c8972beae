"""`weights`: maps of a linear model's weights and activation patterns, with their stability over folds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from megamorph.anatomy.features.registry import strip_fwhm_suffix
from megamorph.exceptions import MegamorphError
from megamorph.learn.experiment import Experiment
from megamorph.learn.inference.predictor import Predictor
from megamorph.learn.inference.training import fit_predictor
from megamorph.learn.model_selection.schemes import CrossValidationScheme
from megamorph.learn.models.registry import get_model_spec
from megamorph.pipeline.feature_source import make_fit_executor
from megamorph.stats.regional.learner import RegionalScorer
from megamorph.workflows.analyses.activation_patterns import LinearPatterns, compute_patterns, get_training_maps
from megamorph.workflows.analyses.atlas import find_nearest_labels
from megamorph.workflows.analyses.cohort_maps import DEFAULT_FWHM_SUFFIX, CohortMaps
from megamorph.workflows.analyses.options import WeightMapOptions
from megamorph.workflows.analyses.results import AnalysisResult, ResultBuilder, check_destinations
from megamorph.workflows.cohort.naming import append_where_clause
from megamorph.workflows.cohort.persistence import retry_on_study_conflict
from megamorph.workflows.context import StudyContext
from megamorph.workflows.prediction.fit import validate_model
from megamorph.workflows.prediction.options import FitOptions
from megamorph.workflows.prediction.results import Fit

# The displayed pattern is at least this many standard errors, and this fraction of its channel's maximum.
_MIN_STABILITY = 3
_MIN_PATTERN_FRACTION = 0.2
_DISPLAYED_WEIGHT_QUANTILE = 0.95


@dataclass(frozen=True)
class _Output:
    """One score of a model. `class_name` is empty unless the model has one score for each class."""

    index: int
    class_name: str
    description: str

    @property
    def suffix(self) -> str:
        return f"_{self.class_name}" if self.class_name else ""


@retry_on_study_conflict
def map_weights(context: StudyContext, options: WeightMapOptions) -> AnalysisResult:
    """Fit a linear model as `fit` does, and map its weights, its activation patterns and any regions."""
    check_destinations(context, options)
    if alternative := get_model_spec(options.model).weights_alternative:
        raise MegamorphError(f"`model={options.model!r}` has regions but no weights. Map them with `{alternative}`.")
    fit_options = FitOptions(
        options.target,
        model=options.model,
        features=options.features,
        mask=options.mask,
        folds=options.folds,
        test=options.test,
    ).with_cohort_options(options)
    with context.open_executor() as executor:
        fit = validate_model(context, fit_options)
        feature_maps = {name: get_training_maps(context, fit, name) for name in fit.experiment.source.names}
        feature_maps = {
            name: maps.with_atlas(options.atlas) if maps.masker.is_spatial else maps
            for name, maps in feature_maps.items()
        }
        training_sets = [
            (fit.evaluation.training_indices, fit.evaluation.predictor),
            *((rows, None) for rows in _list_fold_rows(fit)),
        ]
        final, *folds = make_fit_executor(executor, fit.experiment.source).map(
            partial(_train_and_compute_patterns, fit.experiment), training_sets, "map weights"
        )

    variance_fractions = {name: float(final.compute_contributions(name).sum(axis=0).mean()) for name in feature_maps}
    displayed = _choose_displayed_maps(feature_maps, variance_fractions)
    feature_names = ", ".join(feature_maps) if len(feature_maps) < 3 else "all features"
    title = f"What the {options.model} model of {fit.summary['target']} sees in {feature_names}"
    builder = ResultBuilder(displayed, "weights", append_where_clause(title, options))
    outputs = _list_outputs(fit)

    relevance_tables, measure_tables = [], []
    for name, maps in feature_maps.items():
        for output in outputs:
            statistics = _compute_column_statistics(final, folds, name, output.index)
            contributions = np.array([each.compute_contributions(name)[:, output.index] for each in (final, *folds)])
            relevance_tables.append(_sum_contributions(maps, contributions, output))
            if not maps.masker.is_spatial:
                table = maps.locate_columns(np.arange(len(maps.masker)))
                table = table.assign(**statistics, percent=100 * contributions[0])
                measure_tables.append(table.assign(**{"class": output.class_name}) if output.class_name else table)
            prefix = "" if len(feature_maps) == 1 else f"{name}_"
            for statistic, values in statistics.items():
                images = {prefix + channel: image for channel, image in maps.masker.to_images(values).items()}
                builder.add_maps(statistic + output.suffix, images)
            if maps is displayed:
                _add_overlays(builder, maps, statistics, output)
    _add_relevance_tables(
        builder, pd.concat(relevance_tables), by_region=any(maps.atlas for maps in feature_maps.values())
    )
    if measure_tables:
        table = pd.concat(measure_tables).sort_values("percent", ascending=False)
        builder.add_table("measures", table, "Each measure, the most relevant first.")
    if "regions" in fit.evaluation.details:
        _add_model_regions(builder, displayed, fit, outputs)
    builder.add_table("scores", fit.predictions.drop(columns=["weight", "baseline"], errors="ignore"))
    builder.add_summary(*_summarize_patterns(fit, variance_fractions, final.unexplained_fraction))
    return builder.finish(
        options,
        method=_format_method(displayed, options.model, len(folds)),
        statistics={
            "metrics": fit.metrics,
            "shares": variance_fractions,
            "nonlinear_share": final.unexplained_fraction,
        },
    )


def _list_fold_rows(fit: Fit) -> list[np.ndarray]:
    """Return the training rows of each fold."""
    task, splits = fit.experiment.task, fit.evaluation.splits
    if task.test_mask is not None:  # A test set is a single split, so the folds are made here, and exclude it.
        splits = CrossValidationScheme().make_splits(replace(task, test_mask=None))
    return [train_rows[np.isin(train_rows, fit.evaluation.training_indices)] for train_rows, _ in splits]


def _train_and_compute_patterns(experiment: Experiment, item: tuple[np.ndarray, Predictor | None]) -> LinearPatterns:
    """Return the patterns in some rows, of the given predictor or else of one that is trained on those rows."""
    row_indices, predictor = item
    return compute_patterns(experiment, predictor or fit_predictor(experiment, row_indices).predictor, row_indices)


def _list_outputs(fit: Fit) -> list[_Output]:
    target = fit.experiment.task.target
    if len(target.classes) > 2:
        return [_Output(index, name, name) for index, name in enumerate(target.classes)]
    return [_Output(0, "", target.classes[1] if target.classes else target.name)]


def _choose_displayed_maps(
    feature_maps: Mapping[str, CohortMaps], variance_fractions: Mapping[str, float]
) -> CohortMaps:
    """Prefer modulated tissue maps, which are the easiest to interpret. Every set's pattern is equally valid."""

    def rank_feature(name: str) -> tuple[bool, bool, float]:
        return strip_fwhm_suffix(name) == "modulated", name.endswith(DEFAULT_FWHM_SUFFIX), variance_fractions[name]

    image_names = [name for name, maps in feature_maps.items() if maps.masker.is_spatial]
    return feature_maps[max(image_names or feature_maps, key=rank_feature)]


def _compute_column_statistics(
    final: LinearPatterns, folds: Sequence[LinearPatterns], name: str, output_index: int
) -> dict[str, np.ndarray]:
    """Return the final model's weights and pattern for one feature set and output, with their stability."""
    fold_weights, fold_patterns = [], []
    for fold in folds:
        # Rescaling keeps a different calibration from counting as instability.
        scale = final.score_stds[output_index] / max(fold.score_stds[output_index], 1e-30)
        fold_weights.append(fold.weights[name][:, output_index] * scale)
        fold_patterns.append(fold.patterns[name][:, output_index] / max(scale, 1e-30))
    weights, pattern = final.weights[name][:, output_index], final.patterns[name][:, output_index]
    return {
        "weights": weights,
        "weights_stability": _compute_stability(weights, np.array(fold_weights)),
        "pattern": pattern,
        "pattern_stability": _compute_stability(pattern, np.array(fold_patterns)),
    }


def _compute_stability(values: np.ndarray, fold_values: np.ndarray) -> np.ndarray:
    """Return each value over its jackknife standard error. The plain SD is too small, because folds share rows."""
    standard_error = fold_values.std(axis=0) * np.sqrt(len(fold_values) - 1)
    stability: np.ndarray = np.divide(values, standard_error, out=np.zeros_like(values), where=standard_error > 0)
    return stability


def _sum_contributions(maps: CohortMaps, contributions: np.ndarray, output: _Output) -> pd.DataFrame:
    """Return percentages by class, feature set, channel and region. Column 0 is the final model, and the rest folds."""
    masker, atlas = maps.masker, maps.atlas
    table = pd.DataFrame(100 * contributions.T.astype(float))
    table["class"] = output.class_name
    table["features"] = maps.feature_name
    table["map"] = np.take(masker.channel_names, masker.channel_indices)
    table["region"] = atlas.get_region_names(find_nearest_labels(atlas, masker)) if atlas else ""
    return table.groupby(["class", "features", "map", "region"]).sum()


def _add_relevance_tables(builder: ResultBuilder, percentages: pd.DataFrame, *, by_region: bool) -> None:
    caption = "share of the variance of the model's score, and its range over folds."
    builder.add_table("relevance", _tabulate_relevance(percentages, ["features", "map"]), f"Each map's {caption}")
    if by_region:
        table = _tabulate_relevance(percentages, ["region"]).replace({"region": {"": "in no region"}})
        builder.add_table("regional_relevance", table, f"Each region's {caption}")


def _tabulate_relevance(percentages: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    has_several_classes = percentages.index.get_level_values("class").nunique() > 1
    totals = percentages.groupby(["class", *keys] if has_several_classes else keys).sum()
    folds = totals.iloc[:, 1:]
    table = pd.DataFrame({"percent": totals[0], "least": folds.min(axis=1), "most": folds.max(axis=1)})
    return table.sort_values("percent", ascending=False, kind="stable").reset_index()


def _add_overlays(
    builder: ResultBuilder, maps: CohortMaps, statistics: Mapping[str, np.ndarray], output: _Output
) -> None:
    stable_pattern = statistics["pattern"] * (np.abs(statistics["pattern_stability"]) > _MIN_STABILITY)
    builder.add_overlay(
        f"pattern{output.suffix}",
        maps.masker.to_images(maps.masker.apply_relative_threshold(stable_pattern, _MIN_PATTERN_FRACTION)),
        f"The change in {maps.feature_name} for each unit of the score for {output.description}, where it is large "
        "and stable over folds.",
        unit="for each unit of score",
    )
    magnitudes = np.abs(statistics["weights"])
    largest_weights = statistics["weights"] * (magnitudes >= np.quantile(magnitudes, _DISPLAYED_WEIGHT_QUANTILE))
    if largest_weights.any():
        caption = f"The largest twentieth of the weights on {maps.feature_name}."
        builder.add_overlay(f"weights{output.suffix}", maps.masker.to_images(largest_weights), caption, unit="weight")


def _add_model_regions(builder: ResultBuilder, maps: CohortMaps, fit: Fit, outputs: Sequence[_Output]) -> None:
    """Add the table and the label map of the regions that a regional model found."""
    scorer, details = fit.evaluation.predictor.scorer, fit.evaluation.details
    assert isinstance(scorer, RegionalScorer)
    for output in outputs:
        name = f"regions{output.suffix}"
        regions = details["regions"][details["regions"]["output"] == output.index].reset_index(drop=True)
        locations = maps.locate_columns(regions["summit"].to_numpy(int))
        table = pd.concat([regions["region"], locations, regions[["voxels", "r", "weight"]]], axis=1)
        builder.add_table(name, table, "The regions, with each one's correlation with the target and its weight.")
        labels = np.zeros(len(maps.masker), int)
        labels[scorer.column_indices] = details["labels"][:, output.index]
        images = maps.masker.to_images(labels)
        builder.add_maps(name, images)
        builder.add_overlay(name, images, "The regions that the model uses.", unit=None)


def _summarize_patterns(fit: Fit, variance_fractions: Mapping[str, float], unexplained_fraction: float) -> list[str]:
    sentences = [
        fit.summary["verdict"] + ("" if fit.summary["signal"] else " So these maps may show only noise."),
        "The activation pattern shows where brains differ as the score rises. The weights also cancel noise, and are "
        "no map of the effect.",
    ]
    if unexplained_fraction:
        sentences.append(
            "The model is not linear, so each weight is its mean slope over the training scans. The weights leave "
            f"{unexplained_fraction:.0%} of the score's variance unexplained, and the shares need not add up to 100%."
        )
    if len(variance_fractions) > 1:
        name, fraction = max(variance_fractions.items(), key=lambda item: item[1])
        sentences.append(f"{name} carries the largest part of the score, {fraction:.0%} of its variance.")
    return sentences


def _format_method(maps: CohortMaps, model: str, fold_count: int) -> str:
    method = (
        f"The {model} model's weights were turned into activation patterns (Haufe et al. 2014), adjusting for "
        f"{maps.cohort.format_adjustments()}. Stability is each value over its jackknife standard error across "
        f"{fold_count} folds."
    )
    if region_method := get_model_spec(model).region_method:
        method += f" {region_method} found its regions inside each fold."
    return method
