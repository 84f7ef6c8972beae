"""`network`: a Bayesian network in which the states of brain regions predict clinical variables."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph.anatomy.features.registry import find_feature_spec
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import check_column
from megamorph.learn.data.targets import encode_target
from megamorph.report.plotting.analyses import plot_network
from megamorph.stats.bayesian_network.network import STATE_NAMES, BayesianNetwork
from megamorph.stats.bayesian_network.search import NetworkSearch
from megamorph.workflows.analyses.cohort_maps import CohortMaps, select_cohort_maps
from megamorph.workflows.analyses.options import NetworkOptions
from megamorph.workflows.analyses.results import AnalysisResult, ResultBuilder, check_destinations
from megamorph.workflows.cohort.controls import select_target_controls
from megamorph.workflows.cohort.persistence import retry_on_study_conflict
from megamorph.workflows.cohort.rules import NETWORK_RULES
from megamorph.workflows.context import StudyContext

# A numeric column with more distinct values than this is split at its median.
_MAX_NUMERIC_CLASSES = 5
_MIN_CLASS_SIZE = 3
_MAX_LISTED_MEASURES = 50
_GENERIC_STATE_NAMES = {2: ("low", "high"), 3: ("low", "middle", "high")}


@dataclass(frozen=True)
class _ClinicalVariable:
    """A column as classes. `labels` holds each row's index in `classes`."""

    name: str
    classes: list[str]
    labels: np.ndarray


@retry_on_study_conflict
def find_network(context: StudyContext, options: NetworkOptions) -> AnalysisResult:
    """Find the regions whose states jointly predict the clinical variables. By default, only grey matter is used."""
    check_destinations(context, options)
    search = NetworkSearch(options.states, options.grouping, options.threshold, options.permutations)
    if not options.target:
        raise MegamorphError("`target` must name at least one clinical variable.")
    if options.controls is not None and options.positive is not None:
        raise MegamorphError("Give `controls` or `positive`, not both. To compare two of several groups, use `where`.")
    with context.open_executor() as executor:
        maps = select_cohort_maps(
            context,
            executor,
            options,
            NETWORK_RULES,
            required_columns=options.target,
            pass_count=50 + options.permutations / 3,
        ).with_atlas(options.atlas)
        if not options.tissues and "gm" in (channel_masks := maps.masker.get_channel_masks()):
            maps = maps.select_columns(channel_masks["gm"])
        cohort = maps.cohort
        # `positive` and `controls` apply to the first variable only.
        first_name, *other_names = dict.fromkeys(check_column(cohort.table, name) for name in options.target)
        variables = [
            _discretize_column(cohort.table, first_name, positive=options.positive, controls=options.controls),
            *(_discretize_column(cohort.table, name) for name in other_names),
        ]
        covariates = cohort.build_design_matrix()
        for variable in variables:
            cohort.check_identifiable(variable.name, np.eye(len(variable.classes))[variable.labels], covariates)
        labels = [variable.labels for variable in variables]
        families = None if cohort.families is None else cohort.group_indices
        network = search.fit(maps.matrix, maps.masker, labels, covariates, cohort.site_indices, families)

    names = [variable.name for variable in variables]
    builder = ResultBuilder(maps, "network", maps.format_title(f"Bayesian network of {format_list(names)}", options))
    builder.result.min_group_size = min(int(np.bincount(variable.labels).min()) for variable in variables)
    _add_regions(builder, maps, network, names)
    edges = pd.DataFrame(
        [
            (edge.region_index + 1, names[edge.variable_index], edge.gain, edge.p_value, edge.is_paired)
            for edge in network.edges
        ],
        columns=["region", "variable", "log_bayes_factor", "p", "found_in_a_pair"],
    )
    builder.add_table("edges", edges, "The edges. The p-values allow for the search over voxels and variables.")
    _add_conditional_probabilities(builder, maps, network, variables)
    builder.add_summary(
        f"There were {len(cohort)} people, and the maps were adjusted for {cohort.format_adjustments()}."
    )
    method = (
        f"Bayesian-network morphometry (Herskovits et al. 2004) used {maps.feature_name}, adjusted for "
        f"{cohort.format_adjustments()} and cut into {search.n_states} states. A leading voxel, or failing that a "
        f"pair, was accepted if it raised the K2 score by more than the best did in {search.permutations:,} "
        f"permutations within sites, at a level of {search.alpha:g}. Regions were formed by Bayesian "
        f"{search.grouping}, and their voxels voted on their state."
    )
    statistics = {"regions": len(network.regions), "edges": edges.to_dict("records")}
    return builder.finish(options, method=method, statistics=statistics)


