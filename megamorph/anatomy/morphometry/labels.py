"""The structures of the built-in parcellation, with the numbers and names of FreeSurfer's colour table."""

from enum import IntEnum


class Structure(IntEnum):
    """The label of each structure other than the cortex. For a paired structure it is the left one's."""

    CEREBRAL_WHITE_MATTER = 2
    LATERAL_VENTRICLE = 4
    INFERIOR_LATERAL_VENTRICLE = 5
    CEREBELLAR_WHITE_MATTER = 7
    CEREBELLAR_CORTEX = 8
    THALAMUS = 10
    CAUDATE = 11
    PUTAMEN = 12
    PALLIDUM = 13
    THIRD_VENTRICLE = 14
    FOURTH_VENTRICLE = 15
    BRAINSTEM = 16
    HIPPOCAMPUS = 17
    AMYGDALA = 18
    ACCUMBENS = 26
    VENTRAL_DIENCEPHALON = 28
    OPTIC_CHIASM = 85
    BASAL_FOREBRAIN = 865


HINDBRAIN_STRUCTURES = (
    Structure.CEREBELLAR_WHITE_MATTER,
    Structure.CEREBELLAR_CORTEX,
    Structure.FOURTH_VENTRICLE,
    Structure.BRAINSTEM,
)
# The nuclei and ventricles of the forebrain.
SUBCORTICAL_STRUCTURES = tuple(
    label for label in Structure if label not in (Structure.CEREBRAL_WHITE_MATTER, *HINDBRAIN_STRUCTURES)
)

# The right label and the name of each paired structure.
_PAIRED_STRUCTURES = {
    Structure.CEREBRAL_WHITE_MATTER: (41, "Cerebral-White-Matter"),
    Structure.LATERAL_VENTRICLE: (43, "Lateral-Ventricle"),
    Structure.INFERIOR_LATERAL_VENTRICLE: (44, "Inf-Lat-Vent"),
    Structure.CEREBELLAR_WHITE_MATTER: (46, "Cerebellum-White-Matter"),
    Structure.CEREBELLAR_CORTEX: (47, "Cerebellum-Cortex"),
    Structure.THALAMUS: (49, "Thalamus"),
    Structure.CAUDATE: (50, "Caudate"),
    Structure.PUTAMEN: (51, "Putamen"),
    Structure.PALLIDUM: (52, "Pallidum"),
    Structure.HIPPOCAMPUS: (53, "Hippocampus"),
    Structure.AMYGDALA: (54, "Amygdala"),
    Structure.ACCUMBENS: (58, "Accumbens-area"),
    Structure.VENTRAL_DIENCEPHALON: (60, "VentralDC"),
    Structure.BASAL_FOREBRAIN: (866, "Basal-Forebrain"),
}
_MIDLINE_NAMES = {
    Structure.THIRD_VENTRICLE: "3rd-Ventricle",
    Structure.FOURTH_VENTRICLE: "4th-Ventricle",
    Structure.BRAINSTEM: "Brain-Stem",
    Structure.OPTIC_CHIASM: "Optic-Chiasm",
}
# The left labels of the Desikan-Killiany-Tourville (DKT) protocol. The right ones are larger by 1000.
_DKT_NAMES = {
    1002: "caudalanteriorcingulate",
    1003: "caudalmiddlefrontal",
    1005: "cuneus",
    1006: "entorhinal",
    1007: "fusiform",
    1008: "inferiorparietal",
    1009: "inferiortemporal",
    1010: "isthmuscingulate",
    1011: "lateraloccipital",
    1012: "lateralorbitofrontal",
    1013: "lingual",
    1014: "medialorbitofrontal",
    1015: "middletemporal",
    1016: "parahippocampal",
    1017: "paracentral",
    1018: "parsopercularis",
    1019: "parsorbitalis",
    1020: "parstriangularis",
    1021: "pericalcarine",
    1022: "postcentral",
    1023: "posteriorcingulate",
    1024: "precentral",
    1025: "precuneus",
    1026: "rostralanteriorcingulate",
    1027: "rostralmiddlefrontal",
    1028: "superiorfrontal",
    1029: "superiorparietal",
    1030: "superiortemporal",
    1031: "supramarginal",
    1034: "transversetemporal",
    1035: "insula",
}

RIGHT_LABELS = {int(left): right for left, (right, _) in _PAIRED_STRUCTURES.items()} | {
    left: left + 1000 for left in _DKT_NAMES
}
CORTICAL_REGIONS = (*_DKT_NAMES, *(RIGHT_LABELS[left] for left in _DKT_NAMES))


def _make_structure_names() -> dict[int, str]:
    names = {int(label): name for label, name in _MIDLINE_NAMES.items()}
    for left, (right, name) in _PAIRED_STRUCTURES.items():
        names |= {int(left): f"Left-{name}", right: f"Right-{name}"}
    for region, name in _DKT_NAMES.items():
        names |= {region: f"ctx-lh-{name}", RIGHT_LABELS[region]: f"ctx-rh-{name}"}
    return dict(sorted(names.items()))


# In ascending order of label, which is also the order of stored vectors of volumes.
STRUCTURE_NAMES = _make_structure_names()
