"""Tests of the directories and tables that public cohorts and other programs publish."""

import re

import pandas as pd
import pytest

from megamorph import Study
from megamorph.exceptions import MegamorphError
from megamorph.io.datasets.discovery import discover_scans, read_source_rows
from megamorph.io.tables.identifiers import index_by_scan_id, read_participant_table
from megamorph.io.tables.read import read_table
from megamorph.storage.manifest import ManifestEntry, ScanManifest
from megamorph.storage.phenotypes import merge_phenotypes
from megamorph.storage.store import StudyStore

ADNI_VISITS = [(1, "2006-03-20", 901), (1, "2012-03-22", 902), (2, "2006-05-15", 903), (2, "2007-05-16", 904)]
ADNI_FILES = [
    f"999_S_000{number}/MPRAGE/{date}_10_00_00.0/I{image}/ADNI_999_S_000{number}_MR_MPRAGE_S1_I{image}.nii"
    for number, date, image in ADNI_VISITS
]
ADNI_MERGE = pd.DataFrame(
    {
        "PTID": ["999_S_0001", "999_S_0001", "999_S_0002", "999_S_0002"],
        "VISCODE": ["bl", "m72", "bl", "m12"],
        "EXAMDATE": ["2006-03-25", "2012-03-25", "2006-05-20", "2007-05-21"],
        "AGE": [70, 70, 80, 80],
        "Years_bl": [0, 6, 0, 1],
        "PTGENDER": [1, 1, 2, -4],
        "CDGLOBAL": [0, 0.5, 1, -1],
        "DX": ["CN", "-4", "MCI", "MCI"],
        "change": [0, -1, -4, -2],
    }
)
VISIT_ID_FORMATS = [
    "p{0}_0{1}.long.p{0}_base",
    "sub-{0}_ses-{1}",
    "sub-{0}_ses-{1}_T1w",
    "sub-{0}_ses-{1}.long.sub-{0}",
    "sub-{0}_run-{1}",
    "OAS2_000{0}_MR{1}",
    "OAS3000{0}_MR_d000{1}",
    "999_S_000{0}_m0{1}",
    "900000{0}_20252_{1}_0",
    "p{0}_tp{1}",
    "P0{0}-V{1}",
]


def format_visit_table(id_format, visits=(2, 3)):
    rows = [f"{id_format.format(number, visit)},{number}.{visit}" for number in (1, 2) for visit in visits]
    return "\n".join(["lh.aparc.thickness,lh_a_thickness", *rows])


def discover_with_table(make_files, files, table):
    root = make_files(*(f"scans/{file}" for file in files), **{"t.csv": table})
    return discover_scans(root / "scans", root / "t.csv").frame


@pytest.mark.parametrize("id_format", VISIT_ID_FORMATS)
def test_visit_ids_belong_to_one_participant(make_files, id_format):
    root = make_files(**{"t.csv": format_visit_table(id_format)})
    scans = index_by_scan_id(read_source_rows(root / "t.csv").frame).frame
    assert scans.index.tolist() == [id_format.format(number, visit) for number in (1, 2) for visit in (2, 3)]
    assert pd.factorize(scans["participant_id"])[0].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("id_format", ["sub-A{0}_00{1}", "site{0}_{1}", "site{0}_m0{1}", "OAS1_00{0}{1}"])
def test_other_ids_stay_distinct(make_files, id_format):
    root = make_files(**{"t.csv": format_visit_table(id_format)})
    assert index_by_scan_id(read_source_rows(root / "t.csv").frame).frame["participant_id"].is_unique


@pytest.mark.parametrize("id_format", ["p{0}_0{1}.long.p{0}_base", "p{0}_tp{1}"])
def test_visits_that_are_added_separately_are_linked(make_files, id_format):
    root = make_files(**{f"{visit}.csv": format_visit_table(id_format, [visit]) for visit in (2, 3)})
    study = Study(root / "study.zarr")
    for visit in (2, 3, 2):
        study.add(root / f"{visit}.csv", name="thickness", measures="*_thickness")
    entries = ScanManifest.read(StudyStore(root / "study.zarr")).entries.values()
    assert [entry.participant_id for entry in entries] == ["p1", "p2", "p1", "p2"]


def test_stored_visit_ids_are_linked(tmp_path):
    scan_ids, store = ["sub-1_ses-1", "sub-1_ses-2"], StudyStore(tmp_path)
    ScanManifest({name: ManifestEntry(index, name, name) for index, name in enumerate(scan_ids)}, 2).write(store)
    entries = ScanManifest.read(store).entries
    assert [(name, entry.participant_id) for name, entry in entries.items()] == [(name, "sub-1") for name in scan_ids]