def _discretize_column(
    table: pd.DataFrame, name: str, *, positive: str | None = None, controls: str | None = None
) -> _ClinicalVariable:
    values = table[name]
    if controls is not None:
        classes, labels = ["controls", "others"], (~select_target_controls(table, name, controls)).astype(int)
    elif pd.api.types.is_numeric_dtype(values) and values.nunique() > _MAX_NUMERIC_CLASSES and positive is None:
        # If the median is the maximum, the next lower value keeps the upper class from being empty.
        threshold = min(values.quantile(0.5, interpolation="lower"), values[values < values.max()].max())
        classes, labels = [f"up to {threshold:.4g}", f"over {threshold:.4g}"], (values > threshold).to_numpy(int)
    else:
        target, one_hot = encode_target(values, positive, "classification")
        classes, labels = target.classes, one_hot.argmax(axis=1) if one_hot.shape[1] > 1 else one_hot[:, 0].astype(int)
    class_sizes = np.bincount(labels, minlength=len(classes))
    if class_sizes.min() < _MIN_CLASS_SIZE:
        raise MegamorphError(
            f"The class {classes[class_sizes.argmin()]!r} of {name!r} has only {class_sizes.min()} participants, and "
            f"needs {_MIN_CLASS_SIZE}. Exclude it with `where`, or compare one class with the rest with `positive`."
        )
    return _ClinicalVariable(name, classes, labels)


def _add_regions(builder: ResultBuilder, maps: CohortMaps, network: BayesianNetwork, variable_names: list[str]) -> None:
    """Add the label map and the table of the regions, and a diagram of the network if it has any."""
    label_images = maps.masker.to_images(network.get_column_labels(maps.matrix.n_columns))
    builder.add_maps("regions", label_images)
    table = maps.locate_columns(np.array([region.seed_column for region in network.regions], int))
    table.insert(0, "region", np.arange(len(table)) + 1)
    if not maps.masker.is_spatial:
        members = [
            format_list(maps.get_measure_names(region.column_indices), _MAX_LISTED_MEASURES)
            for region in network.regions
        ]
        table = table.assign(members=members)
    else:
        extents = maps.masker.compute_extents()
        table[maps.masker.extent_unit] = [extents[region.column_indices].sum() for region in network.regions]
    builder.add_table("regions", table, "The regions, each with the place of its leading voxel.")
    if network.regions:
        builder.add_overlay("regions", label_images, "The regions of the network.", unit=None)
        node_labels = [f"region {row['region']}\n{_format_location(row)}" for _, row in table.iterrows()]
        edges = [(edge.region_index, edge.variable_index, f"p = {edge.p_value:.3f}") for edge in network.edges]
        builder.add_figure("network.png", plot_network(node_labels, variable_names, edges), "The network.")


def _format_location(row: pd.Series) -> str:
    if name := row.get("atlas") or row.get("measure"):
        return str(name)
    return f"{row['map']} at {row['x']:.0f}, {row['y']:.0f}, {row['z']:.0f}"


def _add_conditional_probabilities(
    builder: ResultBuilder, maps: CohortMaps, network: BayesianNetwork, variables: Sequence[_ClinicalVariable]
) -> None:
    """Add each variable's class probabilities given its parents' states, and the states of each scan."""
    feature_spec = find_feature_spec(maps.feature_name)
    state_names = (STATE_NAMES if feature_spec and feature_spec.measures_volume else _GENERIC_STATE_NAMES)[
        network.n_states
    ]
    for index, variable in enumerate(variables):
        parents = [f"region {region_index + 1}" for region_index in network.get_parents(index)]
        counts = network.build_contingency_table(index, variable.labels, len(variable.classes))
        table = pd.DataFrame(np.take(state_names, np.array(list(np.ndindex(counts.shape[:-1])), int)), columns=parents)
        counts = counts.reshape(-1, len(variable.classes))
        table["people"] = counts.sum(axis=1)
        smoothed_counts = counts + 1
        probability_columns = [f"probability_{name}" for name in variable.classes]
        table[probability_columns] = smoothed_counts / smoothed_counts.sum(axis=1, keepdims=True)
        caption = f"The probability of each class of {variable.name}, given the states of its regions."
        builder.add_table(f"probabilities_{variable.name}", table, caption)
        if parents:
            builder.add_summary(f"{variable.name} depends on {' and '.join(parents)}.")
        else:
            builder.add_summary(f"No region tells of {variable.name} beyond chance.")
    states = {
        f"region {index + 1}": np.take(state_names, region.states) for index, region in enumerate(network.regions)
    }
    builder.add_table("states", maps.cohort.prepend_ids(pd.DataFrame(states)))
