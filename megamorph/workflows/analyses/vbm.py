"""`vbm`: a general linear model at every voxel, corrected by resampling."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from megamorph.anatomy.features.registry import find_feature_spec, strip_fwhm_suffix
from megamorph.stats.glm.design import Contrast
from megamorph.stats.glm.formula import INTERCEPT_NAME, format_term
from megamorph.stats.glm.inference import PermutationTestResult, run_permutation_test
from megamorph.stats.glm.linear_test import ContrastTest
from megamorph.workflows.analyses.cohort_maps import CohortMaps, select_cohort_maps
from megamorph.workflows.analyses.options import VbmOptions
from megamorph.workflows.analyses.results import AnalysisResult, ResultBuilder, check_destinations
from megamorph.workflows.analyses.vbm_design import Hypothesis, VbmDesign, build_vbm_design, parse_hypothesis
from megamorph.workflows.cohort.persistence import retry_on_study_conflict
from megamorph.workflows.cohort.record import format_covariates
from megamorph.workflows.cohort.rules import VOXELWISE_RULES
from megamorph.workflows.cohort.user_table import join_user_table
from megamorph.workflows.context import StudyContext

_ALPHA = 0.05
_MAX_CLUSTERS = 100
_MAX_PEAKS_PER_CLUSTER = 6
_MIN_PEAK_DISTANCE_MM = 16
# The name of each multiple-comparison correction in file names, columns and JSON.
_CORRECTION_KEYS = {"voxel": "fwe", "cluster": "cluster", "tfce": "tfce", "fdr": "fdr", "uncorrected": "uncorrected"}
_SECONDARY_CORRECTIONS = {"cluster": "cluster mass", "tfce": "TFCE", "fdr": "the false discovery rate"}


@retry_on_study_conflict
def run_vbm(context: StudyContext, options: VbmOptions) -> AnalysisResult:
    """Test a column, or a contrast of a formula's terms, at every voxel."""
    check_destinations(context, options)
    hypothesis = parse_hypothesis(join_user_table(context.read_snapshot(), options.table).frame, options)
    with context.open_executor() as executor:
        maps = select_cohort_maps(
            context,
            executor,
            options,
            VOXELWISE_RULES,
            required_columns=hypothesis.columns,
            targets=hypothesis.tested_columns,
            pass_count=options.permutations / 2,
            dominant_tissue_only=True,
        ).with_atlas(options.atlas)
        design = build_vbm_design(maps.cohort, hypothesis, options)
        feature_spec = find_feature_spec(maps.feature_name)
        if feature_spec and feature_spec.is_vector_field and not options.tissues:
            maps = _group_vector_components(maps)
        tests = run_permutation_test(
            maps.matrix,
            design.make_test(maps.cohort.group_indices, maps.matrix.vector_size),
            maps.masker.neighbor_indices if maps.masker.is_spatial else None,
            permutations=options.permutations,
            cluster_p=options.cluster_p,
            tfce=options.tfce,
            alternative=_make_test_without_head_size(maps, hypothesis, options),
        )

    contrast = design.contrast
    builder = ResultBuilder(maps, "vbm", maps.format_title(f"Morphometry of {_format_contrast(contrast)}", options))
    builder.result.min_group_size = design.min_group_size
    _add_statistic_maps(builder, maps, tests, contrast)
    _add_statistic_table(builder, maps, tests, contrast)
    subject = "The mean" if contrast.name == INTERCEPT_NAME else f"The effect of {contrast.name}"
    relation = "adjusting for" if hypothesis.target else "in a model of"
    other_columns = format_covariates([column for column in design.model.columns if column != hypothesis.target])
    builder.add_summary(
        f"{subject} was tested in {len(maps.cohort)} people, {relation} {other_columns}.",
        _summarize_voxel_correction(maps, tests),
        _summarize_other_corrections(tests),
    )
    statistics = {
        "contrast": contrast.name,
        "degrees_of_freedom": tests.test.degrees_of_freedom,
        "tested": len(tests.statistic),
        "significant": {_CORRECTION_KEYS[name]: int((p <= _ALPHA).sum()) for name, p in tests.p_values.items()},
    }
    return builder.finish(
        options,
        method=_format_method(maps, design, options),
        statistics=statistics,
    )