def test_freesurfer_time_points_share_participant_of_base(make_files):
    table = "id,volume\nearly.long.ann_base,1\nlate.long.ann_base,2\n"
    make_files(**{"scans/ann_base/base-tps": "early\nlate\n"})
    scans = discover_with_table(make_files, [f"{name}/mri/orig.mgz" for name in ("early", "late", "ann_base")], table)
    assert scans[["participant_id", "volume"]].T.to_dict("list") == {"early": ["ann", 1], "late": ["ann", 2]}
    manifest = ScanManifest()
    for participant_id in ("early", "ann"):
        (entry,) = manifest.add_entries([ManifestEntry(-1, "early", participant_id, files={"path": "orig.mgz"})])
    assert (entry.row_index, entry.participant_id) == (0, "ann")


@pytest.mark.parametrize("dropped_columns", [[], ["Years_bl"]])
def test_adni_age_is_at_visit_and_codes_are_missing(make_files, dropped_columns):
    scans = discover_with_table(make_files, ADNI_FILES, ADNI_MERGE.drop(columns=dropped_columns).to_csv(index=False))
    assert scans["AGE"].tolist() == [70, 76, 80, 81]
    assert scans["AGE_bl"].tolist() == [70, 70, 80, 80]
    assert scans[["PTGENDER", "CDGLOBAL", "DX"]].count().tolist() == [3, 3, 3]
    assert scans["change"].tolist() == [0, -1, -4, -2]


def test_adni_age_is_not_converted_twice(make_files):
    table = ADNI_MERGE.assign(AGE=[70, 76, 80, 81]).to_csv(index=False)
    assert discover_with_table(make_files, ADNI_FILES, table)["AGE"].tolist() == [70, 76, 80, 81]


def test_adni_files_match_by_image_id(make_files):
    table = "Image Data ID,Subject,Age\nI902,999_S_0001,76\nI901,999_S_0001,70\nI904,999_S_0002,81\n"
    scans = discover_with_table(make_files, [file.rpartition("/")[2] for file in ADNI_FILES], table)
    assert scans["Age"].fillna(0).tolist() == [70, 76, 0, 81]


def test_adni_prefers_original_series_to_reformat(make_files):
    series = [(3, "MPRAGE", 1), (3, "MPRAGE_MPR_Tra", 2), (4, "MPRAGE_Phase_A-P", 3)]
    files = [f"999_S_000{number}/Sagittal_{name}/2018-01-10_1/I{image}/a.nii" for number, name, image in series]
    assert [path.split("/")[-2] for path in discover_scans(make_files(*files)).frame["path"]] == ["I1", "I3"]


@pytest.mark.parametrize("columns", [["days_to_visit"], ["OASIS_session_label"]])
@pytest.mark.parametrize("path_format", ["{0}_MR_{1}/anat1/{0}_T1w.nii", "sub-{0}/ses-{1}/anat/sub-{0}_T1w.nii"])
def test_oasis3_visit_is_nearest_within_limit(make_files, columns, path_format):
    sessions = [("OAS39001", "d0030"), ("OAS39001", "d0760"), ("OAS39002", "d0020")]
    visits = [("OAS39001", 0, 0), ("OAS39001", 730, 0.5), ("OAS39002", 3650, 2)]
    table = pd.DataFrame(visits, columns=["OASISID", "days_to_visit", "CDRTOT"])
    table["OASIS_session_label"] = [f"{name}_UDSb4_d{day:04d}" for name, day, _ in visits]
    files = [path_format.format(*session) for session in sessions]
    for rows, expected in ((table, [0, 0.5, -1]), (table[1:], [-1, 0.5, -1])):
        scans = discover_with_table(make_files, files, rows[["OASISID", *columns, "CDRTOT"]].to_csv(index=False))
        assert scans["CDRTOT"].fillna(-1).tolist() == expected


@pytest.mark.parametrize("columns", [["MRI ID", "Visit"], ["MRI ID"], ["Visit"]])
def test_oasis2_table_joins_baseline_scans(make_files, columns):
    rows = [(f"OAS2_000{n}", f"OAS2_000{n}_MR{visit}", visit, 70 + 10 * n + visit) for n in (1, 2) for visit in (1, 2)]
    table = pd.DataFrame(rows, columns=["Subject ID", "MRI ID", "Visit", "Age"])[["Subject ID", *columns, "Age"]]
    files = [f"OAS2_000{n}_MR1/RAW/mpr-1.nifti.img" for n in (1, 2)]
    assert discover_with_table(make_files, files, table.to_csv(index=False))["Age"].tolist() == [81, 91]


