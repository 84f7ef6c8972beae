"""Conversion of meshes and vertex values to GIFTI images."""

from collections.abc import Mapping

import numpy as np
from nibabel.gifti.gifti import GiftiCoordSystem, GiftiDataArray, GiftiImage, GiftiLabel, GiftiLabelTable, GiftiMetaData

from megamorph.geometry.mesh import Mesh

# The names by which Connectome Workbench matches values to a surface.
_ANATOMICAL_STRUCTURES = {"lh": "CortexLeft", "rh": "CortexRight"}


def to_gifti_surface(mesh_name: str, mesh: Mesh) -> GiftiImage:
    """Convert a mesh to the content of a `.surf.gii` file."""
    vertices = GiftiDataArray(
        mesh.vertices.astype(np.float32),
        "NIFTI_INTENT_POINTSET",
        coordsys=GiftiCoordSystem("aligned", "aligned"),
        meta=GiftiMetaData(_make_metadata(mesh_name), GeometricType="Anatomical"),
    )
    return GiftiImage(darrays=[vertices, GiftiDataArray(mesh.faces.astype(np.int32), "NIFTI_INTENT_TRIANGLE")])


def to_gifti_values(mesh_name: str, values: np.ndarray) -> GiftiImage:
    """Convert one value for each vertex to the content of a `.shape.gii` or `.func.gii` file."""
    return GiftiImage(meta=_make_metadata(mesh_name), darrays=[GiftiDataArray(values.astype(np.float32))])


def to_gifti_labels(mesh_name: str, labels: np.ndarray, names: Mapping[int, str]) -> GiftiImage:
    """Convert each vertex's label to the content of a `.label.gii` file. Label 0 is transparent."""
    table = GiftiLabelTable()
    for key in np.unique(labels).tolist():
        red, green, blue = np.random.default_rng(key % 1000).uniform(0.1, 0.9, 3).round(3).tolist()
        table.labels.append(label := GiftiLabel(key, red, green, blue, float(key != 0)))
        label.label = names.get(key, "unknown")  # type: ignore[attr-defined]  # NiBabel writes this attribute.
    data_array = GiftiDataArray(labels.astype(np.int32), "NIFTI_INTENT_LABEL")
    return GiftiImage(meta=_make_metadata(mesh_name), labeltable=table, darrays=[data_array])


def _make_metadata(mesh_name: str) -> GiftiMetaData:
    return GiftiMetaData(AnatomicalStructurePrimary=_ANATOMICAL_STRUCTURES.get(mesh_name, "Other"))
