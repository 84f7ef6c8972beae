"""`change`: each participant's yearly change between visits, as stored features, maps and tables."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse, stats

from megamorph._utils.disclosure import is_small_group
from megamorph._utils.linalg import make_block_slices, residualize
from megamorph._utils.types import Location
from megamorph.anatomy import TISSUES
from megamorph.anatomy.registration.longitudinal import compute_slope_weights
from megamorph.exceptions import MegamorphError
from megamorph.geometry.interpolation import resample_scalar_volume
from megamorph.io.object_store import ObjectStore
from megamorph.io.paths import join_location
from megamorph.io.tables.columns import check_column
from megamorph.parallel.executor import DaskExecutor
from megamorph.pipeline.feature_sets import get_feature_set
from megamorph.pipeline.stages.change import CHANGE_SET_NAMES, check_change_set_names, store_change
from megamorph.report.plotting.analyses import plot_intervals
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.masker import Masker, VertexMasker
from megamorph.workflows.analyses.cohort_maps import CohortMaps, open_cohort_maps
from megamorph.workflows.analyses.measure_rates import check_measure_name, compute_measure_rates, tabulate_measure_rates
from megamorph.workflows.analyses.options import ChangeOptions
from megamorph.workflows.analyses.results import (
    AnalysisResult,
    ResultBuilder,
    check_destinations,
    protect_participant_maps,
)
from megamorph.workflows.analyses.visit_series import VisitSeries, find_visit_series
from megamorph.workflows.cohort.controls import find_control_group, list_group_columns
from megamorph.workflows.cohort.naming import append_where_clause
from megamorph.workflows.cohort.persistence import retry_on_study_conflict
from megamorph.workflows.cohort.record import Cohort
from megamorph.workflows.cohort.rules import SIZE_INVARIANT_RULES
from megamorph.workflows.cohort.selection import NO_COVARIATES, select_cohort
from megamorph.workflows.cohort.visits import get_participant_keys
from megamorph.workflows.context import StudyContext
from megamorph.workflows.prediction.participant_maps import check_worker_files_exist, write_participant_maps
from megamorph.workflows.preprocess import ensure_measures

_RATE_FEATURE = "change_fine"
_WHOLE_BRAIN_COLUMNS = ("brain", *TISSUES)
# The name of the only group, if there are no controls.
_ALL_PARTICIPANTS = "everyone"
_MIN_RELIABLE_SPAN_YEARS = 0.25
_PLOTTED_REGION_COUNT = 20
_MAPS_PER_TASK = 64


@retry_on_study_conflict
def measure_change(context: StudyContext, options: ChangeOptions) -> AnalysisResult:
    """Measure and store the yearly change of each participant with several visits, and summarize it by group."""
    check_destinations(context, options)
    check_measure_name(options.features)
    if not context.read_snapshot().has_t1:
        raise MegamorphError("Change is measured between T1 scans, and the study has none.")
    with context.open_executor() as executor:
        series = _store_change_features(context, executor, options)
        cohort = select_cohort(
            context,
            options,
            features=[_RATE_FEATURE],
            rules=SIZE_INVARIANT_RULES,
            required_columns=list_group_columns(options, options.target),
            scan_ids=list(series.years),
        )
        maps = open_cohort_maps(context, executor, cohort, pass_count=10).with_atlas(options.atlas)
        cohort = replace(cohort, excluded=series.excluded | cohort.excluded)
        maps = replace(maps, cohort=cohort, masker=replace(maps.masker, channel_names=["change"]))
        drift_rates = _read_drift_rates(cohort)
        rates = _compute_regional_rates(maps, series, drift_rates)
        visit_years = [series.years[scan_id] for scan_id in cohort.scan_ids]
        snapshot = ensure_measures(context, cohort.snapshot, {key for years in visit_years for key in years.index})
        measure_rates = compute_measure_rates(snapshot, options.features, visit_years, drift_rates)
        controls = find_control_group(cohort, options, options.target)
        groups = _define_groups(len(cohort), controls.mask)
        averaging_matrix = np.array([mask / mask.sum() for mask in groups.values()], np.float32)
        group_means = maps.matrix.map_chunks(lambda values, _: averaging_matrix @ values, "average")
        with protect_participant_maps(context, options, "people"):
            paths = [] if options.out is None else _write_change_maps(maps, options.out)

    builder = ResultBuilder(maps, "change", append_where_clause("Yearly change", options))
    builder.result.participant_map_paths = paths
    builder.result.failed_scans = sorted(
        series.years.keys() - cohort.snapshot.list_scans_with_feature(CHANGE_SET_NAMES[0])
    )
    follow_up = pd.DataFrame([(len(years), np.ptp(years)) for years in visit_years], columns=["visits", "years"])
    builder.add_table("rates", cohort.prepend_ids(pd.concat([follow_up, rates], axis=1)))
    region_table = _summarize_regions(cohort, rates, groups, len(_WHOLE_BRAIN_COLUMNS))
    builder.add_table(
        "regions",
        region_table,
        "Percent change a year, with the half-width of its 95% interval.",
        is_private=any(is_small_group(int(mask.sum())) for mask in groups.values()),
    )
    builder.add_summary(
        f"{len(cohort)} people had two or more visits, over a median of {follow_up['years'].median():.2g} years."
    )
    for (name, mask), mean_map in zip(groups.items(), group_means, strict=True):
        _add_group_results(builder, maps, name, rates[mask], mean_map, region_table)
    _add_measure_results(builder, cohort, options.features, measure_rates, controls.mask)
    if short_count := int((follow_up["years"] < _MIN_RELIABLE_SPAN_YEARS).sum()):
        builder.add_summary(
            f"{short_count} people were followed for under three months, so their yearly rates are mostly noise."
        )
    if uncorrected_count := int(np.isnan(drift_rates).sum()):
        builder.add_summary(
            f"In {uncorrected_count} people the skull was not measured, as in stripped scans, so any drift in the "
            "scanner's scale counts as change."
        )
    method = (
        "Each person's visits were registered by geodesic shooting to their own mean image, so that none was favoured. "
        f"Yearly change was the least-squares slope, over {series.time_column}, of the log-Jacobian and of the "
        "modulated tissue maps."
    )
    if uncorrected_count < len(cohort):
        method += " Drift in the scanner's scale was removed by affine registration of the skull."
    statistics = {
        "rates": rates[list(_WHOLE_BRAIN_COLUMNS)].mean().to_dict(),
        "features": list(CHANGE_SET_NAMES),
        "failed": builder.result.failed_scans,
    }
    return builder.finish(options, method=method, statistics=statistics, messages=controls.messages)


def _store_change_features(context: StudyContext, executor: DaskExecutor, options: ChangeOptions) -> VisitSeries:
    """Compute and store each participant's change on the row of their first visit, and return the visits used."""
    # Covariates play no part yet: a visit that lacks one still contributes its image.
    visit_options = replace(NO_COVARIATES, where=options.where, table=options.table)
    cohort = select_cohort(context, visit_options, features=["volumes"])
    for column in filter(None, (options.target, *options.confounds)):
        check_column(cohort.table, column)
    check_change_set_names(cohort.snapshot)
    series = find_visit_series(cohort, options.time)
    phenotypes = cohort.snapshot.phenotypes
    is_selected_participant = get_participant_keys(phenotypes).isin(get_participant_keys(cohort.table))
    obsolete_ids = [scan_id for scan_id in phenotypes.index[is_selected_participant] if scan_id not in series.years]
    with context.acquire_lease("change"):
        store_change(context.read_snapshot(), series.years, obsolete_ids, series.time_column, executor)
    return replace(series, excluded=cohort.excluded | series.excluded)


