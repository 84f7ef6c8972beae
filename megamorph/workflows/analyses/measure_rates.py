"""The yearly change of a regional or vertexwise measure, from the values at each visit."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from megamorph.anatomy.morphometry.labels import STRUCTURE_NAMES
from megamorph.anatomy.morphometry.measure_specs import MEASURE_NAMES, find_measure_spec
from megamorph.anatomy.registration.longitudinal import compute_slope_weights
from megamorph.exceptions import MegamorphError
from megamorph.pipeline.feature_sets import get_feature_set
from megamorph.storage.snapshot import Snapshot


def check_measure_name(name: str) -> None:
    if find_measure_spec(name) is None:
        raise MegamorphError(f"`features` must be one of {', '.join(MEASURE_NAMES)}, not {name!r}.")


def compute_measure_rates(
    snapshot: Snapshot, name: str, visit_years: Sequence[pd.Series], drift_rates: np.ndarray
) -> np.ndarray:
    """Return each participant's least-squares slope of each value, or NaN unless all of their visits have it.

    `drift_rates` are the scanner's apparent changes in volume, in percent a year, or NaN. They are removed.
    """
    spec, slopes = find_measure_spec(name), {}
    assert spec is not None
    for index, (years, drift_rate) in enumerate(zip(visit_years, np.nan_to_num(drift_rates), strict=True)):
        if all(snapshot.scan_statuses[scan_id].measure_checksums for scan_id in years.index):
            values = snapshot.get_measure_rows(name, years.index.tolist()).read()
            drift = values.mean(axis=0) * drift_rate / 100 * spec.length_exponent / 3
            slopes[index] = (compute_slope_weights(years.tolist()) @ values - drift).astype(np.float32)
    return pd.DataFrame(slopes).T.reindex(range(len(visit_years))).to_numpy()


def tabulate_measure_rates(name: str, rates: np.ndarray) -> pd.DataFrame:
    """Name the columns of `rates`. Vertices are averaged over each region, weighted by their areas."""
    feature_set = get_feature_set(name, {})
    if (layout := feature_set.get_vertex_layout()) is None:
        return pd.DataFrame(rates, columns=feature_set.get_value_names())
    labels, areas = (
        values[layout.vertex_indices] for values in (layout.mesh.labels, layout.mesh.compute_vertex_areas())
    )
    return pd.DataFrame(
        {
            STRUCTURE_NAMES[label]: np.average(rates[:, labels == label], axis=1, weights=areas[labels == label])
            for label in np.unique(labels).tolist()
        }
    )
