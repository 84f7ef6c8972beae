"""`cluster`: subgroups of patients, with their maps, a comparison of their phenotypes, and a model for new scans."""

import numpy as np
import pandas as pd
from scipy import stats

from megamorph._utils.disclosure import MIN_GROUP_SIZE, is_small_group
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import ID_COLUMNS
from megamorph.learn.data.categorical import format_levels
from megamorph.report.plotting.analyses import plot_clusters
from megamorph.stats.clustering.model import ClusterModel, build_assignment_table
from megamorph.stats.clustering.search import MIN_CLUSTERING_CONTROLS, ClusteringResult, ClusterSearch
from megamorph.stats.clustering.validation import MIN_STABILITY
from megamorph.stats.covariates import ICV_COLUMN
from megamorph.workflows.analyses.cohort_maps import CohortMaps, select_cohort_maps
from megamorph.workflows.analyses.options import ClusterOptions
from megamorph.workflows.analyses.results import AnalysisResult, ResultBuilder, check_destinations
from megamorph.workflows.cohort.controls import find_control_group, list_group_columns
from megamorph.workflows.cohort.persistence import retry_on_study_conflict
from megamorph.workflows.cohort.record import Cohort
from megamorph.workflows.cohort.rules import VOXELWISE_RULES
from megamorph.workflows.context import StudyContext

_COVARIATE_BIN_COUNT = 4
# The displayed profile is at least this fraction of its channel's maximum.
_MIN_PROFILE_FRACTION = 0.5
# Limits on the comparison of phenotypes. A large cohort may have one level for every 20 participants.
_MAX_COMPARED_COLUMNS = 200
_MAX_COMPARED_LEVELS = 12
_MIN_VALUES_PER_CLUSTER = 3
_METHOD_DESCRIPTIONS = {
    "kmeans": "k-means",
    "spectral": "spectral clustering",
    "mixture": "a Gaussian mixture with one covariance",
    "hierarchical": "Ward's hierarchical clustering, with the level of pathology (Filipovych et al. 2011)",
    "hydra": "HYDRA (Varol et al. 2017)",
}


@retry_on_study_conflict
def find_subgroups(context: StudyContext, options: ClusterOptions) -> AnalysisResult:
    """Cluster the participants who are not controls, adjusting for age and sex if the study has them."""
    check_destinations(context, options, options.save)
    search = ClusterSearch(options.method, options.most, options.clusters, options.components)
    with context.open_executor() as executor:
        group_columns = list_group_columns(options, options.target)
        maps = select_cohort_maps(
            context, executor, options, VOXELWISE_RULES, required_columns=group_columns, pass_count=100
        )
        cohort = maps.cohort
        controls = find_control_group(cohort, options, options.target)
        if controls.mask is not None and controls.mask.sum() < MIN_CLUSTERING_CONTROLS:
            raise MegamorphError(
                f"There are too few controls: {controls.mask.sum()}, and clustering needs {MIN_CLUSTERING_CONTROLS}."
            )
        is_control = np.zeros(len(cohort), bool) if controls.mask is None else controls.mask
        design = cohort.fit_design(pool_small_groups=True)  # The saved model has the design's coefficients.
        covariates = design.transform(cohort.table)
        if is_control.any() and not is_control.all():
            cohort.check_identifiable("being a control", is_control[:, None].astype(float), covariates)
        clustering = search.fit(maps.matrix, covariates, is_control, _bin_covariates(cohort))

    builder = ResultBuilder(maps, "cluster", maps.format_title(f"Subgroups by {search.method}", options))
    labels = _add_assignments(builder, cohort, clustering, search.method, is_control)
    control_count, *cluster_sizes = np.bincount(labels, minlength=clustering.n_clusters + 1).tolist()
    _add_profiles(builder, maps, clustering, cluster_sizes, has_controls=control_count > 0)
    messages, model = list(controls.messages), None
    if clustering.n_clusters > 1:
        builder.add_table(
            "comparison",
            _compare_phenotypes(cohort.table[~is_control], labels[~is_control]),
            "The clusters compared: mean (SD), or the commonest levels. q is the false discovery rate.",
            is_private=any(map(is_small_group, cluster_sizes)),
        )
    if clustering.n_clusters > 1 and any(map(is_small_group, cluster_sizes)):
        messages.append(
            f"No model is given, as it would describe a cluster of fewer than {MIN_GROUP_SIZE} participants."
        )
    elif clustering.n_clusters > 1:
        model = ClusterModel(
            maps.feature_name,
            search.method,
            design,
            maps.matrix.column_indices,
            clustering.voxel_weights,
            clustering.covariate_weights,
        )
    elif options.save is not None:
        messages.append("No model was saved, as there are no subgroups to assign.")
    builder.add_summary(
        *_summarize_clusters(clustering, cluster_sizes, control_count),
        f"The maps were adjusted for {cohort.format_adjustments()}.",
    )
    return builder.finish(
        options,
        method=_format_method(maps, search, clustering),
        statistics={"clusters": clustering.n_clusters, "sizes": cluster_sizes, "controls": control_count},
        messages=messages,
        model_content=model,
        model_location=options.save,
    )


