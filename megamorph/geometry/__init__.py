"""Voxel grids, interpolation, smoothing, displacement fields and geodesic shooting.

Only the grid types are exported here, so that code which only stores images does not import Numba.
"""

from megamorph.geometry.grid import Grid, Volume

__all__ = ["Grid", "Volume"]
