"""The conventions of the tables that ADNI, OASIS and UK Biobank publish."""

import re
from contextlib import suppress

import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import (
    AGE_ALIASES,
    SEX_ALIASES,
    SITE_ALIASES,
    find_column_by_alias,
    normalize_column_name,
    parse_date_column,
)
from megamorph.io.tables.sheet import Sheet

_ADNI_ID_KEYS = frozenset({"ptid", "rid"})
_ADNI_VISIT_KEYS = frozenset({"viscode", "viscode2", "examdate", "visdate", "colprot", "yearsbl"})
_ADNI_MISSING_CODE = re.compile(r"[-\N{MINUS SIGN}][14](?:[.,]0+)?")
_NEGATIVE_NUMBER = re.compile(r"[-\N{MINUS SIGN}](?!9{2,}$)[\d.,]+")
_ADNI_IMAGE_KEYS = ("imagedataid", "imageuid", "imageid")
_OASIS_VISIT_LABEL = r"^OAS[34]\d{4}_\w+_d(\d{4,})$"
# A field and an instance, as ukbconv (21003-2.0, f.21003.2.0, n_21003_2_0) and the RAP (p21003_i2) write them.
_UK_BIOBANK_COLUMN = re.compile(r"(?:\w*?[fnx][._]?)?(\d+)[-._](\d)[._]0|(?:participant\.)?p(\d+)(?:_i(\d))?")
_UK_BIOBANK_SEX, _UK_BIOBANK_CENTER, _UK_BIOBANK_AGE = "31", "54", "21003"


def is_adni_table(sheet: Sheet) -> bool:
    keys = set(map(normalize_column_name, sheet.columns))
    return bool(keys & _ADNI_ID_KEYS and keys & _ADNI_VISIT_KEYS)


def clear_adni_missing_codes(sheet: Sheet) -> Sheet:
    """Empty the cells with ADNI's codes -1 and -4, except in a column that has other negative values or is +1/-1."""
    columns, cleared_names = dict(sheet.columns), []
    for name, cells in sheet.columns.items():
        values = set(cells) - {""}
        codes = set(filter(_ADNI_MISSING_CODE.fullmatch, values))
        if codes and values != {"-1", "1"} and not any(map(_NEGATIVE_NUMBER.fullmatch, values - codes)):
            columns[name] = tuple("" if cell in codes else cell for cell in cells)
            cleared_names.append(name)
    warnings = [f"ADNI's codes -1 and -4 were read as missing in {format_list(cleared_names)}"] if cleared_names else []
    return Sheet(columns, sheet.warnings + warnings)


def convert_adni_baseline_age(frame: pd.DataFrame, warnings: list[str]) -> pd.DataFrame:
    """Replace ADNIMERGE's AGE, the age at baseline, by the age at each visit. The original becomes AGE_bl."""
    age_column = find_column_by_alias(frame, ("age",))
    if not age_column or find_column_by_alias(frame, ("agebl",)) or frame[age_column].dtype.kind not in "if":
        return frame
    ages_by_participant = frame.groupby("participant_id")[age_column]
    if (ages_by_participant.nunique() > 1).any():  # The user has converted it.
        return frame
    years = _compute_years_since_baseline(frame, has_repeats=bool((ages_by_participant.count() > 1).any()))
    if years is None or not years.any():
        return frame
    warnings.append(f"ADNI's {age_column} is the age at baseline, so the time to each visit was added; AGE_bl keeps it")
    return pd.concat(
        [frame.assign(**{age_column: frame[age_column] + years}), frame[age_column].rename("AGE_bl")], axis=1
    )


