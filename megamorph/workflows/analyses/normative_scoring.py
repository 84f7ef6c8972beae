"""Scoring every scan of a cohort against a normative model, on the workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from megamorph._utils.types import Location
from megamorph.io.object_store import ObjectStore
from megamorph.io.paths import join_location
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.masker import Masker
from megamorph.stats.normative.model import BATCH_SIZE, EXTREME_Z, NormativeModel
from megamorph.workflows.analyses.cohort_maps import CohortMaps
from megamorph.workflows.cohort.visits import get_participant_keys
from megamorph.workflows.prediction.participant_maps import (
    Z_MAP_SUFFIX,
    check_worker_files_exist,
    write_participant_maps,
)

# Each task is sent a copy of the model.
_MAX_TASKS = 32


@dataclass(frozen=True)
class NormativeGroups:
    """Masks of the controls and of the scans known not to be controls, and the rows that the norms were fitted on."""

    is_control: np.ndarray
    is_patient: np.ndarray
    fitted_rows: np.ndarray


@dataclass(frozen=True)
class CohortScores:
    """The z-scores of some rows.

    Attributes
    ----------
    summaries
        Each row's overall deviation and regional centiles, indexed by row.
    regional_z
        Each row's z-score in each region.
    control_sums, patient_sums
        For each column, the sums over the group of z, of z squared, and of the indicators of extremely low and
        extremely high z. The shape is (4, columns).
    paths
        The z-maps that were written.
    """

    summaries: pd.DataFrame
    regional_z: np.ndarray
    control_sums: np.ndarray
    patient_sums: np.ndarray
    paths: list[str]

    @classmethod
    def combine(cls, parts: Sequence[Self]) -> Self:
        """Merge the scores of disjoint sets of rows, in row order."""
        summaries = pd.concat([part.summaries for part in parts])
        return cls(
            summaries.sort_index(),
            np.vstack([part.regional_z for part in parts])[np.argsort(summaries.index)],
            np.sum([part.control_sums for part in parts], axis=0, dtype=float),
            np.sum([part.patient_sums for part in parts], axis=0, dtype=float),
            [path for part in parts for path in part.paths],
        )


@dataclass(frozen=True, kw_only=True)
class _ScoringTask:
    """A picklable function that scores batches of rows and writes their maps.

    `reference_rows` holds, for each row, the row of the same participant that the norms were fitted on, or -1. That
    row is removed from the norms, so a batch must contain all of a participant's rows.
    """

    model: NormativeModel
    matrix: ChunkedMatrix
    masker: Masker
    scan_ids: np.ndarray
    covariates: np.ndarray
    site_indices: np.ndarray
    reference_rows: np.ndarray
    groups: NormativeGroups
    directory: str | None

    def __call__(self, batches: list[np.ndarray]) -> CohortScores:
        summaries, regional_z = [], []
        control_sums, patient_sums = np.zeros((2, 4, self.matrix.n_columns), np.float32)
        paths: list[str] = []
        for rows in batches:
            z_scores, batch_regional_z = self.model.compute_z_scores(
                self.matrix.select_rows(rows).read_columns(),
                self.covariates[rows],
                self.site_indices[rows],
                pd.Index(rows).get_indexer(self.reference_rows[rows]),
            )
            summaries.append(self.model.summarize_z_scores(z_scores, batch_regional_z).set_axis(rows))
            regional_z.append(batch_regional_z)
            for sums, group_mask in ((control_sums, self.groups.is_control), (patient_sums, self.groups.is_patient)):
                z = z_scores[group_mask[rows]]
                sums += [values.sum(axis=0) for values in (z, z**2, z < -EXTREME_Z, z > EXTREME_Z)]
            if self.directory is not None:
                paths += write_participant_maps(
                    self.masker, self.scan_ids[rows], z_scores, self.directory, Z_MAP_SUFFIX
                )
        return CohortScores(pd.concat(summaries), np.vstack(regional_z), control_sums, patient_sums, paths)


def score_cohort(
    maps: CohortMaps, model: NormativeModel, groups: NormativeGroups, output_directory: Location | None
) -> CohortScores:
    """Score each scan against the norms without its own participant, and write any z-maps to `z/` in the output."""
    table = maps.cohort.table
    participant_indices, participants = pd.factorize(get_participant_keys(table))
    fitted_row_of_participant = np.full(len(participants), -1)
    fitted_row_of_participant[participant_indices[groups.fitted_rows]] = groups.fitted_rows
    directory = None
    if output_directory is not None and maps.masker.is_spatial:
        directory = join_location(ObjectStore(output_directory).location, "z")
    task = _ScoringTask(
        model=model,
        matrix=maps.matrix.serial_copy,
        masker=maps.masker,
        scan_ids=table.index.to_numpy(),
        covariates=model.design.transform(table)[:, 1:],
        site_indices=maps.cohort.site_indices,
        reference_rows=fitted_row_of_participant[participant_indices],
        groups=groups,
        directory=directory,
    )
    batch_indices = participant_indices // BATCH_SIZE
    batches = [np.flatnonzero(batch_indices == index) for index in range(batch_indices.max() + 1)]
    shards = [batches[start::_MAX_TASKS] for start in range(min(_MAX_TASKS, len(batches)))]
    scores = CohortScores.combine(maps.matrix.executor.map(task, shards, "score"))
    check_worker_files_exist(scores.paths)
    return scores
