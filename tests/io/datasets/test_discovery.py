"""Tests of scan discovery in tables, file lists and each dataset layout."""

import pytest

from megamorph.exceptions import MegamorphError
from megamorph.io.datasets.discovery import discover_scans, read_source_rows
from megamorph.io.object_store import AccessDeniedError
from megamorph.io.tables.join import join_phenotypes


def get_file_names(scans):
    return {scan_id: path.rpartition("/")[2] for scan_id, path in scans.frame["path"].items()}


def join_warnings(scans):
    return "\n".join(scans.warnings)


def test_paths_are_relative_to_table(make_files, monkeypatch):
    root = make_files(**{"study/t.csv": "Participant ID,Path\na,scans\\a.nii\nb,/data/b.nii\nc,\n"})
    monkeypatch.chdir(root / "study")
    scans = discover_scans("../study/t.csv")
    assert scans.frame["path"].to_dict() == {"a": f"{root}/study/scans/a.nii", "b": "/data/b.nii"}
    assert "no path and were skipped: c" in join_warnings(scans)


def test_duplicate_id_is_merged_or_rejected(make_files):
    root = make_files(**{"same.csv": "id,path\n01,a.nii\nsub-01,a.nii\n", "other.csv": "id,path\n01,a.nii\n01,b.nii\n"})
    assert "were merged: 01" in join_warnings(discover_scans(root / "same.csv"))
    with pytest.raises(MegamorphError, match=r"the same ID.*01 \(.*a\.nii"):
        discover_scans(root / "other.csv")
    with pytest.raises(MegamorphError, match="the same ID"):
        discover_scans([root / "x/T1.nii", root / "y/T1.nii"])


def test_ids_match_without_prefix_and_keep_leading_zeros(make_files):
    root = make_files(
        "0010001.nii", "0010002.nii", "sub-0010003.nii", **{"t.csv": "id,age\nsub-0010001,11\n10002,12\n0010003,13\n"}
    )
    scans = discover_scans(root, root / "t.csv")
    assert scans.frame["age"].dropna().to_dict() == {"0010001": 11, "sub-0010003": 13}
    assert "no row in t.csv: 0010002 (0010002 and 10002 differ in leading zeros" in join_warnings(scans)
    assert "rows with no scan: 10002" in join_warnings(scans)


def test_table_without_matches_is_rejected(make_files):
    root = make_files("a.nii", **{"t.csv": "id,age\nb,11\n"})
    with pytest.raises(MegamorphError, match=r"no row of t\.csv matches"):
        discover_scans(root, root / "t.csv")


def test_file_names_link_scans_of_one_participant(make_files):
    files = [
        "sub-1_run-1.nii",
        "sub-1_run-2.nii",
        "sub-2_T1w.nii",
        "ADNI_002_S_0295_MR_I1.nii",
        "x.hdr",
        "x.img",
        "._x.nii",
    ]
    assert discover_scans(make_files(*files)).frame["participant_id"].to_dict() == {
        "sub-1_run-1": "sub-1",
        "sub-1_run-2": "sub-1",
        "sub-2_T1w": "sub-2_T1w",
        "ADNI_002_S_0295_MR_I1": "002_S_0295",
        "x": "x",
    }


