"""Large deformation diffeomorphic metric mapping (LDDMM) by geodesic shooting.

A mesh is the axis-aligned, periodic grid on which a velocity field is defined; it is usually coarser than the images.
Velocities and displacements are four-channel arrays in millimetres (see `geometry.simd`).
"""
