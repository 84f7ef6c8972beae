"""End-to-end tests of checking and ingesting scans at URLs."""

import nibabel as nib
import pytest

import megamorph
from megamorph.io.images.write import to_nifti_image
from megamorph.io.object_store import AccessDeniedError


@pytest.fixture
def table_url(bucket, tmp_path, noise_volume, write_series):
    """The URL of a table that lists a .hdr/.img pair and a DICOM directory."""
    nib.save(to_nifti_image(noise_volume), tmp_path / "pair.hdr")
    write_series(tmp_path / "series", 2, "MPRAGE", values=noise_volume.values // 2)
    (tmp_path / "scans.csv").write_text("participant_id,path\na,pair.hdr\nb,series\n")
    return f"{bucket.url}/scans.csv"


def test_check_reports_denied_scan(bucket, table_url):
    bucket.denied_keys = "pair.img"
    scans = megamorph.check(table_url, workers=1).scans
    assert scans["state"].to_dict() == {"a": "refused", "b": "ok"}
    assert "pair.img was denied: 403" in scans.loc["a", "message"]


@pytest.mark.usefixtures("client")
def test_ingest_reads_multi_file_scans_and_reports_denied_access(bucket, table_url, tmp_path_factory, caplog):
    study = megamorph.Study(tmp_path_factory.mktemp("remote") / "study.zarr")
    bucket.denied_keys = "pair.*"
    with pytest.raises(AccessDeniedError, match="403"):
        study.ingest(table_url)

    bucket.denied_keys = ""
    study.ingest(table_url)
    statuses = study.context.read_snapshot().scan_statuses
    assert [statuses[scan_id].has_completed("ingest") for scan_id in "ab"] == [True, True]

    bucket.denied_keys = "pair.*"
    caplog.clear()
    study.ingest(table_url)
    assert "cannot be accessed: a." in caplog.text
    assert "403" in caplog.text
    assert "are missing" not in caplog.text