def _make_test_without_head_size(
    maps: CohortMaps, hypothesis: Hypothesis, options: VbmOptions
) -> tuple[np.ndarray, ContrastTest] | None:
    """Return the columns of a mixed set of measures that do not scale with head size, and their test."""
    cohort, covariates = maps.cohort, maps.cohort.covariates
    if (is_volume_like := cohort.volume_like_masks.get(maps.feature_name)) is None:
        return None
    confounds = [column for column in covariates.confounds if column != covariates.head_size]
    design = build_vbm_design(replace(cohort, covariates=replace(covariates, confounds=confounds)), hypothesis, options)
    return ~is_volume_like[maps.matrix.column_indices], design.make_test(cohort.group_indices)


def _group_vector_components(maps: CohortMaps) -> CohortMaps:
    """Treat the three columns of each voxel as one vector. Voxels that lack a component are dropped."""
    is_complete = np.bincount(maps.masker.voxel_indices)[maps.masker.voxel_indices] == 3
    masker = maps.masker.select_columns(is_complete & (maps.masker.channel_indices == 0))
    return replace(
        maps,
        matrix=replace(maps.matrix.select_columns(is_complete), vector_size=3),
        masker=replace(masker, channel_names=[strip_fwhm_suffix(maps.feature_name)]),
    )


def _format_contrast(contrast: Contrast) -> str:
    """Return the contrast's name, with "group[AD] - group[control]" as "group, AD less control"."""
    return re.sub(r"^([^\[]+)\[([^\]]*)\] - \1\[([^\]]*)\]$", r"\1, \2 less \3", contrast.name)


def _compute_effect_sizes(tests: PermutationTestResult, contrast: Contrast) -> dict[str, np.ndarray]:
    """Return the test statistic, and then the effect sizes, by name."""
    if not tests.test.is_t_test:
        return {"F": tests.statistic, "eta2": tests.partial_eta_squared}
    effect_sizes = {
        "t": tests.statistic,
        "effect": tests.effect,
        "r": np.sign(tests.statistic) * np.sqrt(tests.partial_eta_squared),
    }
    if contrast.is_group_difference:
        effect_sizes["d"] = tests.effect / np.where(tests.residual_std > 0, tests.residual_std, np.inf)
    return effect_sizes


def _add_statistic_maps(
    builder: ResultBuilder, maps: CohortMaps, tests: PermutationTestResult, contrast: Contrast
) -> None:
    masker, symbol = maps.masker, "t" if tests.test.is_t_test else "F"
    for name, values in _compute_effect_sizes(tests, contrast).items():
        builder.add_maps(name, masker.to_images(values))
    for correction, p_values in tests.p_values.items():
        key = _CORRECTION_KEYS[correction]
        builder.add_maps(f"p_{key}", masker.to_images(p_values, fill_value=1))
        if correction != "uncorrected":
            builder.add_maps(f"{symbol}_{key}", masker.to_images(tests.statistic * (p_values <= _ALPHA)))
    if "tfce" in tests.p_values:
        builder.add_maps("tfce", masker.to_images(tests.clusters.tfce))
    for correction, phrase in (("voxel", "voxel by voxel"), ("tfce", "by TFCE")):
        if correction in tests.p_values and (is_significant := tests.p_values[correction] <= _ALPHA).any():
            builder.add_overlay(
                f"{symbol}_{_CORRECTION_KEYS[correction]}",
                masker.to_images(tests.statistic * is_significant),
                f"{symbol} for {contrast.name}, where the family-wise p {phrase} is at most {_ALPHA}.",
                unit=symbol,
            )
    caption = f"{symbol} for {contrast.name}, with no threshold."
    builder.add_overlay(symbol, masker.to_images(tests.statistic), caption, unit=symbol)


def _add_statistic_table(
    builder: ResultBuilder, maps: CohortMaps, tests: PermutationTestResult, contrast: Contrast
) -> None:
    """Add a table of the peaks of images, or of all measures."""
    masker = maps.masker
    column_indices = (
        _find_peaks(maps, tests) if masker.is_spatial else np.argsort(-np.abs(tests.statistic), kind="stable")
    )
    statistics = _compute_effect_sizes(tests, contrast)
    statistics |= {f"p_{_CORRECTION_KEYS[correction]}": p_values for correction, p_values in tests.p_values.items()}
    selected = pd.DataFrame({name: values[column_indices] for name, values in statistics.items()})
    table = pd.concat([maps.locate_columns(column_indices), selected], axis=1)
    if not masker.is_spatial:
        builder.add_table("measures", table, "Each measure, the strongest first.")
        return
    peak_labels = tests.clusters.labels[column_indices]
    cluster_extents = np.bincount(tests.clusters.labels, masker.compute_extents())[peak_labels]
    table.insert(0, "cluster", peak_labels)
    table.insert(1, masker.extent_unit, np.where(peak_labels > 0, cluster_extents, np.nan).round(3))
    space = "MNI coordinates" if maps.feature_set.is_on_template else "the maps' own coordinates"
    builder.add_table("peaks", table, f"Peaks that survive any of the corrections, in {space}.")


