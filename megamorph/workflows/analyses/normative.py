"""`normative`: norms fitted on the controls, and the z-maps and centiles of every scan."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from megamorph._utils.disclosure import is_small_group
from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import AGE_ALIASES, check_column, find_column_by_alias
from megamorph.learn.data.categorical import format_levels
from megamorph.learn.preprocessing.design_matrix import DesignEncoder
from megamorph.report.plotting.analyses import plot_z_scores
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.normative.model import (
    EXTREME_Z,
    NormativeModel,
    build_region_matrix,
    compute_covariate_ranges,
    get_range_violations,
)
from megamorph.stats.normative.regression import MIN_CONTROLS_PER_SITE, MIN_NORMATIVE_CONTROLS, NormativeRegression
from megamorph.workflows.analyses.cohort_maps import CohortMaps, select_cohort_maps
from megamorph.workflows.analyses.normative_scoring import CohortScores, NormativeGroups, score_cohort
from megamorph.workflows.analyses.options import NormativeOptions
from megamorph.workflows.analyses.results import (
    AnalysisResult,
    ResultBuilder,
    check_destinations,
    protect_participant_maps,
)
from megamorph.workflows.cohort.controls import find_control_group
from megamorph.workflows.cohort.head_size import find_head_size_exclusion
from megamorph.workflows.cohort.persistence import retry_on_study_conflict
from megamorph.workflows.cohort.record import Cohort
from megamorph.workflows.cohort.rows import find_undecidable_rows
from megamorph.workflows.cohort.rules import NORMATIVE_RULES
from megamorph.workflows.cohort.visits import find_first_visits, get_participant_keys
from megamorph.workflows.context import StudyContext

_MIN_REGION_VOXELS = 3
# A table with at most this many measures gets a centile for each.
_MAX_MEASURE_REGIONS = 2000
_MOST_DEVIANT_TABLE_SHAPE = (30, 11)
_PLOTTED_REGION_COUNT = 3
# The overlay shows the voxels that are extreme in at least this fraction, and this number, of the patients.
_MIN_EXTREME_FRACTION = 0.15
_MIN_EXTREME_COUNT = 3


@retry_on_study_conflict
def fit_normative_model(context: StudyContext, options: NormativeOptions) -> AnalysisResult:
    """Model the controls by age, sex and site, and score every scan."""
    check_destinations(context, options, options.save)
    with context.open_executor() as executor:
        maps = select_cohort_maps(context, executor, options, NORMATIVE_RULES, pass_count=150).with_atlas(options.atlas)
        groups, messages = _assign_groups(maps.cohort, options)
        model = _fit_norms(maps, groups.fitted_rows)
        violations = get_range_violations(model.covariate_ranges, maps.cohort.table)
        is_without_norms = model.find_sites_without_norms()[maps.cohort.site_indices]
        violations[is_without_norms] = "site has no controls, and there are too few other sites to borrow from"
        messages += _describe_small_sites(model)
        if len(violations := violations[violations != ""]):
            reason_counts = violations.value_counts().items()
            messages += [f"{count} scans were not scored, as their {reason}." for reason, count in reason_counts]
            maps, groups = _exclude_scans(maps, groups, violations)
        with protect_participant_maps(context, options, "z"):
            scores = score_cohort(maps, model, groups, options.out)

    cohort, is_control = maps.cohort, groups.is_control
    builder = ResultBuilder(maps, "normative", maps.format_title("Normative model", options))
    builder.result.participant_map_paths = scores.paths
    _add_scan_tables(builder, cohort, model, scores, is_control)
    _add_z_score_plot(builder, cohort, model, scores, is_control)
    has_few_patients = is_small_group(get_participant_keys(cohort.table[groups.is_patient]).nunique())
    if groups.is_patient.any():
        _add_patient_results(builder, maps, model, scores, groups.is_patient, is_private=has_few_patients)

    control_count, adjustments = len(groups.fitted_rows), cohort.format_adjustments()
    z_mean, z_mean_square = scores.control_sums[:2].mean(axis=1) / is_control.sum()
    z_std = np.sqrt(z_mean_square - z_mean**2)
    percent_extreme = scores.summaries[["percent_low", "percent_high"]].sum(axis=1)
    rounded_mean = round(z_mean, 2) + 0  # Adding 0 turns -0.0 into 0.0.
    builder.add_summary(
        f"Norms were made from {control_count} controls, by {adjustments}, and {len(cohort)} scans were scored.",
        f"Each left out in turn, the controls' z-scores have a mean of {rounded_mean:.2f} and an SD of {z_std:.2f}, "
        f"and {percent_extreme[is_control].mean():.1f}% lie beyond {EXTREME_Z} either way, where 5% should.",
    )
    if not has_few_patients:
        patient_percent = percent_extreme[groups.is_patient].mean()
        builder.add_summary(f"In the {groups.is_patient.sum()} other scans, {patient_percent:.1f}% do.")
    method = (
        f"A normative model of {maps.feature_name} regressed each value on {adjustments} in {control_count} "
        "controls, after a Box-Cox transform, with natural splines for measurements, and a mean and a shrunken "
        "variance for each site. z-scores came from the predictive t distribution. A control's came from the means and "
        "variances without that person."
    )
    if model.region_regression.tail_transform:
        method += (
            " The log variance was linear in the same terms, and the z-scores of measures and regions passed through a "
            "sinh-arcsinh transform (Jones and Pewsey 2009)."
        )
    return builder.finish(
        options,
        method=method,
        statistics={"controls": control_count, "control_mean": z_mean, "control_sd": z_std},
        messages=messages,
        model_content=model.drop_small_site_statistics(),
        model_location=options.save,
    )


def _assign_groups(cohort: Cohort, options: NormativeOptions) -> tuple[NormativeGroups, list[str]]:
    """Return the groups, and sentences on how they were chosen. A scan of unknown group is in neither."""
    table, controls = cohort.table, find_control_group(cohort, options, options.target)
    is_control, messages = controls.mask, list(controls.messages)
    if is_control is None:
        if options.target is not None and check_column(table, options.target) not in cohort.covariates.confounds:
            raise MegamorphError(
                f"The `target` {options.target!r} has no classes that identify the controls. Use `controls`, or put "
                "the column in `confounds`."
            )
        is_control = np.ones(len(table), bool)
        messages.append("No controls were named, so everyone is one.")
    is_patient = ~is_control
    if options.controls is not None:
        is_patient &= ~find_undecidable_rows(table, options.controls)
    elif options.target is not None:
        is_patient &= table[check_column(table, options.target)].notna().to_numpy()
    fitted_rows = np.flatnonzero(is_control)[find_first_visits(table[is_control])]
    return NormativeGroups(is_control, is_patient, fitted_rows), messages


def _fit_norms(maps: CohortMaps, fitted_rows: np.ndarray) -> NormativeModel:
    table, site = maps.cohort.table, maps.cohort.covariates.site
    if len(fitted_rows) < MIN_NORMATIVE_CONTROLS:
        raise MegamorphError(
            f"There are too few controls: {len(fitted_rows)}, and norms need {MIN_NORMATIVE_CONTROLS}."
        )
    site_names = np.unique(format_levels(table[site])).tolist() if site else ["training"]
    site_indices = maps.cohort.site_indices[fitted_rows]
    design = DesignEncoder.fit(table.iloc[fitted_rows], None, maps.cohort.covariates.confounds, pool_small_groups=True)
    covariates = design.transform(table)[fitted_rows, 1:]  # The site means replace the intercept.
    control_matrix, regions = maps.matrix.select_rows(fitted_rows), _define_regions(maps)
    membership = np.array([(column, index) for index, columns in enumerate(regions.values()) for column in columns])
    region_totals = ChunkedMatrix.from_array(
        control_matrix.multiply_by(build_region_matrix(membership, control_matrix.n_columns), "sum regions")
    )
    has_measure_regions, exclusion = (
        _has_measure_regions(maps),
        find_head_size_exclusion(maps.cohort, design, maps.matrix.column_indices),
    )
    if exclusion:
        exclusion = replace(exclusion, term_mask=exclusion.term_mask[1:])
    fit_regression = partial(
        NormativeRegression.fit, covariates=covariates, sites=site_indices, n_sites=len(site_names)
    )
    region_regression = fit_regression(region_totals, exclusion=exclusion if has_measure_regions else None)
    region_regression = region_regression.fit_tails(region_totals, covariates, site_indices)
    return NormativeModel(
        feature_name=maps.feature_name,
        design=design,
        site_column=site,
        sites=site_names,
        column_indices=control_matrix.column_indices,
        voxel_regression=region_regression
        if has_measure_regions
        else fit_regression(control_matrix, exclusion=exclusion),
        region_names=list(regions),
        region_membership=membership,
        region_regression=region_regression,
        covariate_ranges=compute_covariate_ranges(table.iloc[fitted_rows], design, maps.cohort.covariates.head_size),
    )


def _has_measure_regions(maps: CohortMaps) -> bool:
    return bool(maps.feature_set.get_value_names()) and len(maps.masker) <= _MAX_MEASURE_REGIONS


def _describe_small_sites(model: NormativeModel) -> list[str]:
    sizes = model.voxel_regression.site_sizes
    is_borrowing = (sizes < MIN_CONTROLS_PER_SITE) & ~model.find_sites_without_norms()
    names = [f"{model.sites[index]} ({sizes[index]:.0f})" for index in np.flatnonzero(is_borrowing)]
    message = (
        f"Sites with fewer than {MIN_CONTROLS_PER_SITE} controls borrow from the others, and have wider norms: "
        f"{format_list(names)}. A saved model omits their own controls."
    )
    return [message] if names else []


def _define_regions(maps: CohortMaps) -> dict[str, np.ndarray]:
    """Return the columns of each measure of a table, or else of each channel and of its part in each atlas region."""
    if _has_measure_regions(maps):
        names = maps.get_measure_names(np.arange(len(maps.masker)))
        return {name: np.array([index]) for index, name in enumerate(names)}
    regions = {channel: np.flatnonzero(mask) for channel, mask in maps.masker.get_channel_masks().items()}
    for (channel, region), column_indices in maps.get_region_columns().items():
        if len(column_indices) >= _MIN_REGION_VOXELS:
            regions[f"{channel} {region}"] = column_indices
    return regions


def _exclude_scans(maps: CohortMaps, groups: NormativeGroups, reasons: pd.Series) -> tuple[CohortMaps, NormativeGroups]:
    """Drop the scans in the index of `reasons`, none of which the norms were fitted on."""
    cohort = maps.cohort
    row_mask = ~cohort.table.index.isin(reasons.index)
    excluded = cohort.excluded | {str(scan_id): reason for scan_id, reason in reasons.items()}
    cohort = replace(cohort, table=cohort.table[row_mask], excluded=excluded)
    new_row_indices = np.cumsum(row_mask) - 1
    return (
        replace(maps, cohort=cohort, matrix=maps.matrix.select_rows(row_mask)),
        NormativeGroups(groups.is_control[row_mask], groups.is_patient[row_mask], new_row_indices[groups.fitted_rows]),
    )


def _add_scan_tables(
    builder: ResultBuilder, cohort: Cohort, model: NormativeModel, scores: CohortScores, is_control: np.ndarray
) -> None:
    centiles = cohort.prepend_ids(pd.concat([pd.DataFrame({"control": is_control}), scores.summaries], axis=1))
    builder.add_table("centiles", centiles)
    builder.add_table("regional_z", cohort.prepend_ids(pd.DataFrame(scores.regional_z, columns=model.region_names)))
    row_count, column_count = _MOST_DEVIANT_TABLE_SHAPE
    most_deviant = centiles.sort_values("deviation", ascending=False).iloc[:row_count, :column_count]
    if not centiles["session_id"].any():
        most_deviant = most_deviant.drop(columns="session_id")
    builder.add_table("most_unusual", most_deviant, "The scans that are furthest from the norm.", is_private=True)


def _add_z_score_plot(
    builder: ResultBuilder, cohort: Cohort, model: NormativeModel, scores: CohortScores, is_control: np.ndarray
) -> None:
    """Plot the first regions' z-scores against age, or else against the first continuous confound."""
    table = cohort.table
    continuous_columns = [
        column
        for column in cohort.covariates.confounds
        if table[column].nunique() > 2 and table[column].dtype.kind in "iuf"
    ]
    if continuous_columns:
        x_column = min(continuous_columns, key=lambda column: column != find_column_by_alias(table, AGE_ALIASES))
        z_scores = dict(zip(model.region_names[:_PLOTTED_REGION_COUNT], scores.regional_z.T, strict=False))
        figure = plot_z_scores(table[x_column].to_numpy(float), x_column, z_scores, is_control)
        builder.add_figure("z_scores.png", figure, "z-scores, and the band that should hold 95% of the controls.")


