"""Simulated T1-weighted heads and multi-site cohorts with known ground truth."""

from megamorph.simulate.cohort import REGIONS, SimulatedCohort, simulate_cohort, write_demo_cohort
from megamorph.simulate.head import Anatomy, Scanner, SimulatedHead, simulate_head
from megamorph.simulate.phantom import Region

__all__ = [
    "REGIONS",
    "Anatomy",
    "Region",
    "Scanner",
    "SimulatedCohort",
    "SimulatedHead",
    "simulate_cohort",
    "simulate_head",
    "write_demo_cohort",
]