def test_bids_selects_one_run_for_each_session(make_files):
    first = [
        f"sub-01/ses-1/anat/sub-01_ses-1_{suffix}" for suffix in ("run-2_T1w.nii", "run-10_T1w.nii", "ce-gad_T1w.nii")
    ]
    second = [
        f"sub-01/ses-2/anat/{suffix}"
        for suffix in ("sub-01_ses-2_T1w.nii.gz", "sub-01_ses-2_T1w.json", "c1sub-01_T1w.nii")
    ]
    others = ["sub-02/anat/sub-02_T1w.nii", "sub-03/anat/sub-03_T2w.nii", "derivatives/sub-04/anat/sub-04_T1w.nii"]
    tables = {
        "participants.tsv": "participant_id\tsex\nsub-01\tF\nsub-02\tM\n",
        "sub-01/sub-01_sessions.tsv": "session_id\tage\nses-1\t70\nses-2\t71.5\n",
    }
    scans = discover_scans(make_files(*first, *second, *others, **tables))
    assert get_file_names(scans) == {
        "sub-01_ses-1": "sub-01_ses-1_run-10_T1w.nii",
        "sub-01_ses-2": "sub-01_ses-2_T1w.nii.gz",
        "sub-02": "sub-02_T1w.nii",
    }
    assert (
        scans.frame["scan_choice"].iloc[0].startswith("sub-01_ses-1_run-10_T1w.nii over sub-01_ses-1_run-2_T1w.nii, ")
    )
    assert scans.frame["sex"].tolist() == ["F", "F", "M"]
    assert scans.frame["age"].dropna().tolist() == [70, 71.5]
    assert "no T1 scan: sub-03" in join_warnings(scans)


def test_visits_match_by_session_then_by_date(make_files):
    scans = "id,session,path,date\na,ses-01,1.nii,2020-01-10\na,ses-02,2.nii,2021-01-10\na,ses-03,3.nii,2024-01-01\n"
    visits = "id,visit,date,mmse\na,1,2020-01-10,30\na,m11,2020-12-20,28\na,m14,2021-03-01,26\n"
    root = make_files(**{"scans.csv": scans, "visits.csv": visits})
    joined = discover_scans(root / "scans.csv", root / "visits.csv")
    assert joined.frame["mmse"].dropna().to_dict() == {"a_ses-01": 30, "a_ses-02": 28}
    assert joined.frame["date"].tolist() == ["2020-01-10", "2021-01-10", "2024-01-01"]
    assert join_phenotypes(discover_scans(root / "scans.csv").frame, root / "visits.csv").unmatched_ids == ["a_ses-03"]


@pytest.mark.parametrize(("column", "expected"), [("exam_date", [0]), ("enrolled", [0, 2])])
def test_only_row_of_participant_is_a_visit_if_it_has_a_visit_date(make_files, column, expected):
    scans = "id,path,scan_date\na,1.nii,2020-01-10\nb,2.nii,2020-01-10\n"
    root = make_files(**{"scans.csv": scans, "t.csv": f"id,{column},cdr\na,2020-02-01,0\nb,2030-02-01,2\n"})
    assert discover_scans(root / "scans.csv", root / "t.csv").frame["cdr"].dropna().tolist() == expected


def test_bids_scan_date_selects_visit(make_files):
    tables = {
        "sub-1/sub-1_scans.tsv": "filename\tacq_time\nanat/sub-1_T1w.nii\t2020-06-01T10:00:00\n",
        "visits.csv": "id,exam date,mmse\n1,13/01/2020,30\n1,02/07/2020,25\n",
    }
    root = make_files("sub-1/anat/sub-1_T1w.nii", **tables)
    assert discover_scans(root, root / "visits.csv").frame["mmse"].tolist() == [25]


def test_conflicting_undated_visits_become_missing(make_files):
    root = make_files("a.nii", **{"t.csv": "id,visit,sex,mmse\na,1,F,30\na,2,F,20\n"})
    scans = discover_scans(root, root / "t.csv")
    assert (scans.frame["sex"].tolist(), scans.frame["mmse"].count()) == (["F"], 0)
    assert "disagree in mmse" in join_warnings(scans)


