"""Tests of selecting the T1 series of a DICOM study."""

import pytest

from megamorph.io.datasets.discovery import discover_scans
from megamorph.io.images.series_type import is_t1_description

MPRAGE = {"ScanningSequence": ["GR", "IR"], "RepetitionTime": 2300, "EchoTime": 2.98, "InversionTime": 900}
SPGR = {"ScanningSequence": "GR", "SequenceVariant": ["SS", "SP"], "RepetitionTime": 24, "EchoTime": 5, "FlipAngle": 30}
FLAIR = {"ScanningSequence": ["SE", "IR"], "RepetitionTime": 5000, "EchoTime": 390, "InversionTime": 1800}


@pytest.fixture
def write_slice(tmp_path, write_series, noise_volume):
    """A function that writes a series of one slice, which is enough for discovery."""

    def write_one_slice(number, description, patient="P7", **tags):
        write_series(tmp_path / patient, number, description, patient, values=noise_volume.values[:, :, :1], **tags)

    return write_one_slice


def get_selected_file(root):
    return discover_scans(root).frame["path"].item().rpartition("/")[2]


def test_descriptions_of_t1_scans():
    t1_names = ["3DT1", "Sag3DT1", "anatT1w", "sT1W_3D_TFE", "SAGT1", "MPRAGE_iPAT2", "MPRAGE Phase A-P", "MAPT T1"]
    other_names = ["patient1", "test1", "3DT2", "T1map", "T1rho", "mprage_phase", "mp2rage_T1_Images", "mp2rage_INV1"]
    assert [name for name in t1_names + other_names if is_t1_description(name)] == t1_names


@pytest.mark.parametrize("tags", [MPRAGE, SPGR, {"AcquisitionContrast": "T1"}])
def test_parameters_identify_unnamed_t1(tmp_path, write_slice, tags):
    write_slice(2, "structural", **tags)
    write_slice(3, "volume", **FLAIR)
    write_slice(4, "TOF_3D", **SPGR)
    assert get_selected_file(tmp_path) == "IM2_0"


@pytest.mark.parametrize(
    ("description", "tags"),
    [
        *((f"T1 {suffix}", {}) for suffix in ("C+", "+C", "GADO", "KM", "postcontrast", "mprage_MPR_Tra")),
        ("T1", {"ContrastBolusAgent": "Dotarem"}),
        ("T1", {"ComplexImageComponent": "PHASE"}),
        ("T1", {"ImageType": ["ORIGINAL", "PRIMARY", "T1 MAP"]}),
        ("T1", FLAIR),
        ("t1_mp2rage_T1_Images", {}),
    ],
)
def test_later_series_does_not_replace_plain_t1(tmp_path, write_slice, description, tags):
    write_slice(2, "T1 pre-contrast", **MPRAGE)
    write_slice(3, description, **MPRAGE | tags)
    assert get_selected_file(tmp_path) == "IM2_0"


def test_participant_without_t1_is_listed_with_reason(tmp_path, write_slice):
    write_slice(2, "3DT1")
    write_slice(3, "volume", "P8", **FLAIR)
    scans = discover_scans(tmp_path)
    assert scans.frame["participant_id"].tolist() == ["P7"]
    assert scans.warnings == ["these participants have no T1 scan: P8 (series 3 volume has an echo time of 390 ms)"]