@pytest.mark.parametrize(
    "header",
    ["eid,31-0.0,21003-2.0,21003-3.0", "f.eid,f.31.0.0,f.21003.2.0,f.21003.3.0", "eid,p31,p21003_i2,p21003_i3"],
)
def test_uk_biobank_age_is_at_imaging_visit(make_files, header):
    visits = ("9000011_20252_2_0", "9000011_20252_3_0", "9000022_20252_2_0")
    files = [f"{visit}/T1/{name}.nii.gz" for visit in visits for name in ("T1", "T1_brain", "T1_orig_defaced")]
    scans = discover_with_table(make_files, files, f"{header}\n9000011,0,61,64\n9000022,1,70,\n")
    assert scans["path"].str.endswith("/T1.nii.gz").all()
    assert scans[["participant_id", "age", "sex"]].to_numpy().tolist() == [
        ["9000011", 61, "Female"],
        ["9000011", 64, "Female"],
        ["9000022", 70, "Male"],
    ]


def test_cat12_names_are_ids(make_files):
    table = "names,lHip\nsub-02_T1w,3.3\nsub-01_T1w,3.1\n"
    scans = discover_with_table(make_files, [f"sub-0{n}/anat/sub-0{n}_T1w.nii" for n in (1, 2)], table)
    assert scans["lHip"].tolist() == [3.1, 3.3]
    assert read_participant_table(make_files() / "t.csv").frame["participant_id"].tolist()[0] == "sub-02_T1w"


def test_spellings_of_sex_are_one_category(make_files):
    table = "id,sex,size\na,M,M\nb,male,male\nc,M,M\nd,Female,F\ne,f,F\n"
    frame = read_table(make_files(**{"t.csv": table}) / "t.csv").frame
    assert frame["sex"].tolist() == ["M", "M", "M", "Female", "Female"]
    assert frame["size"].nunique() == 3
    merged = merge_phenotypes(frame, pd.DataFrame({"sex": ["male", "F"]}, [8, 9]))
    assert merged["sex"].tolist()[-2:] == ["M", "Female"]


def test_excel_serial_dates_become_dates(make_files):
    table = "id,scan date,DOB,caudate,start_date\na,43831,18264,43831,2019\nb,2020-02-01,18265.5,3500,2020\n"
    frame = read_table(make_files(**{"t.csv": table}) / "t.csv").frame
    assert frame.drop(columns="id").to_numpy().tolist() == [
        ["2020-01-01", "1950-01-01", 43831, 2019],
        ["2020-02-01", "1950-01-02", 3500, 2020],
    ]


def test_dartel_and_bias_outputs_are_not_scans(make_files):
    names = ["{}", "rc1{}", "rc2{}", "u_rc1{}_Template", "BiasField_{}", "Template_0", "Template_6"]
    root = make_files(*(f"{name.format(scan)}.nii" for name in names for scan in ("ann", "bob")))
    assert discover_scans(root).frame.index.tolist() == ["ann", "bob"]


@pytest.mark.parametrize(
    ("scan_files", "other_file", "expected"),
    [
        (["sub-1/anat/sub-1_T1w.nii"], "sub-2/anat/sub-2_T2w.nii", "sub-2 (anat has no T1w"),
        (["ann/mri/orig.mgz"], "bob/mri/aseg.mgz", "bob (mri has none of"),
        (["ann.nii"], "bob/T1.nii", "bob (a subdirectory"),
        (["OAS2_0001_MR1/RAW/mpr-1.img"], "OAS2_0002_MR1/RAW/notes.txt", "OAS2_0002 (no session has"),
        ([ADNI_FILES[0]], "999_S_0005/FLAIR/2018-01-10_1/I5/a.nii", "999_S_0005 (FLAIR is not named like"),
        (["9000011_20252_2_0/T1/T1.nii.gz"], "9000022_20252_2_0.zip", "9000022 (the archive is not unpacked"),
        (["ann/a.nii", "ann/c1a.nii", "ann/c2a.nii"], "bob/b.nii", "bob (no image has SPM"),
        (["ann/T1.nii", "ann/T1_brain.nii"], "bob/flair.nii", "bob (no image is named like"),
    ],
)
def test_participant_without_scan_is_listed_with_reason(make_files, scan_files, other_file, expected):
    scans = discover_scans(make_files(*scan_files, other_file))
    assert len(scans.frame) == 1
    assert f"these participants have no T1 scan: {expected}" in "\n".join(scans.warnings)


def test_dataset_without_any_scan_gives_reason(make_files):
    with pytest.raises(MegamorphError, match=re.escape("9000022 (the archive is not unpacked)")):
        discover_scans(make_files("9000022_20252_2_0.zip"))