def _find_peaks(maps: CohortMaps, tests: PermutationTestResult) -> np.ndarray:
    """Return the columns of the highest well-separated significant maxima in each cluster.

    A maximum below the cluster-forming threshold is included only if it is significant by itself.
    """
    min_corrected_p = np.min([p for correction, p in tests.p_values.items() if correction != "uncorrected"], axis=0)
    labels, coordinates = tests.clusters.labels, maps.masker.get_world_coordinates()
    is_reportable = (min_corrected_p <= _ALPHA) & ((labels > 0) | (tests.p_values["voxel"] <= _ALPHA))
    maxima = maps.masker.find_local_maxima(np.abs(tests.statistic))
    maxima = maxima[is_reportable[maxima]]
    peaks: list[int] = []
    for label in np.unique(labels[maxima])[:_MAX_CLUSTERS]:
        candidates = maxima[labels[maxima] == label]
        for _ in range(_MAX_PEAKS_PER_CLUSTER):
            peaks += candidates[:1].tolist()
            distances = np.linalg.norm(coordinates[candidates] - coordinates[peaks[-1]], axis=1)
            candidates = candidates[distances > _MIN_PEAK_DISTANCE_MM]
    return np.array(peaks, int)


def _summarize_voxel_correction(maps: CohortMaps, tests: PermutationTestResult) -> str:
    """Return a sentence on how much of each channel is significant at the voxelwise family-wise error rate."""
    masker, is_significant = maps.masker, tests.p_values["voxel"] <= _ALPHA

    def format_extent(mask: np.ndarray) -> str:
        if not masker.is_spatial:
            return f"{mask.sum():,} measures"
        if masker.grid and min(masker.grid.shape) == 1:  # A single slice has no meaningful volume.
            return f"{mask.sum():,} voxels"
        return f"{masker.compute_extents()[mask].sum():,.1f} {masker.extent_unit}"

    if tests.test.is_t_test:
        directions = {
            "negative": is_significant & (tests.statistic < 0),
            "positive": is_significant & (tests.statistic > 0),
        }
    else:
        directions = {"present": is_significant}
    findings = [
        f"{direction} in {format_extent(mask)} of {channel}"
        for channel, channel_mask in maps.masker.get_channel_masks().items()
        for direction, direction_mask in directions.items()
        if (mask := channel_mask & direction_mask).any()
    ]
    if not findings:
        return f"Nothing is significant by itself at a family-wise error of {_ALPHA:.0%}."
    return f"At a family-wise error of {_ALPHA:.0%}, it is {'; '.join(findings)}."


def _summarize_other_corrections(tests: PermutationTestResult) -> str:
    fractions = [
        f"{np.mean(tests.p_values[correction] <= _ALPHA):.1%} by {name}"
        for correction, name in _SECONDARY_CORRECTIONS.items()
        if correction in tests.p_values
    ]
    return f"Of all that was tested, these shares pass the other corrections: {'; '.join(fractions)}."


def _format_method(maps: CohortMaps, design: VbmDesign, options: VbmOptions) -> str:
    splines = f", with natural splines for {format_covariates(design.spline_columns)}" if design.spline_columns else ""
    unit = "person" if maps.cohort.families is None else "family"
    method = (
        f"A general linear model with the terms {', '.join(map(format_term, design.model.terms))} was fitted to "
        f"{maps.feature_name} in {len(maps.cohort)} people{splines}. The contrast {design.contrast.name} was divided "
        "by a heteroscedasticity-consistent standard error, moderated across the maps by empirical Bayes, and tested "
        f"by {options.permutations:,} wild bootstrap resamples of each {unit}'s score. Tests were two-sided, and were "
        "corrected over all of the maps."
    )
    if (feature_spec := find_feature_spec(maps.feature_name)) and feature_spec.is_tissue_fraction:
        method += " Each tissue was tested only where it made up more than half of the cohort's mean."
        if feature_spec.measures_volume:
            method += " Grey and white matter also had to exceed twice the mean of CSF."
    if maps.feature_set.get_vertex_layout():
        method += f" The values were at {len(maps.masker):,} vertices, and clusters followed the edges of their mesh."
    if maps.masker.is_spatial:
        method += f" Clusters were formed at p < {options.cluster_p:g} and weighed by their mass."
        if options.tfce:
            method += " Threshold-free cluster enhancement had E = 0.5 and H = 2 (Smith and Nichols 2009)."
    return method
