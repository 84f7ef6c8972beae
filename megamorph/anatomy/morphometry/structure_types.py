"""The tissues that each structure of the built-in parcellation is made of."""

from megamorph.anatomy.morphometry.labels import CORTICAL_REGIONS, RIGHT_LABELS, Structure

# The structures that are not made of grey matter alone.
_STRUCTURES_BY_TISSUES = {
    ("wm",): (Structure.CEREBRAL_WHITE_MATTER, Structure.CEREBELLAR_WHITE_MATTER, Structure.OPTIC_CHIASM),
    ("gm", "wm"): (Structure.THALAMUS, Structure.PALLIDUM, Structure.BRAINSTEM, Structure.VENTRAL_DIENCEPHALON),
    ("csf",): (
        Structure.LATERAL_VENTRICLE,
        Structure.INFERIOR_LATERAL_VENTRICLE,
        Structure.THIRD_VENTRICLE,
        Structure.FOURTH_VENTRICLE,
    ),
}
_TISSUES_BY_LABEL = {
    label: tissues
    for tissues, structures in _STRUCTURES_BY_TISSUES.items()
    for structure in structures
    for label in (int(structure), RIGHT_LABELS.get(structure, structure))
}


def get_structure_tissues(label: int) -> tuple[str, ...]:
    return _TISSUES_BY_LABEL.get(label, ("gm",))


def is_cortex(label: int) -> bool:
    """Return whether `label` is a region of the cerebral or the cerebellar cortex."""
    return label in (*CORTICAL_REGIONS, Structure.CEREBELLAR_CORTEX, RIGHT_LABELS[Structure.CEREBELLAR_CORTEX])