def _bin_covariates(cohort: Cohort) -> dict[str, np.ndarray]:
    """Return the site, each confound and head size as group indices. Clusters that follow one of them are rejected."""
    table, site = cohort.table, cohort.covariates.site
    groupings = {site: cohort.site_indices} if site else {}
    if ICV_COLUMN not in table and "icv" in cohort.snapshot.volumes:
        table = table.assign(**{ICV_COLUMN: cohort.snapshot.volumes["icv"]})
    for column in {*cohort.covariates.confounds, *table.columns.intersection([ICV_COLUMN])}:
        values = table[column]
        if pd.api.types.is_numeric_dtype(values) and values.nunique() > _COVARIATE_BIN_COUNT:
            values = pd.qcut(values, _COVARIATE_BIN_COUNT, duplicates="drop")
        groupings[column] = pd.factorize(values, use_na_sentinel=False)[0]
    return dict(sorted(groupings.items()))


def _add_assignments(
    builder: ResultBuilder, cohort: Cohort, clustering: ClusteringResult, method: str, is_control: np.ndarray
) -> np.ndarray:
    """Add the assignments and their stability, and return each row's cluster number, which is 0 for controls."""
    table = build_assignment_table(clustering.scores, method)
    table.loc[is_control, "cluster"] = 0
    if clustering.pathology_level is not None:
        table["level_of_pathology"] = clustering.pathology_level
    labels, validation = table["cluster"].to_numpy(), clustering.validation_table
    builder.add_table("clusters", cohort.prepend_ids(table))
    builder.add_table("stability", validation, "Each number of clusters, and what speaks against it.")
    cluster_counts, stabilities = validation["clusters"].to_numpy(), validation["stability"].to_numpy()
    figure = plot_clusters(clustering.component_scores, labels, cluster_counts, stabilities, MIN_STABILITY)
    builder.add_figure("clusters.png", figure, "The cohort's first components, and the stability of each division.")
    return labels


def _add_profiles(
    builder: ResultBuilder,
    maps: CohortMaps,
    clustering: ClusteringResult,
    cluster_sizes: list[int],
    *,
    has_controls: bool,
) -> None:
    """Add each cluster's standardized difference from the controls, or else from the whole cohort."""
    if clustering.n_clusters == 1 and not has_controls:
        return
    reference = "the controls" if has_controls else "the whole cohort"
    for number, (profile, size) in enumerate(zip(clustering.profiles, cluster_sizes, strict=True), 1):
        builder.add_maps(f"cluster{number}", maps.masker.to_images(profile))
        if not is_small_group(size):  # The report must not show the map of a few individuals.
            builder.add_overlay(
                f"cluster{number}",
                maps.masker.to_images(maps.masker.apply_relative_threshold(profile, _MIN_PROFILE_FRACTION)),
                f"Where cluster {number} differs most from {reference}, in SDs. The clusters came from these maps, so "
                "this is no test.",
                unit="SD",
            )
    if not maps.masker.is_spatial:
        table = maps.locate_columns(np.arange(maps.matrix.n_columns))
        table[[f"cluster {index + 1}" for index in range(clustering.n_clusters)]] = clustering.profiles.T
        order = np.argsort(-np.abs(clustering.profiles).max(axis=0), kind="stable")
        caption = f"Each cluster's difference from {reference}, in SDs."
        builder.add_table("profiles", table.iloc[order], caption, is_private=any(map(is_small_group, cluster_sizes)))