def _define_groups(row_count: int, is_control: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return the row mask of each group that is not empty."""
    if is_control is None:
        return {_ALL_PARTICIPANTS: np.ones(row_count, bool)}
    return {name: mask for name, mask in (("controls", is_control), ("others", ~is_control)) if mask.any()}


def _read_drift_rates(cohort: Cohort) -> np.ndarray:
    """Return the apparent yearly change of each participant's skull volume in percent, or NaN if it is unknown."""
    snapshot = cohort.snapshot
    statuses = (snapshot.scan_statuses[scan_id] for scan_id in cohort.scan_ids)
    records = (snapshot.get_feature_set_record(CHANGE_SET_NAMES[0], status) for status in statuses)
    return np.array([record.details.get("drift", np.nan) if record else np.nan for record in records])


def _compute_regional_rates(maps: CohortMaps, series: VisitSeries, drift_rates: np.ndarray) -> pd.DataFrame:
    """Return each participant's percent change per year in the brain, in each tissue and in each atlas region.

    The brain and the regions are means of the change map. The tissues come from each visit's segmented volumes,
    less `drift_rates`, which the map already excludes.
    """
    snapshot, masker = maps.cohort.snapshot, maps.masker
    assert masker.grid is not None
    template = snapshot.read_template()
    gm, wm = (
        masker.extract_values(resample_scalar_volume(template.get_tissue_map(name), masker.grid).values)
        for name in ("gm", "wm")
    )
    regions = {"brain": np.flatnonzero(gm + wm > 0.5)}
    regions |= {region: column_indices for (_, region), column_indices in maps.get_region_columns().items()}
    averaging_matrix = sparse.lil_array((len(regions), maps.matrix.n_columns), dtype=np.float32)
    for index, column_indices in enumerate(regions.values()):
        averaging_matrix[index, column_indices] = 1 / len(column_indices)
    rates = pd.DataFrame(maps.matrix.multiply_by(averaging_matrix.T.tocsr(), "sum regions"), columns=list(regions))

    log_volumes = 100 * snapshot.volumes[list(TISSUES)].apply(np.log)
    visit_years = (series.years[scan_id] for scan_id in maps.cohort.scan_ids)
    slopes = [compute_slope_weights(years.tolist()) @ log_volumes.loc[years.index].to_numpy() for years in visit_years]
    tissue_rates = np.array(slopes) - np.nan_to_num(drift_rates)[:, None]
    return pd.concat([rates.iloc[:, :1], pd.DataFrame(tissue_rates, columns=list(TISSUES)), rates.iloc[:, 1:]], axis=1)


def _summarize_regions(
    cohort: Cohort, rates: pd.DataFrame, groups: Mapping[str, np.ndarray], fixed_count: int = 0
) -> pd.DataFrame:
    """Return each group's mean rate by region, and the adjusted difference if there are two groups.

    The first `fixed_count` rows stay first. The others follow by significance, or else by the size of the rate.
    """
    table = pd.DataFrame({"region": rates.columns})
    for name, mask in groups.items():
        table[name] = rates[mask].mean().to_numpy()
        table[f"{name} ±"] = rates[mask].sem().to_numpy() * stats.t.isf(0.025, mask.sum() - 1)
    sort_key = table[list(groups)[-1]].abs()
    covariates = cohort.build_design_matrix()
    degrees_of_freedom = len(rates) - covariates.shape[1] - 1
    if len(groups) == 2 and degrees_of_freedom > 1:
        indicator = groups["others"].astype(float)
        cohort.check_identifiable("being a control", indicator[:, None], covariates)
        x, y = residualize(covariates, indicator), residualize(covariates, rates.to_numpy())
        # The regression of y, the adjusted rates, on x, the adjusted group indicator.
        difference = x @ y / (x @ x)
        standard_error = np.sqrt(np.square(y - np.outer(x, difference)).sum(axis=0) / degrees_of_freedom / (x @ x))
        table["difference"] = difference
        table["p"] = 2 * stats.t.sf(np.abs(difference) / standard_error.clip(1e-300), degrees_of_freedom)
        table["q"] = stats.false_discovery_control(table["p"])
        sort_key = -table["p"]
    return table.loc[[*range(fixed_count), *sort_key[fixed_count:].sort_values(ascending=False).index]]


def _add_group_results(
    builder: ResultBuilder,
    maps: CohortMaps,
    name: str,
    rates: pd.DataFrame,
    mean_map: np.ndarray,
    region_table: pd.DataFrame,
) -> None:
    """Add one group's mean map and, unless the group is too small to report, its summary and figures."""
    images = maps.masker.to_images(mean_map)
    builder.add_maps("mean" if name == _ALL_PARTICIPANTS else f"mean_{name}", images)
    if is_small_group(len(rates)):
        builder.add_summary(f"Too few people to describe here ({name}: {len(rates)}); rates.tsv has each.")
        return
    subject, means = name if name == _ALL_PARTICIPANTS else f"the {len(rates)} {name}", rates.mean()
    builder.add_summary(
        f"In {subject}, the brain's volume changes by {means['brain']:+.2f}% a year; grey matter by "
        f"{means['gm']:+.2f}%, white matter by {means['wm']:+.2f}% and CSF by {means['csf']:+.2f}%."
    )
    builder.add_overlay(f"change_{name}", images, f"The mean yearly change in volume of {name}.", unit="% a year")
    rows = region_table.head(_PLOTTED_REGION_COUNT)
    figure = plot_intervals(rows["region"].tolist(), rows[name].to_numpy(), rows[f"{name} ±"].to_numpy(), "% a year")
    builder.add_figure(f"rates_{name}.png", figure, f"The mean rates of {name}, with 95% intervals.")


def _add_measure_results(
    builder: ResultBuilder, cohort: Cohort, name: str, rates: np.ndarray, is_control: np.ndarray | None
) -> None:
    """Add each participant's rates of the measure `name`, and the group means of those who have every value."""
    is_complete = ~np.isnan(rates).any(axis=1) & bool(rates.size)
    if missing_count := int((~is_complete).sum()):
        builder.add_summary(f"{missing_count} people lack values of {name}, and are not in its group means.")
    if rates.size:
        builder.add_table(f"{name}_rates", cohort.prepend_ids(tabulate_measure_rates(name, rates)))
    if not is_complete.any():
        return
    rates, cohort = rates[is_complete], replace(cohort, table=cohort.table[is_complete])
    groups = _define_groups(len(rates), None if is_control is None else is_control[is_complete])
    builder.add_table(
        f"{name}_regions",
        _summarize_regions(cohort, tabulate_measure_rates(name, rates), groups),
        f"The change in {name} a year, in its own unit, with the half-width of its 95% interval.",
        is_private=any(is_small_group(int(mask.sum())) for mask in groups.values()),
    )
    if layout := get_feature_set(name, {}).get_vertex_layout():
        for group, mask in groups.items():
            images = VertexMasker.from_layout(layout).to_images(rates[mask].mean(axis=0))
            builder.add_maps("mean" if group == _ALL_PARTICIPANTS else f"mean_{group}", images)
            if not is_small_group(int(mask.sum())):
                caption = f"The mean yearly change in {name} of {group}."
                builder.add_overlay(f"{name}_{group}", images, caption, unit="mm a year")


def _write_change_maps(maps: CohortMaps, output_directory: Location) -> list[str]:
    """Have the workers write each participant's map to `people/` in the output directory, and return the paths."""
    participant_ids = maps.cohort.table["participant_id"].to_numpy()
    directory = join_location(ObjectStore(output_directory).location, "people")
    write_batch = partial(_write_batch, maps.matrix.serial_copy, maps.masker, participant_ids, directory)
    batches = maps.matrix.executor.map(write_batch, make_block_slices(len(participant_ids), _MAPS_PER_TASK), "write")
    check_worker_files_exist(batches[0])
    return [path for paths in batches for path in paths]


def _write_batch(
    matrix: ChunkedMatrix, masker: Masker, participant_ids: np.ndarray, directory: str, rows: slice
) -> list[str]:
    return write_participant_maps(masker, participant_ids[rows], matrix.select_rows(rows).read_columns(), directory)