def test_adni_prefers_corrected_unaccelerated_scan(make_files):
    participant = "ADNI/002_S_0295"
    root = make_files(
        f"{participant}/MP-RAGE/2006-04-18_08_20_30.0/I13722/raw.nii",
        f"{participant}/MPR__GradWarp__B1_Correction__N3__Scaled/2006-04-18_08_20_30.0/I45108/scaled.nii",
        f"{participant}/MPR__GradWarp__B1_Correction__Mask/2006-04-18_08_20_30.0/I99999/mask.nii",
        f"{participant}/3-plane_localizer/2007-05-25_07_00_00.0/I5/1.dcm",
        *(f"{participant}/MPRAGE/2007-05-25_07_12_36.0/I55275/{number}.dcm" for number in (1, 2)),
        f"{participant}/MPRAGE_GRAPPA2/2007-05-25_07_20_00.0/I55276/1.dcm",
        **{"merge.csv": "PTID,VISCODE,EXAMDATE,DX\n002_S_0295,bl,2006-05-09,CN\n002_S_0295,m12,2007-05-24,MCI\n"},
    )
    scans = discover_scans(root, root / "merge.csv")
    assert get_file_names(scans) == {"002_S_0295_2006-04-18": "scaled.nii", "002_S_0295_2007-05-25": "1.dcm"}
    assert scans.frame["scan_choice"].iloc[1] == "MPRAGE 55275 over MPRAGE_GRAPPA2 55276"
    assert scans.frame["DX"].tolist() == ["CN", "MCI"]


def test_oasis_prefers_average_then_last_run(make_files):
    first = "disc1/OAS1_0001_MR1"
    root = make_files(
        *(f"{first}/RAW/OAS1_0001_MR1_mpr-1_anon.{suffix}" for suffix in ("hdr", "img")),
        f"{first}/PROCESSED/MPRAGE/SUBJ_111/OAS1_0001_MR1_mpr_n4_anon_sbj_111.img",
        f"{first}/FSL_SEG/OAS1_0001_MR1_mpr_n4_anon_111_t88_masked_gfc_fseg.img",
        *(f"OAS2_0001_MR{visit}/RAW/mpr-{run}.nifti.img" for visit in (1, 2) for run in (1, 2)),
        "OAS30001_MR_d0129/anat2/NIFTI/sub-OAS30001_ses-d0129_run-01_T1w.nii.gz",
        "OAS30001_MR_d0129/anat3/NIFTI/sub-OAS30001_ses-d0129_T2w.nii.gz",
        **{"t.csv": "Subject ID,MRI ID,Visit,CDR\nOAS2_0001,OAS2_0001_MR1,1,0\nOAS2_0001,OAS2_0001_MR2,2,0.5\n"},
    )
    scans = discover_scans(root, root / "t.csv")
    assert get_file_names(scans) == {
        "OAS1_0001_MR1": "OAS1_0001_MR1_mpr_n4_anon_sbj_111.img",
        "OAS2_0001_MR1": "mpr-2.nifti.img",
        "OAS2_0001_MR2": "mpr-2.nifti.img",
        "OAS30001_d0129": "sub-OAS30001_ses-d0129_run-01_T1w.nii.gz",
    }
    assert scans.frame["CDR"].dropna().to_dict() == {"OAS2_0001_MR1": 0, "OAS2_0001_MR2": 0.5}


def test_freesurfer_selects_least_processed_image(make_files):
    subjects = ("bert", "fsaverage", "base", "bert.long.base")
    root = make_files(
        *(f"{subject}/mri/{name}.mgz" for subject in subjects for name in ("orig", "T1", "aseg")),
        "base/base-tps",
        "ernie/mri/brain.mgz",
    )
    assert get_file_names(discover_scans(root)) == {"bert": "orig.mgz", "ernie": "brain.mgz"}
    assert get_file_names(discover_scans(root / "bert")) == {"bert": "orig.mgz"}


@pytest.mark.parametrize("prefixes", ["c1 c2 c3 m y_ smwc1 mwc1", "mri/p0 mri/wm mri/y_ mri/mwp1", "mri/p0"])
def test_spm_and_cat12_outputs_become_columns(make_files, prefixes):
    root = make_files(*(f"{prefix}{scan}.nii" for prefix in ["", *prefixes.split()] for scan in ("ann", "mary")))
    scans = discover_scans(root)
    assert get_file_names(scans) == {"ann": "ann.nii", "mary": "mary.nii"}
    last = prefixes.split()[-1]
    assert scans.frame.loc["ann", last.removeprefix("mri/")] == f"{root}/{last}ann.nii"


