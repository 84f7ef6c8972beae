"""The bundled meshes in MNI space, which `scripts/build_atlas_meshes.py` derives from the label atlas."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np

from megamorph.anatomy.morphometry.labels import RIGHT_LABELS, STRUCTURE_NAMES, Structure
from megamorph.geometry.mesh import Mesh

HEMISPHERE_NAMES = ("lh", "rh")
MESHED_STRUCTURES = tuple(
    label
    for left in (
        Structure.THALAMUS,
        Structure.CAUDATE,
        Structure.PUTAMEN,
        Structure.PALLIDUM,
        Structure.HIPPOCAMPUS,
        Structure.AMYGDALA,
    )
    for label in (int(left), RIGHT_LABELS[left])
)
VERTEX_UNIT_MM = 0.01  # of the stored integer coordinates


@dataclass(frozen=True, eq=False)
class TemplateSurfaces:
    """Closed meshes, whose faces and labels are the same in every space."""

    cortex: dict[str, Mesh]  # the white surface of "lh" and "rh", with DKT labels and 0 on the medial wall
    structures: dict[str, Mesh]  # by name, in the order of `MESHED_STRUCTURES`


@cache
def load_atlas_surfaces() -> TemplateSurfaces:
    """Return the meshes in MNI space."""
    with (files("megamorph.anatomy") / "cerebra" / "meshes.npz").open("rb") as file, np.load(file) as arrays:

        def read_mesh(name: str) -> Mesh:
            vertices = arrays[f"{name}_vertices"] * np.float32(VERTEX_UNIT_MM)
            return Mesh(vertices, arrays[f"{name}_faces"].astype(np.int32), arrays[f"{name}_labels"])

        structure_names = [STRUCTURE_NAMES[label] for label in MESHED_STRUCTURES]
        return TemplateSurfaces(
            {name: read_mesh(name) for name in HEMISPHERE_NAMES}, {name: read_mesh(name) for name in structure_names}
        )