def _compare_phenotypes(table: pd.DataFrame, labels: np.ndarray) -> pd.DataFrame:
    """Test each column for a difference between clusters: by Kruskal-Wallis if numeric, or else by chi-squared."""
    cluster_numbers, rows = np.unique(labels), []
    for column in table.columns.drop(ID_COLUMNS)[:_MAX_COMPARED_COLUMNS]:
        values = table[column]
        groups = [values[labels == number].dropna() for number in cluster_numbers]
        if values.nunique() < 2 or min(map(len, groups)) < _MIN_VALUES_PER_CLUSTER:
            continue
        if pd.api.types.is_numeric_dtype(values) and values.nunique() > 2:
            cells = [f"{group.mean():.4g} ({group.std():.2g})" for group in groups]
            p_value = stats.kruskal(*groups).pvalue
        elif values.nunique() <= max(_MAX_COMPARED_LEVELS, len(values) // 20):
            cells = [_format_common_levels(group) for group in groups]
            p_value = stats.chi2_contingency(pd.crosstab(labels, values.to_numpy())).pvalue
        else:
            continue
        rows.append([column, *cells, p_value])
    comparison = pd.DataFrame(rows, columns=["column", *(f"cluster {number}" for number in cluster_numbers), "p"])
    q_values = stats.false_discovery_control(comparison["p"]) if rows else []
    return comparison.assign(q=q_values).sort_values("p", kind="stable")


def _format_common_levels(values: pd.Series) -> str:
    fractions = pd.Series(format_levels(values)).value_counts(normalize=True).head(3)
    return ", ".join(f"{level} {fraction:.0%}" for level, fraction in fractions.items())


def _summarize_clusters(clustering: ClusteringResult, cluster_sizes: list[int], control_count: int) -> list[str]:
    validation = clustering.validation_table.set_index("clusters")
    subject = f"The {sum(cluster_sizes)} people" + (f", set against {control_count} controls," if control_count else "")
    if clustering.n_clusters == 1:
        reasons = "; ".join(f"{count}: {reason}" for count, reason in validation["objection"].items())
        return [f"{subject} form no subgroups.", f"What spoke against each number of clusters: {reasons}."]
    partition = f"{clustering.n_clusters} clusters of {', '.join(map(str, cluster_sizes))}"
    rejection_reason, stability = validation.loc[clustering.n_clusters, ["objection", "stability"]]
    if rejection_reason:
        conclusion = (
            f"{subject} were divided into {partition}, as asked, but these are not subgroups: {rejection_reason}."
        )
    else:
        conclusion = f"{subject} form {partition}."
    return [conclusion, f"Independent halves of them agree with an adjusted Rand index of {stability:.2f}."]


def _format_method(maps: CohortMaps, search: ClusterSearch, clustering: ClusteringResult) -> str:
    space = clustering.space
    return (
        f"Maps of {maps.feature_name} were adjusted for {maps.cohort.format_adjustments()}, standardised, reduced to "
        f"{len(space.matrix)} principal components{space.description and ', '}{space.description} and divided by "
        f"{_METHOD_DESCRIPTIONS[search.method]}. The number of clusters was the most stable over {search.n_resamples} "
        "splits into halves, among those that left a gap between every two clusters, parted more cleanly than Gaussian "
        "reference cohorts did, and followed no covariate."
    )