def _add_patient_results(
    builder: ResultBuilder,
    maps: CohortMaps,
    model: NormativeModel,
    scores: CohortScores,
    is_patient: np.ndarray,
    *,
    is_private: bool,
) -> None:
    """Add the patients' mean z-score and the percentage of them that are extreme, by region and by voxel."""
    regional_z = scores.regional_z[is_patient]
    table = pd.DataFrame(
        {
            "region": model.region_names,
            "mean_z": regional_z.mean(axis=0),
            "percent_low": 100 * (regional_z < -EXTREME_Z).mean(axis=0),
            "percent_high": 100 * (regional_z > EXTREME_Z).mean(axis=0),
        }
    )
    builder.add_table(
        "regions",
        table.sort_values("mean_z", key=np.abs, ascending=False),
        "Those who are not controls, by region: their mean z, and how many are extreme.",
        is_private=is_private,
    )
    mean_z, _, fraction_low, fraction_high = scores.patient_sums / len(regional_z)
    for name, values in {
        "mean_z": mean_z,
        "percent_low": 100 * fraction_low,
        "percent_high": 100 * fraction_high,
    }.items():
        builder.add_maps(name, maps.masker.to_images(values))
    if not is_private:  # The report must not show the map of a few individuals.
        threshold = max(_MIN_EXTREME_FRACTION, _MIN_EXTREME_COUNT / len(regional_z))
        signed_percent = 100 * np.where(fraction_low > fraction_high, -fraction_low, fraction_high)
        builder.add_overlay(
            "extremes",
            maps.masker.to_images(signed_percent * (np.maximum(fraction_low, fraction_high) >= threshold)),
            "The percentage of those who are not controls whose value is extremely low (blue) or high (red).",
            unit="%",
        )