def test_nested_spm_scans_take_ids_from_directories(make_files):
    root = make_files(*(f"{participant}/anat/{prefix}T1.nii" for participant in "ab" for prefix in ("", "c1", "c2")))
    assert discover_scans(root).frame["path"].to_dict() == {
        participant: f"{root}/{participant}/anat/T1.nii" for participant in "ab"
    }


def test_per_participant_layout_requires_one_t1(make_files):
    root = make_files("ann/T1.nii", "ann/flair.nii", "bob/anat/mprage.nii.gz")
    assert get_file_names(discover_scans(root)) == {"ann": "T1.nii", "bob": "mprage.nii.gz"}
    with pytest.raises(MegamorphError, match="provide a table"):
        discover_scans(make_files("ann/other_T1.nii"))


def test_maps_without_scans_are_rows_but_not_scans(make_files):
    root = make_files("mri/mwp1ann.nii", "mri/mwp2ann.nii")
    assert read_source_rows(root).frame["mwp2"].to_dict() == {"ann": f"{root}/mri/mwp2ann.nii"}
    with pytest.raises(MegamorphError, match="`maps`"):
        discover_scans(root)


def test_ids_with_tissue_prefixes_are_scans(make_files):
    participant_ids = ["p01", "p02", "p11", "p21", "c11", "c21", "m01"]
    assert sorted(
        discover_scans(make_files(*(f"{participant}.nii" for participant in participant_ids))).frame.index
    ) == sorted(participant_ids)


def test_directory_without_scans_is_rejected(make_files):
    root = make_files("docs/readme.txt")
    (root / "docs/loop").symlink_to(root)
    with pytest.raises(MegamorphError, match="no T1 scan was found"):
        discover_scans(root)


def test_bids_at_url_matches_bids_on_disk(make_files, bucket):
    tables = {
        "participants.tsv": "participant_id\tsex\nsub-1\tF\nsub-2\tM\n",
        "sub-1/sub-1_sessions.tsv": "session_id\tage\nses-1\t70\n",
    }
    root = make_files("sub-1/ses-1/anat/sub-1_ses-1_T1w.nii", "sub-2/anat/sub-2_T1w.nii", **tables)
    local, remote = discover_scans(root), discover_scans(bucket.url)
    assert remote.frame.replace(bucket.url, str(root), regex=True).equals(local.frame)
    assert (remote.layout, remote.warnings) == ("BIDS", local.warnings)


@pytest.mark.parametrize("name", ["dataset", "dataset/participants.tsv"])
def test_denied_url_is_not_reported_as_missing(make_files, bucket, name):
    make_files("dataset/participants.tsv")
    bucket.denied_keys, bucket.allows_listing = "*", False
    with pytest.raises(AccessDeniedError, match=f"{name} was denied: 403"):
        discover_scans(f"{bucket.url}/{name}")


def test_denied_directory_is_not_reported_as_empty(public_directory, deny_access):
    for participant_id in ("sub-1", "sub-2"):
        (public_directory / participant_id / "anat").mkdir(parents=True)
        (public_directory / participant_id / f"anat/{participant_id}_T1w.nii").touch()
    for path in public_directory.rglob("*"):
        path.chmod(0o755)
    assert len(discover_scans(public_directory).frame) == 2
    with deny_access(public_directory / "sub-2/anat"):
        scans = discover_scans(public_directory)
    assert scans.frame.index.tolist() == ["sub-1"]
    assert scans.warnings == [f"permission to search these directories was denied: {public_directory}/sub-2/anat"]
    with deny_access(public_directory), pytest.raises(MegamorphError, match="denied"):
        discover_scans(public_directory)
