"""A Bayesian network whose edges run from brain regions to clinical variables."""

from dataclasses import dataclass

import numpy as np

# The names of the states of a volume measure, for each supported number of states.
STATE_NAMES = {2: ("contracted", "dilated"), 3: ("contracted", "unchanged", "dilated")}


@dataclass(frozen=True)
class NetworkRegion:
    """A node of the network: the voxels that were grown from one seed voxel."""

    seed_column: int
    column_indices: np.ndarray
    states: np.ndarray  # of each row, by a vote of the region's voxels


@dataclass(frozen=True)
class NetworkEdge:
    """The dependence of one variable on one region."""

    region_index: int
    variable_index: int
    gain: float  # in log K2 score
    p_value: float  # corrected for the voxels, pairs and variables that were searched
    is_paired: bool  # significant only jointly with another region


@dataclass(frozen=True)
class BayesianNetwork:
    """The regions and edges of a network. The search appends to both lists."""

    regions: list[NetworkRegion]
    edges: list[NetworkEdge]
    n_states: int

    def get_parents(self, variable_index: int) -> list[int]:
        """Return the indices of the regions that a variable depends on."""
        return [edge.region_index for edge in self.edges if edge.variable_index == variable_index]

    def build_contingency_table(self, variable_index: int, labels: np.ndarray, n_classes: int) -> np.ndarray:
        """Count rows by the state of each parent (one axis each) and then by class.

        Adding 1 to every cell and normalizing the last axis gives the conditional probability table.
        """
        parent_states = [self.regions[index].states for index in self.get_parents(variable_index)]
        table = np.zeros((self.n_states,) * len(parent_states) + (n_classes,), int)
        np.add.at(table, (*parent_states, labels), 1)
        return table

    def get_column_labels(self, n_columns: int) -> np.ndarray:
        """Return each column's region index plus 1, or 0 outside all regions."""
        labels = np.zeros(n_columns, int)
        for label, region in enumerate(self.regions, 1):
            labels[region.column_indices] = label
        return labels