def _compute_years_since_baseline(frame: pd.DataFrame, *, has_repeats: bool) -> pd.Series | None:
    """Return the most exact time that each row states, or None if the table may hold the age at the visit."""
    estimates = [
        frame[column] / units_per_year
        for key, units_per_year in (("yearsbl", 1), ("monthbl", 12))
        if (column := find_column_by_alias(frame, (key,))) and frame[column].dtype.kind in "if"
    ]
    # Without these columns, only an age that is equal at several visits is evidently the age at baseline.
    if not (estimates or has_repeats):
        return None
    visit_codes = frame["session_id"].str.lower().replace({"bl": "m0", "sc": "m0"})
    nominal_years = visit_codes.str.extract(r"^m(\d+)$")[0].astype(float) / 12
    if date_column := find_column_by_alias(frame, ("examdate", "visdate")):
        with suppress(MegamorphError):  # The dates are ambiguous.
            dates = parse_date_column(frame, date_column)
            is_baseline = nominal_years.eq(0) | frame["session_id"].isna()
            baseline_dates = dates.where(is_baseline).groupby(frame["participant_id"]).transform("min")
            estimates.append(((dates - baseline_dates).dt.days / 365.25).round(2))
    return pd.concat([*estimates, nominal_years], axis=1).astype(float).bfill(axis=1).iloc[:, 0]


def get_adni_image_ids(rows: pd.DataFrame) -> pd.Series:
    """Return the number of the image that each row describes, for the rows that have one."""
    column = find_column_by_alias(rows, _ADNI_IMAGE_KEYS)
    cells = rows[column].dropna().astype(str) if column else pd.Series(dtype="str")
    return cells.str.extract(r"^[Ii]?(\d+)(?:\.0)?$")[0].dropna()


def parse_adni_image_id(scan_id: str) -> str | None:
    """Return the image number in the name of a file from ADNI, or None."""
    match = re.search(r"\d{3}_S_\d{4,5}.*_I(\d+)(?![^_.])", scan_id)
    return match[1] if match else None


def get_oasis_session_days(frame: pd.DataFrame) -> pd.Series:
    """Return the days since entry of the rows whose session is named as in OASIS-3 and 4: d0129 or ses-d0129."""
    return frame["session_id"].dropna().astype(str).str.extract(r"^(?:ses-)?d(\d{4,})$")[0].dropna().astype(float)


def get_oasis_visit_days(rows: pd.DataFrame) -> pd.Series:
    """Return the days since entry of the rows that state them in days_to_visit, in a visit label or as a session."""
    days = get_oasis_session_days(rows)
    if rows["participant_id"].str.contains(r"OAS[34]\d{4}").any():
        for name in (name for name, dtype in rows.dtypes.items() if dtype == "str"):
            days = days.combine_first(rows[name].str.extract(_OASIS_VISIT_LABEL)[0].dropna().astype(float))
    if (column := find_column_by_alias(rows, ("daystovisit",))) and rows[column].dtype.kind in "if":
        days = rows[column].dropna().astype(float).combine_first(days)
    return days


def add_uk_biobank_demographics(rows: pd.DataFrame, instances: pd.Series) -> pd.DataFrame:
    """Add the columns age, sex and site from UK Biobank's fields, at the imaging visit that `instances` gives.

    `rows` is returned unchanged unless it has the field of age or sex, and an instance is 2 or 3.
    """
    fields = {
        (match[1] or match[3], match[2] or match[4] or "0"): rows[name]
        for name in rows.columns
        if (match := _UK_BIOBANK_COLUMN.fullmatch(name))
    }
    if not any(field in (_UK_BIOBANK_AGE, _UK_BIOBANK_SEX) for field, _ in fields):
        return rows

    def select_instance(field: str) -> pd.Series:
        parts = [fields[field, index][instances == index] for index in "23" if (field, index) in fields]
        return (pd.concat(parts) if parts else pd.Series(dtype=float)).reindex(rows.index)

    sex = fields.get((_UK_BIOBANK_SEX, "0"), pd.Series(dtype=float)).reindex(rows.index)
    columns = {
        AGE_ALIASES: select_instance(_UK_BIOBANK_AGE),
        SEX_ALIASES: sex.map({0: "Female", 1: "Male"}) if sex.dtype.kind in "if" else sex,
        SITE_ALIASES: select_instance(_UK_BIOBANK_CENTER),
    }
    return rows.assign(
        **{
            aliases[0]: values
            for aliases, values in columns.items()
            if values[instances.isin(["2", "3"])].notna().any() and not find_column_by_alias(rows, aliases)
        }
    )
